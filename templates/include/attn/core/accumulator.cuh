// A warp's tile of f32 results, as tensor cores lay it out, with a row and column view on top.
#pragma once

#include <attn/ptx/math.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// Each thread holds `kRows` x `kColumns` values of a `Height` x `Width` tile. Code in `core` uses
// only `at`, `row_of` and `column_of`, so it serves every family.
template <int Height, int Width> struct Accumulator {
  static_assert(Height % 16 == 0 && Width % 8 == 0);
  static constexpr int kRows = Height / 8;
  static constexpr int kColumns = Width / 4;

  // One 16 x 8 block is the result of one MMA.
  float block[Height / 16][Width / 8][4];

  ATTN_DEVICE float& at(int r, int c) { return block[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  ATTN_DEVICE float at(int r, int c) const { return block[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Where in the tile this thread's row `r` and column `c` lie.
  static ATTN_DEVICE int row_of(int r) { return 8 * r + ptx::lane() / 4; }
  static ATTN_DEVICE int column_of(int c) { return column_step(c) + 2 * (ptx::lane() % 4); }
  // column_of(c) - column_of(0), which is known at compile time.
  static ATTN_DEVICE constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

  ATTN_DEVICE void clear() {
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ATTN_UNROLL
      for (int c = 0; c < kColumns; ++c) at(r, c) = 0.f;
    }
  }

  ATTN_DEVICE void scale_row(int r, float factor) {
    ATTN_UNROLL
    for (int c = 0; c < kColumns; ++c) at(r, c) *= factor;
  }

  // Columns 2 * pair and 2 * pair + 1 of row `r`, which are neighbours in the tile.
  template <class Element> ATTN_DEVICE u32 packed(int r, int pair) const {
    return ptx::pack<Element>(at(r, 2 * pair), at(r, 2 * pair + 1));
  }

  // The 16 x 16 block at (m, k) as the left operand of another product. The two layouts agree, so
  // nothing moves between lanes.
  template <class Element> ATTN_DEVICE void to_operand(u32 (&a)[4], int m, int k) const {
    ATTN_UNROLL
    for (int i = 0; i < 4; ++i) a[i] = packed<Element>(2 * m + i % 2, 2 * k + i / 2);
  }
};

}  // namespace attn
