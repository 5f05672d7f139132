version: 1
archs: [sm_80, sm_89, sm_90a, sm_120]
variants:
  prefill: { dtype: bf16, head_dim: 64, mask: causal, layout: varlen }
  decode: { dtype: bf16, head_dim: 64, mask: causal, layout: paged, split_kv: true }
