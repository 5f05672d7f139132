//! Compiling a plan, with progress on standard error.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use attn_build::cache::Cache;
use attn_build::compiler::{Compiled, Compiler, Event};
use attn_build::templates::Templates;
use attn_build::toolkit::Toolkit;
use attn_spec::Plan;
use indicatif::{ProgressBar, ProgressStyle};

use crate::failure::{Failure, Result};
use crate::output::tell;

/// The templates that this program was built with.
pub(crate) fn templates() -> Result<Templates> {
    let files = serde_json::from_str(include_str!(concat!(env!("OUT_DIR"), "/templates.json")));
    Ok(Templates::new(files.map_err(Failure::failed)?)?)
}

pub(crate) fn compile(
    plan: &Plan,
    toolkit: &Toolkit,
    templates: &Templates,
) -> Result<BTreeMap<String, Compiled>> {
    let kernels = plan.kernels();
    let style =
        ProgressStyle::with_template("compiling [{bar:30}] {pos}/{len} {elapsed} {wide_msg}")
            .map_err(Failure::failed)?;
    let bar = ProgressBar::new(kernels.len() as u64).with_style(style.progress_chars("=> "));
    bar.tick();
    let cached = AtomicUsize::new(0);
    let compiled = Compiler { toolkit, templates, cache: Cache::from_environment()? }.compile(
        &kernels,
        |event| match event {
            Event::Warning(warning) => bar.suspend(|| tell("warning", warning)),
            Event::Cached(_) => {
                cached.fetch_add(1, Ordering::Relaxed);
                bar.inc(1);
            }
            Event::Compiled(kernel) => {
                bar.inc(1);
                bar.set_message(kernel.name());
                // A log gets lines where a terminal gets the bar.
                if bar.is_hidden() {
                    tell(
                        &format!("[{}/{}] compiled", bar.position(), kernels.len()),
                        kernel.name(),
                    );
                }
            }
        },
    );
    bar.finish_and_clear();
    let (compiled, cached) = (compiled?, cached.into_inner());
    tell(
        "kernels",
        format!(
            "{} compiled with CUDA {}, {cached} from the cache",
            kernels.len() - cached,
            toolkit.version
        ),
    );
    Ok(compiled)
}
