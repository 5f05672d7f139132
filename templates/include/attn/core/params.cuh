// Kernel parameters. Generated from attn-spec/src/params.rs by `cargo xtask generate`.
#pragma once

#include <stddef.h>

#include <attn/ptx/base.cuh>

namespace attn {

// A CUtensorMap.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A tensor of [batch, token, head, dim] whose last axis is contiguous.
struct Tensor {
  // Of its first element, in device memory.
  u64 address;
  // In bytes, like the other strides.
  i64 batch_stride;
  // From one token to the next.
  i64 token_stride;
  // From one head to the next.
  i64 head_stride;
};
static_assert(sizeof(Tensor) == 32);
static_assert(offsetof(Tensor, address) == 0);
static_assert(offsetof(Tensor, batch_stride) == 8);
static_assert(offsetof(Tensor, token_stride) == 16);
static_assert(offsetof(Tensor, head_stride) == 24);

// One forward call.
struct ForwardParams {
  // Queries.
  Tensor q;
  // Keys.
  Tensor k;
  // Values.
  Tensor v;
  // The result.
  Tensor out;
  // The address of a dense f32 [batch, head, query], or 0.
  u64 lse;
  // Sequences.
  i32 batch;
  // Query heads.
  i32 heads;
  // Query heads for each KV head.
  i32 group;
  // Queries in a sequence.
  i32 q_len;
  // Keys in a sequence.
  i32 kv_len;
  // Tiles of queries in a sequence.
  i32 q_tiles;
  // Query heads, counted across the batch, that are scheduled together.
  i32 section_heads;
  // The softmax scale times log2(e). It is positive.
  float scale_log2;
  // That, rounded up to a power of two.
  float exact_scale_log2;
};
static_assert(sizeof(ForwardParams) == 176);
static_assert(offsetof(ForwardParams, q) == 0);
static_assert(offsetof(ForwardParams, k) == 32);
static_assert(offsetof(ForwardParams, v) == 64);
static_assert(offsetof(ForwardParams, out) == 96);
static_assert(offsetof(ForwardParams, lse) == 128);
static_assert(offsetof(ForwardParams, batch) == 136);
static_assert(offsetof(ForwardParams, heads) == 140);
static_assert(offsetof(ForwardParams, group) == 144);
static_assert(offsetof(ForwardParams, q_len) == 148);
static_assert(offsetof(ForwardParams, kv_len) == 152);
static_assert(offsetof(ForwardParams, q_tiles) == 156);
static_assert(offsetof(ForwardParams, section_heads) == 160);
static_assert(offsetof(ForwardParams, scale_log2) == 164);
static_assert(offsetof(ForwardParams, exact_scale_log2) == 168);

// The tensors of a call, for kernels that move them by TMA.
struct TensorMaps {
  // Queries, in boxes of one consumer's rows.
  TensorMap q;
  // Keys, in boxes of one tile's rows.
  TensorMap k;
  // Values, like the keys.
  TensorMap v;
  // The result, like the queries.
  TensorMap out;
};
static_assert(sizeof(TensorMaps) == 512);
static_assert(offsetof(TensorMaps, q) == 0);
static_assert(offsetof(TensorMaps, k) == 128);
static_assert(offsetof(TensorMaps, v) == 256);
static_assert(offsetof(TensorMaps, out) == 384);

}  // namespace attn
