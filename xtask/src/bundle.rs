//! The GPU bundle: the `attn` command, the recorded tests and one script, in a folder that can be
//! copied to a machine that has nvcc and Python, and neither Rust nor a network.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use xtask::{cargo, files, root, run, target};

const MAX_BYTES: u64 = 40_000_000;
const SCRIPT: &str = "run_on_gpu.py";

pub(crate) fn make(folder: &Path) -> Result<()> {
    run(&mut cargo("build --locked --release --package attn-cli"))?;
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        ensure!(
            folder.join(SCRIPT).exists(),
            "{} is not empty, and is not an earlier bundle",
            folder.display()
        );
    }

    let program = format!("attn{EXE_SUFFIX}");
    let mut contents = vec![(target().join("release").join(&program), folder.join(&program))];
    for source in ["tools/gpu-bundle", "tests/data"].map(|source| root().join(source)) {
        for file in files(&source, "*")?
            .into_iter()
            .filter(|file| file.extension().is_none_or(|extension| extension != "pyc"))
        {
            contents.push((file.clone(), folder.join(file.strip_prefix(&source)?)));
        }
    }
    let mut bytes = 0;
    for (from, to) in contents {
        fs::create_dir_all(to.parent().unwrap_or(folder))?;
        bytes += fs::copy(from, to)?;
    }
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} B, and the limit is {MAX_BYTES} B");
    println!(
        "{} ({:.1} MB): copy it to the GPU's machine, and run `python3 {SCRIPT}` in it",
        folder.display(),
        bytes as f64 / 1e6
    );
    Ok(())
}
