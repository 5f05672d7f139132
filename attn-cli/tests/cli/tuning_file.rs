//! What follows from a tuning file, however it was made.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Done, Finish, Scratch, case, code_blocks};
use crate::tensors::{Input, gaussians, relative_error, values};

const FILE: &str = "attn-tuning.json";
const VARIANTS: &str = "version: 1\narchs: [sm_80, sm_89, sm_90]\nvariants:\n  \
                        prefill: { dtype: bf16, head_dim: 128, mask: causal }\n";
const USUAL: &str = "attn_mma_bf16_d128_causal_sm_89";
const TUNED: &str = "attn_mma_bf16_d128_causal_m64n64w4b2_sm_89";

/// The manual's example, after `edit` has changed its one kernel.
fn example(edit: impl FnOnce(&mut Value)) -> Value {
    let mut file: Value = serde_json::from_str(&code_blocks("tuning-file.md", "json")[0]).unwrap();
    edit(&mut file["gpus"][0]["kernels"][0]);
    file
}

fn on_an_h100(mut file: Value) -> Value {
    (file["gpus"][0]["name"], file["gpus"][0]["arch"]) = (json!("NVIDIA H100 PCIe"), json!("9.0"));
    file
}

fn failing(family: &'static str) -> impl FnOnce(&mut Value) {
    move |kernel| {
        kernel["checks"] = json!([{ "setup": { "family": family }, "verdict": "failed" }]);
        kernel["shapes"] = json!([]);
    }
}

fn with_tuning(variants: &str, file: &Value) -> Scratch {
    let scratch = Scratch::new(variants);
    scratch.write(FILE, file.to_string());
    scratch
}

#[track_caller]
fn explain(scratch: &Scratch, question: &str, code: i32) -> Done {
    scratch.attn(&format!("explain --variant prefill toolkit=13.0 --gpu {question}")).exits(code)
}

#[track_caller]
fn runs(scratch: &Scratch, question: &str, kernel: &str) -> Done {
    explain(scratch, question, 0).prints(&format!(" {kernel} ("))
}

#[test]
fn a_choice_holds_on_its_model_for_its_calls_and_explain_says_so() {
    let scratch = with_tuning(VARIANTS, &example(|_| {}));
    let tuned = runs(&scratch, "l4 q_len=64", TUNED)
        .prints("tuned on `NVIDIA L4` for forward calls with 32 <= q_len < 512");
    assert_eq!(tuned.err, "");
    for other in ["l4 q_len=512", "rtx4090 q_len=64"] {
        assert!(!runs(&scratch, other, USUAL).out.contains("tuned"), "{other}");
    }
    explain(&scratch, "l4 q_len=64 pass=backward", 1).prints("not built with backward=true");
    runs(&scratch, "l4", USUAL).prints(&format!("are tuned on `NVIDIA L4` to {TUNED}"));
    runs(&scratch, "sm_89 q_len=64", USUAL).says("`--model` picks among them");
    let mut named = scratch.attn("explain --variant prefill toolkit=13.0 --gpu sm_89 q_len=64");
    named.args(["--model", "nvidia l4"]).exits(0).prints(TUNED);
    explain(&scratch, "l4 --model L40", 2).says("nothing is tuned for `L40`");
    runs(&scratch, "l4 q_len=64 arch=8.0", "attn_mma_bf16_d128_causal_m64n64w4b2_sm_80");

    scratch.attn("plan --toolkit 13.0").exits(0).prints("built  built (tuned)  built");
    let plan = scratch.attn("plan --toolkit 13.0 --json").exits(0).json();
    assert_eq!(plan["cells"][1]["kernels"], json!([USUAL, TUNED]));
}

#[test]
fn a_choice_of_family_holds_only_where_the_variant_and_its_guards_leave_that_open() {
    let file =
        on_an_h100(example(|kernel| kernel["shapes"][0]["choice"] = json!({ "family": "mma" })));
    let (mma, wgmma) = ("attn_mma_bf16_d128_causal_sm_90", "runs attn_wgmma");
    runs(&with_tuning(VARIANTS, &file), "h100 q_len=64", mma);

    let guard = "guards: [{ id: g, when: { family: mma, kv_len: '>=100' }, reason: r, remedy: s }]";
    let guarded = with_tuning(&format!("{VARIANTS}{guard}"), &file);
    runs(&guarded, "h100 q_len=64 kv_len=99", mma);
    explain(&guarded, "h100 q_len=64 kv_len=100", 0).prints(wgmma);

    let on_ada = "guards: [{ id: g, when: { arch: sm_89 }, reason: r, remedy: s }]";
    let barred = with_tuning(&format!("{VARIANTS}{on_ada}"), &example(|_| {}));
    barred.attn("plan --toolkit 13.0 --archs 8.0").exits(0).says("`g` refuses it");

    let named = with_tuning(&VARIANTS.replace("causal", "causal, family: wgmma"), &file);
    explain(&named, "h100 q_len=64", 0).prints(wgmma).says("no variant has that kernel");
}

#[test]
fn a_kernel_that_failed_is_refused_on_that_model_and_its_fallback_is_built() {
    let failed = example(failing("mma"));
    let alone = with_tuning(VARIANTS, &failed);
    let refused = explain(&alone, "l4", 1).prints("[failed-on-this-gpu]");
    assert!(!refused.out.contains(" runs "), "not from sm_80 either: {}", refused.out);
    runs(&alone, "rtx4090", USUAL);
    alone.attn("plan --toolkit 13.0").exits(0).says("is refused on `NVIDIA L4`");

    alone
        .attn("sim --gpu l4 -- attn bench")
        .exits(1)
        .says("left out, since it failed")
        .says("in 0 workloads");

    let pinned = with_tuning(&VARIANTS.replace("causal", "causal, family: mma"), &failed);
    assert_eq!(explain(&pinned, "l4", 1).prints("[failed-on-this-gpu]").err, "");

    let variants = VARIANTS.replace("causal", "causal, otherwise: [{ family: portable }]");
    let with_fallback = with_tuning(&variants, &failed);
    runs(&with_fallback, "l4", "the fallback attn_portable_bf16_d128_causal_sm_89");
    runs(&with_fallback, "rtx4090", USUAL);

    let hopper = with_tuning(VARIANTS, &on_an_h100(example(failing("wgmma"))));
    runs(&hopper, "h100 q_len=4096", "attn_mma_bf16_d128_causal_sm_90").prints("failed `selftest`");
}

#[test]
fn an_entry_that_no_longer_applies_is_passed_over_with_a_warning() {
    type Edit = fn(&mut Value);
    let edits: [(Edit, &str); 11] = [
        (|kernel| kernel["shapes"][0]["calls"]["pass"] = json!("backward"), "no backward pass"),
        (|kernel| kernel["checks"][0]["setup"]["family"] = json!("auto"), "the one that ran"),
        (
            |kernel| {
                let same_code = kernel["shapes"][0]["choice"].clone();
                kernel["checks"] = json!([{ "setup": same_code, "verdict": "failed" }]);
                kernel["shapes"][0]["choice"]["split"] = json!({ "pack_heads": false });
            },
            "failed its check",
        ),
        (
            |kernel| {
                let mut same_code = kernel["shapes"][0]["choice"].clone();
                same_code["split"] = json!({ "pack_heads": false });
                kernel["checks"] = json!([{ "setup": same_code, "verdict": "failed" }]);
            },
            "failed its check",
        ),
        (|kernel| kernel["sources"] = json!("0123"), "attn's kernels have changed"),
        (
            |kernel| kernel["toolkit"] = json!("12.8"),
            "tuned with CUDA 12.8, and the toolkit is 13.0",
        ),
        (|kernel| kernel["options"]["head_dim"] = json!(64), "no variant has that kernel"),
        (|kernel| kernel["options"]["colour"] = json!("red\ncargo::error=x"), "colour"),
        (
            |kernel| kernel["shapes"][0]["choice"]["tiles"]["forward"] = json!("m64n64w8"),
            "16 or 32 rows",
        ),
        (
            |kernel| kernel["shapes"][0]["choice"]["split"] = json!({ "most_splits": 4 }),
            "`split_kv`",
        ),
        (
            |kernel| kernel["shapes"][0]["choice"]["family"] = json!("portable"),
            "no `portable` kernel",
        ),
    ];
    for (edit, why) in edits {
        let scratch = with_tuning(VARIANTS, &example(edit));
        let done = runs(&scratch, "l4 q_len=64", USUAL).says("is passed over").says(why);
        assert_eq!(done.err.lines().count(), 1, "{}", done.err);
        assert_eq!(scratch.attn("plan --toolkit 13.0 --archs 8.0").exits(0).err.lines().count(), 1);
        assert_eq!(scratch.attn("plan --toolkit 13.0 --archs 9.0").exits(0).err, "");
    }
}

#[test]
fn a_failure_outlasts_its_toolkit_until_this_one_passes_and_lapses_with_the_sources() {
    let mut file = example(failing("mma"));
    file["gpus"][0]["kernels"][0]["toolkit"] = json!("12.8");
    explain(&with_tuning(VARIANTS, &file), "l4", 1).says("only its failures count");

    let mut outdated = file.clone();
    outdated["gpus"][0]["kernels"][0]["sources"] = json!("0123");
    runs(&with_tuning(VARIANTS, &outdated), "l4", USUAL).says("is no longer refused");

    let passed = example(|kernel| kernel["toolkit"] = json!("13.0"));
    file["gpus"][0]["kernels"]
        .as_array_mut()
        .unwrap()
        .push(passed["gpus"][0]["kernels"][0].clone());
    assert_eq!(runs(&with_tuning(VARIANTS, &file), "l4 q_len=64", TUNED).err, "");
}

#[test]
fn a_tile_that_failed_under_another_toolkit_and_split_holds_once_it_passes_under_this_one() {
    let checked = |toolkit: &str, split: Value, verdict: &str| {
        example(|kernel| {
            let mut setup = kernel["shapes"][0]["choice"].clone();
            (setup["split"], kernel["toolkit"]) = (split, json!(toolkit));
            kernel["checks"] = json!([{ "setup": setup, "verdict": verdict }]);
        })
    };
    for (toolkit, kernel) in [("12.8", TUNED), ("13.0", USUAL)] {
        let mut file = checked(toolkit, json!({ "pack_heads": false }), "failed");
        let passed = checked("13.0", json!({}), "passed")["gpus"][0]["kernels"][0].clone();
        file["gpus"][0]["kernels"].as_array_mut().unwrap().push(passed);
        runs(&with_tuning(VARIANTS, &file), "l4 q_len=64", kernel);
    }
}

#[test]
fn a_file_reads_however_it_was_saved_and_a_damaged_one_is_a_clear_error() {
    let (scratch, text) = (Scratch::new(VARIANTS), format!("{:#}\n", example(|_| {})));
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()]
    {
        scratch.write(FILE, bytes);
        runs(&scratch, "l4 q_len=64", TUNED);
    }
    for (damaged, words) in [
        (text[..text.len() / 2].into(), "is damaged: EOF"),
        (String::new(), "is damaged"),
        ("[]".into(), "an object with `version` and `gpus`"),
        (format!("<<<<<<< HEAD\n{text}"), "merge conflict"),
        (text.replace("\"version\": 1", "\"version\": 2"), "format version 2"),
        (text.replace("choice", "chioce"), "unknown field `chioce`"),
        (text.replace(r#""forward":"#, r#""sum_d_kv":"#), "`forward`, `decode`, `d_q`, `d_kv`"),
        (text.replace("m64n64", "64x64"), "is not a tile"),
        (text.replace(">=32", "about 32"), "is not a range"),
        (
            json!({ "version": 1, "gpus": vec![&example(|_| {})["gpus"][0]; 257] }).to_string(),
            "256 GPUs",
        ),
        (" ".repeat(33 << 20), "limit of 32 MiB"),
    ] {
        scratch.write(FILE, damaged);
        scratch.attn("plan --toolkit 13.0").exits(2).says(FILE).says(words);
    }

    let plan = |named: &str, code| {
        scratch.attn("plan --toolkit 13.0").env("ATTN_TUNING", named).exits(code)
    };
    plan("other.json", 2).says("ATTN_TUNING names other.json, which does not exist");
    scratch.write("other.json", text);
    plan("other.json", 0).prints("(tuned)");
}

#[test]
fn a_catalogue_keeps_its_tuning() {
    let file = example(|kernel| {
        kernel["shapes"][0]["calls"] = json!({ "pass": "forward", "group": ">=2" });
    });
    let scratch = with_tuning(VARIANTS, &file);
    scratch.attn("build --archs 8.9 --out built").exits(0).prints(TUNED).prints(USUAL);
    fs::remove_file(scratch.path(FILE)).unwrap();
    fs::copy(case("dense/bf16_d128_causal_gqa/input.safetensors"), scratch.path("in")).unwrap();
    for (gpu, kernel) in [("l4", TUNED), ("rtx4090", USUAL)] {
        let run = format!("sim --gpu {gpu} -- attn run in --catalogue built --out out");
        scratch.attn(&run).exits(0).prints(kernel);
    }
}

/// Runs `input` on both families, and requires that each of `splits` changes the launches and not the `result`.
fn is_the_same_however_shared(
    options: Value,
    input: &Input,
    [pass, result]: [&str; 2],
    splits: &[Value],
) {
    let scratch =
        Scratch::new(&json!({ "version": 1, "variants": { "one": options } }).to_string());
    scratch.write("in", input.file());
    for (gpu, arch, family) in [("l4", "8.9", "mma"), ("h100", "9.0", "wgmma")] {
        let run = |split: &Value| {
            let shape = json!({ "calls": { "pass": pass }, "choice": { "family": family, "split": split } });
            let kernels = json!([{ "options": options, "shapes": [shape] }]);
            let gpus = json!([{ "name": gpu, "arch": arch, "kernels": kernels }]);
            scratch.write(FILE, json!({ "version": 1, "gpus": gpus }).to_string());
            scratch
                .attn(&format!("sim --gpu {gpu} --stats stats -- attn run in --out got"))
                .exits(0);
            let [stats, got] = ["stats", "got"].map(|name| fs::read(scratch.path(name)).unwrap());
            let stats: Value = serde_json::from_slice(&stats).unwrap();
            ([stats["blocks"].clone(), stats["flops"].clone()], values(&got, result))
        };
        let (usual_work, usual) = run(&json!({}));
        for split in splits {
            let (work, got) = run(split);
            let error = relative_error(&got, &usual);
            assert!(work != usual_work && error < 1e-3, "{gpu} {split}: {work:?}, {error}");
        }
    }
}

#[test]
fn a_mixed_batch_gives_the_same_results_however_its_work_is_shared_out() {
    let input = Input::default()
        .with("q", Dtype::F16, &[44, 4, 64], gaussians(1))
        .with("k", Dtype::F16, &[1900, 1, 64], gaussians(2))
        .with("v", Dtype::F16, &[1900, 1, 64], gaussians(3))
        .with_starts("cu_seqlens_q", &[0, 1, 41, 41, 44])
        .with_starts("cu_seqlens_kv", &[0, 1000, 1700, 1700, 1900]);
    let splits = [
        json!({ "split_keys": 512 }),
        json!({ "most_splits": 2 }),
        json!({ "decode_rows": 4 }),
        json!({ "pack_heads": false }),
        json!({ "decode_rows": 0, "pack_heads": false, "split_keys": 128 }),
    ];
    let options = json!({ "dtype": "f16", "head_dim": 64, "layout": "varlen", "split_kv": true });
    is_the_same_however_shared(options, &input, ["forward", "out"], &splits);
}

#[test]
fn gradients_are_the_same_however_a_group_is_split() {
    let tensors = [("q", 6), ("k", 1), ("v", 1), ("d_out", 6)].into_iter().zip(1..);
    let input = tensors.fold(Input::default(), |input, ((name, heads), seed)| {
        input.with(name, Dtype::F16, &[1, 300, heads, 64], gaussians(seed))
    });
    let options = json!({ "dtype": "f16", "head_dim": 64, "mask": "causal", "backward": true });
    let splits = [1, 4].map(|count| json!({ "head_splits": count }));
    is_the_same_however_shared(options, &input, ["backward", "dk"], &splits);
}
