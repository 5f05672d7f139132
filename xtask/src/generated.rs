//! Checked-in text that is made from the code. `cargo xtask generate` writes it, and a test keeps it fresh.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use attn_spec::rules::{BuiltIn, built_in};
use attn_spec::text::{distinct, list};
use attn_spec::{
    Architecture, Capability, Family, Key, Plan, Presence, Status, Suffix, Target, Variant,
    Variants, Version, cudnn,
};

use crate::root;

/// Each file, with what it should hold.
pub fn files() -> Result<Vec<(PathBuf, String)>> {
    let quickstart = fs::read_to_string(root().join("examples/quickstart/src/main.rs"))?;
    let quickstart =
        format!("```rust\n{}```\n", quickstart.split_once("\n\n").map_or("", |(_, code)| code));
    Ok(vec![
        (root().join("templates/include/attn/core/params.cuh"), attn_spec::params::header()),
        with_sections("README.md", &[("quickstart", quickstart)])?,
        with_sections("docs/architectures.md", &[("architectures", architectures())])?,
        with_sections(
            "docs/rules.md",
            &[("support", support()?), ("rules", rules()), ("cudnn", defects())],
        )?,
    ])
}

/// The file with the text between `<!-- generated: NAME -->` and `<!-- end -->` replaced.
fn with_sections(path: &str, sections: &[(&str, String)]) -> Result<(PathBuf, String)> {
    let mut text =
        fs::read_to_string(root().join(path)).with_context(|| format!("cannot read {path}"))?;
    for (name, section) in sections {
        let marker = format!("<!-- generated: {name} -->\n");
        let start =
            text.find(&marker).with_context(|| format!("{path} lacks {marker}"))? + marker.len();
        let length = text[start..]
            .find("<!-- end -->")
            .with_context(|| format!("{path} lacks an end marker"))?;
        text.replace_range(start..start + length, section);
    }
    Ok((root().join(path), text))
}

fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let head = [
        titles.iter().map(|&title| title.to_owned()).collect(),
        vec!["---".to_owned(); titles.len()],
    ];
    head.into_iter().chain(rows).map(line).collect()
}

fn architectures() -> String {
    let row = |row: &Architecture| {
        let first =
            |suffix| row.first_toolkit(suffix).map_or("-".into(), |version| version.to_string());
        let offer = |&capability: &Capability| {
            let [plain, specific] = [Suffix::Plain, Suffix::Specific]
                .map(|suffix| capability.on(Target { sm: row.sm, suffix }));
            match (plain, specific) {
                (Presence::Native, _) => Some(format!("{capability:?}")),
                (Presence::Emulated, _) => Some(format!("{capability:?} (emulated)")),
                (_, Presence::Native) => Some(format!("{capability:?} (with a suffix)")),
                _ => None,
            }
        };
        let instructions = list(Capability::ALL.iter().filter_map(offer));
        vec![
            row.sm.dotted(),
            row.products.into(),
            first(Suffix::Plain),
            first(Suffix::Family),
            first(Suffix::Specific),
            instructions,
        ]
    };
    table(
        &["Number", "GPUs", "First toolkit", "With `f`", "With `a`", "Instructions"],
        Architecture::ALL.iter().map(row),
    )
}

/// The key that a value cannot do without.
fn companions(key: Key, value: &str) -> &'static str {
    match (key, value) {
        (Key::Dtype, "f32") | (Key::HeadDim, "50" | "320") => "family=portable",
        (Key::Dtype, "e4m3" | "mxfp8") => "out_dtype=bf16",
        (Key::OutDtype, _) => "dtype=e4m3",
        (Key::Accum, "fp32+fp32" | "fp32+fp16") => "quant=int8_fp8",
        _ => "",
    }
}

/// Where each value is built, found by planning it.
fn support() -> Result<String> {
    let every_arch = list(Architecture::ALL.iter().map(|row| row.sm)).parse()?;
    let built_on = |settings: &str| -> Result<String> {
        let facts: attn_spec::rules::Facts =
            format!("dtype=f16 head_dim=128 {settings}").parse()?;
        let axes = facts.settings.iter().map(|(key, value)| (key, vec![value])).collect();
        let variants = Variants {
            variants: vec![Variant { axes, ..Variant::default() }],
            ..Variants::default()
        };
        let plan = Plan::new(&variants, &every_arch, Version::PINNED_TOOLKIT)
            .map_err(anyhow::Error::msg)?;
        let built = plan
            .cells
            .iter()
            .filter(|cell| cell.status() == Status::Built)
            .map(|cell| cell.arch.target.sm.dotted());
        Ok(list(built))
    };
    let names = |values: &[&dyn std::fmt::Display]| {
        values.iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    macro_rules! all {
        ($axis:ty) => {
            <$axis>::ALL.iter().map(ToString::to_string).collect()
        };
    }
    let mut rows = Vec::new();
    for &key in Key::ALL {
        let values: Vec<String> = match key {
            Key::Dtype => all!(attn_spec::Dtype),
            Key::OutDtype | Key::KvDtype => names(&[&"e4m3"]),
            Key::HeadDim => names(&[&64, &72, &128, &256, &512, &"192/128", &"576/512", &50, &320]),
            Key::Quant => all!(attn_spec::Quant),
            Key::Accum => all!(attn_spec::Accum),
            Key::Mask => all!(attn_spec::Mask),
            Key::Layout => all!(attn_spec::Layout),
            Key::Softmax => all!(attn_spec::Softmax),
            Key::Family => all!(Family),
            _ => names(&[&true]),
        };
        let places = values
            .iter()
            .map(|value| built_on(&format!("{key}={value} {}", companions(key, value))))
            .collect::<Result<Vec<_>>>()?;
        for place in distinct(&places) {
            let same = values.iter().zip(&places).filter(|(_, other)| *other == place).map(
                |(value, _)| match companions(key, value) {
                    "" => format!("`{value}`"),
                    others => format!("`{value}` (with `{}`)", others.replace('=', ": ")),
                },
            );
            rows.push(vec![
                format!("`{key}`"),
                list(same),
                if place.is_empty() { "refused".into() } else { place.clone() },
            ]);
        }
    }
    Ok(table(&["Key", "Values", "Built for"], rows))
}

fn conditions(entry: &BuiltIn) -> String {
    entry
        .rule
        .when
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join("; ")
        .replace('<', "\\<")
}

fn rules() -> String {
    let row = |entry: &BuiltIn| {
        vec![
            format!("`{}`", entry.rule.id),
            conditions(entry),
            entry.rule.remedy.replace("{device_number}", "the device"),
        ]
    };
    table(&["Rule", "Refuses when", "Remedy"], built_in().iter().map(row))
}

fn defects() -> String {
    let row = |(entry, fixed_in): &(BuiltIn, Version)| {
        vec![
            format!("`{}`", entry.rule.id),
            conditions(entry),
            entry.rule.reason.clone(),
            fixed_in.to_string(),
        ]
    };
    table(&["Rule", "When", "Defect", "Fixed in"], cudnn::rules().iter().map(row))
}

#[cfg(test)]
mod tests {
    #[test]
    fn generated_files_are_fresh() {
        for (path, wanted) in super::files().unwrap() {
            assert!(
                std::fs::read_to_string(&path).unwrap() == wanted,
                "{} is stale; run `cargo xtask generate`",
                path.display()
            );
        }
    }
}
