// The layout of a tile in shared memory.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn {

// `Rows` rows of `RowBytes`, cut into panels 128 bytes wide that lie one after another. Within a
// panel, chunk c of row r is stored at position c ^ (r % 8): eight rows of one column, which is
// what `ldmatrix` reads at once, then cover all 32 banks, and so do the eight chunks of one row.
template <int Rows, int RowBytes> struct SharedTile {
  static constexpr int kPanelRowBytes = 128;
  static constexpr int kPanelChunks = kPanelRowBytes / sizeof(Chunk);
  static constexpr int kPanels = RowBytes / kPanelRowBytes;
  static constexpr int kRows = Rows;
  static constexpr int kBytes = Rows * RowBytes;
  static_assert(Rows % 8 == 0 && RowBytes % kPanelRowBytes == 0);

  u32 base;

  // The address of `chunk` of `row`, in the first panel.
  ATTN_DEVICE u32 at(int row, int chunk) const {
    return base + row * kPanelRowBytes + (chunk ^ row % 8) * sizeof(Chunk);
  }

  // What to add to an address to move it by whole panels and by a multiple of 8 rows. The swizzle
  // repeats at those steps, so this folds into an instruction's immediate offset.
  static ATTN_DEVICE constexpr u32 step(int rows, int panels) {
    return (panels * Rows + rows) * kPanelRowBytes;
  }
};

}  // namespace attn
