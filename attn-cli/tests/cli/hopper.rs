//! What the wgmma family does beyond plain attention: pages, packed heads, an e4m3 cache, a bias, odd head dims.

use std::fs;

use safetensors::Dtype;
use serde_json::Value;

use crate::missing_page;
use crate::support::{Finish, Scratch};
use crate::tensors::{Input, gaussians, of_variant, relative_error, values};

/// The output of `input` on an H100, and the simulator's counts for the forward entry point.
fn on_wgmma(input: &Input, keys: &str) -> (Vec<f64>, Value) {
    let scratch = of_variant(&format!("{keys}, family: wgmma"));
    scratch.write("in", input.file());
    scratch.attn("sim --gpu h100 --seed 1 --stats stats -- attn run in --out got").exits(0);
    let read = |name| fs::read(scratch.path(name)).unwrap();
    let stats: Value = serde_json::from_slice(&read("stats")).unwrap();
    let mut kernels = stats["kernels"].as_object().unwrap().iter();
    let (_, forward) = kernels.find(|(name, _)| name.ends_with("sm_90a")).unwrap();
    (values(&read("got"), "out"), forward.clone())
}

/// The output of the family that shares no load and no product with it.
fn on_portable(input: &Input, keys: &str) -> Vec<f64> {
    input.run(&format!("{keys}, family: portable"), "h100")("out")
}

#[test]
fn each_way_of_loading_agrees_with_the_reference_in_two_warp_orders() {
    let scratch = Scratch::new(
        "version: 1\nvariants:
  pages: { dtype: f16, head_dim: 72, mask: window, layout: paged, split_kv: true, alibi: true, family: wgmma }
  fp8: { dtype: e4m3, out_dtype: f16, head_dim: 64, mask: causal, layout: paged, family: wgmma }
  cache: { dtype: bf16, kv_dtype: e4m3, head_dim: 80, mask: causal, layout: varlen, bias: true, family: wgmma }",
    );
    for seed in [1, 2] {
        let done = scratch.attn(&format!("sim --gpu h100 --seed {seed} -- attn selftest")).exits(0);
        assert_eq!(done.prints("3 passed, 0 failed").out.matches("  6 shapes, within").count(), 3);
    }
}

#[test]
fn a_missing_page_spoils_only_the_rows_that_see_it_and_freed_pages_none() {
    // With a bias, the first tile starts before the window, in a page that holds NaN.
    let input = missing_page::input().with("bias", Dtype::F16, &[1, 1, 1, 400], |_| 0.0);
    let (out, stats) = on_wgmma(&input, &format!("{}, bias: true", missing_page::KEYS));
    missing_page::assert_only_its_rows_are_nan(&out);
    assert_eq!(stats["bank_conflicts"], 0);
}

#[test]
fn a_packed_batch_of_more_tiles_than_sms_stays_on_resident_blocks() {
    // The last sequence ends past the tensor, and gets NaN.
    let (tokens, heads) = (600, 3);
    let mut starts: Vec<i32> = (0..150).map(|index| index * 3 - index % 3).collect();
    starts.extend([590, 700]);
    let of_keys =
        |input: Input, name, seed| input.with(name, Dtype::F16, &[tokens, 1, 64], gaussians(seed));
    let input = of_keys(of_keys(Input::default(), "k", 1), "v", 2).with(
        "q",
        Dtype::F16,
        &[tokens, heads, 64],
        gaussians(3),
    );
    let with_starts = |starts: &[i32]| {
        input.clone().with_starts("cu_seqlens_q", starts).with_starts("cu_seqlens_kv", starts)
    };
    let keys = "dtype: f16, head_dim: 64, mask: causal, layout: varlen";
    let (out, stats) = on_wgmma(&with_starts(&starts), keys);
    starts[151] = 600;
    let (exact, valid) = (on_portable(&with_starts(&starts), keys), 590 * heads * 64);
    assert!(relative_error(&out[..valid], &exact[..valid]) < 1e-3);
    assert!(out[valid..].iter().all(|x| x.is_nan()));
    assert_eq!([&stats["blocks"], &stats["bank_conflicts"]], [132, 0]);
}

#[test]
fn an_aligned_bias_is_right_on_every_tile_and_at_a_ragged_end() {
    let input = Input::default()
        .with("q", Dtype::F16, &[1, 140, 2, 64], gaussians(1))
        .with("k", Dtype::F16, &[1, 424, 2, 64], gaussians(2))
        .with("v", Dtype::F16, &[1, 424, 2, 64], gaussians(3))
        .with("bias", Dtype::F16, &[1, 2, 140, 424], gaussians(4));
    let keys = "dtype: f16, head_dim: 64, bias: true";
    let (out, stats) = on_wgmma(&input, keys);
    assert!(relative_error(&out, &on_portable(&input, keys)) < 1e-3);
    let mut names = stats["instructions"].as_object().unwrap().keys();
    assert!(names.any(|name| name.starts_with("ldmatrix")));
    assert_eq!(stats["bank_conflicts"], 0);
}

#[test]
fn a_chunk_has_the_same_bits_alone_and_in_a_batch_under_fixed_splits() {
    let cache =
        |input: Input, name, seed| input.with(name, Dtype::F16, &[40, 16, 1, 64], gaussians(seed));
    // Every sequence reads the same pages, and the chunk's 30 queries come first.
    let batch = |starts: &[i32], lens: &[i32]| {
        let tokens = starts[lens.len()] as usize;
        cache(cache(Input::default(), "k", 1), "v", 2)
            .with("q", Dtype::F16, &[tokens, 7, 64], gaussians(3))
            .with_starts("cu_seqlens_q", starts)
            .with_starts("kv_lens", lens)
            .with("block_table", Dtype::I32, &[lens.len(), 40], |entry| (entry % 40) as f64)
    };
    let keys = "dtype: f16, head_dim: 64, mask: causal, layout: paged, split_kv: true";
    for (option, value) in [("splits", "3"), ("split_size", "128")] {
        let [alone, among] = [batch(&[0, 30], &[400]), batch(&[0, 30, 31, 111], &[400, 640, 200])]
            .map(|input| on_wgmma(&input.with_option(option, value), keys).0);
        assert!(alone == among[..alone.len()], "{option}");
    }
}
