//! Tensors on the host, and the values that kernels can hold.

use attn_spec::Dtype;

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

    /// One head of one token. An axis of size 1 broadcasts.
    pub fn row(&self, batch: usize, token: usize, head: usize) -> &[f64] {
        &self.values[self.start_of(batch, token, head)..][..self.shape[3]]
    }

    /// Where that row begins among the values.
    pub(super) fn start_of(&self, batch: usize, token: usize, head: usize) -> usize {
        let [batches, tokens, heads, dim] = self.shape;
        ((batch % batches * tokens + token % tokens) * heads + head % heads) * dim
    }
}

/// `value` rounded to the nearest of `dtype`.
pub fn round_to(dtype: Dtype, value: f64) -> f64 {
    match dtype {
        Dtype::F16 => half::f16::from_f64(value).to_f64(),
        Dtype::Bf16 => half::bf16::from_f64(value).to_f64(),
        Dtype::E4m3 | Dtype::Mxfp8 => float8::F8E4M3::from_f64(value).to_f64(),
        _ => f64::from(value as f32),
    }
}

/// A draw from the standard normal distribution, given a source of uniform draws from [0, 1).
pub fn gaussian(mut uniform: impl FnMut() -> f64) -> f64 {
    (-2.0 * (1.0 - uniform()).ln()).sqrt() * (std::f64::consts::TAU * uniform()).cos()
}
