// Kernel parameters. Generated from attn-spec/src/params.rs by `cargo xtask generate`.
#pragma once

#include <stddef.h>

#include <attn/ptx/base.cuh>

namespace attn {

inline constexpr int kHelperThreads = 128;
inline constexpr int kSummaryChannels = 16;
inline constexpr int kStagedColumns = 2048;
inline constexpr int kPackedAxis = 1073741824;

// A CUtensorMap.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A tensor of [batch, token, head, dim] whose last axis is contiguous. A packed one has no
// batch stride, and a paged one has pages for its batch.
struct Tensor {
  // The device address of its first element, or 0 if the tensor is absent.
  u64 address;
  // The bytes from one sequence, or one page, to the next.
  i64 batch_stride;
  // The bytes from one token to the next.
  i64 token_stride;
  // The bytes from one head to the next.
  i64 head_stride;
};
static_assert(sizeof(Tensor) == 32);
static_assert(offsetof(Tensor, address) == 0);
static_assert(offsetof(Tensor, batch_stride) == 8);
static_assert(offsetof(Tensor, token_stride) == 16);
static_assert(offsetof(Tensor, head_stride) == 24);

// A number to divide by, with the constants that do it in one multiplication.
struct Divisor {
  // The number.
  u32 value;
  // Its reciprocal, without the leading bit.
  u32 multiplier;
  // The bits of `value - 1`.
  u32 shift;
};
static_assert(sizeof(Divisor) == 12);
static_assert(offsetof(Divisor, value) == 0);
static_assert(offsetof(Divisor, multiplier) == 4);
static_assert(offsetof(Divisor, shift) == 8);

// The sequences of a call, and where their lengths are.
struct Batch {
  // The address of `cu_seqlens_q`: each sequence's first query, and then the end of the last.
  // In a padded batch, that of each sequence's count of queries, or 0 if all have `q_tokens`.
  u64 q_starts;
  // The address of `cu_seqlens_kv`, where the keys are packed. In a padded batch, that of each
  // sequence's first key, or 0 if all begin at 0.
  u64 kv_starts;
  // The address of each sequence's count of keys, where they are paged or padded.
  u64 kv_lens;
  // The address of the block table, which has each sequence's pages.
  u64 block_table;
  // The entries of one sequence in the block table.
  i32 table_width;
  // Pages in the cache.
  i32 pages;
  // Keys in a page.
  Divisor page_size;
  // Sequences.
  i32 sequences;
  // The size of Q's token axis.
  i32 q_tokens;
  // The size of K's token axis.
  i32 kv_tokens;
  // The most queries in a sequence; in a dense batch, those of each.
  i32 max_q_len;
  // The most keys in a sequence; in a dense batch, those of each.
  i32 max_kv_len;
  // Query heads.
  i32 heads;
  // The GQA group: query heads for each KV head.
  Divisor group;
};
static_assert(sizeof(Batch) == 88);
static_assert(offsetof(Batch, q_starts) == 0);
static_assert(offsetof(Batch, kv_starts) == 8);
static_assert(offsetof(Batch, kv_lens) == 16);
static_assert(offsetof(Batch, block_table) == 24);
static_assert(offsetof(Batch, table_width) == 32);
static_assert(offsetof(Batch, pages) == 36);
static_assert(offsetof(Batch, page_size) == 40);
static_assert(offsetof(Batch, sequences) == 52);
static_assert(offsetof(Batch, q_tokens) == 56);
static_assert(offsetof(Batch, kv_tokens) == 60);
static_assert(offsetof(Batch, max_q_len) == 64);
static_assert(offsetof(Batch, max_kv_len) == 68);
static_assert(offsetof(Batch, heads) == 72);
static_assert(offsetof(Batch, group) == 76);

// How one launch cuts the sequences into tiles, and numbers those.
struct Schedule {
  // The query heads that share a tile: the GQA group, or 1.
  Divisor pack;
  // The query heads, divided by `pack`.
  Divisor packs;
  // The log2 of the rows in a tile. With `odd_tile_rows`, it only scales `slots_per_token`.
  i32 tile_shift;
  // Columns of tiles: one for each pack, of each sequence unless they share slots.
  u32 columns;
  // Columns that are scheduled together.
  u32 section_columns;
  // Tiles in a column.
  u32 tiles;
  // If not 0, all sequences share a column, in which sequence i begins at the slot
  // floor(starts(i) x slots_per_token / 2^tile_shift) + i x spare_slots.
  u32 slots_per_token;
  // The slots that each sequence has beyond its share of the tokens.
  i32 spare_slots;
  // The launch passes over sequences with fewer rows (queries x `pack`).
  i32 fewest_rows;
  // The launch passes over sequences with more rows.
  i32 most_rows;
  // The blocks that share the keys of one tile, under split-KV.
  i32 splits;
  // The fewest keys in any split but the last.
  i32 split_keys;
  // The rows of each tile that have room for partial results; 0 if none are written.
  i32 part_rows;
};
static_assert(sizeof(Schedule) == 68);
static_assert(offsetof(Schedule, pack) == 0);
static_assert(offsetof(Schedule, packs) == 12);
static_assert(offsetof(Schedule, tile_shift) == 24);
static_assert(offsetof(Schedule, columns) == 28);
static_assert(offsetof(Schedule, section_columns) == 32);
static_assert(offsetof(Schedule, tiles) == 36);
static_assert(offsetof(Schedule, slots_per_token) == 40);
static_assert(offsetof(Schedule, spare_slots) == 44);
static_assert(offsetof(Schedule, fewest_rows) == 48);
static_assert(offsetof(Schedule, most_rows) == 52);
static_assert(offsetof(Schedule, splits) == 56);
static_assert(offsetof(Schedule, split_keys) == 60);
static_assert(offsetof(Schedule, part_rows) == 64);

// What turns Q K^T into scores.
struct Scoring {
  // The bias, as [batch, query, head, key].
  Tensor bias;
  // The address of each head's sink.
  u64 sinks;
  // The address of each head's ALiBi slope.
  u64 slopes;
  // Whether every row of the bias begins on a multiple of 4 bytes.
  i32 bias_in_words;
  // Keys that a query sees before its diagonal, at most 2^30.
  i32 window_left;
  // Keys that a query sees after its diagonal, at most 2^30.
  i32 window_right;
  // The softmax scale.
  float scale;
  // The softmax scale, divided by the softcap.
  float scale_over_cap;
  // The softcap if there is one, and else the scale.
  float unit;
  // log2(e), times the unit that the scores have in the end.
  float scale_log2;
};
static_assert(sizeof(Scoring) == 80);
static_assert(offsetof(Scoring, bias) == 0);
static_assert(offsetof(Scoring, sinks) == 32);
static_assert(offsetof(Scoring, slopes) == 40);
static_assert(offsetof(Scoring, bias_in_words) == 48);
static_assert(offsetof(Scoring, window_left) == 52);
static_assert(offsetof(Scoring, window_right) == 56);
static_assert(offsetof(Scoring, scale) == 60);
static_assert(offsetof(Scoring, scale_over_cap) == 64);
static_assert(offsetof(Scoring, unit) == 68);
static_assert(offsetof(Scoring, scale_log2) == 72);

// Which weights are dropped.
struct Dropout {
  // The low word of Philox's key.
  u32 key0;
  // The high word of Philox's key.
  u32 key1;
  // The last word of Philox's counter.
  u32 offset;
  // A weight is kept if its 16 bits, as the high half of a word, reach this.
  u32 threshold;
  // What kept weights are multiplied by.
  float gain;
};
static_assert(sizeof(Dropout) == 20);
static_assert(offsetof(Dropout, key0) == 0);
static_assert(offsetof(Dropout, key1) == 4);
static_assert(offsetof(Dropout, offset) == 8);
static_assert(offsetof(Dropout, threshold) == 12);
static_assert(offsetof(Dropout, gain) == 16);

// A contiguous array that the user's functions read. It has fewer than 2^31 elements.
struct Input {
  // The address of its first element, or 0 if it is empty.
  u64 address;
  // The size of its first axis. An axis that it lacks has the size 1.
  u32 size0;
  // The size of its second axis.
  u32 size1;
  // The size of its third axis.
  u32 size2;
  // The size of its fourth axis.
  u32 size3;
};
static_assert(sizeof(Input) == 24);
static_assert(offsetof(Input, address) == 0);
static_assert(offsetof(Input, size0) == 8);
static_assert(offsetof(Input, size1) == 12);
static_assert(offsetof(Input, size2) == 16);
static_assert(offsetof(Input, size3) == 20);

// The arrays that the user's functions read, in the order of their names.
struct Inputs {
  // The first.
  Input slot0;
  // The second.
  Input slot1;
  // The third.
  Input slot2;
  // The fourth.
  Input slot3;
  // The fifth.
  Input slot4;
  // The sixth.
  Input slot5;
  // The seventh.
  Input slot6;
  // The eighth.
  Input slot7;
};
static_assert(sizeof(Inputs) == 192);
static_assert(offsetof(Inputs, slot0) == 0);
static_assert(offsetof(Inputs, slot1) == 24);
static_assert(offsetof(Inputs, slot2) == 48);
static_assert(offsetof(Inputs, slot3) == 72);
static_assert(offsetof(Inputs, slot4) == 96);
static_assert(offsetof(Inputs, slot5) == 120);
static_assert(offsetof(Inputs, slot6) == 144);
static_assert(offsetof(Inputs, slot7) == 168);

// Under a sparse mask, the tiles along the other axis that each tile of a launch must visit.
// Tile t of sequence s and pack h has the list (s x sequence_step + h x pack_step) x tiles + t.
struct TileLists {
  // The address of the lists, each with room for `width` numbers of tiles.
  u64 entries;
  // The address of each list's two counts.
  u64 counts;
  // The address of each column's tiles, those with the longest lists first.
  u64 order;
  // The most tiles along the other axis.
  u32 width;
  // The columns of lists from one sequence to the next; 0 if they share them.
  u32 sequence_step;
  // 1 if each pack of heads has lists of its own, and else 0.
  u32 pack_step;
};
static_assert(sizeof(TileLists) == 40);
static_assert(offsetof(TileLists, entries) == 0);
static_assert(offsetof(TileLists, counts) == 8);
static_assert(offsetof(TileLists, order) == 16);
static_assert(offsetof(TileLists, width) == 24);
static_assert(offsetof(TileLists, sequence_step) == 28);
static_assert(offsetof(TileLists, pack_step) == 32);

// One launch of a call.
struct Params {
  // Queries.
  Tensor q;
  // Keys.
  Tensor k;
  // Values.
  Tensor v;
  // The result.
  Tensor out;
  // The log-sum-exp of each query.
  Tensor lse;
  // The scales of 8-bit queries.
  Tensor q_scale;
  // The scales of 8-bit keys.
  Tensor k_scale;
  // The scales of 8-bit values.
  Tensor v_scale;
  // The scales of an 8-bit output.
  Tensor out_scale;
  // The address of each head's highest score.
  u64 max_logit;
  // The address of the splits' partial outputs.
  u64 parts;
  // The address of the splits' softmax statistics.
  u64 part_stats;
  // The sequences.
  Batch batch;
  // The scores.
  Scoring scoring;
  // The tiles.
  Schedule schedule;
  // The dropout.
  Dropout dropout;
  // Whether V is the first channels of K.
  i32 v_is_in_k;
  // The rows in a tile if they are no power of two, and else 0.
  i32 odd_tile_rows;
  // The address of the split plan, or 0 if every tile has `schedule.splits` splits.
  u64 plan;
  // Which of the plan's launches this is: 0 for decode, 1 for forward, 2 for combine.
  i32 plan_launch;
  // Under MLA, the channels of the keys past V's width: the rest of `k`, or a tensor of their own.
  Tensor k_rope;
  // A byte for each score, as [batch, query, head, key]; nonzero if the key is seen.
  Tensor attn_mask;
  // The same for each block of scores.
  Tensor block_mask;
  // The tiles to visit.
  TileLists lists;
  // What the user's functions read.
  Inputs inputs;
  // The address of dropout's seed and offset, if they are on the device.
  u64 dropout_state;
  // What is added to that seed.
  u64 dropout_seed;
  // What is added to that offset.
  u64 dropout_offset;
};
static_assert(sizeof(Params) == 944);
static_assert(offsetof(Params, q) == 0);
static_assert(offsetof(Params, k) == 32);
static_assert(offsetof(Params, v) == 64);
static_assert(offsetof(Params, out) == 96);
static_assert(offsetof(Params, lse) == 128);
static_assert(offsetof(Params, q_scale) == 160);
static_assert(offsetof(Params, k_scale) == 192);
static_assert(offsetof(Params, v_scale) == 224);
static_assert(offsetof(Params, out_scale) == 256);
static_assert(offsetof(Params, max_logit) == 288);
static_assert(offsetof(Params, parts) == 296);
static_assert(offsetof(Params, part_stats) == 304);
static_assert(offsetof(Params, batch) == 312);
static_assert(offsetof(Params, scoring) == 400);
static_assert(offsetof(Params, schedule) == 480);
static_assert(offsetof(Params, dropout) == 548);
static_assert(offsetof(Params, v_is_in_k) == 568);
static_assert(offsetof(Params, odd_tile_rows) == 572);
static_assert(offsetof(Params, plan) == 576);
static_assert(offsetof(Params, plan_launch) == 584);
static_assert(offsetof(Params, k_rope) == 592);
static_assert(offsetof(Params, attn_mask) == 624);
static_assert(offsetof(Params, block_mask) == 656);
static_assert(offsetof(Params, lists) == 688);
static_assert(offsetof(Params, inputs) == 728);
static_assert(offsetof(Params, dropout_state) == 920);
static_assert(offsetof(Params, dropout_seed) == 928);
static_assert(offsetof(Params, dropout_offset) == 936);

// What sorting the tiles of one launch needs beside that launch's parameters.
struct SortParams {
  // The address of each tile's state, laid out like the lists' entries.
  u64 states;
  // The lists.
  u32 lists;
  // The rows in a tile of the launch.
  i32 tile_rows;
  // The positions in a tile along the other axis.
  i32 tile_size;
  // Whether the launch's rows are keys, and not queries.
  i32 owns_keys;
};
static_assert(sizeof(SortParams) == 24);
static_assert(offsetof(SortParams, states) == 0);
static_assert(offsetof(SortParams, lists) == 8);
static_assert(offsetof(SortParams, tile_rows) == 12);
static_assert(offsetof(SortParams, tile_size) == 16);
static_assert(offsetof(SortParams, owns_keys) == 20);

// The sequences that one launch of attention takes, as the split plan sees them.
struct Band {
  // The query heads that share a tile.
  i32 pack;
  // The query heads, divided by `pack`.
  i32 packs;
  // The rows in a tile.
  Divisor tile_rows;
  // The most tokens that a tile touches.
  i32 tile_tokens;
  // The fewest keys in any split but the last.
  Divisor fewest_keys;
  // The most splits of one sequence.
  i32 most_splits;
  // The blocks that the device holds at once, or 0 unless splits are automatic.
  i32 wave;
  // The blocks whose partial results have room, where splits are automatic.
  i32 budget;
  // The log2 of the fewest keys in a split that is made for balance alone.
  i32 balanced_shift;
};
static_assert(sizeof(Band) == 52);
static_assert(offsetof(Band, pack) == 0);
static_assert(offsetof(Band, packs) == 4);
static_assert(offsetof(Band, tile_rows) == 8);
static_assert(offsetof(Band, tile_tokens) == 20);
static_assert(offsetof(Band, fewest_keys) == 24);
static_assert(offsetof(Band, most_splits) == 36);
static_assert(offsetof(Band, wave) == 40);
static_assert(offsetof(Band, budget) == 44);
static_assert(offsetof(Band, balanced_shift) == 48);

// What making a split plan needs beside the call's parameters.
struct PlanParams {
  // The launch of the decode tile.
  Band decode;
  // The launch of the forward tile.
  Band forward;
  // A sequence with more queries takes the forward tile.
  i32 most_decode_tokens;
  // The splits of every sequence, or 0 if they follow from the lengths.
  i32 count;
};
static_assert(sizeof(PlanParams) == 112);
static_assert(offsetof(PlanParams, decode) == 0);
static_assert(offsetof(PlanParams, forward) == 52);
static_assert(offsetof(PlanParams, most_decode_tokens) == 104);
static_assert(offsetof(PlanParams, count) == 108);

// Where quantising writes, beside the scales.
struct QuantiseParams {
  // Queries.
  Tensor q;
  // Keys.
  Tensor k;
  // Values.
  Tensor v;
  // Two floats for each channel of each tile of keys.
  Tensor summaries;
  // The mean of each channel of K, with channels for tokens.
  Tensor means;
};
static_assert(sizeof(QuantiseParams) == 160);
static_assert(offsetof(QuantiseParams, q) == 0);
static_assert(offsetof(QuantiseParams, k) == 32);
static_assert(offsetof(QuantiseParams, v) == 64);
static_assert(offsetof(QuantiseParams, summaries) == 96);
static_assert(offsetof(QuantiseParams, means) == 128);

// What the backward pass has beside the forward's tensors.
struct BackwardParams {
  // The gradient of the result.
  Tensor d_out;
  // The gradient of the queries.
  Tensor d_q;
  // The gradient of the keys.
  Tensor d_k;
  // The gradient of the values.
  Tensor d_v;
  // Two floats for each query, with those of a head together.
  Tensor terms;
  // The address of the sinks' gradient.
  u64 d_sinks;
  // A float for each query, laid out like `terms`: what is subtracted from its scores.
  Tensor bases;
  // A word for each head of each sequence: whether any of its bases is not 0.
  Tensor has_bases;
  // The gradient of the log-sum-exp; absent if it has none.
  Tensor d_lse;
  // The gradient of the bias, laid out like it, with no stride along an axis that is summed over.
  Tensor d_bias;
  // The size of its axis of queries.
  i32 d_bias_queries;
  // The size of its axis of keys.
  i32 d_bias_keys;
  // Where dQ is summed in f32, in any order: the first of its panels of columns.
  Tensor q_sums;
  // The bytes from one of those panels to the next.
  i64 q_panel_stride;
  // The address of the partial dK and dV of blocks that share a GQA group, or 0 if none do.
  u64 key_parts;
  // The blocks that share a GQA group.
  i32 head_splits;
  // The query heads that each of those takes, but for the last.
  i32 split_heads;
};
static_assert(sizeof(BackwardParams) == 360);
static_assert(offsetof(BackwardParams, d_out) == 0);
static_assert(offsetof(BackwardParams, d_q) == 32);
static_assert(offsetof(BackwardParams, d_k) == 64);
static_assert(offsetof(BackwardParams, d_v) == 96);
static_assert(offsetof(BackwardParams, terms) == 128);
static_assert(offsetof(BackwardParams, d_sinks) == 160);
static_assert(offsetof(BackwardParams, bases) == 168);
static_assert(offsetof(BackwardParams, has_bases) == 200);
static_assert(offsetof(BackwardParams, d_lse) == 232);
static_assert(offsetof(BackwardParams, d_bias) == 264);
static_assert(offsetof(BackwardParams, d_bias_queries) == 296);
static_assert(offsetof(BackwardParams, d_bias_keys) == 300);
static_assert(offsetof(BackwardParams, q_sums) == 304);
static_assert(offsetof(BackwardParams, q_panel_stride) == 336);
static_assert(offsetof(BackwardParams, key_parts) == 344);
static_assert(offsetof(BackwardParams, head_splits) == 352);
static_assert(offsetof(BackwardParams, split_heads) == 356);

// Two results to merge into a third.
struct MergeParams {
  // The first partial result.
  Tensor first;
  // The second partial result.
  Tensor second;
  // The merged result.
  Tensor out;
  // The address of the first result's log-sum-exp, a dense f32 [batch, head, token].
  u64 first_lse;
  // The address of the second result's log-sum-exp.
  u64 second_lse;
  // The address of the merged log-sum-exp, or 0.
  u64 lse;
  // Heads.
  Divisor heads;
  // The size of the token axis.
  Divisor tokens;
  // The product of batch, heads and tokens.
  u32 rows;
};
static_assert(sizeof(MergeParams) == 152);
static_assert(offsetof(MergeParams, first) == 0);
static_assert(offsetof(MergeParams, second) == 32);
static_assert(offsetof(MergeParams, out) == 64);
static_assert(offsetof(MergeParams, first_lse) == 96);
static_assert(offsetof(MergeParams, second_lse) == 104);
static_assert(offsetof(MergeParams, lse) == 112);
static_assert(offsetof(MergeParams, heads) == 120);
static_assert(offsetof(MergeParams, tokens) == 132);
static_assert(offsetof(MergeParams, rows) == 144);

// The gradients of a merge. Those of log-sum-exps are laid out like the log-sum-exps.
struct MergeBackwardParams {
  // The gradient of the merged result.
  Tensor d_out;
  // The gradient of the first part.
  Tensor d_first;
  // The gradient of the second part.
  Tensor d_second;
  // The address of the gradient of the merged log-sum-exp, or 0.
  u64 d_lse;
  // The address of the gradient of the first part's log-sum-exp.
  u64 d_first_lse;
  // The address of the gradient of the second part's log-sum-exp.
  u64 d_second_lse;
};
static_assert(sizeof(MergeBackwardParams) == 120);
static_assert(offsetof(MergeBackwardParams, d_out) == 0);
static_assert(offsetof(MergeBackwardParams, d_first) == 32);
static_assert(offsetof(MergeBackwardParams, d_second) == 64);
static_assert(offsetof(MergeBackwardParams, d_lse) == 96);
static_assert(offsetof(MergeBackwardParams, d_first_lse) == 104);
static_assert(offsetof(MergeBackwardParams, d_second_lse) == 112);

// An array of slots, pages or positions.
struct Indices {
  // Its address, or 0 if it is absent.
  u64 address;
  // Whether each is an i64, and not an i32.
  i32 is_i64;
};
static_assert(sizeof(Indices) == 16);
static_assert(offsetof(Indices, address) == 0);
static_assert(offsetof(Indices, is_i64) == 8);

// Rotary position embedding.
struct Rope {
  // The cosines, with positions for tokens; absent if nothing is rotated.
  Tensor cos;
  // The sines, laid out likewise.
  Tensor sin;
  // Each token's position; absent if that is its place in its sequence.
  Indices positions;
  // The positions that the tables have.
  u32 table_rows;
  // Whether the tables are f32, and not of the new tokens' type.
  i32 is_f32;
  // Whether a pair is two neighbouring channels, and not one of each half.
  i32 is_interleaved;
};
static_assert(sizeof(Rope) == 96);
static_assert(offsetof(Rope, cos) == 0);
static_assert(offsetof(Rope, sin) == 32);
static_assert(offsetof(Rope, positions) == 64);
static_assert(offsetof(Rope, table_rows) == 80);
static_assert(offsetof(Rope, is_f32) == 84);
static_assert(offsetof(Rope, is_interleaved) == 88);

// The K, V or Q of the tokens that are appended to a KV cache.
struct NewRows {
  // Where they are read.
  Tensor from;
  // Where they are written.
  Tensor to;
  // What each head is divided by to become e4m3; absent if the type stays.
  Tensor scale;
  // The threads that cover one head of one token, with two runs each.
  Divisor threads_per_head;
  // The product of those and the heads.
  u32 items;
  // The channels of a head.
  i32 width;
  // The first channel that RoPE rotates.
  i32 first_rotated;
  // The channels that RoPE rotates.
  i32 rotated;
  // The channels that are written: all of them or, in place, the rotated ones.
  i32 moved;
  // Whether a run is 16 bytes, and not one element.
  i32 is_in_chunks;
};
static_assert(sizeof(NewRows) == 136);
static_assert(offsetof(NewRows, from) == 0);
static_assert(offsetof(NewRows, to) == 32);
static_assert(offsetof(NewRows, scale) == 64);
static_assert(offsetof(NewRows, threads_per_head) == 96);
static_assert(offsetof(NewRows, items) == 108);
static_assert(offsetof(NewRows, width) == 112);
static_assert(offsetof(NewRows, first_rotated) == 116);
static_assert(offsetof(NewRows, rotated) == 120);
static_assert(offsetof(NewRows, moved) == 124);
static_assert(offsetof(NewRows, is_in_chunks) == 128);

// An append to a paged KV cache.
struct AppendParams {
  // The keys, or MLA's latent.
  NewRows k;
  // The values, or MLA's RoPE key.
  NewRows v;
  // The queries.
  NewRows q;
  // The sequences, whose queries are the new tokens; with `slots`, only tokens and pages.
  Batch batch;
  // Each token's slot; absent if the block table gives it.
  Indices slots;
  // The rotation.
  Rope rope;
};
static_assert(sizeof(AppendParams) == 608);
static_assert(offsetof(AppendParams, k) == 0);
static_assert(offsetof(AppendParams, v) == 136);
static_assert(offsetof(AppendParams, q) == 272);
static_assert(offsetof(AppendParams, batch) == 408);
static_assert(offsetof(AppendParams, slots) == 496);
static_assert(offsetof(AppendParams, rope) == 512);

// One tensor of a KV cache, cut into columns of one access each.
struct CopiedRows {
  // The tensor.
  Tensor cache;
  // The columns in one head of one token.
  Divisor columns_per_row;
  // The columns in the page or the token that a pair copies.
  u32 columns;
};
static_assert(sizeof(CopiedRows) == 48);
static_assert(offsetof(CopiedRows, cache) == 0);
static_assert(offsetof(CopiedRows, columns_per_row) == 32);
static_assert(offsetof(CopiedRows, columns) == 44);

// A copy of pages or tokens within a paged KV cache.
struct CopyParams {
  // The keys, or MLA's latent.
  CopiedRows k;
  // The values, or MLA's RoPE key.
  CopiedRows v;
  // Each pair's source.
  Indices from;
  // Each pair's destination.
  Indices to;
  // Pages in the cache.
  i32 pages;
  // The page size if the pairs are of slots, and 1 if they are of pages.
  Divisor slots_per_page;
  // KV heads.
  Divisor heads;
  // Pairs.
  i32 pairs;
  // The log2 of the columns that one block takes of each pair.
  i32 columns_log2;
};
static_assert(sizeof(CopyParams) == 168);
static_assert(offsetof(CopyParams, k) == 0);
static_assert(offsetof(CopyParams, v) == 48);
static_assert(offsetof(CopyParams, from) == 96);
static_assert(offsetof(CopyParams, to) == 112);
static_assert(offsetof(CopyParams, pages) == 128);
static_assert(offsetof(CopyParams, slots_per_page) == 132);
static_assert(offsetof(CopyParams, heads) == 144);
static_assert(offsetof(CopyParams, pairs) == 156);
static_assert(offsetof(CopyParams, columns_log2) == 160);

// The tensors of a call, for kernels that move them by TMA.
struct TensorMaps {
  // Queries, in boxes of one consumer's rows.
  TensorMap q;
  // Keys, in boxes of one tile's rows.
  TensorMap k;
  // Values, like the keys.
  TensorMap v;
  // The result, like the queries.
  TensorMap out;
};
static_assert(sizeof(TensorMaps) == 512);
static_assert(offsetof(TensorMaps, q) == 0);
static_assert(offsetof(TensorMaps, k) == 128);
static_assert(offsetof(TensorMaps, v) == 256);
static_assert(offsetof(TensorMaps, out) == 384);

}  // namespace attn
