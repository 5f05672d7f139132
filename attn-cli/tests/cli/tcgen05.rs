//! The tcgen05 family on a simulated B200.

use std::fs;

use attn_build::builder::Builder;
use attn_build::templates::Templates;
use attn_runtime::{F8E4M3, f16};
use attn_spec::Sm;
use safetensors::Dtype;
use serde_json::Value;

use crate::missing_page;
use crate::support::{Finish, Scratch, case};
use crate::tensors::{Input, gaussians, of_variant, relative_error, values};

/// The output of `input` in the warp order of `seed`, and the simulator's counts for the forward entry point.
fn on_tcgen05(input: &Input, keys: &str, seed: u64) -> (Vec<f64>, Value) {
    let scratch = of_variant(&format!("{keys}, family: tcgen05"));
    scratch.write("in", input.file());
    let command = format!("sim --gpu b200 --seed {seed} --stats stats -- attn run in --out got");
    scratch.attn(&command).exits(0);
    let read = |name| fs::read(scratch.path(name)).unwrap();
    let stats: Value = serde_json::from_slice(&read("stats")).unwrap();
    let multiplies = |kernel: &&Value| kernel["flops"].to_string().contains("tcgen05");
    let forward = stats["kernels"].as_object().unwrap().values().find(multiplies).unwrap();
    (values(&read("got"), "out"), forward.clone())
}

/// One query's output in f64, from the rows of K and V that it sees.
fn attend<'a>(q: &[f64], keys: impl Iterator<Item = (&'a [f64], &'a [f64])>) -> Vec<f64> {
    let (mut out, mut sum) = (vec![0.0; q.len()], 0.0);
    for (k, v) in keys {
        let score: f64 = q.iter().zip(k).map(|(a, b)| a * b).sum();
        let weight = (score / (q.len() as f64).sqrt()).exp();
        sum += weight;
        out.iter_mut().zip(v).for_each(|(o, x)| *o += weight * x);
    }
    out.iter().map(|o| if sum == 0.0 { 0.0 } else { o / sum }).collect()
}

#[test]
fn recorded_cases_pass_in_two_warp_orders() {
    // Each kernel takes seconds to compile, so these are a sample that shares few.
    let names = [
        "dense/bf16_d128_causal_gqa",
        "dense/f16_d64_causal_gqa",
        "dense/f16_d64_causal_short_q",
        "dense/rows_without_keys",
        "dense/lse_is_natural_log",
        "dense/sum_beyond_f16",
        "serving/d192_128_varlen",
        "serving/sink_counted_once",
        "quantised/e4m3_to_bf16_splits",
        "quantised/mxfp8_to_bf16_splits",
    ];
    for folder in names.map(case) {
        let variants = fs::read_to_string(folder.join("variants.yaml")).unwrap();
        let scratch = Scratch::new(&format!("{variants}    family: tcgen05\n"));
        scratch.write("in", fs::read(folder.join("input.safetensors")).unwrap());
        for seed in [1, 2] {
            let command = format!("sim --gpu b200 --seed {seed} -- attn run in --out got");
            scratch.attn(&command).exits(0).prints("attn_tcgen05_");
            let mut python = xtask::tools::python().unwrap();
            python.arg(case("check.py")).arg(&folder).arg(scratch.path("got")).exits(0);
        }
    }
}

#[test]
fn sparse_masks_and_score_options_agree_with_the_reference() {
    let scratch = Scratch::new(
        "version: 1\nvariants:
  tensors: { family: tcgen05, dtype: e4m3, out_dtype: e4m3, head_dim: 192/128, layout: varlen, bool_mask: true, max_logit: true }
  blocks: { family: tcgen05, dtype: bf16, head_dim: 128, mask: window, layout: paged, block_mask: 128, softcap: true }
  mla: { family: tcgen05, dtype: mxfp8, out_dtype: bf16, head_dim: 192/128, mask: causal }
  functions: { family: tcgen05, dtype: f16, head_dim: 64, alibi: true, visible: key % 3 != query % 2, score: score * 0.5 + 1.0 }",
    );
    let done = scratch.attn("sim --gpu b200 --seed 1 -- attn selftest").exits(0);
    assert_eq!(done.prints("4 passed, 0 failed").out.matches("  6 shapes, within").count(), 4);
}

#[test]
fn random_shapes_agree_with_the_reference_in_as_many_warp_orders() {
    const DIM: usize = 64;
    for seed in 1..=10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut length = || match random.bool() {
            true => random.usize(1..300),
            false => 128 * random.usize(1..4) + random.usize(..3) - 1,
        };
        let (queries, keys, heads) = (length(), length(), 1 + seed as usize % 3);
        // Keys that grow make the maximum move, and so O be corrected.
        let draw = |seed, rows: usize, growth: f64| -> Vec<f64> {
            let mut gaussian = gaussians(seed);
            let value = |i| gaussian(i) * (1.0 + growth * (i / DIM) as f64);
            (0..rows * DIM).map(value).map(|x| f16::from_f64(x).into()).collect()
        };
        let (q, k, v) = (draw(1, queries * heads, 0.0), draw(2, keys, 0.03), draw(3, keys, 0.0));
        let input = Input::default()
            .with("q", Dtype::F16, &[1, queries, heads, DIM], |i| q[i])
            .with("k", Dtype::F16, &[1, keys, 1, DIM], |i| k[i])
            .with("v", Dtype::F16, &[1, keys, 1, DIM], |i| v[i]);
        let (out, _) = on_tcgen05(&input, "dtype: f16, head_dim: 64, mask: causal", seed);
        let row = |(row, q): (usize, &[f64])| {
            let seen = (row / heads + keys + 1).saturating_sub(queries);
            attend(q, k.chunks(DIM).zip(v.chunks(DIM)).take(seen))
        };
        let exact = Vec::from_iter(q.chunks(DIM).enumerate().flat_map(row));
        assert!(relative_error(&out, &exact) < 1e-3, "{queries} x {keys} x {heads}");
    }
}

#[test]
fn fp8_into_bf16_over_many_keys_splits_by_itself_and_keeps_its_relative_error() {
    const DIM: usize = 128;
    let (queries, keys) = (300, 4100);
    let draw = |seed, rows: usize| -> Vec<f64> {
        (0..rows * DIM).map(gaussians(seed)).map(|x| F8E4M3::from_f64(x).to_f64()).collect()
    };
    let (q, k, v) = (draw(1, queries), draw(2, keys), draw(3, keys));
    let stored = Input::default()
        .with("q", Dtype::F8_E4M3, &[1, queries, 1, DIM], |i| q[i])
        .with("k", Dtype::F8_E4M3, &[1, keys, 1, DIM], |i| k[i])
        .with("v", Dtype::F8_E4M3, &[1, keys, 1, DIM], |i| v[i]);
    let by_head = ["q_scale", "k_scale", "v_scale"]
        .into_iter()
        .fold(stored.clone(), |input, name| input.with(name, Dtype::F32, &[1], |_| 1.0));
    // Neighbouring blocks have different scales, from 1/2 to 2.
    let exponent = |block: usize| (block % 3) as f64 - 1.0;
    let by_block = stored
        .with("q_scale", Dtype::U8, &[1, queries, 1, DIM / 32], |i| 126.0 + exponent(i))
        .with("k_scale", Dtype::U8, &[1, keys, 1, DIM / 32], |i| 127.0 + exponent(i))
        .with("v_scale", Dtype::U8, &[1, keys.div_ceil(32), 1, DIM], |i| 127.0 + exponent(i));
    let scaled = |x: &[f64], log2: &dyn Fn(usize) -> f64| {
        Vec::from_iter(x.iter().enumerate().map(|(i, x)| x * log2(i).exp2()))
    };
    let of_blocks = [
        scaled(&q, &|i| exponent(i / 32) - 1.0),
        scaled(&k, &|i| exponent(i / 32)),
        scaled(&v, &|i| exponent(i / DIM / 32 * DIM + i % DIM)),
    ];
    for (dtype, input, [q, k, v]) in [("e4m3", by_head, [q, k, v]), ("mxfp8", by_block, of_blocks)]
    {
        let options = format!("dtype: {dtype}, out_dtype: bf16, head_dim: 128, split_kv: true");
        let (out, stats) = on_tcgen05(&input, &options, 1);
        assert!(stats["blocks"].as_u64().unwrap() >= 8, "{dtype}: {}", stats["blocks"]);
        let row = |q| attend(q, k.chunks(DIM).zip(v.chunks(DIM)));
        let exact = Vec::from_iter(q.chunks(DIM).step_by(13).flat_map(row));
        let got = Vec::from_iter(out.chunks(DIM).step_by(13).flatten().copied());
        // Rounding the weights to e4m3 alone costs 2.7%.
        let error = relative_error(&got, &exact);
        assert!(error < 0.03, "{dtype}: {error}");
    }
}

#[test]
fn a_missing_page_spoils_only_the_rows_that_see_it_and_freed_pages_none() {
    let (out, _) = on_tcgen05(&missing_page::input(), missing_page::KEYS, 1);
    missing_page::assert_only_its_rows_are_nan(&out);
}

#[test]
fn without_its_fences_a_kernel_is_not_excused() {
    let scratch = of_variant("dtype: f16, head_dim: 64, family: tcgen05");
    let mut files = Templates::read(&xtask::root().join("templates")).unwrap().files().clone();
    let header = files.get_mut("include/attn/ptx/tcgen05.cuh").unwrap();
    for side in ["before", "after"] {
        *header = header.replace(&format!("tcgen05.fence::{side}_thread_sync;"), "");
    }
    assert!(!header.contains("tcgen05.fence"));
    let variants = attn_build::yaml::read(&scratch.path("variants.yaml")).unwrap();
    let builder = Builder::for_device(variants, Sm(100), xtask::tools::toolkit().unwrap()).unwrap();
    let build = builder.compile(&Templates::new(files).unwrap(), |_| {}).unwrap();
    build.write(&scratch.path("unfenced")).unwrap();
    let done = scratch.attn("sim --gpu b200 -- attn selftest --catalogue unfenced").exits(1);
    assert!((done.out + &done.err).contains("tcgen05 fence"));
}
