// Single-instruction arithmetic and conversions.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn::ptx {

ATTN_DEVICE float negative_infinity() { return __int_as_float(0xff800000); }

ATTN_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ATTN_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ATTN_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ATTN_DEVICE float multiply_rounding_up(float a, float b) {
  float y;
  asm("mul.rp.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Rounds two floats to `Element` and packs them, `low` at the lower address.
template <class Element> ATTN_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSame<Element, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<Element, bf16>, "no packed conversion to this type");
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace attn::ptx
