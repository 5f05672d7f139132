mod call;
mod file;

use std::path::PathBuf;

use attn_spec::text::{distinct, list, quote};
use attn_spec::{Cell, Config, Key, Plan, Settings};

use crate::device_call::DeviceCall;
use crate::failure::{Failure, Result};
use crate::gpu::{Gpu, Source};
use crate::output::print;
use crate::variants_file::VariantsFile;
use file::Input;

/// Build for the present device, and run one call from a safetensors file
#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Holds q, k and v, and whatever else the variant takes
    #[arg(value_name = "INPUT.safetensors")]
    input: PathBuf,
    /// Options that the tensors do not settle, such as mask=causal
    #[arg(value_name = "KEY=VALUE", value_parser = super::key_and_value)]
    options: Vec<(String, String)>,
    /// The variant, if more than one fits the tensors
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// Where to write `out`, `lse` and any other results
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
        let (inputs, settings) = call::read_inputs(&input)?;
        tensors = Some(inputs);
        keep_one_config(
            plan,
            arguments.variant.as_deref(),
            wanted(&arguments.options, settings)?,
            &input,
        )
    })?;
    let plan = &catalogue.manifest.plan;
    let (Some(inputs), Some(cell)) = (tensors, plan.cells.first()) else {
        return Err(Failure::failed("no kernel was chosen"));
    };
    let engine = gpu.load(&catalogue, &plan.table(&cell.variant, |_| true))?;
    let on_host = call::read(&input, inputs, &cell.config)?;

    let call = DeviceCall::new(&gpu, &engine, &cell.config, &on_host)?;
    let kernel = call.forward()?;
    call.backward()?;
    file::write(&arguments.out, &call.results()?)?;
    print(format!("ran {} on {}", kernel.name(), gpu.name))
}

/// What the tensors say of the kernel, with what the command line does.
fn wanted(options: &[(String, String)], mut settings: Settings) -> Result<Settings> {
    for (name, text) in options {
        let key = Key::named(name).ok_or_else(|| super::unknown_key(name, options, Key::NAMES))?;
        let value = key.parse(text).map_err(Failure::input)?;
        let settled = settings.get(key);
        settings.set(key, value);
        if let Some(settled) = settled.filter(|&settled| settings.get(key) != Some(settled)) {
            return Err(Failure::input(format!(
                "{key}={value} is asked for, but {key} is already {settled}"
            )));
        }
    }
    Ok(settings)
}

/// Drops every cell but those of the one config that the call means.
fn keep_one_config(
    plan: &mut Plan,
    variant: Option<&str>,
    wanted: Settings,
    input: &Input,
) -> Result {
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
    if plan.cells.iter().any(|cell| call::suits(input, &cell.config)) {
        plan.cells.retain(|cell| call::suits(input, &cell.config));
    }
    // As in a program, any order of sums has to be asked for where there is a choice.
    let fitting = Vec::from_iter(plan.cells.iter().map(|cell| (cell.variant.clone(), cell.config)));
    plan.cells.retain(|Cell { variant, config, .. }| {
        let twin = (variant.clone(), Config { deterministic: true, ..*config });
        config.deterministic || !fitting.contains(&twin)
    });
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
