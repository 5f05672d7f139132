// The scales of mxfp8 operands, in the cells of tensor memory from which the MMA takes them.
#pragma once

#include <attn/core/elements.cuh>
#include <attn/kernels/tcgen05_memory.cuh>

namespace attn {

// Row r of an operand has its scales in lane r % 32 and column r / 32, a byte for each block of 32
// along the sum. Each warp of a warpgroup writes the same into its own lanes.
template <class Config, class Tile> struct TensorScales {
  using Block = TensorBlock<Config, Tile>;
  static constexpr int kBlock = 32;

  // The scales of one operand, which has so many groups of columns.
  template <int Groups> struct Cells {
    u32 column[Groups][Block::kScaleColumns];

    ATTN_DEVICE void store(const Block& block, int tile, typename Block::Scaled operand) const {
      ATTN_UNROLL
      for (int group = 0; group < Groups; ++group) {
        ptx::store_columns(block.scales(tile, operand, group), column[group]);
      }
    }
  };
  using QkCells = Cells<Block::kScaleGroups>;
  using PvCells = Cells<1>;

  const Params& p;
  const Work& work;

  ATTN_DEVICE QkCells of_q(int tile) const {
    return of_rows<kQueryTileRows, Block::kScaleGroups>([&](int row, int group) {
      const Query query = work.query(p, work.first_row + tile * kQueryTileRows + row);
      return read_cell(work.sequence.locate_query(p.q_scale, query), group);
    });
  }

  ATTN_DEVICE QkCells of_k(int first_key) const {
    return of_rows<Tile::kKeys, Block::kScaleGroups>([&](int key, int group) {
      return read_cell(locate_row(p.k_scale, first_key + key, 1), group);
    });
  }

  // Every weight has the scale 1.
  static ATTN_DEVICE PvCells of_p() {
    return of_rows<kQueryTileRows, 1>([](int, int) { return 0x7f7f7f7f; });
  }

  ATTN_DEVICE PvCells of_v(int first_key) const {
    return of_rows<Config::kVDim, 1>([&](int channel, int) {
      u32 cell = 0;
      ATTN_UNROLL
      for (int block = 0; block < Tile::kKeys / kBlock; ++block) {
        const u8* channels = locate_row(p.v_scale, first_key + kBlock * block, kBlock);
        cell |= u32(ptx::read<u8>(channels, channel)) << 8 * block;
      }
      return cell;
    });
  }

 private:
  template <int Rows, int Groups, class CellOf>
  static ATTN_DEVICE Cells<Groups> of_rows(CellOf cell_of) {
    Cells<Groups> cells{};
    ATTN_UNROLL
    for (int group = 0; group < Groups; ++group) {
      ATTN_UNROLL
      for (int c = 0; c < Rows / kWarpSize; ++c) {
        cells.column[group][c] = cell_of(c * kWarpSize + ptx::lane(), group);
      }
    }
    return cells;
  }

  // One cell of a row of Q's or K's scales. A row of two or six bytes is aligned only to two.
  static ATTN_DEVICE u32 read_cell(const u8* row, int group) {
    constexpr int kRowBytes = Config::kQkDim / kBlock;
    if constexpr (kRowBytes % Block::kCellBlocks == 0) {
      return ptx::read<u32>(row, group);
    } else {
      const u32 low = ptx::read<u16>(row, 2 * group);
      return group + 1 < Block::kScaleGroups ? low | u32(ptx::read<u16>(row, 2 * group + 1)) << 16
                                             : low;
    }
  }

  // A key past the end is all zeros, and borrows the scale of the last.
  ATTN_DEVICE const u8* locate_row(const Tensor& t, u32 key, u32 keys_in_a_row) const {
    const u32 last = work.sequence.kv.len - 1;
    return work.sequence.locate_key(t, work.kv_head(p), min(key, last) / keys_in_a_row);
  }
};

}  // namespace attn
