//! Attention on the CPU in f64, written to be obviously right. Kernels are tested against it.

use attn_spec::{Dtype, Mask};

/// A contiguous `[batch, sequence, heads, dim]` on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// Its shape.
    pub shape: [usize; 4],
    /// Its elements.
    pub values: Vec<f64>,
}

impl Tensor {
    /// The tensor whose element at each `[batch, token, head, dim]` is what `value` gives.
    pub fn from_fn(shape: [usize; 4], mut value: impl FnMut([usize; 4]) -> f64) -> Self {
        let [_, tokens, heads, dim] = shape;
        let index = |i: usize| {
            [i / dim / heads / tokens, i / dim / heads % tokens, i / dim % heads, i % dim]
        };
        Self { shape, values: (0..shape.iter().product()).map(|i| value(index(i))).collect() }
    }

    /// One head of one token.
    pub fn row(&self, batch: usize, token: usize, head: usize) -> &[f64] {
        let [_, tokens, heads, dim] = self.shape;
        &self.values[((batch * tokens + token) * heads + head) * dim..][..dim]
    }
}

/// `value` rounded to the nearest of `dtype`.
pub fn round_to(dtype: Dtype, value: f64) -> f64 {
    match dtype {
        Dtype::F16 => half::f16::from_f64(value).to_f64(),
        Dtype::Bf16 => half::bf16::from_f64(value).to_f64(),
        _ => f64::from(value as f32),
    }
}

/// A draw from the standard normal distribution, given a source of uniform draws from [0, 1).
pub fn gaussian(mut uniform: impl FnMut() -> f64) -> f64 {
    (-2.0 * (1.0 - uniform()).ln()).sqrt() * (std::f64::consts::TAU * uniform()).cos()
}

/// The inputs of one forward call.
#[derive(Clone, Debug)]
pub struct Problem {
    /// Queries.
    pub q: Tensor,
    /// Keys.
    pub k: Tensor,
    /// Values.
    pub v: Tensor,
    /// Which keys a query sees.
    pub mask: Mask,
    /// The softmax scale, if not 1/sqrt(QK dim).
    pub scale: Option<f32>,
}

/// The results of one forward call.
#[derive(Clone, Debug, PartialEq)]
pub struct Solution {
    /// `[batch, query, head, dim]`.
    pub out: Vec<f64>,
    /// `[batch, head, query]`.
    pub lse: Vec<f64>,
}

/// One query's results, and the size of the terms that they were summed from.
struct Row {
    out: Vec<f64>,
    lse: f64,
    /// The output that |V| would give.
    out_magnitude: Vec<f64>,
    /// The largest score that |Q| and |K| would give.
    score_magnitude: f64,
}

impl Problem {
    fn sees(&self, query: usize, key: usize) -> bool {
        match self.mask {
            Mask::Causal => key + self.q.shape[1] <= query + self.k.shape[1],
            Mask::CausalTopLeft => key <= query,
            _ => true,
        }
    }

    fn row(&self, batch: usize, query: usize, head: usize) -> Row {
        let [_, kv_len, kv_heads, v_dim] = self.v.shape;
        let kv_head = head / (self.q.shape[2] / kv_heads);
        let scale = self.scale.map_or((self.q.shape[3] as f64).sqrt().recip(), f64::from);
        let products = |key| {
            self.q
                .row(batch, query, head)
                .iter()
                .zip(self.k.row(batch, key, kv_head))
                .map(|(q, k)| q * k * scale)
        };

        let keys: Vec<usize> = (0..kv_len).filter(|&key| self.sees(query, key)).collect();
        let scores: Vec<f64> = keys.iter().map(|&key| products(key).sum()).collect();
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum = scores.iter().map(|score| (score - peak).exp()).sum::<f64>();
        let lse = peak + sum.ln();

        let mut row = Row {
            out: vec![0.0; v_dim],
            lse,
            out_magnitude: vec![0.0; v_dim],
            score_magnitude: 0.0,
        };
        for (&key, score) in keys.iter().zip(scores) {
            let weight = (score - peak).exp() / sum;
            for (dim, value) in self.v.row(batch, key, kv_head).iter().enumerate() {
                row.out[dim] += weight * value;
                row.out_magnitude[dim] += weight * value.abs();
            }
            row.score_magnitude = row.score_magnitude.max(products(key).map(f64::abs).sum());
        }
        row
    }

    /// Each query's `[batch, query, head]`, with its positions in a [`Solution`]'s `out` and `lse`.
    fn queries(&self) -> impl Iterator<Item = ([usize; 3], usize, usize)> {
        let [batches, q_len, heads, _] = self.q.shape;
        (0..batches * q_len * heads).map(move |i| {
            let (batch, query, head) = (i / heads / q_len, i / heads % q_len, i % heads);
            ([batch, query, head], i * self.v.shape[3], (batch * heads + head) * q_len + query)
        })
    }

    /// The exact results.
    pub fn solve(&self) -> Solution {
        let mut solution = Solution { out: Vec::new(), lse: vec![0.0; self.queries().count()] };
        for ([batch, query, head], _, lse_at) in self.queries() {
            let row = self.row(batch, query, head);
            solution.out.extend(row.out);
            solution.lse[lse_at] = row.lse;
        }
        solution
    }

    /// Checks `got`, from a kernel that works in `dtype`, and gives the largest share of its
    /// allowance that any element uses.
    ///
    /// The allowance is the first-order bound for what such a kernel must do: round each weight and
    /// the output to `dtype` once, and keep scores and sums in f32.
    pub fn check(&self, dtype: Dtype, got: &Solution) -> Result<f64, String> {
        // f16 also has a smallest step, below which weights and outputs lose all their digits.
        let (roundoff, step) = match dtype {
            Dtype::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            Dtype::Bf16 => (2f64.powi(-8), 0.0),
            _ => (2f64.powi(-24), 0.0),
        };
        let largest_value = self.v.values.iter().fold(0.0, |a: f64, b| a.max(b.abs()));
        let underflow = step * (1.0 + largest_value * (self.v.shape[1] as f64).sqrt());
        let mut worst: f64 = 0.0;
        for (at @ [batch, query, head], out_at, lse_at) in self.queries() {
            let row = self.row(batch, query, head);
            let in_f32 =
                2f64.powi(-20) * (row.score_magnitude + (self.v.shape[1] as f64).sqrt() + 8.0);
            let lse = [("lse", got.lse[lse_at], row.lse, in_f32)];
            let out = (row.out.iter().zip(&row.out_magnitude).zip(&got.out[out_at..])).map(
                |((&exact, &magnitude), &got)| {
                    (
                        "out",
                        got,
                        exact,
                        roundoff * (exact.abs() + magnitude) + 2.0 * in_f32 * magnitude + underflow,
                    )
                },
            );
            for (name, got, exact, allowance) in
                out.chain(lse).filter(|(_, got, exact, _)| got != exact)
            {
                let share = (got - exact).abs() / allowance;
                if share.is_nan() || share > 1.0 {
                    return Err(format!(
                        "{name} of [batch, query, head] {at:?} is {got}, and should be {exact} within {allowance:.2e}"
                    ));
                }
                worst = worst.max(share);
            }
        }
        Ok(worst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ramp(q_len: usize, kv_len: usize, mask: Mask) -> Problem {
        let zeros = |len| Tensor::from_fn([1, len, 1, 1], |_| 0.0);
        let v = Tensor::from_fn([1, kv_len, 1, 1], |[_, key, ..]| key as f64 + 1.0);
        Problem { q: zeros(q_len), k: zeros(kv_len), v, mask, scale: None }
    }

    #[test]
    fn the_two_causal_masks_align_at_opposite_corners() {
        let rounded =
            |problem: Problem| problem.solve().out.iter().map(|&x| x as f32).collect::<Vec<_>>();
        assert_eq!(rounded(ramp(2, 5, Mask::Causal)), [2.5, 3.0]);
        assert_eq!(rounded(ramp(2, 5, Mask::CausalTopLeft)), [1.0, 1.5]);
        assert_eq!(rounded(ramp(5, 2, Mask::Causal)), [0.0, 0.0, 0.0, 1.0, 1.5]);
        assert_eq!(ramp(3, 2, Mask::Causal).solve().lse, [f64::NEG_INFINITY, 0.0, 2f64.ln()]);
    }

    #[test]
    fn the_check_refuses_three_roundoffs_a_nan_and_a_finite_stand_in_for_minus_infinity() {
        let problem = ramp(3, 2, Mask::Causal);
        let spoilt = |spoil: fn(&mut Solution)| {
            let mut solution = problem.solve();
            spoil(&mut solution);
            problem.check(Dtype::F16, &solution)
        };
        assert_eq!(spoilt(|_| {}), Ok(0.0));
        assert!(spoilt(|s| s.out[1] += 3.0 / 2048.0).is_err());
        assert!(spoilt(|s| s.out[2] = f64::NAN).is_err());
        assert!(spoilt(|s| s.lse[0] = -1e30).is_err());
        assert!(spoilt(|s| s.lse[2] += 1e-4).is_err());
    }
}
