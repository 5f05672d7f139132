// The shared memory and the tensor memory of the tcgen05 family, and the barriers at which its
// warps hand a query tile to one another.
#pragma once

#include <attn/kernels/wgmma_rings.cuh>
#include <attn/ptx/tcgen05.cuh>

namespace attn {

// A block has one or two query tiles, each with a row for every lane of tensor memory.
inline constexpr int kQueryTileRows = ptx::kTensorLanes;
// The warps that gather a paged KV cache. They are the first of their block.
inline constexpr int kLoadWarps = 2;

// An mbarrier between warps that use tensor memory, with the fences that this takes.
struct Handover {
  ptx::Mbarrier barrier;

  // The whole warp arrives, as one. It must have waited for its loads and stores.
  ATTN_DEVICE void pass() const {
    ptx::fence_before_barrier();
    __syncwarp();
    barrier.arrive_if(ptx::lane() == 0);
  }

  ATTN_DEVICE void pass_after_products() const { ptx::arrive_after_products(barrier); }

  ATTN_DEVICE void take(u32 parity) const {
    barrier.wait(parity);
    ptx::fence_after_barrier();
  }
};

// The block's memory, as one thread sees it. Each thread keeps a copy, for its places in the rings.
//
// For each tile of keys, a query tile passes these in turn. None can complete twice unseen, since
// each phase needs the one before it in this cycle.
//
//   operands_ready   Q, or the previous P, is in place, and O has been corrected
//   products_done    S is there, and the previous P V has ended
//   factors_ready    the softmax has found what O must be multiplied by
template <class Config, class Tile> class TensorBlock {
  static constexpr int kElementBytes = sizeof(typename Config::Element);
  // A row is a whole number of panels, so 192 bytes take the narrower swizzle.
  template <int Rows, int Width> using TileOf =
      SharedTile<Rows, Width * kElementBytes, Width * kElementBytes % 128 == 0 ? 128 : 64>;

 public:
  static constexpr int kQueryTiles = Tile::kRows / kQueryTileRows;
  // TMA cannot follow a block table.
  static constexpr bool kKvByTma = Config::kLayout != Layout::paged;

  using QTile = TileOf<kQueryTileRows, Config::kQkDim>;
  using KTile = TileOf<Tile::kKeys, Config::kQkDim>;
  using VTile = TileOf<Tile::kKeys, Config::kVDim>;

  // The operands that have block scales, and the columns that each one's take.
  enum Scaled { kOfQ, kOfK, kOfP, kOfV, kScaledOperands };
  static constexpr int kScaleColumns = 4;
  // A cell has the scales of four blocks, so a wider head of Q and K has several groups of columns.
  static constexpr int kCellBlocks = 4;
  static constexpr int kScaleGroups = (Config::kQkDim / 32 + kCellBlocks - 1) / kCellBlocks;

 private:
  using KRing = Ring<KTile, Tile::kKvStages>;
  using VRing = Ring<VTile, Tile::kKvStages>;

  // The rings come first, and their barriers last.
  static constexpr int kQAt = KRing::kBytes + VRing::kBytes;
  static constexpr int kFactorsAt = kQAt + kQueryTiles * QTile::kBytes;
  static constexpr int kHandoversAt = kFactorsAt + Tile::kRows * sizeof(float);
  static constexpr int kReportAt = kHandoversAt + 3 * kQueryTiles * ptx::Mbarrier::kBytes;
  static constexpr int kLackedAt = kReportAt + ptx::Mbarrier::kBytes;
  static constexpr int kAddressAt = kLackedAt + kLoadWarps * sizeof(u32);
  static constexpr int kRingBarriersAt = kAddressAt + sizeof(u64);

  // The columns of tensor memory hold every S, then every O, and then the block scales.
  static constexpr int kOutputsAt = kQueryTiles * Tile::kKeys;
  static constexpr int kScalesAt = kOutputsAt + kQueryTiles * Config::kVDim;
  static constexpr int kGroupColumns = kScaledOperands * kScaleColumns;
  static constexpr int kUsedColumns =
      kScalesAt + Arithmetic<Config>::kBlockScaled * kQueryTiles * kScaleGroups * kGroupColumns;
  static_assert(kUsedColumns <= 512);
  static constexpr int kColumns = kUsedColumns <= 128 ? 128 : kUsedColumns <= 256 ? 256 : 512;

  u32 next_buffer_ = shared(0);
  u32 next_barrier_ = shared(kRingBarriersAt);
  u32 columns_ = 0;

 public:
  static constexpr int kSharedBytes = kRingBarriersAt + KRing::kBarrierBytes + VRing::kBarrierBytes;

  KRing k{next_buffer_, next_barrier_};
  VRing v{next_buffer_, next_barrier_};

  ATTN_DEVICE void init_barriers() {
    k.init_barriers(kKvByTma ? 1 : kLoadWarps * kWarpSize, 1);
    v.init_barriers(kKvByTma ? 1 : kLoadWarps * kWarpSize, 1);
    ATTN_UNROLL
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      operands_ready(tile).barrier.init(2 * kWarpgroupWarps);
      products_done(tile).barrier.init(1);
      factors_ready(tile).barrier.init(kWarpgroupWarps);
    }
    report().init(kLoadWarps);
    ptx::publish_to_async_proxy();
  }

  // One warp allocates. After a barrier, each thread that uses tensor memory has to find it.
  static ATTN_DEVICE void allocate() { ptx::allocate_columns<kColumns>(shared(kAddressAt)); }
  ATTN_DEVICE void find_columns() { columns_ = ptx::in_shared<u32>(shared(kAddressAt)); }
  ATTN_DEVICE void free() const { ptx::free_columns<kColumns>(columns_); }

  // Makes the addresses below those of the lanes that `warp` reaches.
  ATTN_DEVICE void move_to_lanes_of(int warp) {
    columns_ += warp % kWarpgroupWarps * kWarpSize << 16;
  }

  // P takes the place of the first columns of S.
  ATTN_DEVICE u32 scores(int tile) const { return columns_ + tile * Tile::kKeys; }
  ATTN_DEVICE u32 output(int tile) const { return columns_ + kOutputsAt + tile * Config::kVDim; }
  ATTN_DEVICE u32 scales(int tile, Scaled operand, int group = 0) const {
    return columns_ + kScalesAt + (tile * kScaleGroups + group) * kGroupColumns +
           operand * kScaleColumns;
  }

  static ATTN_DEVICE QTile q(int tile) { return {shared(kQAt + tile * QTile::kBytes)}; }

  // The rescaling factor of this thread's row of a query tile.
  static ATTN_DEVICE float& factor(int tile) {
    const int row = tile * kQueryTileRows + threadIdx.x % kQueryTileRows;
    return ptx::in_shared<float>(shared(kFactorsAt + row * sizeof(float)));
  }

  static ATTN_DEVICE Handover operands_ready(int tile) { return handover(3 * tile); }
  static ATTN_DEVICE Handover products_done(int tile) { return handover(3 * tile + 1); }
  static ATTN_DEVICE Handover factors_ready(int tile) { return handover(3 * tile + 2); }

  // Every thread that gathers says, once, whether it met a page that does not exist.
  static ATTN_DEVICE void report_pages(bool lacked_one) {
    const bool any = ptx::any_lane(lacked_one);
    if (ptx::lane() == 0) lacked(threadIdx.x / kWarpSize) = any;
    report().arrive_if(ptx::lane() == 0);
  }

  static ATTN_DEVICE bool lacked_a_page() {
    static_assert(kLoadWarps == 2);
    report().wait(0);
    return lacked(0) | lacked(1);
  }

 private:
  static ATTN_DEVICE u32 shared(u32 offset) { return ptx::dynamic_shared_base() + offset; }
  static ATTN_DEVICE Handover handover(int index) {
    return {{shared(kHandoversAt + index * ptx::Mbarrier::kBytes)}};
  }
  static ATTN_DEVICE ptx::Mbarrier report() { return {shared(kReportAt)}; }
  static ATTN_DEVICE u32& lacked(int warp) {
    return ptx::in_shared<u32>(shared(kLackedAt + warp * sizeof(u32)));
  }
};

// Calls `visit` with each of the block's query tiles that has a row of the sequence.
template <class Tile, class Visit>
ATTN_DEVICE void for_each_query_tile(const Work& work, Visit visit) {
  const int tiles =
      Tile::kRows > kQueryTileRows && work.rows - work.first_row > kQueryTileRows ? 2 : 1;
  // Unrolled, both tiles' descriptors would be kept in registers, and spill.
  ATTN_NO_UNROLL
  for (int tile = 0; tile < tiles; ++tile) visit(tile);
}

}  // namespace attn
