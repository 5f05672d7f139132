//! The structs that kernels take as parameters. They are declared here once; `core/params.cuh` is
//! generated from them.

use std::fmt::Write;
use std::mem::offset_of;

/// A type that can be a field of a parameter struct.
trait Field {
    const C_NAME: &str;
}

macro_rules! scalars {
    ($($type:ty = $name:literal),+) => {$(
        impl Field for $type {
            const C_NAME: &str = $name;
        }
    )+};
}
scalars!(
    u64 = "u64",
    i64 = "i64",
    u32 = "u32",
    i32 = "i32",
    f32 = "float",
    TensorMap = "TensorMap"
);

/// Threads in a block of the entry points that have no tile.
pub const HELPER_THREADS: u32 = 128;
/// The channels that one block summarises when K and V are quantised.
pub const SUMMARY_CHANNELS: u32 = 16;
/// The accesses that one block holds in shared memory when it copies within a KV cache.
pub const STAGED_COLUMNS: u32 = 2048;

/// The size of the token axis in the tensor map of a packed tensor, which no sequence reaches.
pub const PACKED_AXIS: u64 = 1 << 30;

/// A `CUtensorMap`, whose contents are the driver's business.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, align(128))]
pub struct TensorMap(pub [u64; 16]);

macro_rules! parameters {
    ($(
        $(#[doc = $doc:literal])+
        struct $name:ident { $($(#[doc = $field_doc:literal])+ $field:ident: $type:ty,)+ }
    )+) => {
        $(
            $(#[doc = $doc])+
            #[derive(Clone, Copy, Debug, Default, PartialEq)]
            #[repr(C)]
            pub struct $name {
                $($(#[doc = $field_doc])+ pub $field: $type,)+
            }

            impl Field for $name {
                const C_NAME: &str = stringify!($name);
            }
        )+

        fn write_structs(out: &mut String) -> std::fmt::Result {
            $(
                let name = stringify!($name);
                $(writeln!(out, "//{}", $doc)?;)+
                writeln!(out, "struct {name} {{")?;
                $(
                    $(writeln!(out, "  //{}", $field_doc)?;)+
                    writeln!(out, "  {} {};", <$type>::C_NAME, stringify!($field))?;
                )+
                writeln!(out, "}};\nstatic_assert(sizeof({name}) == {});", size_of::<$name>())?;
                $(
                    let (field, offset) = (stringify!($field), offset_of!($name, $field));
                    writeln!(out, "static_assert(offsetof({name}, {field}) == {offset});")?;
                )+
                writeln!(out)?;
            )+
            Ok(())
        }
    };
}

parameters! {
    /// A tensor of [batch, token, head, dim] whose last axis is contiguous. A packed one has no
    /// batch stride, and a paged one has pages for its batch.
    struct Tensor {
        /// The device address of its first element, or 0 if the tensor is absent.
        address: u64,
        /// The bytes from one sequence, or one page, to the next.
        batch_stride: i64,
        /// The bytes from one token to the next.
        token_stride: i64,
        /// The bytes from one head to the next.
        head_stride: i64,
    }

    /// A number to divide by, with the constants that do it in one multiplication.
    struct Divisor {
        /// The number.
        value: u32,
        /// Its reciprocal, without the leading bit.
        multiplier: u32,
        /// The bits of `value - 1`.
        shift: u32,
    }

    /// The sequences of a call, and where their lengths are.
    struct Batch {
        /// The address of `cu_seqlens_q`: each sequence's first query, and then the end of the last.
        /// In a padded batch, that of each sequence's count of queries, or 0 if all have `q_tokens`.
        q_starts: u64,
        /// The address of `cu_seqlens_kv`, where the keys are packed. In a padded batch, that of each
        /// sequence's first key, or 0 if all begin at 0.
        kv_starts: u64,
        /// The address of each sequence's count of keys, where they are paged or padded.
        kv_lens: u64,
        /// The address of the block table, which has each sequence's pages.
        block_table: u64,
        /// The entries of one sequence in the block table.
        table_width: i32,
        /// Pages in the cache.
        pages: i32,
        /// Keys in a page.
        page_size: Divisor,
        /// Sequences.
        sequences: i32,
        /// The size of Q's token axis.
        q_tokens: i32,
        /// The size of K's token axis.
        kv_tokens: i32,
        /// The most queries in a sequence; in a dense batch, those of each.
        max_q_len: i32,
        /// The most keys in a sequence; in a dense batch, those of each.
        max_kv_len: i32,
        /// Query heads.
        heads: i32,
        /// The GQA group: query heads for each KV head.
        group: Divisor,
    }

    /// How one launch cuts the sequences into tiles, and numbers those.
    struct Schedule {
        /// The query heads that share a tile: the GQA group, or 1.
        pack: Divisor,
        /// The query heads, divided by `pack`.
        packs: Divisor,
        /// The log2 of the rows in a tile. With `odd_tile_rows`, it only scales `slots_per_token`.
        tile_shift: i32,
        /// Columns of tiles: one for each pack, of each sequence unless they share slots.
        columns: u32,
        /// Columns that are scheduled together.
        section_columns: u32,
        /// Tiles in a column.
        tiles: u32,
        /// If not 0, all sequences share a column, in which sequence i begins at the slot
        /// floor(starts(i) x slots_per_token / 2^tile_shift) + i x spare_slots.
        slots_per_token: u32,
        /// The slots that each sequence has beyond its share of the tokens.
        spare_slots: i32,
        /// The launch passes over sequences with fewer rows (queries x `pack`).
        fewest_rows: i32,
        /// The launch passes over sequences with more rows.
        most_rows: i32,
        /// The blocks that share the keys of one tile, under split-KV.
        splits: i32,
        /// The fewest keys in any split but the last.
        split_keys: i32,
        /// The rows of each tile that have room for partial results; 0 if none are written.
        part_rows: i32,
    }

    /// What turns Q K^T into scores.
    struct Scoring {
        /// The bias, as [batch, query, head, key].
        bias: Tensor,
        /// The address of each head's sink.
        sinks: u64,
        /// The address of each head's ALiBi slope.
        slopes: u64,
        /// Whether every row of the bias begins on a multiple of 4 bytes.
        bias_in_words: i32,
        /// Keys that a query sees before its diagonal, at most 2^30.
        window_left: i32,
        /// Keys that a query sees after its diagonal, at most 2^30.
        window_right: i32,
        /// The softmax scale.
        scale: f32,
        /// The softmax scale, divided by the softcap.
        scale_over_cap: f32,
        /// The softcap if there is one, and else the scale.
        unit: f32,
        /// log2(e), times the unit that the scores have in the end.
        scale_log2: f32,
    }

    /// Which weights are dropped.
    struct Dropout {
        /// The low word of Philox's key.
        key0: u32,
        /// The high word of Philox's key.
        key1: u32,
        /// The last word of Philox's counter.
        offset: u32,
        /// A weight is kept if its 16 bits, as the high half of a word, reach this.
        threshold: u32,
        /// What kept weights are multiplied by.
        gain: f32,
    }

    /// A contiguous array that the user's functions read. It has fewer than 2^31 elements.
    struct Input {
        /// The address of its first element, or 0 if it is empty.
        address: u64,
        /// The size of its first axis. An axis that it lacks has the size 1.
        size0: u32,
        /// The size of its second axis.
        size1: u32,
        /// The size of its third axis.
        size2: u32,
        /// The size of its fourth axis.
        size3: u32,
    }

    /// The arrays that the user's functions read, in the order of their names.
    struct Inputs {
        /// The first.
        slot0: Input,
        /// The second.
        slot1: Input,
        /// The third.
        slot2: Input,
        /// The fourth.
        slot3: Input,
        /// The fifth.
        slot4: Input,
        /// The sixth.
        slot5: Input,
        /// The seventh.
        slot6: Input,
        /// The eighth.
        slot7: Input,
    }

    /// Under a sparse mask, the tiles along the other axis that each tile of a launch must visit.
    /// Tile t of sequence s and pack h has the list (s x sequence_step + h x pack_step) x tiles + t.
    struct TileLists {
        /// The address of the lists, each with room for `width` numbers of tiles.
        entries: u64,
        /// The address of each list's two counts.
        counts: u64,
        /// The address of each column's tiles, those with the longest lists first.
        order: u64,
        /// The most tiles along the other axis.
        width: u32,
        /// The columns of lists from one sequence to the next; 0 if they share them.
        sequence_step: u32,
        /// 1 if each pack of heads has lists of its own, and else 0.
        pack_step: u32,
    }

    /// One launch of a call.
    struct Params {
        /// Queries.
        q: Tensor,
        /// Keys.
        k: Tensor,
        /// Values.
        v: Tensor,
        /// The result.
        out: Tensor,
        /// The log-sum-exp of each query.
        lse: Tensor,
        /// The scales of 8-bit queries.
        q_scale: Tensor,
        /// The scales of 8-bit keys.
        k_scale: Tensor,
        /// The scales of 8-bit values.
        v_scale: Tensor,
        /// The scales of an 8-bit output.
        out_scale: Tensor,
        /// The address of each head's highest score.
        max_logit: u64,
        /// The address of the splits' partial outputs.
        parts: u64,
        /// The address of the splits' softmax statistics.
        part_stats: u64,
        /// The sequences.
        batch: Batch,
        /// The scores.
        scoring: Scoring,
        /// The tiles.
        schedule: Schedule,
        /// The dropout.
        dropout: Dropout,
        /// Whether V is the first channels of K.
        v_is_in_k: i32,
        /// The rows in a tile if they are no power of two, and else 0.
        odd_tile_rows: i32,
        /// The address of the split plan, or 0 if every tile has `schedule.splits` splits.
        plan: u64,
        /// Which of the plan's launches this is: 0 for decode, 1 for forward, 2 for combine.
        plan_launch: i32,
        /// Under MLA, the channels of the keys past V's width: the rest of `k`, or a tensor of their own.
        k_rope: Tensor,
        /// A byte for each score, as [batch, query, head, key]; nonzero if the key is seen.
        attn_mask: Tensor,
        /// The same for each block of scores.
        block_mask: Tensor,
        /// The tiles to visit.
        lists: TileLists,
        /// What the user's functions read.
        inputs: Inputs,
        /// The address of dropout's seed and offset, if they are on the device.
        dropout_state: u64,
        /// What is added to that seed.
        dropout_seed: u64,
        /// What is added to that offset.
        dropout_offset: u64,
    }

    /// What sorting the tiles of one launch needs beside that launch's parameters.
    struct SortParams {
        /// The address of each tile's state, laid out like the lists' entries.
        states: u64,
        /// The lists.
        lists: u32,
        /// The rows in a tile of the launch.
        tile_rows: i32,
        /// The positions in a tile along the other axis.
        tile_size: i32,
        /// Whether the launch's rows are keys, and not queries.
        owns_keys: i32,
    }

    /// The sequences that one launch of attention takes, as the split plan sees them.
    struct Band {
        /// The query heads that share a tile.
        pack: i32,
        /// The query heads, divided by `pack`.
        packs: i32,
        /// The rows in a tile.
        tile_rows: Divisor,
        /// The most tokens that a tile touches.
        tile_tokens: i32,
        /// The fewest keys in any split but the last.
        fewest_keys: Divisor,
        /// The most splits of one sequence.
        most_splits: i32,
        /// The blocks that the device holds at once, or 0 unless splits are automatic.
        wave: i32,
        /// The blocks whose partial results have room, where splits are automatic.
        budget: i32,
        /// The log2 of the fewest keys in a split that is made for balance alone.
        balanced_shift: i32,
    }

    /// What making a split plan needs beside the call's parameters.
    struct PlanParams {
        /// The launch of the decode tile.
        decode: Band,
        /// The launch of the forward tile.
        forward: Band,
        /// A sequence with more queries takes the forward tile.
        most_decode_tokens: i32,
        /// The splits of every sequence, or 0 if they follow from the lengths.
        count: i32,
    }

    /// Where quantising writes, beside the scales.
    struct QuantiseParams {
        /// Queries.
        q: Tensor,
        /// Keys.
        k: Tensor,
        /// Values.
        v: Tensor,
        /// Two floats for each channel of each tile of keys.
        summaries: Tensor,
        /// The mean of each channel of K, with channels for tokens.
        means: Tensor,
    }

    /// What the backward pass has beside the forward's tensors.
    struct BackwardParams {
        /// The gradient of the result.
        d_out: Tensor,
        /// The gradient of the queries.
        d_q: Tensor,
        /// The gradient of the keys.
        d_k: Tensor,
        /// The gradient of the values.
        d_v: Tensor,
        /// Two floats for each query, with those of a head together.
        terms: Tensor,
        /// The address of the sinks' gradient.
        d_sinks: u64,
        /// A float for each query, laid out like `terms`: what is subtracted from its scores.
        bases: Tensor,
        /// A word for each head of each sequence: whether any of its bases is not 0.
        has_bases: Tensor,
        /// The gradient of the log-sum-exp; absent if it has none.
        d_lse: Tensor,
        /// The gradient of the bias, laid out like it, with no stride along an axis that is summed over.
        d_bias: Tensor,
        /// The size of its axis of queries.
        d_bias_queries: i32,
        /// The size of its axis of keys.
        d_bias_keys: i32,
        /// Where dQ is summed in f32, in any order: the first of its panels of columns.
        q_sums: Tensor,
        /// The bytes from one of those panels to the next.
        q_panel_stride: i64,
        /// The address of the partial dK and dV of blocks that share a GQA group, or 0 if none do.
        key_parts: u64,
        /// The blocks that share a GQA group.
        head_splits: i32,
        /// The query heads that each of those takes, but for the last.
        split_heads: i32,
    }

    /// Two results to merge into a third.
    struct MergeParams {
        /// The first partial result.
        first: Tensor,
        /// The second partial result.
        second: Tensor,
        /// The merged result.
        out: Tensor,
        /// The address of the first result's log-sum-exp, a dense f32 [batch, head, token].
        first_lse: u64,
        /// The address of the second result's log-sum-exp.
        second_lse: u64,
        /// The address of the merged log-sum-exp, or 0.
        lse: u64,
        /// Heads.
        heads: Divisor,
        /// The size of the token axis.
        tokens: Divisor,
        /// The product of batch, heads and tokens.
        rows: u32,
    }

    /// The gradients of a merge. Those of log-sum-exps are laid out like the log-sum-exps.
    struct MergeBackwardParams {
        /// The gradient of the merged result.
        d_out: Tensor,
        /// The gradient of the first part.
        d_first: Tensor,
        /// The gradient of the second part.
        d_second: Tensor,
        /// The address of the gradient of the merged log-sum-exp, or 0.
        d_lse: u64,
        /// The address of the gradient of the first part's log-sum-exp.
        d_first_lse: u64,
        /// The address of the gradient of the second part's log-sum-exp.
        d_second_lse: u64,
    }

    /// An array of slots, pages or positions.
    struct Indices {
        /// Its address, or 0 if it is absent.
        address: u64,
        /// Whether each is an i64, and not an i32.
        is_i64: i32,
    }

    /// Rotary position embedding.
    struct Rope {
        /// The cosines, with positions for tokens; absent if nothing is rotated.
        cos: Tensor,
        /// The sines, laid out likewise.
        sin: Tensor,
        /// Each token's position; absent if that is its place in its sequence.
        positions: Indices,
        /// The positions that the tables have.
        table_rows: u32,
        /// Whether the tables are f32, and not of the new tokens' type.
        is_f32: i32,
        /// Whether a pair is two neighbouring channels, and not one of each half.
        is_interleaved: i32,
    }

    /// The K, V or Q of the tokens that are appended to a KV cache.
    struct NewRows {
        /// Where they are read.
        from: Tensor,
        /// Where they are written.
        to: Tensor,
        /// What each head is divided by to become e4m3; absent if the type stays.
        scale: Tensor,
        /// The threads that cover one head of one token, with two runs each.
        threads_per_head: Divisor,
        /// The product of those and the heads.
        items: u32,
        /// The channels of a head.
        width: i32,
        /// The first channel that RoPE rotates.
        first_rotated: i32,
        /// The channels that RoPE rotates.
        rotated: i32,
        /// The channels that are written: all of them or, in place, the rotated ones.
        moved: i32,
        /// Whether a run is 16 bytes, and not one element.
        is_in_chunks: i32,
    }

    /// An append to a paged KV cache.
    struct AppendParams {
        /// The keys, or MLA's latent.
        k: NewRows,
        /// The values, or MLA's RoPE key.
        v: NewRows,
        /// The queries.
        q: NewRows,
        /// The sequences, whose queries are the new tokens; with `slots`, only tokens and pages.
        batch: Batch,
        /// Each token's slot; absent if the block table gives it.
        slots: Indices,
        /// The rotation.
        rope: Rope,
    }

    /// One tensor of a KV cache, cut into columns of one access each.
    struct CopiedRows {
        /// The tensor.
        cache: Tensor,
        /// The columns in one head of one token.
        columns_per_row: Divisor,
        /// The columns in the page or the token that a pair copies.
        columns: u32,
    }

    /// A copy of pages or tokens within a paged KV cache.
    struct CopyParams {
        /// The keys, or MLA's latent.
        k: CopiedRows,
        /// The values, or MLA's RoPE key.
        v: CopiedRows,
        /// Each pair's source.
        from: Indices,
        /// Each pair's destination.
        to: Indices,
        /// Pages in the cache.
        pages: i32,
        /// The page size if the pairs are of slots, and 1 if they are of pages.
        slots_per_page: Divisor,
        /// KV heads.
        heads: Divisor,
        /// Pairs.
        pairs: i32,
        /// The log2 of the columns that one block takes of each pair.
        columns_log2: i32,
    }

    /// The tensors of a call, for kernels that move them by TMA.
    struct TensorMaps {
        /// Queries, in boxes of one consumer's rows.
        q: TensorMap,
        /// Keys, in boxes of one tile's rows.
        k: TensorMap,
        /// Values, like the keys.
        v: TensorMap,
        /// The result, like the queries.
        out: TensorMap,
    }
}

impl Inputs {
    /// From the input in each slot.
    pub fn new(slots: [Input; crate::function::MOST_INPUTS]) -> Self {
        let [slot0, slot1, slot2, slot3, slot4, slot5, slot6, slot7] = slots;
        Self { slot0, slot1, slot2, slot3, slot4, slot5, slot6, slot7 }
    }
}

impl Divisor {
    /// Divides any number below 2^31 by `value`, or by 1 if that is 0.
    pub fn new(value: u32) -> Self {
        let value = value.max(1);
        let shift = u32::BITS - (value - 1).leading_zeros();
        let excess = (1u64 << shift) - u64::from(value);
        Self { value, multiplier: ((excess << 32) / u64::from(value) + 1) as u32, shift }
    }
}

/// The text of `core/params.cuh`.
pub fn header() -> String {
    let mut text = format!(
        "// Kernel parameters. Generated from attn-spec/src/params.rs by `cargo xtask generate`.\n\
         #pragma once\n\n#include <stddef.h>\n\n#include <attn/ptx/base.cuh>\n\nnamespace attn {{\n\n\
         inline constexpr int kHelperThreads = {HELPER_THREADS};\n\
         inline constexpr int kSummaryChannels = {SUMMARY_CHANNELS};\n\
         inline constexpr int kStagedColumns = {STAGED_COLUMNS};\n\
         inline constexpr int kPackedAxis = {PACKED_AXIS};\n\n\
         // A CUtensorMap.\nstruct alignas(128) TensorMap {{\n  u64 opaque[16];\n}};\n\n",
    );
    // Writing to a `String` cannot fail.
    let _ = write_structs(&mut text);
    text + "}  // namespace attn\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_divisor_is_exact_on_both_sides_of_every_multiple() {
        for value in (1..300).chain([65_535, 1 << 20, (1 << 30) + 1, i32::MAX as u64]) {
            let by = super::Divisor::new(value as u32);
            let last = i32::MAX as u64 / value * value;
            for n in [0, value - 1, value, last - 1, last, i32::MAX as u64] {
                let quotient = (((n * u64::from(by.multiplier)) >> 32) + n) >> by.shift;
                assert_eq!(quotient, n / value, "{n} / {value}");
            }
        }
    }
}
