// A block's share of the backward pass on tensor cores, and where its gradients go.
//
// For dQ a block owns a tile of queries and streams the keys. For dK and dV it owns a tile of keys
// and streams the queries of the heads that share them, with all products transposed. The two are
// one kernel with the sides exchanged.
#pragma once

#include <attn/core/score_gradient.cuh>
#include <attn/core/walk.cuh>
#include <attn/kernels/backward_rows.cuh>
#include <attn/kernels/key_parts.cuh>
#include <attn/kernels/mma_tiles.cuh>

namespace attn {

// With `Refines`, this is a block of a slow kernel for coarse log-sum-exps. That has neither lists
// of tiles nor a split of the heads.
template <class Config, class Tile, Axis Owned, bool Refines = false> struct BackwardBlock {
  using Element = typename Config::Element;
  static constexpr bool kOwnsKeys = Owned == Axis::keys;
  static constexpr bool kSplitsHeads = kOwnsKeys && !Refines;
  static constexpr bool kListed = kSparse<Config> && !Refines;
  // Whether the block for dK and dV also adds its keys' share to dQ, which then needs no other.
  static constexpr bool kSumsDq = kOwnsKeys && !Refines && !Config::kDeterministic;
  using Walk = decltype(walk_backward<Config, Owned, Tile::kRows, Tile::kKeys, kListed>(
      Params{}, Work{}, 0, {}, {}));

  const Params& p;
  const BackwardParams& b;
  const Work work;

  // Every lane of the warp must call this.
  static ATTN_DEVICE BackwardBlock of_this(const Params& p, const BackwardParams& b) {
    if constexpr (Refines) return {p, b, Work::at<Config::kLayout, Owned>(blockIdx.x, p)};
    const u32 tile = kSplitsHeads ? blockIdx.x / b.head_splits : blockIdx.x;
    return {p, b, Work::longest_first<Config, Owned>(tile, p)};
  }

  // Whether it has rows to differentiate. A sequence with invalid lengths has none, and its first
  // block fills all its gradients with NaN.
  ATTN_DEVICE bool validate() const {
    if (work.rows == 0 || work.sequence.valid) return work.rows > 0;
    if (Refines || work.first_row != 0 || split() != 0) return false;
    fill_rows_with_nan<Element, Config::kQkDim>(work.rows, rows_of(d_qk()));
    if (kOwnsKeys) fill_rows_with_nan<Element, Config::kVDim>(work.rows, rows_of(b.d_v));
    return false;
  }

  // Finds rows of the owned side, counted from `first`.
  ATTN_DEVICE auto rows_of(const Tensor& t, int first = 0) const {
    return [&, first](int row) {
      return kOwnsKeys ? work.sequence.locate_key(t, work.first_head, first + row)
                       : work.sequence.locate_query(t, {first + row, work.first_head});
    };
  }

  // The keys that an owned query sees, or the queries that see an owned key.
  ATTN_DEVICE Range visible_range(int row) const {
    const Mask<Config::kMask> mask{p.scoring, work.sequence};
    row = min(row, work.rows - 1);
    return kOwnsKeys ? mask.queries_of(row) : mask.keys_of(row);
  }

  // The query heads that it goes through.
  ATTN_DEVICE Range heads() const {
    const int group = kOwnsKeys ? p.batch.group.value : 1, first = work.first_head * group;
    if constexpr (!kSplitsHeads) return {first, first + group};
    const int skipped = split() * b.split_heads;
    return {first + skipped, first + min(skipped + b.split_heads, group)};
  }

  ATTN_DEVICE Walk walk_of(int head) const {
    return walk_backward<Config, Owned, Tile::kRows, Tile::kKeys, kListed>(
        p, work, head, visible_range(work.first_row),
        visible_range(work.first_row + Tile::kRows - 1));
  }

  // Whether no head has a tile to visit.
  ATTN_DEVICE bool is_idle() const {
    bool idle = walk_of(heads().begin).is_empty();
    if constexpr (kOwnsKeys && kListed) {
      ATTN_NO_UNROLL
      for (int head = heads().begin + 1; head < heads().end; ++head) {
        idle &= walk_of(head).is_empty();
      }
    }
    return idle;
  }

  // Calls `visit(head, walk)` for each head that has a tile to visit. The block must not be idle.
  template <class Visit> ATTN_DEVICE void for_each_head(Visit visit) const {
    ATTN_NO_UNROLL
    for (int head = heads().begin; head < heads().end; ++head) {
      const Walk walk = walk_of(head);
      if (!(kOwnsKeys && kListed) || !walk.is_empty()) visit(head, walk);
    }
  }

  // The view of a warp's product that has a row for each query, whichever side the block owns.
  template <class Product> using ScoresOf = If<kOwnsKeys, Transposed<Product>, Product>;

  // The step for the owned rows from `row` and the streamed positions from `first`.
  template <class Product, bool Boundary>
  ATTN_DEVICE ScoreGradient<Config, ScoresOf<Product>, Boundary> step(int head, int row,
                                                                      int first) const {
    return {p, work.sequence, {kOwnsKeys ? first : row, head}, kOwnsKeys ? row : first};
  }

  // Store a warp's rows, from `row`, of dQ or dK, and of dV. `staging` is shared memory for them
  // that nothing else uses. A warp that has only a slice of the columns needs none, and gives its
  // first `column`.
  template <class Sums>
  ATTN_DEVICE void store_d_qk(const Sums& sums, int row, u32 staging, int column = 0) const {
    store<Config::kQkDim>(sums, p.scoring.scale, d_qk(), 0, row, staging, column);
  }
  template <class Sums>
  ATTN_DEVICE void store_d_v(const Sums& sums, int row, u32 staging, int column = 0) const {
    store<Config::kVDim>(sums, late_gain<Config>(p), b.d_v, Config::kQkDim, row, staging, column);
  }

 private:
  ATTN_DEVICE int split() const { return kSplitsHeads ? blockIdx.x % b.head_splits : 0; }
  ATTN_DEVICE const Tensor& d_qk() const { return kOwnsKeys ? b.d_k : b.d_q; }

  template <int Dim, class Sums> ATTN_DEVICE void store(const Sums& sums, float factor,
                                                        const Tensor& to, int part_column, int row,
                                                        u32 staging, int column) const {
    // Unless they are sliced, this leaves out the columns of padding. After a plain copy, nvcc
    // would keep the sums as integers, and move them all for each `wgmma`.
    If<(Tile::kColumnWarps > 1), Sums, Accumulator<Sums::kHeight, Dim>> result;
    for_each_value<decltype(result)>(
        [&](int r, int c) { result.at(r, c) = sums.at(r, c) * factor; });
    const auto for_each_row = [&](auto visit) {
      ATTN_UNROLL
      for (int r = 0; r < Sums::kRows; ++r) {
        if (row + Sums::row_of(r) < work.rows) visit(r, row + Sums::row_of(r));
      }
    };
    if (kSplitsHeads && b.key_parts != 0) {
      for_each_row([&](int r, int at) {
        u8* part = KeyParts<Config, Tile::kRows>::locate(b, blockIdx.x, at - work.first_row,
                                                         part_column + column);
        store_row<float, 2>(result, r, part, Dim - column);
      });
    } else if constexpr (Tile::kColumnWarps > 1) {
      for_each_row([&](int r, int at) {
        store_row<Element, 2>(result, r, rows_of(to)(at) + column * sizeof(Element), Dim - column);
      });
    } else {
      store_rows<Element>(result, {staging}, work.rows - row, rows_of(to, row));
      __syncwarp();
    }
  }
};

}  // namespace attn
