// The one thread of the tcgen05 family that starts every matrix product.
#pragma once

#include <attn/kernels/tcgen05_memory.cuh>

namespace attn {

// The query tiles take turns: one's P V and next Q K^T run under the other's softmax.
template <class Config, class Tile> class TensorProducts {
  using Block = TensorBlock<Config, Tile>;
  using Element = typename Config::Element;
  using KTile = typename Block::KTile;
  using VTile = typename Block::VTile;

 public:
  ATTN_DEVICE explicit TensorProducts(Block& block) : block_(block) {}

  template <class Walk> ATTN_DEVICE void run(const Work& work, const Walk& walk) {
    if (walk.is_empty()) return;
    const KTile first_k = block_.k.acquire();
    await_copies();
    for_each_query_tile<Tile>(work, [&](int tile) {
      Block::operands_ready(tile).take(0);
      multiply_qk(tile, first_k);
      Block::products_done(tile).pass_after_products();
    });

    u32 parity = 1;
    bool adds = false;
    ATTN_NO_UNROLL
    for (auto keys = walk.next(walk.first());; keys = walk.next(keys), parity ^= 1, adds = true) {
      // The last stages stay taken, so that no arrival can come after the block's end.
      const bool has_next = walk.has(keys);
      if (has_next) {
        block_.k.release_by(ptx::arrive_after_products);
        block_.k.acquire();
      }
      const VTile v = block_.v.acquire();
      await_copies();
      for_each_query_tile<Tile>(work, [&](int tile) {
        Block::operands_ready(tile).take(parity);
        multiply_pv(tile, v, adds);
        // The next S overwrites P. As in FlashAttention-4, only the order of issue keeps them
        // apart.
        if (has_next) multiply_qk(tile, block_.k.acquired());
        Block::products_done(tile).pass_after_products();
      });
      if (!has_next) return;
      block_.v.release_by(ptx::arrive_after_products);
    }
  }

 private:
  // The tensor cores see what `cp.async` brought only after a proxy fence.
  static ATTN_DEVICE void await_copies() {
    if constexpr (!Block::kKvByTma) ptx::publish_to_async_proxy();
  }

  // S = Q K^T
  ATTN_DEVICE void multiply_qk(int tile, KTile k) const {
    int step = 0;
    for_each_depth(Block::q(tile), k, [&](auto left, auto right, bool adds) {
      const int group = step / Block::kCellBlocks;
      const ptx::ScaleCells scales{block_.scales(tile, Block::kOfQ, group),
                                   block_.scales(tile, Block::kOfK, group),
                                   step % Block::kCellBlocks};
      ptx::TensorMma<Element, Tile::kKeys>::by_transpose(
          block_.scores(tile), ptx::matrix_descriptor<KTile::kPanelRowBytes>(left),
          ptx::matrix_descriptor<KTile::kPanelRowBytes>(right), scales, adds);
      ++step;
    });
  }

  // O += P V. Each step takes 32 bytes of a row of P, which are 8 columns.
  ATTN_DEVICE void multiply_pv(int tile, VTile v, bool adds) const {
    constexpr int kStepKeys = 32 / sizeof(Element);
    const auto right = ptx::SharedOperand::at(v.base, VTile::step(0, 1));
    ATTN_UNROLL
    for (int step = 0; step < Tile::kKeys / kStepKeys; ++step) {
      ptx::TensorMma<Element, Config::kVDim>::from_columns(
          block_.output(tile), block_.scores(tile) + 8 * step,
          ptx::matrix_descriptor<VTile::kPanelRowBytes>(right + VTile::step(kStepKeys * step, 0)),
          {block_.scales(tile, Block::kOfP), block_.scales(tile, Block::kOfV), step},
          adds || step > 0);
    }
  }

  Block& block_;
};

}  // namespace attn
