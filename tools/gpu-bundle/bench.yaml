# The kernels that are timed. f16 runs the same instructions as bf16, at the same rate.
version: 1

variants:
  training: { dtype: bf16, head_dim: [64, 128], mask: [none, causal], backward: true }
  unordered: { dtype: bf16, head_dim: [64, 128], mask: causal, backward: true, deterministic: false }
  hopper_unordered: { dtype: bf16, head_dim: [64, 128], backward: true, deterministic: false, archs: [sm_90] }
  hopper_training: { dtype: bf16, head_dim: [192/128, 256], mask: causal, backward: true, deterministic: [true, false], archs: [sm_90] }
  wide: { dtype: bf16, head_dim: 256, mask: [none, causal] }
  odd: { dtype: bf16, head_dim: [72, 96] }
  packed: { dtype: bf16, head_dim: 128, mask: causal, layout: varlen }
  window: { dtype: bf16, head_dim: 64, mask: window, layout: varlen, softmax: learnable }
  bias: { dtype: bf16, head_dim: 64, bias: true }
  sparse: { dtype: bf16, head_dim: 128, block_mask: 128 }
  decode: { dtype: bf16, kv_dtype: [bf16, e4m3], head_dim: [128, 576/512], mask: causal, layout: paged, split_kv: true }
  int8_f16: { dtype: f16, head_dim: 128, quant: int8_f16, accum: [fp32, fp16+fp32] }
  int8_fp8: { dtype: bf16, head_dim: 128, quant: int8_fp8, accum: [fp32+fp32, fp32+fp16] }
  fp8: { dtype: [e4m3, mxfp8], out_dtype: bf16, head_dim: 128 }
  fp4: { dtype: bf16, head_dim: 128, quant: nvfp4, archs: [sm_120, sm_121] }
  blackwell: { family: tcgen05, dtype: [bf16, e4m3], out_dtype: bf16, head_dim: 128, mask: [none, causal], archs: [sm_100, sm_103, sm_110] }
