//! Tells dependants' build scripts where the templates are, and builds the default variants.

fn main() {
    attn_build::script::build_library(cfg!(feature = "default-variants"));
}
