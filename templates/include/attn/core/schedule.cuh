// Which tile of queries a block works on.
#pragma once

#include <attn/core/params.cuh>

namespace attn {

struct Work {
  int batch;
  int head;
  int kv_head;
  int q_tile;

  // `batch_head` counts query heads across the batch.
  static ATTN_DEVICE Work of(u32 batch_head, u32 q_tile, const ForwardParams& p) {
    const u32 head = batch_head % p.heads;
    return {int(batch_head / p.heads), int(head), int(head / p.group), int(q_tile)};
  }

  // Tiles are numbered along one axis, since only the grid's x reaches past 65,535. Heads are taken
  // in sections whose K and V fit the L2 cache together. Within a section the last queries come
  // first: under a causal mask they see the most keys, and the short rows then fill the tail.
  static ATTN_DEVICE Work at(u32 index, const ForwardParams& p) {
    const u32 section_size = p.section_heads * p.q_tiles;
    const u32 first_head = index / section_size * p.section_heads;
    const u32 heads_here = min(p.section_heads, p.batch * p.heads - first_head);
    const u32 within = index % section_size;
    return of(first_head + within % heads_here, p.q_tiles - 1 - within / heads_here, p);
  }
};

// Calls `visit` with each tile that falls to this block of a grid that stays resident. The shares
// are fixed in advance, so no counter needs memory of the caller's, or resetting between launches.
// `Uneven` says that later queries see more keys.
template <bool Uneven, class Visit>
ATTN_DEVICE void for_each_work(const ForwardParams& p, Visit visit) {
  const u32 heads = p.batch * p.heads;
  const u32 tiles = heads * p.q_tiles;
  // Sections would each begin again with long rows, which fixed shares cannot balance. Instead a
  // block takes a head's long tile and then the matching short one: all such pairs cost the same.
  const bool in_pairs = Uneven && p.section_heads < heads && tiles > gridDim.x;
  const u32 pairs = (p.q_tiles + 1) / 2;
  ATTN_NO_UNROLL
  for (u32 round = 0;; ++round) {
    Work work;
    if (in_pairs) {
      const u32 pair = round / 2 * gridDim.x + blockIdx.x;
      const u32 short_tile = pair % pairs, long_tile = p.q_tiles - 1 - short_tile;
      if (pair >= heads * pairs) return;
      if (round % 2 == 1 && short_tile == long_tile) continue;
      work = Work::of(pair / pairs, round % 2 == 0 ? long_tile : short_tile, p);
    } else {
      // Every other round runs backwards, so the block with the longest tile gets the shortest
      // next.
      const u32 place = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
      if (round * gridDim.x + place >= tiles) return;
      work = Work::at(round * gridDim.x + place, p);
    }
    visit(work);
  }
}

// The address of one token of one head.
ATTN_DEVICE u8* locate(const Tensor& t, int batch, int head, int token) {
  return reinterpret_cast<u8*>(t.address) + batch * t.batch_stride + head * t.head_stride +
         token * t.token_stride;
}

}  // namespace attn
