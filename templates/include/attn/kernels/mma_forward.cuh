// Forward attention on `mma.sync`, for sm_80 and later.
//
// A block owns a tile of queries of one head, and each warp some of its rows, so warps share K and
// V but never exchange scores. K and V have one buffer each and take turns: V arrives during Q K^T,
// and the next K during the softmax and P V. That keeps two blocks resident in the 100 KiB of a
// consumer card, and one block's softmax runs under the other's matrix work.
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/core/mask.cuh>
#include <attn/core/output.cuh>
#include <attn/core/schedule.cuh>
#include <attn/core/softmax.cuh>
#include <attn/kernels/mma_tiles.cuh>

namespace attn {

template <class Config> class MmaForward {
  using Element = typename Config::Element;
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kTileRows = Config::kTileRows;
  static constexpr int kTileKeys = Config::kTileKeys;
  static constexpr int kWarpRows = kTileRows / (kThreads / kWarpSize);

  // Sizes in blocks of 16.
  static constexpr int kRowBlocks = kWarpRows / 16;
  static constexpr int kKeyBlocks = kTileKeys / 16;
  static constexpr int kDimBlocks = kHeadDim / 16;

  // Q stays in registers where it takes at most 32 of them, and is otherwise read for every tile.
  static constexpr bool kHoldsQ = kRowBlocks * kDimBlocks * 4 <= 32;

  using QTile = SharedTile<kTileRows, kHeadDim * sizeof(Element)>;
  using KvTile = SharedTile<kTileKeys, kHeadDim * sizeof(Element)>;
  using Scores = Accumulator<kWarpRows, kTileKeys>;
  using Output = Accumulator<kWarpRows, kHeadDim>;

 public:
  static constexpr int kSharedBytes = QTile::kBytes + 2 * KvTile::kBytes;

  ATTN_DEVICE explicit MmaForward(const ForwardParams& p)
      : p_(p),
        work_(Work::at(blockIdx.x, p)),
        mask_{p.q_len, p.kv_len},
        warp_row_(ptx::warp() * kWarpRows),
        k_loader_(k_tile(), locate(p.k, work_.batch, work_.kv_head, 0), p.k.token_stride),
        v_loader_(v_tile(), locate(p.v, work_.batch, work_.kv_head, 0), p.v.token_stride),
        q_reader_(q_tile(), warp_row_),
        k_reader_(k_tile()),
        v_reader_(v_tile()),
        softmax_(p) {}

  ATTN_DEVICE void run() {
    const int end = mask_.seen_by_any(block_row(), kTileRows);
    // An interior tile is visible to every row, and the K tile fetched behind it is whole.
    const int interior_tiles =
        max(0, min(mask_.seen_by_all(block_row()), end - kTileKeys)) / kTileKeys;

    fetch_first_tiles(end);
    output_.clear();
    // Counting down, because ptxas for sm_120 otherwise peels an iteration off this loop.
    ATTN_NO_UNROLL
    for (int left = interior_tiles; left > 0; --left) attend<false>(0, 0);
    ATTN_NO_UNROLL
    for (int key = interior_tiles * kTileKeys; key < end; key += kTileKeys) attend<true>(key, end);
    write_results();
  }

 private:
  static ATTN_DEVICE QTile q_tile() { return {ptx::dynamic_shared_base()}; }
  static ATTN_DEVICE KvTile k_tile() { return {q_tile().base + QTile::kBytes}; }
  static ATTN_DEVICE KvTile v_tile() { return {k_tile().base + KvTile::kBytes}; }

  ATTN_DEVICE int block_row() const { return work_.q_tile * kTileRows; }
  ATTN_DEVICE int first_row() const { return block_row() + warp_row_; }

  static ATTN_DEVICE void await_tile() {
    ptx::wait_for_copies();
    __syncthreads();
  }

  ATTN_DEVICE void fetch_first_tiles(int end) {
    TileLoader<QTile, kThreads> q_loader(
        q_tile(), locate(p_.q, work_.batch, work_.head, block_row()), p_.q.token_stride);
    q_loader.template fetch<true>(p_.q_len - block_row());
    k_loader_.template fetch<true>(end);
    await_tile();
    if constexpr (kHoldsQ) {
      ATTN_UNROLL
      for (int d = 0; d < kDimBlocks; ++d) read_q(d);
    }
  }

  // One tile of keys, whose K has arrived. The barrier that says that one buffer is full also says
  // that every warp has finished with the other. Only a boundary tile needs to know where it is.
  template <bool Boundary> ATTN_DEVICE void attend(int key, int end) {
    // On the diagonal, the upper warps run out of keys before the lower ones.
    const bool has_work = !Boundary || key < mask_.seen_by_any(first_row(), kWarpRows);
    Scores scores;
    scores.clear();

    v_loader_.template fetch<Boundary>(end - key);
    if (has_work) multiply_qk(scores);
    await_tile();

    if (!Boundary || key + kTileKeys < end) {
      k_loader_.template fetch<Boundary>(end - key - kTileKeys);
    }
    if (has_work) {
      if constexpr (Boundary) mask_.apply(scores, first_row(), key);
      softmax_.absorb(scores, [&](int r, float factor) { output_.scale_row(r, factor); });
      multiply_pv(scores);
    }
    await_tile();
  }

  ATTN_DEVICE void read_q(int d) {
    ATTN_UNROLL
    for (int m = 0; m < kRowBlocks; ++m) q_reader_.read(q_[d][m], m, d);
  }

  ATTN_DEVICE void multiply_qk(Scores& scores) {
    ATTN_UNROLL
    for (int d = 0; d < kDimBlocks; ++d) {
      if constexpr (!kHoldsQ) read_q(d);
      ATTN_UNROLL
      for (int n = 0; n < kKeyBlocks; ++n) {
        u32 k[4];
        k_reader_.read(k, n, d);
        multiply_blocks(scores, n, q_[d], k);
      }
    }
  }

  ATTN_DEVICE void multiply_pv(const Scores& weights) {
    ATTN_UNROLL
    for (int n = 0; n < kKeyBlocks; ++n) {
      u32 p[kRowBlocks][4];
      ATTN_UNROLL
      for (int m = 0; m < kRowBlocks; ++m) weights.template to_operand<Element>(p[m], m, n);
      ATTN_UNROLL
      for (int d = 0; d < kDimBlocks; ++d) {
        u32 v[4];
        v_reader_.read(v, n, d);
        multiply_blocks(output_, d, p, v);
      }
    }
  }

  // Adds left * right to the 16 columns of `result` from 16 * `across`.
  template <class Result> static ATTN_DEVICE void multiply_blocks(Result& result, int across,
                                                                  const u32 (&left)[kRowBlocks][4],
                                                                  const u32 (&right)[4]) {
    ATTN_UNROLL
    for (int m = 0; m < kRowBlocks; ++m) {
      ptx::mma<Element>(result.block[m][2 * across], left[m], right[0], right[1]);
      ptx::mma<Element>(result.block[m][2 * across + 1], left[m], right[2], right[3]);
    }
  }

  // The output passes through the warp's own rows of the Q buffer, to leave in whole cache lines.
  ATTN_DEVICE void write_results() {
    float lse[Output::kRows];
    softmax_.finish(output_, lse);
    __syncwarp();
    stage_output<Element>(output_, q_tile(), warp_row_);
    __syncwarp();
    // Finding the head again costs less than the registers that would carry it through the loop.
    const Work work = Work::at(pin(blockIdx.x), p_);
    store_rows<kWarpRows>(q_tile(), warp_row_, locate(p_.out, work.batch, work.head, first_row()),
                          p_.out.token_stride, p_.q_len - first_row());
    store_lse<Output>(lse, p_, work, first_row());
  }

  const ForwardParams& p_;
  const Work work_;
  const Mask<Config::kMask> mask_;
  const int warp_row_;
  TileLoader<KvTile, kThreads> k_loader_;
  TileLoader<KvTile, kThreads> v_loader_;
  const BlockReader<QTile, Operand::left> q_reader_;
  const BlockReader<KvTile, Operand::right_by_column> k_reader_;
  const BlockReader<KvTile, Operand::right_by_depth> v_reader_;
  OnlineSoftmax<Output::kRows> softmax_;
  u32 q_[kDimBlocks][kRowBlocks][4];
  Output output_;
};

}  // namespace attn
