// The operations of a variant's `visible` and `score`, which are FlexAttention's mask_mod and
// score_mod. The stub's `struct Functions` is generated from them.
//
// Each is pure and defined for all operands, so the compiler may share it between the scores of a
// row or a column, and hoist it out of a loop.
#pragma once

#include <attn/core/params.cuh>
#include <attn/ptx/convert.cuh>
#include <attn/ptx/math.cuh>

namespace attn {

// Where a score lies. `query` and `key` count from the start of their own sequence.
struct Point {
  int batch, head, query, key, q_len, kv_len;
};

namespace function {

// Integers wrap, and a shift takes its count modulo 32.
ATTN_DEVICE int add(int a, int b) { return int(u32(a) + u32(b)); }
ATTN_DEVICE int subtract(int a, int b) { return int(u32(a) - u32(b)); }
ATTN_DEVICE int multiply(int a, int b) { return int(u32(a) * u32(b)); }
ATTN_DEVICE int magnitude(int a) { return max(a, subtract(0, a)); }
ATTN_DEVICE int shift_left(int a, int b) { return int(u32(a) << (b & 31)); }
ATTN_DEVICE int shift_right(int a, int b) { return a >> (b & 31); }

// Whether `b` is 0 or -1, by which C++ cannot divide every integer.
ATTN_DEVICE bool is_awkward(int b) { return u32(b) + 1 < 2; }

// `a / b`, or 0 if `b` is 0. For both awkward divisors that is `a * b`.
ATTN_DEVICE int quotient(int a, int b) {
  const int product = multiply(a, b), ordinary = a / (is_awkward(b) ? 1 : b);
  return is_awkward(b) ? product : ordinary;
}

// `a % b`, with the sign of `a`, or 0 if `b` is 0.
ATTN_DEVICE int modulo(int a, int b) { return a % (is_awkward(b) ? 1 : b); }

// With `Exact`, these five are as precise as the host's. Otherwise they take one MUFU instruction.
template <bool Exact> ATTN_DEVICE float divide(float a, float b) {
  return Exact ? __fdiv_rn(a, b) : a * ptx::reciprocal(b);
}

template <bool Exact> ATTN_DEVICE float exponential(float x) {
  return Exact ? expf(x) : ptx::exp2(x * ptx::kLog2E);
}

template <bool Exact> ATTN_DEVICE float logarithm(float x) {
  return Exact ? logf(x) : ptx::log2(x) * ptx::kLn2;
}

template <bool Exact> ATTN_DEVICE float hyperbolic_tangent(float x) {
  return Exact ? tanhf(x) : ptx::tanh(x);
}

template <bool Exact> ATTN_DEVICE float square_root(float x) {
  if constexpr (Exact) {
    return __fsqrt_rn(x);
  } else {
    float y;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
  }
}

// The two halves of `clamp`. Unlike `fmaxf` and `fminf`, they pass a NaN on.
ATTN_DEVICE float at_least(float x, float bound) {
#if __CUDA_ARCH__ >= 800
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(bound));
  return y;
#else
  return (x != x) | (bound != bound) ? ptx::not_a_number() : fmaxf(x, bound);
#endif
}

ATTN_DEVICE float at_most(float x, float bound) { return ptx::minimum(x, bound); }

// What a load reads in place of an element that is out of range.
template <int Bytes> __device__ const u32 kZero = 0;

// The `Bytes` at `address`, or 0 unless `valid`. It chooses an address and always loads, because
// ptxas merges equal loads only if they have no predicate.
template <int Bytes> ATTN_DEVICE u32 read_or_zero(u64 address, bool valid) {
  const u64 zero = __cvta_generic_to_global(&kZero<Bytes>);
  u32 bits;
  asm("ld.global.nc.u%2 %0, [%1];" : "=r"(bits) : "l"(valid ? address : zero), "n"(8 * Bytes));
  return bits;
}

// The element of `input` at `indices`, as a bool, an int or a float. Out of range it is 0.
template <class Element, class... Indices>
ATTN_DEVICE auto load(const Input& input, Indices... indices) {
  constexpr int kRank = sizeof...(Indices);
  const u32 size[] = {input.size0, input.size1, input.size2, input.size3};
  // As a u32, a negative index is beyond every size.
  const u32 index[4] = {u32(indices)...};
  bool valid = kRank > 0 || input.address != 0;
  u32 offset = 0;
  ATTN_UNROLL
  for (int axis = 0; axis < kRank; ++axis) {
    valid &= index[axis] < size[axis];
    offset = offset * size[axis] + index[axis];
  }
  const u32 bits =
      read_or_zero<sizeof(Element)>(input.address + u64(offset) * sizeof(Element), valid);
  if constexpr (kSame<Element, bool>) {
    return bits != 0;
  } else if constexpr (kSame<Element, i32>) {
    return int(bits);
  } else {
    return ptx::unpack<Element>(bits, 0);
  }
}

}  // namespace function
}  // namespace attn
