//! The arrays of a call: the shapes that their rows in the table of inputs give them.

use attn_spec::inputs::{Dim, Fit, Role};
use attn_spec::params::Tensor;
use attn_spec::text::distinct;

use super::{Request, Sizes};
use crate::Result;
use crate::error::require;

/// Contiguous elements in device memory.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    /// The address of the first.
    pub address: u64,
    /// How many there are.
    pub len: usize,
}

impl Request {
    /// The address of an array, or 0 if the call has none.
    pub(crate) fn address_of(&self, role: Role) -> u64 {
        self.arrays[role].map_or(0, |array| array.address)
    }

    pub(crate) fn len_of(&self, role: Role) -> usize {
        self.arrays[role].map_or(0, |array| array.len)
    }

    fn size_of(&self, dim: Dim, sizes: &Sizes) -> u64 {
        match dim {
            Dim::Batch => sizes.batch(),
            Dim::KvBatch => self.k.geometry.shape()[0] as u64,
            Dim::Sequences => sizes.sequences,
            Dim::Boundaries => sizes.sequences.saturating_add(1),
            Dim::TableWidth => self.table_width(),
            Dim::Queries => sizes.q.tokens,
            Dim::Keys => sizes.kv.tokens,
            Dim::KeyBlocks => sizes.kv.tokens.div_ceil(32),
            Dim::Heads => sizes.heads,
            Dim::KvHeads => sizes.kv_heads,
            Dim::QkBlocks => self.q.geometry.shape()[3] as u64 / 32,
            Dim::VDim => self.v.geometry.shape()[3] as u64,
            Dim::Pair => 2,
        }
    }

    /// The shape of an array of this call.
    pub fn dims_of(&self, role: Role) -> Vec<usize> {
        let sizes = self.sizes();
        let axes =
            role.extent().axes.iter().filter(|&&dim| !sizes.is_packed() || dim != Dim::Batch);
        axes.map(|&dim| self.size_of(dim, &sizes) as usize).collect()
    }

    /// The elements of `array` that a kernel may touch, once it is known to hold them.
    pub(super) fn checked_len(&self, role: Role, array: &Array, sizes: &Sizes) -> Result<usize> {
        let (extent, name, len) = (role.extent(), role.name(), array.len as u64);
        let axes = extent.axes.iter().map(|&dim| self.size_of(dim, sizes));
        let (needed, meaning) = (axes.fold(1, u64::saturating_mul), extent.meaning);
        match extent.fit {
            Fit::ByKernel => {}
            Fit::AtLeast => {
                require!(
                    len >= needed,
                    "{name} has {len} elements, and needs {needed} for {meaning}"
                );
                return Ok(needed as usize);
            }
            Fit::Exact => {
                require!(len == needed, "{name} has {len} elements, and needs {needed}: {meaning}")
            }
            Fit::ExactOrOne => require!(
                len == needed || len == 1,
                "{name} has {len} elements, and needs {}: {meaning}",
                distinct([1, needed].map(|len| len.to_string())).join(" or ")
            ),
        }
        Ok(array.len)
    }

    /// `array` with the strides of its axes, as a kernel takes it.
    pub(crate) fn as_param(&self, role: Role, array: &Array, sizes: &Sizes) -> Tensor {
        let mut tensor = Tensor { address: array.address, ..Tensor::default() };
        if role.extent().fit == Fit::ExactOrOne && array.len <= 1 {
            return tensor;
        }
        let mut stride = role.element().bytes() as i64;
        for &dim in role.extent().axes.iter().rev() {
            match dim {
                Dim::Batch if sizes.is_packed() => {}
                Dim::Batch | Dim::KvBatch | Dim::Sequences | Dim::Boundaries => {
                    tensor.batch_stride = stride
                }
                Dim::Queries | Dim::Keys | Dim::KeyBlocks => tensor.token_stride = stride,
                Dim::Heads | Dim::KvHeads => tensor.head_stride = stride,
                Dim::TableWidth | Dim::QkBlocks | Dim::VDim | Dim::Pair => {}
            }
            // Only the strides of an empty array can wrap, and those are never used.
            stride = stride.wrapping_mul(self.size_of(dim, sizes) as i64);
        }
        tensor
    }
}
