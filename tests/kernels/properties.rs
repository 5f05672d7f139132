//! Random shapes, strides and masks against the f64 reference.

use attn::{Mask, bf16, f16};
use attn_sim::Machine;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::harness::{Rig, Storage, check, gaussian};

/// Any length, with extra weight on both sides of tile boundaries.
fn length() -> impl Strategy<Value = usize> {
    prop_oneof![
        0..300usize,
        (1..9usize, 0..3usize).prop_map(|(tiles, nudge)| 32 * tiles + nudge - 1),
        1..10usize
    ]
}

fn storage() -> impl Strategy<Value = Storage> {
    let padding = proptest::array::uniform3(select(&[0, 0, 8, 24][..]));
    (Just([0, 1, 2]).prop_shuffle(), padding)
        .prop_map(|(order, padding)| Storage { order, padding })
}

fn agrees_with_the_reference(rig: &Rig, seed: u64) {
    let shape = (
        1..3usize,
        length(),
        length(),
        1..3usize,
        select(&[1, 1, 2, 3, 7][..]),
        select(&[64, 128, 256][..]),
    );
    let options = (
        select(&[Mask::None, Mask::Causal, Mask::CausalTopLeft][..]),
        proptest::option::of(0.01f32..1.5),
        any::<bool>(),
    );
    let cases = (shape, options, proptest::array::uniform4(storage()), any::<u64>());
    let config = Config {
        cases: 24,
        max_shrink_iters: 48,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(
        &cases,
        |((batch, q_len, kv_len, kv_heads, group, dim), (mask, scale, is_bf16), storage, seed)| {
            // Large groups get short queries, to keep the test quick.
            let shape = [
                batch,
                if group > 2 { q_len % 70 } else { q_len },
                kv_len,
                kv_heads * group,
                kv_heads,
                dim,
            ];
            let mut problem = if is_bf16 {
                gaussian::<bf16>(shape, mask, seed)
            } else {
                gaussian::<f16>(shape, mask, seed)
            };
            problem.scale = scale;
            let verdict = match is_bf16 {
                true => check::<bf16>(&problem, &rig.solve_stored::<bf16>(&problem, storage)),
                false => check::<f16>(&problem, &rig.solve_stored::<f16>(&problem, storage)),
            };
            verdict.map(drop).map_err(TestCaseError::fail)
        },
    );
    outcome.unwrap();
}

#[test]
fn random_problems_agree_with_the_reference_on_mma_sync() {
    for (gpu, seed) in ["a100", "l4", "rtx5090"].into_iter().zip(1..) {
        Machine { seed: Some(seed), ..Machine::with(gpu) }
            .run_test(|| agrees_with_the_reference(&Rig::new(0), seed));
    }
}

#[test]
fn random_problems_agree_with_the_reference_on_wgmma_in_several_warp_orders() {
    for seed in 4..7 {
        let outcome = Machine { seed: Some(seed), ..Machine::with("h100") }
            .run_test(|| agrees_with_the_reference(&Rig::new(0), seed));
        outcome.inspect(|outcome| {
            // The few calls that decode go to the mma family.
            let on_wgmma = outcome.stats.kernels.iter().filter(|(name, _)| name.contains("wgmma"));
            assert!(on_wgmma.map(|(_, kernel)| kernel.launches).sum::<u64>() >= 18)
        });
    }
}
