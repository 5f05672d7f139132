use std::path::Path;

use attn_build::project::Project;
use attn_build::toolkit::Toolkit;
use attn_spec::rules::Refusal;
use attn_spec::{Cell, Config, Key, Plan, Status, Value, Version};
use serde_json::{Map, json};

use crate::failure::{Failure, Result};
use crate::output::{print, table, tell};

/// Print what would be built, and what refused, on each architecture
#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The architectures, in place of the environment's and the file's
    #[arg(long, value_name = "LIST")]
    archs: Option<String>,
    /// Plan for this CUDA version; no nvcc is needed then
    #[arg(long, value_name = "X.Y", value_parser = super::cuda_version)]
    toolkit: Option<Version>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(variants: &Path, arguments: &Arguments) -> Result {
    let project = Project::open(variants, arguments.archs.as_deref())?;
    let toolkit = match arguments.toolkit {
        Some(version) => version,
        None => {
            Toolkit::find()
                .map_err(|error| Failure::failed(format!("{error}, or pass --toolkit X.Y")))?
                .version
        }
    };
    let plan = project.plan(toolkit)?;
    print(if arguments.json { to_json(&plan) } else { grid(&plan) })?;
    project.accept(&plan)?;
    warn(&plan);
    Ok(())
}

pub(super) fn warn(plan: &Plan) {
    plan.warnings().iter().for_each(|warning| tell("warning", warning));
}

fn grid(plan: &Plan) -> String {
    let titles = ["variant".to_owned(), format!("kernel (CUDA {})", plan.toolkit)];
    let mut rows =
        vec![titles.into_iter().chain(plan.archs.iter().map(ToString::to_string)).collect()];
    for row in plan.rows() {
        let verdict = |arch| {
            let Some(cell) = row.iter().find(|cell| cell.arch == arch) else { return "-".into() };
            let status = match cell.status() {
                Status::Built => "built",
                Status::Fallback => "fallback",
                Status::Refused => "refused",
            };
            format!("{status}{}", if cell.note().is_some() { " (emulated)" } else { "" })
        };
        let names = [row[0].variant.clone(), row[0].config.to_string()];
        rows.push(names.into_iter().chain(plan.archs.iter().map(|&arch| verdict(arch))).collect());
    }
    table(&rows)
}

/// Every option, as it would be written in the file.
pub(super) fn options(config: &Config) -> Map<String, serde_json::Value> {
    let plain = |value| match value {
        Value::Flag(flag) => json!(flag),
        Value::HeadDim(dim) if dim.qk == dim.v => json!(dim.qk),
        other => json!(other.to_string()),
    };
    Key::ALL.iter().map(|&key| (key.name().to_owned(), plain(config.get(key)))).collect()
}

fn to_json(plan: &Plan) -> String {
    let rules = |refusals: &[Refusal]| {
        json!(refusals.iter().map(|refusal| &refusal.rule).collect::<Vec<_>>())
    };
    let cell = |cell: &Cell| {
        let mut fields = options(&cell.config);
        let mut add = |name: &str, value| fields.insert(name.to_owned(), value);
        add("variant", json!(cell.variant));
        add("arch", json!(cell.arch));
        add("status", json!(cell.status()));
        add("kernels", json!(cell.kernels().map(|kernel| kernel.name()).collect::<Vec<_>>()));
        if cell.status() != Status::Built {
            add("reason", json!(cell.reason()));
            add("rules", rules(cell.refusals()));
        }
        if let Some(note) = cell.note() {
            add("note", json!(note));
        }
        if let Some(fallback) = cell
            .candidates
            .iter()
            .find(|candidate| candidate.fallback && candidate.kernel().is_some())
        {
            add("otherwise", options(&fallback.config).into());
        }
        serde_json::Value::Object(fields)
    };
    let skipped = plan.skipped.iter().map(|s| json!({ "arch": s.arch, "reason": Refusal::join(&s.refusals), "rules": rules(&s.refusals) }));
    let mut document = json!({ "toolkit": plan.toolkit, "archs": plan.archs });
    document["skipped"] = skipped.collect();
    document["cells"] = plan.cells.iter().map(cell).collect();
    format!("{document:#}")
}
