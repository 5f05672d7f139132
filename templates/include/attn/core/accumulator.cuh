// A warp's tile of f32 results, as tensor cores lay it out, with a row and column view on top.
#pragma once

#include <attn/ptx/convert.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// Each thread holds `kRows` x `kColumns` values of a `Height` x `Width` tile, with its columns in
// runs of `Run` neighbours. Code in `core` uses only this view, so it serves every family.
//
// An MMA gives runs of 2. Where one MMA takes the even columns of 16 and the next the odd ones, as
// for 8-bit values, the two together give runs of 4.
template <int Height, int Width, int Run = 2> struct Accumulator {
  static_assert(Height % 16 == 0 && Width % (4 * Run) == 0 && (Run == 2 || Run == 4));
  static constexpr int kRows = Height / 8;
  static constexpr int kColumns = Width / 4;
  static constexpr int kRowRun = 1;
  static constexpr int kColumnRun = Run;

  // One 16 x 8 block is the result of one MMA.
  float block[Height / 16][Width / 8][4];

  ATTN_DEVICE float& at(int r, int c) {
    return Run == 2 ? block[r / 2][c / 2][r % 2 * 2 + c % 2]
                    : block[r / 2][c / 4 * 2 + c % 2][r % 2 * 2 + c / 2 % 2];
  }
  ATTN_DEVICE float at(int r, int c) const { return const_cast<Accumulator*>(this)->at(r, c); }

  // Where in the tile this thread's row `r` and column `c` lie.
  static ATTN_DEVICE int row_of(int r) { return row_step(r) + ptx::lane() / 4; }
  static ATTN_DEVICE int column_of(int c) { return column_step(c) + Run * (ptx::lane() % 4); }
  // Their distances from the thread's first, which are known at compile time.
  static ATTN_DEVICE constexpr int row_step(int r) { return 8 * r; }
  static ATTN_DEVICE constexpr int column_step(int c) { return c / Run * 4 * Run + c % Run; }

  ATTN_DEVICE void fill(float value) {
    ATTN_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) at(i / kColumns, i % kColumns) = value;
  }

  ATTN_DEVICE void scale_row(int r, float factor) {
    ATTN_UNROLL
    for (int c = 0; c < kColumns; ++c) at(r, c) *= factor;
  }

  // Columns 2 * pair and 2 * pair + 1 of row `r`, which are neighbours in the tile.
  template <class Element> ATTN_DEVICE u32 packed(int r, int pair) const {
    return ptx::pack<Element>(at(r, 2 * pair), at(r, 2 * pair + 1));
  }

  // Rows from 16 `m` and the `k`th 32 bytes of columns, as the left operand of another product.
  // Nothing moves between lanes. For 8-bit elements that takes each 16 columns in the order
  // 0, 1, 8, 9, 2, 3, 10, 11 and so on, which the right operand has to follow.
  template <class Element> ATTN_DEVICE void to_operand(u32 (&a)[4], int m, int k) const {
    ATTN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int r = 2 * m + i % 2, word = 2 * k + i / 2;
      if constexpr (sizeof(Element) == 2) {
        a[i] = packed<Element>(r, word);
      } else {
        a[i] = ptx::pack<Element>(at(r, 4 * word), at(r, 4 * word + 1), at(r, 4 * word + 2),
                                  at(r, 4 * word + 3));
      }
    }
  }
};

// The view of an accumulator with rows and columns exchanged.
template <class Tile> struct Transposed : Tile {
  static constexpr int kRows = Tile::kColumns;
  static constexpr int kColumns = Tile::kRows;
  static constexpr int kRowRun = Tile::kColumnRun;
  static constexpr int kColumnRun = Tile::kRowRun;

  ATTN_DEVICE float& at(int r, int c) { return Tile::at(c, r); }
  static ATTN_DEVICE int row_of(int r) { return Tile::column_of(r); }
  static ATTN_DEVICE int column_of(int c) { return Tile::row_of(c); }
  static ATTN_DEVICE constexpr int row_step(int r) { return Tile::column_step(r); }
  static ATTN_DEVICE constexpr int column_step(int c) { return Tile::row_step(c); }
};

// Calls `visit(r, c)` for each value that a thread holds of `View`.
template <class View, class Visit> ATTN_DEVICE void for_each_value(Visit visit) {
  ATTN_UNROLL
  for (int r = 0; r < View::kRows; ++r) {
    ATTN_UNROLL
    for (int c = 0; c < View::kColumns; ++c) visit(r, c);
  }
}

}  // namespace attn
