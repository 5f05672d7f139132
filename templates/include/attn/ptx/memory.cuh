// Shared and global accesses. Shared memory is named by its 32-bit address throughout.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn::ptx {

// Swizzles act on address bits up to the tenth, hence the alignment.
ATTN_DEVICE u32 dynamic_shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared));
}

template <class T> ATTN_DEVICE T& in_shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

ATTN_DEVICE void store_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

ATTN_DEVICE void store_shared(u32 address, const Chunk& c) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(c.word[0]),
               "r"(c.word[1]), "r"(c.word[2]), "r"(c.word[3])
               : "memory");
}

ATTN_DEVICE void store_shared(u32 address, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(pair.x), "f"(pair.y)
               : "memory");
}

ATTN_DEVICE float2 load_shared_pair(u32 address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(address)
               : "memory");
  return pair;
}

ATTN_DEVICE Chunk load_shared_chunk(u32 address) {
  Chunk c;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "r"(address)
               : "memory");
  return c;
}

// Element `index` of an array in global memory that no thread of this kernel writes.
template <class T> ATTN_DEVICE T read(const void* array, i64 index = 0) {
  return __ldg(static_cast<const T*>(array) + index);
}

template <class T> ATTN_DEVICE T read(u64 array, i64 index = 0) {
  return read<T>(reinterpret_cast<const void*>(array), index);
}

// A value in global memory that this kernel may write too.
template <class T> ATTN_DEVICE T read_coherently(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const T*>(address);
}

template <class T> ATTN_DEVICE void write(void* address, T value) {
  __builtin_assume(__isGlobal(address));
  *static_cast<T*>(address) = value;
}

// An atomic maximum. As integers, floats with the sign bit clear order like their values, and the
// others backwards.
ATTN_DEVICE void raise_to(float* address, float value) {
  if (__float_as_int(value) >= 0) {
    asm volatile("red.global.max.s32 [%0], %1;" ::"l"(address), "r"(__float_as_int(value)));
  } else {
    asm volatile("red.global.min.u32 [%0], %1;" ::"l"(address), "r"(__float_as_uint(value)));
  }
}

// Adds atomically, and does not wait. Four at once need sm_90.
ATTN_DEVICE void add_to(u8* address, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(x));
}

ATTN_DEVICE void add_to(u8* address, float4 x) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0
  // The vector form came with PTX 8.1, in CUDA 12.1.
  add_to(address, x.x);
  add_to(address + 4, x.y);
  add_to(address + 8, x.z);
  add_to(address + 12, x.w);
#else
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x.x), "f"(x.y),
               "f"(x.z), "f"(x.w));
#endif
}

ATTN_DEVICE void store_global(u8* address, const Chunk& c) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(c.word[0]),
               "r"(c.word[1]), "r"(c.word[2]), "r"(c.word[3])
               : "memory");
}

// Starts copying one chunk from global to shared memory, past the L1 cache.
ATTN_DEVICE void copy_async(u32 to, const u8* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

// As `copy_async`, but unless `valid` it reads nothing and writes zeros.
ATTN_DEVICE void copy_async_or_zero(u32 to, const u8* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// As `copy_async`, but it reads only the first `bytes`, and writes zeros for the rest.
ATTN_DEVICE void copy_start_async(u32 to, const u8* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// Starts copying two words, or unless `valid` writes zeros.
ATTN_DEVICE void copy_pair_async_or_zero(u32 to, const u8* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 8 : 0)
               : "memory");
}

ATTN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for the calling thread's own copies. Other threads see them after a barrier.
ATTN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// As `wait_for_copies`, but the group that was committed last may stay under way.
ATTN_DEVICE void wait_for_earlier_copies() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

}  // namespace attn::ptx
