use std::marker::PhantomData;

use attn_spec::Mask;
use cudarc::driver::CudaStream;

use crate::engine::Engine;
use crate::request::{Geometry, Operand, Options, Request};
use crate::signature::{ChoosesMask, Complete, Needs, Nothing, Writes};
use crate::{Element, Result, SliceMut, View, ViewMut};

/// A call that is being put together. `State` records which needed options it still lacks.
#[must_use = "nothing runs until `launch`"]
pub struct Call<'a, K, Q, Kv, State> {
    arguments: Arguments<'a, Q, Kv>,
    types: PhantomData<fn() -> (K, State)>,
}

struct Arguments<'a, Q, Kv> {
    engine: &'a Engine,
    q: View<'a, Q>,
    k: View<'a, Kv>,
    v: View<'a, Kv>,
    lse: Option<SliceMut<'a, f32>>,
    options: Options,
}

impl<'a, K, Q: Element, Kv: Element, State> Call<'a, K, Q, Kv, State> {
    pub(crate) fn new(
        engine: &'a Engine,
        q: View<'a, Q>,
        k: View<'a, Kv>,
        v: View<'a, Kv>,
    ) -> Self {
        Self {
            arguments: Arguments { engine, q, k, v, lse: None, options: Options::default() },
            types: PhantomData,
        }
    }

    /// Multiplies the scores by `scale`, in place of 1/sqrt(head dim). It must be positive.
    pub fn scale(mut self, scale: f32) -> Self {
        self.arguments.options.scale = Some(scale);
        self
    }

    /// Also writes each row's log-sum-exp, in natural log, as a contiguous `[batch, heads, queries]`.
    pub fn lse(mut self, lse: impl Into<SliceMut<'a, f32>>) -> Self {
        self.arguments.lse = Some(lse.into());
        self
    }

    /// Chooses among the masks that were built. A call needs this exactly when there are several.
    pub fn mask(mut self, mask: Mask) -> Call<'a, K, Q, Kv, Needs<Nothing>>
    where
        K: ChoosesMask,
    {
        self.arguments.options.mask = Some(mask);
        Call { arguments: self.arguments, types: PhantomData }
    }

    /// Enqueues the call on `stream`. It does not allocate, synchronise or load anything.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel serves them, or if the driver fails the launch.
    pub fn launch<Out: Element>(self, stream: &CudaStream, mut out: ViewMut<'_, Out>) -> Result<()>
    where
        K: Writes<Q, Out>,
        State: Complete,
    {
        let Arguments { engine, q, k, v, mut lse, options } = self.arguments;
        {
            let (q_address, _q_guard) = q.memory.acquire("q", stream)?;
            let (k_address, _k_guard) = k.memory.acquire("k", stream)?;
            let (v_address, _v_guard) = v.memory.acquire("v", stream)?;
            let (out_address, _out_guard) = out.memory.acquire("the output", stream)?;
            let lse_len = lse.as_ref().map(SliceMut::len);
            let lse = lse.as_mut().map(|lse| lse.acquire("lse", stream)).transpose()?;
            let request = Request {
                q: operand::<Q>(q_address, q.geometry),
                k: operand::<Kv>(k_address, k.geometry),
                v: operand::<Kv>(v_address, v.geometry),
                out: operand::<Out>(out_address, out.geometry),
                lse: lse.as_ref().map(|(address, _)| *address).zip(lse_len),
                options,
            };
            // SAFETY: each view was checked against its buffer's length. A cudarc buffer is in the
            // stream's context, and its guard orders later uses and its release after this launch; for
            // a raw one, the caller of `from_raw` promised as much.
            unsafe { engine.launch(stream, &request) }?;
        }
        // The guards record their events as they drop, and leave any failure in the context.
        Ok(stream.context().check_err()?)
    }
}

fn operand<T: Element>(address: u64, geometry: Geometry) -> Operand {
    Operand { address, dtype: T::DTYPE, geometry }
}
