//! The inputs of a call beside Q, K and V. Each is declared once, in one of the three tables below.
//!
//! Validation, the choice of a kernel, its parameters, the annotation's types, `attn run`, `attn selftest` and
//! `attn bench` all walk these tables.

mod array;
mod method;
mod scalar;
mod wanted;

pub use array::{Access, ByRole, Dim, Element, Extent, Fit};
pub use method::{Methods, Use};
pub use scalar::{Dropout, Splits, Window};
pub use wanted::Wanted;

use crate::Value::Flag;
use crate::{BlockSide, Dtype, Layout, Mask, Softmax, Value};
use array::arrays;
use method::declare_methods;
use scalar::scalars;

/// The methods of a call that only some kernels take, under the option that decides which. Those of one option
/// stand in for one another. A row has the marker type, the method's name and its [`Use`].
///
/// The table is handed to the macro `$then`, since the runtime makes its marker types from it too.
#[macro_export]
macro_rules! methods {
    ($then:ident) => {
        $then! {
            Mask {
                Window "window" = Use::Needed(Value::Mask(Mask::Window)),
                Mask "mask" = Use::Choice,
            }
            Layout {
                Varlen "varlen" = Use::Needed(Value::Layout(Layout::Varlen)),
                Paged "paged" = Use::Needed(Value::Layout(Layout::Paged)),
                Padded "padded" = Use::Needed(Value::Layout(Layout::Padded)),
                QLens "q_lens" = Use::Optional(Value::Layout(Layout::Padded)),
                KvStarts "kv_starts" = Use::Optional(Value::Layout(Layout::Padded)),
            }
            Softmax {
                Sinks "sinks" = Use::Needed(Value::Softmax(Softmax::Learnable)),
                Softmax "softmax" = Use::ChoiceFor(Value::Softmax(Softmax::OffByOne)),
            }
            Softcap { Softcap "softcap" = Use::Needed(Flag(true)), }
            Alibi { Alibi "alibi" = Use::Needed(Flag(true)), }
            Bias { Bias "bias" = Use::Needed(Flag(true)), }
            Dropout {
                Dropout "dropout" = Use::Needed(Flag(true)),
                DropoutState "dropout_state" = Use::Optional(Flag(true)),
            }
            Quant { Quant "quant" = Use::Choice, }
            Accum { Accum "accum" = Use::Choice, }
            Dtype { QScale "q_scale" = Use::Needed(Value::Dtype(Dtype::E4m3)), }
            KvDtype {
                KvScales "kv_scales" = Use::Needed(Value::Dtype(Dtype::E4m3)),
                BlockScales "block_scales" = Use::Needed(Value::Dtype(Dtype::Mxfp8)),
            }
            OutDtype { OutScale "out_scale" = Use::Optional(Value::Dtype(Dtype::E4m3)), }
            MaxLogit { MaxLogit "max_logit" = Use::Optional(Flag(true)), }
            SplitKv { Splits "splits" = Use::Optional(Flag(true)), }
            Backward { Backward "backward" = Use::Optional(Flag(true)), }
            BoolMask { AttnMask "attn_mask" = Use::Needed(Flag(true)), }
            BlockMask { BlockMask "block_mask" = Use::NeededUnless(Value::BlockSide(BlockSide::None)), }
            Inputs { Inputs "inputs" = Use::Needed(Flag(true)), }
            BiasGrad { DBias "d_bias" = Use::Optional(Flag(true)), }
            Deterministic { Deterministic "deterministic" = Use::Preference, }
        }
    };
}

methods!(declare_methods);

// A row has the buffer's name in messages and files, its element, its access, its extent, the methods that give
// it (none if every kernel takes it), a range of example values, and its place among the kernel's parameters.
// Lengths and block scales have no example, since they are made along with the tensors.
arrays! {
    |params, tensor|
    /// The log-sum-exp (LSE) of each query's scores.
    Lse "lse": F32, Saved, Extent::ROWS, [], None, params.lse = tensor;
    /// Each head's largest score.
    MaxLogit "max_logit": F32, Statistic, Extent::HEADS, [MaxLogit], None, params.max_logit = tensor.address;
    /// The gradient of the sinks, which goes among the backward pass's own parameters.
    DSinks "d_sinks": F32, Gradient, Extent::HEADS, [Sinks], None, ();
    /// Scratch memory, which each launch divides as it needs.
    Workspace "the workspace": U8, Scratch, Extent::ANY, [], None, ();
    /// Where each sequence's queries begin, and then where the last end.
    QStarts "cu_seqlens_q": I32, Read, Extent::STARTS, [Varlen, Paged], None, params.batch.q_starts = tensor.address;
    /// Where each sequence's packed keys begin, and then where the last end.
    KvStarts "cu_seqlens_kv": I32, Read, Extent::STARTS, [Varlen], None, params.batch.kv_starts = tensor.address;
    /// How many keys each sequence has in the paged KV cache, or in a padded batch.
    KvLens "kv_lens": I32, Read, Extent::SEQUENCES, [Paged, Padded], None, params.batch.kv_lens = tensor.address;
    /// Each sequence's pages of the KV cache.
    BlockTable "block_table": I32, Read, Extent::TABLE, [Paged], None, params.batch.block_table = tensor.address;
    /// How many queries each sequence of a padded batch has.
    QLens "q_lens": I32, Read, Extent::SEQUENCES, [QLens], None, params.batch.q_starts = tensor.address;
    /// Where the keys of each sequence of a padded batch begin.
    FirstKeys "kv_starts": I32, Read, Extent::SEQUENCES, [KvStarts], None, params.batch.kv_starts = tensor.address;
    /// The tiles of a sparse mask, as an earlier call sorted them.
    SortedTiles "the sorted tiles": U8, Read, Extent::ANY, [], None, ();
    /// Each head's attention sink.
    Sinks "sinks": F32, Read, Extent::HEADS, [Sinks], Some([-1.0, 9.0]), params.scoring.sinks = tensor.address;
    /// Each head's ALiBi slope.
    Slopes "alibi_slopes": F32, Read, Extent::HEADS, [Alibi], Some([0.005, 0.2]), params.scoring.slopes = tensor.address;
    /// The dequantisation scale of e4m3 queries.
    QScale "q_scale": F32, Read, Extent::SCALES, [QScale], Some([1.0, 1.0]), params.q_scale = tensor;
    /// The dequantisation scale of e4m3 keys.
    KScale "k_scale": F32, Read, Extent::KV_SCALES, [KvScales], Some([1.0, 1.0]), params.k_scale = tensor;
    /// The dequantisation scale of e4m3 values.
    VScale "v_scale": F32, Read, Extent::KV_SCALES, [KvScales], Some([1.0, 1.0]), params.v_scale = tensor;
    /// What an e4m3 output is divided by before it is rounded.
    OutScale "out_scale": F32, Read, Extent::SCALES, [OutScale], Some([0.1, 0.5]), params.out_scale = tensor;
    /// The block scales of mxfp8 queries.
    QBlockScales "q_scale": E8M0, Read, Extent::Q_BLOCKS, [BlockScales], None, params.q_scale = tensor;
    /// The block scales of mxfp8 keys.
    KBlockScales "k_scale": E8M0, Read, Extent::K_BLOCKS, [BlockScales], None, params.k_scale = tensor;
    /// The block scales of mxfp8 values.
    VBlockScales "v_scale": E8M0, Read, Extent::V_BLOCKS, [BlockScales], None, params.v_scale = tensor;
    /// The gradient of the log-sum-exp, which goes among the backward pass's own parameters.
    DLse "d_lse": F32, Upstream, Extent::ROWS, [], None, ();
    /// What is added to dropout's seed and to its offset, on the device.
    DropoutState "dropout_state": U64, Read, Extent::PHILOX, [DropoutState], None, params.dropout_state = tensor.address;
}

// A row has the value's field and type, its names in a file's metadata, the method that gives it (none if every
// kernel takes it), examples, and its place among the kernel's parameters. One without a place goes into
// parameters that the runtime derives from several inputs.
scalars! {
    |params, value|
    /// The softmax scale, if not 1/sqrt(QK dim).
    scale: f32, ["scale"], [], [], ();
    /// The soft cap of the scores.
    softcap: f32, ["softcap"], [Softcap], [2.0, 30.0], ();
    /// The sides of the sliding window.
    window: Window, ["window_left", "window_right"], [Window],
        [[Some(0), None], [Some(21), Some(5)], [None, Some(3)], [Some(230), Some(40)], [Some(150), Some(0)]],
        [params.scoring.window_left, params.scoring.window_right] = scalar::sides(value);
    /// The probability of dropout, and its random stream.
    dropout: Dropout, ["dropout", "seed", "offset"], [Dropout],
        [Dropout::example(0x9e37_79b9_7f4a_7c15, 0xc2b2_ae3d_27d4_eb4f), Dropout::example(7, 0)],
        value.into_iter().for_each(|dropout| dropout.place(params));
    /// How the keys are split over thread blocks.
    splits: Splits, ["splits", "split_size"], [Splits],
        [Splits::Count(2), Splits::Count(3), Splits::Auto, Splits::Size(128), Splits::Auto], ();
    /// The most queries in one sequence of a packed batch.
    max_q_len: usize, [], [], [], ();
    /// The most keys in one sequence of a packed or paged batch.
    max_kv_len: usize, [], [], [], ();
    /// The entries that each sequence has in the block table.
    table_width: usize, [], [], [], params.batch.table_width = value.unwrap_or(0) as i32;
}
