mod trial;

use attn_runtime::ErrorKind;
use attn_runtime::engine::Engine;
use attn_runtime::reference::Solution;
use attn_spec::Config;

use crate::device_call::DeviceCall;
use crate::failure::{Failure, Result};
use crate::gpu::{Gpu, Source, Sweep};
use crate::output::print;
use crate::variants_file::VariantsFile;
use trial::{Shape, Trial};

/// Check every kernel on the present device against the f64 reference
#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    sweep: Sweep,
    /// Leave out the large shapes that a real GPU gets, as under a sanitizer
    #[arg(long)]
    quick: bool,
}

/// One token; ragged tiles with grouped heads; rows without keys; several interior tiles; decoding.
const SHAPES: [Shape; 5] = [
    [1, 1, 1, 1, 1],
    [2, 45, 77, 4, 2],
    [1, 170, 38, 1, 1],
    [1, 131, 300, 1, 1],
    [1, 2, 400, 3, 1],
];
/// Long enough for a race to show on hardware; and more tiles than a GPU has SMs.
const LARGE: [Shape; 2] = [[1, 520, 1030, 2, 1], [4, 130, 24, 24, 8]];

pub(crate) fn run(variants: &VariantsFile, arguments: &Arguments) -> Result {
    let kernels = arguments.source.read(variants)?;
    let gpu = Gpu::open()?;
    let catalogue = gpu.catalogue(kernels, |plan| arguments.sweep.widen(plan))?;
    let large = if arguments.quick || gpu.is_simulated() { &[][..] } else { &LARGE };
    let shapes = [&SHAPES, large].concat();
    print(format!("on {}", gpu.name))?;

    let (mut passed, mut failed) = (0, 0);
    for (kernel, table) in gpu.each_kernel(&catalogue)? {
        let engine = gpu.load(&catalogue, &table)?;
        let checks = shapes
            .iter()
            .enumerate()
            .map(|(round, &shape)| check(&gpu, &engine, &kernel.config, shape, round))
            .collect::<Result<Vec<_>>>()?;
        match checks.into_iter().flatten().collect::<std::result::Result<Vec<f64>, String>>() {
            Ok(shares) if shares.is_empty() => {
                print(format!("----  {}  guards refuse every shape of this test", kernel.name()))?
            }
            Ok(shares) => {
                passed += 1;
                let worst = shares.iter().copied().fold(0.0, f64::max) * 100.0;
                print(format!(
                    "ok    {}  {} shapes, within {worst:.0}% of the error bound",
                    kernel.name(),
                    shares.len()
                ))?;
            }
            Err(problem) => {
                failed += 1;
                print(format!("FAIL  {}  {problem}", kernel.name()))?;
            }
        }
    }
    print(format!("{passed} passed, {failed} failed"))?;
    if failed == 0 && passed > 0 { Ok(()) } else { Err(Failure::silent(1)) }
}

/// The share of the error bound that the kernel uses, or what is wrong; nothing if a guard refuses.
fn check(
    gpu: &Gpu,
    engine: &Engine,
    config: &Config,
    shape: Shape,
    round: usize,
) -> Result<Option<std::result::Result<f64, String>>> {
    let Trial { problem, call, out_scale } = Trial::new(config, shape, round);
    let call = DeviceCall::new(gpu, engine, config, &call)?;
    match call.forward() {
        Err(refusal) if refusal.kind() == ErrorKind::Unsupported => return Ok(None),
        launched => launched?,
    };
    call.backward()?;
    let results = call.results()?;
    let named = |wanted: &str| {
        results
            .iter()
            .find(|(name, _)| *name == wanted)
            .map(|(_, tensor)| tensor.decode())
            .unwrap_or_default()
    };
    let [out, lse, max_logit, dq, dk, dv, d_sinks] =
        ["out", "lse", "max_logit", "dq", "dk", "dv", "d_sinks"].map(named);
    let mut got = Solution { out, lse, max_logit, dq, dk, dv, d_sinks };
    for (row, &scale) in
        got.out.chunks_mut(config.head_dim.v as usize).zip(out_scale.iter().cycle())
    {
        row.iter_mut().for_each(|value| *value *= f64::from(scale));
    }
    let verdict = problem.check(config, &got);
    Ok(Some(verdict.map_err(|problem| {
        format!("for [batch, queries, keys, heads, KV heads] {shape:?}, {problem}")
    })))
}
