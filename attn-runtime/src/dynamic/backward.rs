//! The backward pass, with dtypes as values.

use cudarc::driver::{CudaStream, sys};

use super::arguments::Arguments;
use super::{View, ViewMut};
use crate::error::require;
use crate::request::{Gradients, Request, Role};
use crate::stream::Stream;
use crate::{Result, Slice, SliceMut};

/// The gradients of a call, from [`Call::backward`](super::Call::backward). The same inputs always give the same
/// bits, except in dQ under `deterministic: false`.
///
/// ```no_run
/// use std::sync::Arc;
///
/// use attn::cudarc::driver::{CudaSlice, CudaStream};
/// use attn::dynamic::{Kernels, View, ViewMut};
///
/// fn gradients(
///     kernels: &Kernels,
///     stream: &Arc<CudaStream>,
///     [q, k, v, out, d_out]: [View; 5],
///     lse: &CudaSlice<f32>,
///     [dq, dk, dv]: [ViewMut; 3],
/// ) -> attn::Result<()> {
///     let pass = kernels.call(q, k, v).backward(out, lse, d_out);
///     let mut workspace = stream.alloc_zeros::<u8>(pass.workspace_bytes()?)?;
///     pass.workspace(&mut workspace).launch(stream, dq, dk, dv)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct Backward<'a> {
    pub(super) arguments: Arguments<'a>,
    pub(super) out: View<'a>,
    pub(super) d_out: View<'a>,
    pub(super) d_bias: Option<ViewMut<'a>>,
    /// Whether the call had also asked for the log-sum-exp to be written.
    pub(super) had_lse: bool,
}

impl<'a> Backward<'a> {
    /// Also writes the gradient of each head's sink.
    pub fn d_sinks(mut self, d_sinks: impl Into<SliceMut<'a, f32>>) -> Self {
        self.arguments.write(Role::DSinks, d_sinks.into());
        self
    }

    /// As the [typed pass's](crate::Backward::d_bias). It has the dtype of the bias, and its axes are given in the
    /// same order.
    pub fn d_bias(mut self, d_bias: impl Into<ViewMut<'a>>) -> Self {
        self.d_bias = Some(d_bias.into());
        self
    }

    /// As the [typed pass's](crate::Backward::d_lse).
    pub fn d_lse(mut self, d_lse: impl Into<Slice<'a, f32>>) -> Self {
        self.arguments.read(Role::DLse, d_lse.into());
        self
    }

    /// Scratch memory of at least [`Self::workspace_bytes`].
    pub fn workspace(mut self, workspace: impl Into<SliceMut<'a, u8>>) -> Self {
        self.arguments.write(Role::Workspace, workspace.into());
        self
    }

    /// As the [typed pass's](crate::Backward::workspace_bytes).
    ///
    /// # Errors
    ///
    /// If the arguments disagree, or if no built kernel serves them.
    pub fn workspace_bytes(&self) -> Result<usize> {
        let forward = Request { out: self.out.outline(), ..self.arguments.outline()? };
        let mut request = forward.backward(self.d_out.outline());
        let d_bias = self.d_bias.as_ref().map(ViewMut::outline);
        request.gradients = request.gradients.map(|all| Gradients { d_bias, ..all });
        self.arguments.engine.selector().workspace_bytes(&request)
    }

    /// Enqueues the pass on `stream`, to overwrite `dq`, `dk` and `dv`. Once its kernel is loaded it does not
    /// allocate or synchronise.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel serves them, or if the driver fails a launch.
    pub fn launch<'o>(
        self,
        stream: &CudaStream,
        dq: impl Into<ViewMut<'o>>,
        dk: impl Into<ViewMut<'o>>,
        dv: impl Into<ViewMut<'o>>,
    ) -> Result<()> {
        self.launch_on(Stream::Cudarc(stream), [dq.into(), dk.into(), dv.into()])
    }

    /// Enqueues the pass on another framework's stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the context that the kernels are loaded in, or null for that context's
    /// default stream.
    ///
    /// # Errors
    ///
    /// As for [`Self::launch`], and if a buffer is cudarc's: every one must come from a `from_raw`.
    pub unsafe fn launch_raw<'o>(
        self,
        stream: sys::CUstream,
        dq: impl Into<ViewMut<'o>>,
        dk: impl Into<ViewMut<'o>>,
        dv: impl Into<ViewMut<'o>>,
    ) -> Result<()> {
        let stream = Stream::Foreign(stream, self.arguments.engine.context());
        self.launch_on(stream, [dq.into(), dk.into(), dv.into()])
    }

    fn launch_on(mut self, stream: Stream, [mut dq, mut dk, mut dv]: [ViewMut; 3]) -> Result<()> {
        require!(
            !self.had_lse,
            "the backward pass writes no lse; give the forward's to `backward` alone"
        );
        stream.with_buffers(|| {
            let (out, d_out) =
                (self.out.acquire("the output", stream)?, self.d_out.acquire("d_out", stream)?);
            let (dq, dk, dv) =
                (dq.acquire("dq", stream)?, dk.acquire("dk", stream)?, dv.acquire("dv", stream)?);
            let d_bias = self.d_bias.as_mut().map(|d| d.acquire("d_bias", stream)).transpose()?;
            let gradients = Gradients {
                d_out: d_out.0,
                of_inputs: [dq.0, dk.0, dv.0],
                d_bias: d_bias.as_ref().map(|d_bias| d_bias.0),
            };
            // SAFETY: the guards live to the end of this block.
            unsafe { self.arguments.launch(stream, out.0, Some(gradients)) }
        })
    }
}
