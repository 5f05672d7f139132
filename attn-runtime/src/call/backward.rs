//! The backward pass of a call.

use std::marker::PhantomData;

use cudarc::driver::CudaStream;

use crate::signature::{Takes, option};
use crate::{Element, Result, Slice, SliceMut, ViewMut, dynamic};

/// The gradients of a call, from [`Call::backward`](crate::Call::backward). The same inputs always
/// give the same bits, except in dQ under `deterministic: false`.
///
/// ```
/// use std::sync::Arc;
///
/// use attn::cudarc::driver::CudaStream;
/// use attn::{Backward, ViewMut, bf16};
///
/// /// `pass` is `kernel.call(q, k, v).backward(out, &lse, d_out)`, on a variant with `backward: true`.
/// fn gradients<K>(
///     pass: Backward<K, bf16, bf16>,
///     stream: &Arc<CudaStream>,
///     [dq, dk, dv]: [ViewMut<bf16>; 3],
/// ) -> attn::Result<()> {
///     let mut workspace = stream.alloc_zeros::<u8>(pass.workspace_bytes()?)?;
///     pass.workspace(&mut workspace).launch(stream, dq, dk, dv)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct Backward<'a, K, Q, Kv> {
    pass: dynamic::Backward<'a>,
    kernel: PhantomData<fn() -> K>,
    elements: PhantomData<(Slice<'a, Q>, Slice<'a, Kv>)>,
}

impl<'a, K, Q: Element, Kv: Element> Backward<'a, K, Q, Kv> {
    pub(super) fn new(pass: dynamic::Backward<'a>) -> Self {
        Self { pass, kernel: PhantomData, elements: PhantomData }
    }

    /// Also writes the gradient of each head's sink.
    pub fn d_sinks(self, d_sinks: impl Into<SliceMut<'a, f32>>) -> Self
    where
        K: Takes<option::Sinks>,
    {
        Self::new(self.pass.d_sinks(d_sinks))
    }

    /// For `bias_grad: true`: also writes the gradient of the bias, which is 0 wherever the bias is not used. It has
    /// the bias's shape, and is summed over each axis of size 1.
    ///
    /// Along an axis on which the bias is expanded with a stride of 0, it may have the size 1, for the sum.
    pub fn d_bias(self, d_bias: ViewMut<'a, Q>) -> Self
    where
        K: Takes<option::DBias>,
    {
        Self::new(self.pass.d_bias(d_bias))
    }

    /// The gradient of the forward's log-sum-exp, laid out like it, if the loss depends on that: through a merge,
    /// or a z-loss.
    pub fn d_lse(self, d_lse: impl Into<Slice<'a, f32>>) -> Self {
        Self::new(self.pass.d_lse(d_lse))
    }

    /// Scratch memory of at least [`Self::workspace_bytes`].
    pub fn workspace(self, workspace: impl Into<SliceMut<'a, u8>>) -> Self {
        Self::new(self.pass.workspace(workspace))
    }

    /// The size of the workspace that this call needs: about 12 bytes for each head of each query, the lists of a
    /// sparse mask, and any f32 sums of gradients.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, or if no built kernel serves them.
    pub fn workspace_bytes(&self) -> Result<usize> {
        self.pass.workspace_bytes()
    }

    /// Enqueues the pass on `stream`, to overwrite `dq`, `dk` and `dv`. It does not allocate,
    /// synchronise or load anything.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel serves them, or if the driver fails a launch.
    pub fn launch(
        self,
        stream: &CudaStream,
        dq: ViewMut<'_, Q>,
        dk: ViewMut<'_, Kv>,
        dv: ViewMut<'_, Kv>,
    ) -> Result<()> {
        self.pass.launch(stream, dq, dk, dv)
    }
}
