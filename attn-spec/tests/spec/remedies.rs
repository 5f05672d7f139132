use std::collections::BTreeMap;

use attn_spec::rules::{BuiltIn, Facts, Refusal, built_in};
use attn_spec::{Key, Table, pack_guards};

use crate::requests::{completed, requests};
use crate::{facts, plan_with, variant};

fn refuses(entry: &BuiltIn, facts: &Facts) -> bool {
    entry.rule.applies(facts) == Some(true)
}

/// What went wrong, by the ids of the rules on the way there, with the first request that showed it.
type Faults = BTreeMap<String, String>;

/// Follows each way out of `entry`, and then each way out of every refusal that it brings.
fn follow<'a>(entry: &'a BuiltIn, facts: &Facts, path: &mut Vec<&'a str>, faults: &mut Faults) {
    let is_back = path.contains(&entry.rule.id.as_str());
    path.push(&entry.rule.id);
    let outcomes: Vec<Facts> = entry.ways_from(facts).flat_map(|way| way.follow(facts)).collect();
    if is_back || outcomes.is_empty() {
        let start = path.iter().position(|&id| id == entry.rule.id).unwrap();
        let fault = format!("{} {:?}", if is_back { "circle" } else { "dead end" }, &path[start..]);
        faults.entry(fault).or_insert_with(|| format!("{} on {:?}", facts.settings, facts.target));
    }
    for after in outcomes.iter().filter(|_| !is_back) {
        let is_new = |next: &BuiltIn| std::ptr::eq(next, entry) || !refuses(next, facts);
        for next in built_in().iter().filter(|next| refuses(next, after) && is_new(next)) {
            follow(next, after, path, faults);
        }
    }
    path.pop();
}

#[test]
fn following_remedies_never_leads_back_to_the_same_refusal() {
    let examples = built_in().iter().flat_map(|entry| &entry.refused);
    let (mut faults, mut followed) = (Faults::new(), 0);
    for facts in requests().chain(examples.map(|example| completed(facts(example)))) {
        for entry in built_in().iter().filter(|entry| refuses(entry, &facts)) {
            follow(entry, &facts, &mut Vec::new(), &mut faults);
            followed += 1;
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(followed > 100_000, "{followed}");
}

#[test]
fn each_way_can_be_followed_and_makes_the_changes_that_its_words_name() {
    for entry in built_in() {
        let example = completed(facts(&entry.refused[0]));
        for way in &entry.ways {
            assert!(way.follow(&example).next().is_some(), "{}: {}", entry.rule.id, way.text);
            let words: Vec<&str> = way.text.split([' ', '`', ',']).collect();
            for pair in words.windows(2) {
                if let Some(key) = pair[0].strip_suffix(':').and_then(|k| k.parse::<Key>().ok()) {
                    let change = format!("{key}={}", pair[1]);
                    assert!(way.changes.split(' ').any(|one| one == change), "{}", way.text);
                }
            }
        }
    }
}

/// As a plan words them, and as a program does that has the plan packed.
fn refusals(options: &str, arch: &str) -> String {
    let table = plan_with(variant(options, &[]), vec![], arch, "13.0").table("v", |_| true);
    let unpacked = Table::unpack(&table.pack(), &pack_guards(&[])).unwrap();
    assert_eq!(unpacked.cells[0].refusals(), table.cells[0].refusals());
    Refusal::join(&table.cells[0].refusals())
}

#[test]
fn f32_is_sent_to_portable_only_for_what_that_offers() {
    let said = |keys| refusals(&format!("dtype=f32 head_dim=64 {keys}"), "8.9");
    let (training, narrow) = (said("backward=true"), said("accum=fp16"));
    assert!(
        training.ends_with("or `family: portable`, which is slow [f32-needs-portable]"),
        "{training}"
    );
    assert!(narrow.ends_with("remedy: use f16 or bf16 [f32-needs-portable]"), "{narrow}");
    let on_portable = said("accum=fp16 family=portable");
    let remedy = "remedy: use f16 or bf16 with `family: auto`, or set `accum` to fp32";
    assert!(on_portable.contains(remedy), "{on_portable}");
}

#[test]
fn portable_sends_to_auto_only_what_auto_would_not_send_back() {
    let names_auto = |head_dim: u32, arch| {
        let options = format!("dtype=f16 head_dim={head_dim} accum=fp16 family=portable");
        refusals(&options, arch).contains("`family: auto`")
    };
    assert!(names_auto(64, "8.9") && !names_auto(100, "8.9") && !names_auto(64, "7.5"));
}

#[test]
fn a_remedy_lists_only_the_values_that_do_not_lead_back() {
    let said = refusals("dtype=bf16 kv_dtype=e4m3 head_dim=64 family=portable", "9.0a");
    assert!(said.contains("remedy: use `family: auto`, or set `kv_dtype` to bf16 ["), "{said}");
    let said = refusals("dtype=e4m3 out_dtype=f16 head_dim=96 family=wgmma", "9.0a");
    assert!(said.contains("or set `head_dim` to 64 or 128 ["), "{said}");
}
