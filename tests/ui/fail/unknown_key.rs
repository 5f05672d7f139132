use attn::attention_kernel;

#[attention_kernel(variant = "prefill", headdim = 128, colour = red)]
struct Kernel;

fn main() {}
