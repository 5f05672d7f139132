//! Finding a model's files, and fetching those that are missing.

use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use ureq::tls::{RootCerts, TlsConfig};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";

/// `model` itself if it is a folder, and otherwise a copy of that model in the user's cache.
pub(crate) fn folder(model: &str) -> Result<PathBuf> {
    if PathBuf::from(model).is_dir() {
        return Ok(model.into());
    }
    let is_word =
        |word: &str| word.starts_with(char::is_alphanumeric) && !word.contains(['/', '\\']);
    let is_name =
        model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name));
    ensure!(is_name, "`{model}` is neither a folder nor a name like `owner/model`");

    let folder =
        dirs::cache_dir().context("there is no cache folder")?.join("attn/models").join(model);
    let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls).build().new_agent();
    for file in [CONFIG, TOKENIZER, WEIGHTS].into_iter().filter(|file| !folder.join(file).exists())
    {
        let url = format!("{hub}/{model}/resolve/main/{file}");
        eprintln!("fetching {url}");
        let fetch = || -> Result<()> {
            let mut body = agent.get(&url).call()?.into_body().into_reader();
            fs::create_dir_all(&folder)?;
            // It gets its name only when it is whole.
            let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
            io::copy(&mut body, &mut partial)?;
            Ok(partial.persist(folder.join(file)).map(drop)?)
        };
        fetch().with_context(|| format!("cannot fetch {url}"))?;
    }
    Ok(folder)
}
