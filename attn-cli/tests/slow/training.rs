//! The backward pass on both tensor-core families and in both modes, under several orders of warps and blocks.

use std::fs;

use safetensors::Dtype::{BF16, F32};

use crate::support::{ATTN, Finish, Scratch, check_cases};
use crate::tensors::{Input, gaussians, of_variant, relative_error, values};

/// A GPU with each family.
const FAMILIES: [(&str, &str); 2] = [("l4", "mma"), ("h100", "wgmma")];

#[test]
fn the_recorded_cases_pass_in_both_modes_and_other_orders() {
    let scratch = Scratch::new("");
    let recorded = xtask::root().join("tests/data/cases/backward");
    for file in fs::read_dir(&recorded)
        .unwrap()
        .flat_map(|case| fs::read_dir(case.unwrap().path()).unwrap())
    {
        let path = file.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        if path.ends_with("variants.yaml") {
            bytes.extend(b"    deterministic: false\n");
        }
        scratch.write(&format!("any/{}", path.strip_prefix(&recorded).unwrap().display()), bytes);
    }
    let in_any_order = scratch.path("any");
    for (gpu, _) in FAMILIES {
        for (cases, seed) in [(&recorded, "1"), (&in_any_order, "2"), (&in_any_order, "3")] {
            (check_cases(ATTN, cases.to_str().unwrap(), &["--gpu", gpu])
                .env("ATTN_SIM_SEED", seed))
            .exits(0)
            .prints("8 passed, 0 failed");
        }
    }
}

#[test]
fn only_dq_without_deterministic_depends_on_the_order() {
    // Four heads on one KV head are split over blocks, and each query has a share of dQ in up to four tiles of keys.
    let (tokens, heads, dim) = (520, 4, 64);
    let input = [("q", heads), ("k", 1), ("v", 1), ("d_out", heads)]
        .into_iter()
        .zip(1..)
        .fold(Input::default(), |input, ((name, heads), seed)| {
            input.with(name, BF16, &[tokens, heads, dim], gaussians(seed))
        })
        .with("sinks", F32, &[heads], gaussians(5))
        .with_starts("cu_seqlens_q", &[0, 37, 520])
        .with_starts("cu_seqlens_kv", &[0, 50, 520]);
    for (gpu, family) in FAMILIES {
        let [fixed, free] = [true, false].map(|deterministic| {
            let scratch = of_variant(&format!(
                "dtype: bf16, head_dim: {dim}, layout: varlen, softmax: learnable, backward: true, \
                 family: {family}, deterministic: {deterministic}"
            ));
            ["1", "2", "3"].map(|seed| {
                input.command(&scratch, gpu).env("ATTN_SIM_SEED", seed).exits(0);
                fs::read(scratch.path("got")).unwrap()
            })
        });
        assert!(fixed.iter().all(|file| *file == fixed[0]), "{family}");
        for (file, name) in
            free.iter().flat_map(|file| ["dq", "dk", "dv", "d_sinks"].map(|name| (file, name)))
        {
            let got = values(file, name);
            assert!(name == "dq" || got == values(&free[0], name), "{name} on {family}");
            // The modes round the same weights, so only a rare last bit differs.
            let error = relative_error(&got, &values(&fixed[0], name));
            assert!(error < 2e-4, "{name} on {family}: {error}");
        }
    }
}

/// The wide heads and the options that the recorded cases lack.
#[test]
fn wide_heads_and_options_agree_with_the_reference() {
    let functions = "inputs: { doc: i32 }, visible: 'doc[key / 48] <= doc[query / 48]', \
                     score: 'score * 0.5 + (score * 0.1).tanh()'";
    let variants = [
        "family: wgmma, head_dim: 192/128, mask: causal, softcap: true, deterministic: false",
        "family: wgmma, head_dim: 136, block_mask: 64, alibi: true",
        &format!("family: wgmma, head_dim: 64, layout: varlen, deterministic: false, {functions}"),
        "family: mma, head_dim: 200, mask: window, layout: padded, dropout: true, deterministic: false",
        "family: mma, head_dim: 512, mask: causal",
    ];
    let line = |(index, keys)| format!("  v{index}: {{ dtype: f16, backward: true, {keys} }}\n");
    let lines: String = variants.iter().enumerate().map(line).collect();
    (Scratch::new(&format!("version: 1\nvariants:\n{lines}")))
        .attn("sim --gpu h100 --seed 1 -- attn selftest")
        .exits(0)
        .prints(&format!("{} passed, 0 failed", variants.len()));
}
