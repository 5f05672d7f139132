// The backward pass's step between its products, from S = Q K^T and dP = dO V^T to
//
//   P = exp(S - lse)        dS = P (dP - delta)
//
// through the score modifications, the masks and dropout. It has two halves, so that a kernel can
// take the exponentials while dP is still being multiplied, or in another warp.
#pragma once

#include <attn/core/dropout.cuh>
#include <attn/core/mask.cuh>
#include <attn/core/scores.cuh>

namespace attn {

// The part of dropout's 1 / (1 - p) that P gets before it is rounded: all, if that fits f16.
template <class Config> ATTN_DEVICE float early_gain(const Params& p) {
  return Config::kDropout ? fminf(p.dropout.gain, 32768.f) : 1.f;
}

// The rest of it, for dV.
template <class Config> ATTN_DEVICE float late_gain(const Params& p) {
  return Config::kDropout ? p.dropout.gain / early_gain<Config>(p) : 1.f;
}

// What dS is the gradient of. The bias is added after the softcap, and so escapes its derivative.
enum class GradientOf { scaled_product, bias };

// One warp's tile, whose `Scores` have a row for each query, transposed in registers or not. Only
// a `Boundary` tile is masked, and may reach past the last key; a transposed one also past the last
// query. The steps come in the order below.
template <class Config, class Scores, bool Boundary> class ScoreGradient {
  using ScoreMod = attn::ScoreMod<Config, Scores>;
  static constexpr bool kTransposed = Scores::kRowRun > 1;

 public:
  // A bit for each of a thread's scores.
  using Kept = u32;
  static_assert(Scores::kRows * Scores::kColumns <= 32 || !Config::kDropout);

  // For the tile whose corner is the query `first` and the key `first_key`.
  ATTN_DEVICE ScoreGradient(const Params& p, const Sequence& sequence, Query first, int first_key)
      : p_(p),
        sequence_(sequence),
        first_(first),
        first_key_(first_key),
        score_mod_(
            p, sequence, [&](int r) { return query(r); }, [](int) { return 1.f; }),
        biases_(score_mod_.template load_biases<Boundary>(first_key)) {}

  // The same, for a kernel that has loaded the tile's `biases` itself.
  ATTN_DEVICE ScoreGradient(const Params& p, const Sequence& sequence, Query first, int first_key,
                            const typename ScoreMod::Biases& biases)
      : p_(p),
        sequence_(sequence),
        first_(first),
        first_key_(first_key),
        score_mod_(
            p, sequence, [&](int r) { return query(r); }, [](int) { return 1.f; }),
        biases_(biases) {}

  // The query of a thread's row `r`. One past the end counts as the last.
  ATTN_DEVICE Query query(int r) const {
    const int token = first_.token + Scores::row_of(r);
    return {kTransposed && !Boundary ? token : min(token, sequence_.q.len - 1), first_.head};
  }

  // The factor from a modified score to an exponent of 2.
  ATTN_DEVICE float scale_log2() const { return score_mod_.scale_log2(0); }

  // Modifies and masks `scores`, and returns the derivative of that. Unless `is_mixed`, no sparse
  // mask hides any of them.
  template <GradientOf Of = GradientOf::scaled_product>
  ATTN_DEVICE Scores modify(Scores& scores, bool is_mixed) const {
    Scores slopes;
    score_mod_.softcap(scores);
    for_each_value<Scores>([&](int r, int c) {
      const bool is_capped = Config::kSoftcap && Of == GradientOf::scaled_product;
      slopes.at(r, c) = is_capped ? fmaf(-scores.at(r, c), scores.at(r, c), 1.f) : 1.f;
    });
    score_mod_.add(scores, biases_, first_key_);
    score_mod_.chain_function(slopes, scores, first_key_);
    score_mod_.apply_function(scores, first_key_);
    if constexpr (Boundary) mask(scores, is_mixed);
    return slopes;
  }

  // Turns `scores` into P, and multiplies `slopes` by it. `offset_of(r)` is minus the row's
  // log-sum-exp in base 2.
  template <class OffsetOf>
  ATTN_DEVICE void exponentiate(Scores& scores, Scores& slopes, OffsetOf offset_of) const {
    for_each_value<Scores>([&](int r, int c) {
      const float exponent = fmaf(scores.at(r, c), scale_log2(), offset_of(r));
      // A query past the end has no log-sum-exp to keep its exponents down.
      const float weight = ptx::exp2(Boundary ? ptx::minimum(exponent, 0.f) : exponent);
      scores.at(r, c) = weight;
      // The user's function need have no finite derivative at a hidden key.
      slopes.at(r, c) = Config::kScore && weight == 0.f ? 0.f : slopes.at(r, c) * weight;
    });
  }

  // The weights that the forward pass's dropout kept.
  ATTN_DEVICE Kept draw() const {
    Kept kept = 0;
    if constexpr (Config::kDropout) {
      const u32 stream = u32(sequence_.index) * p_.batch.heads + first_.head;
      draw_dropout<Scores>(p_, stream, first_.token, first_key_,
                           [&](int r, int c, bool is_kept) { kept |= u32(is_kept) << bit(r, c); });
    }
    return kept;
  }

  // The same for a tile whose first key is no multiple of 16, at eight times the cost.
  ATTN_DEVICE Kept draw_one_by_one() const {
    Kept kept = 0;
    if constexpr (Config::kDropout) {
      const u32 stream = u32(sequence_.index) * p_.batch.heads + first_.head;
      const Dropout dropout = dropout_of(p_);
      ATTN_NO_UNROLL
      for (int i = 0; i < Scores::kRows * Scores::kColumns; ++i) {
        const int r = i / Scores::kColumns, c = i % Scores::kColumns;
        kept |= u32(dropout_keeps(dropout, stream, first_.token + Scores::row_of(r),
                                  first_key_ + Scores::column_of(c)))
                << bit(r, c);
      }
    }
    return kept;
  }

  // Applies dropout to P, with `early_gain`.
  ATTN_DEVICE void drop(Scores& weights, Kept kept) const {
    if constexpr (Config::kDropout) {
      for_each_value<Scores>([&](int r, int c) {
        weights.at(r, c) = kept >> bit(r, c) & 1 ? weights.at(r, c) * early_gain<Config>(p_) : 0.f;
      });
    }
  }

  // Turns dP into dS, given the `slopes` that `exponentiate` left.
  template <class DeltaOf> static ATTN_DEVICE void differentiate(const Params& p, Scores& d_scores,
                                                                 Scores& slopes, Kept kept,
                                                                 DeltaOf delta_of) {
    for_each_value<Scores>([&](int r, int c) {
      float& d = d_scores.at(r, c);
      if constexpr (Config::kDropout) d = kept >> bit(r, c) & 1 ? d * p.dropout.gain : 0.f;
      d = (d - delta_of(r)) * slopes.at(r, c);
    });
  }

 private:
  static ATTN_DEVICE constexpr int bit(int r, int c) { return r * Scores::kColumns + c; }

  ATTN_DEVICE void mask(Scores& scores, bool is_mixed) const {
    const auto query_of = [&](int r) { return query(r); };
    Mask<Config::kMask>{p_.scoring, sequence_}.apply(scores, query_of, first_key_);
    if constexpr (kSparse<Config>) {
      if (is_mixed) SparseMask<Config>{p_, sequence_}.apply(scores, query_of, first_key_);
    }
    if constexpr (kTransposed && Config::kScore) {
      // The user's function may make anything of the zeros that stand for queries past the end.
      for_each_value<Scores>([&](int r, int c) {
        if (first_.token + Scores::row_of(r) < sequence_.q.len) return;
        scores.at(r, c) = ptx::negative_infinity();
      });
    }
  }

  const Params& p_;
  const Sequence& sequence_;
  const Query first_;
  const int first_key_;
  const ScoreMod score_mod_;
  const typename ScoreMod::Biases biases_;
};

}  // namespace attn
