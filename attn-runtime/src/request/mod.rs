//! One call without its Rust types, and the checks that need no device.

mod geometry;

use std::ops::Range;

use attn_spec::params::{ForwardParams, Tensor};
use attn_spec::rules::{Facts, Quantity};
use attn_spec::{Config, Dtype, HeadDim, Kernel, Mask};

pub use geometry::Geometry;

use crate::Result;
use crate::device::Device;
use crate::error::require;

/// A tensor in device memory.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// Of its first element.
    pub address: u64,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its shape and strides.
    pub geometry: Geometry,
}

impl Operand {
    fn bytes(&self) -> Range<u64> {
        self.address
            ..self.address.saturating_add(self.geometry.span() * u64::from(self.dtype.bytes()))
    }

    pub(crate) fn byte_strides(&self) -> [u64; 3] {
        self.geometry.strides().map(|stride| stride * u64::from(self.dtype.bytes()))
    }

    /// Every bit that is set in an address or a stride that a kernel will use.
    fn address_bits(&self) -> u64 {
        let address = if self.geometry.span() == 0 { 0 } else { self.address };
        self.byte_strides().iter().fold(address, |bits, stride| bits | stride)
    }

    fn to_param(self) -> Tensor {
        let [batch_stride, token_stride, head_stride] =
            self.byte_strides().map(|stride| stride as i64);
        Tensor { address: self.address, batch_stride, token_stride, head_stride }
    }
}

/// The values that a call may set beside its tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The mask, where the table has several.
    pub mask: Option<Mask>,
    /// The softmax scale, if not 1/sqrt(QK dim).
    pub scale: Option<f32>,
}

/// A forward call.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Queries.
    pub q: Operand,
    /// Keys.
    pub k: Operand,
    /// Values.
    pub v: Operand,
    /// Where the result goes.
    pub out: Operand,
    /// The address and length of an f32 buffer for the log-sum-exp.
    pub lse: Option<(u64, usize)>,
    /// The rest.
    pub options: Options,
}

impl Request {
    /// Checks that the arguments agree with one another. Whether a kernel supports them is for the
    /// rules to say.
    pub(crate) fn validate(&self) -> Result<()> {
        let [q, k, v, out] =
            [self.q, self.k, self.v, self.out].map(|operand| operand.geometry.shape());
        const AXES: &str = "as [batch, sequence, heads, dim]";
        require!(
            k[..3] == v[..3],
            "k and v may differ only in head dim, and are {k:?} and {v:?} {AXES}"
        );
        require!(
            q[0] == k[0] && q[3] == k[3],
            "q and k must agree in batch and head dim, and are {q:?} and {k:?} {AXES}"
        );
        require!(q[2].is_multiple_of(k[2]), "q's {} heads are no multiple of k's {}", q[2], k[2]);
        let expected = [q[0], q[1], q[2], v[3]];
        require!(out == expected, "the output is {out:?}, and must be {expected:?} {AXES}");
        require!(self.k.dtype == self.v.dtype, "k is {} and v is {}", self.k.dtype, self.v.dtype);
        if let Some(scale) = self.options.scale {
            require!(
                (2.0 * self.scale_log2()).is_finite(),
                "the scale is {scale:e}, and must be finite and below 1e38"
            );
        }

        let mut lse_bytes = 0..0;
        if let Some((address, len)) = self.lse {
            let rows = q[0].saturating_mul(q[1]).saturating_mul(q[2]);
            require!(
                len >= rows,
                "lse has {len} elements, and needs {rows} for [batch, heads, queries]"
            );
            require!(address.is_multiple_of(4), "lse at {address:#x} is not aligned for f32");
            lse_bytes = address..address.saturating_add((rows as u64).saturating_mul(4));
        }
        let overlap = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
        let tensors = [
            ("the output", self.out.bytes()),
            ("lse", lse_bytes),
            ("q", self.q.bytes()),
            ("k", self.k.bytes()),
            ("v", self.v.bytes()),
        ];
        for (index, (written, bytes)) in tensors[..2].iter().enumerate() {
            for (other, other_bytes) in &tensors[index + 1..] {
                require!(
                    !overlap(bytes, other_bytes),
                    "{written} overlaps {other}; give it memory of its own"
                );
            }
        }
        Ok(())
    }

    fn head_dim(&self) -> HeadDim {
        let width = |operand: &Operand| operand.geometry.shape()[3].try_into().unwrap_or(u32::MAX);
        HeadDim { qk: width(&self.q), v: width(&self.v) }
    }

    /// `config` with the values that this call decides.
    pub(crate) fn applied_to(&self, config: &Config) -> Config {
        Config {
            dtype: self.q.dtype,
            kv_dtype: self.k.dtype,
            out_dtype: self.out.dtype,
            head_dim: self.head_dim(),
            mask: self.options.mask.unwrap_or(config.mask),
            ..*config
        }
    }

    fn scale_log2(&self) -> f32 {
        let scale = self
            .options
            .scale
            .map_or_else(|| f64::from(self.head_dim().qk).sqrt().recip(), f64::from);
        (scale * std::f64::consts::LOG2_E) as f32
    }

    fn q_tiles(&self, kernel: &Kernel) -> u64 {
        (self.q.geometry.shape()[1] as u64).div_ceil(kernel.tile.rows.into())
    }

    /// The tiles of queries in the whole call.
    pub(crate) fn blocks(&self, kernel: &Kernel) -> u64 {
        let [batch, _, heads, _] = self.q.geometry.shape();
        self.q_tiles(kernel).saturating_mul(batch as u64).saturating_mul(heads as u64)
    }

    /// Tells the rules about this call on `kernel`.
    pub(crate) fn describe(&self, kernel: &Kernel, facts: &mut Facts) {
        let [batch, q_len, ..] = self.q.geometry.shape();
        let bits = [self.q, self.k, self.v, self.out]
            .iter()
            .fold(1 << 32, |bits, t| bits | t.address_bits());
        facts.set(Quantity::Batch, batch as u64);
        facts.set(Quantity::QLen, q_len as u64);
        facts.set(Quantity::KvLen, self.k.geometry.shape()[1] as u64);
        facts.set(Quantity::Alignment, 1 << u64::trailing_zeros(bits));
        let operands = [&self.q, &self.k, &self.v, &self.out];
        facts.set(
            Quantity::MinStride,
            operands
                .iter()
                .fold(u64::MAX, |least, operand| least.min(operand.geometry.smallest_step())),
        );
        facts.set(
            Quantity::MaxStrideBytes,
            operands.iter().flat_map(|operand| operand.byte_strides()).fold(0, u64::max),
        );
        facts.set(Quantity::Blocks, self.blocks(kernel));
        facts.set(
            Quantity::PositiveScale,
            self.options.scale.is_none_or(|scale| scale > 0.0).into(),
        );
    }

    /// The kernel's parameters, for a call that is not empty. The rules have bounded every count.
    pub(crate) fn params(&self, kernel: &Kernel, device: &Device) -> ForwardParams {
        let [batch, q_len, heads, qk_dim] = self.q.geometry.shape();
        let [_, kv_len, kv_heads, v_dim] = self.v.geometry.shape();
        let group = heads / kv_heads;
        // Half of the L2 cache is left to Q, the output and the cache's own partitioning.
        let kv_head_bytes =
            kv_len as u64 * (qk_dim + v_dim) as u64 * u64::from(self.k.dtype.bytes());
        let cached_kv_heads = (device.l2_bytes / 2 / kv_head_bytes.max(1)).max(1);
        let scale_log2 = self.scale_log2();
        ForwardParams {
            q: self.q.to_param(),
            k: self.k.to_param(),
            v: self.v.to_param(),
            out: self.out.to_param(),
            lse: self.lse.map_or(0, |(address, _)| address),
            batch: batch as i32,
            heads: heads as i32,
            group: group as i32,
            q_len: q_len as i32,
            kv_len: kv_len as i32,
            q_tiles: self.q_tiles(kernel) as i32,
            section_heads: (cached_kv_heads * group as u64).min((batch * heads) as u64) as i32,
            scale_log2,
            exact_scale_log2: f32::from_bits(scale_log2.to_bits().next_multiple_of(1 << 23)),
        }
    }
}
