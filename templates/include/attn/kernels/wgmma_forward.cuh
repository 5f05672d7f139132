// Forward attention on Hopper's warpgroup MMA.
//
// A block stays resident and works through tiles of 128 queries. One thread of the first warpgroup
// keeps rings of Q, K and V filled by TMA; the other two warpgroups take 64 queries each. The
// softmax is hidden twice over: a consumer issues the next Q K^T together with the previous P V,
// and computes weights while the latter runs; and the consumers take turns at issuing, so that
// one's softmax falls under the other's products.
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/core/mask.cuh>
#include <attn/core/output.cuh>
#include <attn/core/schedule.cuh>
#include <attn/core/softmax.cuh>
#include <attn/kernels/wgmma_ring.cuh>
#include <attn/ptx/mma.cuh>
#include <attn/ptx/wgmma.cuh>

namespace attn {

template <class Config> class WgmmaForward {
  using Element = typename Config::Element;
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kTileRows = Config::kTileRows;
  static constexpr int kTileKeys = Config::kTileKeys;
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerRows = 64;
  static_assert(kTileRows == kConsumers * kConsumerRows);
  static_assert(Config::kThreads == (1 + kConsumers) * ptx::kWarpgroupSize);

  // Every thread starts with 168 registers. Claiming more than the others free would wait for ever.
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= (1 + kConsumers) * 168);

  using QTile = SharedTile<kConsumerRows, kHeadDim * sizeof(Element)>;
  using KvTile = SharedTile<kTileKeys, kHeadDim * sizeof(Element)>;
  using QRing = Ring<QTile, Config::kQStages, kConsumers>;
  using KvRing = Ring<KvTile, Config::kKvStages>;
  using Scores = Accumulator<16, kTileKeys>;
  using Output = Accumulator<16, kHeadDim>;
  using Mask = attn::Mask<Config::kMask>;

  static constexpr int kBufferBytes = QRing::kBytes + 2 * KvRing::kBytes;

  struct Rings {
    u32 buffers = ptx::dynamic_shared_base();
    u32 barriers = buffers + kBufferBytes;
    KvRing k{buffers, barriers};
    KvRing v{buffers + KvRing::kBytes, barriers + KvRing::kBarrierBytes};
    QRing q{buffers + 2 * KvRing::kBytes, barriers + 2 * KvRing::kBarrierBytes};
  };

  template <class Visit>
  static ATTN_DEVICE void for_each_tile(const ForwardParams& p, Visit visit) {
    for_each_work<Config::kMask != MaskKind::none>(p, [&](const Work& work) {
      visit(work, Mask{p.q_len, p.kv_len}.seen_by_any(work.q_tile * kTileRows, kTileRows));
    });
  }

  // Loads in the order in which consumers need things: K runs one tile ahead of V, and the first K
  // goes before Q, whose buffer may still hold the last output.
  static ATTN_DEVICE void produce(const ForwardParams& p, const TensorMaps& maps) {
    Rings rings;
    for_each_tile(p, [&](const Work& work, int end) {
      const auto keys_from = [&](int key) { return ptx::Corner{0, key, work.kv_head, work.batch}; };
      if (end > 0) rings.k.fill(maps.k, keys_from(0));
      rings.q.fill(maps.q, {0, work.q_tile * kTileRows, work.head, work.batch});
      ATTN_NO_UNROLL
      for (int key = 0; key < end; key += kTileKeys) {
        if (key + kTileKeys < end) rings.k.fill(maps.k, keys_from(key + kTileKeys));
        rings.v.fill(maps.v, keys_from(key));
      }
    });
  }

  // One consumer's part of one tile of queries.
  class Consumer {
   public:
    ATTN_DEVICE Consumer(const ForwardParams& p, Rings& rings, const Work& work, int warp)
        : p_(p),
          rings_(rings),
          work_(work),
          mask_{p.q_len, p.kv_len},
          index_(warp / 4),
          warp_row_(warp % 4 * 16),
          q_(rings.q.acquire(index_)),
          softmax_(p) {}

    // Lets the first consumer begin.
    static ATTN_DEVICE void give_first_turn() {
      ptx::arrive_at_barrier(kTurnBarrier, kTurnThreads);
    }

    ATTN_DEVICE void run(int end, const TensorMap& out) {
      output_.clear();
      if (end > 0) {
        attend<Step::first>(0);
        const int interior_tiles = max(1, mask_.seen_by_all(first_row()) / kTileKeys);
        const int tiles = (end + kTileKeys - 1) / kTileKeys;
        ATTN_NO_UNROLL
        for (int left = min(interior_tiles, tiles) - 1; left > 0; --left) attend<Step::interior>(0);
        ATTN_NO_UNROLL
        for (int tile = interior_tiles; tile < tiles; ++tile) {
          attend<Step::boundary>(tile * kTileKeys);
        }
        finish_last_tile();
      }
      write_results(out);
    }

   private:
    enum class Step { first, interior, boundary };

    // Each consumer has a barrier for its turn, and one for its own threads.
    static constexpr u32 kTurnBarrier = 1;
    static constexpr u32 kOwnBarrier = kTurnBarrier + kConsumers;
    static constexpr u32 kTurnThreads = kConsumers * ptx::kWarpgroupSize;

    ATTN_DEVICE int first_row() const { return work_.q_tile * kTileRows + index_ * kConsumerRows; }
    ATTN_DEVICE void take_turn() const { ptx::sync_barrier(kTurnBarrier + index_, kTurnThreads); }
    ATTN_DEVICE void pass_turn() const {
      ptx::arrive_at_barrier(kTurnBarrier + (index_ ^ 1), kTurnThreads);
    }

    // Scores for the tile of keys from `key`, and meanwhile P V for the tile before it.
    template <Step Kind> ATTN_DEVICE void attend(int key) {
      constexpr bool kHasPrevious = Kind != Step::first;
      Scores scores;
      const KvTile k = rings_.k.acquire();
      take_turn();
      issue_qk(scores, k);
      if constexpr (kHasPrevious) issue_pv();
      pass_turn();

      ptx::wait_for_products<kHasPrevious>();
      ptx::hold(scores.block[0]);
      rings_.k.release(ptx::lane() == 0);
      if constexpr (Kind != Step::interior) mask_.apply(scores, first_row() + warp_row_, key);
      // The output belongs to the tensor cores until the next wait, so its factors are kept.
      bool must_rescale = false;
      float factors[Output::kRows];
      softmax_.absorb(scores, [&](int r, float factor) {
        must_rescale = true;
        factors[r] = factor;
      });

      if constexpr (kHasPrevious) {
        ptx::hold(scores.block[0]);
        // V is long there, but the branch in this wait stops ptxas from hoisting the wait for P V
        // above the exponentials.
        rings_.v.acquire();
        await_pv();
        if (__builtin_expect(must_rescale, false)) {
          ATTN_UNROLL
          for (int r = 0; r < Output::kRows; ++r) output_.scale_row(r, factors[r]);
        }
      }
      ATTN_UNROLL
      for (int n = 0; n < kTileKeys / 16; ++n) {
        scores.template to_operand<Element>(weights_[n], 0, n);
      }
      ptx::hold(weights_);
      ptx::hold(output_.block[0]);
    }

    ATTN_DEVICE void finish_last_tile() {
      take_turn();
      issue_pv();
      pass_turn();
      await_pv();
    }

    ATTN_DEVICE void issue_qk(Scores& scores, KvTile k) const {
      const auto left = ptx::SharedOperand::at(q_.base), right = ptx::SharedOperand::at(k.base);
      ptx::begin_products();
      ATTN_UNROLL
      for (int byte = 0; byte < kHeadDim * int(sizeof(Element)); byte += 32) {
        // Within a panel the swizzle follows from the address, so a step needs no more than a sum.
        const int panel = byte / QTile::kPanelRowBytes, within = byte % QTile::kPanelRowBytes;
        ptx::Wgmma<kTileKeys>::template by_transpose<Element>(
            scores.block[0], left + (QTile::step(0, panel) + within),
            right + (KvTile::step(0, panel) + within), byte > 0);
      }
      ptx::commit_products();
    }

    ATTN_DEVICE void issue_pv() {
      const auto v = ptx::SharedOperand::at(rings_.v.acquire().base, KvTile::step(0, 1));
      ptx::begin_products();
      ATTN_UNROLL
      for (int n = 0; n < kTileKeys / 16; ++n) {
        ptx::Wgmma<kHeadDim>::template add<Element>(output_.block[0], weights_[n],
                                                    v + KvTile::step(16 * n, 0));
      }
      ptx::commit_products();
    }

    ATTN_DEVICE void await_pv() {
      ptx::wait_for_products<0>();
      ptx::hold(output_.block[0]);
      rings_.v.release(ptx::lane() == 0);
    }

    // The output takes the place of this consumer's Q. All four warps have finished with that,
    // since they met for their last turn.
    ATTN_DEVICE void write_results(const TensorMap& out) {
      float lse[Output::kRows];
      softmax_.finish(output_, lse);
      ATTN_UNROLL
      for (int d = 0; d < kHeadDim / 16; ++d) {
        u32 block[4];
        output_.template to_operand<Element>(block, 0, d);
        const int chunk = 2 * d % QTile::kPanelChunks + ptx::lane() / 16;
        ptx::store_matrices(q_.at(warp_row_ + ptx::lane() % 16, chunk) +
                                QTile::step(0, 2 * d / QTile::kPanelChunks),
                            block);
      }
      ptx::publish_to_async_proxy();
      ptx::sync_barrier(kOwnBarrier + index_, ptx::kWarpgroupSize);

      const bool leads = threadIdx.x % ptx::kWarpgroupSize == 0;
      if (leads && first_row() < p_.q_len) {
        QRing::for_each_box(
            q_, {0, first_row(), work_.head, work_.batch},
            [&](u32 address, ptx::Corner at) { ptx::store_box(&out, at, address); });
        ptx::wait_for_stores_to_read();
      }
      rings_.q.release(leads);
      store_lse<Output>(lse, p_, work_, first_row() + warp_row_);
      __syncwarp();
    }

    const ForwardParams& p_;
    Rings& rings_;
    const Work work_;
    const Mask mask_;
    const int index_;
    const int warp_row_;
    const QTile q_;
    OnlineSoftmax<Output::kRows> softmax_;
    u32 weights_[kTileKeys / 16][4];
    Output output_;
  };

 public:
  static constexpr int kSharedBytes =
      kBufferBytes + QRing::kBarrierBytes + 2 * KvRing::kBarrierBytes;

  static ATTN_DEVICE void run(const ForwardParams& p, const TensorMaps& maps) {
    if (threadIdx.x == 0) {
      // Each warp waits for its own share of a product, so each reports for itself.
      constexpr int kConsumerWarps = kConsumers * ptx::kWarpgroupSize / kWarpSize;
      Rings rings;
      rings.k.init_barriers(kConsumerWarps);
      rings.v.init_barriers(kConsumerWarps);
      rings.q.init_barriers(kConsumers);
      ptx::publish_to_async_proxy();
    }
    __syncthreads();

    const int warp = ptx::warp();
    const int consumer_warp = warp - ptx::kWarpgroupSize / kWarpSize;
    if (consumer_warp < 0) {
      ptx::free_registers_down_to<kProducerRegisters>();
      if (warp == 0 && ptx::elect_one()) produce(p, maps);
    } else {
      ptx::claim_registers_up_to<kConsumerRegisters>();
      if (consumer_warp / 4 == kConsumers - 1) Consumer::give_first_turn();
      Rings rings;
      for_each_tile(p, [&](const Work& work, int end) {
        Consumer(p, rings, work, consumer_warp).run(end, maps.out);
      });
    }
  }
};

}  // namespace attn
