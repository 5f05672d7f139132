// The products for the gradient of the bias, on `mma.sync`.
//
// Neither operand outlives its product, so both go through shared memory in slices of the head dim.
// There are two stages: while one slice is multiplied, `cp.async` brings the next, be it of this
// product or of the following one.
#pragma once

#include <attn/kernels/bias_gradient.cuh>
#include <attn/kernels/mma_tiles.cuh>

namespace attn {

// Every thread of the block calls `start`, and then `scores` and `d_scores` in turn.
//
// S must have the very bits that its bases were found for, or huge scores would lose their weight.
// So it is summed as in that kernel, whose `Parts` warps take blocks of 16 channels in turn.
template <class Config, class Tile, int Parts> class SlicedProducts {
  using Element = typename Config::Element;
  using Product = Accumulator<Tile::kRows / (Tile::kThreads / kWarpSize), Tile::kKeys>;
  static_assert(Product::kHeight == 16 && Tile::kRows == Tile::kKeys);

  // Head dims such as 80 are not worth a second slice, and waste less of narrow panels.
  static constexpr int kWidest = larger(Config::kQkDim, Config::kVDim);
  static constexpr int kSlice = kWidest <= 96 ? round_up(kWidest, 32) : 64;
  static constexpr int kSliceBytes = kSlice * sizeof(Element);
  using Slice = SharedTile<Tile::kRows, kSliceBytes, kSlice == 64 ? 128 : 64>;
  static constexpr int kStageBytes = 2 * Slice::kBytes;

 public:
  static constexpr int kSharedBytes = 2 * kStageBytes;

  // For the warp whose rows of the tile begin at `first_row`.
  ATTN_DEVICE explicit SlicedProducts(int first_row)
      : first_row_(first_row),
        queries_({ptx::dynamic_shared_base()}, first_row),
        keys_({ptx::dynamic_shared_base() + Slice::kBytes}) {}

  // Starts loading the factors of the first S.
  ATTN_DEVICE void start(const Factors& first) const { fetch<Config::kQkDim>(first, 0, 0); }

  // S = Q K^T. The factors of dP come `next`.
  ATTN_DEVICE Product scores(const Factors& own, const Factors& next) {
    return multiply<Config::kQkDim, Config::kVDim, Parts>(own, next, true);
  }

  // dP = dO V^T. Those of another S come `next`, if it `has_next`.
  ATTN_DEVICE Product d_scores(const Factors& own, const Factors& next, bool has_next) {
    return multiply<Config::kVDim, Config::kQkDim, 1>(own, next, has_next);
  }

 private:
  template <int Dim, int NextDim, int Count>
  ATTN_DEVICE Product multiply(const Factors& own, const Factors& next, bool has_next) {
    Product parts[Count];
    ATTN_UNROLL
    for (Product& part : parts) part.fill(0.f);
    const auto add_slice = [&](int channels) {
      if (first_row_ < own.queries.present.end) add(parts, channels);
      stage_ = kStageBytes - stage_;
    };
    constexpr int kLast = (Dim - 1) / kSlice * kSlice;
    ATTN_NO_UNROLL
    for (int first = 0; first < kLast; first += kSlice) {
      await_tiles();
      fetch<Dim>(own, first + kSlice, kStageBytes - stage_);
      add_slice(kSlice);
    }
    await_tiles();
    if (has_next) fetch<NextDim>(next, 0, kStageBytes - stage_);
    add_slice(Dim - kLast);
    ATTN_UNROLL
    for (int i = 1; i < Count; ++i) {
      for_each_value<Product>([&](int r, int c) { parts[0].at(r, c) += parts[i].at(r, c); });
    }
    return parts[0];
  }

  template <int Count> ATTN_DEVICE void add(Product (&parts)[Count], int channels) const {
    static_assert(kSlice / 16 % Count == 0);
    ATTN_UNROLL
    for (int d = 0; d < divide_up(channels, 16); ++d) {
      u32 left[1][4], right[4];
      queries_.read(left[0], 0, d, stage_);
      ATTN_UNROLL
      for (int n = 0; n < Tile::kKeys / 16; ++n) {
        keys_.read(right, n, d, stage_);
        multiply_blocks<Element>(parts[d % Count], n, left, right);
      }
    }
  }

  // Starts copying the slice from channel `first` of rows that are `Dim` long.
  template <int Dim> ATTN_DEVICE void fetch(const Factors& factors, int first, u32 stage) const {
    // A lone slice ends where the rows do. Of several, each is one panel.
    using Copier = TileCopier<
        SharedTile<Tile::kRows, smaller(Dim, kSlice) * sizeof(Element), Slice::kPanelRowBytes>,
        Tile::kThreads>;
    const int byte = first * sizeof(Element) + Copier::byte();
    const bool is_in_row = Dim <= kSlice || Dim % kSlice == 0 || byte < Dim * sizeof(Element);
    const auto copy = [&](const TileRows& rows, u32 offset) {
      const u8* from = rows.at(Copier::row()) + byte;
      const auto source_of = [&](int pass) {
        const int down = pass * Copier::kPassRows;
        return Source{from + down * rows.stride, is_in_row && rows.has(Copier::row() + down)};
      };
      Copier({ptx::dynamic_shared_base()}).template start<true>(source_of, stage + offset);
    };
    copy(factors.queries, 0);
    copy(factors.keys, Slice::kBytes);
    ptx::commit_copies();
  }

  const int first_row_;
  const BlockReader<Slice, Operand::left> queries_;
  const BlockReader<Slice, Operand::right_by_column> keys_;
  u32 stage_ = 0;
};

}  // namespace attn
