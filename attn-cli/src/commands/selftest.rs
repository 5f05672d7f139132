use attn_runtime::ErrorKind;
use attn_runtime::engine::Engine;
use attn_runtime::reference::{Problem, Solution, Tensor, gaussian, round_to};
use attn_runtime::request::Options;
use attn_spec::{Config, Dtype};

use crate::failure::{Failure, Result};
use crate::gpu::{Gpu, Source, Sweep};
use crate::output::print;
use crate::tensor::{DeviceCall, HostTensor, decode, encode};
use crate::variants_file::VariantsFile;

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

/// Batch, queries, keys, heads and KV heads.
type Shape = [usize; 5];

/// One token; ragged tiles with grouped heads; rows without keys; several interior tiles.
const SHAPES: [Shape; 4] =
    [[1, 1, 1, 1, 1], [2, 45, 77, 4, 2], [1, 170, 38, 1, 1], [1, 131, 300, 1, 1]];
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
            .map(|&shape| check(&gpu, &engine, &kernel.config, shape))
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
) -> Result<Option<std::result::Result<f64, String>>> {
    let [batch, q_len, kv_len, heads, kv_heads] = shape;
    let (qk_dim, v_dim) = (config.head_dim.qk as usize, config.head_dim.v as usize);
    let mut random = fastrand::Rng::with_seed((q_len * kv_len) as u64);
    // Keys grow along the sequence, so that maxima keep rising and rows are rescaled late.
    let mut draw = |shape, growth: f64| {
        Tensor::from_fn(shape, |[_, token, ..]| {
            round_to(
                config.dtype,
                gaussian(|| random.f64()) * (1.0 + growth * token as f64 / kv_len as f64),
            )
        })
    };
    let (q, k, v) = (
        draw([batch, q_len, heads, qk_dim], 0.0),
        draw([batch, kv_len, kv_heads, qk_dim], 5.0),
        draw([batch, kv_len, kv_heads, v_dim], 0.0),
    );
    let stored = [&q, &k, &v].map(|tensor| HostTensor {
        dtype: config.dtype,
        shape: tensor.shape,
        bytes: encode(config.dtype, &tensor.values),
    });

    let call = DeviceCall::new(gpu, stored.each_ref(), config.out_dtype, Options::default())?;
    match call.launch(engine) {
        Err(refusal) if refusal.kind() == ErrorKind::Unsupported => return Ok(None),
        launched => launched?,
    };
    let (out, lse) = call.results()?;
    let got = Solution { out: decode(out.dtype, &out.bytes), lse: decode(Dtype::F32, &lse) };
    let verdict = Problem { q, k, v, mask: config.mask, scale: None }.check(config.dtype, &got);
    Ok(Some(verdict.map_err(|problem| {
        format!("for [batch, queries, keys, heads, KV heads] {shape:?}, {problem}")
    })))
}
