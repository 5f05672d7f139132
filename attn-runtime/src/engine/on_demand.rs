//! For a binding that compiles each kernel when a call first chooses it, and runs it on another framework's stream.
//!
//! The binding plans a table for the config that its [`Work`] needs, and asks an [`Engine`] of that table to
//! choose. If the engine lacks the choice, the binding compiles it and hands over a [`Module`].

use std::sync::Arc;

use attn_spec::rules::Refusal;
use attn_spec::{Choice, Config, Dtype, Entry, Key, Layout, Settings, Table};
use cudarc::driver::{CudaContext, result, sys};

use super::{Engine, modules};
use crate::current::RestoreContext;
use crate::device::{self, Device};
use crate::launcher::Functions;
use crate::request::{
    AppendRequest, Array, CacheWrite, CopyRequest, MergeBackwardRequest, MergeRequest, Request,
};
use crate::selector::Scope;
use crate::stream::Stream;
use crate::{Result, SortedTiles};

/// A GPU's primary context, which the CUDA runtime uses too. Nothing here changes the thread's current one.
#[derive(Debug)]
pub struct Gpu {
    context: Arc<CudaContext>,
    /// What dispatch knows of it.
    pub device: Device,
}

/// One kernel, loaded on a [`Gpu`]. Any of that GPU's engines can adopt it.
#[derive(Clone, Debug)]
pub struct Module(Functions);

impl Gpu {
    /// GPU number `ordinal`.
    pub fn open(ordinal: usize) -> Result<Self> {
        // The driver must have started before it is asked for the current context.
        device::count()?;
        let _restore = RestoreContext::exactly();
        let context = device::context(ordinal)?;
        Ok(Self { device: Device::of(&context)?, context })
    }

    /// An engine for `table`, which has one config, without its modules.
    pub fn engine(&self, table: Table) -> Result<Engine> {
        let _restore = RestoreContext::exactly();
        Engine::unloaded(&self.context, table, Scope::Annotation, |_, _| None)
    }

    /// Loads `image`, which is that of `choice`.
    pub fn load(&self, choice: &Choice, image: Vec<u8>) -> Result<Module> {
        let _restore = RestoreContext::exactly();
        modules::load(&self.context, choice, image).map(Module)
    }

    /// Whether `stream` is being captured into a graph.
    ///
    /// # Safety
    ///
    /// It must be a live stream of this GPU, or null.
    pub unsafe fn is_capturing(&self, stream: sys::CUstream) -> Result<bool> {
        let _restore = RestoreContext::exactly();
        self.context.bind_to_thread()?;
        // SAFETY: passed on to the caller.
        let status = unsafe { result::stream::is_capturing(stream) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

/// Anything that a kernel can be asked to do.
#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// The forward or the backward pass.
    Attend(&'a Request),
    /// Sorting a call's tiles into a buffer.
    Sort(&'a Request, Array),
    /// Merging two results.
    Merge(&'a MergeRequest),
    /// The backward pass of a merge.
    MergeBackward(&'a MergeBackwardRequest),
    /// Appending to a KV cache.
    Append(&'a AppendRequest),
    /// Copying within a KV cache.
    Copy(&'a CopyRequest),
}

impl Work<'_> {
    /// The plainest config whose kernels can do it.
    pub fn config(&self) -> Config {
        match self {
            Self::Attend(request) | Self::Sort(request, _) => request.config(),
            _ => self.config_near(&Config::new(Dtype::Bf16, 1.into())),
        }
    }

    /// `config`, changed as little as it takes for its kernels to merge, append or copy.
    pub fn config_near(&self, config: &Config) -> Config {
        match self {
            Self::Attend(request) | Self::Sort(request, _) => request.config(),
            Self::Merge(request) => match request.needed(config) {
                same if same == *config => same,
                other => Config::new(other.out_dtype, other.head_dim.v.into()),
            },
            Self::MergeBackward(request) => match request.needed(config) {
                same if same == *config => same,
                other => request.needed(&Config::new(other.out_dtype, other.head_dim.v.into())),
            },
            Self::Append(request) => request.needed(config),
            Self::Copy(request) => request.needed(config),
        }
    }
}

impl Request {
    /// The plainest config whose kernels can serve it. Its functions are left out.
    pub fn config(&self) -> Config {
        let needed = self.wanted().applied_to(&self.plain());
        Config {
            out_dtype: self.out.dtype,
            split_kv: self.options.splits.is_some(),
            deterministic: needed.deterministic || !needed.backward,
            ..needed
        }
    }

    /// Whether it is the sort of call that may have too few queries to fill a GPU. The number of keys has no
    /// say, so that the answer stays the same as a sequence grows.
    pub fn is_decoding(&self) -> bool {
        let sizes = self.sizes();
        sizes.layout == Layout::Paged || sizes.q.max_len <= 16
    }
}

impl Engine {
    /// The kernel for `work`, or why there is none.
    pub fn choose(&self, work: Work) -> Result<&Choice> {
        match work {
            Work::Attend(request) => self.selector.select(request),
            Work::Sort(request, buffer) => self.selector.select_for_sorting(request, buffer),
            Work::Merge(request) => self.selector.select_merge(request),
            Work::MergeBackward(request) => self.selector.select_merge_backward(request),
            Work::Append(request) => self.selector.select_write(request, Entry::Append),
            Work::Copy(request) => self.selector.select_write(request, Entry::Copy),
        }
    }

    /// Whether it has the module of `choice`.
    pub fn has(&self, choice: &Choice) -> bool {
        self.modules.get(choice).is_some()
    }

    /// Takes `module` for that of `choice`.
    ///
    /// # Safety
    ///
    /// [`Gpu::load`] must have loaded it for the same kernel, on the GPU of this engine.
    pub unsafe fn adopt(&self, choice: &Choice, module: Module) {
        self.modules.keep(choice, module.0);
    }

    /// What `choice`, a fallback, changes of what `request` asks for, and why that is refused.
    pub fn why_fallback(&self, choice: &Choice, request: &Request) -> (Settings, Vec<Refusal>) {
        let Some(cell) = self.selector.table.cells.first() else { return Default::default() };
        let is_as_asked = |config: &Config| {
            Key::OVERRIDABLE.iter().all(|&key| cell.overrides(config).get(key).is_none())
        };
        // Under `family: auto` the last family is the most general.
        let asked =
            self.selector.passed_over(request).into_iter().rfind(|r| is_as_asked(&r.config));
        let refusals = asked.map(|asked| asked.refusals).or(cell.overtaken().map(|why| vec![why]));
        (cell.overrides(&choice.kernel.config), refusals.unwrap_or_default())
    }

    /// Enqueues `work` on `stream`. Sorting gives what the tiles were sorted for, as [`sorted_for`] takes it.
    ///
    /// # Safety
    ///
    /// That of [`Self::launch`]; and `stream` must be a live stream of this engine's GPU, or null.
    pub unsafe fn run(&self, stream: sys::CUstream, work: Work) -> Result<Option<[u64; 2]>> {
        let _restore = RestoreContext::exactly();
        let stream = Stream::Foreign(stream, self.context());
        // SAFETY: passed on to the caller.
        unsafe {
            match work {
                Work::Attend(request) => self.launch_on(stream, request).map(|_| None),
                Work::Sort(request, buffer) => (self.sort_tiles_on(stream, request, buffer))
                    .map(|sorted| Some([sorted.forward, sorted.backward])),
                Work::Merge(request) => self.merge_on(stream, request).map(|()| None),
                Work::MergeBackward(request) => {
                    self.merge_backward_on(stream, request).map(|()| None)
                }
                Work::Append(request) => self.append_on(stream, request).map(|()| None),
                Work::Copy(request) => self.copy_on(stream, request).map(|()| None),
            }
        }
    }
}

/// What [`Engine::run`] gave for a sorting, as a request takes it.
pub fn sorted_for([forward, backward]: [u64; 2]) -> SortedTiles {
    SortedTiles { forward, backward }
}
