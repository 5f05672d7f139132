//! `attn-tuning.json`: finding, reading, writing and merging it, and what a build takes from it.

mod file;
mod merge;
mod records;
mod watch;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use file::{
    Check, Measured, Rates, Shape, Timing, TunedGpu, TunedKernel, TunedShape, TuningFile, Verdict,
};
pub use records::for_build;
pub(crate) use watch::path_to_watch;

use crate::files::{absolute, variable, write_whole};
use crate::{Error, Result, yaml};

/// The variable that names the file.
pub const VARIABLE: &str = "ATTN_TUNING";
/// Its name beside `variants.yaml`.
pub const FILE: &str = "attn-tuning.json";

const MAX_BYTES: usize = 32 << 20;

/// The file that [`VARIABLE`] names, if it is set.
pub fn named() -> Option<PathBuf> {
    variable(VARIABLE).map(|path| absolute(path.into()))
}

/// Where the tuning of the file at `variants` is, or would be.
pub fn path_for(variants: &Path) -> PathBuf {
    named().unwrap_or_else(|| variants.with_file_name(FILE))
}

impl TuningFile {
    /// attn's own, which every build follows where the user's file has nothing to say.
    pub fn defaults() -> Result<Self> {
        Self::parse(include_bytes!("../../default-tuning.json"), "default-tuning.json")
    }

    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(Error::unreadable(path))?;
        Self::parse(&bytes, &path.display().to_string())
    }

    /// As [`Self::read`], but empty if there is no such file.
    pub fn read_if_present(path: &Path) -> Result<Self> {
        if path.exists() { Self::read(path) } else { Ok(Self::default()) }
    }

    /// Reads the contents of a file called `name`.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object with `version` and `gpus`")]
        struct Header {
            version: u32,
        }
        if bytes.len() > MAX_BYTES {
            return Err(Error::Input(format!("{name} is larger than the limit of 32 MiB")));
        }
        let text = yaml::decode(bytes);
        let damaged = |error: serde_json::Error| {
            let how = attn_spec::text::one_line(&error.to_string());
            let remedy = match text.lines().any(|line| line.starts_with("<<<<<<<")) {
                true => "it holds a merge conflict, so give both sides to `attn tune --merge`",
                false => {
                    "restore it, or delete it and run `attn tune`; if a later release wrote it, upgrade attn"
                }
            };
            let how = attn_spec::text::shorten(&how, 400);
            Error::Input(format!("the tuning file {name} is damaged: {how}; remedy: {remedy}"))
        };
        match serde_json::from_str::<Header>(&text).map_err(damaged)?.version {
            Self::VERSION => {
                serde_json::from_str::<Self>(&text).map_err(damaged)?.within_limits(name)
            }
            other => Err(Error::Input(format!(
                "the tuning file {name} has format version {other}, and this release of attn reads version {}; \
                 remedy: upgrade attn, or delete the file and run `attn tune`",
                Self::VERSION
            ))),
        }
    }

    fn within_limits(self, name: &str) -> Result<Self> {
        let kernels = || self.gpus.iter().flat_map(|gpu| &gpu.kernels);
        let counts = [
            ("GPUs", Some(self.gpus.len()), 256),
            ("kernels for one GPU", self.gpus.iter().map(|gpu| gpu.kernels.len()).max(), 4096),
            ("checks of one kernel", kernels().map(|kernel| kernel.checks.len()).max(), 4096),
            ("shapes of one kernel", kernels().map(|kernel| kernel.shapes.len()).max(), 4096),
        ];
        match counts.into_iter().find(|&(_, count, most)| count > Some(most)) {
            Some((what, _, most)) => Err(Error::Input(format!(
                "the tuning file {name} has more than {most} {what}, which is the limit"
            ))),
            None => Ok(self),
        }
    }

    /// Writes it whole or not at all. What could not be read back is not written.
    pub fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)
            .map_err(|error| Error::Failed(error.to_string()))?
            + "\n";
        Self::parse(text.as_bytes(), &format!("that would replace {}", path.display()))?;
        write_whole(path, text.as_bytes())
    }
}
