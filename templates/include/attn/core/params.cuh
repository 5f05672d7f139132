#pragma once
#include <attn/ptx/base.cuh>
namespace attn {
struct Tensor { u64 address; i64 batch_stride; i64 token_stride; i64 head_stride; };
struct ForwardParams { Tensor q, k, v, out; u64 lse; i32 batch, heads, group, q_len, kv_len, q_tiles, section_heads; float scale_log2; };
}
