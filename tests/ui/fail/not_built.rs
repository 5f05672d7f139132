use attn::attention_kernel;

#[attention_kernel(variant = "prefill", dtype = bf16, mask = causal_top_left)]
struct NotListed;

#[attention_kernel(variant = "blackwell")]
struct ForNoChosenArchitecture;

fn main() {}
