mod chart;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use attn_build::files::write_whole;
use attn_runtime::ErrorKind;
use attn_runtime::engine::Engine;
use attn_spec::Kernel;
use serde::Serialize;
use serde_json::json;

use crate::device_call::DeviceCall;
use crate::failure::{Failure, Result};
use crate::gpu::{Gpu, Source, Sweep};
use crate::output::{print, table, tell};
use crate::variants_file::VariantsFile;
use workload::{Pass, Workload};

/// Time every kernel on the present device
#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    sweep: Sweep,
    /// Sequence lengths. The batch makes up 16,384 tokens, or 262,144 keys for decoding
    #[arg(long, value_name = "N[,N...]", value_delimiter = ',', default_value = "1024,4096,16384", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    lengths: Vec<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also draw the results as a chart
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

const SAMPLES: usize = 5;
/// Long enough that a synchronisation at each end does not count.
const SAMPLE_TIME: Duration = Duration::from_millis(40);
/// Far more than any L2 cache.
const COPY_BYTES: usize = 1 << 29;

/// One result.
#[derive(Default, Serialize)]
struct Timing {
    kernel: String,
    #[serde(flatten)]
    options: serde_json::Map<String, serde_json::Value>,
    pass: &'static str,
    batch: usize,
    length: usize,
    heads: usize,
    kv_heads: usize,
    milliseconds: f64,
    tflops: f64,
    /// For decoding: the rate at which K and V are read, over that at which a copy reads and writes.
    share_of_copy: Option<f64>,
}

pub(crate) fn run(variants: &VariantsFile, arguments: &Arguments) -> Result {
    let kernels = arguments.source.read(variants)?;
    let gpu = Gpu::open()?;
    let catalogue = gpu.catalogue(kernels, |plan| arguments.sweep.widen(plan))?;
    let copy_rate = copy_rate(&gpu)?;
    let mut timings = Vec::new();
    for (kernel, table) in gpu.each_kernel(&catalogue)? {
        let engine = gpu.load(&catalogue, &table)?;
        for pass in Pass::of(&kernel.config) {
            let of_length = |&length: &u32| Workload::new(kernel.config, pass, length as usize);
            // The simulator goes through the same motions, on one token.
            let workloads = match gpu.is_simulated() {
                true => vec![Workload { batch: 1, heads: 1, kv_heads: 1, ..of_length(&1) }],
                false => arguments.lengths.iter().map(of_length).collect(),
            };
            for workload in workloads {
                timings.extend(time(&gpu, &engine, &kernel, &workload, copy_rate)?);
            }
        }
    }
    if gpu.is_simulated() {
        return Err(Failure::failed(format!(
            "the kernels ran on {} in {} workloads, and the simulator says nothing about speed; use a GPU",
            gpu.name,
            timings.len()
        )));
    }
    print(match arguments.json {
        true => format!(
            "{:#}",
            json!({ "device": gpu.name, "copy_bytes_per_second": copy_rate, "results": timings })
        ),
        false => format!(
            "on {}, which copies at {:.0} GB/s\n{}",
            gpu.name,
            copy_rate / 1e9,
            to_table(&timings)
        ),
    })?;
    let Some(path) = &arguments.svg else { return Ok(()) };
    Ok(write_whole(path, chart::draw(&gpu.name, &timings).as_bytes())?)
}

fn to_table(timings: &[Timing]) -> String {
    let titles = ["kernel", "pass", "batch", "length", "heads", "ms", "TFLOP/s", "of copy"]
        .map(String::from)
        .to_vec();
    let row = |timing: &Timing| {
        let counts = [timing.batch, timing.length, timing.heads].map(|count| count.to_string());
        let share = timing.share_of_copy.map(|share| format!("{:.0}%", 100.0 * share));
        let figures = [format!("{:.3}", timing.milliseconds), format!("{:.1}", timing.tflops)];
        [timing.kernel.clone(), timing.pass.into()]
            .into_iter()
            .chain(counts)
            .chain(figures)
            .chain(share)
            .collect()
    };
    table(&[titles].into_iter().chain(timings.iter().map(row)).collect::<Vec<_>>())
}

/// The bytes that a copy within the device reads and writes in a second.
fn copy_rate(gpu: &Gpu) -> Result<f64> {
    let bytes = if gpu.is_simulated() { 1 } else { COPY_BYTES };
    let (from, mut to) =
        (gpu.stream.alloc_zeros::<u8>(bytes)?, gpu.stream.alloc_zeros::<u8>(bytes)?);
    Ok(2.0 * bytes as f64 / median_seconds(gpu, || Ok(gpu.stream.memcpy_dtod(&from, &mut to)?))?)
}

/// Nothing, if a guard refuses the shape. A quantised kernel's time includes its quantising.
fn time(
    gpu: &Gpu,
    engine: &Engine,
    kernel: &Kernel,
    workload: &Workload,
    copy_rate: f64,
) -> Result<Option<Timing>> {
    let call = DeviceCall::new(gpu, engine, &kernel.config, &workload.call())?;
    match call.forward() {
        Err(refusal) if refusal.kind() == ErrorKind::Unsupported => {
            tell("warning", refusal);
            return Ok(None);
        }
        launched => launched?,
    };
    let Workload { pass, batch, length, heads, kv_heads, .. } = *workload;
    let seconds = median_seconds(gpu, || {
        if pass == Pass::Backward { call.backward() } else { call.forward().map(drop) }
    })?;
    Ok(Some(Timing {
        kernel: kernel.name(),
        options: super::plan::options(&kernel.config),
        pass: pass.name(),
        batch,
        length,
        heads,
        kv_heads,
        milliseconds: seconds * 1e3,
        tflops: workload.operations() / seconds / 1e12,
        share_of_copy: (pass == Pass::Decode)
            .then(|| workload.kv_bytes() as f64 / seconds / copy_rate),
    }))
}

/// Of the work that `enqueue` starts.
fn median_seconds(gpu: &Gpu, mut enqueue: impl FnMut() -> attn_runtime::Result<()>) -> Result<f64> {
    let mut sample = |times: u32| -> Result<f64> {
        gpu.stream.synchronize()?;
        let start = Instant::now();
        (0..times).try_for_each(|_| enqueue())?;
        gpu.stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(times))
    };
    if gpu.is_simulated() {
        return sample(1);
    }
    let times = (SAMPLE_TIME.as_secs_f64() / sample(3)?).ceil().clamp(2.0, 2000.0) as u32;
    let mut samples = (0..SAMPLES).map(|_| sample(times)).collect::<Result<Vec<f64>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2])
}
