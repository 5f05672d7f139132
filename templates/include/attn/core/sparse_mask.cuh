// The masks that may hide any key from any query: a boolean tensor, a tensor with an entry for each
// block, and the user's `visible` function (FlexAttention's mask_mod).
#pragma once

#include <attn/core/accumulator.cuh>
#include <attn/core/function.cuh>
#include <attn/core/sequence.cuh>
#include <attn/ptx/math.cuh>

namespace attn {

// What the user's functions are told of one score.
ATTN_DEVICE Point point_of(const Sequence& sequence, Query query, int key) {
  return {sequence.index, query.head, query.token, key, sequence.q.len, sequence.kv.len};
}

// A bit for each of a tile's `Width` keys.
template <int Width> struct KeyBits {
  static constexpr int kWords = (Width + 31) / 32;
  u32 word[kWords];

  ATTN_DEVICE bool has(int c) const { return (word[c / 32] & 1u << c % 32) != 0; }
};

// The queries that it is asked about must lie within the sequence, which must have a key.
template <class Config> struct SparseMask {
  static constexpr bool kHasBlocks = Config::kBlockSide != 0;
  // Whether a key's neighbours say nothing about it.
  static constexpr bool kIsByElement = Config::kBoolMask || Config::kVisible;

  const Params& p;
  const Sequence& sequence;

  // Whether all of these masks let `query` see `key`, which is within the sequence.
  ATTN_DEVICE bool shows(Query query, int key) const {
    return block_shows(query, key) & tensor_shows(query, key) & function_shows(query, key);
  }

  // The row and the column of the block mask that a query and a key fall in.
  static ATTN_DEVICE int block_row(int token) { return u32(token) / Config::kBlockSide; }
  ATTN_DEVICE int block_column(int key) const { return u32(position(key)) / Config::kBlockSide; }

  ATTN_DEVICE bool has_block(int head, int row, int column) const {
    return ptx::read<u8>(locate(p.block_mask, sequence.index, head, row), column) != 0;
  }

  // Sets the hidden scores to -inf, in a tile that begins at `first_key`, a multiple of its width.
  // `query_of` gives each row's query. What becomes of keys past the end is left to `Mask`.
  template <class Scores, class QueryOf>
  ATTN_DEVICE void apply(Scores& scores, QueryOf query_of, int first_key) const {
    apply_blocks(scores, query_of, first_key);
    const auto key_of = [&](int c) { return first_key + Scores::column_of(c); };
    if constexpr (Config::kBoolMask) {
      if ((p.attn_mask.token_stride | p.attn_mask.head_stride) == 0) {
        // One row serves the whole sequence, as for key padding, so each column is read once.
        hide_unless(scores, [&](int, int c) { return tensor_shows({}, key_of(c)); });
      } else {
        hide_unless(scores, [&](int r, int c) { return tensor_shows(query_of(r), key_of(c)); });
      }
    }
    if constexpr (Config::kVisible) {
      hide_unless(scores, [&](int r, int c) { return function_shows(query_of(r), key_of(c)); });
    }
  }

  // The keys from `first_key` that the tensor and the function show to `query`.
  template <int Width> ATTN_DEVICE KeyBits<Width> shown_keys(Query query, int first_key) const {
    constexpr int kWords = KeyBits<Width>::kWords;
    KeyBits<Width> shown{};
    // Unrolled, every load of the tile would start at once, and their addresses would spill.
    ATTN_NO_UNROLL
    for (int key = first_key; key != first_key + 32 * kWords; key += 32) {
      u32 word = 0;
      ATTN_UNROLL
      for (int c = 0; c < 32; ++c) {
        if (tensor_shows(query, key + c) & function_shows(query, key + c)) word |= 1u << c;
      }
      ATTN_UNROLL
      for (int w = 0; w < kWords; ++w) shown.word[w] = w + 1 < kWords ? shown.word[w + 1] : word;
    }
    return shown;
  }

  // `apply`, for a thread that holds one whole row and has its `shown_keys`.
  template <class Scores, class QueryOf>
  ATTN_DEVICE void apply(Scores& scores, QueryOf query_of, int first_key,
                         const KeyBits<Scores::kWidth>& shown) const {
    apply_blocks(scores, query_of, first_key);
    hide_unless(scores, [&](int, int c) { return shown.has(c); });
  }

 private:
  template <class Scores, class Shows>
  static ATTN_DEVICE void hide_unless(Scores& scores, Shows shows) {
    for_each_value<Scores>([&](int r, int c) {
      if (!shows(r, c)) scores.at(r, c) = ptx::negative_infinity();
    });
  }

  template <class Scores, class QueryOf>
  ATTN_DEVICE void apply_blocks(Scores& scores, QueryOf query_of, int first_key) const {
    if constexpr (kHasBlocks) {
      // An aligned run of this many keys lies in one block, unless padding has shifted it.
      constexpr int kRun = smaller(Scores::kWidth & -Scores::kWidth, Config::kBlockSide);
      hide_unless(scores, [&](int r, int c) {
        const int run = Scores::column_step(c) / kRun * kRun;
        const int column = Config::kLayout == Layout::padded ? Scores::column_of(c) : run;
        return block_shows(query_of(r), first_key + column);
      });
    }
  }

  // Where `key` lies along a mask tensor. One past the end counts as the last.
  ATTN_DEVICE int position(int key) const {
    return sequence.left_padding<Config::kLayout>() + min(key, sequence.kv.len - 1);
  }

  ATTN_DEVICE bool block_shows(Query query, int key) const {
    if constexpr (kHasBlocks) {
      return has_block(query.head, block_row(query.token), block_column(key));
    } else {
      return true;
    }
  }

  ATTN_DEVICE bool tensor_shows(Query query, int key) const {
    if constexpr (!Config::kBoolMask) return true;
    const u8* row = locate(p.attn_mask, sequence.index, query.head, query.token);
    return ptx::read<u8>(row, u32(position(key))) != 0;
  }

  ATTN_DEVICE bool function_shows(Query query, int key) const {
    if constexpr (Config::kVisible) {
      return Config::Functions::visible(p.inputs, point_of(sequence, query, key));
    } else {
      return true;
    }
  }
};

}  // namespace attn
