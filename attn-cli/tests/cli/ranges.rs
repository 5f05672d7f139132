//! Values at the ends of what the kernels' arithmetic holds.

use safetensors::Dtype::{self, BF16, F8_E4M3, F16, F32, U8};

use crate::bias_gradient::{PACKED, PACKED_F32};
use crate::support::Finish;
use crate::tensors::{Input, gaussians, of_variant, relative_error, values};

const DIM: usize = 64;

/// One head, with one value in each of Q, K, V and dO.
fn constants(dtype: Dtype, [queries, keys]: [usize; 2], [q, k, v]: [f64; 3]) -> Input {
    [("q", queries, q), ("k", keys, k), ("v", keys, v)]
        .into_iter()
        .fold(Input::default(), |input, (name, len, value)| {
            input.with(name, dtype, &[1, len, 1, DIM], |_| value)
        })
}

#[track_caller]
fn assert_all_near(got: &[f64], exact: f64, share: f64) {
    let wrong = got.iter().find(|&&value| !((value - exact).abs()..).contains(&(share * exact)));
    assert!(!got.is_empty() && wrong.is_none(), "{wrong:?} for {exact}");
}

#[test]
fn a_bias_on_all_of_a_rows_keys_changes_no_gradient() {
    // Two sequences of two heads on one KV head. Queries are 0 in the rows that get the bias, since
    // f32 would round their scores away. Every fifth row is padding, with no gradient.
    let (queries, keys, mut draw) = (150, 170, gaussians(1));
    let is_biased = |row: usize| row % 3 == 1;
    let (of_queries, of_keys) = ([queries, 2, DIM], [keys, 1, DIM]);
    let input = Input::default()
        .with("q", BF16, &of_queries, |i| if is_biased(i / (2 * DIM) % 30) { 0.0 } else { draw(i) })
        .with("k", BF16, &of_keys, gaussians(2))
        .with("v", BF16, &of_keys, gaussians(3))
        .with("d_out", BF16, &of_queries, |i| {
            if (i / (2 * DIM)).is_multiple_of(5) { 0.0 } else { draw(i) }
        })
        .with_starts("cu_seqlens_q", &[0, 30, 150])
        .with_starts("cu_seqlens_kv", &[0, 24, 170]);
    // The slow launches must overwrite what either family and either mode has left.
    let on_hopper = format!("{PACKED}, family: wgmma, deterministic: false");
    for (variant, gpu) in [(PACKED, "l4"), (&on_hopper, "h100")] {
        let with_bias = |bias: f64| {
            let value = |i: usize| if is_biased(i / keys) { bias } else { 0.0 };
            (input.clone().with("bias", BF16, &[1, 1, queries, keys], value)).run(variant, gpu)
        };
        let plain = with_bias(0.0);
        for bias in [-1e5, -1e7, -1e9, -1e38, 1e20] {
            let got = with_bias(bias);
            for name in ["out", "dq", "dk", "dv", "d_bias"] {
                let error = relative_error(&got(name), &plain(name));
                // Each run rounds its weights and results to bf16 in its own way.
                assert!(error < 1.0 / 256.0, "{name} under {bias:e} on {gpu}: {error}");
            }
        }
    }
}

#[test]
fn f32_gradients_keep_their_precision_under_a_large_log_sum_exp() {
    // Q and K are multiples of 1/4 and the scale is 1/8, so a score plus any of these biases is exact. The
    // bias then cancels in the softmax, and only the rounding of the log-sum-exp could show it.
    let (queries, keys) = (70, 45);
    let quarters = |seed| {
        let mut draw = gaussians(seed);
        move |i| (4.0 * draw(i)).round() / 4.0
    };
    let input = Input::default()
        .with("q", F32, &[queries, 2, DIM], quarters(1))
        .with("k", F32, &[keys, 1, DIM], quarters(2))
        .with("v", F32, &[keys, 1, DIM], gaussians(3))
        .with("d_out", F32, &[queries, 2, DIM], gaussians(4))
        .with_starts("cu_seqlens_q", &[0, 70])
        .with_starts("cu_seqlens_kv", &[0, 45]);
    let with_bias = |bias: f64| {
        let value = |i: usize| if i / keys % 3 == 1 { 0.0 } else { bias };
        input.clone().with("bias", F32, &[1, 1, queries, keys], value).run(PACKED_F32, "t4")
    };
    let plain = with_bias(0.0);
    for bias in [8.0, 100.0, -2000.0, 65_536.0] {
        let got = with_bias(bias);
        for name in ["dq", "dk", "dv", "d_bias"] {
            let error = relative_error(&got(name), &plain(name));
            assert!(error < 2f64.powi(-20), "{name} under {bias}: {error:e}");
        }
    }
}

#[test]
fn a_sequence_that_is_longer_than_the_bias_gets_nan_and_harms_no_other() {
    // Queries by keys, the sequences are 4 x 4, 1 x 5 and 5 x 2. V is 1, so every right output is too.
    let input = Input::default()
        .with("q", BF16, &[10, 1, DIM], |_| 0.0)
        .with("k", BF16, &[11, 1, DIM], |_| 0.0)
        .with("v", BF16, &[11, 1, DIM], |_| 1.0)
        .with("d_out", BF16, &[10, 1, DIM], |_| 0.0)
        .with_starts("cu_seqlens_q", &[0, 4, 5, 10])
        .with_starts("cu_seqlens_kv", &[0, 4, 9, 11]);
    let scratch = of_variant(PACKED);
    for (queries, keys, nan_rows) in [(4, 4, 4..10), (1, 4, 4..5), (1, 5, 0..0)] {
        let input = input.clone().with("bias", BF16, &[1, 1, queries, keys], |_| 0.0);
        let done = input.command(&scratch, "l4").exits(0);
        assert_eq!(done.err.contains("will be NaN"), !nan_rows.is_empty(), "{}", done.err);
        let out = values(&std::fs::read(scratch.path("got")).unwrap(), "out");
        let is_right =
            |i: usize| if nan_rows.contains(&(i / DIM)) { out[i].is_nan() } else { out[i] == 1.0 };
        assert!((0..10 * DIM).all(is_right), "a bias of {queries} x {keys} gave {out:?}");
    }
}

#[test]
fn a_sink_as_large_as_the_scores_shares_the_row_with_them() {
    // 24 keys and the sink score alike, so each has 1/25, the output is 24/25 and delta 64 times that.
    let input = constants(F16, [1, 24], [1280.0, 1024.0, 1.0])
        .with("d_out", F16, &[1, 1, 1, DIM], |_| 1.0)
        .with("sinks", F32, &[1], |_| 1280.0 * 1024.0 * 8.0);
    let got = input.run("dtype: f16, head_dim: 64, softmax: learnable, backward: true", "l4");
    assert_all_near(&got("out"), 24.0 / 25.0, 1e-3);
    assert_all_near(&got("dv"), 1.0 / 25.0, 1e-3);
    assert_all_near(&[-got("d_sinks")[0]], 64.0 * 24.0 / 625.0, 2e-3);
}

#[test]
fn a_lone_peak_has_a_weight_of_exactly_one_and_no_gradient() {
    for (gpu, size) in [("l4", 300.0), ("h100", 300.0), ("l4", 7.3), ("l4", 41.0), ("l4", 1e12)] {
        // The peak comes in a later tile than the first.
        let input = constants(BF16, [1, 200], [size, 0.0, 3.0])
            .with("k", BF16, &[1, 200, 1, DIM], |i| if i / DIM == 150 { size } else { 0.0 })
            .with("d_out", BF16, &[1, 1, 1, DIM], |_| 1.0);
        let got = input.run("dtype: bf16, head_dim: 64, backward: true", gpu);
        assert_eq!([got("out"), got("dq")], [[3.0; DIM], [0.0; DIM]], "{size}");
        assert_eq!(got("dv")[150 * DIM..][..2 * DIM], [[1.0; DIM], [0.0; DIM]].concat(), "{size}");
    }
}

#[test]
fn f16_gradients_are_right_within_their_documented_range_and_not_finite_beyond_it() {
    // Two keys with equal scores, and values of 1 and -1: dS is half of dO.V.
    let gradients = |d_out: f64| {
        let sign = |i: usize| if i < DIM { 1.0 } else { -1.0 };
        let input = constants(F16, [1, 2], [0.0; 3])
            .with("k", F16, &[1, 2, 1, DIM], |i| sign(i) / 64.0)
            .with("v", F16, &[1, 2, 1, DIM], sign)
            .with("d_out", F16, &[1, 1, 1, DIM], |_| d_out);
        input.run("dtype: f16, head_dim: 64, backward: true", "l4")("dq")
    };
    assert_all_near(&gradients(131_008.0 / 64.0), 131_008.0 / 64.0 / 8.0, 1e-3);
    assert!(gradients(1e4).iter().all(|value| !value.is_finite()));
}

#[test]
fn bf16_values_are_right_within_their_documented_range() {
    // Later keys score just within the headroom above the first tile, which is the worst case.
    let (keys, value) = (1024, 2f64.powi(109));
    let input =
        constants(BF16, [1, keys], [1.0, 0.0, value])
            .with("k", BF16, &[1, keys, 1, DIM], |i| if i < 128 * DIM { 0.0 } else { 0.6875 });
    assert!(keys as f64 * value < 1e36);
    assert_all_near(&input.run("dtype: bf16, head_dim: 64", "l4")("out"), value, 1.0 / 256.0);
}

#[test]
fn alibi_is_right_or_refused_at_any_scale() {
    let keys = "dtype: bf16, head_dim: 64, alibi: true";
    // The second key is on the diagonal, and the slope gives the first a third of its weight.
    let input = constants(BF16, [1, 2], [0.0; 3])
        .with("v", BF16, &[1, 2, 1, DIM], |i| (i / DIM) as f64)
        .with("alibi_slopes", F32, &[1], |_| 3f64.ln());
    for scale in ["1e-30", "1e30"] {
        let got = input.clone().with_option("scale", scale).run(keys, "l4");
        assert_all_near(&got("out"), 0.75, 1.0 / 256.0);
    }
    for scale in ["1e-38", "9e37"] {
        let (input, scratch) = (input.clone().with_option("scale", scale), of_variant(keys));
        input.command(&scratch, "l4").exits(1).says("[alibi-scale-out-of-range]");
    }
}

#[test]
fn fp8_weights_far_below_the_peak_still_count() {
    // One key scores 9.75 above 4,095 others, which then hold a fifth of the row.
    let keys = 4096;
    let input = constants(F8_E4M3, [1, keys], [1.0, 0.0, 1.0])
        .with("k", F8_E4M3, &[1, keys, 1, DIM], |i| (i < 39).into())
        .with_option("scale", "0.25");
    let by_block = (input.clone())
        .with("q_scale", U8, &[1, 1, 1, 2], |_| 127.0)
        .with("k_scale", U8, &[1, keys, 1, 2], |_| 127.0)
        .with("v_scale", U8, &[1, keys / 32, 1, DIM], |_| 127.0);
    let by_head = (["q_scale", "k_scale", "v_scale"].into_iter())
        .fold(input, |input, name| input.with(name, F32, &[1], |_| 1.0));
    for (dtype, input) in [("mxfp8", by_block), ("e4m3", by_head)] {
        let got = input.run(&format!("dtype: {dtype}, out_dtype: bf16, head_dim: 64"), "rtx5090");
        assert_all_near(&got("out"), 1.0, 0.03);
    }
}
