use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::engine::Engine;
use crate::signature::{Merges, Reads, Takes, image_of, option};
use crate::{Call, Element, Limits, Merge, MergeBackward, Result, Signature, Slice, View, dynamic};

/// The kernels of the annotated type `K`, loaded in one context.
///
/// Clones share the loaded code, and any thread may call them. Load once for each GPU.
///
/// ```no_run
/// use attn::{Kernel, attention_kernel};
///
/// #[attention_kernel(variant = "prefill", dtype = bf16, head_dim = 128, mask = causal)]
/// struct Prefill;
///
/// let on_each_gpu: [Kernel<Prefill>; 2] = [Prefill::load(&attn::context(0)?)?, Prefill::load(&attn::context(1)?)?];
/// # Ok::<(), attn::Error>(())
/// ```
pub struct Kernel<K> {
    pub(crate) engine: Arc<Engine>,
    signature: PhantomData<fn() -> K>,
}

impl<K: Signature> Kernel<K> {
    /// Loads every kernel that a call on this device might need. `K::load` is the same.
    ///
    /// # Errors
    ///
    /// If none of them can run here. The error lists each one, with the reason and a remedy.
    pub fn load(context: &Arc<CudaContext>) -> Result<Self> {
        let engine = Engine::load(context, &const { K::BUILD.tables }.unpack(), image_of::<K>)?;
        Ok(Self { engine: Arc::new(engine), signature: PhantomData })
    }

    /// Begins a call of softmax(scale Q Kᵀ) V.
    ///
    /// `k` and `v` may have fewer heads than `q`: query head `h` then uses KV head
    /// `h / (heads / kv_heads)`.
    pub fn call<'a, Q: Element, Kv: Element>(
        &'a self,
        q: View<'a, Q>,
        k: View<'a, Kv>,
        v: View<'a, Kv>,
    ) -> Call<'a, K, Q, Kv, K::Fresh>
    where
        K: Reads<Q, Kv>,
    {
        Call::new(dynamic::Call::new(&self.engine, [q.into(), k.into(), v.into()]))
    }

    /// Begins to merge two results over disjoint keys, each an output with its log-sum-exp, into the
    /// result over all those keys. A sink must have been counted in only one of them.
    pub fn merge<'a, T: Element>(
        &'a self,
        first: (View<'a, T>, impl Into<Slice<'a, f32>>),
        second: (View<'a, T>, impl Into<Slice<'a, f32>>),
    ) -> Merge<'a, T>
    where
        K: Merges<T>,
    {
        let parts = [(first.0.into(), first.1.into()), (second.0.into(), second.1.into())];
        Merge::new(dynamic::Merge::new(&self.engine, parts))
    }

    /// Begins the backward pass of a [merge](Self::merge), given its two parts and the gradient of its output.
    pub fn merge_backward<'a, T: Element>(
        &'a self,
        first: (View<'a, T>, impl Into<Slice<'a, f32>>),
        second: (View<'a, T>, impl Into<Slice<'a, f32>>),
        d_out: View<'a, T>,
    ) -> MergeBackward<'a, T>
    where
        K: Merges<T> + Takes<option::Backward>,
    {
        let parts = [(first.0.into(), first.1.into()), (second.0.into(), second.1.into())];
        MergeBackward::new(dynamic::MergeBackward::new(&self.engine, parts, d_out.into()))
    }

    /// The bytes of a workspace that is enough for every call within `limits`, on this GPU. See [`Limits`].
    ///
    /// # Errors
    ///
    /// If the limits contradict themselves, or give splits to kernels without `split_kv`.
    pub fn workspace_bound(&self, limits: &Limits) -> Result<usize> {
        self.engine.selector().workspace_bound(limits)
    }

    /// The context that it was loaded in.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.engine.context()
    }
}

impl<K> Clone for Kernel<K> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), signature: PhantomData }
    }
}

impl<K> Debug for Kernel<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Kernel<{}> on GPU {}",
            std::any::type_name::<K>(),
            self.engine.context().ordinal()
        )
    }
}
