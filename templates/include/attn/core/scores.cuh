// The score modifications, which come between Q K^T and the masks: softcap, bias, ALiBi and the
// user's `score` function (FlexAttention's score_mod), in that order.
#pragma once

#include <attn/core/sparse_mask.cuh>

namespace attn {

// The softmax scale is folded into the FMA before exp2, so no step here spends a multiplication on
// it. A score in a register is therefore the true score over a unit, which depends on the options:
//
//   after Q K^T     q . k                                the unit is scale x descale
//   after softcap   tanh(q . k x scale x descale / cap)  the unit is the cap
//   after a bias    the true score                       the unit is 1
//   after `score`   its result, less a constant factor   the unit is that factor
//
// ALiBi keeps the unit that it finds. The descale is that of 8-bit inputs, and otherwise 1.
template <class Config, class Scores> class ScoreMod {
  using Element = typename Config::Element;
  static constexpr int kRows = Scores::kRows;
  static constexpr int kPerWord = sizeof(Element) == 2 ? 2 : 1;

 public:
  // This thread's share of a tile of the bias, in the tensor's own type.
  struct Biases {
    u32 word[kRows][Scores::kColumns / kPerWord];
  };

  // `query_of` gives each row's query, and `descale_of` the real value of 1 in its Q K^T.
  template <class QueryOf, class DescaleOf>
  ATTN_DEVICE ScoreMod(const Params& p, const Sequence& sequence, QueryOf query_of,
                       DescaleOf descale_of)
      : scoring_(p.scoring),
        inputs_(p.inputs),
        last_key_(sequence.kv.len - 1),
        left_padding_(sequence.left_padding<Config::kLayout>()) {
    ATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Query query = query_of(r);
      descale_[r] = descale_of(r);
      if constexpr (Config::kBias) {
        bias_[r] = locate(scoring_.bias, sequence.index, query.head, query.token) +
                   left_padding_ * sizeof(Element);
      }
      if constexpr (Config::kAlibi) {
        const float slope = ptx::read<float>(scoring_.slopes, query.head);
        slope_[r] = Config::kBias ? slope : slope * ptx::reciprocal(unit(r));
        diagonal_[r] = query.token + sequence.kv.len - sequence.q.len - Scores::column_of(0);
      }
      if constexpr (Config::kScore) point_[r] = point_of(sequence, query, Scores::column_of(0));
    }
  }

  // The factor from a modified score of row `r` to an exponent of 2: its unit times log2(e).
  ATTN_DEVICE float scale_log2(int r) const {
    return scoring_.scale_log2 *
           (Config::kSoftcap || Config::kBias || Config::kScore ? 1.f : descale_[r]);
  }

  // The address of the bias of row `r` for the first key.
  ATTN_DEVICE const u8* bias_row(int r) const { return bias_[r]; }

  // Starts loading a tile's bias. With `Ragged`, the tile may reach past the last key.
  template <bool Ragged> ATTN_DEVICE Biases load_biases(int first_key) const {
    Biases biases{};
    if constexpr (Config::kBias) {
      const int own_key = first_key + Scores::column_of(0);
      const auto load = [&](int r, int c) -> u32 {
        const int key = own_key + Scores::column_step(c);
        const int index = Ragged ? min(key, last_key_) : key;
        return ptx::read<If<kPerWord == 2, u16, u32>>(bias_[r], index);
      };
      constexpr bool kHasPairs = !Ragged && kPerWord == 2 && Scores::kColumnRun % 2 == 0;
      if (kHasPairs && scoring_.bias_in_words && (left_padding_ + first_key) % 2 == 0) {
        for_each_value<Scores>([&](int r, int c) {
          if (c % 2 != 0) return;
          biases.word[r][c / 2] =
              ptx::read<u32>(bias_[r] + 2 * own_key, Scores::column_step(c) / 2);
        });
      } else {
        for_each_value<Scores>([&](int r, int c) {
          u32& word = biases.word[r][c / kPerWord];
          word = c % kPerWord == 0 ? load(r, c) : word | load(r, c) << 16;
        });
      }
    }
    return biases;
  }

  // Replaces each score by its tanh. The cap that multiplies it becomes the unit.
  ATTN_DEVICE void softcap(Scores& scores) const {
    if constexpr (Config::kSoftcap) {
      for_each_value<Scores>([&](int r, int c) {
        const float x = scores.at(r, c) * (scoring_.scale_over_cap * descale_[r]);
        scores.at(r, c) = Arithmetic<Config>::kPortable ? tanhf(x) : ptx::tanh(x);
      });
    }
  }

  // Adds the bias and ALiBi's penalty to a tile that begins at `first_key`.
  ATTN_DEVICE void add(Scores& scores, const Biases& biases, int first_key) const {
    if constexpr (Config::kBias) {
      for_each_value<Scores>([&](int r, int c) {
        const float bias = ptx::unpack<Element>(biases.word[r][c / kPerWord], c % kPerWord);
        scores.at(r, c) = fmaf(scores.at(r, c), unit(r), bias);
      });
    }
    if constexpr (Config::kAlibi) {
      for_each_value<Scores>([&](int r, int c) {
        const float distance = float(diagonal_[r] - first_key) - float(Scores::column_step(c));
        scores.at(r, c) = fmaf(-slope_[r], fabsf(distance), scores.at(r, c));
      });
    }
  }

  // Replaces each score of a tile that begins at `first_key` by the result of the user's function.
  ATTN_DEVICE void apply_function(Scores& scores, int first_key) const {
    if constexpr (Config::kScore) {
      for_each_value<Scores>([&](int r, int c) {
        scores.at(r, c) = Config::Functions::template score<Arithmetic<Config>::kPortable>(
            inputs_, point(r, c, first_key), scores.at(r, c), Config::kBias ? 1.f : unit(r));
      });
    }
  }

  // Multiplies `d_scores` by that function's derivative at `scores`, which it has yet to change.
  ATTN_DEVICE void chain_function(Scores& d_scores, Scores& scores, int first_key) const {
    if constexpr (Config::kScore) {
      for_each_value<Scores>([&](int r, int c) {
        d_scores.at(r, c) *= Config::Functions::template slope<Arithmetic<Config>::kPortable>(
            inputs_, point(r, c, first_key), scores.at(r, c), Config::kBias ? 1.f : unit(r));
      });
    }
  }

 private:
  ATTN_DEVICE Point point(int r, int c, int first_key) const {
    Point at = point_[r];
    at.key += first_key + Scores::column_step(c);
    return at;
  }

  // The unit of a score of row `r` after `softcap` and before a bias.
  ATTN_DEVICE float unit(int r) const {
    return scoring_.unit * (Config::kSoftcap ? 1.f : descale_[r]);
  }

  const Scoring& scoring_;
  const Inputs& inputs_;
  int last_key_;
  int left_padding_;
  float descale_[kRows];
  const u8* bias_[kRows];
  float slope_[kRows];
  int diagonal_[kRows];
  // Of each row's first score in a tile that begins at key 0.
  Point point_[kRows];
};

}  // namespace attn
