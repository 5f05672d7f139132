// A ring of shared buffers that one thread fills by TMA and the consumer warps empty.
#pragma once

#include <attn/core/params.cuh>
#include <attn/core/shared_tile.cuh>
#include <attn/ptx/tma.cuh>

namespace attn {

// Each stage holds `Tiles` tiles, for consecutive tokens, and has two barriers: one completes when
// its bytes have arrived, the other when every reader has let go. The producer and each consumer
// walk the ring with a copy of their own.
template <class Tile, int Stages, int Tiles = 1> class Ring {
 public:
  static constexpr int kStageBytes = Tiles * Tile::kBytes;
  static constexpr int kBytes = Stages * kStageBytes;
  static constexpr int kBarrierBytes = 2 * Stages * ptx::Mbarrier::kBytes;

  ATTN_DEVICE Ring(u32 buffers, u32 barriers) : buffers_(buffers), barriers_(barriers) {}

  ATTN_DEVICE void init_barriers(int readers) {
    ATTN_UNROLL
    for (int i = 0; i < Stages; ++i, advance()) {
      full().init(1);
      empty().init(readers);
    }
  }

  // Fills the next stage from `corner` on, once it is free. In the first lap every stage is.
  ATTN_DEVICE void fill(const TensorMap& map, ptx::Corner corner) {
    empty().wait(lap() ^ 1);
    full().arrive_expecting(kStageBytes);
    ATTN_UNROLL
    for (int index = 0; index < Tiles; ++index) {
      for_each_box(tile(index), corner,
                   [&](u32 address, ptx::Corner at) { ptx::load_box(address, &map, at, full()); });
      corner.token += Tile::kRows;
    }
    advance();
  }

  // Waits for the next stage.
  ATTN_DEVICE Tile acquire(int index = 0) const {
    full().wait(lap());
    return tile(index);
  }

  // Moves on from that stage. Of each reader, one thread reports.
  ATTN_DEVICE void release(bool reports) {
    empty().arrive_if(reports);
    advance();
  }

  // A box is one panel, which is as wide as TMA's swizzle.
  template <class Copy>
  static ATTN_DEVICE void for_each_box(Tile tile, ptx::Corner corner, Copy copy) {
    ATTN_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel, corner.dim += Tile::kPanelRowBytes / 2) {
      copy(tile.base + Tile::step(0, panel), corner);
    }
  }

 private:
  ATTN_DEVICE u32 stage() const { return position_ % Stages; }
  ATTN_DEVICE u32 lap() const { return position_ / Stages; }
  ATTN_DEVICE void advance() { position_ = (position_ + 1) % (2 * Stages); }

  ATTN_DEVICE Tile tile(int index) const {
    return {buffers_ + stage() * kStageBytes + index * Tile::kBytes};
  }
  ATTN_DEVICE ptx::Mbarrier full() const { return {barriers_ + stage() * ptx::Mbarrier::kBytes}; }
  ATTN_DEVICE ptx::Mbarrier empty() const { return {full().address + kBarrierBytes / 2}; }

  u32 buffers_;
  u32 barriers_;
  u32 position_ = 0;  // Over two laps, which is all that a barrier's parity tells apart.
};

}  // namespace attn
