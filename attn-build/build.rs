//! Records the machine that this crate runs on, which `cc` needs to be told outside a build script.

fn main() {
    let triple = std::env::var("TARGET").unwrap_or_default();
    println!("cargo::rustc-env=ATTN_BUILD_TRIPLE={triple}");
    println!("cargo::rerun-if-changed=build.rs");
}
