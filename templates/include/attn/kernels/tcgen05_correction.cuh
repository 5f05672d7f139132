// A correction warp of the tcgen05 family. It rescales 32 rows of each query tile's O in tensor
// memory, which keeps that out of the softmax's way, and it supplies mxfp8's block scales.
#pragma once

#include <attn/kernels/tcgen05_block_scales.cuh>
#include <attn/kernels/tcgen05_rows.cuh>

namespace attn {

template <class Config, class Tile> class CorrectionWarp {
  using Block = TensorBlock<Config, Tile>;
  static constexpr bool kHasScales = Arithmetic<Config>::kBlockScaled;

 public:
  ATTN_DEVICE CorrectionWarp(const Params& p, const Block& block, const Work& work)
      : p_(p), block_(block), work_(work) {}

  template <class Walk> ATTN_DEVICE void run(const Walk& walk) const {
    if (walk.is_empty()) return;
    const TensorScales<Config, Tile> scales{p_, work_};
    for_each_query_tile<Tile>(work_, [&](int tile) {
      if constexpr (kHasScales) {
        scales.of_q(tile).store(block_, tile, Block::kOfQ);
        scales.of_k(Walk::start_of(walk.first())).store(block_, tile, Block::kOfK);
        scales.of_p().store(block_, tile, Block::kOfP);
      }
      pass_on(tile);
    });

    u32 parity = 0;
    ATTN_NO_UNROLL
    for (auto keys = walk.first(); walk.has(keys); parity ^= 1) {
      const auto next = walk.next(keys);
      typename TensorScales<Config, Tile>::PvCells of_v;
      typename TensorScales<Config, Tile>::QkCells of_next_k;
      if constexpr (kHasScales) {
        of_v = scales.of_v(Walk::start_of(keys));
        of_next_k = scales.of_k(Walk::start_of(next));
      }
      for_each_query_tile<Tile>(work_, [&](int tile) {
        // The softmax has seen this tile's products end, so none reads O or the scales now.
        Block::factors_ready(tile).take(parity);
        const float factor = Block::factor(tile);
        // The first P V replaces O.
        if (ptx::any_lane(factor != 1.f) && !walk.is_first(keys)) rescale(tile, factor);
        if constexpr (kHasScales) {
          of_v.store(block_, tile, Block::kOfV);
          of_next_k.store(block_, tile, Block::kOfK);
        }
        pass_on(tile);
      });
      keys = next;
    }
  }

 private:
  ATTN_DEVICE void rescale(int tile, float factor) const {
    using Part = WholeRows<32>;
    ATTN_NO_UNROLL
    for (int column = 0; column < Config::kVDim; column += Part::kWidth) {
      Part part;
      part.load(block_.output(tile) + column);
      part.scale_row(0, factor);
      part.store<f32>(block_.output(tile) + column);
    }
  }

  static ATTN_DEVICE void pass_on(int tile) {
    ptx::wait_for_column_stores();
    Block::operands_ready(tile).pass();
  }

  const Params& p_;
  const Block& block_;
  const Work& work_;
};

}  // namespace attn
