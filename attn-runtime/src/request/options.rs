//! The values that a call may set beside its buffers.

use attn_spec::{Accum, Mask, Quant, Softmax};

/// How the keys are shared among blocks, in a kernel with `split_kv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Splits {
    /// In as many parts as it takes to fill the device.
    Auto,
    /// In this many parts.
    Count(u32),
    /// In parts of this many keys, a multiple of 128. A sequence's results then have the same bits
    /// whatever else is in the batch. One with more than 512 rows for each KV head is not split.
    Size(u32),
}

/// Which weights are dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The chance of each.
    pub probability: f32,
    /// Philox's key.
    pub seed: u64,
    /// Which of that key's masks to draw.
    pub offset: u64,
}

impl Dropout {
    /// As the kernels take it. The chance is rounded to a multiple of 2^-16.
    pub(crate) fn to_param(self) -> attn_spec::params::Dropout {
        let dropped = (f64::from(self.probability) * 65_536.0).round().min(65_535.0);
        attn_spec::params::Dropout {
            key0: self.seed as u32,
            key1: ((self.seed ^ self.offset) >> 32) as u32,
            offset: self.offset as u32,
            threshold: (dropped as u32) << 16,
            gain: (65_536.0 / (65_536.0 - dropped)) as f32,
        }
    }
}

/// All of them. What is `None` was not given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The mask, where the table has several.
    pub mask: Option<Mask>,
    /// Likewise the softmax.
    pub softmax: Option<Softmax>,
    /// Likewise the quantisation.
    pub quant: Option<Quant>,
    /// Likewise the accumulator.
    pub accum: Option<Accum>,
    /// The softmax scale, if not 1/sqrt(QK dim).
    pub scale: Option<f32>,
    /// The bound of the scores.
    pub softcap: Option<f32>,
    /// The keys seen to the left and to the right of the diagonal, unless all are.
    pub window: Option<[Option<usize>; 2]>,
    /// The dropout.
    pub dropout: Option<Dropout>,
    /// The splits.
    pub splits: Option<Splits>,
    /// The most queries in one of a batch of uneven sequences.
    pub max_q_len: Option<usize>,
    /// The most keys in one.
    pub max_kv_len: Option<usize>,
    /// The entries that each sequence has in the block table.
    pub table_width: usize,
}
