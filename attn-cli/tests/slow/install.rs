//! `cargo install` gives a whole `attn`, simulator and templates included.

use std::fs;

use crate::support::{Finish, ONE, Scratch};

/// The working tree, committed to a repository of its own in `repo`.
fn snapshot() -> Scratch {
    let scratch = Scratch::new(ONE);
    let listing = scratch
        .command("git")
        .current_dir(xtask::root())
        .args(["ls-files", "--cached", "--others", "--exclude-standard"])
        .exits(0)
        .out;
    for (file, contents) in
        listing.lines().filter_map(|file| Some((file, fs::read(xtask::root().join(file)).ok()?)))
    {
        scratch.write(&format!("repo/{file}"), contents);
    }
    for arguments in
        ["init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m snapshot"]
    {
        scratch.command("git").args(["-C", "repo"]).args(arguments.split(' ')).exits(0);
    }
    scratch
}

fn works_without_its_sources(scratch: &Scratch) {
    fs::remove_dir_all(scratch.path("repo")).unwrap();
    let attn = scratch.path("installed/bin/attn");
    scratch
        .command(&attn)
        .args(["sim", "--gpu", "l4", "--"])
        .arg(&attn)
        .arg("selftest")
        .exits(0)
        .prints("1 passed, 0 failed");
}

#[test]
fn from_a_git_url() {
    let scratch = snapshot();
    let url = format!("file://{}", scratch.path("repo").display()).replace(' ', "%20");
    scratch
        .cargo("", "install attn-cli --debug --locked --root installed --git")
        .arg(url)
        .env("NVCC", "none")
        .exits(0);
    works_without_its_sources(&scratch);
}

#[test]
fn from_packaged_archives() {
    let scratch = snapshot();
    scratch.cargo("repo", "package --workspace --no-verify").exits(0);
    let mut patches = String::from("[patch.crates-io]\n");
    for name in [
        "attn-build",
        "attn-cli",
        "attn-kernels",
        "attn-macros",
        "attn-runtime",
        "attn-sim",
        "attn-spec",
    ] {
        let folder = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        scratch
            .command("tar")
            .arg("xf")
            .arg(xtask::target().join(format!("downstream/package/{folder}.crate")))
            .exits(0);
        patches += &format!("{name} = {{ path = '{folder}' }}\n");
    }
    scratch.write(".cargo/config.toml", patches);
    let source = format!("attn-cli-{}", env!("CARGO_PKG_VERSION"));
    scratch
        .cargo("", "install --debug --root installed --path")
        .arg(source)
        .env("NVCC", "none")
        .exits(0);
    works_without_its_sources(&scratch);
}
