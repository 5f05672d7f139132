//! When `auto` takes the tcgen05 family.

use serde_json::{Value, json};

use crate::support::{Done, Finish, Scratch};

const ADVICE: &str = "run `attn tune` on that GPU";

fn on_a_b200(keys: &str) -> Scratch {
    Scratch::new(&format!(
        "version: 1\narchs: [sm_90, sm_100]\nvariants:\n  v: {{ head_dim: 128, {keys} }}\n"
    ))
}

fn tune(scratch: &Scratch, verdict: Option<&str>, shapes: Value) {
    let checks =
        verdict.map(|verdict| json!({ "setup": { "family": "tcgen05" }, "verdict": verdict }));
    let options = json!({ "dtype": "bf16", "head_dim": 128 });
    let kernel = json!({ "options": options, "checks": Vec::from_iter(checks), "shapes": shapes });
    let gpu = json!({ "name": "NVIDIA B200", "arch": "sm_100", "kernels": [kernel] });
    scratch.write("attn-tuning.json", json!({ "version": 1, "gpus": [gpu] }).to_string());
}

#[track_caller]
fn runs(scratch: &Scratch, question: &str, family: &str) -> Done {
    let mut explain = scratch.attn(&format!("explain --variant v toolkit=13.0 --gpu {question}"));
    explain.exits(0).prints(&format!("attn_{family}_"))
}

#[test]
fn it_is_not_built_unasked_and_the_plan_says_how_to_get_it() {
    let scratch = on_a_b200("dtype: [f16, bf16]");
    let done = scratch.attn("plan --toolkit 13.0 --json").exits(0).says(ADVICE).says("on sm_100,");
    assert!(done.err.lines().count() == 1 && !done.out.contains("attn_tcgen05"), "{done:?}");
    assert!(done.json()["cells"][1]["advice"].as_str().unwrap().contains("`family: tcgen05`"));
    runs(&scratch, "b200", "mma").prints("[unproved-family]");

    for keys in [
        "dtype: bf16, family: mma",
        "dtype: bf16, family: tcgen05, archs: [sm_100]",
        "dtype: bf16, backward: true",
    ] {
        assert_eq!(on_a_b200(keys).attn("plan --toolkit 13.0").exits(0).err, "", "{keys}");
    }
}

#[test]
fn it_is_taken_with_a_warning_where_no_other_family_can_serve() {
    let mxfp8 = on_a_b200("dtype: mxfp8, out_dtype: bf16");
    runs(&mxfp8, "b200", "tcgen05");
    mxfp8.attn("plan --toolkit 13.0").exits(0).says("no other family can serve");

    let guarded = |keys: &str| {
        let scratch = on_a_b200(keys);
        let file = std::fs::read_to_string(scratch.path("variants.yaml")).unwrap();
        scratch.write(
            "variants.yaml",
            file + "guards: [{ id: g, when: { family: mma }, reason: r, remedy: s }]",
        );
        scratch
    };
    runs(&guarded("dtype: bf16"), "b200", "tcgen05");
    runs(&guarded("dtype: bf16, otherwise: [{ family: portable }]"), "b200", "portable");
}

#[test]
fn a_pass_on_that_model_brings_it_in_except_where_the_default_was_faster() {
    let scratch = on_a_b200("dtype: bf16");
    let shape = json!({ "pass": "forward", "batch": 1, "q_len": 8, "kv_len": 8, "heads": 1, "kv_heads": 1 });
    let default = json!({ "setup": { "family": "mma" }, "seconds": 1.0 });
    let measured = json!({ "shape": shape, "operations": 1.0, "bytes": 1.0, "default": default, "is_finished": true });
    tune(
        &scratch,
        Some("passed"),
        json!([{ "calls": { "pass": "forward", "q_len": "<17" }, "measured": measured }]),
    );
    assert!(!runs(&scratch, "b200 q_len=17", "tcgen05").out.contains("unproved"));
    let timed = runs(&scratch, "b200 q_len=16", "mma").prints("runs attn_mma");
    assert!(!timed.out.contains(ADVICE), "{timed:?}");
    assert!(!runs(&scratch, "sm_100 q_len=17", "mma").out.contains("attn_tcgen05"));
    assert_eq!(scratch.attn("plan --toolkit 13.0").exits(0).err, "");

    let chosen = json!([{ "calls": { "pass": "forward" }, "choice": { "family": "tcgen05" } }]);
    for verdict in [None, Some("failed"), Some("left_out")] {
        tune(&scratch, verdict, chosen.clone());
        runs(&scratch, "b200 q_len=17", "mma").says("has not passed there");
    }
}

#[test]
fn once_it_has_failed_there_the_plan_says_that_and_stops_recommending_it() {
    let scratch = on_a_b200("dtype: bf16");
    tune(&scratch, Some("failed"), json!([]));
    let plan = scratch.attn("plan --toolkit 13.0").exits(0);
    let said = plan.says("family=tcgen05) is refused on `NVIDIA B200`, where it failed").err;
    assert!(!(said + &runs(&scratch, "b200", "mma").out).contains(ADVICE));

    let file = std::fs::read_to_string(scratch.path("attn-tuning.json")).unwrap();
    scratch.write("attn-tuning.json", file.replace("B200", "B300").replace("sm_100", "sm_103"));
    scratch.attn("plan --toolkit 13.0").exits(0).says(ADVICE);
}

#[test]
fn a_pass_on_one_model_qualifies_the_warnings_for_fp8() {
    for (dtype, said) in [
        ("mxfp8", "checked only on `NVIDIA B200`"),
        ("e4m3", "except where the tuning takes tcgen05"),
    ] {
        let scratch = on_a_b200(&format!("dtype: {dtype}, out_dtype: bf16, archs: [sm_100]"));
        tune(&scratch, Some("passed"), json!([]));
        let file = std::fs::read_to_string(scratch.path("attn-tuning.json")).unwrap();
        let options = format!(r#""{dtype}","out_dtype":"bf16""#);
        scratch.write("attn-tuning.json", file.replace(r#""bf16""#, &options));
        let done = scratch.attn("plan --toolkit 13.0").exits(0).says(said);
        assert_eq!(done.err.lines().count(), 1, "{done:?}");
    }
}

#[test]
fn mxfp8_on_a_b200_is_refused_for_what_tcgen05_lacks_and_not_for_what_mma_does() {
    for (keys, rule) in
        [("dropout: true", "[fp8-with-dropout]"), ("layout: paged", "[mxfp8-layout]")]
    {
        let scratch = on_a_b200(&format!("dtype: mxfp8, out_dtype: bf16, archs: [sm_100], {keys}"));
        let done = scratch.attn("plan --toolkit 13.0").exits(1).says(rule);
        assert!(!done.err.contains("mxfp8-needs-sm120"), "{done:?}");
    }
}

#[test]
fn tune_checks_it_beside_the_default() {
    (on_a_b200("dtype: bf16").attn("sim --gpu b200 -- attn tune --shape q_len=1024").exits(1))
        .says("ok    (dtype=bf16 head_dim=128) on tcgen05")
        .says("on tcgen05: a miniature")
        .says(" 0 failed");
}
