//! The typed call.

use std::marker::PhantomData;

use attn::signature::{Complete, Give, Takes, TensorsOf, option};
use attn::{Accum, BlockSide, Mask, Quant, Softmax, Splits};
use attn_runtime::request::{Dropout, Key, Role, Value};
use candle_core::{DType, Result, Tensor};

use crate::attention::{Attention, Statistics};
use crate::{Paged, SortedTiles, Varlen, autograd};

/// A call that is being put together, with the options of [`attn::Call`]. One that the kernel lacks
/// is a type error, and so is leaving out one that it needs. Dtypes are checked when it runs.
///
/// Every tensor is on the device of Q. Slopes, sinks and scales are contiguous `f32`, and lengths
/// contiguous `u32` or `i32`.
///
/// ```no_run
/// use candle_core::{Result, Tensor};
///
/// #[attn::attention_kernel(variant = "prefill", mask = causal)]
/// struct Prefill;
///
/// fn attend(kernel: &attn_candle::Kernel<Prefill>, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
///     kernel.call(q, k, v).scale(0.1).run()
/// }
/// ```
#[must_use = "nothing runs until `run`"]
pub struct Call<K, State> {
    attention: Attention,
    types: PhantomData<fn() -> (K, State)>,
}

/// Declares a method for each option, documented as `attn::Call`'s of that name. After `=>` comes the
/// state that it leaves, if the option can be needed.
macro_rules! options {
    ($($(#[$doc:meta])* $option:ident: fn $name:ident $parameters:tt $(=> $next:ident)? |$call:ident| $body:expr;)+) => {$(
        options!(@method $(#[$doc])* $option $name $parameters [$($next)?] $call $body);
    )+};
    (@method $(#[$doc:meta])* $option:ident $name:ident ($($parameter:ident: $type:ty),+) [$($next:ident)?] $call:ident $body:expr) => {
        #[doc = concat!("As [`attn::Call::", stringify!($name), "`].")]
        $(#[$doc])*
        pub fn $name(self, $($parameter: $type),+) -> Call<K, options!(@state $option $($next)?)>
        where
            K: Takes<option::$option>,
            $(State: Give<option::$option, $next: Sized>,)?
        {
            let mut $call = self.attention;
            $body;
            Call::new($call)
        }
    };
    (@state $option:ident) => { State };
    (@state $option:ident $next:ident) => { <State as Give<option::$option>>::$next };
}

impl<K, State> Call<K, State> {
    pub(crate) fn new(attention: Attention) -> Self {
        Self { attention, types: PhantomData }
    }

    options! {
        /// Q, K and V are `[tokens, heads, dim]`.
        Varlen: fn varlen(lengths: Varlen<'_>) => Next |call| lengths.give_to(&mut call);
        /// Q is `[tokens, heads, dim]`, and K and V are `[pages, page size, heads, dim]`.
        Paged: fn paged(pages: Paged<'_>) => Next |call| pages.give_to(&mut call);
        Padded: fn padded(kv_lens: &Tensor) => Next |call| call.give(Role::KvLens, kv_lens);
        QLens: fn q_lens(q_lens: &Tensor) |call| call.give(Role::QLens, q_lens);
        KvStarts: fn kv_starts(kv_starts: &Tensor) |call| call.give(Role::FirstKeys, kv_starts);
        /// It is `u8` of `[batch, heads, queries, keys]`, with any strides if the last is 1. Any of the
        /// first three axes may be 1 or broadcast.
        AttnMask: fn attn_mask(mask: &Tensor) => Next |call| call.attn_mask = Some(mask.clone());
        /// It is `u8` of `[batch, heads, query blocks, key blocks]`, with any strides if the last is 1.
        BlockMask: fn block_mask(mask: &Tensor, side: BlockSide) => Next |call| {
            call.block_mask = Some((mask.clone(), side))
        };
        Window: fn window(left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) => Next |call| {
            call.options.window = Some([left.into(), right.into()])
        };
        Softcap: fn softcap(cap: f32) => Next |call| call.options.softcap = Some(cap);
        /// They get no gradient.
        Alibi: fn alibi(slopes: &Tensor) => Next |call| call.give(Role::Slopes, slopes);
        /// It is `[batch, heads, queries, keys]`. With `bias_grad: true` it takes part in autograd.
        Bias: fn bias(bias: &Tensor) => Next |call| call.bias = Some(bias.clone());
        /// They take part in autograd.
        Sinks: fn sinks(sinks: &Tensor) => Next |call| call.give(Role::Sinks, sinks);
        Dropout: fn dropout(probability: f32, seed: u64, offset: u64) => Next |call| {
            call.options.dropout = Some(Dropout { probability, seed, offset })
        };
        /// It is `i64` of `[2]`. Autograd keeps a copy, so it may be advanced before the backward pass.
        DropoutState: fn dropout_state(state: &Tensor) |call| call.give(Role::DropoutState, state);
        QScale: fn q_scale(scale: &Tensor) => Next |call| call.give(Role::QScale, scale);
        KvScales: fn kv_scales(k: &Tensor, v: &Tensor) => Next |call| {
            call.give(Role::KScale, k);
            call.give(Role::VScale, v)
        };
        /// They are `u8` or `F8E8M0`.
        BlockScales: fn block_scales(q: &Tensor, k: &Tensor, v: &Tensor) => Next |call| {
            call.give(Role::QBlockScales, q);
            call.give(Role::KBlockScales, k);
            call.give(Role::VBlockScales, v)
        };
        Mask: fn mask(mask: Mask) => Next |call| call.options.choose(Key::Mask, Value::Mask(mask));
        Softmax: fn softmax(softmax: Softmax) => Next |call| call.options.choose(Key::Softmax, Value::Softmax(softmax));
        Quant: fn quant(quant: Quant) => Next |call| call.options.choose(Key::Quant, Value::Quant(quant));
        Accum: fn accum(accum: Accum) => Next |call| call.options.choose(Key::Accum, Value::Accum(accum));
        OutScale: fn out_scale(scale: &Tensor) |call| call.give(Role::OutScale, scale);
        Splits: fn splits(splits: Splits) |call| call.options.splits = Some(splits);
        Deterministic: fn deterministic(deterministic: bool) |call| {
            call.options.choose(Key::Deterministic, Value::Flag(deterministic))
        };
    }

    /// For a variant with `inputs`: the arrays that its functions read. The annotation on `Documents`
    /// declares `DocumentsTensors` beside it, with a field for each.
    ///
    /// They are contiguous, and get no gradient. A `bool` is `u8`, and an `i32` may be `u32`, whose bits
    /// are read as they are.
    pub fn inputs<'t>(self, inputs: impl TensorsOf<K, &'t Tensor>) -> Call<K, State::Next>
    where
        K: Takes<option::Inputs>,
        State: Give<option::Inputs>,
    {
        let mut call = self.attention;
        call.inputs = inputs.named().map(|(name, tensor)| (name, tensor.clone())).collect();
        Call::new(call)
    }

    /// Spares this call and its backward pass the sorting of their tiles, which [`Self::sort_tiles`] has
    /// done. The call must have the same shapes, which is checked. It must also have the same lengths,
    /// masks and inputs, which is not: with others its results are wrong.
    pub fn sorted_tiles(mut self, sorted: &SortedTiles) -> Self {
        self.attention.sorted_tiles = Some(sorted.fit);
        self.attention.give(Role::SortedTiles, &sorted.lists);
        self
    }

    /// As [`attn::Call::scale`].
    pub fn scale(mut self, scale: f32) -> Self {
        self.attention.options.scale = Some(scale);
        self
    }

    /// As [`attn::Call::k_rope`]. It has the axes of K, and gets no gradient.
    pub fn k_rope(mut self, k_rope: &Tensor) -> Self {
        self.attention.k_rope = Some(k_rope.clone());
        self
    }

    /// Chooses the output's dtype, where FP8 input was built with several.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.attention.out_dtype = Some(dtype);
        self
    }
}

impl<K, State: Complete> Call<K, State> {
    /// Enqueues the call on the stream of Q's device, and gives the output: contiguous, and shaped
    /// like Q with the head dim of V.
    ///
    /// # Errors
    ///
    /// If the arguments disagree, if no built kernel serves them, or if the driver fails.
    pub fn run(self) -> Result<Tensor> {
        Ok(autograd::run(self.attention, Statistics::None)?.0)
    }

    /// Enqueues only the first step of a call with `bool_mask`, `block_mask` or `visible`, which sorts its
    /// tiles into hidden, mixed and whole. The result serves every layer that has the same masks, through
    /// [`Self::sorted_tiles`]. Q, K and V are not read.
    ///
    /// # Errors
    ///
    /// As for [`Self::run`], and if the call has no such mask.
    pub fn sort_tiles(self) -> Result<SortedTiles> {
        self.attention.sort_tiles()
    }

    /// Also gives the log-sum-exp, as `f32` of `[batch, heads, queries]` or `[heads, tokens]`.
    /// Gradients flow through that too.
    ///
    /// # Errors
    ///
    /// As for [`Self::run`].
    pub fn run_with_lse(self) -> Result<(Tensor, Tensor)> {
        let (out, statistics) = autograd::run(self.attention, Statistics::Lse)?;
        Ok((out, statistics[0].clone()))
    }

    /// Gives the output, the log-sum-exp, and each head's highest visible score. The last is outside autograd.
    ///
    /// # Errors
    ///
    /// As for [`Self::run`].
    pub fn run_with_max_logit(self) -> Result<(Tensor, Tensor, Tensor)>
    where
        K: Takes<option::MaxLogit>,
    {
        let (out, statistics) = autograd::run(self.attention, Statistics::LseAndMaxLogit)?;
        Ok((out, statistics[0].clone(), statistics[1].clone()))
    }
}
