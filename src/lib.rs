//! Specialised CUDA attention kernels, generated when your crate is built.
//!
//! A `variants.yaml` lists the kernels that you want, [`macro@attention_kernel`] gives one of them a
//! type, and [`Kernel::call`] runs it on [`View`]s of cudarc buffers. What cannot work is never
//! compiled: it is refused at build time, by the type system or before the launch, with a reason and
//! a remedy. A program that learns its dtype and options only at run time uses [`dynamic`] instead.
//!
//! ```no_run
//! # #![forbid(unsafe_code)]
//! use attn::{View, ViewMut, attention_kernel, bf16};
//!
//! #[attention_kernel(variant = "prefill", dtype = bf16, head_dim = 128, mask = causal)]
//! struct Prefill;
//!
//! # fn main() -> attn::Result<()> {
//! let context = attn::context(0)?;
//! let stream = context.default_stream();
//! let prefill = Prefill::load(&context)?;
//!
//! let (q_shape, kv_shape) = ([1, 512, 32, 128], [1, 512, 8, 128]);
//! let zeros = |shape: [usize; 4]| stream.alloc_zeros::<bf16>(shape.iter().product());
//! let (q, k, v, mut out) = (zeros(q_shape)?, zeros(kv_shape)?, zeros(kv_shape)?, zeros(q_shape)?);
//!
//! prefill
//!     .call(View::bshd(&q, q_shape)?, View::bshd(&k, kv_shape)?, View::bshd(&v, kv_shape)?)
//!     .launch(&stream, ViewMut::bshd(&mut out, q_shape)?)?;
//! # Ok(())
//! # }
//! ```

/// Makes a unit struct stand for some of the kernels in a `variants.yaml`.
///
/// The file is the one that the crate's build script passed to `attn_build::compile`; without one,
/// it is the default variants. `variant` names an entry, and any other key of the file narrows it.
/// The struct gains `load`, which gives a [`Kernel`]. If the variant has `inputs`, a struct for
/// [`Call::inputs`] is declared beside it, and one for [another framework's tensors](signature::TensorsOf).
///
/// What the annotation leaves open is chosen for each call among the values that were built: dtypes
/// and head dim by the tensors, the mask with [`Call::mask`], and an option by being given or not.
///
/// ```no_run
/// use attn::cudarc::driver::CudaStream;
/// use attn::{Kernel, Mask, View, ViewMut, attention_kernel, f16};
///
/// #[attention_kernel(variant = "prefill", dtype = f16)]
/// struct AnyPrefill;
///
/// fn self_attention(
///     kernel: &Kernel<AnyPrefill>,
///     stream: &CudaStream,
///     x: View<f16>,
///     out: ViewMut<f16>,
/// ) -> attn::Result<()> {
///     kernel.call(x, x, x).mask(Mask::Causal).launch(stream, out)
/// }
/// ```
///
/// Naming something that was built for no architecture is a compile error on that argument.
pub use attn_macros::attention_kernel;

/// Embeds the kernels of the variants that it names, or of the whole file, as a [`dynamic::Catalogue`].
///
/// The file is the one that [`macro@attention_kernel`] reads. The result is a constant, and each use of the macro
/// embeds its own copy of the kernels, so keep it in one `static`.
///
/// ```no_run
/// use attn::dynamic::Catalogue;
///
/// static EVERYTHING: Catalogue = attn::catalogue!();
/// static SERVING: Catalogue = attn::catalogue!("prefill", "decode");
/// ```
pub use attn_macros::catalogue;
pub use attn_runtime::{
    Append, Backward, CacheCopy, Call, Element, Error, ErrorKind, Index, Input, InputElement,
    Kernel, KvCache, Limits, MaskView, Merge, MergeBackward, Paged, Result, Rope, RopeLayout,
    Signature, Slice, SliceMut, Slots, SortedTiles, Splits, Varlen, View, ViewMut, context,
};
#[doc(no_inline)]
pub use attn_runtime::{F8E4M3, bf16, cudarc, f16};
pub use attn_spec::{
    Accum, BlockSide, Dtype, Family, HeadDim, Layout, Mask, ParseError, Quant, Softmax, Version,
    cudnn,
};

/// Kernels that are chosen at run time: for a server that reads its model's config at start-up, and for an adapter
/// to another framework, with raw pointers and a foreign stream.
///
/// [`catalogue!`] embeds several variants, [`Kernels::select`](dynamic::Kernels::select) says whether they serve a
/// config, and [`Kernels::call`](dynamic::Kernels::call) takes dtypes and options as values.
///
/// ```no_run
/// use attn::dynamic::{AttentionConfig, Catalogue, View, ViewMut};
/// use attn::{Dtype, Mask};
///
/// static CATALOGUE: Catalogue = attn::catalogue!();
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (torch_dtype, head_dim) = ("bfloat16", 128);
/// let (context, dtype): (_, Dtype) = (attn::context(0)?, torch_dtype.parse()?);
/// let config = AttentionConfig::new(dtype, head_dim).mask(Mask::Causal);
/// let prefill = CATALOGUE.load_lazily(&context)?.select(&config)?;
///
/// let (stream, shape) = (context.default_stream(), [1, 512, 8, head_dim as usize]);
/// let zeros = || stream.alloc_zeros::<u8>(shape.iter().product::<usize>() * dtype.bytes() as usize);
/// let (x, mut out) = (zeros()?, zeros()?);
/// let x = View::bshd(&x, dtype, shape)?;
/// prefill.call(x, x, x).launch(&stream, ViewMut::bshd(&mut out, dtype, shape)?)?;
/// # Ok(())
/// # }
/// ```
pub mod dynamic {
    pub use attn_runtime::dynamic::{
        Append, Backward, CacheCopy, Call, Catalogue, Input, Kernels, Merge, MergeBackward, View,
        ViewMut,
    };
    pub use attn_spec::AttentionConfig;
}

/// The bounds that type a call, for code that is generic over kernels.
pub mod signature {
    pub use attn_runtime::signature::{
        Caches, Complete, Give, InputsOf, Merges, Reads, Takes, TensorsOf, Writes, option,
    };
    #[doc(hidden)]
    pub use attn_runtime::signature::{Needs, Nothing};
}

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

include!(concat!(env!("OUT_DIR"), "/default_catalogue.rs"));
