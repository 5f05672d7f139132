// The shared memory of the backward pass on `wgmma`.
#pragma once

#include <attn/kernels/backward_block.cuh>
#include <attn/kernels/wgmma_rings.cuh>

namespace attn {

// Plain bytes, as a stage of a ring.
template <int Bytes> struct Buffer {
  static constexpr int kBytes = Bytes;
  u32 base;
};

// The rings, as one thread sees them. Either side has a tile of Q or K, and one of dO or V.
template <class Config, class Tile, Axis Owned> class BackwardRings {
  using Block = BackwardBlock<Config, Tile, Owned>;

 public:
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  // Whether both consumers have the same 64 keys. One then makes dV and the other dK, for heads so
  // wide that a warpgroup's registers hold only one of them.
  static constexpr bool kSharesRows = Tile::kRows == kConsumerRows;
  static_assert(kSharesRows ? Block::kOwnsKeys : Tile::kRows == kConsumers * kConsumerRows);

  // TMA pads the rows with zeros, to whole panels of 64 elements.
  template <int Rows, int Width> using TileOf = SharedTile<Rows, 2 * Width, 128>;
  using OwnQkTile = TileOf<Tile::kRows, Config::kQkDim>;
  using OwnVTile = TileOf<Tile::kRows, Config::kVDim>;
  using QkTile = TileOf<Tile::kKeys, Config::kQkDim>;
  using VTile = TileOf<Tile::kKeys, Config::kVDim>;
  // dS^T, for dQ.
  using DsTile = TileOf<Tile::kRows, Tile::kKeys>;
  // A warp's 16 rows of a panel of dQ, on their way to its sums. Wide heads leave no room for them.
  static constexpr int kStagingBytes = Block::kSumsDq && !kSharesRows ? 16 * 64 * sizeof(float) : 0;

 private:
  static constexpr int kDsBytes = Block::kSumsDq ? 2 * DsTile::kBytes : 0;
  using OwnQkRing = Ring<OwnQkTile, 1>;
  using OwnVRing = Ring<OwnVTile, 1>;
  using QkRing = Ring<QkTile, Tile::kKvStages>;
  using VRing = Ring<VTile, Tile::kKvStages>;
  using SlopeRing =
      If<kSharesRows, Ring<Buffer<Tile::kRows * Tile::kKeys * sizeof(float)>, 1>, NoRing>;
  using TermsRing =
      If<Block::kOwnsKeys, Ring<Buffer<Tile::kKeys * sizeof(RowTerms)>, Tile::kKvStages>, NoRing>;
  template <class... Rings> struct Sizes {
    static constexpr int kBuffers = (Rings::kBytes + ...);
    static constexpr int kBarriers = (Rings::kBarrierBytes + ...);
  };
  using All = Sizes<OwnQkRing, OwnVRing, QkRing, VRing, SlopeRing, TermsRing>;
  static constexpr int kRingsOffset = kDsBytes + kConsumerWarps * kStagingBytes;

  u32 next_buffer_ = ptx::dynamic_shared_base() + kRingsOffset;
  u32 next_barrier_ = next_buffer_ + All::kBuffers;

 public:
  static constexpr int kSharedBytes = kRingsOffset + All::kBuffers + All::kBarriers;

  OwnQkRing own_qk{next_buffer_, next_barrier_};
  OwnVRing own_v{next_buffer_, next_barrier_};
  QkRing qk{next_buffer_, next_barrier_};
  VRing v{next_buffer_, next_barrier_};
  // P times the derivative of the scores, from the consumer that makes dV to the other.
  SlopeRing slopes{next_buffer_, next_barrier_};
  // The streamed queries' offsets, and then their deltas.
  TermsRing terms{next_buffer_, next_barrier_};

  // Number 0 or 1. One is written while the other consumer may still read the other.
  static ATTN_DEVICE DsTile d_scores(u32 buffer) {
    return {ptx::dynamic_shared_base() + buffer * DsTile::kBytes};
  }
  static ATTN_DEVICE u32 staging(int warp) {
    return ptx::dynamic_shared_base() + kDsBytes + warp * kStagingBytes;
  }

  ATTN_DEVICE void init_barriers() {
    own_qk.init_barriers(1, kConsumerWarps);
    own_v.init_barriers(1, kConsumerWarps);
    qk.init_barriers(1, kConsumerWarps);
    v.init_barriers(1, kConsumerWarps);
    slopes.init_barriers(kWarpgroupWarps, kWarpgroupWarps);
    terms.init_barriers(1, kConsumerWarps);
    ptx::publish_to_async_proxy();
  }

  // A barrier for both consumers.
  static ATTN_DEVICE void sync_consumers() { ptx::sync_barrier(1, kConsumerWarps * kWarpSize); }
};

}  // namespace attn
