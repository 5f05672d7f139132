//! An annotated kernel, loaded on a candle device.

use std::fmt::{self, Debug};

use attn::Signature;
use attn_runtime::engine::Engine;
use candle_core::{Device, Result, Tensor};

use crate::attention::{Attention, Kernels};
use crate::error::wrap;
use crate::memory::cuda_device;
use crate::{Call, merge};

/// The kernels of the annotated type `K`, loaded on one GPU. Clones share the loaded code.
///
/// ```no_run
/// #[attn::attention_kernel(variant = "prefill", mask = causal)]
/// struct Prefill;
///
/// let kernel = attn_candle::Kernel::<Prefill>::load(&candle_core::Device::new_cuda(0)?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Kernel<K>(attn::Kernel<K>);

impl<K: Signature> Kernel<K> {
    /// Loads every kernel that a call on `device` might need.
    ///
    /// # Errors
    ///
    /// If it is no CUDA device, or if none of them can run there.
    pub fn load(device: &Device) -> Result<Self> {
        let stream = cuda_device("the device", device)?.cuda_stream();
        attn::Kernel::load(stream.context()).map(Self).map_err(wrap)
    }

    /// Begins a call of softmax(scale Q Kᵀ) V on tensors of `[batch, sequence, heads, dim]`.
    ///
    /// Any strides will do if the last is 1, so `[batch, heads, sequence, dim]` needs only
    /// `transpose(1, 2)`. `k` and `v` may have fewer heads than `q`.
    pub fn call(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Call<K, K::Fresh> {
        Call::new(Attention::new(Kernels::Annotated(Engine::of(&self.0).clone()), [q, k, v]))
    }

    /// Merges two results of [`Call::run_with_lse`] over disjoint keys into the result over all those
    /// keys. If the variant has `backward: true`, gradients flow through both results to both parts.
    ///
    /// # Errors
    ///
    /// If the parts disagree, or if no built kernel writes their dtype and head dim.
    pub fn merge(
        &self,
        first: (&Tensor, &Tensor),
        second: (&Tensor, &Tensor),
    ) -> Result<(Tensor, Tensor)> {
        merge::run(Engine::of(&self.0), [first.0, first.1, second.0, second.1].map(Tensor::clone))
    }
}

impl<K> Clone for Kernel<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Debug for Kernel<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
