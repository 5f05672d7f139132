# The kernels whose tile choices are compared. f16 runs the same instructions at the same rate.
version: 1

variants:
  sweep: { dtype: bf16, head_dim: [64, 128, 256], mask: [none, causal] }
