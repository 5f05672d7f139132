//! This GPU's part of the tuning file, which is written whole after each result.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use attn_build::tuning::{
    Check, Rates, Shape, TunedGpu, TunedKernel, TunedShape, TuningFile, Verdict,
};
use attn_runtime::device::Device;
use attn_spec::text::quote;
use attn_spec::tuning::{Setup, Subject};
use attn_spec::{Config, Version};

use super::ranges;
use crate::failure::{Failure, Result};

/// What the results of a run hold for.
pub(super) struct Origin {
    pub(super) device: Device,
    pub(super) toolkit: Version,
    /// The digest of the kernels' sources.
    pub(super) sources: String,
}

impl Origin {
    fn has_compiled(&self, entry: &TunedKernel) -> bool {
        entry.toolkit == Some(self.toolkit) && entry.sources.as_ref() == Some(&self.sources)
    }

    /// Another toolkit's entry may be for another installation of attn, so it goes only in a run that starts afresh.
    fn replaces(&self, entry: &TunedKernel, is_afresh: bool) -> bool {
        let has_its_toolkit = entry.toolkit == Some(self.toolkit);
        entry.sources.as_ref().is_some_and(|sources| match *sources == self.sources {
            true => has_its_toolkit && is_afresh,
            false => has_its_toolkit || is_afresh,
        })
    }
}

pub(super) struct Store {
    /// Without one, nothing leaves memory.
    path: Option<PathBuf>,
    origin: Origin,
    /// As it was last read or written.
    file: TuningFile,
    /// The entries that this run goes on from.
    own: HashMap<Subject, TunedKernel>,
    /// Whether a kernel's first result replaces all that the file has of it.
    is_afresh: bool,
}

impl Store {
    /// Fails if the file is damaged, or could not be written.
    pub(super) fn open(path: Option<&Path>, origin: Origin, is_afresh: bool) -> Result<Self> {
        let file = path.map(TuningFile::read_if_present).transpose()?.unwrap_or_default();
        path.map(check_writable).transpose()?;
        let gpus = file.gpus.iter().filter(|gpu| gpu.name == origin.device.model && !is_afresh);
        let own =
            (gpus.flat_map(|gpu| &gpu.kernels).filter(|entry| origin.has_compiled(entry)).rev())
                .filter_map(|entry| Some((entry.subject().ok()?, entry.clone())))
                .collect();
        Ok(Self { path: path.map(Into::into), origin, file, own, is_afresh })
    }

    pub(super) fn file(&self) -> &TuningFile {
        &self.file
    }

    pub(super) fn verdict(&self, asked: &Config, setup: &Setup) -> Option<&Check> {
        self.own.get(&asked.into())?.check_of(setup)
    }

    pub(super) fn rules_out(&self, asked: &Config, setup: &Setup) -> bool {
        self.own.get(&asked.into()).is_some_and(|entry| entry.rules_out(setup))
    }

    pub(super) fn shape(&self, asked: &Config, shape: &Shape) -> Option<&TunedShape> {
        self.own.get(&asked.into())?.shapes.iter().find(|one| is_about(one, shape))
    }

    pub(super) fn needs_rates(&self) -> bool {
        let own = self.file.gpus.iter().find(|gpu| gpu.name == self.origin.device.model);
        // The copy rate comes first, and time may have run out after it.
        let rates = own.and_then(|gpu| gpu.rates.as_ref());
        self.is_afresh || rates.is_none_or(|rates| rates.matrix_flops.is_empty())
    }

    pub(super) fn put_rates(&mut self, rates: Rates) -> Result {
        self.update(|gpu, _| gpu.rates = Some(rates))
    }

    /// A failure stands, and takes with it the timings that rest on the setup.
    pub(super) fn put_check(&mut self, asked: &Config, check: Check) -> Result {
        self.update_entry(asked, |entry| {
            if check.verdict == Verdict::Failed {
                let is_it = |setup: &Setup| check.setup.condemns(setup);
                entry.shapes.retain(|TunedShape { choice, measured, .. }| {
                    let default = measured.as_ref().map(|measured| &measured.default.setup);
                    !default
                        .is_some_and(|default| is_it(default) || choice.as_ref().is_some_and(is_it))
                });
            }
            match entry.checks.iter_mut().find(|known| known.setup == check.setup) {
                Some(known) if known.verdict == Verdict::Failed => {}
                Some(known) => *known = check,
                None => entry.checks.push(check),
            }
        })
    }

    /// A shape that is there already keeps its range.
    pub(super) fn put_shape(&mut self, asked: &Config, new: TunedShape) -> Result {
        let Some(shape) = new.measured.as_ref().map(|measured| measured.shape) else {
            return Ok(());
        };
        self.update_entry(asked, |entry| {
            if let Some(known) = entry.shapes.iter_mut().find(|known| is_about(known, &shape)) {
                *known = TunedShape { calls: known.calls, ..new };
            } else {
                // The first range that covers a call holds, so those written by hand stay in front.
                let at = entry.shapes.iter().take_while(|known| known.measured.is_none()).count();
                entry.shapes.insert(at, new);
                ranges::separate(&mut entry.shapes);
            }
        })
    }

    fn update_entry(&mut self, asked: &Config, change: impl FnOnce(&mut TunedKernel)) -> Result {
        let subject = Subject::from(asked);
        let is_renewed = self.is_afresh && !self.own.contains_key(&subject);
        let entry = self.update(|gpu, origin| {
            let is_about_it = |entry: &TunedKernel| entry.subject() == Ok(subject);
            gpu.kernels.retain(|entry| !(is_about_it(entry) && origin.replaces(entry, is_renewed)));
            // Those were written by hand, and keep their choices.
            let for_all_sources = gpu.kernels.iter_mut().filter(|entry| entry.sources.is_none());
            for entry in for_all_sources.filter(|entry| is_renewed && is_about_it(entry)) {
                entry.checks.retain(|check| check.verdict != Verdict::Failed);
            }
            let known =
                gpu.kernels.iter().position(|one| origin.has_compiled(one) && is_about_it(one));
            let at = known.unwrap_or_else(|| {
                let (toolkit, sources) = (Some(origin.toolkit), Some(origin.sources.clone()));
                gpu.kernels.push(TunedKernel { toolkit, sources, ..TunedKernel::new(asked) });
                gpu.kernels.len() - 1
            });
            gpu.kernels[at].driver = Some(origin.device.driver);
            change(&mut gpu.kernels[at]);
            gpu.kernels[at].clone()
        })?;
        self.own.insert(subject, entry);
        Ok(())
    }

    /// Changes the file as it is now, since another run may have written to it.
    fn update<T>(&mut self, change: impl FnOnce(&mut TunedGpu, &Origin) -> T) -> Result<T> {
        let Self { path, origin, file, .. } = self;
        let _lock = path.as_deref().and_then(lock);
        if let Some(path) = path {
            *file = TuningFile::read_if_present(path)?;
        }
        let gpu = file.gpu_mut(origin.device.model, origin.device.sm);
        // A build would pass over these results under a mistyped architecture.
        gpu.arch = origin.device.sm;
        let result = change(gpu, origin);
        path.iter().try_for_each(|path| file.write(&behind_links(path)))?;
        Ok(result)
    }
}

fn is_about(one: &TunedShape, shape: &Shape) -> bool {
    one.measured.as_ref().is_some_and(|measured| measured.shape == *shape)
}

/// Adds the files at `others` to the one at `path`, or with `is_afresh` puts them in its place.
pub(super) fn merge(path: &Path, others: &[PathBuf], is_afresh: bool) -> Result<TuningFile> {
    let others = others.iter().map(|other| TuningFile::read(other));
    let others = others.collect::<attn_build::Result<Vec<_>>>()?;
    let _lock = lock(path);
    let mut file = match is_afresh {
        true => TuningFile::default(),
        false => TuningFile::read_if_present(path).map_err(|error| {
            Failure::input(format!("{error}; with `--afresh`, the merge replaces it"))
        })?,
    };
    check_writable(path)?;
    for other in others {
        check_architectures(&file, &other)?;
        file.merge(other);
    }
    for entry in file.gpus.iter_mut().flat_map(|gpu| &mut gpu.kernels) {
        ranges::separate(&mut entry.shapes);
    }
    file.write(&behind_links(path))?;
    Ok(file)
}

/// One model's entries hold for one architecture, so merging would take the others' out of every build.
fn check_architectures(own: &TuningFile, other: &TuningFile) -> Result {
    for theirs in &other.gpus {
        let differs = |gpu: &&TunedGpu| {
            gpu.name == theirs.name && gpu.arch.current_name() != theirs.arch.current_name()
        };
        if let Some(gpu) = own.gpus.iter().find(differs) {
            return Err(Failure::input(format!(
                "the files give {} both {} and {} for its `arch`; remedy: correct the wrong one",
                quote(&gpu.name),
                gpu.arch,
                theirs.arch
            )));
        }
    }
    Ok(())
}

/// Writing replaces a file, and must not replace a link to it.
fn behind_links(path: &Path) -> PathBuf {
    fs::canonicalize(path).ok().filter(|_| path.is_symlink()).unwrap_or_else(|| path.into())
}

fn folder_of(path: &Path) -> PathBuf {
    let path = behind_links(path);
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")).into()
}

fn check_writable(path: &Path) -> Result {
    let attempt = || {
        if path.exists() {
            File::options().append(true).open(path)?;
        }
        fs::create_dir_all(folder_of(path))?;
        tempfile::tempfile_in(folder_of(path)).map(drop)
    };
    attempt().map_err(|error| {
        Failure::input(format!(
            "cannot write {}: {error}; remedy: name another file with ATTN_TUNING",
            path.display()
        ))
    })
}

/// Keeps other runs from writing until it is dropped. The folder is locked, since the file itself is replaced. Where that
/// cannot be done, or another run sits on the lock, there is still the reading just before each write.
fn lock(path: &Path) -> Option<File> {
    let folder = File::open(folder_of(path)).ok()?;
    for _ in 0..1000 {
        match folder.try_lock() {
            Ok(()) => return Some(folder),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
            Err(TryLockError::Error(_)) => break,
        }
    }
    None
}
