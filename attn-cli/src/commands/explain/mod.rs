mod tuned;

use std::collections::HashSet;

use attn_build::toolkit::Toolkit;
use attn_sim::Gpu;
use attn_spec::cudnn::{self, Answer};
use attn_spec::rules::{Facts, Quantity, Refusal};
use attn_spec::text::{distinct, list, normalise, quote, unknown};
use attn_spec::tuning::{CallShape, OnModel, Pass};
use attn_spec::{
    Choice, Config, Dispatch, Family, Form, Kernel, Key, ORDERING_IDS, Plan, Rejection, Settings,
    Sm, Value, Version,
};

use crate::failure::{Failure, Result};
use crate::output::{print, tell};
use crate::variants_file::VariantsFile;

/// The bytes of answers after which the rest come without their reasons.
const ROOM: usize = 4 << 20;

/// Say which kernel a call would get, or every reason why none
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").required(true))]
pub(crate) struct Arguments {
    /// Ask about this variant
    #[arg(long, value_name = "NAME", group = "subject")]
    variant: Option<String>,
    /// Ask whether this version of cuDNN has a known defect for the call
    #[arg(long, value_name = "X.Y.Z", group = "subject")]
    cudnn: Option<Version>,
    /// The GPU, such as l4 or sm_120
    #[arg(long)]
    gpu: Gpu,
    /// Which GPU model of the tuning file it is, such as "NVIDIA H100 PCIe", where `--gpu` does not tell
    #[arg(long, value_name = "NAME", conflicts_with = "cudnn")]
    model: Option<String>,
    /// What is known of the call, under the keys of a guard, `group`, `heads` and `pass`
    #[arg(value_name = "KEY=VALUE", value_parser = super::key_and_value)]
    facts: Vec<(String, String)>,
}

pub(crate) fn run(variants: &VariantsFile, arguments: &Arguments) -> Result {
    if arguments.cudnn.is_some() {
        variants.refuse_with("--cudnn")?;
    }
    let mut facts = Facts::default();
    let (mut archs, mut seen, mut heads, mut pass) = (None, Vec::new(), None, Pass::Forward);
    for (name, value) in &arguments.facts {
        let name = Key::named(name).map_or(name.as_str(), |key| key.name());
        if seen.contains(&name) {
            return Err(Failure::input(format!("{} is given twice", quote(name))));
        }
        seen.push(name);
        match name {
            "arch" => archs = Some(value.as_str()),
            "heads" if arguments.cudnn.is_none() => {
                let count = Quantity::Count.parse(value);
                heads = Some(count.map_err(|error| Failure::input(format!("heads: {error}")))?);
            }
            "pass" if arguments.cudnn.is_none() => {
                let passes = [Pass::Forward, Pass::Backward];
                pass = passes
                    .into_iter()
                    .find(|pass| pass.to_string() == normalise(value))
                    .ok_or_else(|| {
                        Failure::input(unknown("pass", value, &["forward", "backward"]))
                    })?;
            }
            _ if Facts::guard_keys().contains(&name)
                || Quantity::OF_A_CALL.iter().any(|quantity| quantity.name() == name) =>
            {
                facts
                    .learn(name, value)
                    .map_err(|error| Failure::input(format!("{name}: {error}")))?;
            }
            _ => return Err(super::unknown_key(name, &arguments.facts, &Facts::guard_keys())),
        }
    }

    if pass == Pass::Backward
        && facts.settings.set(Key::Backward, Value::Flag(true)) == Some(Value::Flag(false))
    {
        return Err(Failure::input("pass=backward needs backward=true"));
    }

    let (text, is_good) = match (&arguments.variant, arguments.cudnn) {
        (Some(variant), _) => {
            let project = variants.project(archs)?;
            let plan =
                project.plan(facts.version(Quantity::Toolkit).unwrap_or_else(present_toolkit))?;
            super::check_variant(&plan, variant)?;
            plan.stale.warnings().iter().for_each(|warning| tell("warning", warning));
            let shape = CallShape {
                pass,
                q_len: facts.get(Quantity::QLen),
                kv_len: facts.get(Quantity::KvLen),
                batch_heads: facts
                    .get(Quantity::Batch)
                    .zip(heads)
                    .map(|(a, b)| a.saturating_mul(b)),
                group: facts.get(Quantity::Group),
            };
            let model = tuned::model(&plan, arguments.gpu, arguments.model.as_deref())?;
            about_variant(&plan, variant, (arguments.gpu, &model), facts, &shape)
        }
        (None, version) => {
            facts.settings = facts.settings.or_defaults();
            let answer = cudnn::check_facts(
                version.ok_or(Failure::input("give --variant or --cudnn"))?,
                facts,
            );
            (answer.to_string(), answer == Answer::NoKnownDefect)
        }
    };
    print(text)?;
    if is_good { Ok(()) } else { Err(Failure::silent(1)) }
}

fn present_toolkit() -> Version {
    Toolkit::find().map_or_else(
        |_| {
            tell(
                "warning",
                format!("no nvcc was found, so this assumes toolkit={}", Version::PINNED_TOOLKIT),
            );
            Version::PINNED_TOOLKIT
        },
        |toolkit| toolkit.version,
    )
}

/// The answer, and whether every config that the facts leave open is served.
fn about_variant(
    plan: &Plan,
    variant: &str,
    (gpu, model): (Gpu, &str),
    facts: Facts,
    shape: &CallShape,
) -> (String, bool) {
    let device = Sm(gpu.sm as u16);
    let table = plan.table(variant, |_| true);
    let skipped = plan
        .skipped
        .iter()
        .map(|s| format!("\n  {} is skipped: {}", s.arch, Refusal::join(&s.refusals)));
    let skipped: String = skipped.collect();
    if table.cells.is_empty() {
        return (
            format!(
                "{} is built for none of the architectures ({}){skipped}",
                quote(variant),
                list(&plan.archs)
            ),
            false,
        );
    }
    let listed = distinct(table.cells.iter().map(|cell| cell.config));
    let configs = narrow(&listed, facts.settings);
    if configs.is_empty() {
        let why = match plan.would_refuse(variant, facts.settings) {
            Some(refusals) => format!("a rule would refuse it: {}", Refusal::join(&refusals)),
            None => "remedy: add it to the variant".into(),
        };
        let listed = list(listed.iter().map(|config| format!("({config})")));
        return (
            format!(
                "{} was not built with {}; it has {listed}\n  {why}",
                quote(variant),
                facts.settings
            ),
            false,
        );
    }

    // The facts of the call wait for `select`, as they do in a program.
    let mut known =
        Facts::default().with(Quantity::SharedLimit, gpu.shared_bytes_per_block().into());
    facts.get(Quantity::Driver).into_iter().for_each(|driver| known.set(Quantity::Driver, driver));
    let call = |_: &Kernel, known: &mut Facts| {
        for &quantity in Quantity::OF_A_CALL {
            facts.get(quantity).into_iter().for_each(|value| known.set(quantity, value));
        }
    };
    let (configs, mut table) = (HashSet::<Config>::from_iter(configs), table);
    let cells = std::mem::take(&mut table.cells);
    let (mut answers, mut all_served, mut length) = (Vec::new(), true, 0);
    for row in cells.chunk_by(|a, b| a.config == b.config) {
        let config = row[0].config;
        if !configs.contains(&config) {
            continue;
        }
        table.cells = row.to_vec();
        let dispatch = Dispatch::on_model(&table, device, model, known);
        let (choice, with_reasons) = (dispatch.select(|_| true, call), length <= ROOM);
        let answer = match choice {
            Some(usual) => {
                let picked =
                    dispatch.select_tuned(usual, shape, |one, facts| call(&one.kernel, facts));
                let mut answer = runs(gpu, picked.unwrap_or(usual));
                if with_reasons {
                    answer += &tuned::remarks(&dispatch, model, shape, usual, picked);
                    let mut tunings = row.iter().filter_map(|cell| cell.on(device, model));
                    let is_judged = tunings.any(OnModel::has_judged_the_unproved);
                    answer += &reasons(&dispatch, usual, picked, is_judged, call);
                }
                answer
            }
            None if with_reasons => format!("{}{skipped}", dispatch.no_kernel(|_| true, call)),
            None => format!("no kernel can serve on {device}"),
        };
        all_served &= choice.is_some();
        length += answer.len();
        answers.push(format!("{config}: {answer}"));
        if with_reasons && length > ROOM && answers.len() < configs.len() {
            tell("warning", "later answers come without their reasons; for those, give more keys");
        }
    }
    (answers.join("\n"), all_served)
}

fn runs(gpu: Gpu, choice: &Choice) -> String {
    let form = if choice.form == Form::Ptx { ", compiled from PTX by the driver" } else { "" };
    let role = if choice.fallback { "the fallback " } else { "" };
    format!("{gpu} runs {role}{} ({}){form}", choice.kernel.name(), choice.kernel.config)
}

/// Why no earlier candidate was chosen, and what could still tell against this one. Once the unproved family
/// `is_judged` by a tuning, there is no more to say of how to get it.
fn reasons(
    dispatch: &Dispatch,
    choice: &Choice,
    picked: Option<&Choice>,
    is_judged: bool,
    call: impl Fn(&Kernel, &mut Facts),
) -> String {
    let is_ordering = |refusal: &Refusal| ORDERING_IDS.contains(&&*refusal.rule);
    let is_settled = |one: &Rejection| {
        is_judged && one.config.family == Family::UNPROVED && one.refusals.iter().all(is_ordering)
    };
    let passed_over = (dispatch.rejections(|_| true, &call).into_iter())
        .filter(|one| picked.is_none_or(|picked| picked.kernel.config != one.config))
        .filter(|one| !is_settled(one));
    let open = choice.open_rules(&call).into_iter();
    (passed_over.map(|rejection| format!("\n  not {rejection}")))
        .chain(
            open.map(|(condition, rule)| format!("\n  unless {condition}: {}", rule.in_general())),
        )
        .collect()
}

/// The configs that have the given settings. A key that is not given takes its default where the
/// variant offers that, and otherwise stays open.
fn narrow(listed: &[Config], given: Settings) -> Vec<Config> {
    let mut configs: Vec<Config> =
        listed.iter().copied().filter(|config| given.matches(config)).collect();
    for (key, default) in given.or_defaults().iter() {
        if configs.iter().any(|config| config.get(key) == default) {
            configs.retain(|config| config.get(key) == default);
        }
    }
    configs
}
