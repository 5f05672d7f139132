use attn::attention_kernel;

#[attention_kernel(variant = "prefil")]
struct Misspelt;

#[attention_kernel(dtype = f16)]
struct Unnamed;

fn main() {}
