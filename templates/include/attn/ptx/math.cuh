// Single-instruction arithmetic.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn::ptx {

inline constexpr float kLn2 = 0.693147180559945309f;
inline constexpr float kLog2E = 1.44269504088896341f;
inline constexpr float kHighest = 0x1.fffffep127f;

ATTN_DEVICE float negative_infinity() { return __int_as_float(0xff800000); }
ATTN_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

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

// The hardware's tanh, within a relative error of 2^-11.
ATTN_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The smaller of `a` and `b`. Unlike `fminf`, this passes a NaN on.
ATTN_DEVICE float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
#else
  return (a != a) | (b != b) ? not_a_number() : fminf(a, b);
#endif
}

ATTN_DEVICE u32 multiply_f16_pairs(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

ATTN_DEVICE float multiply_rounding_up(float a, float b) {
  float y;
  asm("mul.rp.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

}  // namespace attn::ptx
