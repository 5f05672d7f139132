//! One call without its Rust types.

mod append;
mod arrays;
mod backward;
mod cache;
mod copy;
mod extents;
mod geometry;
mod inputs;
mod limits;
mod masks;
mod merge;
mod merge_backward;
mod operand;
mod outputs;
mod regions;
mod validate;

use attn_spec::inputs::{Access, Method, Methods, Wanted};
use attn_spec::{BlockSide, Config, Dtype, HeadDim, Layout};

pub use append::{AppendRequest, Places, Rotation};
pub use arrays::Array;
pub use attn_spec::inputs::{ByRole, Dropout, Element, Options, Role, Splits};
pub use attn_spec::{Key, Value};
pub(crate) use cache::CacheWrite;
pub use cache::{Cache, IndexArray};
pub use copy::CopyRequest;
pub use geometry::Geometry;
pub use inputs::{InputArray, InputArrays};
pub use limits::Limits;
pub use masks::MaskOperand;
pub use merge::MergeRequest;
pub use merge_backward::MergeBackwardRequest;
pub use operand::Operand;
pub(crate) use operand::describe_operands;
pub use outputs::Output;

use crate::SortedTiles;

/// The tensors that only the backward pass has.
#[derive(Clone, Copy, Debug)]
pub struct Gradients {
    /// Of the output.
    pub d_out: Operand,
    /// Where those of Q, K and V go.
    pub of_inputs: [Operand; 3],
    /// Where that of the bias goes, as `[batch, queries, heads, keys]`. It is summed over each axis of size 1.
    pub d_bias: Option<Operand>,
}

/// A forward call or, with `gradients`, a backward one.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Queries.
    pub q: Operand,
    /// Keys.
    pub k: Operand,
    /// The last channels of the keys, if `k` has only their latent part.
    pub k_rope: Option<Operand>,
    /// Values.
    pub v: Operand,
    /// The result, which the backward pass reads.
    pub out: Operand,
    /// `[batch, queries, heads, keys]`, where the first three may be 1.
    pub bias: Option<Operand>,
    /// Which keys each query sees.
    pub attn_mask: Option<MaskOperand>,
    /// Which blocks of scores are seen, and their side.
    pub block_mask: Option<(MaskOperand, BlockSide)>,
    /// What the kernel's functions read.
    pub inputs: InputArrays,
    /// What the array [`Role::SortedTiles`] was sorted for.
    pub sorted_tiles: Option<SortedTiles>,
    /// See [`Gradients`].
    pub gradients: Option<Gradients>,
    /// The other buffers.
    pub arrays: ByRole<Array>,
    /// The rest.
    pub options: Options,
}

/// The counts of a call, as far as the host knows them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub(crate) layout: Layout,
    pub(crate) sequences: u64,
    pub(crate) heads: u64,
    pub(crate) kv_heads: u64,
    /// Query heads for each KV head.
    pub(crate) group: u64,
    pub(crate) q: Side,
    pub(crate) kv: Side,
}

/// The queries of a call, or its keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side {
    /// The size of the tensor's token axis.
    pub(crate) tokens: u64,
    /// The most in one sequence.
    pub(crate) max_len: u64,
    /// Whether every sequence has that many.
    pub(crate) is_uniform: bool,
}

impl Sizes {
    /// Whether the queries lie end to end, with no batch axis.
    pub(crate) fn is_packed(&self) -> bool {
        matches!(self.layout, Layout::Varlen | Layout::Paged)
    }

    /// The size of Q's batch axis.
    pub(crate) fn batch(&self) -> u64 {
        if self.is_packed() { 1 } else { self.sequences }
    }
}

impl Request {
    /// A forward call with no option.
    pub fn new([q, k, v]: [Operand; 3], out: Operand) -> Self {
        Self {
            q,
            k,
            k_rope: None,
            v,
            out,
            bias: None,
            attn_mask: None,
            block_mask: None,
            inputs: InputArrays::default(),
            sorted_tiles: None,
            gradients: None,
            arrays: ByRole::default(),
            options: Options::default(),
        }
    }

    fn layout(&self) -> Layout {
        match (self.arrays.has(Role::BlockTable), self.arrays.has(Role::QStarts)) {
            (true, _) => Layout::Paged,
            (_, true) => Layout::Varlen,
            _ if self.arrays.has(Role::KvLens) => Layout::Padded,
            _ => Layout::Dense,
        }
    }

    pub(crate) fn sizes(&self) -> Sizes {
        let [batch, q_tokens, heads, _] = self.q.geometry.shape().map(|size| size as u64);
        let [_, kv_tokens, kv_heads, _] = self.k.geometry.shape().map(|size| size as u64);
        let layout = self.layout();
        let capacity = match layout {
            Layout::Paged => kv_tokens.saturating_mul(self.table_width()),
            _ => kv_tokens,
        };
        // A bias or a mask bounds the lengths too.
        let reach = self.by_score().into_iter().flatten().map(|tensor| tensor.reach());
        let reach = reach.fold([u64::MAX; 2], |[a, b], [c, d]| [a.min(c), b.min(d)]);
        let limit = |all: u64, stated: Option<usize>, reach: u64| {
            all.min(stated.unwrap_or(usize::MAX) as u64).min(reach)
        };
        Sizes {
            layout,
            sequences: match layout {
                Layout::Dense | Layout::Padded => batch,
                _ => self.len_of(Role::QStarts).saturating_sub(1) as u64,
            },
            heads,
            kv_heads,
            group: heads.checked_div(kv_heads).unwrap_or(0).max(1),
            q: Side {
                tokens: q_tokens,
                max_len: if heads == 0 {
                    0
                } else {
                    limit(q_tokens, self.options.max_q_len, reach[0])
                },
                is_uniform: layout == Layout::Dense
                    || (layout == Layout::Padded && !self.arrays.has(Role::QLens)),
            },
            kv: Side {
                tokens: kv_tokens,
                max_len: limit(capacity, self.options.max_kv_len, reach[1]),
                is_uniform: layout == Layout::Dense,
            },
        }
    }

    pub(crate) fn head_dim(&self) -> HeadDim {
        let width = |operand: &Operand| operand.geometry.shape()[3].try_into().unwrap_or(u32::MAX);
        HeadDim { qk: width(&self.q), v: width(&self.v) }
    }

    pub(crate) fn k_rope_dim(&self) -> usize {
        self.k_rope.as_ref().map_or(0, |rope| rope.geometry.shape()[3])
    }

    /// Plain attention on its queries. Until the output is known, FP8 queries are taken to give bf16.
    pub(crate) fn plain(&self) -> Config {
        let out_dtype = if self.q.dtype == Dtype::E4m3 { Dtype::Bf16 } else { self.q.dtype };
        Config { out_dtype, ..Config::new(self.q.dtype, self.head_dim()) }
    }

    #[inline]
    pub(crate) fn d_bias(&self) -> Option<&Operand> {
        self.gradients.as_ref()?.d_bias.as_ref()
    }

    pub(crate) fn table_width(&self) -> u64 {
        self.options.table_width.unwrap_or(0) as u64
    }

    pub(crate) fn splits(&self) -> Option<Splits> {
        self.options.splits
    }

    pub(crate) fn window(&self) -> Option<[Option<usize>; 2]> {
        self.options.window
    }

    pub(crate) fn scale(&self) -> f64 {
        self.options.scale.map_or_else(|| f64::from(self.head_dim().qk).sqrt().recip(), f64::from)
    }

    /// The methods that gave the call its inputs.
    #[inline]
    pub(crate) fn given(&self) -> Methods {
        let of_arrays = |given: Methods, (role, _): (Role, &Array)| match role.methods() {
            &[method] => given.with_if(method, role.access() != Access::Gradient),
            _ => given,
        };
        (self.arrays.iter().fold(self.options.methods(), of_arrays))
            .with_if(Method::Padded, self.layout() == Layout::Padded)
            .with_if(Method::AttnMask, self.attn_mask.is_some())
            .with_if(Method::BlockMask, self.block_mask.is_some())
            .with_if(Method::Inputs, !self.inputs.is_empty())
            .with_if(Method::Bias, self.bias.is_some())
            .with_if(Method::Backward, self.gradients.is_some())
            .with_if(Method::DBias, self.d_bias().is_some())
    }

    /// What the inputs say of the call's kernel. They leave its output's dtype open.
    #[inline]
    pub(crate) fn wanted(&self) -> Wanted {
        let mut wanted = Wanted { settings: self.options.chosen, given: self.given() };
        let has_blocks = wanted.given.contains(Method::BlockScales);
        for (key, operand) in [(Key::Dtype, &self.q), (Key::KvDtype, &self.k)] {
            let dtype = if has_blocks { Dtype::Mxfp8 } else { operand.dtype };
            wanted.settings.set(key, Value::Dtype(dtype));
        }
        wanted.settings.set(Key::HeadDim, Value::HeadDim(self.head_dim()));
        if let Some((_, side)) = self.block_mask {
            wanted.settings.set(Key::BlockMask, Value::BlockSide(side));
        }
        wanted
    }

    /// Every tensor whose rows are heads, with its name.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&'static str, &Operand)> + Clone {
        let gradients =
            self.gradients.iter().flat_map(|Gradients { d_out, of_inputs: [q, k, v], .. }| {
                [("d_out", d_out), ("dq", q), ("dk", k), ("dv", v)]
            });
        [("the output", &self.out), ("q", &self.q), ("k", &self.k), ("v", &self.v)]
            .into_iter()
            .chain(gradients)
    }
}
