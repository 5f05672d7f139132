//! Compiles `stand-in/` into a shared library, for the crate to embed.
//!
//! `cargo install` installs no shared library, and stable cargo cannot depend on one. So rustc is run
//! directly, which is why the stand-in uses nothing but `std`. It is optimised in every profile.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=stand-in");
    let output = PathBuf::from(env::var("OUT_DIR")?).join("stand-in");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([
        "stand-in/lib.rs",
        "--crate-name=attn_stand_in",
        "--crate-type=cdylib",
        "--edition=2024",
    ]);
    rustc.args([
        "-Copt-level=3",
        "-Ccodegen-units=1",
        "-Cstrip=symbols",
        "--cap-lints=allow",
        "--target",
        &env::var("TARGET")?,
    ]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        // It is never unloaded, because it finishes queued work when the process exits.
        rustc.arg("-Clink-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    }
    if !rustc.arg("-o").arg(output).status()?.success() {
        return Err("rustc could not compile the stand-in libcuda".into());
    }
    Ok(())
}
