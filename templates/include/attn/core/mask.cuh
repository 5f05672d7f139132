// Which keys a query sees.
#pragma once

#include <attn/ptx/math.cuh>

namespace attn {

enum class MaskKind { none, causal, causal_top_left };

template <MaskKind Kind> struct Mask {
  int q_len;
  int kv_len;

  // Query `row` sees the keys before this one. It never falls as `row` grows, and may be negative.
  ATTN_DEVICE int end(int row) const {
    if constexpr (Kind == MaskKind::none) {
      return kv_len;
    } else if constexpr (Kind == MaskKind::causal) {
      return min(kv_len, kv_len - q_len + row + 1);
    } else {
      static_assert(Kind == MaskKind::causal_top_left);
      return min(kv_len, row + 1);
    }
  }

  // The keys that some real query among `rows` rows from `first_row` sees.
  ATTN_DEVICE int seen_by_any(int first_row, int rows) const {
    return first_row < q_len ? max(0, end(min(first_row + rows, q_len) - 1)) : 0;
  }

  // The keys that every query from `first_row` on sees.
  ATTN_DEVICE int seen_by_all(int first_row) const { return max(0, end(first_row)); }

  // Hides keys in a tile of scores whose corner is at (`first_row`, `first_key`).
  template <class Scores>
  ATTN_DEVICE void apply(Scores& scores, int first_row, int first_key) const {
    ATTN_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const int visible = end(first_row + Scores::row_of(r)) - first_key - Scores::column_of(0);
      ATTN_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) {
        if (Scores::column_step(c) >= visible) scores.at(r, c) = ptx::negative_infinity();
      }
    }
  }
};

}  // namespace attn
