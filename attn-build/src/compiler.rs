//! From kernels to cubins: render, look in the cache, and compile what is missing.

use std::collections::BTreeMap;
use std::sync::Mutex;

use attn_spec::{Artifact, Kernel, Resources};
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib;

use crate::cache::Cache;
use crate::files::{is_build_script, scratch_folder};
use crate::nvcc::Nvcc;
use crate::nvrtc::Nvrtc;
use crate::templates::Templates;
use crate::toolkit::Toolkit;
use crate::{Error, Result, cubin, jobs};

/// Changes whenever the layout of a cache entry does.
const ENTRY_FORMAT: &str = "attn kernel 1";

/// One compiled kernel.
#[derive(Clone, Debug)]
pub(crate) struct Compiled {
    /// The rendered stub.
    pub(crate) source: String,
    /// The machine code, which also holds the PTX.
    pub(crate) cubin: Vec<u8>,
    /// The cubin under zlib, as programs embed it.
    pub(crate) packed_cubin: Vec<u8>,
    /// The PTX that the cubin was assembled from.
    pub(crate) ptx: String,
    /// What ptxas said.
    pub(crate) log: String,
    /// What it takes.
    pub(crate) resources: Resources,
}

impl Compiled {
    fn new(source: &str, cubin: Vec<u8>, packed_cubin: Vec<u8>, log: String) -> Option<Self> {
        let (ptx, code_bytes) = cubin::inspect(&cubin)?;
        // ptxas reports on each entry point.
        let numbers_before = |words: &'static str| {
            (log.lines()).filter_map(move |line| {
                line.split_once(words)?.0.split_whitespace().last()?.parse::<u32>().ok()
            })
        };
        let resources = Resources {
            registers: numbers_before(" registers").max()?,
            spilled_bytes: numbers_before(" bytes spill stores").max()?,
            code_bytes,
        };
        Some(Self { source: source.to_owned(), cubin, packed_cubin, ptx, log, resources })
    }

    fn from_entry(source: &str, entry: &[u8]) -> Option<Self> {
        let end_of_log = entry.iter().position(|&byte| byte == 0)?;
        let (log, packed) = (&entry[..end_of_log], &entry[end_of_log + 1..]);
        let cubin = decompress_to_vec_zlib(packed).ok()?;
        Self::new(source, cubin, packed.to_vec(), String::from_utf8_lossy(log).into_owned())
    }

    fn to_entry(&self) -> Vec<u8> {
        [self.log.as_bytes(), &[0], &self.packed_cubin].concat()
    }

    /// Passes on what ptxas says when it gives up on overlapping wgmma, or ignores `setmaxnreg`. The
    /// kernel is then slower than designed.
    fn report_slowdowns(&self, kernel: &Kernel, observe: impl Fn(Event)) {
        for line in self.log.lines().filter(|line| line.contains("(C75")) {
            observe(Event::Warning(format!("{}: {line}", kernel.name())));
        }
    }

    /// Its record in a manifest.
    pub(crate) fn artifact(&self) -> Artifact {
        Artifact {
            cubin_hash: blake3::hash(&self.cubin).to_string(),
            ptx_hash: blake3::hash(self.ptx.as_bytes()).to_string(),
            resources: self.resources,
        }
    }
}

pub(crate) fn pack(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec_zlib(bytes, 6)
}

/// Something that happens while a [`Builder`](crate::builder::Builder) compiles.
#[derive(Debug)]
pub enum Event<'a> {
    /// A kernel was in the cache.
    Cached(&'a Kernel),
    /// The compiler finished a kernel.
    Compiled(&'a Kernel),
    /// The build goes on, and the user should know this.
    Warning(String),
}

/// Everything that compiling needs.
pub(crate) struct Compiler<'a> {
    /// The compiler.
    pub(crate) toolkit: &'a Toolkit,
    /// The sources.
    pub(crate) templates: &'a Templates,
    /// Where results are kept.
    pub(crate) cache: Cache,
}

/// One of the two compilers.
enum Backend<'a> {
    Nvcc(Box<Nvcc>),
    Nvrtc(&'a Nvrtc),
}

impl Compiler<'_> {
    /// Gives every kernel by its name.
    pub(crate) fn compile(
        &self,
        kernels: &[Kernel],
        observe: impl Fn(Event) + Sync,
    ) -> Result<BTreeMap<String, Compiled>> {
        let backend = match self.toolkit.as_nvrtc() {
            Some(nvrtc) => Backend::Nvrtc(nvrtc),
            None => Backend::Nvcc(Nvcc::new(self.toolkit)?.into()),
        };
        let mut common = blake3::Hasher::new_derive_key(ENTRY_FORMAT);
        match &backend {
            Backend::Nvcc(nvcc) => nvcc.identify(&mut common),
            Backend::Nvrtc(nvrtc) => nvrtc.identify(&mut common),
        }
        self.toolkit.identify(&mut common)?;
        for (name, text) in self.templates.headers() {
            common.update(name.as_bytes()).update(blake3::hash(text.as_bytes()).as_bytes());
        }

        let (mut done, mut missing) = (BTreeMap::new(), Vec::new());
        for kernel in kernels {
            // The stub names its target, so it completes the key.
            let source = self.templates.render(kernel)?;
            let key = common.clone().update(source.as_bytes()).finalize();
            match self.cache.get(&key).and_then(|entry| Compiled::from_entry(&source, &entry)) {
                Some(compiled) => {
                    compiled.report_slowdowns(kernel, &observe);
                    done.insert(kernel.name(), compiled);
                    observe(Event::Cached(kernel));
                }
                None => missing.push((kernel, source, key)),
            }
        }
        if missing.is_empty() {
            return Ok(done);
        }

        let fresh = match backend {
            Backend::Nvcc(nvcc) => {
                let folder = scratch_folder()?;
                self.templates.write_headers(folder.path())?;
                let fresh = self.compile_missing(&missing, true, &observe, |kernel, source| {
                    nvcc.compile(folder.path(), &kernel.name(), source, kernel.target)
                });
                nvcc.warning().inspect(|&warning| observe(Event::Warning(warning.into())));
                fresh
            }
            // Outside a build script the process may be anyone's, and its descriptors are not ours to take.
            Backend::Nvrtc(nvrtc) => {
                self.compile_missing(&missing, is_build_script(), &observe, |kernel, source| {
                    nvrtc.compile(self.templates, &kernel.name(), source, kernel.target)
                })
            }
        };
        done.extend(fresh?);
        Ok(done)
    }

    /// Fills the cache with kernels, given with their sources and keys. `compile` gives a cubin and its log.
    fn compile_missing(
        &self,
        missing: &[(&Kernel, String, blake3::Hash)],
        use_jobserver: bool,
        observe: &(impl Fn(Event) + Sync),
        compile: impl Fn(&Kernel, &str) -> Result<(Vec<u8>, String)> + Sync,
    ) -> Result<BTreeMap<String, Compiled>> {
        let done = Mutex::new(BTreeMap::new());
        let unwritable = std::sync::OnceLock::new();
        let outcome = jobs::run(missing, use_jobserver, |(kernel, source, key)| {
            let name = kernel.name();
            let (cubin, log) = compile(kernel, source)?;
            let packed = pack(&cubin);
            let compiled = Compiled::new(source, cubin, packed, log).ok_or_else(|| {
                let compiler = self.toolkit.compiler_name();
                Error::Failed(format!(
                    "{compiler}'s output for {name} is not a cubin with its PTX and a resource report"
                ))
            })?;
            compiled.report_slowdowns(kernel, observe);
            if let Err(error) = self.cache.put(key, &compiled.to_entry()) {
                let _ = unwritable.set(error);
            }
            done.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).insert(name, compiled);
            observe(Event::Compiled(kernel));
            Ok(())
        });
        if let Some(error) = unwritable.get() {
            observe(Event::Warning(format!(
                "kernels are not being cached ({error}); set ATTN_CACHE_DIR"
            )));
        }
        self.cache.trim();
        outcome.map(|()| done.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }
}
