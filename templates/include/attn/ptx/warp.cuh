// Votes and shuffles. Every lane of the warp must call them.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn::ptx {

inline constexpr u32 kAllLanes = 0xffffffff;

ATTN_DEVICE int lane() { return threadIdx.x % kWarpSize; }

// The shuffle proves to ptxas that the index is the same in every lane, so that branches on it
// need no reconvergence and addresses built from it can live in uniform registers.
ATTN_DEVICE int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

ATTN_DEVICE bool any_lane(bool predicate) { return __any_sync(kAllLanes, predicate); }

// A bit for each lane in which `predicate` holds.
ATTN_DEVICE u32 lanes_with(bool predicate) { return __ballot_sync(kAllLanes, predicate); }

ATTN_DEVICE int count_lanes(bool predicate) { return __popc(lanes_with(predicate)); }

// The lowest lane in which `predicate` holds, or -1.
ATTN_DEVICE int first_lane(bool predicate) { return __ffs(lanes_with(predicate)) - 1; }

// The `value` of `lane`, which counts within this lane's aligned group of `Lanes`.
template <int Lanes = kWarpSize, class T> ATTN_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane, Lanes);
}

// The maximum and the sum over each aligned group of `Lanes` lanes, by butterfly shuffles.
template <int Lanes> ATTN_DEVICE float max_over(float x) {
  ATTN_UNROLL
  for (int step = 1; step < Lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int Lanes> ATTN_DEVICE int max_over(int x) {
  ATTN_UNROLL
  for (int step = 1; step < Lanes; step *= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int Lanes> ATTN_DEVICE float sum_over(float x) {
  ATTN_UNROLL
  for (int step = 1; step < Lanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// The sum of `x` over this lane and those before it: an inclusive scan.
template <class T> ATTN_DEVICE T sum_up_to_lane(T x) {
  ATTN_UNROLL
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, x, step);
    if (lane() >= step) x += earlier;
  }
  return x;
}

}  // namespace attn::ptx
