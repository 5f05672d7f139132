// Runs of elements in global memory, as floats. Every output is rounded here or by `ptx::pack`,
// whichever kernel writes it.
#pragma once

#include <attn/ptx/convert.cuh>
#include <attn/ptx/memory.cuh>

namespace attn {

// The type that moves `Bytes` in one access.
template <int Bytes> using Bits =
    If<Bytes == 2, u16, If<Bytes == 4, u32, If<Bytes == 8, uint2, uint4>>>;

// `Count` neighbouring elements as they are stored, aligned to their size.
template <class Element, int Count> struct Run {
  static constexpr int kBytes = Count * sizeof(Element);
  static constexpr int kPerWord = 4 / sizeof(Element);
  static_assert(kBytes >= 2 && kBytes <= 16);

  alignas(kBytes < 4 ? 4 : kBytes) u32 word[divide_up(kBytes, 4)];

  static ATTN_DEVICE Run load(const u8* from) {
    Run run;
    if constexpr (kBytes == 2) {
      run.word[0] = ptx::read<u16>(from);
    } else {
      reinterpret_cast<Bits<kBytes>&>(run.word) = ptx::read<Bits<kBytes>>(from);
    }
    return run;
  }

  // Rounds `value(0)` to `value(Count - 1)`.
  template <class Value> static ATTN_DEVICE Run of(Value value) {
    Run run;
    ATTN_UNROLL
    for (int i = 0; i < Count; i += kPerWord) {
      u32& word = run.word[i / kPerWord];
      if constexpr (kPerWord == 1) {
        word = __float_as_uint(value(i));
      } else if constexpr (Count == 1) {
        word = ptx::narrow<Element>(value(i));
      } else if constexpr (kPerWord == 2) {
        word = ptx::pack<Element>(value(i), value(i + 1));
      } else {
        word = ptx::pack<Element>(value(i), value(i + 1), value(i + 2), value(i + 3));
      }
    }
    return run;
  }

  ATTN_DEVICE float operator[](int i) const {
    return ptx::unpack<Element>(word[i / kPerWord], i % kPerWord);
  }

  ATTN_DEVICE void store(u8* to) const {
    if constexpr (kBytes == 2) {
      ptx::write<u16>(to, word[0]);
    } else {
      ptx::write(to, reinterpret_cast<const Bits<kBytes>&>(word));
    }
  }
};

}  // namespace attn
