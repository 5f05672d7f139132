// dQ without `deterministic`. The blocks that own keys add their shares of it to f32 sums in the
// workspace, in whatever order they run, and a last launch rounds those.
#pragma once

#include <attn/core/epilogue.cuh>

namespace attn {

// The order of a row's columns, which suits the way in which they are added to.
enum class SumOrder {
  plain,
  // For a bulk reduction from shared memory, against bank conflicts there: the number of each group
  // of 8 columns is XORed with the low two bits of its query's.
  swizzled,
  // For atomics of four floats: of each 16 columns, those that one lane holds lie together.
  by_lane,
};

// The sums lie in panels of 64 columns, so that consecutive queries' rows of a panel are one run of
// bytes, which one bulk reduction can take.
template <class Config, SumOrder Order> struct QuerySums {
  static constexpr int kPanelWidth = 64;
  static constexpr int kRowBytes = kPanelWidth * sizeof(float);

  // The start of a query's row in a panel.
  static ATTN_DEVICE u8* locate(const BackwardParams& b, const Sequence& sequence, Query query,
                                int panel) {
    // The constant stride spares a main loop some multiplications.
    return sequence.locate_query(b.q_sums, {0, query.head}) + panel * b.q_panel_stride +
           i64(query.token) * kRowBytes;
  }

  // The offset in that row of a column of the panel.
  static ATTN_DEVICE u32 offset_of(u32 column, u32 token) {
    if (Order == SumOrder::swizzled) column ^= token % 4 * 8;
    if (Order == SumOrder::by_lane)
      column = (column & ~14u) | (column & 6) << 1 | (column & 8) >> 2;
    return column * sizeof(float);
  }

  // Scales and rounds a tile of `Rows` queries.
  template <int Rows> static ATTN_DEVICE void round(const Params& p, const BackwardParams& b) {
    using Element = typename Config::Element;
    constexpr int kRuns = Config::kQkDim / 4;
    const Work work = Work::at<Config::kLayout>(blockIdx.x, p);
    const auto locate_row = [&](int row) {
      return work.sequence.locate_query(b.d_q, {row, work.first_head});
    };
    if (!work.sequence.valid) {
      if (work.first_row == 0) fill_rows_with_nan<Element, Config::kQkDim>(work.rows, locate_row);
      return;
    }
    const int runs = min(Rows, work.rows - work.first_row) * kRuns;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < runs; i += kHelperThreads) {
      const int row = work.first_row + i / kRuns, column = i % kRuns * 4;
      const u8* from = locate(b, work.sequence, {row, work.first_head}, column / kPanelWidth);
      const auto load = [&](int c) {
        return Run<float, 2>::load(from + offset_of(c % kPanelWidth, row));
      };
      const Run<float, 2> pairs[2] = {load(column), load(column + 2)};
      Run<Element, 4>::of([&](int c) {
        return pairs[c / 2][c % 2] * p.scoring.scale;
      }).store(locate_row(row) + column * sizeof(Element));
    }
  }
};

}  // namespace attn
