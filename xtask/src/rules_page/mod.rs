//! The generated parts of docs/rules.md.

mod words;

use anyhow::Result;
use attn_spec::rules::{BuiltIn, Facts, Offer, built_in};
use attn_spec::text::{distinct, list};
use attn_spec::{
    Architecture, Family, Key, Plan, Status, Value, Variant, Variants, Version, cudnn,
};

use crate::generated::table;
use words::{capitalised, conditions};

/// Each part, under the name of its marker.
pub(crate) fn sections() -> Result<[(&'static str, String); 4]> {
    Ok([("support", support()?), ("offers", offers()), ("rules", rules()), ("cudnn", defects())])
}

/// The key that a value cannot do without.
fn companions(key: Key, value: &str) -> &'static str {
    match (key, value) {
        (Key::Dtype, "f32") | (Key::HeadDim, "50" | "320") => "family=portable",
        (Key::Dtype, "e4m3" | "mxfp8") => "out_dtype=bf16",
        (Key::OutDtype, _) => "dtype=e4m3",
        (Key::Accum, "fp32+fp32" | "fp32+fp16") => "quant=int8_fp8",
        (Key::BiasGrad, _) => "bias=true backward=true",
        (Key::Deterministic, _) => "backward=true",
        _ => "",
    }
}

/// Where each value is built, found by planning it.
fn support() -> Result<String> {
    let every_arch = list(Architecture::ALL.iter().map(|row| row.sm)).parse()?;
    let built_on = |settings: &str| -> Result<String> {
        let facts: Facts = format!("dtype=f16 head_dim=128 {settings}").parse()?;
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
    let mut rows = Vec::new();
    for &key in Key::ALL {
        let values: Vec<String> = match key {
            Key::OutDtype | Key::KvDtype => vec!["e4m3".into()],
            Key::HeadDim => "64 72 128 256 512 192/128 320/256 576/512 50 320"
                .split(' ')
                .map(Into::into)
                .collect(),
            _ => key
                .values()
                .iter()
                .filter(|&&value| value != Value::Flag(key == Key::Deterministic))
                .map(Value::to_string)
                .collect(),
        };
        let places = values
            .iter()
            .map(|value| built_on(&format!("{key}={value} {}", companions(key, value))))
            .collect::<Result<Vec<_>>>()?;
        for place in distinct(&places) {
            let same = values.iter().zip(&places).filter(|(_, other)| *other == place).map(
                |(value, _)| match companions(key, value) {
                    "" => format!("`{value}`"),
                    others => format!(
                        "`{value}` (with `{}`)",
                        others.replace(' ', ", ").replace('=', ": ")
                    ),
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

/// A row for each option, and a column for each family.
fn offers() -> String {
    let families = || Family::ALL.iter().copied().filter(|&family| family != Family::Auto);
    let cell = |family, key| {
        let offers = Offer::all_of(family).into_iter().filter(|offer| offer.key == key);
        offers.map(|offer| words::offer(&offer)).collect::<Vec<_>>().join("; ")
    };
    let row = |&key: &Key| {
        [format!("`{key}`")].into_iter().chain(families().map(|family| cell(family, key))).collect()
    };
    let titles: Vec<&str> = ["Key"].into_iter().chain(families().map(Family::name)).collect();
    table(&titles, Key::ALL.iter().filter(|&&key| key != Key::Family).map(row))
}

fn rules() -> String {
    let row = |entry: &BuiltIn| {
        let remedy = entry.rule.remedy.replace("{device_number}", "the device");
        let [why, remedy] = [&entry.why, &remedy].map(|text| capitalised(text));
        vec![format!("`{}`", entry.rule.id), conditions(&entry.rule), why, remedy]
    };
    let section = |entries: &[BuiltIn]| {
        let rows = table(&["Rule", "Refuses when", "Why", "Remedy"], entries.iter().map(row));
        format!("\n### {}\n\n{rows}", entries[0].topic)
    };
    built_in().chunk_by(|a, b| a.topic == b.topic).map(section).collect()
}

fn defects() -> String {
    let row = |(entry, fixed_in): &(BuiltIn, Version)| {
        let BuiltIn { rule, why, .. } = entry;
        vec![format!("`{}`", rule.id), conditions(rule), capitalised(why), fixed_in.to_string()]
    };
    table(&["Rule", "When", "Defect", "Fixed in"], cudnn::rules().iter().map(row))
}
