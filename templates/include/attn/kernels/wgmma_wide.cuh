// Forward attention on Hopper's warpgroup MMA for head dims over 256, such as those of multi-head
// latent attention (MLA), with the two roles of FlashMLA.
//
// A block owns 64 rows, and each of its two warpgroups accumulates half of O's columns. The scorer
// also computes S and the softmax, and shares P and the factors for rescaling O through shared
// memory. Meanwhile the loader copies the next tile by `cp.async`, which takes any page size.
//
// If V is the first channels of K, it is read from K's buffer, and K alternates between the two.
// Otherwise V has the second buffer and arrives during Q K^T, as the next K does during P V.
#pragma once

#include <attn/core/epilogue.cuh>
#include <attn/core/score_pipeline.cuh>
#include <attn/kernels/wide_kv.cuh>
#include <attn/ptx/tma.cuh>
#include <attn/ptx/wgmma.cuh>

namespace attn {

template <class Config, class Tile> class WgmmaWide {
  using Element = typename Config::Element;
  using Job = WideWork<Config, Tile>;
  using Walk = typename Job::Walk;
  using Cursor = typename Walk::Cursor;
  using Kv = WideKv<Config, Tile, ptx::kWarpgroupSize>;
  using QTile = WideTile<Tile::kRows, Config::kQkDim>;
  using KTile = typename Kv::KTile;
  using VTile = typename Kv::VTile;

  static constexpr int kColumns = Config::kVDim / 2;
  using Scores = Accumulator<16, Tile::kKeys>;
  using Output = Accumulator<16, kColumns>;
  using ScorePipeline = attn::ScorePipeline<Config, Scores>;
  // P, as the A fragments of P V.
  using Weights = u32[Tile::kKeys / 16][4];
  // What each row of O is multiplied by before a tile's P V is added.
  struct alignas(8) Factors {
    float of_row[Output::kRows];
  };
  static_assert(Tile::kRows == 64 && Tile::kThreads == 2 * ptx::kWarpgroupSize);

  // The places in shared memory. At the end the output leaves through Q's.
  static constexpr u32 kFirstBuffer = QTile::kBytes;
  static constexpr u32 kSecondBuffer = kFirstBuffer + KTile::kBytes;
  static constexpr u32 kWeights = kSecondBuffer + KTile::kBytes;
  static constexpr u32 kFactors = kWeights + ptx::kWarpgroupSize * sizeof(Weights);
  static constexpr u32 kJob = kFactors + ptx::kWarpgroupSize * sizeof(Factors);
  static_assert(Tile::kThreads / kWarpSize * Staging<Output>::kBytes <= QTile::kBytes);

  // The named barriers of a tile. At the first its K has arrived, and the previous P V is over. At
  // the second its V has arrived and P is shared, and Q K^T is over.
  static constexpr u32 kKeysReady = 1;
  static constexpr u32 kWeightsReady = 2;

 public:
  static constexpr int kSharedBytes = kJob + sizeof(Job);
  // Whether a tile may hold several query heads of a GQA group.
  static constexpr bool kPacksGqa = ScorePipeline::kAllowsGqaPacking;

  static ATTN_DEVICE void run(const Params& p) {
    const Work work = Work::of_block<Config>(p);
    if (!validate_work<Config>(p, work)) return;
    Job& job = ptx::in_shared<Job>(address(kJob));
    if (threadIdx.x == 0) job = Job::of(p, work);
    __syncthreads();
    WgmmaWide(p, job).attend();
  }

 private:
  ATTN_DEVICE WgmmaWide(const Params& p, const Job& job)
      : p_(p), job_(job), warp_(ptx::warp()), pipeline_(p, job.work, first_row()) {}

  static ATTN_DEVICE u32 address(u32 offset) { return ptx::dynamic_shared_base() + offset; }

  // A thread hands its values to the one that has the same rows in the other warpgroup.
  template <class T> static ATTN_DEVICE T& mailbox(u32 offset, int index = 0) {
    return ptx::in_shared<T>(address(offset) + sizeof(T) * (index * ptx::kWarpgroupSize +
                                                            threadIdx.x % ptx::kWarpgroupSize));
  }

  ATTN_DEVICE bool is_loader() const { return warp_ < 4; }
  ATTN_DEVICE int first_row() const { return job_.work.first_row + warp_ % 4 * 16; }
  ATTN_DEVICE int first_column() const { return warp_ / 4 * kColumns; }
  ATTN_DEVICE bool v_is_in_k() const { return Config::kQkDim > Config::kVDim && p_.v_is_in_k; }

  ATTN_DEVICE void attend() {
    output_.fill(0.f);
    bool lacked_a_page = false;
    if (!job_.walk.is_empty()) {
      if (is_loader()) {
        lacked_a_page = load_and_accumulate();
      } else {
        const Walk walk = job_.walk;
        walk.for_each([&](auto boundary, Cursor tile) {
          score_and_accumulate<decltype(boundary)::kValue>(Walk::start_of(tile),
                                                           walk.is_mixed(tile));
        });
      }
    }
    write_output(__syncthreads_or(lacked_a_page));
  }

  // One step of the scorer's main loop.
  template <bool Boundary> ATTN_DEVICE void score_and_accumulate(int key, bool is_mixed) {
    Scores scores;
    ptx::sync_barrier(kKeysReady, Tile::kThreads);
    issue_qk(scores);  // S = Q K^T
    const auto inputs = pipeline_.template load_inputs<Boundary>(key);
    ptx::wait_for_products<0>();
    ptx::hold(scores.block[0]);

    // P = exp(S - max), and O is rescaled if the max has moved.
    Factors factors{1.f, 1.f};
    pipeline_.template softmax<Boundary>(scores, inputs, key, is_mixed, [&](int r, float factor) {
      factors.of_row[r] = factor;
      output_.scale_row(r, factor);
    });
    mailbox<Factors>(kFactors) = factors;
    Weights weights;
    ATTN_UNROLL
    for (int n = 0; n < Tile::kKeys / 16; ++n) {
      scores.template to_operand<Element>(weights[n], 0, n);
      mailbox<Chunk>(kWeights, n) = {weights[n][0], weights[n][1], weights[n][2], weights[n][3]};
    }
    ptx::sync_barrier(kWeightsReady, Tile::kThreads);
    issue_pv(weights);
    await_pv();
  }

  // The loader's main loop. Returns whether this thread met a page that does not exist.
  ATTN_DEVICE bool load_and_accumulate() {
    const Walk walk = job_.walk;
    Kv kv(p_, job_);
    const auto fetch_k = [&](Cursor tile, u32 offset) {
      if (!walk.has(tile)) return;
      kv.template fetch_k<true>(tile, offset);
      if (v_is_in_k()) kv.look_up(walk.next(tile));
    };
    const auto await_k = [&](Cursor tile) {
      if (walk.has(tile)) Kv::template await<KTile>(k_offset_);
      ptx::publish_to_async_proxy();
    };
    kv.look_up(walk.first());
    job_.template fetch_q<ptx::kWarpgroupSize>(p_, QTile{address(0)});
    fetch_k(walk.first(), kFirstBuffer);
    await_k(walk.first());
    for_each_masked(walk, [&](auto, Cursor tile) {
      ptx::sync_barrier(kKeysReady, Tile::kThreads);
      if (v_is_in_k()) {
        fetch_k(walk.next(tile), other_buffer());
      } else {
        kv.template fetch_v<true>(tile, kSecondBuffer);
        kv.look_up(walk.next(tile));
        Kv::template await<VTile>(kSecondBuffer);
        ptx::publish_to_async_proxy();
      }
      ptx::sync_barrier(kWeightsReady, Tile::kThreads);
      if (!v_is_in_k()) fetch_k(walk.next(tile), kFirstBuffer);
      Weights weights;
      take_weights(weights);
      issue_pv(weights);
      await_k(walk.next(tile));
      await_pv();
    });
    return kv.lacked_a_page();
  }

  // Reads the scorer's P, and rescales O as the scorer did.
  ATTN_DEVICE void take_weights(Weights& weights) {
    const Factors factors = mailbox<Factors>(kFactors);
    ATTN_UNROLL
    for (int n = 0; n < Tile::kKeys / 16; ++n) {
      const Chunk chunk = mailbox<Chunk>(kWeights, n);
      ATTN_UNROLL
      for (int i = 0; i < 4; ++i) weights[n][i] = chunk.word[i];
    }
    const bool has_moved = factors.of_row[0] != 1.f || factors.of_row[1] != 1.f;
    if (__builtin_expect(ptx::any_lane(has_moved), false)) {
      ATTN_UNROLL
      for (int r = 0; r < Output::kRows; ++r) output_.scale_row(r, factors.of_row[r]);
    }
  }

  ATTN_DEVICE u32 other_buffer() const { return kFirstBuffer + kSecondBuffer - k_offset_; }

  ATTN_DEVICE void issue_qk(Scores& scores) const {
    const auto q = ptx::SharedOperand::at(address(0));
    const auto k = ptx::SharedOperand::at(address(k_offset_));
    ptx::begin_products();
    ATTN_UNROLL
    for (int channel = 0; channel < Config::kQkDim; channel += 16) {
      const int panel = channel / kPanelChannels, byte = channel % kPanelChannels * sizeof(Element);
      ptx::Wgmma<Tile::kKeys>::template by_transpose<Element>(
          scores.block[0], q + (QTile::step(0, panel) + byte), k + (KTile::step(0, panel) + byte),
          channel > 0);
    }
    ptx::commit_products();
  }

  // Starts O += P V for this warpgroup's columns, and turns to the next tile's buffer.
  ATTN_DEVICE void issue_pv(Weights& weights) {
    const u32 v_offset =
        (v_is_in_k() ? k_offset_ : kSecondBuffer) + VTile::step(0, first_column() / kPanelChannels);
    const auto v = ptx::SharedOperand::at(address(v_offset), VTile::step(0, 1));
    ptx::hold(weights);
    ptx::hold(output_.block[0]);
    ptx::begin_products();
    ATTN_UNROLL
    for (int n = 0; n < Tile::kKeys / 16; ++n) {
      ptx::Wgmma<kColumns>::template add<Element>(output_.block[0], weights[n],
                                                  v + VTile::step(16 * n, 0));
    }
    ptx::commit_products();
    if (v_is_in_k()) k_offset_ = other_buffer();
  }

  ATTN_DEVICE void await_pv() {
    ptx::wait_for_products<0>();
    ptx::hold(output_.block[0]);
  }

  // The block has met at a barrier since its last P V.
  ATTN_DEVICE void write_output(bool lacked_a_page) {
    RowStats stats[Output::kRows];
    if (is_loader()) {
      Scales<Config>{p_, job_.work}.descale_output(output_);
    } else {
      pipeline_.finish(output_, stats);
      if (Config::kLayout == Layout::paged && lacked_a_page) {
        pipeline_.poison_rows_that_lack_pages(stats, job_.walk);
      }
      ATTN_UNROLL
      for (int r = 0; r < Output::kRows; ++r) mailbox<RowStats>(kWeights, r) = stats[r];
      if constexpr (Config::kBackward) {
        mailbox<Factors>(kFactors) = {pipeline_.last_factor(0), pipeline_.last_factor(1)};
      }
    }
    __syncthreads();
    ATTN_UNROLL
    for (int r = 0; r < Output::kRows; ++r) {
      stats[r] = mailbox<RowStats>(kWeights, r);
      if (Config::kBackward && is_loader()) {
        output_.scale_row(r, mailbox<Factors>(kFactors).of_row[r]);
      }
    }

    const Epilogue<Config, Output> epilogue{p_, job_.work, first_row(), first_column()};
    if (!epilogue.finish(output_, stats)) return;
    store_rows<typename Config::OutElement>(
        output_, {address(warp_ * Staging<Output>::kBytes)}, job_.work.rows - first_row(),
        [&](int i) { return epilogue.locate_row(first_row() + i); });
  }

  const Params& p_;
  const Job& job_;
  const int warp_;
  ScorePipeline pipeline_;
  Output output_;
  // Where in shared memory the present tile's K lies.
  u32 k_offset_ = kFirstBuffer;
};

}  // namespace attn
