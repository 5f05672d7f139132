// How the mma family moves tiles: global to shared by `cp.async`, shared to registers by
// `ldmatrix`, and registers back to global through shared memory.
#pragma once

#include <attn/core/shared_tile.cuh>
#include <attn/ptx/barrier.cuh>
#include <attn/ptx/memory.cuh>
#include <attn/ptx/mma.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// Where a thread's first chunk of a row comes from. A row that does not exist becomes zeros: stale
// bytes there could be NaN, which a weight of 0 would not cancel.
struct Source {
  const u8* chunk;
  bool exists;
};

// A thread's addresses are worked out for a tile at the start of shared memory. The tile's own
// place is a constant for each instruction to add, and tiles of one shape then share the registers.
template <class Tile> ATTN_DEVICE u32 address_at_start(int row, int chunk) {
  return pin(Tile{ptx::dynamic_shared_base()}.at(row, chunk));
}

template <class Tile> ATTN_DEVICE u32 place_of(Tile tile) {
  return tile.base - ptx::dynamic_shared_base();
}

// Copies rows into a shared tile with the `Threads` of the block, in passes. The threads of a row
// take a panel's contiguous bytes, so that every request is for whole cache lines.
template <class Tile, int Threads> class TileCopier {
 public:
  static constexpr int kPassRows = smaller(Threads / Tile::kPanelChunks, Tile::kRows);
  static constexpr int kPasses = Tile::kRows / kPassRows;
  static_assert(kPassRows % 8 == 0 && Tile::kRows % kPassRows == 0);

  // This thread's row in the first pass, its chunk in a panel, and that chunk's offset.
  static ATTN_DEVICE int row() { return threadIdx.x / Tile::kPanelChunks; }
  static ATTN_DEVICE int chunk() { return threadIdx.x % Tile::kPanelChunks; }
  static ATTN_DEVICE int byte() { return chunk() * sizeof(Chunk); }
  // A small tile leaves the last warps nothing to copy.
  static ATTN_DEVICE bool takes_part() {
    return kPassRows * Tile::kPanelChunks == Threads || row() < kPassRows;
  }

  ATTN_DEVICE explicit TileCopier(Tile tile)
      : to_(address_at_start<Tile>(row(), chunk())), place_(place_of(tile)) {}

  // Starts copying what `source_of(pass)` gives, to `offset` bytes past the tile. The rest of a
  // last panel becomes zeros. Unless `Ragged`, every row exists.
  template <bool Ragged, class SourceOf>
  ATTN_DEVICE void start(SourceOf source_of, u32 offset = 0) const {
    if (!takes_part()) return;
    ATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Source source = source_of(pass);
      ATTN_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const u32 to = to_ + place_ + offset + Tile::step(pass * kPassRows, panel);
        const u8* from = source.chunk + panel * Tile::kPanelRowBytes;
        if (Ragged || !Tile::has(panel, Tile::kPanelChunks - 1)) {
          ptx::copy_async_or_zero(to, from,
                                  (!Ragged || source.exists) && Tile::has(panel, chunk()));
        } else {
          ptx::copy_async(to, from);
        }
      }
    }
  }

  // Starts copying the first `rows` rows, each of which `locate_row` finds. The rest become zeros.
  template <class LocateRow> ATTN_DEVICE void gather(int rows, LocateRow locate_row) const {
    start<true>([&](int pass) {
      const int own = row() + pass * kPassRows;
      return Source{locate_row(own) + byte(), own < rows};
    });
  }

 private:
  u32 to_;
  u32 place_;
};

// Copies tiles of one head through a running pointer, which costs the main loop no multiplication.
// If the rows are known to be `Adjacent`, their distances fold into the instructions.
template <class Tile, int Threads, bool Adjacent = false> class TileLoader {
  using Copier = TileCopier<Tile, Threads>;

 public:
  ATTN_DEVICE TileLoader(Tile tile, const u8* first_token, i64 token_stride)
      : copier_(tile),
        from_(pin(first_token + Copier::row() * token_stride + Copier::byte())),
        pass_stride_(Copier::kPassRows * token_stride) {}

  // Starts copying the tile at the pointer, and moves that past it. With `Ragged`, only its first
  // `rows` rows exist.
  template <bool Ragged> ATTN_DEVICE void fetch(int rows, u32 offset = 0) {
    const auto source_of = [&](int pass) {
      const Source source{from_, Copier::row() < rows - pass * Copier::kPassRows};
      from_ = Adjacent ? from_ + Copier::kPassRows * Tile::kRowBytes : pin(from_ + pass_stride_);
      return source;
    };
    copier_.template start<Ragged>(source_of, offset);
  }

  // Moves the pointer by `rows`, which may be negative.
  ATTN_DEVICE void skip(int rows) { from_ += rows * (pass_stride_ / Copier::kPassRows); }

 private:
  Copier copier_;
  const u8* from_;
  i64 pass_stride_;
};

// A barrier for the whole block. With `Apart`, warps may get here by different calls.
template <bool Apart> ATTN_DEVICE void sync_block() {
  if constexpr (Apart) {
    ptx::sync_block_from_anywhere();
  } else {
    __syncthreads();
  }
}

// Waits for the block's copies. The barrier also says that every warp has finished with whatever
// buffer it used before.
template <bool Apart = false> ATTN_DEVICE void await_tiles() {
  ptx::wait_for_copies();
  sync_block<Apart>();
}

// The part that a tile plays in a product, which decides the order of its 8 x 8 matrices.
enum class Operand {
  left,             // Rows are the result's rows: Q.
  right_by_column,  // Rows are the result's columns: K.
  right_by_depth,   // Rows run along the sum: V.
  bytes_by_depth,   // So do those of 8-bit V, which is sorted afterwards and has K's order.
};

// Reads blocks of 16 rows by 32 bytes. For 16-bit elements, a right operand's block holds two MMAs'
// worth: registers 0 and 1 give the first eight columns of the result, 2 and 3 the next eight.
//
// Where `Slices` warps take the blocks of a row in turn, it counts only those of its own `slice`.
template <class Tile, Operand Part, int Slices = 1> class BlockReader {
 public:
  static constexpr int kPanelBlocks = Tile::kPanelChunks / 2 / Slices;

  ATTN_DEVICE explicit BlockReader(Tile tile, int first_row = 0, int slice = 0)
      : place_(place_of(tile)) {
    const int matrix = ptx::lane() / 8;
    const bool down_first = Part == Operand::left || Part == Operand::right_by_depth;
    const int row = first_row + ptx::lane() % 8 + 8 * (down_first ? matrix % 2 : matrix / 2);
    const int chunk = down_first ? matrix / 2 : matrix % 2;
    ATTN_UNROLL
    for (int i = 0; i < kPanelBlocks; ++i) {
      address_[i] = address_at_start<Tile>(row, 2 * (i * Slices + slice) + chunk);
    }
  }

  // A left operand has the order of one whose rows run along the sum, and so can share the
  // registers of its addresses.
  template <class Other>
  ATTN_DEVICE BlockReader(const BlockReader<Other, Operand::right_by_depth, Slices>& other,
                          Tile tile)
      : place_(place_of(tile)) {
    static_assert(Part == Operand::left && Other::kPanelRowBytes == Tile::kPanelRowBytes);
    ATTN_UNROLL
    for (int i = 0; i < kPanelBlocks; ++i) address_[i] = other.address_[i];
  }

  // Reads the block at (`down`, `across`) of the tile that lies `offset` bytes further on.
  ATTN_DEVICE void read(u32 (&block)[4], int down, int across, u32 offset = 0) const {
    const u32 address = address_[across % kPanelBlocks] + place_ + offset +
                        Tile::step(16 * down, across / kPanelBlocks);
    if constexpr (Part == Operand::right_by_depth || Part == Operand::bytes_by_depth) {
      ptx::load_matrices_transposed(block, address);
    } else {
      ptx::load_matrices(block, address);
    }
  }

 private:
  template <class, Operand, int> friend class BlockReader;

  u32 address_[kPanelBlocks];
  u32 place_;
};

// Adds left * right to the 16 columns of `result` from 16 * `across`, or to the 8 that it has
// there.
template <class Element, class Result, int Blocks>
ATTN_DEVICE void multiply_blocks(Result& result, int across, const u32 (&left)[Blocks][4],
                                 const u32 (&right)[4]) {
  ATTN_UNROLL
  for (int m = 0; m < Blocks; ++m) {
    ptx::mma<Element>(result.block[m][2 * across], left[m], right[0], right[1]);
    if (2 * across + 1 < int(sizeof(result.block[m]) / sizeof(result.block[m][0]))) {
      ptx::mma<Element>(result.block[m][2 * across + 1], left[m], right[2], right[3]);
    }
  }
}

// The shared memory through which one warp stores an accumulator.
template <class Output> using Staging = SharedTile<Output::kHeight, 2 * Output::kWidth>;

// Rounds `output` to a 16-bit `Element`, and stores its first `rows` rows where `locate_row` says.
// They pass through `tile`, which is this warp's alone, so as to leave in whole cache lines.
template <class Element, class Output, class LocateRow>
ATTN_DEVICE void store_rows(const Output& output, Staging<Output> tile, int rows,
                            LocateRow locate_row) {
  using Tile = Staging<Output>;
  ATTN_UNROLL
  for (int pair = 0; pair < Output::kColumns / 2; ++pair) {
    const u32 address = tile.at(Output::row_of(0), pair % Tile::kPanelChunks) +
                        Output::column_of(0) * sizeof(Element);
    ATTN_UNROLL
    for (int r = 0; r < Output::kRows; ++r) {
      ptx::store_shared(address + Tile::step(8 * r, pair / Tile::kPanelChunks),
                        output.template packed<Element>(r, pair));
    }
  }
  __syncwarp();

  const int chunk = ptx::lane() % Tile::kPanelChunks;
  ATTN_UNROLL
  for (int first = 0; first < Tile::kRows; first += kWarpSize / Tile::kPanelChunks) {
    const int row = first + ptx::lane() / Tile::kPanelChunks;
    u8* to = locate_row(row) + chunk * sizeof(Chunk);
    ATTN_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      if (!Tile::has(panel, chunk)) continue;
      const Chunk values = ptx::load_shared_chunk(tile.at(row, chunk) + Tile::step(0, panel));
      if (row < rows) ptx::store_global(to + panel * Tile::kPanelRowBytes, values);
    }
  }
}

}  // namespace attn
