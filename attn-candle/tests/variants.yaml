version: 1
archs: [sm_89, sm_90a]
variants:
  # Before the others, so that flash_attn would find it first if it took a narrow mode.
  sage: { dtype: f16, head_dim: 64, quant: int8_f16 }
  prefill: { dtype: bf16, head_dim: 128, mask: causal }
  plain: { dtype: f16, head_dim: 64, mask: [none, causal] }
  windowed: { dtype: f16, head_dim: 64, mask: window, layout: [dense, varlen], alibi: [false, true] }
  capped: { dtype: f16, head_dim: 64, mask: window, layout: [dense, varlen], alibi: true, softcap: true }
  decode: { dtype: f16, head_dim: 64, mask: causal, layout: paged, split_kv: true, max_logit: true }
  latent: { dtype: f16, head_dim: 320/256 }
  training: { dtype: f16, head_dim: 64, mask: causal, backward: true }
  widest: { dtype: f16, head_dim: 512, backward: true, deterministic: false, family: mma }
  sinks: { dtype: f16, head_dim: 64, layout: varlen, softmax: learnable, bias: true, dropout: true, backward: true, bias_grad: true }
  precise: { dtype: f32, head_dim: 64, family: portable, bias: true, backward: true, deterministic: [true, false] }
  fp8: { dtype: e4m3, out_dtype: [f16, bf16], head_dim: 64 }
  documents:
    dtype: f16
    head_dim: 64
    layout: padded
    bool_mask: true
    block_mask: 64
    backward: true
    inputs: { doc: i32, near: f32 }
    visible: doc[batch][query] == doc[batch][key]
    score: score + near[head][(query - key).abs()]
  mm_prefix:
    dtype: f16
    head_dim: 64
    layout: paged
    inputs: { spans: i32 }
    visible: spans[batch][query][0] <= key && key < spans[batch][query][1]
