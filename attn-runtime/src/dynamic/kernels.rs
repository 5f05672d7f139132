//! One handle over the kernels of a catalogue.

use std::fmt::{self, Debug};
use std::sync::Arc;

use attn_spec::AttentionConfig;
use cudarc::driver::CudaContext;

use super::{Call, Merge, MergeBackward, View};
use crate::engine::Engine;
use crate::{Result, Slice};

/// The kernels of a [`Catalogue`](super::Catalogue) in one context, or those that were selected for one config.
///
/// Clones share the loaded code, and any thread may call them. Where several variants have a kernel for a call,
/// the first in the catalogue serves it.
///
/// ```no_run
/// use attn::dynamic::AttentionConfig;
/// use attn::{ErrorKind, Layout, Mask};
///
/// # let (torch_dtype, head_dim) = ("bfloat16", 128);
/// let all = attn::catalogue!().load_lazily(&attn::context(0)?)?;
/// let config = AttentionConfig::new(torch_dtype.parse()?, head_dim).mask(Mask::Causal).layout(Layout::Paged);
/// match all.select(&config) {
///     Ok(decode) => println!("serving with {decode:?}"),
///     Err(why) if why.kind() == ErrorKind::NotBuilt => eprintln!("rebuild for this model: {why}"),
///     Err(why) => eprintln!("this model cannot be served here: {why}"),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Kernels {
    pub(crate) engine: Arc<Engine>,
    /// That of the whole catalogue.
    whole: Arc<Engine>,
}

impl Kernels {
    pub(super) fn new(engine: Engine) -> Self {
        let whole = Arc::new(engine);
        Self { engine: whole.clone(), whole }
    }

    /// The catalogue's kernels that serve `config` on this GPU, loaded. It needs no tensor, so a server can ask
    /// at start-up.
    ///
    /// Calls on the result need not repeat the config's choices, such as its mask, and one that contradicts it
    /// is refused. Rules about a call itself, such as those on alignment and lengths, still wait for the call.
    ///
    /// # Errors
    ///
    /// [`NotBuilt`](crate::ErrorKind::NotBuilt) with what to add to the build, or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) with the rules that refuse the config on this GPU. FP8
    /// queries without an `out_dtype` are an [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
    pub fn select(&self, config: &AttentionConfig) -> Result<Self> {
        let engine = Arc::new(self.whole.select(config)?);
        Ok(Self { engine, whole: self.whole.clone() })
    }

    /// The catalogue's kernels of the variant called `name`, loaded. This is how a program reaches a variant that
    /// has a `visible` or a `score` function.
    ///
    /// Calls on the result need not repeat a choice, such as the mask, for which the variant has only one value.
    ///
    /// # Errors
    ///
    /// [`NotBuilt`](crate::ErrorKind::NotBuilt) if the catalogue lacks it, or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) with the rules that refuse it on this GPU.
    pub fn select_variant(&self, name: &str) -> Result<Self> {
        let engine = Arc::new(self.whole.select_variant(name)?);
        Ok(Self { engine, whole: self.whole.clone() })
    }

    /// Begins a call of softmax(scale Q Kᵀ) V. `k` and `v` may have fewer heads than `q` (GQA).
    ///
    /// Unless these kernels were [selected](Self::select), the tensors and the options that the call is given
    /// choose its kernel, and every other option is at its default.
    pub fn call<'a>(
        &'a self,
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
    ) -> Call<'a> {
        Call::new(&self.engine, [q.into(), k.into(), v.into()])
    }

    /// Begins to merge two results over disjoint keys, each an output with its log-sum-exp, into the
    /// result over all those keys. A sink must have been counted in only one of them.
    pub fn merge<'a>(
        &'a self,
        first: (impl Into<View<'a>>, impl Into<Slice<'a, f32>>),
        second: (impl Into<View<'a>>, impl Into<Slice<'a, f32>>),
    ) -> Merge<'a> {
        Merge::new(
            &self.engine,
            [(first.0.into(), first.1.into()), (second.0.into(), second.1.into())],
        )
    }

    /// As the [typed kernel's](crate::Kernel::merge_backward).
    pub fn merge_backward<'a>(
        &'a self,
        first: (impl Into<View<'a>>, impl Into<Slice<'a, f32>>),
        second: (impl Into<View<'a>>, impl Into<Slice<'a, f32>>),
        d_out: impl Into<View<'a>>,
    ) -> MergeBackward<'a> {
        let parts = [(first.0.into(), first.1.into()), (second.0.into(), second.1.into())];
        MergeBackward::new(&self.engine, parts, d_out.into())
    }

    /// As the [typed kernel's](crate::Kernel::workspace_bound). It covers every kernel of this handle, so
    /// [select](Self::select) first for a smaller one.
    pub fn workspace_bound(&self, limits: &crate::Limits) -> Result<usize> {
        self.engine.selector().workspace_bound(limits)
    }

    /// The context that they are loaded in.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.engine.context()
    }
}

impl Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels = self.engine.selector().dispatch.choices().map(|choice| choice.kernel.name());
        write!(f, "Kernels on GPU {} ", self.context().ordinal())?;
        f.debug_list().entries(attn_spec::text::distinct(kernels)).finish()
    }
}
