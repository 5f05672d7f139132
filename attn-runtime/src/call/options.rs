//! The options of a call, each declared once for the typed call and for the dynamic one. On the typed call, an
//! option that its kernel lacks is a type error, and so is leaving out one that the kernel needs.

use attn_spec::{Accum, BlockSide, Key, Mask, Quant, Softmax, Value};

use super::{Call, Paged, Varlen};
use crate::request::{Dropout, Role, Splits};
use crate::signature::{Give, InputsOf, Takes, option};
use crate::{Element, MaskView, Slice, SliceMut, SortedTiles, View, dynamic};

/// The call once it has been given the option `O`.
type Given<'a, K, Q, Kv, State, O> = Call<'a, K, Q, Kv, <State as Give<O>>::Next>;

/// Declares a method of both calls for each row. A kernel may need those of the first group, and can do without
/// those of the second. A row begins with its marker type, unless every kernel takes it.
macro_rules! options {
    (
        $a:lifetime
        needed { $($(#[$doc:meta])* $option:ident: fn $name:ident($($parameter:ident: $type:ty),+) |$call:ident| $body:expr;)+ }
        optional { $($(#[$o_doc:meta])* [$($o_option:ident)?] fn $o_name:ident($($o_parameter:ident: $o_type:ty),+) |$o_call:ident| $o_body:expr;)+ }
    ) => {
        impl<$a> dynamic::Call<$a> {
            $(options!(@dynamic $(#[$doc])* $name($($parameter: $type),+) $call $body);)+
            $(options!(@dynamic $(#[$o_doc])* $o_name($($o_parameter: $o_type),+) $o_call $o_body);)+
        }

        impl<$a, K, Q: Element, Kv: Element, State> Call<$a, K, Q, Kv, State> {
            $(
                $(#[$doc])*
                pub fn $name(self, $($parameter: $type),+) -> Given<$a, K, Q, Kv, State, option::$option>
                where
                    K: Takes<option::$option>,
                    State: Give<option::$option>,
                {
                    Call::new(self.call.$name($($parameter),+))
                }
            )+
            $(
                $(#[$o_doc])*
                pub fn $o_name(self, $($o_parameter: $o_type),+) -> Self
                where
                    $(K: Takes<option::$o_option>,)?
                {
                    Self::new(self.call.$o_name($($o_parameter),+))
                }
            )+
        }
    };
    (@dynamic $(#[$doc:meta])* $name:ident($($parameter:ident: $type:ty),+) $call:ident $body:expr) => {
        $(#[$doc])*
        pub fn $name(mut self, $($parameter: $type),+) -> Self {
            let $call = &mut self.arguments;
            $body;
            self
        }
    };
}

options! {
    'a
    needed {
        /// For `layout: varlen`: Q, K and V are [`View::thd`], and these are their sequences.
        Varlen: fn varlen(lengths: Varlen<'a>) |call| {
            call.read(Role::QStarts, lengths.q_starts);
            call.read(Role::KvStarts, lengths.kv_starts);
            [call.options.max_q_len, call.options.max_kv_len] = lengths.limits
        };

        /// For `layout: paged`: Q is [`View::thd`], and K and V have pages for their batch. Pages may be
        /// token-major ([`View::bshd`]), head-major ([`View::bhsd`]) or strided.
        Paged: fn paged(pages: Paged<'a>) |call| {
            call.read(Role::QStarts, pages.q_starts);
            call.read(Role::KvLens, pages.kv_lens);
            call.read(Role::BlockTable, pages.block_table);
            [call.options.max_q_len, call.options.max_kv_len] = pages.limits;
            call.options.table_width = Some(pages.table_width)
        };

        /// For `layout: padded`: the tensors are dense, and sequence `i` has only `kv_lens[i]` keys. What the others
        /// hold does not matter. [`Self::q_lens`] and [`Self::kv_starts`] say more.
        Padded: fn padded(kv_lens: impl Into<Slice<'a, i32>>) |call| call.read(Role::KvLens, kv_lens.into());

        /// For `bool_mask: true`: a query sees only the keys whose entries in `mask` are true.
        ///
        /// In a packed or paged batch each sequence uses its corner, as of a [bias](Self::bias).
        AttnMask: fn attn_mask(mask: MaskView<'a>) |call| call.attn_mask = Some(mask);

        /// For `block_mask`: as [`Self::attn_mask`], with an entry for each block of `side` queries by `side` keys.
        /// Only the batch and the heads broadcast.
        BlockMask: fn block_mask(mask: MaskView<'a>, side: BlockSide) |call| call.block_mask = Some((mask, side));

        /// For `mask: window`: a query sees `left` keys before its bottom-right diagonal, the key on it,
        /// and `right` keys after it. `None` is all of them.
        Window: fn window(left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) |call| {
            call.options.window = Some([left.into(), right.into()])
        };

        /// For `softcap: true`: a scaled score `s` becomes `cap * tanh(s / cap)`.
        Softcap: fn softcap(cap: f32) |call| call.options.softcap = Some(cap);

        /// For `alibi: true`: a score falls by its head's slope for each key that it is from the
        /// bottom-right diagonal.
        Alibi: fn alibi(slopes: impl Into<Slice<'a, f32>>) |call| call.read(Role::Slopes, slopes.into());

        /// For `softmax: learnable`: adds exp(sink) of each head to its denominators.
        Sinks: fn sinks(sinks: impl Into<Slice<'a, f32>>) |call| call.read(Role::Sinks, sinks.into());

        /// For `dropout: true`: drops each weight with this `probability`, rounded to a multiple of 2^-16,
        /// and scales the others up to match. Another `seed`, or another `offset`, draws another mask.
        Dropout: fn dropout(probability: f32, seed: u64, offset: u64) |call| {
            call.options.dropout = Some(Dropout { probability, seed, offset })
        };

        /// For `dtype: e4m3`: what a stored query is multiplied by, in all or for each head.
        QScale: fn q_scale(scale: impl Into<Slice<'a, f32>>) |call| call.read(Role::QScale, scale.into());

        /// For e4m3 keys and values: what each is multiplied by, in all or for each KV head.
        KvScales: fn kv_scales(k: impl Into<Slice<'a, f32>>, v: impl Into<Slice<'a, f32>>) |call| {
            call.read(Role::KScale, k.into());
            call.read(Role::VScale, v.into())
        };

        /// For `dtype: mxfp8`: contiguous E8M0 scales. Those of Q and K are `[batch, tokens, heads, dim / 32]`,
        /// and those of V `[batch, ceil(tokens / 32), heads, dim]`.
        BlockScales: fn block_scales(q: impl Into<Slice<'a, u8>>, k: impl Into<Slice<'a, u8>>, v: impl Into<Slice<'a, u8>>) |call| {
            call.read(Role::QBlockScales, q.into());
            call.read(Role::KBlockScales, k.into());
            call.read(Role::VBlockScales, v.into())
        };

        /// Chooses among the masks that were built. [`Self::window`] chooses a window.
        Mask: fn mask(mask: Mask) |call| call.options.choose(Key::Mask, Value::Mask(mask));

        /// Chooses among the softmaxes that were built. [`Self::sinks`] chooses the learnable one.
        Softmax: fn softmax(softmax: Softmax) |call| call.options.choose(Key::Softmax, Value::Softmax(softmax));

        /// Chooses among the quantisations that were built.
        Quant: fn quant(quant: Quant) |call| call.options.choose(Key::Quant, Value::Quant(quant));

        /// Chooses among the accumulators that were built.
        Accum: fn accum(accum: Accum) |call| call.options.choose(Key::Accum, Value::Accum(accum));
    }

    optional {
        /// Multiplies the scores by `scale`, in place of 1/sqrt(QK dim). It must be positive.
        [] fn scale(scale: f32) |call| call.options.scale = Some(scale);

        /// Also writes each row's log-sum-exp, in natural log and with the sink, as a contiguous
        /// `[batch, heads, queries]`; for packed queries that is `[heads, tokens]`.
        [] fn lse(lse: impl Into<SliceMut<'a, f32>>) |call| call.write(Role::Lse, lse.into());

        /// Scratch memory for split keys, quantising and sparse masks, of at least [`Self::workspace_bytes`]. What it
        /// holds beforehand does not matter, and calls on one stream can share it.
        [] fn workspace(workspace: impl Into<SliceMut<'a, u8>>) |call| call.write(Role::Workspace, workspace.into());

        /// Spares the call the sorting of its tiles, which [`Self::sort_tiles`] has left in `buffer`. The call must
        /// have the same shapes, which is checked. It must also have the same lengths, masks and inputs, which is
        /// not: with others its results are wrong, though it stays within its buffers.
        [] fn sorted_tiles(sorted: SortedTiles, buffer: impl Into<Slice<'a, u8>>) |call| {
            call.sorted_tiles = Some(sorted);
            call.read(Role::SortedTiles, buffer.into())
        };

        /// For `layout: padded`: sequence `i` has only its first `q_lens[i]` queries. The others are written as
        /// queries that see no key.
        [QLens] fn q_lens(q_lens: impl Into<Slice<'a, i32>>) |call| call.read(Role::QLens, q_lens.into());

        /// For `layout: padded`, with padding on the left: the keys of sequence `i` begin at `kv_starts[i]`.
        [KvStarts] fn kv_starts(kv_starts: impl Into<Slice<'a, i32>>) |call| call.read(Role::FirstKeys, kv_starts.into());

        /// For `dropout: true`: two words that the kernels read and add, wrapping, to the seed and the offset of
        /// [`Self::dropout`]. A CUDA graph then draws a new mask whenever they have changed, and layers can share
        /// them under offsets of their own. The backward pass must find them as the forward pass did.
        [DropoutState] fn dropout_state(state: impl Into<Slice<'a, u64>>) |call| call.read(Role::DropoutState, state.into());

        /// For `out_dtype: e4m3`: what the output is divided by before it is rounded, in all or for each
        /// head. Without this it is 1.
        [OutScale] fn out_scale(scale: impl Into<Slice<'a, f32>>) |call| call.read(Role::OutScale, scale.into());

        /// For `max_logit: true`: also writes each head's highest visible score, without the sink.
        [MaxLogit] fn max_logit(max_logit: impl Into<SliceMut<'a, f32>>) |call| call.write(Role::MaxLogit, max_logit.into());

        /// For `split_kv: true`: how the keys are split (flash-decoding). Without this it is [`Splits::Auto`].
        [Splits] fn splits(splits: Splits) |call| call.options.splits = Some(splits);

        /// With `false`, lets the backward pass take a kernel with `deterministic: false`, which sums dQ in any
        /// order and is faster. Where none was built, a deterministic one serves. With `true`, no other does.
        ///
        /// A call that says neither gets a deterministic kernel, unless the variant that was annotated or selected
        /// has none. The forward pass is deterministic on every kernel.
        [Deterministic] fn deterministic(deterministic: bool) |call| {
            call.options.choose(Key::Deterministic, Value::Flag(deterministic))
        };
    }
}

impl<'a, K, Q: Element, Kv: Element, State> Call<'a, K, Q, Kv, State> {
    /// For `bias: true`: adds `bias` to the scores, after scale and softcap. It is a [`View::bhsd`] of
    /// `[batch, heads, queries, keys]`, where any of the first three may be 1.
    ///
    /// With uneven lengths, each sequence uses its corner, and the shape is a promise like
    /// [`Paged::max_kv_len`]: a sequence with more queries or keys than the bias gets NaN.
    pub fn bias(self, bias: View<'a, Q>) -> Given<'a, K, Q, Kv, State, option::Bias>
    where
        K: Takes<option::Bias>,
        State: Give<option::Bias>,
    {
        Call::new(self.call.bias(bias))
    }

    /// For a variant with `inputs`: the arrays that its functions read. The annotation on `Documents` declares
    /// `DocumentsInputs` beside it, with an [`Input`](crate::Input) for each.
    pub fn inputs(self, inputs: impl InputsOf<'a, K>) -> Given<'a, K, Q, Kv, State, option::Inputs>
    where
        K: Takes<option::Inputs>,
        State: Give<option::Inputs>,
    {
        Call::new(inputs.give(self.call))
    }

    /// For a latent KV cache (MLA) that is kept as two tensors: `k_rope` has the last 64 channels of each key, which
    /// carry RoPE, and K only the latent ones. Pass K as V too, and it is read once. Q keeps all its channels.
    ///
    /// It has K's shape but for the head dim, with strides of its own, and shares K's scale. The head dim must be
    /// 576/512 or 320/256.
    ///
    /// ```
    /// use attn::{Paged, View, bf16, dynamic};
    ///
    /// fn decode<'a>(
    ///     kernels: &'a dynamic::Kernels,
    ///     [q, latent, rope]: [View<'a, bf16>; 3],
    ///     pages: Paged<'a>,
    /// ) -> dynamic::Call<'a> {
    ///     kernels.call(q, latent, latent).k_rope(rope).paged(pages)
    /// }
    /// ```
    pub fn k_rope(self, k_rope: View<'a, Kv>) -> Self {
        Self::new(self.call.k_rope(k_rope))
    }
}
