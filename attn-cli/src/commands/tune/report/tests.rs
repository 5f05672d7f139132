//! Every figure here is made up.

use std::fs;

use serde_json::{Value, json};

use super::*;

/// A shape of 10^12 operations and 10^9 bytes, which took 10 ms by default and 8 ms in its choice.
fn shape() -> Value {
    let choice = json!({ "family": "mma", "split": { "pack_heads": true } });
    json!({
        "calls": { "pass": "forward", "kv_len": ">=2048" },
        "choice": choice,
        "measured": {
            "shape": { "pass": "forward", "batch": 4, "q_len": 4096, "kv_len": 4096, "heads": 32, "kv_heads": 8 },
            "operations": 1e12,
            "bytes": 1e9,
            "default": { "setup": { "family": "mma" }, "seconds": 0.010 },
            "candidates": [{ "setup": choice, "seconds": 0.008 }],
            "pytorch": { "flash": 0.020, "cudnn": 0.0125 },
            "is_finished": true,
        },
    })
}

fn gpu(options: Value) -> Value {
    json!({
        "name": "Made-up 9000",
        "arch": "sm_89",
        "rates": {
            "copy_bytes_per_second": 1e12,
            "matrix_flops": {
                "f16": 250e12, "f16_into_f16": 500e12, "int8": 1000e12, "e4m3": 500e12, "f32": 125e12,
            },
        },
        "kernels": [{
            "options": options,
            "driver": "13.0",
            "toolkit": "12.8.93",
            "checks": [{ "setup": { "family": "mma" }, "verdict": "passed" }],
            "shapes": [shape()],
        }],
    })
}

fn plain() -> Value {
    gpu(json!({ "dtype": "f16", "head_dim": 128 }))
}

/// The table with single spaces, the page and the chart.
fn render(gpu: &Value) -> [String; 3] {
    let text = json!({ "version": 1, "gpus": [gpu] }).to_string();
    let file = TuningFile::parse(text.as_bytes(), "made up").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let paths = write(&file, &folder.path().join("my tuning.json")).unwrap();
    let [page, chart] = paths.map(|path| fs::read_to_string(path).unwrap());
    let table = table(&file);
    [Vec::from_iter(table.split(' ').filter(|word| !word.is_empty())).join(" "), page, chart]
}

#[track_caller]
fn assert_has(text: &str, all: &[&str]) {
    for words in all {
        assert!(text.contains(words), "no `{words}` in:\n{text}");
    }
}

/// The widths of the bars that begin at the axis.
fn bars(chart: &str) -> Vec<&str> {
    let bars = chart.lines().filter(|line| line.starts_with("<rect x=\"340\""));
    bars.filter(|bar| !bar.contains("height=\"12\""))
        .filter_map(|bar| bar.split('"').nth(5))
        .collect()
}

#[test]
fn the_three_forms_hold_default_against_tuned_against_pytorch() {
    let [table, page, chart] = render(&plain());
    let cells = "forward 4 x 4096, 32/8 heads | 10.0 ms | 8.00 ms | 1.25x | 125 | 50% | 12% | 20.0 ms \
                 | 12.5 ms | finished | mma, pack_heads true";
    let summary = "Checks: 1 passed. Tuning sped up 1 of 1 shapes, by up to 1.25x.";
    assert_has(&table, &[&cells.replace(" |", ""), summary, "Driver CUDA 13.0", "CUDA 12.8.93"]);
    assert_has(&table, &["1000 GB/s", "f16 250, f16 into f16 500", "Measured with mma.sync"]);
    assert_has(&page, &[cells, summary, "kv_len \\>= 2048 |", "](my%20tuning.svg)"]);
    // The GPU's 250 TFLOP/s are 540 pixels, and the four ran at 100, 125, 50 and 80.
    assert_eq!(bars(&chart), ["540.0", "216.0", "270.0", "108.0", "172.8"]);
    assert_has(&chart, &[">125 (1.25x)<", "TFLOP/s; longer is faster", ">SDPA cuDNN<"]);
}

#[test]
fn decoding_is_drawn_against_the_copy_rate() {
    let mut gpu = plain();
    let measured = &mut gpu["kernels"][0]["shapes"][0]["measured"];
    (measured["shape"]["q_len"], measured["operations"]) = (json!(1), json!(4e9));
    measured["is_finished"] = json!(false);
    let [table, _, chart] = render(&gpu);
    assert_has(&table, &["decode 4 x 4096", "The search is unfinished for 1.", " unfinished mma"]);
    assert_eq!(bars(&chart), ["540.0", "54.0", "67.5", "27.0", "43.2"]);
    assert!(chart.contains("GB/s; longer") && !chart.contains("TFLOP/s; longer"));
}

#[test]
fn each_product_counts_at_the_rate_of_its_own_operands() {
    let share = |arch: &str, more: Value| {
        let mut options = json!({ "dtype": "f16", "head_dim": 128 });
        options.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let mut gpu = gpu(options);
        gpu["arch"] = json!(arch);
        let [table, page, _] = render(&gpu);
        let row = page.lines().find(|line| line.starts_with("| forward")).unwrap();
        (row.split(" | ").nth(5).unwrap().to_owned(), table)
    };
    // Half of the operations at 1,000 TFLOP/s and half at 250 take 2.5 ms of the 8.
    let (mixed, table) = share("sm_89", json!({ "quant": "int8_f16" }));
    assert_eq!(mixed, "31%");
    assert_has(&table, &["Q K counts as int8, and P V as f16. SDPA ran plain f16."]);
    assert_eq!(share("sm_89", json!({ "quant": "int8_f16", "accum": "fp16" })).0, "19%");
    assert_eq!(share("sm_89", json!({ "quant": "int8_fp8" })).0, "19%");
    assert_eq!(share("sm_89", json!({ "kv_dtype": "e4m3" })).0, "50%");
    assert_eq!(share("sm_89", json!({ "dtype": "bf16" })).0, "-");
    for (arch, expected, words) in [("sm_100", "19%", "tcgen05"), ("sm_75", "100%", "with FMA")] {
        let (share, table) = share(arch, json!({ "quant": "int8_fp8" }));
        assert_eq!(share, expected);
        assert_has(&table, &[words]);
    }
}

#[test]
fn failures_come_first_and_a_failed_choice_gains_nothing() {
    let mut gpu = plain();
    let mut wrong = gpu["kernels"][0].clone();
    wrong["options"]["head_dim"] = json!(64);
    wrong["checks"] = json!([
        { "setup": shape()["choice"], "verdict": "failed", "detail": "it hung" },
        { "setup": { "family": "wgmma" }, "verdict": "left_out", "detail": "it spills" },
    ]);
    gpu["kernels"].as_array_mut().unwrap().push(wrong);
    let forms = render(&gpu);
    for form in &forms {
        let failure = form.find("mma, pack_heads true: it hung").unwrap();
        assert!(
            form[..failure].contains("head_dim=64") && !form[..failure].contains("head_dim=128")
        );
        assert_has(form, &["1 FAILED, 1 passed, 1 left out. Tuning sped up 1 of 2 shapes"]);
    }
    assert_has(&forms[1], &["| 10.0 ms | 10.0 ms | 1.00x |", "- Left out: wgmma: it spills"]);
}

#[test]
fn missing_and_impossible_figures_are_dashes() {
    let measured = "/kernels/0/shapes/0/measured";
    let figures =
        ["operations", "bytes", "default/seconds", "candidates/0/seconds", "pytorch/flash"]
            .map(|figure| format!("{measured}/{figure}"));
    let rates = ["/rates/copy_bytes_per_second", "/rates/matrix_flops/f16"].map(String::from);
    let mut edits = vec![
        ("/rates".to_owned(), Value::Null),
        (measured.to_owned(), Value::Null),
        (format!("{measured}/candidates"), json!([])),
        ("/kernels/0/options".to_owned(), json!({ "of_a_later_release": 1 })),
    ];
    for place in figures.into_iter().chain(rates) {
        edits.extend([0.0, -1.0, 1e308, 5e-324].map(|value| (place.clone(), json!(value))));
    }
    for (place, value) in edits {
        let mut gpu = plain();
        *gpu.pointer_mut(&place).unwrap() = value;
        let forms = render(&gpu);
        assert_has(&forms[1], &["| - |"]);
        for (form, bad) in
            forms.iter().flat_map(|f| ["NaN", "inf", "\"-", " -1"].map(|bad| (f, bad)))
        {
            assert!(!form.replace("finished", "").contains(bad), "{place}: {form}");
        }
    }
    assert_eq!(table(&TuningFile::default()), EMPTY);
}

#[test]
fn names_stay_text() {
    let name = "<b>A|B</b> & [c](d) *e* _f_\n# g\u{1b}\u{ffff}";
    let mut gpu = gpu(json!({ name: name }));
    gpu["name"] = json!(name);
    gpu["rates"]["matrix_flops"][name] = json!(1e12);
    gpu["kernels"][0]["checks"][0] =
        json!({ "setup": { "family": "mma" }, "verdict": "failed", "detail": name });
    let [table, page, chart] = render(&gpu);
    assert_has(&page, &[r"## \<b\>A\|B\</b\> \& \[c\](d) \*e\* \_f\_ \# g"]);
    assert_has(&chart, &["attn on &lt;b&gt;A|B&lt;/b&gt; &amp; [c](d)"]);
    assert!(!page.contains("<b>") && !chart.contains("<b>") && !chart.contains('\u{ffff}'));
    assert!(
        [table, page, chart].iter().all(|form| !form.contains("\n# g") && !form.contains('\u{1b}'))
    );
}

#[test]
fn a_report_never_replaces_its_tuning_file() {
    let folder = tempfile::tempdir().unwrap();
    let paths = write(&TuningFile::default(), &folder.path().join("tuning.md")).unwrap();
    assert_eq!(paths, ["tuning.md.md", "tuning.md.svg"].map(|name| folder.path().join(name)));
}

#[test]
fn a_report_replaces_an_earlier_one_and_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    let write = || write(&TuningFile::default(), &folder.path().join("notes.json"));
    write().unwrap();
    for path in write().unwrap() {
        fs::write(&path, "# attn tune in March").unwrap();
        assert!(write().unwrap_err().to_string().contains("which attn did not write"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "# attn tune in March");
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn a_report_says_that_tcgen05_takes_the_other_calls_once_it_has_passed() {
    let mut gpu = plain();
    let remark = "tcgen05 takes the calls that were not timed";
    assert!(!render(&gpu)[0].contains(remark));
    gpu["kernels"][0]["checks"] =
        json!([{ "setup": { "family": "tcgen05" }, "verdict": "passed" }]);
    assert_has(&render(&gpu)[0], &[remark]);
}
