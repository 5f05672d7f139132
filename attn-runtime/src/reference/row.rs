//! Attention for one head of one query.

use attn_spec::Mask;
use attn_spec::function::{Point, Scored};

use super::{Place, Problem, Solution, Used, add_scaled, dropout};

/// A key that the query sees.
pub(super) struct Key<'a> {
    /// Its position in K.
    pub(super) index: usize,
    pub(super) point: Point,
    pub(super) k: &'a [f64],
    pub(super) v: &'a [f64],
    /// After scale and softcap.
    pub(super) capped: f64,
    /// The softcap's derivative.
    pub(super) cap_slope: f64,
    /// After bias and ALiBi too.
    pub(super) biased: f64,
    /// The score function's derivative.
    pub(super) function_slope: f64,
    /// After the score function too.
    pub(super) score: f64,
    pub(super) probability: f64,
    /// What dropout multiplies that by.
    pub(super) gain: f64,
}

impl Key<'_> {
    pub(super) fn weight(&self) -> f64 {
        self.probability * self.gain
    }

    /// The derivative of the softcap and the score function together.
    pub(super) fn slope(&self) -> f64 {
        self.cap_slope * self.function_slope
    }

    pub(super) fn d_probability(&self, d_out: &[f64]) -> f64 {
        self.gain * dot(d_out, self.v)
    }
}

pub(super) struct Row<'a> {
    pub(super) problem: &'a Problem,
    pub(super) place: Place,
    pub(super) q: &'a [f64],
    pub(super) keys: Vec<Key<'a>>,
    /// The highest score.
    pub(super) peak: f64,
    pub(super) lse: f64,
    pub(super) sink_probability: f64,
    pub(super) out: Vec<f64>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl<'a> Row<'a> {
    pub(super) fn new(problem: &'a Problem, place: Place) -> Self {
        let Place { batch, query, head, .. } = place;
        let q = problem.q.row(batch, query, head);
        let used = problem.used_by(batch);
        let mut keys: Vec<Key> = (0..if query < used.queries { used.keys } else { 0 })
            .filter_map(|number| key(problem, place, q, number))
            .collect();

        let sink = problem.sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| sinks[head].into());
        let peak = keys.iter().map(|key| key.score).fold(f64::NEG_INFINITY, f64::max);
        let top = peak.max(sink).max(f64::MIN);
        let sum = keys.iter().map(|key| (key.score - top).exp()).sum::<f64>() + (sink - top).exp();
        let mut out = vec![0.0; problem.v.shape[3]];
        for key in &mut keys {
            key.probability = (key.score - top).exp() / sum;
            add_scaled(&mut out, 0, key.weight(), key.v.iter().copied());
        }
        let sink_probability = if sum == 0.0 { 0.0 } else { (sink - top).exp() / sum };
        Self { problem, place, q, keys, peak, lse: top + sum.ln(), sink_probability, out }
    }

    /// Adds its exact results to those of the other rows.
    pub(super) fn add_to(&self, solution: &mut Solution) {
        let place = self.place;
        add_scaled(&mut solution.out, place.row, 1.0, self.out.iter().copied());
        solution.lse[place.lse] = self.lse;
        solution.max_logit[place.head] = solution.max_logit[place.head].max(self.peak);
        let Some((d_out, delta)) = self.gradient() else { return };
        for key in &self.keys {
            let d_score = key.probability * (key.d_probability(d_out) - delta);
            let d_product = self.problem.scale() * (d_score * key.slope());
            self.spread(key, d_product, key.weight(), |x| x, solution);
            self.add_to_bias(key, d_score * key.function_slope, solution);
        }
        if let Some(d_sink) = solution.d_sinks.get_mut(place.head) {
            *d_sink -= self.sink_probability * delta;
        }
    }

    /// What the score function makes of `key`, if a kernel's score for it is off by up to `error`.
    pub(super) fn through_function(&self, key: &Key, error: f64) -> Scored {
        self.problem.functions.score(key.point, &self.problem.inputs, key.biased, error)
    }

    /// The gradient of its output, and delta: the product of the two, less the gradient of its log-sum-exp.
    pub(super) fn gradient(&self) -> Option<(&'a [f64], f64)> {
        let d_out =
            self.problem.d_out.as_ref()?.row(self.place.batch, self.place.query, self.place.head);
        Some((d_out, dot(d_out, &self.out) - self.d_lse()))
    }

    /// The padding of a padded batch passes no gradient on, not even to a sink.
    pub(super) fn d_lse(&self) -> f64 {
        let Place { batch, query, lse, .. } = self.place;
        let is_used = query < self.problem.used_by(batch).queries;
        self.problem.d_lse.as_ref().filter(|_| is_used).map_or(0.0, |all| all[lse].into())
    }

    /// Adds one key's `term` to the gradient of the bias, if there is one.
    pub(super) fn add_to_bias(&self, key: &Key, term: f64, to: &mut Solution) {
        let Place { batch, query, head, .. } = self.place;
        if let Some(bias) = &self.problem.bias {
            to.d_bias[bias.start_of(batch, query, head) + key.index] += term;
        }
    }

    /// Adds one key's terms to the gradients: `d_product` is that of its q k. Each element of q, k and
    /// the output's gradient passes through `map`.
    pub(super) fn spread(
        &self,
        key: &Key,
        d_product: f64,
        weight: f64,
        map: fn(f64) -> f64,
        to: &mut Solution,
    ) {
        let key_row = self.place.first_key_row + key.index * self.problem.k.shape[2];
        let d_out = self.gradient().map_or(&[][..], |(d_out, _)| d_out);
        add_scaled(&mut to.dq, self.place.row, d_product, key.k.iter().copied().map(map));
        add_scaled(&mut to.dk, key_row, d_product, self.q.iter().copied().map(map));
        add_scaled(&mut to.dv, key_row, weight, d_out.iter().copied().map(map));
    }
}

/// The sequence's key `number` with its score, unless it is hidden.
fn key<'a>(problem: &'a Problem, place: Place, q: &[f64], number: usize) -> Option<Key<'a>> {
    let Place { batch, query, head, kv_head, .. } = place;
    let Used { queries: q_len, first_key, keys: kv_len } = problem.used_by(batch);
    let index = first_key + number;
    let point = Point {
        batch: batch as i32,
        head: head as i32,
        query: query as i32,
        key: number as i32,
        q_len: q_len as i32,
        kv_len: kv_len as i32,
    };
    // How far it lies to the right of the bottom-right diagonal.
    let right = (number + q_len) as i128 - (query + kv_len) as i128;
    let within =
        |distance: i128, side: Option<usize>| side.is_none_or(|side| distance <= side as i128);
    let is_seen = match problem.mask {
        Mask::Causal => right <= 0,
        Mask::CausalTopLeft => number <= query,
        Mask::Window => within(-right, problem.window[0]) && within(right, problem.window[1]),
        Mask::None => true,
        other => unimplemented!("the reference lacks `mask: {other}`"),
    };
    let bias = problem.bias.as_ref().map_or(0.0, |bias| bias.row(batch, query, head)[index]);
    let shows = |mask: &super::Tensor, side: usize| {
        mask.row(batch, query / side, head)[index / side] != 0.0
    };
    let is_seen = is_seen
        && problem.attn_mask.as_ref().is_none_or(|mask| shows(mask, 1))
        && problem.block_mask.as_ref().is_none_or(|(mask, side)| shows(mask, *side))
        && problem.functions.is_visible(point, &problem.inputs);
    if !is_seen {
        return None;
    }

    let (k, v) = (problem.k.row(batch, index, kv_head), problem.v.row(batch, index, kv_head));
    let scaled = problem.scale() * dot(q, k);
    let (capped, cap_slope) = problem.softcap.map(f64::from).map_or((scaled, 1.0), |cap| {
        let tanh = (scaled / cap).tanh();
        (cap * tanh, 1.0 - tanh * tanh)
    });
    let alibi =
        problem.slopes.as_ref().map_or(0.0, |slopes| f64::from(slopes[head]) * right.abs() as f64);
    let stream = batch * problem.q.shape[2] + head;
    let gain =
        problem.dropout.map_or(1.0, |settings| dropout::gain(settings, stream, query, number));
    let biased = capped + bias - alibi;
    let scored = problem.functions.score(point, &problem.inputs, biased, 0.0);
    let (score, function_slope) = (scored.value, scored.slope);
    (score != f64::NEG_INFINITY).then_some(Key {
        index,
        point,
        k,
        v,
        capped,
        cap_slope,
        biased,
        function_slope,
        score,
        probability: 0.0,
        gain,
    })
}
