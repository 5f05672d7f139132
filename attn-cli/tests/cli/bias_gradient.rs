//! The gradient of the bias: where it is 0, where it is NaN, and what it costs.

use std::fs;

use safetensors::Dtype::{self, BF16, F16, F32, I32};
use serde_json::Value;

use crate::support::Finish;
use crate::tensors::{Input, gaussians, of_variant, values};

pub(crate) const PACKED: &str =
    "dtype: bf16, head_dim: 64, layout: varlen, bias: true, backward: true, bias_grad: true";
pub(crate) const PACKED_F32: &str = "dtype: f32, head_dim: 64, family: portable, layout: varlen, \
                                     bias: true, backward: true, bias_grad: true";
const PADDED: &str = "dtype: f16, head_dim: 80, layout: padded, mask: causal, dropout: true, \
                      bias: true, backward: true, bias_grad: true";

/// The gradient of a bias of zeros that has `shape`, for two heads and sequences of these queries and keys.
///
/// All scores are 0, and dP is 1 for odd keys and 0 for even ones. So each score has a gradient of ±1/2 over the
/// number of keys, which must be even.
fn gradient_of(
    (variant, gpu, dtype): (&str, &str, Dtype),
    lengths: &[[usize; 2]],
    shape: [usize; 4],
) -> Vec<f64> {
    let starts = |side: usize| -> Vec<i32> {
        let start = |end| lengths[..end].iter().map(|both| both[side] as i32).sum();
        (0..=lengths.len()).map(start).collect()
    };
    let [queries, keys] = [0, 1].map(|side| starts(side)[lengths.len()] as usize);
    let input = Input::default()
        .with("q", dtype, &[queries, 2, 64], |_| 0.0)
        .with("k", dtype, &[keys, 1, 64], |_| 0.0)
        .with("v", dtype, &[keys, 1, 64], |i| (i % 128 == 64).into())
        .with("d_out", dtype, &[queries, 2, 64], |_| 1.0)
        .with("bias", dtype, &shape, |_| 0.0)
        .with_starts("cu_seqlens_q", &starts(0))
        .with_starts("cu_seqlens_kv", &starts(1));
    let scratch = of_variant(variant);
    input.command(&scratch, gpu).exits(0);
    values(&fs::read(scratch.path("got")).unwrap(), "d_bias")
}

/// What [`gradient_of`] should give. A sequence that is longer than the bias makes NaN of all that it shares.
fn expected(lengths: &[[usize; 2]], [batch, heads, queries, keys]: [usize; 4]) -> Vec<f64> {
    let element = |at: usize| {
        let (sequence, query, key) =
            (at / (heads * queries * keys), at / keys % queries, at % keys);
        let of_sequence = |&[q_len, kv_len]: &[usize; 2]| {
            if (q_len > queries && queries > 1) || kv_len > keys {
                return f64::NAN;
            }
            let rows = if queries == 1 { q_len } else { (query < q_len).into() };
            let sign = if key % 2 == 1 { 0.5 } else { -0.5 };
            if key < kv_len { sign * (rows * 2 / heads) as f64 / kv_len as f64 } else { 0.0 }
        };
        let summed = if batch == 1 { lengths } else { &lengths[sequence..=sequence] };
        summed.iter().map(of_sequence).sum()
    };
    (0..batch * heads * queries * keys).map(element).collect()
}

#[test]
fn every_element_is_written_whatever_the_lengths_and_the_summed_axes() {
    let some = &[[3, 4], [0, 2], [2, 2], [1, 0]][..];
    for kernel in [(PACKED, "l4", BF16), (PACKED_F32, "t4", F32)] {
        for (lengths, shape) in [
            // Far larger than any sequence.
            (some, [1, 2, 70, 131]),
            (some, [4, 1, 1, 67]),
            (&[[80, 2], [64, 128]], [1, 1, 1, 128]),
            // Too small for the first sequence.
            (some, [4, 2, 3, 3]),
            (some, [1, 1, 2, 70]),
            // Nothing to sum.
            (&[[0, 2]], [1, 2, 1, 5]),
            (&[[2, 0]], [1, 1, 2, 5]),
            (&[], [1, 1, 3, 5]),
        ] {
            let (got, exact) = (gradient_of(kernel, lengths, shape), expected(lengths, shape));
            let agree = |(got, exact): (&f64, &f64)| {
                (got - exact).abs() <= exact.abs() * 2f64.powi(-20)
                    || (got.is_nan() && exact.is_nan())
            };
            assert!(
                got.len() == exact.len() && got.iter().zip(&exact).all(agree),
                "{kernel:?}: {lengths:?} under {shape:?} gave {got:?}"
            );
        }
    }
}

#[test]
fn huge_scores_keep_their_weight_where_warps_share_the_head_dim() {
    // With a gradient of 1 for the log-sum-exp alone, that of the bias is P. Scores are about 10^7, so one
    // that was summed in another order than its row's maximum could be off by more than 1.
    let (queries, keys, dim) = (20, 70, 136);
    let huge = |seed| {
        let mut draw = gaussians(seed);
        move |i| 3000.0 * draw(i)
    };
    let got = Input::default()
        .with("q", BF16, &[1, queries, 1, dim], huge(1))
        .with("k", BF16, &[1, keys, 1, dim], huge(2))
        .with("v", BF16, &[1, keys, 1, dim], |_| 0.0)
        .with("d_out", BF16, &[1, queries, 1, dim], |_| 0.0)
        .with("d_lse", F32, &[1, 1, queries], |_| 1.0)
        .with("bias", BF16, &[1, 1, queries, keys], |_| 0.0)
        .run("dtype: bf16, head_dim: 136, bias: true, backward: true, bias_grad: true", "l4");
    let sums: Vec<f64> = got("d_bias").chunks(keys).map(|row| row.iter().sum()).collect();
    assert_eq!(sums, vec![1.0; queries]);
}

#[test]
fn dropout_finds_its_mask_under_left_padding() {
    of_variant(PADDED).attn("sim --gpu l4 -- attn selftest").exits(0).prints("1 passed, 0 failed");
}

#[test]
fn hidden_tiles_cost_no_products_and_no_access_has_a_bank_conflict() {
    // The second sequence has the last 60 keys, which lie in two tiles, and its queries in one.
    let (tokens, shape) = (197, [2, 197, 1, 80]);
    let input = (["q", "k", "v", "d_out"].into_iter().zip(1..))
        .fold(Input::default(), |input, (name, seed)| {
            input.with(name, F16, &shape, gaussians(seed))
        })
        .with("bias", F16, &[1, 1, tokens, tokens], gaussians(5))
        .with("q_lens", I32, &[2], |i| [197.0, 60.0][i])
        .with("kv_lens", I32, &[2], |i| [197.0, 60.0][i])
        .with("kv_starts", I32, &[2], |i| [0.0, 137.0][i])
        .with_option("dropout", "0.1")
        .with_option("seed", "1")
        .with_option("offset", "0");
    let scratch = of_variant(PADDED);
    scratch.write("in", input.file());
    scratch.attn("sim --gpu l4 --stats stats -- attn run in --out got").exits(0);
    let stats: Value = serde_json::from_slice(&fs::read(scratch.path("stats")).unwrap()).unwrap();
    let mut kernels = stats["kernels"].as_object().unwrap().iter();
    let (_, counts) = kernels.find(|(name, _)| name.ends_with("_dbias")).unwrap();
    assert_eq!(counts["bank_conflicts"], 0);
    // Six whole tiles on or below the diagonal, four with 5 queries for one warp, and the second sequence's two.
    let scores = (6 + 2) * 64 * 64 + 4 * 16 * 64;
    let flops = counts["flops"].as_object().unwrap().values().map(|of| of.as_u64().unwrap());
    assert_eq!(flops.sum::<u64>(), scores * 2 * 2 * 80);
}
