//! The workloads of `bench`, and the baselines that the GPU bundle holds them against.

use serde_json::{Value, json};

use crate::support::{Finish, ONE, Scratch};

#[test]
fn a_kernel_gets_the_workloads_that_it_is_for_and_that_are_asked_for() {
    let keys = "dtype: f16, head_dim: 16, layout: paged, mask: window, bias: true";
    let scratch = Scratch::new(&format!("version: 1\nvariants:\n  v: {{ {keys} }}\n"));
    let bench = |flags: &str| scratch.attn(&format!("sim --gpu l4 -- attn bench {flags}")).exits(1);
    // Forward has all five kinds, and decoding all but the mixed one.
    bench("--lengths 3,70").says("in 9 workloads");
    bench("--workloads mixed,ragged,mixed --lengths 1 --rehearse").says("in 3 workloads");
    Scratch::new(ONE)
        .attn("sim --gpu l4 -- attn bench --workloads ragged")
        .exits(2)
        .says("ragged needs `layout: varlen` or `paged`");
}

#[test]
fn pytorch_is_timed_only_where_it_can_make_the_same_call() {
    let result = |layout, mask, pass, workload: &str| {
        json!({
            "dtype": "bf16", "head_dim": 64, "batch": 1, "length": 8, "heads": 4, "layout": layout,
            "mask": mask, "pass": pass, "workload": workload, "bias": workload == "bias",
            "kv_heads": if workload == "mqa" { 1 } else { 4 },
        })
    };
    let results = [
        result("paged", "causal", "forward", "uniform"),
        result("dense", "none", "forward", "bias"),
        result("dense", "causal", "forward", "bias"),
        result("paged", "causal", "decode", "uniform"),
        result("varlen", "causal", "forward", "ragged"),
        result("paged", "causal", "forward", "mixed"),
        result("dense", "window", "forward", "window"),
        result("dense", "causal", "backward", "mqa"),
    ];
    let scratch = Scratch::new("");
    let file = scratch.write("bench.json", json!({ "results": results }).to_string());
    scratch
        .command("python3")
        .args([&xtask::root().join("tools/gpu-bundle/baselines.py"), &file])
        .env("PYTHONPATH", xtask::root().join("attn-cli/tests/cli/mocks"))
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .exits(0)
        .prints("cudnn  bf16 [1, 8, 4, 64] causal forward  ")
        .prints("flash  bf16 [1, 8, 4, 64] on 1 KV head causal backward  ")
        .prints("cudnn  bf16 [1, 8, 4, 64] forward with a bias of 4 heads");
    let timed: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let has_baseline = |at: usize| timed["results"][at]["cudnn_milliseconds"].is_f64();
    assert_eq!(Vec::from_iter((0..results.len()).filter(|&at| has_baseline(at))), [0, 1, 7]);
}
