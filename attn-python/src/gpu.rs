//! Each GPU's loaded kernels, which last as long as the process.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use attn_runtime::engine::Engine;
use attn_runtime::engine::on_demand::{self, Module, Work};
use attn_spec::tuning::Tuning;
use attn_spec::{Choice, Config, Kernel, Variants};
use pyo3::prelude::*;

use crate::compiler::{Compiled, Compiler, Report};
use crate::error::{Error, Result};
use crate::host;
use crate::route::Planner;

/// What these locks guard is whole between any two statements, so a panic spoils nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Gpu {
    ordinal: usize,
    pub(crate) driver: on_demand::Gpu,
    /// A kernel's own lock is held while it compiles, so that threads which want it wait for one another.
    slots: Mutex<HashMap<Kernel, Arc<Mutex<()>>>>,
    loaded: Mutex<BTreeMap<Kernel, Module>>,
    /// The files that were precompiled.
    files: Mutex<Vec<Variants>>,
}

impl Gpu {
    pub(crate) fn get(ordinal: usize) -> Result<&'static Self> {
        static ALL: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut all = lock(&ALL);
        if let Some(gpu) = all.get(&ordinal) {
            return Ok(gpu);
        }
        let (driver, (slots, loaded, files)) = (on_demand::Gpu::open(ordinal)?, Default::default());
        let gpu = Box::leak(Box::new(Self { ordinal, driver, slots, loaded, files }));
        Ok(all.entry(ordinal).or_insert(gpu))
    }

    pub(crate) fn planner(&self, py: Python) -> Result<Planner> {
        self.planner_with(py, lock(&self.files).clone())
    }

    fn planner_with(&self, py: Python, files: Vec<Variants>) -> Result<Planner> {
        let compiler = Compiler::get(py)?;
        let tunings = files.iter().map(|file| &*file.tuning).chain([compiler.tuning()?]);
        let (defaults, own): (Vec<_>, _) =
            tunings.flat_map(|tuning| tuning.records.clone()).partition(|record| record.is_default);
        let tuning = Tuning { records: [own, defaults].concat() }.into();
        let (device, toolkit) = (self.driver.device, compiler.version());
        let (warnings, advice) = Default::default();
        Ok(Planner { device, toolkit, files, tuning, warnings, advice })
    }

    /// The configs of the kernels that are loaded.
    pub(crate) fn configs(&self) -> Vec<Config> {
        lock(&self.loaded).keys().map(|kernel| kernel.config).collect()
    }

    /// Enqueues `work` on the current stream, and compiles its kernel first if need be.
    ///
    /// # Safety
    ///
    /// `engine` must be of this GPU, and the memory of `work` must be valid for that stream.
    pub(crate) unsafe fn run(
        &self,
        py: Python,
        engine: &Engine,
        work: Work,
    ) -> Result<Option<[u64; 2]>> {
        let (choice, stream) = (engine.choose(work)?, host::stream(py, self.ordinal)?);
        if !engine.has(choice) {
            let is_loaded = lock(&self.loaded).contains_key(&choice.kernel);
            // SAFETY: PyTorch never destroys its streams.
            if !is_loaded && unsafe { self.driver.is_capturing(stream) }? {
                return Err(Error::Failed(format!(
                    "this is the first use of {} on cuda:{}, and a kernel cannot be compiled or loaded while a \
                     CUDA graph is being captured; remedy: make the same call once before the capture, or list \
                     the kernel in a variants.yaml for `attn_kernels.precompile`",
                    choice.kernel.name(),
                    self.ordinal
                )));
            }
            // It comes first, so that a warning which is made an error keeps the fallback from running.
            if let (true, Work::Attend(request)) = (choice.fallback, work) {
                let (overrides, refusals) = engine.why_fallback(choice, request);
                let reasons = refusals.iter().map(|one| format!("{} [{}]", one.reason, one.rule));
                let reasons = reasons.collect::<Vec<_>>().join("; ");
                host::warn_once(py, &format!("attn falls back to {overrides}: {reasons}"))?;
            }
            let compiler = Compiler::get(py)?;
            let (module, report) = py.detach(|| self.module(compiler, choice))?;
            // SAFETY: it is this GPU's module of that kernel.
            unsafe { engine.adopt(choice, module) };
            report.log(py)?;
        }
        // SAFETY: passed on to the caller.
        Ok(unsafe { engine.run(stream, work) }?)
    }

    /// It may wait for another thread, so it must be called without the GIL.
    fn module(&self, compiler: &Compiler, choice: &Choice) -> Result<(Module, Report)> {
        let slot = lock(&self.slots).entry(choice.kernel).or_default().clone();
        let _turn = lock(&slot);
        if let Some(module) = lock(&self.loaded).get(&choice.kernel) {
            return Ok((module.clone(), Report::default()));
        }
        let Compiled { image, report } = compiler.compile(choice)?;
        let module = self.driver.load(choice, image)?;
        lock(&self.loaded).insert(choice.kernel, module.clone());
        Ok((module, report))
    }

    /// Loads all of `choices`, on every core.
    fn load_all(&self, compiler: &Compiler, choices: &[Choice]) -> Result<Vec<Report>> {
        let next = AtomicUsize::new(0);
        let work = || -> Result<Vec<Report>> {
            std::iter::from_fn(|| choices.get(next.fetch_add(1, Ordering::Relaxed)))
                .map(|choice| Ok(self.module(compiler, choice)?.1))
                .collect()
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..cores.min(8)).map(|_| scope.spawn(work)));
            threads.into_iter().try_fold(Vec::new(), |mut all, thread| {
                all.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
                Ok(all)
            })
        })
    }
}

/// Compiles and loads the kernels of the file at `path` for GPU `ordinal`, and gives their names.
#[pyfunction]
pub(crate) fn precompile(py: Python, path: PathBuf, ordinal: usize) -> Result<Vec<String>> {
    let (mut file, gpu, compiler) =
        (attn_build::yaml::read(&path)?, Gpu::get(ordinal)?, Compiler::get(py)?);
    file.tuning = compiler.tuning_beside(&path)?;
    let files = [lock(&gpu.files).clone(), vec![file.clone()]].concat();
    let planner = gpu.planner_with(py, files)?;
    let (plan, device) = (planner.plan(&file)?, gpu.driver.device);
    if let Some(failure) = plan.failure(file.strict) {
        return Err(Error::Unsupported(failure, Vec::new()));
    }
    plan.warnings().iter().try_for_each(|warning| host::log(py, "warning", warning))?;
    let mut choices = BTreeMap::new();
    // Calls follow the other tuning files too.
    for table in
        planner.plan(&Variants { tuning: planner.tuning.clone(), ..file.clone() })?.tables()
    {
        let dispatch = device.dispatch(&table);
        choices.extend(dispatch.choices().map(|choice| (choice.kernel.name(), choice.clone())));
    }
    let (names, choices): (Vec<_>, Vec<_>) = choices.into_iter().unzip();
    py.detach(|| gpu.load_all(compiler, &choices))?.iter().try_for_each(|report| report.log(py))?;
    let mut files = lock(&gpu.files);
    if !files.contains(&file) {
        files.push(file);
    }
    Ok(names)
}
