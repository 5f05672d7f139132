# What `python -m attn_kernels` checks, times or builds in a folder without a variants.yaml: the
# usual kernels of the drop-ins. Calls are not limited to these.
version: 1
archs: [native]

variants:
  prefill: { dtype: [f16, bf16], head_dim: [64, 128], mask: [none, causal] }
  masked: { dtype: bf16, head_dim: 128, bool_mask: true }
  training: { dtype: bf16, head_dim: 128, mask: causal, backward: true, deterministic: [true, false] }
  decode: { dtype: bf16, head_dim: 128, mask: causal, layout: paged, split_kv: true }
  sage:
    dtype: f16
    head_dim: 128
    quant: int8_fp8
    accum: fp32+fp16
    otherwise:
      - { accum: fp32+fp32 }
      - { quant: int8_f16, accum: fp32 }
      - { quant: none, accum: fp32 }
