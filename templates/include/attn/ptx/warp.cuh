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

// A quad is the four consecutive lanes that share a row of an accumulator.
ATTN_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

ATTN_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

}  // namespace attn::ptx
