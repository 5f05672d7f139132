// dQ without `deterministic`. The blocks that own keys add their shares of it to f32 sums in the
// workspace, in whatever order they run, and a last launch rounds those.
#pragma once

#include <attn/core/epilogue.cuh>

namespace attn {

// The sums lie in panels of 64 columns, so that consecutive queries' rows of a panel are one run of
// bytes, which one bulk reduction can take.
//
// A run that comes from shared memory is `Swizzled` against bank conflicts there: the number of
// each group of 8 columns is XORed with the low two bits of its query's.
template <class Config, bool Swizzled> struct QuerySums {
  static constexpr int kPanelWidth = 64;
  static constexpr int kRowBytes = kPanelWidth * sizeof(float);

  // The start of a query's row in a panel.
  static ATTN_DEVICE u8* locate(const BackwardParams& b, const Sequence& sequence, Query query,
                                int panel) {
    return sequence.locate_query(b.q_sums, query) + panel * b.q_panel_stride;
  }

  // The offset in that row of a column of the panel.
  static ATTN_DEVICE u32 offset_of(u32 column, u32 token) {
    return (Swizzled ? column ^ token % 4 * 8 : column) * sizeof(float);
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
      const auto sums = Run<float, 4>::load(from + offset_of(column % kPanelWidth, row));
      Run<Element, 4>::of([&](int c) {
        return sums[c] * p.scoring.scale;
      }).store(locate_row(row) + column * sizeof(Element));
    }
  }
};

}  // namespace attn
