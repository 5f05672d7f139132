mod file;

use std::path::PathBuf;

use attn_runtime::request::Options;
use attn_spec::text::{distinct, list, quote};
use attn_spec::{HeadDim, Key, Plan, Settings, Value};

use crate::failure::{Failure, Result};
use crate::gpu::{Gpu, Source};
use crate::output::print;
use crate::tensor::{DeviceCall, HostTensor};
use crate::variants_file::VariantsFile;
use file::Input;

/// Build for the present device, and run one call from a safetensors file
#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Holds q, k and v as [batch, seq, heads, dim], and may give `scale` in its metadata
    #[arg(value_name = "INPUT.safetensors")]
    input: PathBuf,
    /// Options that the tensors do not settle, such as mask=causal
    #[arg(value_name = "KEY=VALUE", value_parser = super::key_and_value)]
    options: Vec<(String, String)>,
    /// The variant, if more than one fits the tensors
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Where to write `out` and `lse`
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    source: Source,
}

pub(crate) fn run(variants: &VariantsFile, arguments: &Arguments) -> Result {
    let bytes =
        std::fs::read(&arguments.input).map_err(attn_build::Error::unreadable(&arguments.input))?;
    let input = Input::parse(&arguments.input, &bytes)?;
    let kernels = arguments.source.read(variants)?;
    let gpu = Gpu::open()?;

    let mut tensors = None;
    let catalogue = gpu.catalogue(kernels, |plan| {
        let [q, k, v] = ["q", "k", "v"].map(|name| input.tensor(name));
        let [q, k, v] = &*tensors.insert([q?, k?, v?]);
        keep_one_config(plan, arguments.variant.as_deref(), wanted(&arguments.options, [q, k, v])?)
    })?;
    let plan = &catalogue.manifest.plan;
    let (Some([q, k, v]), Some(cell)) = (&tensors, plan.cells.first()) else {
        return Err(Failure::failed("no kernel was chosen"));
    };
    let engine = gpu.load(&catalogue, &plan.table(&cell.variant, |_| true))?;
    input.check_all_used()?;

    let call = DeviceCall::new(
        &gpu,
        [q, k, v],
        cell.config.out_dtype,
        Options { mask: None, scale: input.scale()? },
    )?;
    let kernel = call.launch(&engine)?;
    let (out, lse) = call.results()?;
    file::write(&arguments.out, &out, &lse)?;
    print(match kernel {
        Some(kernel) => format!("ran {} on {}", kernel.name(), gpu.name),
        None => "the output is empty, so nothing was launched".into(),
    })
}

/// What the tensors and the command line say of the kernel.
fn wanted(options: &[(String, String)], [q, k, v]: [&HostTensor; 3]) -> Result<Settings> {
    if q.shape[3] != k.shape[3] {
        return Err(Failure::input(format!(
            "q and k must agree in head dim, and are {:?} and {:?}",
            q.shape, k.shape
        )));
    }
    let width = |tensor: &HostTensor| tensor.shape[3].try_into().unwrap_or(u32::MAX);
    let mut settings = Settings::from_iter([
        (Key::Dtype, Value::Dtype(q.dtype)),
        (Key::KvDtype, Value::Dtype(k.dtype)),
        (Key::HeadDim, Value::HeadDim(HeadDim { qk: width(q), v: width(v) })),
    ]);
    for (name, text) in options {
        let key: Key = name.parse().map_err(Failure::input)?;
        let value = key.parse(text).map_err(Failure::input)?;
        if let Some(settled) = settings.set(key, value).filter(|&settled| settled != value) {
            return Err(Failure::input(format!(
                "{key}={value} is asked for, but {key} is already {settled}"
            )));
        }
    }
    Ok(settings)
}

/// Drops every cell but those of the one config that the call means.
fn keep_one_config(plan: &mut Plan, variant: Option<&str>, wanted: Settings) -> Result {
    if let Some(name) = variant {
        super::check_variant(plan, name)?;
        plan.cells.retain(|cell| cell.variant == name);
    }
    let describe = |plan: &Plan| {
        list(
            plan.rows()
                .take(16)
                .map(|row| format!("{} ({})", quote(&row[0].variant), row[0].config)),
        )
    };
    let listed = describe(plan);
    plan.cells.retain(|cell| wanted.matches(&cell.config));
    match distinct(plan.rows().map(|row| (&row[0].variant, row[0].config))).len() {
        1 => Ok(()),
        0 => Err(Failure::failed(format!(
            "the call needs {wanted}, which was not built; there is: {listed}"
        ))),
        _ => Err(Failure::input(format!(
            "several kernels fit: {}; choose with --variant NAME or KEY=VALUE",
            describe(plan)
        ))),
    }
}
