// Dropout on the attention weights P. A weight's random bits depend on its position alone, so every
// tiling, the backward pass and the reference find the same ones.
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/core/params.cuh>
#include <attn/ptx/memory.cuh>

namespace attn {

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
ATTN_DEVICE Chunk philox(Chunk counter, u32 key0, u32 key1) {
  ATTN_UNROLL
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const u32(&x)[4] = counter.word;
    const u64 first = u64(0xd2511f53) * x[0], second = u64(0xcd9e8d57) * x[2];
    counter = {u32(second >> 32) ^ x[1] ^ key0, u32(second), u32(first >> 32) ^ x[3] ^ key1,
               u32(first)};
  }
  return counter;
}

// The call's dropout, with the key and the counter that follow from a seed and an offset on the
// device, if it has those.
ATTN_DEVICE Dropout dropout_of(const Params& p) {
  Dropout dropout = p.dropout;
  if (p.dropout_state != 0) {
    const u64 seed = ptx::read<u64>(p.dropout_state, 0) + p.dropout_seed;
    const u64 offset = ptx::read<u64>(p.dropout_state, 1) + p.dropout_offset;
    dropout.key0 = u32(seed);
    dropout.key1 = u32((seed ^ offset) >> 32);
    dropout.offset = u32(offset);
  }
  return dropout;
}

// Whether dropout keeps the weight of query `token` and `key`.
//
// A 16 x 16 block of weights takes 32 draws. Each has 16 bits for each of eight weights: queries i
// and i + 8, with keys 2j, 2j + 1, 2j + 8 and 2j + 9. `stream` numbers the heads across the batch.
ATTN_DEVICE bool dropout_keeps(const Dropout& dropout, u32 stream, u32 token, u32 key) {
  const Chunk counter{key / 16 * 4 + key % 8 / 2, token / 16 * 8 + token % 8, stream,
                      dropout.offset};
  const Chunk draw = philox(counter, dropout.key0, dropout.key1);
  // An index that varies would put the draw in local memory.
  const auto of_key = [&](int first) { return key & 8 ? draw.word[first + 1] : draw.word[first]; };
  const u32 word = token & 8 ? of_key(2) : of_key(0);
  // The bits below the high half cannot tip the comparison.
  return (key % 2 == 0 ? word << 16 : word) >= dropout.threshold;
}

// Whether a thread of `View` holds all eight weights of a draw, as in an MMA's fragments,
// transposed or not.
template <class View> inline constexpr bool kHoldsWholeDraws = false;
template <int Height, int Width>
inline constexpr bool kHoldsWholeDraws<Accumulator<Height, Width>> = true;
template <class Tile> inline constexpr bool kHoldsWholeDraws<Transposed<Tile>> =
    kHoldsWholeDraws<Tile>;

// Gives what `dropout_keeps` would, with one Philox call for eight weights. Needs
// `kHoldsWholeDraws<View>`.
template <class View, class Visit> ATTN_DEVICE void share_draws(const Dropout& dropout, u32 stream,
                                                                int first_token, int first_key,
                                                                Visit visit) {
  Chunk draws[View::kRows][View::kColumns];
  for_each_value<View>([&](int r, int c) {
    const int down = View::row_step(r), across = View::column_step(c);
    const int first_r = r - down / 8 % 2 * View::kRowRun, first_c = c - c % (2 * View::kColumnRun);
    if (r == first_r && c == first_c) {
      const u32 keys = u32(first_key) / 4 + View::column_of(0) / 2 + across / 16 * 4;
      const u32 queries = u32(first_token) / 2 + View::row_of(0) + down / 16 * 8 + down % 8;
      draws[r][c] = philox({keys, queries, stream, dropout.offset}, dropout.key0, dropout.key1);
    }
    const u32 word = draws[first_r][first_c].word[down / 8 % 2 * 2 + across / 8 % 2];
    const int half = View::kColumnRun == 2 ? c % 2 : View::column_of(0) % 2;
    visit(r, c, (half == 0 ? word << 16 : word) >= dropout.threshold);
  });
}

// Calls `visit(r, c, kept)` for each weight of a tile whose corner lies on multiples of 16.
template <class View, class Visit> ATTN_DEVICE void draw_dropout(const Params& p, u32 stream,
                                                                 int first_token, int first_key,
                                                                 Visit visit) {
  const Dropout dropout = dropout_of(p);
  if constexpr (kHoldsWholeDraws<View>) {
    share_draws<View>(dropout, stream, first_token, first_key, visit);
  } else {
    for_each_value<View>([&](int r, int c) {
      visit(r, c,
            dropout_keeps(dropout, stream, first_token + View::row_of(r),
                          first_key + View::column_of(c)));
    });
  }
}

}  // namespace attn
