// How the mma family moves tiles: global to shared by `cp.async`, shared to registers by
// `ldmatrix`, and shared back to global.
#pragma once

#include <attn/core/shared_tile.cuh>
#include <attn/ptx/memory.cuh>
#include <attn/ptx/mma.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// Copies consecutive tiles of one head into one shared buffer, with all `Threads` of the block.
// Eight threads take 128 contiguous bytes, so that every request is for whole cache lines.
template <class Tile, int Threads> class TileLoader {
 public:
  ATTN_DEVICE TileLoader(Tile tile, const u8* first_token, i64 token_stride)
      : to_(pin(tile.at(row(), chunk()))),
        from_(pin(first_token + row() * token_stride + chunk() * sizeof(Chunk))),
        pass_stride_(kPassRows * token_stride) {}

  // Starts copying the next tile. With `Ragged`, only its first `rows` rows exist, and the rest
  // become zeros: stale bytes there could be NaN, which a weight of 0 would not cancel.
  template <bool Ragged> ATTN_DEVICE void fetch(int rows) {
    ATTN_UNROLL
    for (int first = 0; first < Tile::kRows; first += kPassRows) {
      ATTN_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const u32 to = to_ + Tile::step(first, panel);
        const u8* from = from_ + panel * Tile::kPanelRowBytes;
        if constexpr (Ragged) {
          ptx::copy_async_or_zero(to, from, row() < rows - first);
        } else {
          ptx::copy_async(to, from);
        }
      }
      from_ = pin(from_ + pass_stride_);
    }
    ptx::commit_copies();
  }

 private:
  static constexpr int kPassRows = Threads / Tile::kPanelChunks;
  static_assert(kPassRows % 8 == 0 && Tile::kRows % kPassRows == 0);

  static ATTN_DEVICE int row() { return threadIdx.x / Tile::kPanelChunks; }
  static ATTN_DEVICE int chunk() { return threadIdx.x % Tile::kPanelChunks; }

  u32 to_;
  const u8* from_;
  i64 pass_stride_;
};

// The part that a tile plays in a product, which decides the order of its 8 x 8 matrices.
enum class Operand {
  left,             // Rows are the result's rows: Q.
  right_by_column,  // Rows are the result's columns: K.
  right_by_depth,   // Rows run along the sum: V.
};

// Reads 16 x 16 blocks of a tile of 16-bit elements. A right operand's block holds two MMAs' worth:
// registers 0 and 1 give the first eight columns of the result, 2 and 3 the next eight.
template <class Tile, Operand Part> class BlockReader {
 public:
  ATTN_DEVICE explicit BlockReader(Tile tile, int first_row = 0) {
    const int matrix = ptx::lane() / 8;
    const bool down_first = Part != Operand::right_by_column;
    const int row = first_row + ptx::lane() % 8 + 8 * (down_first ? matrix % 2 : matrix / 2);
    const int chunk = down_first ? matrix / 2 : matrix % 2;
    ATTN_UNROLL
    for (int i = 0; i < kPanelBlocks; ++i) address_[i] = pin(tile.at(row, 2 * i + chunk));
  }

  ATTN_DEVICE void read(u32 (&block)[4], int down, int across) const {
    const u32 address =
        address_[across % kPanelBlocks] + Tile::step(16 * down, across / kPanelBlocks);
    if constexpr (Part == Operand::right_by_depth) {
      ptx::load_matrices_transposed(block, address);
    } else {
      ptx::load_matrices(block, address);
    }
  }

 private:
  static constexpr int kPanelBlocks = Tile::kPanelChunks / 2;
  u32 address_[kPanelBlocks];
};

// One warp copies `Rows` rows of `tile` from `tile_row` to global memory, stopping after `rows`.
template <int Rows, class Tile>
ATTN_DEVICE void store_rows(Tile tile, int tile_row, u8* first_token, i64 token_stride, int rows) {
  constexpr int kPassRows = kWarpSize / Tile::kPanelChunks;
  const int row = ptx::lane() / Tile::kPanelChunks;
  const int chunk = ptx::lane() % Tile::kPanelChunks;
  u8* to = first_token + row * token_stride + chunk * sizeof(Chunk);
  ATTN_UNROLL
  for (int first = 0; first < Rows; first += kPassRows, to += kPassRows * token_stride) {
    const u32 from = tile.at(tile_row + first + row, chunk);
    ATTN_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const Chunk values = ptx::load_shared_chunk(from + Tile::step(0, panel));
      if (first + row < rows) ptx::store_global(to + panel * Tile::kPanelRowBytes, values);
    }
  }
}

}  // namespace attn
