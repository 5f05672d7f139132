# The first check: each family and pass once, and what the simulator is least sure of. That is packed
# tensors on wgmma, each at the start of its allocation, its 64-byte swizzle, and long sums on FP8
# tensor cores.
version: 1

variants:
  training: { dtype: bf16, head_dim: 128, mask: causal, backward: true, deterministic: [true, false] }
  packed: { dtype: bf16, head_dim: 128, mask: window, layout: varlen, softmax: learnable, softcap: true, max_logit: true }
  paged: { dtype: bf16, head_dim: 128, mask: causal, layout: paged, split_kv: true }
  narrow_swizzle: { dtype: bf16, head_dim: 96 }
  portable: { dtype: f32, head_dim: 50, mask: causal, layout: paged, split_kv: true, family: portable }
  int8_fp8: { dtype: f16, head_dim: 128, quant: int8_fp8, accum: [fp32, fp32+fp32], layout: varlen, mask: causal }
  fp8: { dtype: [e4m3, mxfp8], out_dtype: bf16, head_dim: 128, split_kv: true }
