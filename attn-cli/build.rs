//! Embeds `templates/`, so that the command is one file.

use std::env;
use std::path::PathBuf;

use attn_build::files::write_whole;
use attn_build::script::TEMPLATES_VARIABLE;
use attn_build::templates::Templates;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = PathBuf::from(env::var(TEMPLATES_VARIABLE)?);
    println!("cargo::rerun-if-changed={}", folder.display());
    let files = serde_json::to_vec(Templates::read(&folder)?.files())?;
    Ok(write_whole(&PathBuf::from(env::var("OUT_DIR")?).join("templates.json"), &files)?)
}
