// From S = Q K^T to P: the score modifications, the masks, the online softmax and dropout. A
// forward kernel computes the two matrix products, and hands each tile of scores through this in
// between.
#pragma once

#include <attn/core/dropout.cuh>
#include <attn/core/mask.cuh>
#include <attn/core/scales.cuh>
#include <attn/core/scores.cuh>
#include <attn/core/softmax.cuh>

namespace attn {

// The pipeline for the rows of one warp, from `first_row` of the sequence. `Scores` is a view of S,
// as `accumulator.cuh` describes it.
template <class Config, class Scores> class ScorePipeline {
  using Math = Arithmetic<Config>;
  using ScoreMod = attn::ScoreMod<Config, Scores>;
  static constexpr int kRows = Scores::kRows;
  static constexpr int kKeys = Scores::kWidth;
  static constexpr bool kScaled = sizeof(typename Math::Q) == 1;
  // A thread with one whole row evaluates its masks into bits, while Q K^T is under way.
  static constexpr bool kMasksAhead =
      SparseMask<Config>::kIsByElement && Scores::kRowLanes == 1 && kRows == 1;

 public:
  // Whether `softmax` calls `rescale` for every tile, as two-level accumulation needs.
  static constexpr bool kRescalesEveryTile = kScaled && Math::kTwoLevelAccum;
  // Dropout's draws take a tile's rows for consecutive tokens of one head.
  static constexpr bool kAllowsGqaPacking = !Config::kDropout;

  // What a tile needs from global memory beside K and V.
  struct TileInputs {
    typename ScoreMod::Biases biases;
    float key_scale;
    KeyBits<kKeys> shown;
  };

  ATTN_DEVICE ScorePipeline(const Params& p, const Work& work, int first_row)
      : p_(p),
        work_(work),
        first_row_(first_row),
        score_mod_(
            p, work.sequence, [&](int r) { return query(r); },
            // In FP4 the rows of a head have one scale.
            [&](int r) { return Scales<Config>{p, work}.of_scores(query(Math::kFp4 ? 0 : r)); }),
        softmax_(score_mod_.scale_log2(0)) {
    if constexpr (Math::kInt8) {
      static_assert(Scores::kRowLanes == kKeyScalesPerTile && Scores::kColumnRun == 2,
                    "quantising gives one scale to the keys of each lane of a quad");
      key_scales_ = locate_tile(p.k_scale, work.sequence, work.kv_head(p), kKeys, 0) +
                    ptx::lane() % kKeyScalesPerTile * sizeof(float);
    }
  }

  // Starts loading the inputs of the tile at `key`. Ahead of Q K^T, the latency is hidden.
  template <bool Boundary> ATTN_DEVICE TileInputs load_inputs(int key, bool is_mixed = true) const {
    TileInputs inputs{
        score_mod_.template load_biases<Boundary>(key),
        Math::kInt8 ? ptx::read<float>(key_scales_, u32(key) / (kKeys / kKeyScalesPerTile)) : 1.f,
        {}};
    if constexpr (Boundary && kMasksAhead) {
      if (is_mixed) inputs.shown = sparse_mask().template shown_keys<kKeys>(query(0), key);
    }
    return inputs;
  }

  // The address of the bias of this thread's row `r`, for a kernel that fills `TileInputs` itself.
  ATTN_DEVICE const u8* bias_row(int r) const { return score_mod_.bias_row(r); }

  // One step of the online softmax: turns S for the keys from `key` into P, in place. If a row's
  // maximum moves, calls `rescale(row, factor)` for the caller to apply to its O. `is_mixed` is
  // what the walk says of the tile. Every score comes in too high by `zero`, which only int8 uses.
  template <bool Boundary, class Rescale>
  ATTN_DEVICE void softmax(Scores& scores, const TileInputs& inputs, int key, bool is_mixed,
                           Rescale rescale, float zero = 0.f) {
    score_mod_.softcap(scores);
    score_mod_.add(scores, inputs.biases, key);
    score_mod_.apply_function(scores, key);
    const auto query_of = [&](int r) { return query(r); };
    if constexpr (Boundary) mask().apply(scores, query_of, key);
    if constexpr (Boundary && kMasksAhead) {
      if (is_mixed) sparse_mask().apply(scores, query_of, key, inputs.shown);
    } else if constexpr (Boundary && kSparse<Config>) {
      if (is_mixed) sparse_mask().apply(scores, query_of, key);
    }
    if constexpr (kScaled) {
      const auto scale_of = [&](int r) { return score_mod_.scale_log2(r) * inputs.key_scale; };
      softmax_.update(scores, zero, scale_of, rescale);
    } else {
      softmax_.update(scores, rescale);
    }
    if constexpr (Config::kDropout) {
      static_assert(!kAllowsGqaPacking, "a row is taken for a token");
      const u32 stream = u32(work_.sequence.index) * p_.batch.heads + work_.first_head;
      draw_dropout<Scores>(p_, stream, first_row_, key, [&](int r, int c, bool kept) {
        if (!kept) scores.at(r, c) = 0.f;
      });
    }
  }

  // Whether any row of the warp has seen a key so far.
  ATTN_DEVICE bool has_weight() const { return softmax_.has_weight(); }

  // Ends the main loop: gives each row's statistics, brings `output` into their units, and reports
  // the maximum logits.
  template <class Output> ATTN_DEVICE void finish(Output& output, RowStats (&stats)[kRows]) const {
    const Scales<Config> scales{p_, work_};
    scales.descale_output(output);
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      stats[r] = softmax_.finish(r, output);
      float shift = 0.f;
      if constexpr (Math::kSmoothed) {
        shift = scales.shift(query(r));
        // Quantising hides a NaN in Q or K, but the shift has it.
        stats[r] = {stats[r].exponent + shift, fmaf(shift, 0.f, stats[r].sum)};
      }
      if constexpr (Config::kMaxLogit) {
        const float max_logit = (Scores::row_max(softmax_.max_logit(r)) + shift) * ptx::kLn2;
        if (p_.max_logit != 0 && Scores::column_of(0) == 0 && row(r) < work_.rows) {
          ptx::raise_to(reinterpret_cast<float*>(p_.max_logit) + query(r).head, max_logit);
        }
      }
    }
  }

  // What `finish` multiplies row `r` of a 16-bit kernel's output by. It is 1 without `backward`.
  ATTN_DEVICE float last_factor(int r) const { return softmax_.last_factor(r); }

  // Sets a row to NaN if it sees a key of `walk` whose page is not in the KV cache.
  template <class Walk>
  ATTN_DEVICE void poison_rows_that_lack_pages(RowStats (&stats)[kRows], const Walk walk) const {
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Range seen = mask().keys_of(query(r).token);
      const Pages pages{p_.batch, work_.sequence.index};
      const auto lacks_a_page = [&](Range keys) {
        const auto is_shown = [&](int key) { return sparse_mask().shows(query(r), key); };
        return pages.lack_any(max(seen.begin, keys.begin), min(seen.end, keys.end), is_shown);
      };
      if (walk.any_range(lacks_a_page)) stats[r].sum = ptx::not_a_number();
    }
  }

  // Whether the warp has a row within the sequence that sees any key of the tile at `key`.
  ATTN_DEVICE bool sees_any(int key) const {
    const auto keys_of = [&](int row) { return mask().keys_of(work_.query(p_, row).token); };
    return first_row_ < work_.rows && key < keys_of(first_row_ + Scores::kHeight - 1).end &&
           key + kKeys > keys_of(first_row_).begin;
  }

 private:
  ATTN_DEVICE int row(int r) const { return first_row_ + Scores::row_of(r); }
  ATTN_DEVICE Query query(int r) const { return work_.query(p_, row(r)); }
  ATTN_DEVICE Mask<Config::kMask> mask() const { return {p_.scoring, work_.sequence}; }
  ATTN_DEVICE SparseMask<Config> sparse_mask() const { return {p_, work_.sequence}; }

  const Params& p_;
  const Work& work_;
  const int first_row_;
  const ScoreMod score_mod_;
  If<kScaled, ScaledSoftmax<Config, Scores>, OnlineSoftmax<Config, Scores>> softmax_;
  const u8* key_scales_;
};

}  // namespace attn
