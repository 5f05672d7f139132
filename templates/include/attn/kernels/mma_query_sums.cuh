// The fifth product of the backward pass on `mma.sync`: a tile of keys' share of dQ = dS K.
#pragma once

#include <attn/kernels/mma_tiles.cuh>
#include <attn/kernels/query_sums.cuh>

namespace attn {

// The warps hold dS by keys, and the sum runs over those. So they exchange it through shared
// memory, and each then takes some channels.
//
// They compute the transpose, K^T dS^T. Neighbouring quads then hold neighbouring channels, and an
// atomic addition of a warp covers whole sectors.
template <class Config, class Tile, class KTile> class MmaQuerySums {
  using Element = typename Config::Element;
  using Sums = QuerySums<Config, SumOrder::plain>;
  using DsTile = SharedTile<Tile::kRows, Tile::kKeys * sizeof(Element)>;
  static constexpr int kWarps = Tile::kThreads / kWarpSize;
  static constexpr int kChannelBlocks = divide_up(Config::kQkDim, 16);
  // Where the channels are too few for all warps, they also cut the queries in two.
  static constexpr int kHalves = 2 * kChannelBlocks <= kWarps && Tile::kKeys >= 32 ? 2 : 1;
  using Product = Accumulator<16, Tile::kKeys / kHalves>;

 public:
  // One buffer is written while slower warps still read the other.
  static constexpr int kBytes = 2 * DsTile::kBytes;

  // Leaves a warp's dS^T, whose keys begin at `row` of the tile, in buffer number `buffer`.
  template <class Scores>
  static ATTN_DEVICE void share(const Scores& d_scores, u32 buffers, u32 buffer, int row) {
    const DsTile tile{buffers + buffer * DsTile::kBytes};
    const u32 first = tile.at(row + Scores::row_of(0), 0) + Scores::column_of(0) * sizeof(Element);
    ATTN_UNROLL
    for (int pair = 0; pair < Scores::kColumns / 2; ++pair) {
      ATTN_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        ptx::store_shared((first ^ pair * sizeof(Chunk)) + DsTile::step(8 * r, 0),
                          d_scores.template packed<Element>(r, pair));
      }
    }
  }

  // Adds the product for the queries from `first`. A barrier must have followed `share`. Only a
  // `Boundary` tile may reach past the last query.
  template <bool Boundary> static ATTN_DEVICE void add(const BackwardParams& b,
                                                       const Sequence& sequence, Query first,
                                                       KTile k, u32 buffers, u32 buffer, int warp) {
    const int skipped = warp % kHalves * Product::kWidth, matrix = ptx::lane() / 8;
    const u32 right =
        DsTile{buffers + buffer * DsTile::kBytes}.at(ptx::lane() % 16, skipped / 8 + matrix / 2);
    // Pinned, so that the main loop keeps no running pointer, for which it has no registers.
    first.token = pin(first.token) + skipped + Product::column_of(0);
    ATTN_UNROLL
    for (int pass = 0; pass < divide_up(kChannelBlocks, kWarps / kHalves); ++pass) {
      const int block = pass * (kWarps / kHalves) + warp / kHalves;
      if (kChannelBlocks % (kWarps / kHalves) != 0 && block >= kChannelBlocks) break;
      const u32 chunk = 2 * block + matrix % 2;
      const u32 left = k.at(ptx::lane() % 8 + matrix / 2 * 8, chunk % KTile::kPanelChunks) +
                       KTile::step(0, chunk / KTile::kPanelChunks);
      const Product product = multiply(left, right);

      const u32 channel = 16 * block + Product::row_of(0);
      u8* to = Sums::locate(b, sequence, first, channel / Sums::kPanelWidth) +
               Sums::offset_of(channel % Sums::kPanelWidth, 0);
      const int queries = sequence.q.len - first.token;
      ATTN_UNROLL
      for (int c = 0; c < Product::kColumns; ++c) {
        if (Boundary && Product::column_step(c) >= queries) break;
        ATTN_UNROLL
        for (int r = 0; r < Product::kRows; ++r) {
          ptx::add_to(to + Product::column_step(c) * Sums::kRowBytes +
                          Sums::offset_of(Product::row_step(r), 0),
                      product.at(r, c));
        }
      }
    }
  }

 private:
  static ATTN_DEVICE Product multiply(u32 left, u32 right) {
    Product product;
    product.fill(0.f);
    ATTN_UNROLL
    for (int key = 0; key < Tile::kRows; key += 16) {
      u32 k[1][4], d_scores[4];
      ptx::load_matrices_transposed(k[0], left + KTile::step(key, 0));
      ATTN_UNROLL
      for (int n = 0; n < Product::kWidth / 16; ++n) {
        ptx::load_matrices_transposed(d_scores,
                                      (right ^ 2 * n * sizeof(Chunk)) + DsTile::step(key, 0));
        multiply_blocks<Element>(product, n, k, d_scores);
      }
    }
    return product;
  }
};

}  // namespace attn
