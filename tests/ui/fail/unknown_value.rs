use attn::attention_kernel;

#[attention_kernel(variant = "prefill", dtype = bf61, head_dim = wide, mask = casual)]
struct Kernel;

fn main() {}
