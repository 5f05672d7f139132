// The steps of the backward pass that look at each query alone: the preprocessing that finds
// delta = rowsum(dO x O), the refining of a coarse log-sum-exp, and the sinks' gradient.
#pragma once

#include <attn/core/epilogue.cuh>
#include <attn/core/softmax.cuh>

namespace attn {

// What every product of the backward pass needs of a query.
struct alignas(8) RowTerms {
  // Minus the log-sum-exp, in base 2, so that P = exp2(score x scale + offset). For a row without
  // keys it is -inf and not +inf, which makes P zero.
  float offset;
  // The sum of dO x O over the row, which FlashAttention calls D, less the gradient of the
  // log-sum-exp.
  float delta;

  // Whether the log-sum-exp is so large that f32 has lost too much of it. At -10^9, as under a
  // bias that is meant to hide all of a row's keys, that is the whole log of their count.
  template <class Config> ATTN_DEVICE bool is_coarse() const {
    return fabsf(offset) >= Arithmetic<Config>::kLargeExponent && fabsf(offset) <= ptx::kHighest;
  }
};

// What is subtracted from the scores of a query whose terms have been refined, and else 0.
using RowBase = float;
// Nonzero if any query of one head of one sequence has a base.
using HasBases = int;

// The bytes of the records that the backward pass keeps in the workspace.
struct BackwardWorkspace {
  static constexpr int kTermsBytes = sizeof(RowTerms);
  static constexpr int kBaseBytes = sizeof(RowBase);
  static constexpr int kHasBasesBytes = sizeof(HasBases);
};

// Where the kernels for the gradients learn that a head of a sequence has rows with bases.
ATTN_DEVICE u8* locate_has_bases(const BackwardParams& b, const Sequence& sequence, int head) {
  return locate(b.has_bases, sequence.index, head, 0);
}

// The terms of `query`, which this kernel may have mended.
ATTN_DEVICE RowTerms read_terms(const BackwardParams& b, const Sequence& sequence, Query query) {
  return ptx::read_coherently<RowTerms>(sequence.locate_query(b.terms, query));
}

// Subtracts its base from each row of `scores`, whose query `query_of` gives.
template <class Scores, class QueryOf>
ATTN_DEVICE void subtract_bases(Scores& scores, const BackwardParams& b, const Sequence& sequence,
                                QueryOf query_of) {
  for_each_value<Scores>([&](int r, int c) {
    scores.at(r, c) -= ptx::read_coherently<RowBase>(sequence.locate_query(b.bases, query_of(r)));
  });
}

// Replaces coarse `terms` by those that `softmax` has found for its row `r`, over the keys of this
// call. They are for scores less a base, which this returns.
//
// A log-sum-exp that is higher than its six roundings explain was merged with other keys', and
// stays.
template <class Config, class Softmax> ATTN_DEVICE float refine(RowTerms& terms,
                                                                const Softmax& softmax, int r,
                                                                const Params& p, int head) {
  const Exponent base = Exponent::of(softmax.base(r), p.scoring.scale_log2);
  RowStats stats = softmax.stats_over_base(r);
  stats.merge(sink_of<Config>(p, head).over(base));
  const float excess = -terms.offset - (base.rounded + stats.log2());
  if (!(terms.is_coarse<Config>() && excess <= 0x1p-21f * fabsf(terms.offset))) return 0.f;
  terms.offset = -stats.log2();
  return softmax.base(r);
}

// Writes the terms of a tile of `Rows` queries. Eight lanes take a row.
template <class Config, int Rows>
ATTN_DEVICE void prepare_rows(const Params& p, const BackwardParams& b) {
  constexpr int kLanes = 8, kRun = Arithmetic<Config>::kPortable ? 1 : 8;
  using Elements = Run<typename Config::Element, kRun>;
  const Work work = Work::at<Config::kLayout>(blockIdx.x, p);
  const Sequence& sequence = work.sequence;
  if (!sequence.valid) {
    const auto locate_row = [&](int row) {
      return sequence.locate_query(b.terms, work.query(p, row));
    };
    if (work.first_row == 0) fill_rows_with_nan<float, 2>(work.rows, locate_row);
    return;
  }
  if (work.rows > 0 && work.first_row == 0 && threadIdx.x == 0) {
    ptx::write<HasBases>(locate_has_bases(b, sequence, work.first_head), 0);
  }
  ATTN_NO_UNROLL
  for (int first = work.first_row; first < min(work.first_row + Rows, work.rows);
       first += kHelperThreads / kLanes) {
    const int row = first + threadIdx.x / kLanes;
    const Query query = work.query(p, row);
    float delta = 0.f, largest = 0.f;
    _Pragma("unroll 8") for (int pass = 0; pass < divide_up(Config::kVDim / kRun, kLanes); ++pass) {
      const int run = pass * kLanes + threadIdx.x % kLanes;
      if (run >= Config::kVDim / kRun) continue;
      const auto load = [&](const Tensor& t) {
        return Elements::load(sequence.locate_query(t, query) + run * Elements::kBytes);
      };
      const Elements out = load(p.out), d_out = load(b.d_out);
      ATTN_UNROLL
      for (int i = 0; i < kRun; ++i) {
        delta = fmaf(out[i], d_out[i], delta);
        largest = fmaxf(largest, fabsf(d_out[i]));
      }
    }
    delta = ptx::sum_over<kLanes>(delta);
    largest = ptx::max_over<kLanes>(largest);
    if (threadIdx.x % kLanes != 0 || row >= work.rows) continue;
    const float lse = ptx::read<float>(sequence.locate_query(p.lse, query));
    if (b.d_lse.address != 0 && lse != ptx::negative_infinity()) {
      const float d_lse = ptx::read<float>(sequence.locate_query(b.d_lse, query));
      delta -= d_lse;
      largest = fmaxf(largest, fabsf(d_lse));
    }
    RowTerms terms{lse == ptx::negative_infinity() ? lse : -lse * ptx::kLog2E, delta};
    // A row of padding has no gradient to pass on, and is not worth refining.
    if (largest == 0.f && terms.is_coarse<Config>()) terms.offset = ptx::negative_infinity();
    ptx::write(sequence.locate_query(b.terms, query), terms);
    ptx::write<RowBase>(sequence.locate_query(b.bases, query), 0.f);
  }
}

// The gradient of one head's sink: minus the sum over its queries of the sink's probability times
// delta. The order of the sum is fixed.
template <class Config>
ATTN_DEVICE void sum_sink_gradient(const Params& p, const BackwardParams& b) {
  __shared__ float of_warps[kHelperThreads / kWarpSize];
  const Batch& batch = p.batch;
  const int head = blockIdx.x;
  const RowStats sink = sink_of<Config>(p, head);
  // The exponent at which its probability is 1.
  const float most = sink.is_empty() ? 0.f : -ptx::log2(sink.sum);
  // A head's terms are contiguous. Tokens outside every packed sequence have none.
  i64 first = 0, end = i64(batch.sequences) * batch.q_tokens;
  if constexpr (kPacked<Config::kLayout>) {
    first = max(ptx::read<int>(batch.q_starts), 0);
    // Padding may fall, so the last entry need not be the end.
    int last = 0;
    ATTN_NO_UNROLL
    for (int index = ptx::lane(); index <= batch.sequences; index += kWarpSize) {
      last = max(last, ptx::read<int>(batch.q_starts, index));
    }
    end = min(ptx::max_over<kWarpSize>(last), batch.q_tokens);
  }
  float sum = 0.f;
  _Pragma("unroll 8") for (i64 row = first + threadIdx.x; row < end; row += kHelperThreads) {
    const float2 terms = ptx::read<float2>(locate(b.terms, 0, head, 0), row);
    const float base = ptx::read<RowBase>(locate(b.bases, 0, head, 0), row);
    const float exponent = sink.over(Exponent::of(base, p.scoring.scale_log2)).exponent + terms.x;
    sum = fmaf(ptx::exp2(ptx::minimum(exponent, most)), terms.y, sum);
  }
  sum = ptx::sum_over<kWarpSize>(sum);
  if (ptx::lane() == 0) of_warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  ATTN_UNROLL
  for (int warp = 1; warp < kHelperThreads / kWarpSize; ++warp) sum += of_warps[warp];
  ptx::write(reinterpret_cast<float*>(b.d_sinks) + head, -sum * sink.sum);
}

}  // namespace attn
