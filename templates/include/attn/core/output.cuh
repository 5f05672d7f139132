// Writing a warp's finished rows.
#pragma once

#include <attn/core/schedule.cuh>
#include <attn/ptx/memory.cuh>
#include <attn/ptx/warp.cuh>

namespace attn {

// Rounds `output` to `Element` and lays it out in `tile`, from `tile_row` down.
template <class Element, class Output, class Tile>
ATTN_DEVICE void stage_output(const Output& output, Tile tile, int tile_row) {
  ATTN_UNROLL
  for (int pair = 0; pair < Output::kColumns / 2; ++pair) {
    const u32 address = tile.at(tile_row + Output::row_of(0), pair % Tile::kPanelChunks) +
                        Output::column_of(0) * sizeof(Element);
    ATTN_UNROLL
    for (int r = 0; r < Output::kRows; ++r) {
      ptx::store_shared(address + Tile::step(8 * r, pair / Tile::kPanelChunks),
                        output.template packed<Element>(r, pair));
    }
  }
}

// Writes the log-sum-exp of the rows from `first_row`, if the caller asked for it.
template <class Output> ATTN_DEVICE void store_lse(const float (&lse)[Output::kRows],
                                                   const ForwardParams& p, const Work& work,
                                                   int first_row) {
  if (p.lse == 0 || Output::column_of(0) != 0) return;
  float* head = reinterpret_cast<float*>(p.lse) + i64(work.batch * p.heads + work.head) * p.q_len;
  ATTN_UNROLL
  for (int r = 0; r < Output::kRows; ++r) {
    const int row = first_row + Output::row_of(r);
    if (row < p.q_len) head[row] = lse[r];
  }
}

}  // namespace attn
