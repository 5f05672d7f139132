// The backward pass on `mma.sync`. With P recomputed from the log-sum-exp, dP = dO V^T and
// dS = P (dP - delta):
//
//   dQ = scale dS K        dK = scale dS^T Q        dV = P^T dO
//
// With `deterministic`, one launch owns the queries and another the keys. S and dP are thus
// computed twice, but every sum stays in one thread's registers, and has no order to vary. Without
// it the second launch also adds to dQ by atomics, as in FlashAttention-2, and the first is spared.
//
// Where a log-sum-exp is too large for f32 to give P, those launches give wrong gradients, and two
// slower ones overwrite them, in every family with tensor cores. The one for dQ sums that row's
// weights again, and leaves a base to subtract from its scores.
#pragma once

#include <attn/kernels/backward_block.cuh>
#include <attn/kernels/mma_query_sums.cuh>
#include <attn/kernels/mma_slices.cuh>

namespace attn {

// With `Refines`, this is a slow kernel, whose blocks end at once unless they have such rows.
template <class Config, class Tile, Axis Owned, bool Refines> class MmaBackward {
  using Element = typename Config::Element;
  using Block = BackwardBlock<Config, Tile, Owned, Refines>;
  using Walk = typename Block::Walk;
  static constexpr bool kOwnsKeys = Block::kOwnsKeys;

  static constexpr int kWarps = Tile::kThreads / kWarpSize;
  static constexpr int kSlices = Tile::kColumnWarps;
  static constexpr int kWarpRows = Tile::kRows * kSlices / kWarps;
  static constexpr int kStreamed = Tile::kKeys;
  // The channels that one warp takes.
  static constexpr int kQkWidth = slice_of(Config::kQkDim, kSlices);
  static constexpr int kVWidth = slice_of(Config::kVDim, kSlices);

  using Product = Accumulator<kWarpRows, kStreamed>;
  using Scores = typename Block::template ScoresOf<Product>;
  using Partials = PartialProducts<Product, kSlices>;

  // Either side has a tile of Q or K, followed by one of dO or V.
  static constexpr int kPanel = panel_for(larger(Config::kQkDim, Config::kVDim) * sizeof(Element));
  template <int Rows> using QkTile = SharedTile<Rows, Config::kQkDim * sizeof(Element), kPanel>;
  template <int Rows> using VTile = SharedTile<Rows, Config::kVDim * sizeof(Element), kPanel>;
  using DqSums = MmaQuerySums<Config, Tile, QkTile<Tile::kRows>>;
  // What warps pass to one another takes the place of the second owned tile, which is then held in
  // registers.
  static constexpr int kDsBytes = Block::kSumsDq ? DqSums::kBytes : 0;
  static constexpr int kExchangeBytes = kDsBytes + kWarps * Partials::kWarpBytes;
  static constexpr int kSecondOffset = QkTile<Tile::kRows>::kBytes;
  static constexpr int kOwnedBytes =
      kSecondOffset + larger(VTile<Tile::kRows>::kBytes, kExchangeBytes);
  static constexpr int kTermsOffset = QkTile<kStreamed>::kBytes + VTile<kStreamed>::kBytes;
  // The terms take a whole number of 128-byte lines, so the second stage is swizzled like the
  // first.
  static constexpr int kStageBytes = kTermsOffset + kStreamed * sizeof(RowTerms);

  // Otherwise the owned tiles stay in registers as far as the sums leave room, and are read again
  // for every streamed tile if not. `registers` is what a warp's rows take for so many elements.
  static __host__ __device__ constexpr int registers(int elements) {
    return kWarpRows * round_up(elements, 16) / 64;
  }
  static constexpr bool kMustHoldV = kExchangeBytes > 0;
  static constexpr bool kIsHeavy =
      Config::kBias || Config::kAlibi || Config::kDropout || Config::kScore || kSparse<Config>;
  static constexpr int kSpareRegisters =
      (Refines    ? 0
       : kIsHeavy ? 160
                  : 192) -
      (kMustHoldV ? registers(kVWidth) : 0) -
      registers(2 * (kQkWidth + kOwnsKeys * kVWidth) + 4 * kStreamed);
  static constexpr bool kHoldsQk = registers(kQkWidth) <= kSpareRegisters;
  static constexpr bool kHoldsV =
      kMustHoldV || registers(kQkWidth) + registers(kVWidth) <= kSpareRegisters;
  template <int Width> using Fragments = u32[divide_up(Width, 16)][kWarpRows / 16][4];

 public:
  static constexpr int kSharedBytes = kOwnedBytes + 2 * kStageBytes;

  static ATTN_DEVICE void run(const Params& p, const BackwardParams& b) {
    const Block block = Block::of_this(p, b);
    if (block.validate()) MmaBackward(block).differentiate();
  }

 private:
  ATTN_DEVICE explicit MmaBackward(const Block& block)
      : block_(block),
        p_(block.p),
        b_(block.b),
        work_(block.work),
        warp_(ptx::warp()),
        by_column_({stages()}, 0, slice()),
        by_depth_({stages()}, 0, slice()),
        owned_(by_depth_, {ptx::dynamic_shared_base() + QkTile<Tile::kRows>::step(tile_row(), 0)}) {
  }

  static ATTN_DEVICE u32 exchange() { return ptx::dynamic_shared_base() + kSecondOffset; }
  static ATTN_DEVICE u32 stages() { return ptx::dynamic_shared_base() + kOwnedBytes; }
  ATTN_DEVICE int slice() const { return u32(warp_) % kSlices; }
  ATTN_DEVICE int tile_row() const { return u32(warp_) / kSlices * kWarpRows; }
  ATTN_DEVICE int first_row() const { return work_.first_row + tile_row(); }
  ATTN_DEVICE Query own_query(int r) const {
    return work_.query(p_, first_row() + Scores::row_of(r));
  }

  ATTN_DEVICE void differentiate() {
    if constexpr (!kOwnsKeys) {
      ATTN_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        own_terms_[r] = read_terms(b_, work_.sequence, own_query(r));
      }
    }
    const bool is_idle = block_.is_idle();
    if (Refines && (is_idle || !has_coarse_rows())) return;
    d_qk_.fill(0.f);
    d_v_.fill(0.f);
    if (!is_idle) {
      load_owned();
      if constexpr (Refines && !kOwnsKeys) refine_terms();
      block_.for_each_head([&](int head, const Walk& walk) {
        stream(walk, head, [&](auto boundary, int first, bool is_mixed, u32 stage) {
          backward_tile<decltype(boundary)::kValue>(head, first, is_mixed, stage);
        });
      });
    }

    // The results pass through this warp's share of the owned tiles' memory.
    if constexpr (Block::kSumsDq) __syncthreads();
    const u32 staging = ptx::dynamic_shared_base() + warp_ * (kOwnedBytes / kWarps);
    block_.store_d_qk(d_qk_, first_row(), staging, 16 * slice());
    if constexpr (kOwnsKeys) block_.store_d_v(d_v_, first_row(), staging, 16 * slice());
  }

  ATTN_DEVICE void load_owned() {
    const int rows = work_.rows - work_.first_row;
    TileCopier<QkTile<Tile::kRows>, Tile::kThreads>({ptx::dynamic_shared_base()})
        .gather(rows, block_.rows_of(kOwnsKeys ? p_.k : p_.q, work_.first_row));
    TileCopier<VTile<Tile::kRows>, Tile::kThreads>({exchange()})
        .gather(rows, block_.rows_of(kOwnsKeys ? p_.v : b_.d_out, work_.first_row));
    if constexpr (kMustHoldV) {
      ptx::commit_copies();
      await_tiles();
      hold<kVWidth>(own_v_, kSecondOffset);
    }
  }

  // Whether any owned query has coarse terms; or whether the slow kernel for dQ, which runs first,
  // has found any in a head that shares the owned keys.
  ATTN_DEVICE bool has_coarse_rows() const {
    bool found = false;
    if constexpr (kOwnsKeys) {
      ATTN_NO_UNROLL
      for (int head = block_.heads().begin + ptx::lane(); head < block_.heads().end;
           head += kWarpSize) {
        found |= ptx::read<HasBases>(locate_has_bases(b_, work_.sequence, head));
      }
      return ptx::any_lane(found);
    } else {
      ATTN_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) found |= own_terms_[r].template is_coarse<Config>();
      return __syncthreads_or(found);
    }
  }

  // Sums the weights of the owned queries, and mends those of their terms that are coarse.
  ATTN_DEVICE void refine_terms() {
    const int head = work_.first_head;
    OnlineSoftmax<Config, Scores> softmax(p_.scoring.scale_log2);
    stream(block_.walk_of(head), head, [&](auto, int key, bool is_mixed, u32 stage) {
      Scores scores;
      multiply_sides<kQkWidth, kHoldsQk>(scores, own_qk_, 0, stage);
      Partials::add_up(exchange() + kDsBytes, warp_, scores);
      block_.template step<Product, true>(head, first_row(), key).modify(scores, is_mixed);
      softmax.update(scores, [](int, float) {});
    });
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const float base = refine<Config>(own_terms_[r], softmax, r, p_, head);
      const bool leads = slice() == 0 && Scores::column_of(0) == 0;
      if (!leads || first_row() + Scores::row_of(r) >= work_.rows) continue;
      ptx::write(work_.sequence.locate_query(b_.terms, own_query(r)), own_terms_[r]);
      ptx::write<RowBase>(work_.sequence.locate_query(b_.bases, own_query(r)), base);
    }
    if (threadIdx.x == 0) ptx::write<HasBases>(locate_has_bases(b_, work_.sequence, head), 1);
  }

  // Goes through the other side for one query head, with the next tile arriving meanwhile. Calls
  // `take(Flag<is a boundary tile>, first position, is mixed, stage)` for each tile that this warp
  // needs.
  template <class Take> ATTN_DEVICE void stream(const Walk& walk, int head, Take take) {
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
    await_tiles();
    if constexpr (kHoldsQk) hold<kQkWidth>(own_qk_, 0);
    if constexpr (kHoldsV && !kMustHoldV) hold<kVWidth>(own_v_, kSecondOffset);
    const auto visit = [&](auto boundary, typename Walk::Cursor tile) {
      const auto next = walk.next(tile);
      qk_loader.skip(walk.gap_before(next));
      v_loader.skip(walk.gap_before(next));
      fetch(Walk::start_of(next), kStageBytes - stage);
      const int first = Walk::start_of(tile);
      if (!decltype(boundary)::kValue || has_work(first)) {
        take(boundary, first, walk.is_mixed(tile), stage);
      } else if constexpr (Block::kSumsDq) {
        share(Product{}, stage);
      }
      await_tiles();
      if constexpr (Block::kSumsDq) {
        DqSums::template add<decltype(boundary)::kValue>(b_, work_.sequence, {first, head},
                                                         {ptx::dynamic_shared_base()}, exchange(),
                                                         stage != 0, warp_);
      }
      stage = kStageBytes - stage;
    };
    if constexpr (Refines) {
      for_each_masked(walk, visit);
    } else {
      walk.for_each(visit);
    }
  }

  ATTN_DEVICE bool has_work(int first) const {
    return first_row() < work_.rows &&
           first < block_.visible_range(first_row() + kWarpRows - 1).end &&
           first + kStreamed > block_.visible_range(first_row()).begin;
  }

  // One step of the main loop, for the streamed tile that begins at position `first`.
  template <bool Boundary>
  ATTN_DEVICE void backward_tile(int head, int first, bool is_mixed, u32 stage) {
    const auto step = block_.template step<Product, Boundary>(head, first_row(), first);

    // 1. S = Q K^T and dP = dO V^T.
    Scores scores, d_scores;
    multiply_sides<kQkWidth, kHoldsQk>(scores, own_qk_, 0, stage);
    multiply_sides<kVWidth, kHoldsV>(d_scores, own_v_, kSecondOffset,
                                     stage + QkTile<kStreamed>::kBytes);
    Partials::add_up(exchange() + kDsBytes, warp_, scores, d_scores);

    // 2. P = exp(S - lse) and dS = P (dP - delta).
    const auto kept = step.draw();
    RowTerms terms[Scores::kRows];
    find_terms(terms, stage);
    Scores slopes = step.modify(scores, is_mixed);
    if constexpr (Refines)
      subtract_bases(scores, b_, work_.sequence, [&](int r) { return step.query(r); });
    step.exponentiate(scores, slopes, [&](int r) { return terms[r].offset; });
    step.drop(scores, kept);
    step.differentiate(p_, d_scores, slopes, kept, [&](int r) { return terms[r].delta; });

    // 3. dV += P^T dO, and either dK += dS^T Q or dQ += dS K.
    if constexpr (Block::kSumsDq) share(d_scores, stage);
    if constexpr (kOwnsKeys) accumulate(d_v_, scores, stage + QkTile<kStreamed>::kBytes);
    accumulate(d_qk_, d_scores, stage);
  }

  ATTN_DEVICE void share(const Product& d_scores, u32 stage) const {
    if (slice() == 0) DqSums::share(d_scores, exchange(), stage != 0, tile_row());
  }

  ATTN_DEVICE void find_terms(RowTerms (&terms)[Scores::kRows], u32 stage) const {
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
  template <int Width> ATTN_DEVICE void hold(Fragments<Width>& owned, u32 offset, int first = 0,
                                             int count = divide_up(Width, 16)) const {
    ATTN_UNROLL
    for (int d = first; d < first + count; ++d) {
      ATTN_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) owned_.read(owned[d][m], m, d, offset);
    }
  }

  // Sets `result` to the owned tile times the transpose of the streamed one: S or dP, or their
  // transposes.
  template <int Width, bool IsHeld>
  ATTN_DEVICE void multiply_sides(Product& result, Fragments<Width>& owned, u32 owned_offset,
                                  u32 streamed_offset) const {
    result.fill(0.f);
    ATTN_UNROLL
    for (int d = 0; d < divide_up(Width, 16); ++d) {
      if constexpr (!IsHeld) hold<Width>(owned, owned_offset, d, 1);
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

  const Block& block_;
  const Params& p_;
  const BackwardParams& b_;
  const Work& work_;
  const int warp_;
  // A tile of V has the steps of one of K, so these read both.
  const BlockReader<QkTile<kStreamed>, Operand::right_by_column, kSlices> by_column_;
  const BlockReader<QkTile<kStreamed>, Operand::right_by_depth, kSlices> by_depth_;
  const BlockReader<QkTile<Tile::kRows>, Operand::left, kSlices> owned_;
  Fragments<kQkWidth> own_qk_;
  Fragments<kVWidth> own_v_;
  RowTerms own_terms_[Scores::kRows];
  SlicedSums<kWarpRows, Config::kQkDim, kSlices> d_qk_;
  SlicedSums<kWarpRows, Config::kVDim, kSlices> d_v_;
};

}  // namespace attn
