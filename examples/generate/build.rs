//! Builds the kernels that this crate lists.

fn main() {
    attn_build::compile("variants.yaml");
}
