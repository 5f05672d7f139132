//! The forward pass, with options and dtypes as values. `call/options.rs` declares its options.

use cudarc::driver::{CudaStream, sys};

use super::arguments::Arguments;
use super::{Backward, Input, View, ViewMut};
use crate::engine::Engine;
use crate::request::Role;
use crate::stream::Stream;
use crate::{Result, Slice, SliceMut, SortedTiles};

/// A call that is being put together, from [`Kernels::call`](super::Kernels::call).
///
/// It has the options of the [typed call](crate::Call). What is a type error there is refused here by `launch`,
/// before anything is enqueued.
///
/// ```no_run
/// use attn::cudarc::driver::CudaStream;
/// use attn::dynamic::{Kernels, View, ViewMut};
///
/// fn attend(
///     kernels: &Kernels,
///     stream: &CudaStream,
///     [q, k, v]: [View; 3],
///     softcap: Option<f32>,
///     out: ViewMut,
/// ) -> attn::Result<()> {
///     let mut call = kernels.call(q, k, v).mask(attn::Mask::Causal);
///     if let Some(cap) = softcap {
///         call = call.softcap(cap);
///     }
///     call.launch(stream, out)
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct Call<'a> {
    pub(crate) arguments: Arguments<'a>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(engine: &'a Engine, qkv: [View<'a>; 3]) -> Self {
        Self { arguments: Arguments::new(engine, qkv) }
    }

    /// As the [typed call's](crate::Call::bias). The bias has the dtype of Q.
    ///
    /// [`View::bhsd`] takes it as `[batch, heads, queries, keys]`. [`View::strided`] and [`View::from_raw`] take the
    /// sequence before the heads, as for any tensor: `[batch, queries, heads, keys]`.
    pub fn bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.arguments.bias = Some(bias.into());
        self
    }

    /// As the [typed call's](crate::Call::k_rope). It has the dtype of K.
    pub fn k_rope(mut self, k_rope: impl Into<View<'a>>) -> Self {
        self.arguments.k_rope = Some(k_rope.into());
        self
    }

    /// Gives one of the variant's `inputs`, by its name. A call must give them all.
    pub fn input(mut self, name: &'a str, input: impl Into<Input<'a>>) -> Self {
        self.arguments.inputs.push((name, input.into()));
        self
    }

    /// As the [typed call's](crate::Call::sorted_tiles_bytes).
    pub fn sorted_tiles_bytes(&self) -> Result<usize> {
        self.arguments.engine.selector().sorted_tiles_bytes(&self.arguments.outline()?)
    }

    /// As the [typed call's](crate::Call::sort_tiles).
    pub fn sort_tiles<'t>(
        self,
        stream: &CudaStream,
        buffer: impl Into<SliceMut<'t, u8>>,
    ) -> Result<SortedTiles> {
        self.sort_tiles_on(Stream::Cudarc(stream), buffer.into())
    }

    /// [`Self::sort_tiles`] on another framework's stream.
    ///
    /// # Safety
    ///
    /// That of [`Self::launch_raw`].
    pub unsafe fn sort_tiles_raw<'t>(
        self,
        stream: sys::CUstream,
        buffer: impl Into<SliceMut<'t, u8>>,
    ) -> Result<SortedTiles> {
        let stream = Stream::Foreign(stream, self.arguments.engine.context());
        self.sort_tiles_on(stream, buffer.into())
    }

    fn sort_tiles_on(mut self, stream: Stream, buffer: SliceMut<u8>) -> Result<SortedTiles> {
        stream.with_buffers(|| self.arguments.sort_tiles(stream, buffer))
    }

    /// The shape that the output must have: `[batch, queries, heads, V's head dim]`.
    pub fn out_shape(&self) -> [usize; 4] {
        self.arguments.out_shape()
    }

    /// The shape of what [`Self::lse`] is written as: `[batch, heads, queries]`.
    pub fn lse_shape(&self) -> [usize; 3] {
        let [batch, queries, heads, _] = self.out_shape();
        [batch, heads, queries]
    }

    /// The size of the workspace that this call needs, which may be 0. It follows from shapes, options
    /// and stated limits, and not from the lengths in device memory.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, or if no built kernel serves them.
    pub fn workspace_bytes(&self) -> Result<usize> {
        self.arguments.engine.selector().workspace_bytes(&self.arguments.outline()?)
    }

    /// Enqueues the call on `stream`. Once its kernel is loaded it does not allocate or synchronise, so a CUDA
    /// graph can capture it.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel serves them, or if the driver fails a launch.
    pub fn launch<'o>(self, stream: &CudaStream, out: impl Into<ViewMut<'o>>) -> Result<()> {
        self.launch_on(Stream::Cudarc(stream), out.into())
    }

    /// Enqueues the call on another framework's stream.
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
        out: impl Into<ViewMut<'o>>,
    ) -> Result<()> {
        let stream = Stream::Foreign(stream, self.arguments.engine.context());
        self.launch_on(stream, out.into())
    }

    fn launch_on(mut self, stream: Stream, mut out: ViewMut) -> Result<()> {
        stream.with_buffers(|| {
            let (out, _guard) = out.acquire("the output", stream)?;
            // SAFETY: the guard lives to the end of this block.
            unsafe { self.arguments.launch(stream, out, None) }
        })
    }

    /// Turns to the backward pass of this call, given the forward's `out` and `lse`, and the gradient
    /// of `out`. Every option must be as it was in the forward pass.
    pub fn backward(
        mut self,
        out: impl Into<View<'a>>,
        lse: impl Into<Slice<'a, f32>>,
        d_out: impl Into<View<'a>>,
    ) -> Backward<'a> {
        let had_lse = self.arguments.has(Role::Lse);
        self.arguments.read(Role::Lse, lse.into());
        let (out, d_out) = (out.into(), d_out.into());
        Backward { arguments: self.arguments, out, d_out, d_bias: None, had_lse }
    }
}
