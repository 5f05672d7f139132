# Every kind of kernel that attn has. The tests and the GPU bundle build this file.
version: 1
archs: [sm_80, sm_89, sm_90a, sm_120]

variants:
  every:
    dtype: [f16, bf16]
    head_dim: [64, 128, 256]
    mask: [none, causal, causal_top_left]
