// The online softmax of FlashAttention, in base 2. The scale is folded into the FMA before exp2:
// a weight, which is an element of P, is exp2(score x scale + offset), and the offset stands for
// minus the row's running maximum.
//
// `OnlineSoftmax` and `ScaledSoftmax` hold the running maximum and sum of a thread's rows. `update`
// turns S into P. If it moves the offsets, it calls `rescale(row, factor)` for every row; the
// caller must apply that to its O before it adds this tile's P V.
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/core/options.cuh>
#include <attn/core/row_stats.cuh>

namespace attn {

// The highest score among this thread's columns of row `r`.
template <class Scores> ATTN_DEVICE float thread_max(const Scores& scores, int r) {
  float row_max = scores.at(r, 0);
  ATTN_UNROLL
  for (int c = 1; c < Scores::kColumns; ++c) row_max = fmaxf(row_max, scores.at(r, c));
  return row_max;
}

// Replaces each score of row `r` by exp2(score x `scale` + `offset`), and adds those to `sum`.
template <class Scores>
ATTN_DEVICE void exponentiate(Scores& scores, int r, float scale, float offset, float& sum) {
  ATTN_UNROLL
  for (int c = 0; c < Scores::kColumns; ++c) {
    scores.at(r, c) = ptx::exp2(fmaf(scores.at(r, c), scale, offset));
    sum += scores.at(r, c);
  }
}

// Whether any of `sums` is not 0, in any lane of the warp.
template <int Rows> ATTN_DEVICE bool any_is_not_zero(const float (&sums)[Rows]) {
  u32 bits = 0;
  ATTN_UNROLL
  for (int r = 0; r < Rows; ++r) bits |= __float_as_uint(sums[r]);
  return ptx::any_lane(bits != 0);
}

// How one row's scores become exponents of 2: score x `scale` + `offset`. `follow` lowers the
// offset to suit a new maximum, and returns the factor for what was accumulated under the old one.
//
// The offset is rounded, so the maximum's weight is not quite 1. With scores in the thousands that
// can move an output by its last place.
struct RoundedOffset {
  float scale;
  // The first offset suits the lowest finite score. Unlike inf, it can be added to a masked -inf.
  float offset = ptx::kHighest;

  // Rounding up keeps the maximum's weight at 1 or more, so that a sum of 0 can only mean a row
  // without keys.
  //
  // A huge offset must be exact, so its row's scale is rounded up to a power of two. Scores that
  // f32 can still tell apart there differ in weight by 2^4 and more, under either scale.
  ATTN_DEVICE float follow(float row_max, float true_scale) {
    const auto offset_for_max = [&] {
      return fminf(offset, ptx::multiply_rounding_up(-row_max, scale));
    };
    const float lowered = offset_for_max();
    const float factor = ptx::exp2(lowered - offset);
    const float exact_scale =
        __int_as_float((pin(__float_as_uint(true_scale)) + 0x7fffff) & 0x7f800000);
    scale = fabsf(lowered) < kHugeExponent ? true_scale : exact_scale;
    offset = offset_for_max();
    return factor;
  }

  // The exponent of 2 that a weight of 1 stands for, which is the unit of the row's sum and O.
  ATTN_DEVICE Exponent unit(float true_scale) const {
    return {-offset * (scale == true_scale ? 1.f : true_scale * ptx::reciprocal(scale)), 0.f};
  }
};

// Takes the place of `RoundedOffset` in training, where gradients multiply an output's error by K.
// An exponent is (score - `base`) x `scale` + `offset`. A large maximum becomes the base, which
// leaves no offset to round and gives it a weight of exactly 1.
template <class Config> struct ExactOffset {
  float scale;
  float offset = ptx::kHighest;
  float base = 0.f;

  ATTN_DEVICE float follow(float row_max, float) {
    const float before = fmaf(row_max - base, scale, offset);
    if (before > 0.f) {
      const float lowered = __fmul_rn(-row_max, scale);
      const bool is_large = fabsf(lowered) >= Arithmetic<Config>::kLargeExponent;
      base = is_large ? row_max : 0.f;
      offset = is_large ? 0.f : lowered;
    }
    return before > 0.f ? ptx::exp2(fmaf(row_max - base, scale, offset) - before) : 1.f;
  }

  ATTN_DEVICE Exponent unit(float) const {
    return base == 0.f ? Exponent{-offset, 0.f} : Exponent::of(base, scale);
  }
};

// The online softmax for scores that share one scale, with conditional rescaling. Any offset gives
// the same softmax, so it follows a row's maximum only when a weight would pass
// 2^`kRescaleThreshold`, and most tiles leave O alone.
template <class Config, class Scores> class OnlineSoftmax {
  static constexpr int kRows = Scores::kRows;
  // Subtracting bases costs the usual path nothing, but lengthens the loop.
  static constexpr bool kHasBases = Config::kBackward;

 public:
  ATTN_DEVICE explicit OnlineSoftmax(float scale_log2) : true_scale_(scale_log2) {
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      row_[r] = {true_scale_};
      sum_[r] = 0.f;
      max_logit_[r] = ptx::negative_infinity();
    }
  }

  template <class Rescale> ATTN_DEVICE void update(Scores& scores, Rescale rescale) {
    // Each lane judges its own columns, so the usual path has one vote and no shuffle.
    float own_max[kRows];
    float largest_exponent;
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      own_max[r] = thread_max(scores, r);
      if constexpr (Config::kMaxLogit) max_logit_[r] = fmaxf(max_logit_[r], own_max[r]);
      const float exponent = fmaf(own_max[r], row_[r].scale, row_[r].offset);
      largest_exponent = r == 0 ? exponent : fmaxf(largest_exponent, exponent);
    }
    const bool has_grown = largest_exponent > Arithmetic<Config>::kRescaleThreshold;
    if (__builtin_expect(ptx::any_lane(has_grown || has_a_base_), false)) {
      ATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float factor = row_[r].follow(Scores::row_max(own_max[r]), true_scale_);
        sum_[r] *= factor;
        rescale(r, factor);
      }
      if constexpr (kHasBases) subtract_bases(scores);
    }
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) exponentiate(scores, r, row_[r].scale, row_[r].offset, sum_[r]);
  }

  // Whether any row of the warp has seen a key so far.
  ATTN_DEVICE bool has_weight() const { return any_is_not_zero(sum_); }

  // Returns the statistics of row `r`, and brings that row of `output` into their units.
  template <class Output> ATTN_DEVICE RowStats finish(int r, Output& output) const {
    if constexpr (kHasBases) output.scale_row(r, last_factor(r));
    return {row_[r].unit(true_scale_).rounded, Scores::row_sum(sum_[r]) * last_factor(r)};
  }

  // What `finish` multiplies row `r` by.
  ATTN_DEVICE float last_factor(int r) const {
    return kHasBases ? ptx::exp2(row_[r].unit(true_scale_).rest) : 1.f;
  }

  // The base of row `r`, and the statistics of its scores less that base.
  ATTN_DEVICE float base(int r) const { return row_[r].base; }
  ATTN_DEVICE RowStats stats_over_base(int r) const {
    return {-row_[r].offset, Scores::row_sum(sum_[r])};
  }

  // This lane's highest score, as an exponent of 2.
  ATTN_DEVICE float max_logit(int r) const { return max_logit_[r] * true_scale_; }

 private:
  ATTN_DEVICE void subtract_bases(Scores& scores) {
    for_each_value<Scores>([&](int r, int c) { scores.at(r, c) -= row_[r].base; });
    has_a_base_ = false;
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) has_a_base_ |= row_[r].base != 0.f;
  }

  float true_scale_;
  If<kHasBases, ExactOffset<Config>, RoundedOffset> row_[kRows];
  bool has_a_base_ = false;
  float sum_[kRows];  // Over this lane's columns only.
  float max_logit_[kRows];
};

// The online softmax for an 8-bit Q K^T, whose scale differs between rows, lanes and tiles. Under
// two-level accumulation `rescale` only sets the multiplier in O = O x factor + P V, so it is
// called for every tile, with 1 if the maximum stays.
template <class Config, class Scores> class ScaledSoftmax {
  using Math = Arithmetic<Config>;
  static constexpr int kRows = Scores::kRows;

 public:
  ATTN_DEVICE explicit ScaledSoftmax(float) {
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      max_[r] = -ptx::kHighest;
      sum_[r] = 0.f;
      max_logit_[r] = ptx::negative_infinity();
    }
  }

  // A score's exponent is (score - `zero`) x `scale_of(row)`.
  template <class ScaleOf, class Rescale>
  ATTN_DEVICE void update(Scores& scores, float zero, ScaleOf scale_of, Rescale rescale) {
    float own_max[kRows];
    bool has_grown = false;
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      own_max[r] = (thread_max(scores, r) - zero) * scale_of(r);
      if constexpr (Config::kMaxLogit) max_logit_[r] = fmaxf(max_logit_[r], own_max[r]);
      has_grown |= own_max[r] > max_[r] + Math::kRescaleThreshold;
    }
    if constexpr (Math::kTwoLevelAccum) {
      ATTN_UNROLL
      for (int r = 0; r < kRows; ++r) rescale(r, 1.f);
    }
    if (__builtin_expect(ptx::any_lane(has_grown), false)) {
      ATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float top = fmaxf(max_[r], Scores::row_max(own_max[r]));
        const float factor = ptx::exp2(max_[r] - top);
        max_[r] = top;
        sum_[r] *= factor;
        rescale(r, factor);
      }
    }
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float offset = Math::kMaxWeightLog2 - max_[r];
      exponentiate(scores, r, scale_of(r), zero == 0.f ? offset : fmaf(-zero, scale_of(r), offset),
                   sum_[r]);
    }
  }

  // Whether any row of the warp has seen a key so far.
  ATTN_DEVICE bool has_weight() const { return any_is_not_zero(sum_); }

  // Past about 2^30 the offset's rounding can leave a sum of 0 or inf, which must not pass for 0.
  template <class Output> ATTN_DEVICE RowStats finish(int r, Output&) const {
    const float sum = Scores::row_sum(sum_[r]);
    const bool is_lost = sum > ptx::kHighest || (sum == 0.f && max_[r] > -ptx::kHighest);
    return {max_[r] - Math::kMaxWeightLog2, is_lost ? ptx::not_a_number() : sum};
  }

  ATTN_DEVICE float max_logit(int r) const { return max_logit_[r]; }

 private:
  float max_[kRows];
  float sum_[kRows];
  float max_logit_[kRows];
};

}  // namespace attn
