// The backward pass without tensor cores, for any dtype, head dim and alignment.
//
//   dQ = scale dS K        dK = scale dS^T Q        dV = P^T dO
//
// For dQ a block owns a tile of queries and streams the keys. For dK and dV it owns a tile of keys
// and streams the queries of every head that shares them, with all products transposed. Every sum
// stays in one thread's registers, so its order is fixed. Where a row of a gradient is too wide for
// those, the block takes a share of the columns at a time, and computes the scores anew for each.
//
// The block for dQ first mends the terms of its queries, if their log-sum-exp is too coarse.
#pragma once

#include <attn/core/score_gradient.cuh>
#include <attn/core/walk.cuh>
#include <attn/kernels/backward_rows.cuh>
#include <attn/kernels/portable_products.cuh>

namespace attn {

template <class Config, class Tile, Axis Owned> class PortableBackward {
  using Element = typename Config::Element;
  static constexpr bool kOwnsKeys = Owned == Axis::keys;

  static constexpr int kMostColumns = 128;
  static constexpr int kWidest = kOwnsKeys ? larger(Config::kQkDim, Config::kVDim) : Config::kQkDim;
  static constexpr int kShares = divide_up(kWidest, kMostColumns);

  using Products = PortableProducts<Element, Tile, share_of_columns(kWidest, kShares)>;
  using Product = typename Products::Product;
  // The view of a product that has a row for each query, whichever side the block owns.
  using Scores = If<kOwnsKeys, Transposed<Product>, Product>;
  using Step = ScoreGradient<Config, Scores, true>;
  template <int Dim> using Share =
      typename Products::template Result<share_of_columns(Dim, kShares)>;
  using Walk =
      decltype(walk_backward<Config, Owned, Tile::kRows, Tile::kKeys>(Params{}, Work{}, 0, {}, {}));

 public:
  static constexpr int kSharedBytes = Products::kSharedBytes;

  static ATTN_DEVICE void run(const Params& p, const BackwardParams& b) {
    const Work work = Work::longest_first<Config, Owned>(blockIdx.x, p);
    if (work.rows == 0) return;
    const PortableBackward kernel(p, b, work);
    if (work.sequence.valid) {
      if constexpr (!kOwnsKeys) kernel.mend_terms();
      ATTN_NO_UNROLL
      for (int share = 0; share < kShares; ++share) kernel.differentiate(share);
    } else if (work.first_row == 0) {
      fill_rows_with_nan<Element, Config::kQkDim>(work.rows, kernel.rows_of(kernel.d_qk()));
      if (kOwnsKeys) fill_rows_with_nan<Element, Config::kVDim>(work.rows, kernel.rows_of(b.d_v));
    }
  }

 private:
  ATTN_DEVICE PortableBackward(const Params& p, const BackwardParams& b, const Work& work)
      : p_(p), b_(b), work_(work), products_(work.rows - work.first_row) {}

  ATTN_DEVICE int first_row() const { return work_.first_row + products_.first_row(); }
  ATTN_DEVICE const Tensor& d_qk() const { return kOwnsKeys ? b_.d_k : b_.d_q; }

  // Finds rows of the owned side, counted from `first`.
  ATTN_DEVICE auto rows_of(const Tensor& t, int first = 0) const {
    return [&, first](int row) -> u8* {
      if ((row += first) >= work_.rows) return nullptr;
      return kOwnsKeys ? work_.sequence.locate_key(t, work_.first_head, row)
                       : work_.sequence.locate_query(t, {row, work_.first_head});
    };
  }

  // A tile of the other side, for one query head.
  struct Streamed {
    int head;
    int first;
    int rows;
    bool is_mixed;
  };

  ATTN_DEVICE auto rows_of(const Tensor& t, const Streamed& tile) const {
    return [&](int row) -> const u8* {
      if (row >= tile.rows) return nullptr;
      return kOwnsKeys ? work_.sequence.locate_query(t, {tile.first + row, tile.head})
                       : work_.sequence.locate_key(t, work_.kv_head(p_), tile.first + row);
    };
  }

  template <class Visit> ATTN_DEVICE void for_each_streamed(Visit visit) const {
    const auto visible_range = [&](int row) {
      const Mask<Config::kMask> mask{p_.scoring, work_.sequence};
      row = min(work_.first_row + row, work_.rows - 1);
      return kOwnsKeys ? mask.queries_of(row) : mask.keys_of(row);
    };
    const int heads = kOwnsKeys ? p_.batch.group.value : 1;
    ATTN_NO_UNROLL
    for (int head = work_.first_head * heads; head < (work_.first_head + 1) * heads; ++head) {
      const Walk walk = walk_backward<Config, Owned, Tile::kRows, Tile::kKeys>(
          p_, work_, head, visible_range(0), visible_range(Tile::kRows - 1));
      for_each_masked(walk, [&](auto, auto tile) {
        const int first = Walk::start_of(tile);
        visit(Streamed{head, first, walk.end() - first, walk.is_mixed(tile)});
      });
    }
  }

  ATTN_DEVICE Step step_for(const Streamed& tile) const {
    return {p_,
            work_.sequence,
            {kOwnsKeys ? tile.first : first_row(), tile.head},
            kOwnsKeys ? first_row() : tile.first};
  }

  // The product of a tensor that has a row for each query with one that has a row for each key.
  template <int Dim> ATTN_DEVICE Scores multiply(const Tensor& of_queries, const Tensor& of_keys,
                                                 const Streamed& tile) const {
    return {
        products_.template multiply<Dim>(rows_of(kOwnsKeys ? of_keys : of_queries, work_.first_row),
                                         rows_of(kOwnsKeys ? of_queries : of_keys, tile))};
  }

  // Sums the weights of the owned queries again, if any of them has coarse terms.
  ATTN_DEVICE void mend_terms() const {
    const auto row_of = [&](int r) { return first_row() + Scores::row_of(r); };
    const auto place_in = [&](const Tensor& t, int r) {
      return work_.sequence.locate_query(t, work_.query(p_, row_of(r)));
    };
    RowTerms terms[Scores::kRows];
    bool is_coarse = false;
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      terms[r] = ptx::read_coherently<RowTerms>(place_in(b_.terms, r));
      is_coarse |= terms[r].template is_coarse<Config>();
    }
    if (!__syncthreads_or(is_coarse)) return;

    OnlineSoftmax<Config, Scores> softmax(p_.scoring.scale_log2);
    for_each_streamed([&](const Streamed& tile) {
      Scores scores = multiply<Config::kQkDim>(p_.q, p_.k, tile);
      step_for(tile).modify(scores, tile.is_mixed);
      softmax.update(scores, [](int, float) {});
    });
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const float base = refine<Config>(terms[r], softmax, r, p_, work_.first_head);
      if (Scores::column_of(0) != 0 || row_of(r) >= work_.rows) continue;
      ptx::write(place_in(b_.terms, r), terms[r]);
      ptx::write<RowBase>(place_in(b_.bases, r), base);
    }
    __syncthreads();
  }

  // Computes and stores one share of the columns of the block's gradients.
  ATTN_DEVICE void differentiate(int share) const {
    Share<Config::kQkDim> d_qk;
    Share<Config::kVDim> d_v;
    d_qk.fill(0.f);
    d_v.fill(0.f);
    for_each_streamed([&](const Streamed& tile) {
      // 1. S = Q K^T, and P = exp(S - lse).
      Scores scores = multiply<Config::kQkDim>(p_.q, p_.k, tile);
      const Step step = step_for(tile);
      const auto terms_of = [&](int r) { return read_terms(b_, work_.sequence, step.query(r)); };
      Scores slopes = step.modify(scores, tile.is_mixed);
      subtract_bases(scores, b_, work_.sequence, [&](int r) { return step.query(r); });
      step.exponentiate(scores, slopes, [&](int r) { return terms_of(r).offset; });
      const auto kept = step.draw();

      // 2. dV += P^T dO.
      if constexpr (kOwnsKeys) {
        step.drop(scores, kept);
        products_.template accumulate<Config::kVDim>(d_v, scores, share * d_v.kWidth, tile.rows,
                                                     rows_of(b_.d_out, tile));
      }

      // 3. dP = dO V^T, dS = P (dP - delta), and either dK += dS^T Q or dQ += dS K.
      Scores d_scores = multiply<Config::kVDim>(b_.d_out, p_.v, tile);
      step.differentiate(p_, d_scores, slopes, kept, [&](int r) { return terms_of(r).delta; });
      products_.template accumulate<Config::kQkDim>(d_qk, d_scores, share * d_qk.kWidth, tile.rows,
                                                    rows_of(kOwnsKeys ? p_.q : p_.k, tile));
    });
    store<Config::kQkDim>(d_qk, p_.scoring.scale, this->d_qk(), share);
    if constexpr (kOwnsKeys) store<Config::kVDim>(d_v, late_gain<Config>(p_), b_.d_v, share);
  }

  // Stores `result` x `factor` as that share of the columns of `to`.
  template <int Dim>
  ATTN_DEVICE void store(Share<Dim>& result, float factor, const Tensor& to, int share) const {
    const int first_column = share * result.kWidth;
    ATTN_UNROLL
    for (int r = 0; r < result.kRows; ++r) {
      u8* row = rows_of(to, first_row())(result.row_of(r));
      if (row == nullptr) continue;
      result.scale_row(r, factor);
      store_row<Element, 1>(result, r, row + first_column * sizeof(Element), Dim - first_column);
    }
  }

  const Params& p_;
  const BackwardParams& b_;
  const Work& work_;
  const Products products_;
};

}  // namespace attn
