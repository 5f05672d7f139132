// The two matrix products of the portable family, which its forward and backward passes share.
//
// Tiles are widened to f32 in shared memory, a slice of the head dim at a time, and each thread
// sums the products that an MMA would have given it.
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/core/elements.cuh>

namespace attn {

// The columns in each of `shares` even shares of a row of `dim`.
__host__ __device__ constexpr int share_of_columns(int dim, int shares) {
  return round_up(divide_up(dim, shares), 8);
}

// A block owns `Tile::kRows` rows of one side, and streams tiles of the other. `Widest` is the most
// columns that `accumulate` takes. Every thread of the block must make every call.
//
// Rows are found by functions that give the address of a tile's row, or null for one of zeros.
template <class Element, class Tile, int Widest> class PortableProducts {
  static constexpr int kWarps = Tile::kThreads / kWarpSize;
  static constexpr int kSlice = kWarpSize;

  // Four spare floats put the rows that a warp reads together on different banks.
  struct Shared {
    alignas(16) float owned[Tile::kRows][kSlice + 4];
    alignas(16) float streamed[Tile::kKeys][kSlice + 4];
    alignas(16) float weights[Tile::kRows][Tile::kKeys + 4];
    alignas(16) float summed[Tile::kKeys][Widest];
  };

 public:
  static constexpr int kWarpRows = Tile::kRows / kWarps;
  static_assert(Tile::kRows == kWarpRows * kWarps && Tile::kKeys == kWarpSize);
  static constexpr int kSharedBytes = sizeof(Shared);
  template <int Width> using Result = Accumulator<kWarpRows, Width>;
  using Product = Result<Tile::kKeys>;

  // A warp that has none of the first `rows` rows only helps to load.
  ATTN_DEVICE explicit PortableProducts(int rows) : warp_(ptx::warp()), rows_(rows) {}

  // The first of this warp's rows in the tile.
  ATTN_DEVICE int first_row() const { return kWarpRows * warp_; }

  // The owned rows times the transpose of the streamed ones, such as Q K^T. Exchanging the sides
  // gives the transpose, bit for bit.
  template <int Dim, class LocateOwned, class LocateStreamed>
  ATTN_DEVICE Product multiply(LocateOwned locate_owned, LocateStreamed locate_streamed) const {
    Product product;
    product.fill(0.f);
    ATTN_NO_UNROLL
    for (int first = 0; first < Dim; first += kSlice) {
      __syncthreads();
      stage<kSlice>(shared().owned, first, Dim, locate_owned);
      stage<kSlice>(shared().streamed, first, Dim, locate_streamed);
      __syncthreads();
      if (!has_rows()) continue;
      // A slice is summed apart, so that rounding errors grow more slowly with the head dim.
      Product sums;
      sums.fill(0.f);
      ATTN_NO_UNROLL
      for (int d = 0; d < min(kSlice, Dim - first); d += 4) {
        for_each_value<Product>([&](int r, int c) {
          const auto a = reinterpret_cast<const float4&>(shared().owned[tile_row(r)][d]);
          const auto b =
              reinterpret_cast<const float4&>(shared().streamed[Product::column_of(c)][d]);
          sums.at(r, c) += fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
        });
      }
      for_each_value<Product>([&](int r, int c) { product.at(r, c) += sums.at(r, c); });
    }
    return product;
  }

  // Adds `weights` times the first `rows` streamed rows to `result`, as in O += P V. The result has
  // their columns from `first_column`. Between two calls there must be a barrier, or a `multiply`.
  template <int Dim, class Sums, class LocateStreamed>
  ATTN_DEVICE void accumulate(Sums& result, const Product& weights, int first_column, int rows,
                              LocateStreamed locate_streamed) const {
    static_assert(Sums::kWidth <= Widest);
    for_each_value<Product>([&](int r, int c) {
      shared().weights[tile_row(r)][Product::column_of(c)] = weights.at(r, c);
    });
    stage<Sums::kWidth>(shared().summed, first_column, Dim, locate_streamed);
    __syncthreads();
    if (!has_rows()) return;
    // A tile is summed apart too, in runs of columns for which a thread has registers to spare.
    constexpr int kRun = 16;
    ATTN_UNROLL
    for (int first = 0; first < Sums::kColumns; first += kRun) {
      const auto for_each_of_run = [&](auto visit) {
        for_each_value<Sums>([&](int r, int c) {
          if (c >= first && c < first + kRun) visit(r, c);
        });
      };
      Sums sums;
      sums.fill(0.f);
      ATTN_NO_UNROLL
      for (int row = 0; row < min(Tile::kKeys, rows); ++row) {
        for_each_of_run([&](int r, int c) {
          sums.at(r, c) +=
              shared().weights[tile_row(r)][row] * shared().summed[row][Sums::column_of(c)];
        });
      }
      for_each_of_run([&](int r, int c) { result.at(r, c) += sums.at(r, c); });
    }
  }

 private:
  static ATTN_DEVICE Shared& shared() { return ptx::in_shared<Shared>(ptx::dynamic_shared_base()); }

  ATTN_DEVICE int tile_row(int r) const { return first_row() + Product::row_of(r); }
  ATTN_DEVICE bool has_rows() const { return first_row() < rows_; }

  // Fills `Width` columns of `to` from column `first` of rows that are `dim` long. What does not
  // exist becomes zeros.
  template <int Width, int Rows, int Stride, class LocateRow>
  ATTN_DEVICE void stage(float (&to)[Rows][Stride], int first, int dim,
                         LocateRow locate_row) const {
    ATTN_NO_UNROLL
    for (int row = warp_; row < Rows; row += kWarps) {
      const u8* from = locate_row(row);
      for (int column = ptx::lane(); column < Width; column += kWarpSize) {
        const bool exists = from != nullptr && first + column < dim;
        to[row][column] =
            exists ? Run<Element, 1>::load(from + (first + column) * sizeof(Element))[0] : 0.f;
      }
    }
  }

  const int warp_;
  const int rows_;
};

}  // namespace attn
