use std::time::{Duration, Instant};

use attn_runtime::ErrorKind;
use attn_runtime::engine::Engine;
use attn_runtime::reference::gaussian;
use attn_runtime::request::Options;
use attn_spec::{Config, Mask};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::gpu::{Gpu, Source, Sweep};
use crate::output::{print, table, tell};
use crate::tensor::{DeviceCall, HostTensor, encode};
use crate::variants_file::VariantsFile;

/// Time every kernel on the present device
#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    sweep: Sweep,
    /// Sequence lengths. The batch makes up 16,384 tokens, and the heads a width of 2,048
    #[arg(long, value_name = "N[,N...]", value_delimiter = ',', default_value = "1024,4096,16384", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    lengths: Vec<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

const TOKENS: usize = 16_384;
const WIDTH: usize = 2048;
const SAMPLES: usize = 5;
/// Long enough that a synchronisation at each end does not count.
const SAMPLE_TIME: Duration = Duration::from_millis(40);

pub(crate) fn run(variants: &VariantsFile, arguments: &Arguments) -> Result {
    let kernels = arguments.source.read(variants)?;
    let gpu = Gpu::open()?;
    let catalogue = gpu.catalogue(kernels, |plan| arguments.sweep.widen(plan))?;
    let mut rows =
        vec![["kernel", "batch", "length", "heads", "ms", "TFLOP/s"].map(String::from).to_vec()];
    let mut results = Vec::new();
    for (kernel, table) in gpu.each_kernel(&catalogue)? {
        let (engine, config) = (gpu.load(&catalogue, &table)?, kernel.config);
        let shape_of = |&length: &u32| {
            [
                (TOKENS / length as usize).max(1),
                length as usize,
                (WIDTH / config.head_dim.qk as usize).max(1),
            ]
        };
        // The simulator goes through the same motions, on one token.
        let shapes = if gpu.is_simulated() {
            vec![[1; 3]]
        } else {
            arguments.lengths.iter().map(shape_of).collect()
        };
        for shape @ [batch, length, heads] in shapes {
            let Some(seconds) = time(&gpu, &engine, &config, shape)? else { continue };
            let visible = if config.mask == Mask::None { 1.0 } else { 0.5 };
            let operations = 2.0
                * visible
                * (batch * heads) as f64
                * (length as f64).powi(2)
                * f64::from(config.head_dim.qk + config.head_dim.v);
            let (milliseconds, tflops) = (seconds * 1e3, operations / seconds / 1e12);
            let figures = [
                batch.to_string(),
                length.to_string(),
                heads.to_string(),
                format!("{milliseconds:.3}"),
                format!("{tflops:.1}"),
            ];
            rows.push([kernel.name()].into_iter().chain(figures).collect());
            results.push(json!({
                "kernel": kernel.name(), "family": config.family, "dtype": config.dtype, "head_dim": config.head_dim.qk,
                "mask": config.mask, "batch": batch, "length": length, "heads": heads, "milliseconds": milliseconds, "tflops": tflops,
            }));
        }
    }
    if gpu.is_simulated() {
        return Err(Failure::failed(format!(
            "the kernels ran on {}, and the simulator says nothing about speed; use a GPU",
            gpu.name
        )));
    }
    match arguments.json {
        true => print(format!("{:#}", json!({ "device": gpu.name, "results": results }))),
        false => print(format!("on {}\n{}", gpu.name, table(&rows))),
    }
}

/// The median seconds of one launch, or nothing if a guard refuses the shape.
fn time(
    gpu: &Gpu,
    engine: &Engine,
    config: &Config,
    [batch, length, heads]: [usize; 3],
) -> Result<Option<f64>> {
    // Zeros would draw less power than real data does, and so run faster.
    let mut random = fastrand::Rng::with_seed(0);
    let mut draw = |dim: u32| {
        let shape = [batch, length, heads, dim as usize];
        let count: usize = shape.iter().product();
        let pattern = encode(
            config.dtype,
            &(0..count.min(100_003)).map(|_| gaussian(|| random.f64())).collect::<Vec<_>>(),
        );
        let mut bytes = pattern.repeat(count.div_ceil(100_003));
        bytes.truncate(count * config.dtype.bytes() as usize);
        HostTensor { dtype: config.dtype, shape, bytes }
    };
    let inputs = [config.head_dim.qk, config.head_dim.qk, config.head_dim.v].map(&mut draw);
    let call = DeviceCall::new(gpu, inputs.each_ref(), config.out_dtype, Options::default())?;
    match call.launch(engine) {
        Err(refusal) if refusal.kind() == ErrorKind::Unsupported => {
            tell("warning", refusal);
            return Ok(None);
        }
        launched => launched?,
    };

    let sample = |launches: u32| -> Result<f64> {
        gpu.stream.synchronize()?;
        let start = Instant::now();
        (0..launches).try_for_each(|_| call.launch(engine).map(drop))?;
        gpu.stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(launches))
    };
    let launches = if gpu.is_simulated() {
        1
    } else {
        (SAMPLE_TIME.as_secs_f64() / sample(3)?).ceil().clamp(2.0, 2000.0) as u32
    };
    let mut samples = (0..SAMPLES).map(|_| sample(launches)).collect::<Result<Vec<f64>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(Some(samples[SAMPLES / 2]))
}
