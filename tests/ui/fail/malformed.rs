use attn::attention_kernel;

#[attention_kernel(variant = "prefill", dtype = f16, dtype = bf16)]
struct Repeated;

#[attention_kernel(variant = "prefill", softcap)]
struct NoValue;

#[attention_kernel(variant = "prefill")]
struct HasFields(u32);

fn main() {}
