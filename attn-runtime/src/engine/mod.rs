//! A dispatch table in one context: what chooses a kernel, and what launches it.

mod cache;
mod fallbacks;
mod merge;
mod modules;
pub mod on_demand;

use std::sync::Arc;

use attn_spec::{AttentionConfig, Choice, Form, Table};
use cudarc::driver::{CudaContext, CudaStream};

use crate::current::RestoreContext;
use crate::device::Device;
use crate::dynamic::Kernels;
use crate::launcher::Launcher;
use crate::request::{Array, Request};
use crate::selector::{Scope, Selector};
use crate::stream::Stream;
use crate::{Kernel, Result, SortedTiles};
use modules::{Images, Modules};

/// Gives an image that is embedded in the program, by its kernel's name.
pub(crate) type Embedded = fn(&str, Form) -> Option<Vec<u8>>;

/// A [`Selector`] with the modules of the kernels that it can choose.
///
/// Loading, launching and dropping it leave the thread's current context as it was.
#[derive(Debug)]
pub struct Engine {
    selector: Selector,
    modules: Arc<Modules>,
    /// For the kernels that are not loaded yet.
    images: Embedded,
}

impl Engine {
    /// Loads the kernels of `table` that suit the device, so that no launch loads a module. `image` gives an
    /// image by kernel name.
    pub fn load(
        context: &Arc<CudaContext>,
        table: &Table,
        image: impl Fn(&str, Form) -> Option<Vec<u8>>,
    ) -> Result<Self> {
        let engine = Self::unloaded(context, table.clone(), Scope::Annotation, |_, _| None)?;
        engine.selector.check_any_runs()?;
        engine.load_variants_with(|_| true, &image)?;
        Ok(engine)
    }

    /// Judges `table` for the device, and loads nothing yet.
    pub(crate) fn unloaded(
        context: &Arc<CudaContext>,
        table: Table,
        scope: Scope,
        images: Embedded,
    ) -> Result<Self> {
        let _restore = RestoreContext::after_using(context);
        let selector = Selector::in_scope(table, Device::of(context)?, scope);
        let modules = Arc::new(Modules::new(context, selector.dispatch.choices().count()));
        Ok(Self { selector, modules, images })
    }

    /// Loads every kernel that suits the device, or says why none does.
    pub(crate) fn load_all(&self) -> Result<()> {
        self.selector.check_any_runs()?;
        self.load_variants_with(|_| true, &self.images)
    }

    /// The kernels that serve `config`, loaded. They share their modules with these.
    pub(crate) fn select(&self, config: &AttentionConfig) -> Result<Self> {
        self.with_selector(self.selector.narrowed_to(config)?)
    }

    /// The same for the kernels of the variant called `name`.
    pub(crate) fn select_variant(&self, name: &str) -> Result<Self> {
        self.with_selector(self.selector.narrowed_to_variant(name)?)
    }

    fn with_selector(&self, selector: Selector) -> Result<Self> {
        let engine = Self { selector, modules: self.modules.clone(), images: self.images };
        engine.load_all()?;
        Ok(engine)
    }

    /// Loads all that this can choose of each variant that has a kernel which `is_needed`.
    fn load_variants_with(
        &self,
        is_needed: impl Fn(&Choice) -> bool,
        images: Images,
    ) -> Result<()> {
        let is_lacking = |choice: &Choice| is_needed(choice) && self.modules.get(choice).is_none();
        for (variant, dispatch) in self.selector.dispatch.variants_with(is_lacking) {
            dispatch
                .choices()
                .try_for_each(|choice| self.modules.load(choice, images).map(drop))?;
            for config in dispatch.configs() {
                fallbacks::warn(&self.selector.table, variant, &dispatch, config);
            }
        }
        Ok(())
    }

    /// The one behind `kernel`.
    pub fn of<K>(kernel: &Kernel<K>) -> &Arc<Self> {
        &kernel.engine
    }

    /// The one behind `kernels`.
    pub fn of_dynamic(kernels: &Kernels) -> &Arc<Self> {
        &kernels.engine
    }

    /// The context that the kernels are loaded in.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.modules.context
    }

    /// What chooses among them.
    pub fn selector(&self) -> &Selector {
        &self.selector
    }

    /// Enqueues `request` on `stream`, and gives the kernel that serves it.
    ///
    /// # Safety
    ///
    /// Each operand and array must be memory of this context that holds its geometry or length, and
    /// stays valid, with no conflicting use, until the kernel has finished.
    pub unsafe fn launch(&self, stream: &CudaStream, request: &Request) -> Result<&Choice> {
        let _restore = RestoreContext::after_using(stream.context());
        // SAFETY: passed on to the caller.
        unsafe { self.launch_on(Stream::Cudarc(stream), request) }
    }

    /// [`Self::launch`] on any stream. It leaves the stream's context current.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_on(&self, stream: Stream, request: &Request) -> Result<&Choice> {
        stream.check_context(self.context())?;
        let choice = self.selector.select(request)?;
        // SAFETY: kernels stay within the request's buffers, for which the caller vouches.
        let mut launcher = unsafe { self.launcher(choice, stream) }?;
        self.selector.program(request, request.sizes(), choice).run(&mut launcher)?;
        Ok(choice)
    }

    /// Enqueues the sorting of the tiles of `request` into `buffer`, for later calls.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`], and for `buffer` too.
    pub unsafe fn sort_tiles(
        &self,
        stream: &CudaStream,
        request: &Request,
        buffer: Array,
    ) -> Result<SortedTiles> {
        let _restore = RestoreContext::after_using(stream.context());
        // SAFETY: passed on to the caller.
        unsafe { self.sort_tiles_on(Stream::Cudarc(stream), request, buffer) }
    }

    /// [`Self::sort_tiles`] on any stream. It leaves the stream's context current.
    ///
    /// # Safety
    ///
    /// As for [`Self::sort_tiles`].
    pub(crate) unsafe fn sort_tiles_on(
        &self,
        stream: Stream,
        request: &Request,
        buffer: Array,
    ) -> Result<SortedTiles> {
        stream.check_context(self.context())?;
        let choice = self.selector.select_for_sorting(request, buffer)?;
        // SAFETY: as in `launch_on`.
        let mut launcher = unsafe { self.launcher(choice, stream) }?;
        let program = self.selector.program(request, request.sizes(), choice);
        program.sort_for_later(buffer.address, &mut launcher)
    }

    /// # Safety
    ///
    /// That of [`Launcher::new`].
    unsafe fn launcher<'a>(
        &'a self,
        choice: &'a Choice,
        stream: Stream<'a>,
    ) -> Result<Launcher<'a>> {
        if self.modules.get(choice).is_none() {
            self.load_variants_with(|other| other.index == choice.index, &self.images)?;
        }
        let functions = self.modules.load(choice, &self.images)?;
        // SAFETY: passed on to the caller.
        unsafe { Launcher::new(&choice.kernel, functions, stream) }
    }
}
