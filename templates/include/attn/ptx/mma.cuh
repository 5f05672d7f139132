// Warp-level tensor-core instructions.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn::ptx {

// Loads four 8 x 8 matrices. Lanes 8i to 8i + 7 give the row addresses of matrix i.
ATTN_DEVICE void load_matrices(u32 (&m)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(address)
               : "memory");
}

ATTN_DEVICE void load_matrices_transposed(u32 (&m)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(address)
               : "memory");
}

// The reverse of `load_matrices`, from sm_90.
ATTN_DEVICE void store_matrices(u32 address, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

#define ATTN_MMA_M16N8K16(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
               ".f32"                                                             \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d (16 x 8) += a (16 x 16) * b (16 x 8).
template <class Element> ATTN_DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kSame<Element, f16>) {
    ATTN_MMA_M16N8K16("f16");
  } else {
    static_assert(kSame<Element, bf16>, "no m16n8k16 instruction for this type");
    ATTN_MMA_M16N8K16("bf16");
  }
}

#undef ATTN_MMA_M16N8K16

}  // namespace attn::ptx
