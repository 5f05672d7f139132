// The fifth product of the backward pass on `wgmma`: a tile of keys' share of dQ = dS K.
#pragma once

#include <attn/kernels/query_sums.cuh>
#include <attn/kernels/wgmma_backward_rings.cuh>

namespace attn {

// One consumer's 64 queries and `Width` channels of it, summed over `Keys` keys. Warps hold dS by
// keys, so it goes through shared memory, where both operands are read transposed.
template <class Config, class Tile, int Width, int Keys> class WgmmaQuerySums {
  using Element = typename Config::Element;
  using Rings = BackwardRings<Config, Tile, Axis::keys>;
  using DsTile = typename Rings::DsTile;
  using KTile = typename Rings::OwnQkTile;
  using Sums = QuerySums<Config, Rings::kSharesRows ? SumOrder::by_lane : SumOrder::swizzled>;
  using Product = Accumulator<16, Width>;

 public:
  // Leaves a warp's dS^T, whose keys begin at `row` of the tile, in `tile`.
  static ATTN_DEVICE void share(const u32 (&d_scores)[Tile::kKeys / 16][4], DsTile tile, int row) {
    const u32 first = tile.at(row + ptx::lane() % 16, ptx::lane() / 16);
    ATTN_UNROLL
    for (int n = 0; n < Tile::kKeys / 16; ++n) {
      ptx::store_matrices((first ^ n % 4 * 2 * sizeof(Chunk)) + DsTile::step(0, n / 4),
                          d_scores[n]);
    }
    ptx::publish_to_async_proxy();
  }

  // Starts the product for panel `queries` of dS^T, the channels from panel `channels` of K, and
  // the keys from `first`.
  ATTN_DEVICE void issue(DsTile d_scores, int queries, KTile k, int channels, int first) {
    const auto left =
        ptx::SharedOperand::at(d_scores.base + DsTile::step(first, queries), DsTile::step(0, 1));
    const auto right =
        ptx::SharedOperand::at(k.base + KTile::step(first, channels), KTile::step(0, 1));
    ptx::begin_products();
    ATTN_UNROLL
    for (int key = 0; key < Keys; key += 16) {
      ptx::Wgmma<Width>::template transpose_by<Element>(
          product_.block[0], left + DsTile::step(key, 0), right + KTile::step(key, 0), key > 0);
    }
    ptx::commit_products();
  }

  // Adds the finished product to the sums. This warp's rows of it begin at the query `first`.
  ATTN_DEVICE void add(const BackwardParams& b, const Sequence& sequence, Query first, int channels,
                       int warp) {
    ptx::hold(product_.block[0]);
    const int rows = sequence.q.len - first.token;
    // The two rows of a thread have the same swizzle.
    const u32 own = Product::row_of(0) * Sums::kRowBytes +
                    Sums::offset_of(Product::column_of(0), first.token + Product::row_of(0));
    if constexpr (Rings::kStagingBytes == 0) {
      ATTN_UNROLL
      for (int r = 0; r < Product::kRows; ++r) {
        if (Product::row_of(r) >= rows) break;
        ATTN_UNROLL
        for (int c = 0; c < Product::kColumns; c += 4) {
          const int column = Product::column_step(c);
          u8* to = Sums::locate(b, sequence, first, channels + column / Sums::kPanelWidth) + own;
          ptx::add_to(to + Product::row_step(r) * Sums::kRowBytes +
                          Sums::offset_of(column % Sums::kPanelWidth, 0),
                      float4{product_.at(r, c), product_.at(r, c + 1), product_.at(r, c + 2),
                             product_.at(r, c + 3)});
        }
      }
    } else {
      static_assert(Width == Sums::kPanelWidth);
      finish();
      for_each_value<Product>([&](int r, int c) {
        if (c % 2 != 0) return;
        // The swizzle stays within 128 bytes.
        const u32 step = Sums::offset_of(Product::column_step(c), 0);
        ptx::store_shared(Rings::staging(warp) + (own ^ step % 128) + step / 128 * 128 +
                              Product::row_step(r) * Sums::kRowBytes,
                          float2{product_.at(r, c), product_.at(r, c + 1)});
      });
      ptx::publish_to_async_proxy();
      __syncwarp();
      if (rows > 0 && ptx::elect_one()) {
        ptx::start_adding(Sums::locate(b, sequence, first, channels), Rings::staging(warp),
                          min(rows, 16) * Sums::kRowBytes);
      }
    }
  }

  // Waits until this warp's staged rows have been read.
  static ATTN_DEVICE void finish() {
    if constexpr (Rings::kStagingBytes != 0) {
      ptx::wait_for_stores_to_read();
      __syncwarp();
    }
  }

 private:
  Product product_;
};

}  // namespace attn
