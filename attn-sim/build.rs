//! Compiles `stand-in/` into a shared library, for the crate to embed.
//!
//! `cargo install` installs no shared library, and stable cargo cannot depend on one. So rustc is run
//! directly, which is why the stand-in uses nothing but `std`. It is optimised in every profile.
//!
//! That takes half a minute, and the tests build this crate in six places. So `cargo xtask` names a folder in
//! `ATTN_STAND_IN_CACHE`, where each result is kept under a hash of all that it is made from.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

const SOURCES: &str = "stand-in";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCES}");
    let output = PathBuf::from(env::var("OUT_DIR")?).join("stand-in");
    let mut rustc = rustc()?;
    let kept = match env::var_os("ATTN_STAND_IN_CACHE") {
        Some(folder) => Some(Path::new(&folder).join(fingerprint(&rustc)?)),
        None => None,
    };
    if kept.as_ref().is_some_and(|kept| fs::copy(kept, &output).is_ok()) {
        return Ok(());
    }
    if !rustc.arg("-o").arg(&output).status()?.success() {
        return Err("rustc could not compile the stand-in libcuda".into());
    }
    Ok(kept.map_or(Ok(()), |kept| keep(&output, &kept))?)
}

fn rustc() -> Result<Command, env::VarError> {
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
    Ok(rustc)
}

/// Of the compiler's version, its arguments and the sources.
fn fingerprint(rustc: &Command) -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    Command::new(rustc.get_program()).arg("-vV").output()?.stdout.hash(&mut hasher);
    Vec::from_iter(rustc.get_args()).hash(&mut hasher);
    hash_files(Path::new(SOURCES), &mut hasher)?;
    Ok(format!("{:016x}", hasher.finish()))
}

fn hash_files(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        (path, fs::read(path)?).hash(hasher);
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut inside = entries.collect::<io::Result<Vec<_>>>()?;
    inside.sort();
    inside.iter().try_for_each(|path| hash_files(path, hasher))
}

/// Another build may be reading `kept`, so it appears whole.
fn keep(output: &Path, kept: &Path) -> io::Result<()> {
    let draft = kept.with_extension(process::id().to_string());
    kept.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(output, &draft)?;
    fs::rename(draft, kept)
}
