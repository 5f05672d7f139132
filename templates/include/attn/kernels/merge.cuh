// Merging results over disjoint keys: the splits of one call, and the outputs of two calls.
#pragma once

#include <attn/core/epilogue.cuh>

namespace attn {

// The threads that cover one row, in runs: a power of two.
template <class Config> __host__ __device__ constexpr int threads_of_a_row() {
  int threads = 1;
  while (threads < kHelperThreads && threads * kRunLength<Config> < Config::kVDim) threads *= 2;
  return threads;
}

// The second step of split-KV (flash-decoding), which merges the splits' partial results. A block's
// threads form teams, each as wide as a row. The order of a row's sums depends on its splits alone.
template <class Config> class Combine {
  static constexpr int kRun = kRunLength<Config>;
  static constexpr int kTeamSize = threads_of_a_row<Config>();
  static constexpr int kTeams = kHelperThreads / kTeamSize;
  // In a plan, rows with so few splits are merged by one team each, and this many make a block.
  static constexpr int kFewSplits = 8;
  static constexpr int kBlockRows = 2 * kTeams;
  using Partial = attn::Partial<kRun>;

 public:
  // The workspace holds these for each row of each split: its partial output, and its max and sum.
  static constexpr int kPartialRowBytes = Partials<Config>::kRowBytes;
  static constexpr int kPartialStatsBytes = Partials<Config>::kStatsBytes;

  // The blocks that a plan gives to `rows` rows of a sequence.
  static ATTN_DEVICE u32 blocks_for(u32 rows, int splits) {
    return splits <= kFewSplits ? (rows + kBlockRows - 1) / kBlockRows : rows;
  }

  // With a plan, any grid will do. Without one, the grid's x is that of the first step, and its y
  // the row of the tile.
  static ATTN_DEVICE void run(const Params& p) {
    if (kPacked<Config::kLayout> && p.plan != 0) return follow_plan(p);
    const Work work = Work::of_block<Config>(p);
    const int row = work.first_row + blockIdx.y;
    if (!work.sequence.valid || row >= work.rows) return;
    const Partials<Config> partials{p, work.first_part + blockIdx.y * work.splits, work.splits};
    Row{p, work.sequence, work.query(p, row), partials}.merge_by_block();
  }

 private:
  static ATTN_DEVICE int team() { return threadIdx.x / kTeamSize; }

  static ATTN_DEVICE void follow_plan(const Params& p) {
    const u32 blocks = PlanRecord::blocks_of_launch(p);
    ATTN_NO_UNROLL
    for (u32 block = blockIdx.x; block < blocks; block += gridDim.x) {
      u32 within;
      const PlanRecord record = PlanRecord::of_block(block, p, within);
      const Sequence sequence = Sequence::read<Config::kLayout>(p.batch, record.sequence);
      // Rows run over the packs of heads, then the tokens, then the heads of a pack.
      const u32 pack = record.pack, tokens = sequence.q.len, rows = tokens * p.batch.heads;
      const auto row_at = [&](u32 row) {
        const Query query{int(row / pack % tokens), int(row / pack / tokens * pack + row % pack)};
        return Row{p, sequence, query, {p, record.first_part + row * record.splits, record.splits}};
      };
      if (record.splits > kFewSplits) {
        row_at(within).merge_by_block();
        continue;
      }
      const u32 end = min((within + 1) * kBlockRows, rows);
      ATTN_NO_UNROLL
      for (u32 row = within * kBlockRows + team(); row < end; row += kTeams) {
        row_at(row).merge_by_team();
      }
    }
  }

  // One query of one head.
  struct Row {
    const Params& p;
    const Sequence& sequence;
    Query query;
    Partials<Config> partials;

    ATTN_DEVICE void merge_by_team() const {
      ATTN_NO_UNROLL
      for (int column = threadIdx.x % kTeamSize * kRun; column < Config::kVDim;
           column += kTeamSize * kRun) {
        store(gather(column, 0, 1), column);
      }
    }

    // The teams share out the splits.
    ATTN_DEVICE void merge_by_block() const {
      // The fields of a `Partial` lie apart, so that neighbouring threads meet on no bank.
      __shared__ RowStats stats[kHelperThreads];
      __shared__ float values[kRun][kHelperThreads];
      ATTN_NO_UNROLL
      for (int first = 0; first < Config::kVDim; first += kTeamSize * kRun) {
        const int column = first + threadIdx.x % kTeamSize * kRun;
        if (column < Config::kVDim) {
          const Partial own = gather(column, team(), kTeams);
          stats[threadIdx.x] = own.stats;
          ATTN_UNROLL
          for (int i = 0; i < kRun; ++i) values[i][threadIdx.x] = own.values[i];
        }
        __syncthreads();
        if (column < Config::kVDim && team() == 0) {
          Partial whole{};
          ATTN_NO_UNROLL
          for (int thread = threadIdx.x; thread < kHelperThreads; thread += kTeamSize) {
            whole.merge(Partial::of(stats[thread], [&](int i) { return values[i][thread]; }));
          }
          store(whole, column);
        }
        __syncthreads();
      }
    }

    // Merges every `step`th split from `first`.
    ATTN_DEVICE Partial gather(int column, int first, int step) const {
      Partial sum{};
      // Values are loaded whether or not their split is empty, so that no load waits for another.
      _Pragma("unroll 4") for (int split = first; split < partials.splits; split += step) {
        const auto stats = Run<float, 2>::load(partials.stats(0, split));
        const auto values = Run<float, kRun>::load(partials.values(0, split, column));
        sum.merge(Partial::of({stats[0], stats[1]}, [&](int i) { return values[i]; }));
      }
      return sum;
    }

    ATTN_DEVICE void store(const Partial& whole, int column) const {
      const float factor = finish_row<Config>(p, sequence, query, whole.stats, column == 0);
      using Out = typename Config::OutElement;
      Run<Out, kRun>::of([&](int i) {
        return whole.values[i] * factor;
      }).store(sequence.locate_query(p.out, query) + column * sizeof(Out));
    }
  };
};

// One query of one head in a merge, whose rows are numbered like the entries of a log-sum-exp.
struct MergedRow {
  int batch;
  int head;
  int token;

  static ATTN_DEVICE MergedRow at(const MergeParams& p, u32 row) {
    const int batch_head = divide(row, p.tokens), batch = divide(batch_head, p.heads);
    return {batch, int(batch_head - batch * p.heads.value), int(row - batch_head * p.tokens.value)};
  }

  ATTN_DEVICE u8* in(const Tensor& tensor) const { return locate(tensor, batch, head, token); }
};

// Merges `row` of two outputs, with one team of threads.
template <class Config> ATTN_DEVICE void merge_row(const MergeParams& p, u32 row) {
  constexpr int kRun = kRunLength<Config>, kTeamSize = threads_of_a_row<Config>();
  using Values = Run<typename Config::OutElement, kRun>;
  const MergedRow place = MergedRow::at(p, row);

  ATTN_NO_UNROLL
  for (int column = threadIdx.x % kTeamSize * kRun; column < Config::kVDim;
       column += kTeamSize * kRun) {
    const auto in = [&](const Tensor& t) {
      return place.in(t) + column * sizeof(typename Config::OutElement);
    };
    Partial<kRun> whole{};
    const auto add = [&](const Tensor& out, u64 lse) {
      const Values values = Values::load(in(out));
      const RowStats stats = RowStats::of_log(ptx::read<float>(lse, row));
      whole.merge(Partial<kRun>::of(stats, [&](int i) { return values[i]; }));
    };
    add(p.first, p.first_lse);
    add(p.second, p.second_lse);
    Values::of([&](int i) { return whole.values[i] * whole.stats.normaliser(); }).store(in(p.out));
    if (column == 0 && p.lse != 0)
      ptx::write(reinterpret_cast<float*>(p.lse) + row, whole.stats.log());
  }
}

// Merges two outputs by their log-sum-exps, on a grid of any size.
template <class Config> ATTN_DEVICE void merge(const MergeParams& p) {
  constexpr int kTeamSize = threads_of_a_row<Config>(), kTeams = kHelperThreads / kTeamSize;
  ATTN_NO_UNROLL
  for (u32 row = blockIdx.x * kTeams + threadIdx.x / kTeamSize; row < p.rows;
       row += gridDim.x * kTeams) {
    merge_row<Config>(p, row);
  }
}

}  // namespace attn
