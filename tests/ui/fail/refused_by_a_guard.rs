use attn::attention_kernel;

#[attention_kernel(variant = "guarded", dtype = f16, head_dim = 64)]
struct Kernel;

// Using the type adds no second error.
fn load() -> attn::Result<attn::Kernel<Kernel>> {
    Kernel::load(&attn::context(0)?)
}

fn main() {}
