version: 1
archs: [sm_80, sm_89, sm_90a, sm_120]

variants:
  prefill: { dtype: bf16, head_dim: 128, mask: causal }
