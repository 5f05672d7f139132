//! Reading the environment and writing files, the same way everywhere.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::Path;

use crate::{Error, Result};

/// The value of a variable, unless it is unset or blank.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.to_string_lossy().trim().is_empty())
}

/// Writes `path` whole or not at all, creating its folder if need be.
pub fn write_whole(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        // Renaming over /dev/null or a pipe would replace it.
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            return fs::write(path, contents);
        }
        let folder = path.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        // Opened like any other file, so that it gets the usual permissions.
        let mut file = tempfile::Builder::new()
            .prefix(".partial")
            .make_in(folder, |at| fs::File::create_new(at))?;
        file.write_all(contents)?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(Error::cannot("write", path))
}
