//! The backward pass of a merge, with its dtype as a value.

use cudarc::driver::{CudaStream, sys};

use super::{View, ViewMut};
use crate::engine::Engine;
use crate::request::MergeBackwardRequest;
use crate::stream::Stream;
use crate::{Result, Slice, SliceMut};

/// The gradients of a merge, from [`Kernels::merge_backward`](super::Kernels::merge_backward).
///
/// ```no_run
/// use attn::cudarc::driver::CudaStream;
/// use attn::dynamic::{Kernels, View, ViewMut};
/// use attn::{Slice, SliceMut};
///
/// fn gradients(
///     kernels: &Kernels,
///     stream: &CudaStream,
///     [first, second]: [(View, Slice<f32>); 2],
///     d_out: View,
///     [d_first, d_second]: [(ViewMut, SliceMut<f32>); 2],
/// ) -> attn::Result<()> {
///     kernels.merge_backward(first, second, d_out).launch(stream, d_first, d_second)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct MergeBackward<'a> {
    engine: &'a Engine,
    parts: [(View<'a>, Slice<'a, f32>); 2],
    d_out: View<'a>,
    d_lse: Option<Slice<'a, f32>>,
}

impl<'a> MergeBackward<'a> {
    pub(crate) fn new(
        engine: &'a Engine,
        parts: [(View<'a>, Slice<'a, f32>); 2],
        d_out: View<'a>,
    ) -> Self {
        Self { engine, parts, d_out, d_lse: None }
    }

    /// The gradient of the merged log-sum-exp, if the loss depends on that, as when it was merged again.
    pub fn d_lse(mut self, d_lse: impl Into<Slice<'a, f32>>) -> Self {
        self.d_lse = Some(d_lse.into());
        self
    }

    /// As the [typed pass's](crate::MergeBackward::launch).
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel with `backward` has this head dim, or if the driver fails
    /// the launch.
    pub fn launch<'o>(
        self,
        stream: &CudaStream,
        d_first: (impl Into<ViewMut<'o>>, impl Into<SliceMut<'o, f32>>),
        d_second: (impl Into<ViewMut<'o>>, impl Into<SliceMut<'o, f32>>),
    ) -> Result<()> {
        self.launch_on(Stream::Cudarc(stream), [converted(d_first), converted(d_second)])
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
        d_first: (impl Into<ViewMut<'o>>, impl Into<SliceMut<'o, f32>>),
        d_second: (impl Into<ViewMut<'o>>, impl Into<SliceMut<'o, f32>>),
    ) -> Result<()> {
        let stream = Stream::Foreign(stream, self.engine.context());
        self.launch_on(stream, [converted(d_first), converted(d_second)])
    }

    fn launch_on(self, stream: Stream, mut of_parts: [(ViewMut, SliceMut<f32>); 2]) -> Result<()> {
        stream.with_buffers(|| {
            let [first, second] = self.parts.each_ref().map(|(out, lse)| -> Result<_> {
                Ok((out.acquire("a part", stream)?, lse.acquire("a part's lse", stream)?))
            });
            let (parts, d_out) = ([first?, second?], self.d_out.acquire("d_out", stream)?);
            let d_lse = self.d_lse.as_ref().map(|lse| lse.acquire("d_lse", stream)).transpose()?;
            let [first, second] = of_parts.each_mut().map(|(out, lse)| -> Result<_> {
                Ok((out.acquire("a part's d_out", stream)?, lse.acquire("a part's d_lse", stream)?))
            });
            let of_parts = [first?, second?];
            let request = MergeBackwardRequest {
                parts: parts.each_ref().map(|(out, lse)| (out.0, lse.0)),
                d_out: d_out.0,
                d_lse: d_lse.as_ref().map(|d_lse| d_lse.0),
                of_parts: of_parts.each_ref().map(|(out, lse)| (out.0, lse.0)),
            };
            // SAFETY: the views were checked against the lengths that `DevicePtr` and `DevicePtrMut` report,
            // which are trusted, as `Slice` documents. Their guards outlive the launch.
            unsafe { self.engine.merge_backward_on(stream, &request) }
        })
    }
}

fn converted<'o>(
    (d_out, d_lse): (impl Into<ViewMut<'o>>, impl Into<SliceMut<'o, f32>>),
) -> (ViewMut<'o>, SliceMut<'o, f32>) {
    (d_out.into(), d_lse.into())
}
