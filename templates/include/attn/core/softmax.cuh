// Online softmax over tiles of scores, in base 2.
#pragma once

#include <attn/ptx/math.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// The state of the `Rows` rows that a thread shares with its quad. A key's weight is
// 2^(score * scale - offset). Any offset gives the same softmax, so it follows a row's maximum
// only when a weight would pass 2^kHeadroom, and most tiles leave the output alone.
template <int Rows> class OnlineSoftmax {
 public:
  // `scale_log2` is the softmax scale times log2(e), and must be positive.
  ATTN_DEVICE explicit OnlineSoftmax(float scale_log2) : scale_(scale_log2) {
    ATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      offset_[r] = kLowest;
      sum_[r] = 0.f;
    }
  }

  // Turns `scores` into weights. If offsets rise, it calls `rescale(row, factor)` for every row,
  // and the caller must multiply what it has accumulated by that before it adds these weights'
  // share.
  template <class Scores, class Rescale> ATTN_DEVICE void absorb(Scores& scores, Rescale rescale) {
    static_assert(Scores::kRows == Rows);
    // Each lane judges its own columns, so the usual path has one vote and no shuffle.
    float peak[Rows];
    bool outgrown = false;
    ATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      peak[r] = scores.at(r, 0);
      ATTN_UNROLL
      for (int c = 1; c < Scores::kColumns; ++c) peak[r] = fmaxf(peak[r], scores.at(r, c));
      outgrown |= exponent(r, peak[r]) > kHeadroom;
    }
    if (__builtin_expect(ptx::any_lane(outgrown), false)) {
      ATTN_UNROLL
      for (int r = 0; r < Rows; ++r) rescale(r, raise_offset(r, ptx::quad_max(peak[r])));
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
      lse[r] = (offset_[r] + ptx::log2(sum)) * kLn2;
    }
  }

 private:
  // Weights up to 2^8 are far inside the range of f16.
  static constexpr float kHeadroom = 8.f;
  // No finite score lies below it, and unlike -inf it can be subtracted from a hidden key's score.
  static constexpr float kLowest = -0x1.fffffep127f;
  static constexpr float kLn2 = 0.693147180559945309f;

  ATTN_DEVICE float exponent(int r, float score) const { return fmaf(score, scale_, -offset_[r]); }

  // Returns the factor for what was accumulated under the old offset. Rounding down keeps the
  // peak's weight at 1 or more, so that a sum of 0 can only mean a row without keys.
  ATTN_DEVICE float raise_offset(int r, float peak) {
    const float offset = fmaxf(offset_[r], ptx::multiply_rounding_down(peak, scale_));
    const float factor = ptx::exp2(offset_[r] - offset);
    offset_[r] = offset;
    sum_[r] *= factor;
    return factor;
  }

  float scale_;
  float offset_[Rows];
  float sum_[Rows];  // Over this lane's columns only, until `finish`.
};

}  // namespace attn
