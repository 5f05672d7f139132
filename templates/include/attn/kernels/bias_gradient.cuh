// The gradient of the bias: dS = P (dP - delta), summed over the axes along which it is broadcast.
//
// A block owns a tile of the gradient. It goes through the sequences, heads and tiles of queries
// that share it, and recomputes S = Q K^T and dP = dO V^T for each. The sums stay in registers and
// are stored once, so there are no atomics, and no order to vary. The tile of the bias itself is
// the same throughout, and stays in registers too.
#pragma once

#include <attn/core/score_gradient.cuh>
#include <attn/kernels/backward_rows.cuh>

namespace attn {

// The rows of a tile of one head. Only those in `present` exist.
struct TileRows {
  const u8* first;
  i64 stride;
  Range present;

  ATTN_DEVICE const u8* at(int row) const { return first + row * stride; }
  ATTN_DEVICE bool has(int row) const { return row >= present.begin && row < present.end; }
};

// The operands of S or of dP.
struct Factors {
  TileRows queries;
  TileRows keys;
};

// `Products` multiplies them: it is `SlicedProducts` or `PlainProducts`.
template <class Config, class Tile, class Products> class BiasGradient {
  using Element = typename Config::Element;
  static constexpr int kWarps = Tile::kThreads / kWarpSize;
  using Scores = Accumulator<Tile::kRows / kWarps, Tile::kKeys>;
  using Step = ScoreGradient<Config, Scores, true>;
  // A tile then lies within one block of a mask, and holds whole draws of dropout.
  static_assert(Config::kBlockSide % Tile::kRows == 0 && Config::kBlockSide % Tile::kKeys == 0);

  // The sums on their way out. Eight spare floats put a half-warp's rows on different banks.
  struct Staged {
    alignas(8) float sums[Tile::kRows][Tile::kKeys + 8];
  };

 public:
  static constexpr int kSharedBytes = larger(Products::kSharedBytes, sizeof(Staged));

  static ATTN_DEVICE void run(const Params& p, const BackwardParams& b) {
    BiasGradient kernel(p, b);
    Scores sums = kernel.sum();
    kernel.store(sums);
  }

 private:
  // One of the tiles of scores that share the block's tile of the bias.
  struct Term {
    Sequence sequence;
    Query first;
    // The queries of its sequence that the block goes through, from the start of a tile.
    Range queries;
  };

  // Blocks are numbered by sequence, head, tile of queries and tile of keys, as far as the gradient
  // has those axes.
  ATTN_DEVICE BiasGradient(const Params& p, const BackwardParams& b)
      : p_(p), b_(b), warp_row_(ptx::warp() * Scores::kHeight) {
    u32 rest = blockIdx.x;
    const auto take = [&](u32 count) {
      const u32 index = rest % count;
      rest /= count;
      return int(index);
    };
    const auto one_or_all = [&](i64 stride, int count) {
      if (stride == 0) return Range{0, count};
      const int index = take(count);
      return Range{index, index + 1};
    };
    first_position_ = take(divide_up(b.d_bias_keys, Tile::kKeys)) * Tile::kKeys;
    first_token_ = take(divide_up(b.d_bias_queries, Tile::kRows)) * Tile::kRows;
    heads_ = one_or_all(b.d_bias.head_stride, p.batch.heads);
    sequences_ = one_or_all(b.d_bias.batch_stride, p.batch.sequences);
  }

  ATTN_DEVICE bool sums_queries() const { return b_.d_bias.token_stride == 0; }

  // The tile's first key, as `sequence` counts them. Under left padding it may be negative.
  ATTN_DEVICE int first_key(const Sequence& sequence) const {
    return first_position_ - sequence.left_padding<Config::kLayout>();
  }

  // The queries of `sequence` that belong to the tile and may see one of its keys.
  ATTN_DEVICE Range queries_of(const Sequence& sequence) const {
    const int key = first_key(sequence);
    const Range keys{max(key, 0), min(key + Tile::kKeys, sequence.kv.len)};
    if (!sequence.valid || keys.begin >= keys.end) return {};
    const Mask<Config::kMask> mask{p_.scoring, sequence};
    Range seen{mask.queries_of(keys.begin).begin, mask.queries_of(keys.end - 1).end};
    if (!sums_queries()) {
      seen = {max(seen.begin, first_token_), min(seen.end, first_token_ + Tile::kRows)};
    }
    return seen.begin < seen.end ? Range{seen.begin & -Tile::kRows, seen.end} : Range{};
  }

  ATTN_DEVICE bool has(const Term& term) const { return term.sequence.index < sequences_.end; }

  // Moves to the first term of the sequences from number `index` on.
  ATTN_DEVICE void enter(Term& term, int index) {
    ATTN_NO_UNROLL
    for (; index < sequences_.end && heads_.begin < heads_.end; ++index) {
      const Sequence sequence = Sequence::read<Config::kLayout>(p_.batch, index);
      // A packed sequence without queries is padding, whatever is said of its keys.
      met_invalid_ |= !sequence.valid && (Config::kLayout == Layout::padded || sequence.q.len > 0);
      const Range queries = queries_of(sequence);
      term = {sequence, {queries.begin, heads_.begin}, queries};
      if (queries.begin < queries.end) return;
    }
    term.sequence.index = sequences_.end;
  }

  ATTN_DEVICE void advance(Term& term) {
    if ((term.first.token += Tile::kRows) < term.queries.end) return;
    term.first.token = term.queries.begin;
    if (++term.first.head == heads_.end) enter(term, term.sequence.index + 1);
  }

  ATTN_DEVICE void skip_hidden_blocks(Term& term) {
    if constexpr (SparseMask<Config>::kHasBlocks) {
      const auto is_shown = [&] {
        const SparseMask<Config> mask{p_, term.sequence};
        return mask.has_block(term.first.head, mask.block_row(term.first.token),
                              mask.block_column(first_key(term.sequence)));
      };
      ATTN_NO_UNROLL
      while (has(term) && !is_shown()) advance(term);
    }
  }

  // The term's rows of a tensor that has one for each query, and of one that has one for each key.
  ATTN_DEVICE Factors factors(const Term& term, const Tensor& of_queries,
                              const Tensor& of_keys) const {
    const Sequence& sequence = term.sequence;
    const int key = first_key(sequence), kv_head = divide(term.first.head, p_.batch.group);
    return {{sequence.locate_query(of_queries, term.first),
             of_queries.token_stride,
             {0, sequence.q.len - term.first.token}},
            {sequence.locate_key(of_keys, kv_head, key),
             of_keys.token_stride,
             {Config::kLayout == Layout::padded ? -key : 0, sequence.kv.len - key}}};
  }

  // Reads the bias by its position in the tensor, as if one sequence filled that.
  ATTN_DEVICE auto load_biases() const {
    const Sequence whole{sequences_.begin, {0, b_.d_bias_queries}, {0, b_.d_bias_keys}, true};
    const auto query_of = [&](int r) {
      return Query{min(first_token_ + warp_row_ + Scores::row_of(r), whole.q.len - 1),
                   heads_.begin};
    };
    const ScoreMod<Config, Scores> score_mod(p_, whole, query_of, [](int) { return 1.f; });
    return first_position_ + Tile::kKeys <= whole.kv.len
               ? score_mod.template load_biases<false>(first_position_)
               : score_mod.template load_biases<true>(first_position_);
  }

  ATTN_DEVICE Scores sum() {
    Scores sums;
    sums.fill(0.f);
    Term next{};
    enter(next, sequences_.begin);
    skip_hidden_blocks(next);
    if (!has(next)) return sums;

    Products products(warp_row_);
    products.start(factors(next, p_.q, p_.k));
    const auto biases = load_biases();
    ATTN_NO_UNROLL
    do {
      const Term term = next;
      const Sequence& sequence = term.sequence;
      const Query first{term.first.token + warp_row_, term.first.head};
      const int key = first_key(sequence);
      const bool has_rows = first.token < sequence.q.len;
      const Step step(p_, sequence, first, key, biases);
      RowTerms terms[Scores::kRows];
      ATTN_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) terms[r] = read_terms(b_, sequence, step.query(r));

      // 1. S = Q K^T, and P = exp(S - lse).
      const Factors of_d_scores = factors(term, b_.d_out, p_.v);
      Scores scores = products.scores(factors(term, p_.q, p_.k), of_d_scores), slopes;
      if (has_rows) {
        slopes = step.template modify<GradientOf::bias>(scores, true);
        subtract_bases(scores, b_, sequence, [&](int r) { return step.query(r); });
        step.exponentiate(scores, slopes, [&](int r) { return terms[r].offset; });
      }

      // 2. dP = dO V^T, and dS = P (dP - delta).
      advance(next);
      skip_hidden_blocks(next);
      Scores d_scores = products.d_scores(of_d_scores, factors(next, p_.q, p_.k), has(next));
      if (!has_rows) continue;
      const bool is_shifted = Config::kLayout == Layout::padded && key % 16 != 0;
      const auto kept = is_shifted ? step.draw_one_by_one() : step.draw();
      step.differentiate(p_, d_scores, slopes, kept, [&](int r) { return terms[r].delta; });

      // What lies outside the sequence may be anything. Past a dense one, keys are not stored.
      for_each_value<Scores>([&](int r, int c) {
        const bool has_key = Config::kLayout == Layout::dense ||
                             u32(key + Scores::column_of(c)) < u32(sequence.kv.len);
        if (has_key && first.token + Scores::row_of(r) < sequence.q.len) {
          sums.at(r, c) += d_scores.at(r, c);
        }
      });
    } while (has(next));
    return sums;
  }

  // The sums pass through shared memory, so that a warp stores neighbouring keys.
  ATTN_DEVICE void store(Scores& sums) const {
    if (met_invalid_) sums.fill(ptx::not_a_number());
    auto& staged = ptx::in_shared<Staged>(ptx::dynamic_shared_base()).sums;
    __syncthreads();
    for_each_value<Scores>([&](int r, int c) {
      if (c % 2 != 0) return;
      reinterpret_cast<float2&>(staged[warp_row_ + Scores::row_of(r)][Scores::column_of(c)]) = {
          sums.at(r, c), sums.at(r, c + 1)};
    });
    __syncthreads();

    const int column = threadIdx.x % Tile::kKeys, first_row = threadIdx.x / Tile::kKeys;
    if (first_position_ + column >= b_.d_bias_keys) return;
    const auto write = [&](int row, float sum) {
      u8* to = locate(b_.d_bias, sequences_.begin, heads_.begin, first_token_ + row);
      Run<Element, 1>::of([&](int) {
        return sum;
      }).store(to + (first_position_ + i64(column)) * sizeof(Element));
    };
    if (!sums_queries()) {
      const int rows = min(Tile::kRows, b_.d_bias_queries - first_token_);
      _Pragma("unroll 4") for (int row = first_row; row < rows;
                               row += Tile::kThreads / Tile::kKeys) {
        write(row, staged[row][column]);
      }
    } else if (first_row == 0) {
      float sum = 0.f;
      _Pragma("unroll 4") for (int row = 0; row < Tile::kRows; ++row) sum += staged[row][column];
      write(0, sum);
    }
  }

  const Params& p_;
  const BackwardParams& b_;
  const int warp_row_;
  // The tile's corner in the gradient, and the heads and sequences that it sums.
  int first_position_;
  int first_token_;
  Range heads_;
  Range sequences_;
  // Whether one of those sequences has impossible lengths, which makes all of the sums NaN.
  bool met_invalid_ = false;
};

}  // namespace attn
