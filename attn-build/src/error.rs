use std::fmt::{self, Display};
use std::io;
use std::path::Path;

/// Why a build stopped. The text names the cause and, where there is one, the remedy.
#[derive(Debug)]
pub enum Error {
    /// A file, a variable or an argument is malformed.
    Input(String),
    /// The input is sound, and it was refused or a tool failed.
    Failed(String),
}

/// The result of a step of the build.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Failed(format!("cannot {verb} {}: {error}", path.display()))
    }

    /// For a file that the user named.
    pub fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Input(format!("cannot read {}: {error}", path.display()))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Input(text) | Self::Failed(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Error {}
