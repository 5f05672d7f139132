// A consumer warpgroup of the backward pass on `wgmma`. `mma_backward.cuh` has the formulas.
//
// The exponentials fall under the product for dP, and dS under that for dV. The other consumer's
// products fill the gaps that are left.
#pragma once

#include <attn/kernels/wgmma_query_sums.cuh>

namespace attn {

// What a consumer computes: everything for its own rows, or one half for rows that both have.
enum class Takes { all, p_and_d_v, d_s_and_d_k };

template <class Config, class Tile, Axis Owned, Takes Share> class GradientConsumer {
  using Element = typename Config::Element;
  using Block = BackwardBlock<Config, Tile, Owned>;
  using Rings = BackwardRings<Config, Tile, Owned>;
  using Walk = typename Block::Walk;
  static constexpr bool kOwnsKeys = Block::kOwnsKeys;
  static constexpr bool kMakesP = Share != Takes::d_s_and_d_k;
  static constexpr bool kMakesDs = Share != Takes::p_and_d_v;
  static constexpr bool kMakesDv = kOwnsKeys && kMakesP;
  static constexpr int kStreamed = Tile::kKeys;
  static_assert(!Config::kDropout);

  using Product = Accumulator<16, kStreamed>;
  using Operand = u32[kStreamed / 16][4];
  // Scores are worked on in strips, so that what the options keep for each lives briefly. A bias
  // is better loaded all at once, where there is room.
  static constexpr int kStripWidth =
      Config::kBias && Config::kQkDim <= 64 && kStreamed <= 64 ? kStreamed : 16;
  using Strip = Accumulator<16, kStripWidth>;
  using Scores = typename Block::template ScoresOf<Strip>;

  // Consumers with rows of their own halve dQ's product by its queries or its channels; or by its
  // keys, which doubles the additions, if there are only 64 of each. Otherwise the first takes two
  // panels of the channels, and the second the rest.
  static constexpr int kPanels = Rings::OwnQkTile::kPanels;
  static constexpr bool kHalvesKeys = kStreamed == 64 && kPanels == 1;
  using DqSums = WgmmaQuerySums<Config, Tile,
                                64 * (Share == Takes::all ? 1
                                      : kMakesP           ? 2
                                                          : kPanels - 2),
                                Tile::kRows / (1 + kHalvesKeys)>;
  static_assert(!Block::kSumsDq || kStreamed == 64 || (kStreamed == 128 && kPanels == 1));

 public:
  ATTN_DEVICE GradientConsumer(const Block& block, int warp) : block_(block), warp_(warp) {}

  ATTN_DEVICE void run() {
    if constexpr (!kOwnsKeys) {
      const Work& work = block_.work;
      ATTN_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        const Query query = work.query(block_.p, first_row() + Scores::row_of(r));
        const auto terms = Run<float, 2>::load(work.sequence.locate_query(block_.b.terms, query));
        own_terms_[r] = {terms[0], terms[1]};
      }
    }
    d_qk_.fill(0.f);
    d_v_.fill(0.f);
    if (!block_.is_idle()) {
      rings_.own_qk.acquire();
      rings_.own_v.acquire();
      block_.for_each_head([&](int head, const Walk& walk) {
        walk.for_each([&](auto boundary, auto tile) {
          backward_tile<decltype(boundary)::kValue>(head, Walk::start_of(tile),
                                                    walk.is_mixed(tile));
        });
      });
    }

    // The results take the place of the owned tiles, once every warp has finished with those.
    Rings::sync_consumers();
    const auto staging = [&](auto tile) {
      return tile.base + tile.step(tile_row(), 0) * tile.kPanels;
    };
    if constexpr (kMakesDs)
      block_.store_d_qk(d_qk_, first_row(), staging(rings_.own_qk.acquired()));
    if constexpr (kMakesDv) block_.store_d_v(d_v_, first_row(), staging(rings_.own_v.acquired()));
    if constexpr (Block::kSumsDq) DqSums::finish();
  }

 private:
  ATTN_DEVICE int index() const { return u32(warp_) / kWarpgroupWarps; }
  ATTN_DEVICE int tile_row() const { return 16 * (u32(warp_) % (Tile::kRows / 16)); }
  ATTN_DEVICE int first_row() const { return block_.work.first_row + tile_row(); }

  // One step of the main loop, for the streamed tile that begins at position `first`.
  template <bool Boundary> ATTN_DEVICE void backward_tile(int head, int first, bool is_mixed) {
    Product scores, d_scores;
    Operand weights, d_weights;
    if constexpr (kMakesP) multiply_sides(scores, rings_.own_qk.acquired(), rings_.qk.acquire());
    if constexpr (kMakesDs) multiply_sides(d_scores, rings_.own_v.acquired(), rings_.v.acquire());
    if constexpr (kOwnsKeys) rings_.terms.acquire();

    // Each stage is freed as soon as the last product that reads it is known to have ended.
    const auto release = [](auto& ring) { ring.release(ptx::lane() == 0); };
    if constexpr (kMakesP) weigh<Boundary>(scores, weights, head, first, is_mixed);
    if constexpr (!kMakesDs) release(rings_.qk);
    if constexpr (kMakesDv) {
      accumulate(d_v_, weights, kMakesDs ? rings_.v.acquired() : rings_.v.acquire());
    }
    if constexpr (Share != Takes::all) pass_slopes(scores);
    if constexpr (kMakesDs) {
      ptx::wait_for_products<kMakesDv>();
      ptx::hold(d_scores.block[0]);
      if constexpr (!kMakesDv) release(rings_.v);
      differentiate(d_scores, scores, d_weights);
    }
    if constexpr (kOwnsKeys) {
      __syncwarp();
      release(rings_.terms);
    }

    // dQ comes before dK, and leaves for its sums under that product.
    DqSums d_q;
    if constexpr (Block::kSumsDq) issue_d_q(d_q, d_weights);
    if constexpr (kMakesDs) {
      accumulate(d_qk_, d_weights, kMakesP ? rings_.qk.acquired() : rings_.qk.acquire());
    }
    if constexpr (kMakesDv || Block::kSumsDq) ptx::wait_for_products<kMakesDs>();
    if constexpr (kMakesDv) {
      ptx::hold(d_v_.block[0]);
      release(rings_.v);
    }
    if constexpr (Block::kSumsDq) {
      const int token = first + 64 * d_q_queries() + u32(warp_) % kWarpgroupWarps * 16;
      d_q.add(block_.b, block_.work.sequence, {token, head}, d_q_channels(), warp_);
    }
    if constexpr (kMakesDs) {
      ptx::wait_for_products<0>();
      ptx::hold(d_qk_.block[0]);
      release(rings_.qk);
    }
  }

  // Starts the owned tile times the transpose of the streamed one: S or dP, or their transposes.
  template <class Own, class Streamed>
  ATTN_DEVICE void multiply_sides(Product& result, Own own, Streamed streamed) const {
    if constexpr (Share == Takes::all) own.base += Own::step(kConsumerRows * index(), 0);
    ptx::begin_products();
    for_each_depth(own, streamed, [&](auto left, auto right, bool adds) {
      ptx::Wgmma<kStreamed>::template by_transpose<Element>(result.block[0], left, right, adds);
    });
    ptx::commit_products();
  }

  // Starts adding `weights` times the streamed tile to `sums`.
  template <class Sums, class Streamed>
  static ATTN_DEVICE void accumulate(Sums& sums, Operand& weights, Streamed streamed) {
    const auto right = ptx::SharedOperand::at(streamed.base, Streamed::step(0, 1));
    ptx::hold(weights);
    ptx::hold(sums.block[0]);
    ptx::begin_products();
    ATTN_UNROLL
    for (int n = 0; n < kStreamed / 16; ++n) {
      ptx::Wgmma<Sums::kWidth>::template add<Element>(sums.block[0], weights[n],
                                                      right + Streamed::step(16 * n, 0));
    }
    ptx::commit_products();
  }

  // Waits for S, and replaces it by P times the scores' derivative. P itself goes into `weights`.
  template <bool Boundary>
  ATTN_DEVICE void weigh(Product& scores, Operand& weights, int head, int first, bool is_mixed) {
    ATTN_UNROLL
    for (int at = 0; at < kStreamed; at += kStripWidth) {
      const auto step = block_.template step<Strip, Boundary>(head, first_row(), first + at);
      if (at == 0) {
        ptx::wait_for_products<kMakesDs>();
        ptx::hold(scores.block[0]);
      }
      Scores strip = strip_of(scores, at);
      Scores slopes = step.modify(strip, is_mixed);
      const Terms offsets = read_terms<false>(at);
      step.exponentiate(strip, slopes, [&](int r) { return offsets.of_row[r]; });
      if constexpr (kMakesDv) round(strip, weights, at);
      for_each_value<Strip>(
          [&](int r, int c) { scores.at(r, at / 4 + c) = slopes.Strip::at(r, c); });
    }
    // They must be ready before the wait for dP, or they would not fall under that product.
    ptx::hold(scores.block[0]);
  }

  // Rounds dS into `d_weights`.
  ATTN_DEVICE void differentiate(const Product& d_scores, const Product& slopes,
                                 Operand& d_weights) const {
    ATTN_UNROLL
    for (int at = 0; at < kStreamed; at += kStripWidth) {
      Scores strip = strip_of(d_scores, at), own_slopes = strip_of(slopes, at);
      const Terms deltas = read_terms<true>(at);
      ScoreGradient<Config, Scores, false>::differentiate(block_.p, strip, own_slopes, 0,
                                                          [&](int r) { return deltas.of_row[r]; });
      round(strip, d_weights, at);
    }
  }

  static ATTN_DEVICE Scores strip_of(const Product& whole, int at) {
    Scores strip;
    for_each_value<Strip>([&](int r, int c) { strip.Strip::at(r, c) = whole.at(r, at / 4 + c); });
    return strip;
  }

  static ATTN_DEVICE void round(const Strip& strip, Operand& operand, int at) {
    ATTN_UNROLL
    for (int n = 0; n < kStripWidth / 16; ++n) {
      strip.template to_operand<Element>(operand[at / 16 + n], 0, n);
    }
  }

  struct Terms {
    float of_row[Scores::kRows];
  };

  // The offsets or the deltas of the strip that begins `at`.
  template <bool Deltas> ATTN_DEVICE Terms read_terms(int at) const {
    Terms terms;
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; r += 2) {
      float2 pair;
      if constexpr (kOwnsKeys) {
        pair = ptx::load_shared_pair(rings_.terms.acquired().base +
                                     (Deltas * kStreamed + at + Scores::row_of(r)) * sizeof(float));
      } else {
        pair = Deltas ? float2{own_terms_[r].delta, own_terms_[r + 1].delta}
                      : float2{own_terms_[r].offset, own_terms_[r + 1].offset};
      }
      terms.of_row[r] = pair.x;
      terms.of_row[r + 1] = pair.y;
    }
    return terms;
  }

  // From each thread of the first consumer to the same thread of the second.
  ATTN_DEVICE void pass_slopes(Product& slopes) {
    const u32 own = (kMakesP ? rings_.slopes.claim() : rings_.slopes.acquire()).base +
                    threadIdx.x % ptx::kWarpgroupSize * sizeof(Chunk);
    ATTN_UNROLL
    for (int n = 0; n < kStreamed / 8; ++n) {
      const u32 address = own + n * ptx::kWarpgroupSize * sizeof(Chunk);
      if constexpr (kMakesP) {
        ptx::store_shared(address, chunk_of(slopes.block[0][n]));
      } else {
        const Chunk four = ptx::load_shared_chunk(address);
        ATTN_UNROLL
        for (int i = 0; i < 4; ++i) slopes.block[0][n][i] = __uint_as_float(four.word[i]);
      }
    }
    __syncwarp();
    if constexpr (kMakesP) {
      rings_.slopes.publish(ptx::lane() == 0);
    } else {
      rings_.slopes.release(ptx::lane() == 0);
    }
  }

  // This consumer's part of dQ's tile, as the first panels of dS^T and of K.
  ATTN_DEVICE int d_q_queries() const { return kStreamed > 64 ? index() : 0; }
  ATTN_DEVICE int d_q_channels() const {
    return Share != Takes::all ? 2 * kMakesDs : kPanels > 1 ? index() : 0;
  }

  ATTN_DEVICE void issue_d_q(DqSums& d_q, const Operand& d_weights) {
    const auto tile = Rings::d_scores(d_s_buffer_ ^= 1);
    if constexpr (kMakesDs) DqSums::share(d_weights, tile, tile_row());
    Rings::sync_consumers();
    d_q.issue(tile, d_q_queries(), rings_.own_qk.acquired(), d_q_channels(),
              kHalvesKeys ? kConsumerRows * index() : 0);
  }

  const Block& block_;
  const int warp_;
  Rings rings_;
  u32 d_s_buffer_ = 0;
  RowTerms own_terms_[Scores::kRows];
  Accumulator<16, round_up(Config::kQkDim, 64)> d_qk_;
  Accumulator<16, round_up(Config::kVDim, 64)> d_v_;
};

}  // namespace attn
