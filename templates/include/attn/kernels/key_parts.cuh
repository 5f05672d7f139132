// dK and dV where several blocks share a tile of keys, each with some of the query heads of its GQA
// group. They leave f32 parts in the workspace, which are then added in the order of the heads.
#pragma once

#include <attn/core/elements.cuh>
#include <attn/core/schedule.cuh>

namespace attn {

// For tiles of `Rows` keys. A part has a row for each: dK, and then dV.
template <class Config, int Rows> struct KeyParts {
  static constexpr int kWidth = Config::kQkDim + Config::kVDim;
  static constexpr int kRowBytes = kWidth * sizeof(float);
  // The rows that one block of `sum` takes.
  static constexpr int kBlockRows = 4;

  // `part` is the number of the block that writes it.
  static ATTN_DEVICE u8* locate(const BackwardParams& b, u32 part, int row, int column) {
    return reinterpret_cast<u8*>(b.key_parts) + (i64(part) * Rows + row) * kRowBytes +
           column * sizeof(float);
  }

  // The grid's x is the tile, and its y cuts the rows.
  static ATTN_DEVICE void sum(const Params& p, const BackwardParams& b) {
    using Element = typename Config::Element;
    const Work work = Work::longest_first<Config, Axis::keys>(blockIdx.x, p);
    if (!work.sequence.valid) return;
    ATTN_NO_UNROLL
    for (int i = threadIdx.x; i < kBlockRows * kWidth / 4; i += kHelperThreads) {
      const int row = blockIdx.y * kBlockRows + i / (kWidth / 4), column = i % (kWidth / 4) * 4;
      if (work.first_row + row >= work.rows) return;
      float sums[4] = {};
      _Pragma("unroll 4") for (int split = 0; split < b.head_splits; ++split) {
        const auto part =
            Run<float, 4>::load(locate(b, blockIdx.x * b.head_splits + split, row, column));
        ATTN_UNROLL
        for (int c = 0; c < 4; ++c) sums[c] += part[c];
      }
      const bool is_of_k = column < Config::kQkDim;
      u8* to =
          work.sequence.locate_key(is_of_k ? b.d_k : b.d_v, work.first_head, work.first_row + row);
      Run<Element, 4>::of([&](int c) {
        return sums[c];
      }).store(to + (is_of_k ? column : column - Config::kQkDim) * sizeof(Element));
    }
  }
};

}  // namespace attn
