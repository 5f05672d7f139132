// A softmax warp of the tcgen05 family. It brings its 32 rows of Q, turns each S into P, and at the
// end writes the output.
#pragma once

#include <attn/core/epilogue.cuh>
#include <attn/core/score_pipeline.cuh>
#include <attn/kernels/tcgen05_load.cuh>
#include <attn/kernels/tcgen05_rows.cuh>

namespace attn {

template <class Config, class Tile> class SoftmaxWarp {
  using Block = TensorBlock<Config, Tile>;
  using Scores = WholeRows<Tile::kKeys>;
  using Output = WholeRows<Config::kVDim>;
  using Pipeline = ScorePipeline<Config, Scores>;
  static_assert(Pipeline::kAllowsGqaPacking);

 public:
  // `warp` counts the block's softmax warps.
  ATTN_DEVICE SoftmaxWarp(const Params& p, const Block& block, const Work& work, int warp)
      : p_(p),
        block_(block),
        work_(work),
        tile_(warp / kWarpgroupWarps),
        first_row_(work.first_row + warp * kWarpSize),
        pipeline_(p, work, first_row_) {}

  template <class Walk> ATTN_DEVICE void run(const Walk& walk) {
    Output output;
    if (walk.is_empty()) {
      output.fill(0.f);
    } else {
      load_q();
      walk.for_each([&](auto boundary, auto keys) {
        attend_tile<decltype(boundary)::kValue>(Walk::start_of(keys), walk.is_mixed(keys));
      });
      await_products();
      output.load(block_.output(tile_));
    }
    write_output(output, walk);
  }

 private:
  ATTN_DEVICE int row() const { return first_row_ + ptx::lane(); }

  ATTN_DEVICE void load_q() const {
    const u8* own = work_.sequence.locate_query(p_.q, work_.query(p_, row()));
    gather_rows(Block::q(tile_), u32(first_row_ - work_.first_row) % kQueryTileRows,
                row() < work_.rows ? own : nullptr);
    ptx::commit_copies();
    ptx::wait_for_copies();
    ptx::publish_to_async_proxy();
    Block::operands_ready(tile_).pass();
  }

  ATTN_DEVICE void await_products() {
    Block::products_done(tile_).take(parity_);
    parity_ ^= 1;
    __syncwarp();
  }

  // One step of the main loop: from S to P, for the keys from `key`.
  template <bool Boundary> ATTN_DEVICE void attend_tile(int key, bool is_mixed) {
    const auto inputs = pipeline_.template load_inputs<Boundary>(key, is_mixed);
    await_products();
    Scores scores;
    scores.load(block_.scores(tile_));
    // A factor is sent as soon as it is known, so that O is corrected under the exponentials. An
    // 8-bit softmax always gives a 1 first.
    constexpr int kIdleCalls = Pipeline::kRescalesEveryTile;
    int calls = 0;
    pipeline_.template softmax<Boundary>(scores, inputs, key, is_mixed, [&](int, float factor) {
      if (++calls > kIdleCalls) send(factor);
    });
    if (calls == kIdleCalls) send(1.f);
    scores.template store<typename Arithmetic<Config>::Weight>(block_.scores(tile_));
    ptx::wait_for_column_stores();
    Block::operands_ready(tile_).pass();
  }

  ATTN_DEVICE void send(float factor) const {
    Block::factor(tile_) = factor;
    Block::factors_ready(tile_).pass();
  }

  template <class Walk> ATTN_DEVICE void write_output(Output& output, const Walk& walk) const {
    RowStats stats[1];
    pipeline_.finish(output, stats);
    if constexpr (Config::kLayout == Layout::paged) {
      if (Block::lacked_a_page()) pipeline_.poison_rows_that_lack_pages(stats, walk);
    }
    const Epilogue<Config, Output> epilogue{p_, work_, first_row_, 0};
    if (!epilogue.finish(output, stats)) return;
    if constexpr (Arithmetic<Config>::kFp8Input) {
      epilogue.store(output);
    } else if (row() < work_.rows) {
      store_row<typename Config::OutElement, 8>(output, 0, epilogue.locate_row(row()),
                                                Config::kVDim);
    }
  }

  const Params& p_;
  const Block& block_;
  const Work& work_;
  const int tile_;
  const int first_row_;
  Pipeline pipeline_;
  u32 parity_ = 0;
};

}  // namespace attn
