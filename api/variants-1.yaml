# Every key, value and spelling of version 1. Later releases must read this file as it is.
version: 1
archs: [sm_75, "8.0+PTX", Ada, sm_90a, 120]
strict: false

common: &common
  dtype: [float16, BF16]
  head_dim: [64, 192/128]

variants:
  masks:
    <<: *common
    mask: [none, causal, causal_top_left, window]
    otherwise: [{ family: portable }]
  layouts: { dtype: bf16, head_dim: 128, layout: [dense, thd, paged], split_kv: [false, true] }
  scores:
    dtype: f16
    head_dim: 72
    layout: varlen
    softmax: [vanilla, off_by_one, learnable]
    softcap: true
    alibi: true
    bias: true
    dropout: true
    max_logit: true
    backward: true
  families: { dtype: f16, head_dim: 128, family: [auto, mma, wgmma, portable] }
  exact: { dtype: f32, head_dim: 50, family: portable }
  cache: { dtype: bf16, kv_dtype: e4m3, head_dim: 576/512, layout: paged }
  fp8: { dtype: [e4m3, mxfp8], out_dtype: [f16, bf16, e4m3], head_dim: 128, archs: [sm_120] }
  sums: { dtype: f16, head_dim: 64, quant: [none, int8_f16], accum: [fp32, fp16, fp16+fp32] }
  sage:
    dtype: f16
    head_dim: 128
    quant: int8_fp8
    pv_accum_dtype: fp32+fp16
    otherwise:
      - { accum: fp32+fp32 }
      - { quant: int8_f16, accum: fp32, split_kv: true }

guards:
  - id: long-kv-on-old-driver
    when: { arch: sm_120, driver: "<13.0", accum: fp32+fp16, kv_len: ">=4096" }
    reason: wrong results seen in production
    remedy: upgrade the driver to 13.0
  - id: small-batches
    when: { toolkit: ">=12.4, <12.8", q_len: [1, "!=7"], batch: "<=2", family: wgmma }
    reason: not yet trusted
    remedy: use a larger batch
