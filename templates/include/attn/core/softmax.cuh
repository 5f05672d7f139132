// Online softmax over tiles of scores, in base 2.
#pragma once

#include <attn/core/params.cuh>
#include <attn/ptx/math.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// The state of the `Rows` rows that a thread shares with its quad. A key's weight is
// 2^(score * scale + offset). Any offset gives the same softmax, so it follows a row's maximum
// only when a weight would pass 2^kHeadroom, and most tiles leave the output alone.
template <int Rows> class OnlineSoftmax {
 public:
  ATTN_DEVICE explicit OnlineSoftmax(const ForwardParams& p)
      : true_scale_(p.scale_log2), exact_scale_(p.exact_scale_log2) {
    ATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      scale_[r] = true_scale_;
      offset_[r] = kHighest;
      sum_[r] = 0.f;
    }
  }

  // Turns `scores` into weights. If offsets move, it calls `rescale(row, factor)` for every row;
  // the caller must apply that to what it has accumulated before it adds these weights' share.
  template <class Scores, class Rescale> ATTN_DEVICE void absorb(Scores& scores, Rescale rescale) {
    static_assert(Scores::kRows == Rows);
    // Each lane judges its own columns, so the usual path has one vote and no shuffle.
    float peak[Rows];
    float largest_exponent;
    ATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      peak[r] = scores.at(r, 0);
      ATTN_UNROLL
      for (int c = 1; c < Scores::kColumns; ++c) peak[r] = fmaxf(peak[r], scores.at(r, c));
      largest_exponent =
          r == 0 ? exponent(r, peak[r]) : fmaxf(largest_exponent, exponent(r, peak[r]));
    }
    if (__builtin_expect(ptx::any_lane(largest_exponent > kHeadroom), false)) {
      ATTN_UNROLL
      for (int r = 0; r < Rows; ++r) rescale(r, follow(r, ptx::quad_max(peak[r])));
    }
    ATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      ATTN_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) {
        scores.at(r, c) = ptx::exp2(exponent(r, scores.at(r, c)));
        sum_[r] += scores.at(r, c);
      }
    }
  }

  // Divides `output` by the sums, and gives each row's log-sum-exp in natural log. A row that saw
  // no key gets 0 and -inf.
  template <class Output> ATTN_DEVICE void finish(Output& output, float (&lse)[Rows]) const {
    ATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float sum = ptx::quad_sum(sum_[r]);
      output.scale_row(r, sum == 0.f ? 0.f : ptx::reciprocal(sum));
      const float unit = scale_[r] == true_scale_ ? 1.f : true_scale_ * ptx::reciprocal(scale_[r]);
      lse[r] = fmaf(-offset_[r], unit, ptx::log2(sum)) * kLn2;
    }
  }

 private:
  // Weights up to 2^8 are far inside the range of f16.
  static constexpr float kHeadroom = 8.f;
  // It offsets the lowest finite score, and unlike inf it can be added to a hidden key's score.
  static constexpr float kHighest = 0x1.fffffep127f;
  // From here on, the rounding error of an offset is more than the headroom.
  static constexpr float kHugeOffset = 0x1p26f;
  static constexpr float kLn2 = 0.693147180559945309f;

  ATTN_DEVICE float exponent(int r, float score) const {
    return fmaf(score, scale_[r], offset_[r]);
  }

  // Returns the factor for what was accumulated under the old offset. Rounding up keeps the
  // peak's weight at 1 or more, so that a sum of 0 can only mean a row without keys.
  //
  // A huge offset must be exact, so its row's scale is rounded up to a power of two. Scores that
  // f32 can still tell apart there differ in weight by 2^4 and more, under either scale.
  ATTN_DEVICE float follow(int r, float peak) {
    const auto offset_for_peak = [&] {
      return fminf(offset_[r], ptx::multiply_rounding_up(-peak, scale_[r]));
    };
    const float offset = offset_for_peak();
    const float factor = ptx::exp2(offset - offset_[r]);
    sum_[r] *= factor;
    scale_[r] = fabsf(offset) < kHugeOffset ? true_scale_ : exact_scale_;
    offset_[r] = offset_for_peak();
    return factor;
  }

  float true_scale_;
  float exact_scale_;
  float scale_[Rows];
  float offset_[Rows];
  float sum_[Rows];  // Over this lane's columns only, until `finish`.
};

}  // namespace attn
