# The kernels that the tests of the Rust API call. The command's tests cover the combinations.
version: 1
archs: [sm_80, sm_89, sm_90a, sm_120]

variants:
  every:
    dtype: [f16, bf16]
    head_dim: [64, 128, 256]
    mask: [none, causal, causal_top_left]
  serving:
    dtype: f16
    head_dim: 64
    mask: window
    layout: [varlen, paged]
    softmax: [vanilla, learnable]
    split_kv: true
    archs: [sm_89]
  packed: { dtype: f16, head_dim: 64, mask: window, layout: varlen, archs: [sm_89, sm_90] }
  decode: { dtype: bf16, head_dim: 128, mask: causal, layout: paged, split_kv: true }
  latent: { dtype: bf16, head_dim: 576/512, layout: paged, archs: [sm_89] }
  fp8_cache: { dtype: f16, kv_dtype: e4m3, head_dim: 48, layout: paged, archs: [sm_80, sm_89] }
  fp8_paged: { dtype: e4m3, out_dtype: bf16, head_dim: 48, layout: paged, archs: [sm_89] }
  portable_cache: { dtype: f32, head_dim: 21/5, layout: paged, family: portable, archs: [sm_89] }
  options:
    dtype: f16
    head_dim: 64
    mask: window
    softmax: learnable
    softcap: true
    alibi: true
    bias: true
    dropout: true
    max_logit: true
    backward: true
    bias_grad: true
    archs: [sm_89]
  training:
    dtype: f16
    head_dim: [64, 128]
    mask: window
    layout: varlen
    backward: true
    deterministic: [true, false]
    archs: [sm_89]
  hopper_training:
    dtype: f16
    head_dim: [128, 256]
    mask: window
    layout: varlen
    backward: true
    deterministic: [true, false]
    family: wgmma
    archs: [sm_90]
  sage: { dtype: f16, head_dim: 128, quant: int8_fp8, accum: [fp32+fp16, fp32+fp32], archs: [sm_89] }
  f16_sums: { dtype: f16, head_dim: 64, accum: [fp16, fp16+fp32], archs: [sm_89] }
  fp8: { dtype: [e4m3, mxfp8], out_dtype: [f16, bf16, e4m3], head_dim: 128, split_kv: true, archs: [sm_120] }
  hopper_only: { dtype: bf16, head_dim: 64, family: wgmma, archs: [sm_89, sm_90] }
  hopper_first: { dtype: bf16, head_dim: 64, family: wgmma, otherwise: [{ family: mma }], archs: [sm_89] }
  last_resort: { dtype: f16, head_dim: 64, otherwise: [{ family: portable }], archs: [sm_89] }
  documents:
    dtype: f16
    head_dim: 64
    backward: true
    inputs: { doc: i32, table: f32 }
    visible: doc[batch][query] == doc[batch][key] && key <= query
    score: score + table[head][(query - key).abs().min(3)]
    archs: [sm_89]
  strided: { dtype: f16, head_dim: 64, mask: causal, visible: key % 2 == 0, archs: [sm_89] }
  halved: { dtype: f16, head_dim: 64, mask: causal, visible: key < kv_len / 2, archs: [sm_89] }
  stale: { dtype: f16, head_dim: 64, layout: padded, block_mask: 128, bias: true, backward: true, archs: [sm_89] }
  stale_int8: { dtype: f16, head_dim: 64, layout: padded, block_mask: 128, quant: int8_fp8, accum: fp32+fp32, family: wgmma, archs: [sm_90] }
  masked: { dtype: f16, head_dim: 64, layout: padded, bool_mask: true, block_mask: 128, backward: true, archs: [sm_89, sm_90] }
