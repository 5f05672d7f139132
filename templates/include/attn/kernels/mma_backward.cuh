// The backward pass on `mma.sync`: the gradients of Q, K and V, with the same bits in every run.
//
// With P recomputed from the log-sum-exp, dP = dO V^T and dS = P (dP - delta):
//
//   dQ = scale dS K        dK = scale dS^T Q        dV = P^T dO
//
// For dQ a block owns a tile of queries and streams the keys. For dK and dV it owns a tile of keys
// and streams the queries of every head that shares them, with all products transposed. The two are
// one kernel with the sides exchanged. Scores are thus computed twice, but every sum stays in one
// thread's registers: there are no atomics, and no order to vary.
//
// Where a log-sum-exp is too large for f32 to give P, the block for dQ first sums that row's
// weights again, and leaves a base to subtract from its scores. That takes a slower kernel, in
// which a block for dQ starts over. For dK and dV it is a launch of its own, which overwrites the
// keys concerned: the usual kernel has no register to spare for the choice.
#pragma once

#include <attn/core/score_gradient.cuh>
#include <attn/core/walk.cuh>
#include <attn/kernels/backward_rows.cuh>
#include <attn/kernels/mma_tiles.cuh>

namespace attn {

enum class Gradient { q, k, v, k_and_v };

// The kernel for the gradient `Of`. With `Refines`, it is the slower one that subtracts bases.
template <class Config, class Tile, Gradient Of, bool Refines = false> class MmaBackward {
  template <class, class, Gradient, bool> friend class MmaBackward;
  using Element = typename Config::Element;
  static constexpr bool kOwnsKeys = Of != Gradient::q;
  static constexpr Axis kOwned = kOwnsKeys ? Axis::keys : Axis::queries;
  static constexpr bool kWalksByHead = kOwnsKeys && kSparse<Config>;
  // Whether it makes a gradient as wide as Q and K, and one as wide as V.
  static constexpr bool kMakesQk = Of != Gradient::v;
  static constexpr bool kMakesV = Of == Gradient::v || Of == Gradient::k_and_v;

  static constexpr int kWarps = Tile::kThreads / kWarpSize;
  static constexpr int kWarpRows = Tile::kRows / kWarps;
  static constexpr int kStreamed = Tile::kKeys;

  // Either side has a tile of Q or K, followed by one of dO or V.
  static constexpr int kQkBytes = Config::kQkDim * sizeof(Element);
  static constexpr int kVBytes = Config::kVDim * sizeof(Element);
  static constexpr int kPanel = panel_for(larger(kQkBytes, kVBytes));
  template <int Rows> using QkTile = SharedTile<Rows, kQkBytes, kPanel>;
  template <int Rows> using VTile = SharedTile<Rows, kVBytes, kPanel>;
  static constexpr int kOwnedBytes = QkTile<Tile::kRows>::kBytes + VTile<Tile::kRows>::kBytes;
  static constexpr int kTermsOffset = QkTile<kStreamed>::kBytes + VTile<kStreamed>::kBytes;
  // The terms take a whole number of 128-byte lines, so the second stage is swizzled like the
  // first.
  static constexpr int kStageBytes = kTermsOffset + kStreamed * sizeof(RowTerms);

  using Product = Accumulator<kWarpRows, kStreamed>;
  // The view of a product that has a row for each query, whichever side the block owns.
  using Scores = If<kOwnsKeys, Transposed<Product>, Product>;
  using ScoreMod = attn::ScoreMod<Config, Scores>;
  using Mask = attn::Mask<Config::kMask>;
  using Walk =
      decltype(walk_backward<Config, kOwned, Tile::kRows, kStreamed>(Params{}, Work{}, 0, {}, {}));
  using Cursor = typename Walk::Cursor;
  using QkGradient = Accumulator<kWarpRows, Config::kQkDim>;
  using VGradient = Accumulator<kWarpRows, Config::kVDim>;

  // The owned tiles stay in registers as far as the sums leave room, and are otherwise read for
  // every streamed tile. `per_thread` is the registers that a warp's rows take for so many bytes.
  static __host__ __device__ constexpr int per_thread(int bytes) {
    return kWarpRows * round_up(bytes, 32) / 128;
  }
  static constexpr int kSpareRegisters =
      (Config::kBias || Config::kAlibi || Config::kDropout || Config::kScore || kSparse<Config>
           ? 160
           : 192) -
      per_thread(2 * (kMakesQk * kQkBytes + kMakesV * kVBytes) + 4 * (1 + kMakesQk) * kStreamed);
  static constexpr bool kHoldsQk = !Refines && per_thread(kQkBytes) <= kSpareRegisters;
  static constexpr bool kHoldsV =
      kHoldsQk && kMakesQk && per_thread(kQkBytes) + per_thread(kVBytes) <= kSpareRegisters;
  template <int Dim> using Fragments = u32[divide_up(Dim, 16)][kWarpRows / 16][4];

 public:
  static constexpr int kSharedBytes = kOwnedBytes + 2 * kStageBytes;

  static ATTN_DEVICE void run(const Params& p, const BackwardParams& b) {
    const Work work = Work::longest_first<Config, kOwned>(blockIdx.x, p);
    if (work.rows == 0) return;
    MmaBackward kernel(p, b, work);
    if (work.sequence.valid) {
      if (__builtin_expect(kernel.differentiate(), true)) return;
      if constexpr (!kOwnsKeys) MmaBackward<Config, Tile, Of, true>(p, b, work).differentiate();
    } else if (!Refines && work.first_row == 0) {
      if (kMakesQk)
        fill_rows_with_nan<Element, Config::kQkDim>(work.rows, kernel.rows_of(kernel.d_qk()));
      if (kMakesV) fill_rows_with_nan<Element, Config::kVDim>(work.rows, kernel.rows_of(b.d_v));
    }
  }

 private:
  ATTN_DEVICE MmaBackward(const Params& p, const BackwardParams& b, const Work& work)
      : p_(p),
        b_(b),
        work_(work),
        warp_(ptx::warp()),
        owned_({ptx::dynamic_shared_base()}, warp_ * kWarpRows),
        by_column_({stages()}),
        by_depth_({stages()}) {}

  static ATTN_DEVICE u32 stages() { return ptx::dynamic_shared_base() + kOwnedBytes; }
  ATTN_DEVICE int first_row() const { return work_.first_row + warp_ * kWarpRows; }
  ATTN_DEVICE Mask mask() const { return {p_.scoring, work_.sequence}; }
  ATTN_DEVICE const Tensor& d_qk() const { return kOwnsKeys ? b_.d_k : b_.d_q; }

  // Finds rows of the owned side, counted from `first`.
  ATTN_DEVICE auto rows_of(const Tensor& t, int first = 0) const {
    return [&, first](int row) {
      return kOwnsKeys ? work_.sequence.locate_key(t, work_.first_head, first + row)
                       : work_.sequence.locate_query(t, {first + row, work_.first_head});
    };
  }

  // The keys that an owned query sees, or the queries that see an owned key.
  ATTN_DEVICE Range visible_range(int row) const {
    row = min(row, work_.rows - 1);
    return kOwnsKeys ? mask().queries_of(row) : mask().keys_of(row);
  }

  // The query heads that the block goes through, and its walk for number `i` of them.
  ATTN_DEVICE int heads() const { return kOwnsKeys ? p_.batch.group.value : 1; }
  ATTN_DEVICE Walk walk_of(int i) const {
    const Range first = visible_range(work_.first_row);
    const Range last = visible_range(work_.first_row + Tile::kRows - 1);
    return walk_backward<Config, kOwned, Tile::kRows, kStreamed>(
        p_, work_, work_.first_head * heads() + i, first, last);
  }

  template <class QueryOf>
  ATTN_DEVICE void apply_masks(Scores& scores, QueryOf query_of, int key, bool is_mixed) const {
    mask().apply(scores, query_of, key);
    if constexpr (kSparse<Config>) {
      if (is_mixed) SparseMask<Config>{p_, work_.sequence}.apply(scores, query_of, key);
    }
  }

  // Computes and stores the block's gradients. Returns false, with nothing stored, if it has met
  // terms that must be refined.
  ATTN_DEVICE bool differentiate() {
    d_qk_.fill(0.f);
    d_v_.fill(0.f);
    const Walk walk = walk_of(0);
    bool is_idle = walk.is_empty();
    if constexpr (kWalksByHead) {
      ATTN_NO_UNROLL
      for (int i = 1; i < heads(); ++i) is_idle &= walk_of(i).is_empty();
    }
    if (kOwnsKeys && Refines && (is_idle || !meets_bases())) return true;
    if (!is_idle) {
      load_owned();
      if constexpr (Refines && !kOwnsKeys) refine_terms(walk);
      ATTN_NO_UNROLL
      for (int i = 0; i < heads(); ++i) {
        const int head = work_.first_head * heads() + i;
        const auto take = [&](auto boundary, int first, bool is_mixed, u32 stage) {
          backward_tile<decltype(boundary)::kValue>(head, first, is_mixed, stage);
        };
        const Walk own = kWalksByHead ? walk_of(i) : walk;
        if (kWalksByHead && own.is_empty()) continue;
        if (!stream(own, head, take)) return false;
      }
    }
    if constexpr (kMakesQk) store(d_qk_, p_.scoring.scale, d_qk());
    if constexpr (kMakesV) store(d_v_, late_gain<Config>(p_), b_.d_v);
    return true;
  }

  ATTN_DEVICE void load_owned() {
    const QkTile<Tile::kRows> qk{ptx::dynamic_shared_base()};
    const int rows = work_.rows - work_.first_row;
    TileCopier<QkTile<Tile::kRows>, Tile::kThreads>(qk).gather(
        rows, rows_of(kOwnsKeys ? p_.k : p_.q, work_.first_row));
    if constexpr (kMakesQk) {
      TileCopier<VTile<Tile::kRows>, Tile::kThreads>({qk.base + qk.kBytes})
          .gather(rows, rows_of(kOwnsKeys ? p_.v : b_.d_out, work_.first_row));
    }
    if constexpr (!kOwnsKeys) {
      ATTN_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        own_terms_[r] =
            ptx::read_coherently<RowTerms>(work_.sequence.locate_query(b_.terms, own_query(r)));
      }
    }
  }

  ATTN_DEVICE Query own_query(int r) const {
    return work_.query(p_, first_row() + Scores::row_of(r));
  }

  // Whether the kernel for dQ, which runs first, has refined any head that shares the owned keys.
  ATTN_DEVICE bool meets_bases() const {
    const int heads = p_.batch.group.value;
    bool found = false;
    ATTN_NO_UNROLL
    for (int i = ptx::lane(); i < heads; i += kWarpSize) {
      found |=
          ptx::read<HasBases>(locate_has_bases(b_, work_.sequence, work_.first_head * heads + i));
    }
    return ptx::any_lane(found);
  }

  ATTN_DEVICE bool has_coarse_terms() const {
    bool found = false;
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) found |= own_terms_[r].template is_coarse<Config>();
    return found;
  }

  // Sums the weights of the owned queries, and mends those of their terms that are coarse.
  ATTN_DEVICE void refine_terms(const Walk walk) {
    const auto query_of = [&](int r) { return own_query(r); };
    const ScoreMod score_mod(p_, work_.sequence, query_of, [](int) { return 1.f; });
    OnlineSoftmax<Config, Scores> softmax(score_mod.scale_log2(0));
    stream(walk, work_.first_head, [&](auto, int key, bool is_mixed, u32 stage) {
      Scores scores;
      multiply_sides<Config::kQkDim, kHoldsQk>(scores, own_qk_, 0, stage);
      score_mod.softcap(scores);
      score_mod.add(scores, score_mod.template load_biases<true>(key), key);
      score_mod.apply_function(scores, key);
      apply_masks(scores, query_of, key, is_mixed);
      softmax.update(scores, [](int, float) {});
    });
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const float base = refine<Config>(own_terms_[r], softmax, r, p_, work_.first_head);
      if (Scores::column_of(0) != 0 || first_row() + Scores::row_of(r) >= work_.rows) continue;
      ptx::write(work_.sequence.locate_query(b_.terms, own_query(r)), own_terms_[r]);
      ptx::write<RowBase>(work_.sequence.locate_query(b_.bases, own_query(r)), base);
    }
    if (threadIdx.x == 0) {
      ptx::write<HasBases>(locate_has_bases(b_, work_.sequence, work_.first_head), 1);
    }
  }

  // Goes through the other side for one query head, with the next tile arriving meanwhile. Calls
  // `take(Flag<is a boundary tile>, first position, is mixed, stage)` for each tile that this warp
  // needs. Returns false, before the first tile, if the owned queries have terms that must be
  // refined.
  template <class Take> ATTN_DEVICE bool stream(const Walk& walk, int head, Take take) {
    const auto start_of = [&](const Tensor& t) {
      const int first = Walk::start_of(walk.first());
      return kOwnsKeys ? work_.sequence.locate_query(t, {first, head})
                       : work_.sequence.locate_key(t, work_.kv_head(p_), first);
    };
    const Tensor &qk = kOwnsKeys ? p_.q : p_.k, &v = kOwnsKeys ? b_.d_out : p_.v;
    TileLoader<QkTile<kStreamed>, Tile::kThreads> qk_loader({stages()}, start_of(qk),
                                                            qk.token_stride);
    TileLoader<VTile<kStreamed>, Tile::kThreads> v_loader({stages() + QkTile<kStreamed>::kBytes},
                                                          start_of(v), v.token_stride);
    const u8* terms = work_.sequence.locate_query(b_.terms, {int(threadIdx.x), head});
    // A query past the end becomes zeros throughout, and so adds nothing.
    const auto fetch = [&](int first, u32 stage) {
      const int rows = walk.end() - first;
      qk_loader.template fetch<true>(rows, stage);
      v_loader.template fetch<true>(rows, stage);
      if (kOwnsKeys && threadIdx.x < kStreamed) {
        ptx::copy_pair_async_or_zero(
            stages() + stage + kTermsOffset + threadIdx.x * sizeof(RowTerms),
            terms + i64(first) * sizeof(RowTerms), int(threadIdx.x) < rows);
      }
      ptx::commit_copies();
    };

    u32 stage = 0;
    fetch(Walk::start_of(walk.first()), stage);
    if constexpr (kOwnsKeys || Refines) {
      await_tiles();
    } else {
      ptx::wait_for_copies();
      if (__syncthreads_or(has_coarse_terms())) return false;
    }
    if constexpr (kHoldsQk) hold<Config::kQkDim>(own_qk_, 0);
    if constexpr (kHoldsV) hold<Config::kVDim>(own_v_, QkTile<Tile::kRows>::kBytes);
    const auto visit = [&](auto boundary, Cursor tile) {
      const Cursor next = walk.next(tile);
      qk_loader.skip(walk.gap_before(next));
      v_loader.skip(walk.gap_before(next));
      fetch(Walk::start_of(next), kStageBytes - stage);
      const int first = Walk::start_of(tile);
      if (!decltype(boundary)::kValue || has_work(first))
        take(boundary, first, walk.is_mixed(tile), stage);
      await_tiles();
      stage = kStageBytes - stage;
    };
    if constexpr (Refines) {
      for_each_masked(walk, visit);
    } else {
      walk.for_each(visit);
    }
    return true;
  }

  ATTN_DEVICE bool has_work(int first) const {
    return first_row() < work_.rows && first < visible_range(first_row() + kWarpRows - 1).end &&
           first + kStreamed > visible_range(first_row()).begin;
  }

  // One step of the main loop, for the streamed tile that begins at position `first`.
  template <bool Boundary>
  ATTN_DEVICE void backward_tile(int head, int first, bool is_mixed, u32 stage) {
    const ScoreGradient<Config, Scores, Boundary> step(p_, work_.sequence,
                                                       {kOwnsKeys ? first : first_row(), head},
                                                       kOwnsKeys ? first_row() : first);

    // 1. S = Q K^T and dP = dO V^T.
    Scores scores, d_scores;
    multiply_sides<Config::kQkDim, kHoldsQk>(scores, own_qk_, 0, stage);
    if constexpr (kMakesQk) {
      multiply_sides<Config::kVDim, kHoldsV>(d_scores, own_v_, QkTile<Tile::kRows>::kBytes,
                                             stage + QkTile<kStreamed>::kBytes);
    }

    // 2. P = exp(S - lse) and dS = P (dP - delta).
    const auto kept = step.draw();
    RowTerms terms[Scores::kRows];
    read_terms(terms, stage);
    Scores slopes = step.modify(scores, is_mixed);
    if constexpr (Refines) subtract_bases(scores, [&](int r) { return step.query(r); });
    step.exponentiate(scores, slopes, [&](int r) { return terms[r].offset; });
    step.drop(scores, kept);
    if constexpr (kMakesQk) {
      step.differentiate(p_, d_scores, slopes, kept, [&](int r) { return terms[r].delta; });
    }

    // 3. dV += P^T dO, and either dK += dS^T Q or dQ += dS K.
    if constexpr (kMakesV) accumulate(d_v_, scores, stage + QkTile<kStreamed>::kBytes);
    if constexpr (kMakesQk) accumulate(d_qk_, d_scores, stage);
  }

  template <class QueryOf> ATTN_DEVICE void subtract_bases(Scores& scores, QueryOf query_of) const {
    for_each_value<Scores>([&](int r, int c) {
      scores.at(r, c) -=
          ptx::read_coherently<RowBase>(work_.sequence.locate_query(b_.bases, query_of(r)));
    });
  }

  ATTN_DEVICE void read_terms(RowTerms (&terms)[Scores::kRows], u32 stage) const {
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; r += 2) {
      if constexpr (kOwnsKeys) {
        const Chunk pair = ptx::load_shared_chunk(stages() + stage + kTermsOffset +
                                                  Scores::row_of(r) * sizeof(RowTerms));
        terms[r] = {__uint_as_float(pair.word[0]), __uint_as_float(pair.word[1])};
        terms[r + 1] = {__uint_as_float(pair.word[2]), __uint_as_float(pair.word[3])};
      } else {
        terms[r] = own_terms_[r];
        terms[r + 1] = own_terms_[r + 1];
      }
    }
  }

  // Reads fragments of the owned tile at `offset` into registers.
  template <int Dim> ATTN_DEVICE void hold(Fragments<Dim>& owned, u32 offset, int first = 0,
                                           int count = divide_up(Dim, 16)) const {
    ATTN_UNROLL
    for (int d = first; d < first + count; ++d) {
      ATTN_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) owned_.read(owned[d][m], m, d, offset);
    }
  }

  // Sets `result` to the owned tile times the transpose of the streamed one: S or dP, or their
  // transposes.
  template <int Dim, bool IsHeld>
  ATTN_DEVICE void multiply_sides(Product& result, Fragments<Dim>& owned, u32 owned_offset,
                                  u32 streamed_offset) const {
    result.fill(0.f);
    ATTN_UNROLL
    for (int d = 0; d < divide_up(Dim, 16); ++d) {
      if constexpr (!IsHeld) hold<Dim>(owned, owned_offset, d, 1);
      ATTN_UNROLL
      for (int n = 0; n < kStreamed / 16; ++n) {
        u32 right[4];
        by_column_.read(right, n, d, streamed_offset);
        multiply_blocks<Element>(result, n, owned[d], right);
      }
    }
  }

  // Adds `weights` times the streamed tile at `offset` to `result`.
  template <class Result>
  ATTN_DEVICE void accumulate(Result& result, const Product& weights, u32 offset) const {
    ATTN_UNROLL
    for (int n = 0; n < kStreamed / 16; ++n) {
      u32 left[kWarpRows / 16][4], right[4];
      ATTN_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) weights.template to_operand<Element>(left[m], m, n);
      ATTN_UNROLL
      for (int d = 0; d < divide_up(Result::kWidth, 16); ++d) {
        by_depth_.read(right, n, d, offset);
        multiply_blocks<Element>(result, d, left, right);
      }
    }
  }

  // Stores `result` x `factor`. It passes through this warp's share of the owned tiles' memory,
  // which nothing reads any more.
  template <class Result>
  ATTN_DEVICE void store(Result& result, float factor, const Tensor& to) const {
    static_assert(Staging<Result>::kBytes <= kOwnedBytes / kWarps);
    for_each_value<Result>([&](int r, int c) { result.at(r, c) *= factor; });
    store_rows<Element>(result, {ptx::dynamic_shared_base() + warp_ * (kOwnedBytes / kWarps)},
                        work_.rows - first_row(), rows_of(to, first_row()));
    __syncwarp();
  }

  const Params& p_;
  const BackwardParams& b_;
  const Work& work_;
  const int warp_;
  // A tile of V has the steps of one of K, so these read both.
  const BlockReader<QkTile<Tile::kRows>, Operand::left> owned_;
  const BlockReader<QkTile<kStreamed>, Operand::right_by_column> by_column_;
  const BlockReader<QkTile<kStreamed>, Operand::right_by_depth> by_depth_;
  Fragments<Config::kQkDim> own_qk_;
  Fragments<Config::kVDim> own_v_;
  RowTerms own_terms_[Scores::kRows];
  QkGradient d_qk_;
  VGradient d_v_;
};

// The kernel for dK and dV. Where a warp's registers cannot hold both, the grid's z chooses one.
template <class Config, class Tile, bool Refines = false> struct KeyGradients {
  template <Gradient Of> using Kernel = MmaBackward<Config, Tile, Of, Refines>;
  static constexpr int kSharedBytes = Kernel<Gradient::k>::kSharedBytes;

  static ATTN_DEVICE void run(const Params& p, const BackwardParams& b) {
    if constexpr (Tile::kColumnBlocks == 1) {
      Kernel<Gradient::k_and_v>::run(p, b);
    } else if (blockIdx.z == 0) {
      Kernel<Gradient::k>::run(p, b);
    } else {
      Kernel<Gradient::v>::run(p, b);
    }
  }
};

}  // namespace attn
