// Forward attention without tensor cores: the last resort, for any dtype, head dim and alignment.
//
// Where a row of the output is too wide for one block, the grid's z cuts it, and each block
// computes the scores anew.
#pragma once

#include <attn/core/epilogue.cuh>
#include <attn/core/score_pipeline.cuh>
#include <attn/core/walk.cuh>
#include <attn/kernels/portable_products.cuh>

namespace attn {

template <class Config, class Tile> class PortableForward {
  static constexpr int kWidth = share_of_columns(Config::kVDim, Tile::kColumnBlocks);
  using Products = PortableProducts<typename Config::Element, Tile, kWidth>;
  using Scores = typename Products::Product;
  using Output = typename Products::template Result<kWidth>;
  using Walk = decltype(walk_forward<Config, Tile::kRows, Tile::kKeys>(Params{}, Work{}));

 public:
  static constexpr int kSharedBytes = Products::kSharedBytes;
  // Whether a tile may hold several query heads of a GQA group.
  static constexpr bool kPacksGqa = ScorePipeline<Config, Scores>::kAllowsGqaPacking;

  static ATTN_DEVICE void run(const Params& p) {
    const Work work = Work::of_block<Config>(p);
    if (validate_work<Config>(p, work)) PortableForward(p, work).attend();
  }

 private:
  ATTN_DEVICE PortableForward(const Params& p, const Work& work)
      : p_(p), work_(work), walk_(walk_forward<Config, Tile::kRows, Tile::kKeys>(p, work)) {}

  ATTN_DEVICE void attend() {
    const Products products(work_.rows - work_.first_row);
    const int first_row = work_.first_row + products.first_row(),
              first_column = blockIdx.z * kWidth;
    ScorePipeline<Config, Scores> pipeline(p_, work_, first_row);
    Output output;
    output.fill(0.f);
    const auto rescale = [&](int r, float factor) { output.scale_row(r, factor); };
    const auto queries = [&](int row) { return locate_query(work_.first_row + row); };
    ATTN_NO_UNROLL
    for (auto tile = walk_.first(); walk_.has(tile); tile = walk_.next(tile)) {
      const int key = Walk::start_of(tile);
      const auto keys = [&](int row) { return locate_key(p_.k, key + row); };
      const auto values = [&](int row) { return locate_key(p_.v, key + row); };
      // S = Q K^T
      Scores scores = products.template multiply<Config::kQkDim>(queries, keys);
      // P = exp(S - max)
      const auto inputs = pipeline.template load_inputs<true>(key);
      pipeline.template softmax<true>(scores, inputs, key, walk_.is_mixed(tile), rescale);
      // O += P V
      products.template accumulate<Config::kVDim>(output, scores, first_column, walk_.end() - key,
                                                  values);
    }

    RowStats stats[Output::kRows];
    pipeline.finish(output, stats);
    if (Config::kLayout == Layout::paged && __syncthreads_or(lacked_a_page_)) {
      pipeline.poison_rows_that_lack_pages(stats, walk_);
    }
    const Epilogue<Config, Output> epilogue{p_, work_, first_row, first_column};
    if (epilogue.finish(output, stats)) epilogue.store(output);
  }

  ATTN_DEVICE const u8* locate_query(int row) const {
    return row < work_.rows ? work_.sequence.locate_query(p_.q, work_.query(p_, row)) : nullptr;
  }

  ATTN_DEVICE const u8* locate_key(const Tensor& t, int key) {
    if (key >= walk_.end()) return nullptr;
    if constexpr (Config::kLayout == Layout::paged) {
      const Pages pages{p_.batch, work_.sequence.index};
      const int page = pages.of(key);
      lacked_a_page_ |= !pages.exists(page);
      return pages.exists(page) ? pages.locate_key(t, work_.kv_head(p_), page, key) : nullptr;
    } else {
      return work_.sequence.locate_key(t, work_.kv_head(p_), key);
    }
  }

  const Params& p_;
  const Work& work_;
  const Walk walk_;
  bool lacked_a_page_ = false;
};

}  // namespace attn
