//! Remembering the route that each sort of call took.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex};

use attn_runtime::engine::Engine;
use attn_runtime::engine::on_demand::Work;
use attn_spec::{Config, HeadDim};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::gpu::{Gpu, lock};
use crate::route::{Planner, Route};
use crate::tensor::Reader;

type EngineOrPadding = std::result::Result<Arc<Engine>, HeadDim>;

/// The engines that have been made, by GPU and by `Key`. Planning takes far longer than a call may.
pub(crate) struct Engines<Key>(Mutex<HashMap<(usize, Key), EngineOrPadding>>);

impl<Key> Default for Engines<Key> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Key: Copy + Eq + Hash> Engines<Key> {
    pub(crate) fn get(
        &self,
        py: Python,
        (ordinal, key): (usize, Key),
        route: impl FnOnce(&Planner, &Gpu) -> Result<Route>,
    ) -> Result<Arc<Engine>> {
        let known = lock(&self.0).get(&(ordinal, key)).cloned();
        let engine = match known {
            Some(engine) => engine,
            None => {
                let gpu = Gpu::get(ordinal)?;
                let planner = gpu.planner(py)?;
                let route = route(&planner, gpu)?;
                planner
                    .warnings
                    .take()
                    .iter()
                    .try_for_each(|one| crate::host::warn_once(py, one))?;
                if let (Route::Kernels(_), Some(advice)) = (&route, planner.advice.take()) {
                    crate::host::advise_once(py, &advice)?;
                }
                let engine = match route {
                    Route::Kernels(table) => Ok(Arc::new(gpu.driver.engine(table)?)),
                    Route::Padded(head_dim) => Err(head_dim),
                };
                lock(&self.0).entry((ordinal, key)).or_insert(engine).clone()
            }
        };
        engine.map_err(Error::NeedsPadding)
    }
}

/// Runs `work`, whose tensors `reader` has read, on any kernel that can do it.
pub(crate) fn run_helper(py: Python, reader: &Reader, work: Work) -> Result<()> {
    static ENGINES: LazyLock<Engines<Config>> = LazyLock::new(Engines::default);
    let key = (reader.ordinal, work.config());
    let engine = ENGINES.get(py, key, |planner, gpu| planner.helper(work, &gpu.configs()))?;
    // SAFETY: every buffer is that of a live tensor on this GPU, with the tensor's own shape and strides.
    unsafe { Gpu::get(reader.ordinal)?.run(py, &engine, work) }.map(drop)
}
