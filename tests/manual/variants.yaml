# What the manual's fragments can name, besides the default variants and those of docs/recipes/.
# None of it is compiled, so an entry costs nothing.
version: 1

variants:
  packed: { dtype: bf16, head_dim: 128, mask: causal, layout: varlen }
  training: { dtype: bf16, head_dim: 128, mask: causal, backward: true }
  masked: { dtype: bf16, head_dim: 64, bool_mask: true }
  t5: { dtype: bf16, head_dim: 64, bias: true, backward: true, bias_grad: true, deterministic: [true, false] }
