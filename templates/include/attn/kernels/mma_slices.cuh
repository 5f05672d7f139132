// For heads too wide for one warp's registers in the backward pass: `Slices` warps share the same
// rows, and take blocks of 16 channels in turn.
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/ptx/barrier.cuh>
#include <attn/ptx/memory.cuh>

namespace attn {

// The channels that each warp has of `dim`. The last block may be padding.
__host__ __device__ constexpr int slice_of(int dim, int slices) {
  return slices == 1 ? dim : 16 * divide_up(dim, 16 * slices);
}

// A warp's columns of a gradient. They count from its first, which is 16 times its number.
template <int Height, int Dim, int Slices> struct SlicedSums
    : Accumulator<Height, slice_of(Dim, Slices)> {
  using Own = Accumulator<Height, slice_of(Dim, Slices)>;

  static ATTN_DEVICE int column_of(int c) {
    return Own::column_of(c) + Own::column_step(c) / 16 * 16 * (Slices - 1);
  }
};

// Adds up the warps' partial products, over their channels. Each thread exchanges values with the
// same lane of the other warps, and all add them in one order, so they get the same bits.
template <class Product, int Slices> struct PartialProducts {
  static constexpr int kBlocks = Product::kWidth / 8;
  static constexpr int kProductBytes = kBlocks * kWarpSize * sizeof(Chunk);
  // For two products.
  static constexpr int kWarpBytes = Slices == 1 ? 0 : 2 * kProductBytes;
  static_assert(Slices == 1 || Product::kHeight == 16);

  // A barrier of the whole block must lie between two calls.
  template <class... Products>
  static ATTN_DEVICE void add_up(u32 buffer, int warp, Products&... products) {
    if constexpr (Slices > 1) {
      const u32 lane = buffer + ptx::lane() * sizeof(Chunk);
      u32 own = lane + warp * kWarpBytes, first = lane + warp / Slices * Slices * kWarpBytes;
      ((write(products, own), own += kProductBytes), ...);
      ptx::sync_barrier(1 + warp / Slices, Slices * kWarpSize);
      ((read(products, first), first += kProductBytes), ...);
    }
  }

 private:
  static ATTN_DEVICE void write(const Product& product, u32 to) {
    ATTN_UNROLL
    for (int n = 0; n < kBlocks; ++n) {
      ptx::store_shared(to + n * kWarpSize * sizeof(Chunk), chunk_of(product.block[0][n]));
    }
  }

  static ATTN_DEVICE void read(Product& product, u32 from) {
    ATTN_UNROLL
    for (int i = 0; i < Slices * kBlocks; ++i) {
      const int slice = i / kBlocks, n = i % kBlocks;
      const Chunk part =
          ptx::load_shared_chunk(from + slice * kWarpBytes + n * kWarpSize * sizeof(Chunk));
      ATTN_UNROLL
      for (int j = 0; j < 4; ++j) {
        float& sum = product.block[0][n][j];
        sum = slice == 0 ? __uint_as_float(part.word[j]) : sum + __uint_as_float(part.word[j]);
      }
    }
  }
};

}  // namespace attn
