// The backward pass on Hopper's warpgroup MMA, with the warp specialisation of FlashAttention-3.
//
// The first warpgroup of a block is the producer. It loads the owned tiles once, and keeps rings of
// the streamed side filled. The other two are consumers.
#pragma once

#include <attn/kernels/wgmma_gradients.cuh>

namespace attn {

// Its tensor maps have dO in the place of the output.
template <class Config, class Tile, Axis Owned> class WgmmaBackward {
  using Block = BackwardBlock<Config, Tile, Owned>;
  using Rings = BackwardRings<Config, Tile, Owned>;
  using Walk = typename Block::Walk;
  template <Takes Share> using Consumer = GradientConsumer<Config, Tile, Owned, Share>;
  static constexpr bool kOwnsKeys = Block::kOwnsKeys;
  static_assert(Tile::kThreads == (1 + Rings::kConsumers) * ptx::kWarpgroupSize);

  // Every thread starts with 168 registers, and the consumers claim what the producer frees.
  static constexpr int kProducerRegisters = 24;
  static constexpr int kConsumerRegisters = 240;

 public:
  static constexpr int kSharedBytes = Rings::kSharedBytes;
  // The bytes in a row of every TMA box, which are also the width of its swizzle.
  static constexpr int kSwizzleBytes = Rings::QkTile::kPanelRowBytes;

  static ATTN_DEVICE void run(const Params& p, const BackwardParams& b, const TensorMaps& maps) {
    const Block block = Block::of_this(p, b);
    if (!block.validate()) return;
    if (threadIdx.x == 0) Rings().init_barriers();
    __syncthreads();

    const int warp = ptx::warp();
    if (warp < kWarpgroupWarps) {
      ptx::free_registers_down_to<kProducerRegisters>();
      if (warp > 1 || block.is_idle()) return;
      if (warp == 1) return load_terms(block);
      if (ptx::elect_one()) load_tiles(block, maps);
    } else {
      ptx::claim_registers_up_to<kConsumerRegisters>();
      consume(block, warp - kWarpgroupWarps);
    }
  }

 private:
  static ATTN_DEVICE void consume(const Block& block, int warp) {
    if constexpr (!Rings::kSharesRows) {
      Consumer<Takes::all>(block, warp).run();
    } else if (warp < kWarpgroupWarps) {
      Consumer<Takes::p_and_d_v>(block, warp).run();
    } else {
      Consumer<Takes::d_s_and_d_k>(block, warp).run();
    }
  }

  // Calls `visit(head, first position)` for each streamed tile, in the consumers' order.
  template <class Visit> static ATTN_DEVICE void for_each_tile(const Block& block, Visit visit) {
    block.for_each_head([&](int head, const Walk& walk) {
      for_each_masked(walk, [&](auto, auto tile) { visit(head, Walk::start_of(tile)); });
    });
  }

  // For one thread.
  static ATTN_DEVICE void load_tiles(const Block& block, const TensorMaps& maps) {
    const Work& work = block.work;
    const auto fill = [&](auto& qk, auto& v, bool are_keys, int head, int first) {
      const auto at = [&](int) {
        const Sequence& sequence = work.sequence;
        return corner<Config::kLayout>(sequence, are_keys ? sequence.kv : sequence.q, head, first);
      };
      qk.fill(are_keys ? maps.k : maps.q, at);
      v.fill(are_keys ? maps.v : maps.out, at);
    };
    Rings rings;
    fill(rings.own_qk, rings.own_v, kOwnsKeys, work.first_head, work.first_row);
    for_each_tile(block, [&](int head, int first) {
      fill(rings.qk, rings.v, !kOwnsKeys, kOwnsKeys ? head : work.kv_head(block.p), first);
    });
  }

  // For one warp. A sequence's terms are not aligned as a bulk copy needs. A query past its end
  // gets weights of 0.
  static ATTN_DEVICE void load_terms(const Block& block) {
    if constexpr (kOwnsKeys) {
      const Sequence& sequence = block.work.sequence;
      Rings rings;
      for_each_tile(block, [&](int head, int first) {
        const u8* from = sequence.locate_query(block.b.terms, {first + ptx::lane(), head});
        const int left = sequence.q.len - first - ptx::lane();
        float2 terms[Tile::kKeys / kWarpSize];
        ATTN_UNROLL
        for (int at = 0; at < Tile::kKeys; at += kWarpSize) {
          terms[at / kWarpSize] =
              at < left ? ptx::read<float2>(from, at) : float2{ptx::negative_infinity(), 0.f};
        }
        const u32 to = rings.terms.claim().base + ptx::lane() * sizeof(float);
        ATTN_UNROLL
        for (int at = 0; at < Tile::kKeys; at += kWarpSize) {
          const float2 own = terms[at / kWarpSize];
          ptx::store_shared(to + at * sizeof(float), __float_as_uint(own.x));
          ptx::store_shared(to + (Tile::kKeys + at) * sizeof(float), __float_as_uint(own.y));
        }
        __syncwarp();
        rings.terms.publish(ptx::lane() == 0);
      });
    }
  }
};

}  // namespace attn
