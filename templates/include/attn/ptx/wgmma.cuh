// Warpgroup MMA: four warps multiply 64 rows, asynchronously, with the right operand in shared
// memory.
#pragma once

#include <attn/ptx/base.cuh>

namespace attn::ptx {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;

// Registers move between the warpgroups of a block. A claim waits until others have freed enough.
template <int Registers> ATTN_DEVICE void free_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers> ATTN_DEVICE void claim_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Orders earlier register accesses before the products that follow.
ATTN_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

ATTN_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most the newest `Pending` groups are unfinished.
template <int Pending> ATTN_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler takes a product's results to be ready at once. This keeps their uses on the same
// side of a fence or a wait as the source has them.
template <int Blocks> ATTN_DEVICE void hold(float (&d)[Blocks][4]) {
  ATTN_UNROLL
  for (int i = 0; i < Blocks * 4; ++i) asm volatile("" : "+f"(d[i / 4][i % 4]));
}

template <int Blocks> ATTN_DEVICE void hold(u32 (&a)[Blocks][4]) {
  ATTN_UNROLL
  for (int i = 0; i < Blocks * 4; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
}

// An operand in shared memory, in rows of 128 or 64 swizzled bytes. This is the low word of its
// descriptor. The high word follows from that width: the swizzle, and the bytes in eight rows.
struct SharedOperand {
  u32 word;

  // `panel_bytes` leads from one panel to the next, and matters only if the operand is transposed.
  static ATTN_DEVICE SharedOperand at(u32 address, u32 panel_bytes = 16) {
    return {(address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16};
  }

  ATTN_DEVICE SharedOperand operator+(u32 bytes) const { return {word + (bytes >> 4)}; }
};

// d (64 x Width) is a warpgroup's product over 16 of the sum. Inline PTX cannot loop over operands,
// so the lists for each width are built up below, each from the one before.
template <int Width> struct Wgmma;

// clang-format off
#define ATTN_D8(c, i) c(d[i][0]), c(d[i][1]), c(d[i][2]), c(d[i][3])
#define ATTN_D16(c, i) ATTN_D8(c, i), ATTN_D8(c, i + 1)
#define ATTN_D32(c, i) ATTN_D16(c, i), ATTN_D16(c, i + 2)
#define ATTN_D64(c, i) ATTN_D32(c, i), ATTN_D32(c, i + 4)
#define ATTN_VALUES_32(c) ATTN_D32(c, 0)
#define ATTN_VALUES_64(c) ATTN_D64(c, 0)
#define ATTN_VALUES_80(c) ATTN_VALUES_64(c), ATTN_D16(c, 8)
#define ATTN_VALUES_96(c) ATTN_VALUES_80(c), ATTN_D16(c, 10)
#define ATTN_VALUES_128(c) ATTN_VALUES_96(c), ATTN_D32(c, 12)
#define ATTN_VALUES_160(c) ATTN_VALUES_128(c), ATTN_D32(c, 16)
#define ATTN_VALUES_192(c) ATTN_VALUES_160(c), ATTN_D32(c, 20)
#define ATTN_VALUES_224(c) ATTN_VALUES_192(c), ATTN_D32(c, 24)
#define ATTN_VALUES_256(c) ATTN_VALUES_224(c), ATTN_D32(c, 28)

#define ATTN_NAMES_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ATTN_NAMES_64 ATTN_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ATTN_NAMES_80 ATTN_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39"
#define ATTN_NAMES_96 ATTN_NAMES_80 \
  ",%40,%41,%42,%43,%44,%45,%46,%47"
#define ATTN_NAMES_128 ATTN_NAMES_96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ATTN_NAMES_160 ATTN_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define ATTN_NAMES_192 ATTN_NAMES_160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define ATTN_NAMES_224 ATTN_NAMES_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define ATTN_NAMES_256 ATTN_NAMES_224 \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// The arguments after `width` are the numbers of the operands that follow d.
#define ATTN_SHARED_PRODUCT(type, high, width, a_, b_, accumulate_, transposed)              \
  asm volatile("{\n.reg .b64 a, b;\n.reg .pred p;\n"                                         \
               "mov.b64 a, {%" #a_ ", " #high "};\nmov.b64 b, {%" #b_ ", " #high "};\n"      \
               "setp.ne.u32 p, %" #accumulate_ ", 0;\n"                                      \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type         \
               " {" ATTN_NAMES_##width "}, a, b, p, 1, 1, " transposed ";\n}"                \
               : ATTN_VALUES_##width("+f") : "r"(a.word), "r"(b.word), "r"(u32(accumulate)))
#define ATTN_REGISTER_PRODUCT(type, high, width, a0, a1, a2, a3, b_)                         \
  asm volatile("{\n.reg .b64 b;\nmov.b64 b, {%" #b_ ", " #high "};\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type         \
               " {" ATTN_NAMES_##width "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "},"        \
               " b, 1, 1, 1, 1;\n}"                                                          \
               : ATTN_VALUES_##width("+f") : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.word))
#define ATTN_FOR_SWIZZLE(product, type, ...)                                                 \
  static_assert(RowBytes == 128 || RowBytes == 64, "no such swizzle");                       \
  if constexpr (RowBytes == 128) product(type, 0x40000040, __VA_ARGS__);                     \
  else product(type, 0x80000020, __VA_ARGS__)
#define ATTN_FOR_ELEMENT(product, ...)                                                       \
  static_assert(kSame<Element, f16> || kSame<Element, bf16>, "no wgmma for this type");      \
  if constexpr (kSame<Element, f16>) { ATTN_FOR_SWIZZLE(product, f16, __VA_ARGS__); }        \
  else { ATTN_FOR_SWIZZLE(product, bf16, __VA_ARGS__); }
#define ATTN_WGMMA(width, i0, i1, i2, i3, i4)                                                \
  template <> struct Wgmma<width> {                                                          \
    /* d = a b^T, or d += a b^T. The rows of both operands run along the sum. */             \
    template <class Element, int RowBytes = 128> static ATTN_DEVICE void by_transpose(       \
        float (&d)[width / 8][4], SharedOperand a, SharedOperand b, bool accumulate) {       \
      ATTN_FOR_ELEMENT(ATTN_SHARED_PRODUCT, width, i0, i1, i2, "0, 0");                      \
    }                                                                                        \
    /* d = a^T b, or d += a^T b. The columns of both operands run along the sum. */          \
    template <class Element, int RowBytes = 128> static ATTN_DEVICE void transpose_by(       \
        float (&d)[width / 8][4], SharedOperand a, SharedOperand b, bool accumulate) {       \
      ATTN_FOR_ELEMENT(ATTN_SHARED_PRODUCT, width, i0, i1, i2, "1, 1");                      \
    }                                                                                        \
    /* d += a b, with a in registers as for mma.sync. */                                     \
    template <class Element, int RowBytes = 128> static ATTN_DEVICE void add(                \
        float (&d)[width / 8][4], const u32 (&a)[4], SharedOperand b) {                      \
      ATTN_FOR_ELEMENT(ATTN_REGISTER_PRODUCT, width, i0, i1, i2, i3, i4);                    \
    }                                                                                        \
  };

ATTN_WGMMA(32, 16, 17, 18, 19, 20)
ATTN_WGMMA(64, 32, 33, 34, 35, 36)
ATTN_WGMMA(80, 40, 41, 42, 43, 44)
ATTN_WGMMA(96, 48, 49, 50, 51, 52)
ATTN_WGMMA(128, 64, 65, 66, 67, 68)
ATTN_WGMMA(160, 80, 81, 82, 83, 84)
ATTN_WGMMA(192, 96, 97, 98, 99, 100)
ATTN_WGMMA(224, 112, 113, 114, 115, 116)
ATTN_WGMMA(256, 128, 129, 130, 131, 132)

// The products of 8-bit operands, over 32 of the sum. They cannot transpose, so the rows of both
// operands run along the sum. Rows are 128 or 64 swizzled bytes long.
template <int RowBytes> ATTN_DEVICE u64 describe(SharedOperand operand) {
  static_assert(RowBytes == 128 || RowBytes == 64);
  return u64(RowBytes == 128 ? 0x40000040 : 0x80000020) << 32 | operand.word;
}

ATTN_DEVICE void wgmma_int8(u32 (&d)[16][4], u64 a, u64 b, bool accumulate) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %66, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" ATTN_NAMES_128 "}, %64, %65, p;\n}"
               : ATTN_VALUES_128("+r") : "l"(a), "l"(b), "r"(u32(accumulate)));
}

ATTN_DEVICE void wgmma_e4m3(float (&d)[16][4], u64 a, u64 b, bool accumulate) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %66, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
               " {" ATTN_NAMES_128 "}, %64, %65, p, 1, 1;\n}"
               : ATTN_VALUES_128("+f") : "l"(a), "l"(b), "r"(u32(accumulate)));
}

#define ATTN_WGMMA_E4M3(width, a0, a1, a2, a3, b_, accumulate_)                              \
  ATTN_DEVICE void wgmma_e4m3(float (&d)[width / 8][4], const u32 (&a)[4], u64 b,            \
                              bool accumulate) {                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %" #accumulate_ ", 0;\n"                  \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3"              \
                 " {" ATTN_NAMES_##width "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "},"      \
                 " %" #b_ ", p, 1, 1;\n}"                                                    \
                 : ATTN_VALUES_##width("+f")                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(accumulate))); \
  }

ATTN_WGMMA_E4M3(64, 32, 33, 34, 35, 36, 37)
ATTN_WGMMA_E4M3(128, 64, 65, 66, 67, 68, 69)
// clang-format on

}  // namespace attn::ptx
