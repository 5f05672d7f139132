// Which tile of queries a block works on.
#pragma once

#include <attn/core/params.cuh>

namespace attn {

struct Work {
  int batch;
  int head;
  int kv_head;
  int q_tile;

  // Tiles are numbered along one axis, since only the grid's x reaches past 65,535. Heads are taken
  // in sections whose K and V fit the L2 cache together. Within a section the last queries come
  // first: under a causal mask they see the most keys, and the short rows then fill the tail.
  static ATTN_DEVICE Work at(u32 index, const ForwardParams& p) {
    const u32 section_size = p.section_heads * p.q_tiles;
    const u32 first_head = index / section_size * p.section_heads;
    const u32 heads_here = min(p.section_heads, p.batch * p.heads - first_head);
    const u32 within = index % section_size;
    const u32 batch_head = first_head + within % heads_here;
    const u32 head = batch_head % p.heads;
    return {int(batch_head / p.heads), int(head), int(head / p.group),
            int(p.q_tiles - 1 - within / heads_here)};
  }
};

// The address of one token of one head.
ATTN_DEVICE u8* locate(const Tensor& t, int batch, int head, int token) {
  return reinterpret_cast<u8*>(t.address) + batch * t.batch_stride + head * t.head_stride +
         token * t.token_stride;
}

}  // namespace attn
