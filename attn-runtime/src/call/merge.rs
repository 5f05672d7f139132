//! Merging the results of two calls, and the backward pass of that.

use std::marker::PhantomData;

use cudarc::driver::CudaStream;

use crate::{Element, Result, Slice, SliceMut, ViewMut, dynamic};

/// Two results to merge, from [`Kernel::merge`](crate::Kernel::merge).
///
/// ```
/// use attn::cudarc::driver::CudaStream;
/// use attn::{Kernel, Slice, View, ViewMut, attention_kernel, bf16};
///
/// #[attention_kernel(variant = "decode")]
/// struct Decode;
///
/// /// Cascade attention: one result over a shared prefix, and one over each sequence's own keys.
/// fn cascade(
///     kernel: &Kernel<Decode>,
///     stream: &CudaStream,
///     [prefix, own]: [(View<bf16>, Slice<f32>); 2],
///     out: ViewMut<bf16>,
/// ) -> attn::Result<()> {
///     kernel.merge(prefix, own).launch(stream, out)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct Merge<'a, T> {
    merge: dynamic::Merge<'a>,
    element: PhantomData<Slice<'a, T>>,
}

impl<'a, T: Element> Merge<'a, T> {
    pub(crate) fn new(merge: dynamic::Merge<'a>) -> Self {
        Self { merge, element: PhantomData }
    }

    /// Also writes the merged log-sum-exp, with which the result can be merged again.
    pub fn lse(self, lse: impl Into<SliceMut<'a, f32>>) -> Self {
        Self::new(self.merge.lse(lse))
    }

    /// Enqueues the merge on `stream`. Of a row whose log-sum-exp is -inf, the output is not used.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel has this head dim, or if the driver fails the launch.
    pub fn launch(self, stream: &CudaStream, out: ViewMut<'_, T>) -> Result<()> {
        self.merge.launch(stream, out)
    }
}

/// The gradients of a merge, from [`Kernel::merge_backward`](crate::Kernel::merge_backward).
///
/// ```
/// use attn::cudarc::driver::CudaStream;
/// use attn::{MergeBackward, SliceMut, ViewMut, bf16};
///
/// /// `pass` is `kernel.merge_backward(first, second, d_out)`, on a variant with `backward: true`.
/// fn gradients(
///     pass: MergeBackward<bf16>,
///     stream: &CudaStream,
///     [d_first, d_second]: [(ViewMut<bf16>, SliceMut<f32>); 2],
/// ) -> attn::Result<()> {
///     pass.launch(stream, d_first, d_second)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct MergeBackward<'a, T> {
    pass: dynamic::MergeBackward<'a>,
    element: PhantomData<Slice<'a, T>>,
}

impl<'a, T: Element> MergeBackward<'a, T> {
    pub(crate) fn new(pass: dynamic::MergeBackward<'a>) -> Self {
        Self { pass, element: PhantomData }
    }

    /// The gradient of the merged log-sum-exp, if the loss depends on that, as when it was merged again.
    pub fn d_lse(self, d_lse: impl Into<Slice<'a, f32>>) -> Self {
        Self::new(self.pass.d_lse(d_lse))
    }

    /// Enqueues the pass on `stream`, to overwrite the gradients of each part's output and log-sum-exp. They are the
    /// `d_out` and the [`d_lse`](crate::Backward::d_lse) of that part's own backward pass. A row whose log-sum-exp is
    /// -inf gets zeros, whatever its output holds.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel with `backward` has this head dim, or if the driver fails
    /// the launch.
    pub fn launch<'o>(
        self,
        stream: &CudaStream,
        d_first: (ViewMut<'o, T>, impl Into<SliceMut<'o, f32>>),
        d_second: (ViewMut<'o, T>, impl Into<SliceMut<'o, f32>>),
    ) -> Result<()> {
        self.pass.launch(stream, d_first, d_second)
    }
}
