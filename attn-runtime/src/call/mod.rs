//! The typed calls. Each wraps its counterpart in `dynamic`, and moves what it can of the checks to compile time.

mod append;
mod backward;
mod copy;
mod lengths;
mod merge;
mod options;

use std::marker::PhantomData;

use cudarc::driver::CudaStream;

pub use append::Append;
pub use backward::Backward;
pub use copy::CacheCopy;
pub use lengths::{Paged, Varlen};
pub use merge::{Merge, MergeBackward};

use crate::signature::{Complete, Takes, Writes, option};
use crate::{Element, Result, Slice, SliceMut, SortedTiles, View, ViewMut, dynamic};

/// A call that is being put together. `State` records which needed options it still lacks.
///
/// ```
/// use attn::cudarc::driver::{CudaSlice, CudaStream};
/// use attn::{Kernel, Mask, View, ViewMut, attention_kernel, f16};
///
/// #[attention_kernel(variant = "prefill", dtype = f16)]
/// struct Prefill;
///
/// fn attend(
///     kernel: &Kernel<Prefill>,
///     stream: &CudaStream,
///     [q, k, v]: [View<f16>; 3],
///     out: ViewMut<f16>,
///     lse: &mut CudaSlice<f32>,
/// ) -> attn::Result<()> {
///     // The annotation leaves the mask open, so `launch` does not compile without it.
///     kernel.call(q, k, v).mask(Mask::Causal).scale(0.1).lse(lse).launch(stream, out)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct Call<'a, K, Q, Kv, State> {
    call: dynamic::Call<'a>,
    types: PhantomData<fn() -> (K, State)>,
    elements: PhantomData<(Slice<'a, Q>, Slice<'a, Kv>)>,
}

impl<'a, K, Q: Element, Kv: Element, State> Call<'a, K, Q, Kv, State> {
    pub(crate) fn new(call: dynamic::Call<'a>) -> Self {
        Self { call, types: PhantomData, elements: PhantomData }
    }

    /// The size of the workspace that this call needs, which may be 0. It follows from shapes, options
    /// and stated limits, and not from the lengths in device memory.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, or if no built kernel serves them.
    pub fn workspace_bytes(&self) -> Result<usize>
    where
        State: Complete,
    {
        self.call.workspace_bytes()
    }

    /// Enqueues the call on `stream`. It does not allocate, synchronise or load anything, so a CUDA
    /// graph can capture it.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel serves them, or if the driver fails a launch.
    pub fn launch<Out: Element>(self, stream: &CudaStream, out: ViewMut<'_, Out>) -> Result<()>
    where
        K: Writes<Q, Out>,
        State: Complete,
    {
        self.call.launch(stream, out)
    }

    /// The size of the buffer that [`Self::sort_tiles`] fills: about five bytes for each tile of scores.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, or if no built kernel serves them.
    pub fn sorted_tiles_bytes(&self) -> Result<usize>
    where
        State: Complete,
    {
        self.call.sorted_tiles_bytes()
    }

    /// Enqueues only the first step of a call with `bool_mask`, `block_mask` or `visible`, which sorts its tiles
    /// into hidden, mixed and whole. The result goes into `buffer`, for the forward and the backward pass of every
    /// layer that has the same masks: see [`Self::sorted_tiles`]. Q, K and V are not read, and a CUDA graph can
    /// capture it.
    ///
    /// # Errors
    ///
    /// As for [`Self::launch`], and if the call has no such mask or `buffer` is too small.
    pub fn sort_tiles<'t>(
        self,
        stream: &CudaStream,
        buffer: impl Into<SliceMut<'t, u8>>,
    ) -> Result<SortedTiles>
    where
        State: Complete,
    {
        self.call.sort_tiles(stream, buffer)
    }

    /// Turns to the backward pass of this call, given the forward's `out` and `lse`, and the gradient
    /// of `out`. Every option must be as it was in the forward pass.
    pub fn backward(
        self,
        out: View<'a, Q>,
        lse: impl Into<Slice<'a, f32>>,
        d_out: View<'a, Q>,
    ) -> Backward<'a, K, Q, Kv>
    where
        K: Takes<option::Backward>,
        State: Complete,
    {
        Backward::new(self.call.backward(out, lse, d_out))
    }
}
