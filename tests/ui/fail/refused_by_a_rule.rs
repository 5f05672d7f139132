use attn::attention_kernel;

#[attention_kernel(variant = "sage", dtype = f16, accum = fp32+fp16)]
struct OldToolkit;

#[attention_kernel(variant = "hopper")]
struct WrongArchitecture;

#[attention_kernel(variant = "prefill", family = wgmma)]
struct WouldBeRefusedIfListed;

fn main() {}
