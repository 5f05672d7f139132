// Tensor copies between global and shared memory. One thread starts a whole box; what lies outside
// the tensor is read as zeros, and not written.
#pragma once

#include <attn/ptx/barrier.cuh>

namespace attn::ptx {

// True in one lane of the warp. Unlike a test of the lane's number, this tells ptxas that there is
// only one, so the copies that it starts need no loop over lanes.
ATTN_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// The corner of a box, innermost axis first.
template <int Rank> struct Corner {
  int on[Rank];
};

// `map` is a tensor map among the kernel's `__grid_constant__` parameters. The `shared::cta`
// spelling would need CUDA 12.8; in a cluster of one block this means the same.
ATTN_DEVICE void load_box(u32 to, const void* map, Corner<4> at, Mbarrier delivered) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(at.on[0]), "r"(at.on[1]), "r"(at.on[2]), "r"(at.on[3]), "r"(delivered.address)
      : "memory");
}

ATTN_DEVICE void load_box(u32 to, const void* map, Corner<5> at, Mbarrier delivered) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(map), "r"(at.on[0]), "r"(at.on[1]), "r"(at.on[2]), "r"(at.on[3]), "r"(at.on[4]),
      "r"(delivered.address)
      : "memory");
}

ATTN_DEVICE void store_box(const void* map, Corner<4> at, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
      " [%0, {%1, %2, %3, %4}], [%5];" ::"l"(map),
      "r"(at.on[0]), "r"(at.on[1]), "r"(at.on[2]), "r"(at.on[3]), "r"(from)
      : "memory");
}

ATTN_DEVICE void store_box(const void* map, Corner<5> at, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
      " [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(map),
      "r"(at.on[0]), "r"(at.on[1]), "r"(at.on[2]), "r"(at.on[3]), "r"(at.on[4]), "r"(from)
      : "memory");
}

// Starts adding a run of floats to those in global memory, each atomically. It counts as a store.
// Both addresses and `bytes` are multiples of 16.
ATTN_DEVICE void start_adding(u8* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Waits until the calling thread's stores have read their shared memory.
ATTN_DEVICE void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// TMA and wgmma reach shared memory by a path of their own, and see ordinary writes only after
// this.
ATTN_DEVICE void publish_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace attn::ptx
