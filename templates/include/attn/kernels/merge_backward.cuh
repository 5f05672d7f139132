// The backward pass of merging two outputs. With the weights w = exp(lse of the part - merged lse),
//
//   d_first = w1 d_out        d_first_lse = w1 d_lse + w1 w2 d_out . (first - second)
//
// and likewise for the second. The merged output is not needed, so its rounding does no harm.
#pragma once

#include <attn/kernels/merge.cuh>

namespace attn {

template <class Config> class MergeBackward {
  using Out = typename Config::OutElement;
  static constexpr int kRun = kRunLength<Config>;
  using Values = Run<Out, kRun>;
  // The lanes that take one row.
  static constexpr int kLanes =
      threads_of_a_row<Config>() < kWarpSize ? threads_of_a_row<Config>() : kWarpSize;
  static constexpr int kRows = kHelperThreads / kLanes;

 public:
  // On a grid of any size. Lanes past the last row stay, for the shuffles.
  static ATTN_DEVICE void run(const MergeParams& p, const MergeBackwardParams& b) {
    ATTN_NO_UNROLL
    for (u32 first = blockIdx.x * kRows; first < p.rows; first += gridDim.x * kRows) {
      const u32 row = first + threadIdx.x / kLanes;
      const bool is_inside = row < p.rows;
      const Weights weights = Weights::of(p, min(row, p.rows - 1));
      const float product = ptx::sum_over<kLanes>(is_inside ? spread(p, b, row, weights) : 0.f);
      if (!is_inside || threadIdx.x % kLanes != 0) continue;
      const float d_lse = b.d_lse != 0 ? ptx::read<float>(b.d_lse, row) : 0.f;
      const float shift = times(weights.first, times(weights.second, product));
      ptx::write(reinterpret_cast<float*>(b.d_first_lse) + row,
                 times(weights.first, d_lse) + shift);
      ptx::write(reinterpret_cast<float*>(b.d_second_lse) + row,
                 times(weights.second, d_lse) - shift);
    }
  }

 private:
  // Each part's share of a row, which is 0 if it has no keys.
  struct Weights {
    float first;
    float second;

    static ATTN_DEVICE Weights of(const MergeParams& p, u32 row) {
      RowStats whole = RowStats::of_log(ptx::read<float>(p.first_lse, row));
      const auto factors = whole.merge(RowStats::of_log(ptx::read<float>(p.second_lse, row)));
      return {times(factors.own, whole.normaliser()), times(factors.other, whole.normaliser())};
    }
  };

  // A part without weight passes nothing on, not even NaN.
  static ATTN_DEVICE float times(float weight, float value) {
    return weight == 0.f ? 0.f : weight * value;
  }

  // Writes this lane's columns of both parts' gradients, and returns its share of
  // d_out . (first - second).
  static ATTN_DEVICE float spread(const MergeParams& p, const MergeBackwardParams& b, u32 row,
                                  Weights weights) {
    const MergedRow place = MergedRow::at(p, row);
    float product = 0.f;
    ATTN_NO_UNROLL
    for (int column = threadIdx.x % kLanes * kRun; column < Config::kVDim;
         column += kLanes * kRun) {
      const auto in = [&](const Tensor& t) { return place.in(t) + column * sizeof(Out); };
      const Values d_out = Values::load(in(b.d_out));
      const Values first = Values::load(in(p.first)), second = Values::load(in(p.second));
      ATTN_UNROLL
      for (int i = 0; i < kRun; ++i) product = fmaf(d_out[i], first[i] - second[i], product);
      Values::of([&](int i) { return times(weights.first, d_out[i]); }).store(in(b.d_first));
      Values::of([&](int i) { return times(weights.second, d_out[i]); }).store(in(b.d_second));
    }
    return product;
  }
};

}  // namespace attn
