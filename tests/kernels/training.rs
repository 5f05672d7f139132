//! The backward pass: its bits, its work, and what it does with lengths out of range.

use attn::{Varlen, View, ViewMut, attention_kernel, f16};
use attn_runtime::reference::{Problem, Solution};
use attn_sim::{KernelStats, Machine};

use crate::harness::{check, download};
use crate::packed::{Server, gaussians, lens_of, pack, ramps, serve, starts};

#[attention_kernel(variant = "training")]
struct Training;

#[attention_kernel(variant = "hopper_training")]
struct HopperTraining;

/// How a backward pass is run.
#[derive(Clone, Copy, Debug)]
struct Mode {
    is_on_hopper: bool,
    deterministic: bool,
    max_q_len: usize,
    /// As if the output had been merged over this many copies of the keys.
    parts: f32,
    /// The bytes by which the workspace is smaller than the call asks for.
    shortfall: usize,
}

const PLAIN: Mode = Mode {
    is_on_hopper: false,
    deterministic: true,
    max_q_len: usize::MAX,
    parts: 1.0,
    shortfall: 0,
};

/// Each GPU, with both modes and two head dims of its family.
fn families() -> [(&'static str, [Mode; 2], [usize; 2]); 2] {
    let modes = |is_on_hopper| {
        [true, false].map(|deterministic| Mode { is_on_hopper, deterministic, ..PLAIN })
    };
    [("l4", modes(false), [64, 128]), ("h100", modes(true), [128, 256])]
}

fn with_gradient(problem: Problem) -> Problem {
    Problem { d_out: Some(problem.q.clone()), ..problem }
}

fn solve(server: &Server, problem: &Problem, mode: Mode) -> Solution {
    let (stream, lens) = (&server.stream, lens_of(problem));
    let tensors =
        [(&problem.q, 0), (&problem.k, 1), (&problem.v, 1), (problem.d_out.as_ref().unwrap(), 0)];
    let memory = tensors.map(|(tensor, side)| server.upload(&pack(tensor, &lens[side])));
    let shapes =
        tensors.map(|(tensor, side)| [lens[side].iter().sum(), tensor.shape[2], tensor.shape[3]]);
    let [q, k, v, d_out] = [0, 1, 2, 3].map(|i| View::thd(&memory[i], shapes[i]).unwrap());
    let [q_starts, kv_starts] = lens.each_ref().map(|lens| server.upload(&starts(lens)));
    let lengths = Varlen::new(&q_starts, &kv_starts).max_q_len(mode.max_q_len);
    let [left, right] = problem.window;

    let [mut out, mut dq, mut dk, mut dv] =
        [0, 0, 1, 2].map(|i| server.upload(&vec![f16::INFINITY; memory[i].len()]));
    let mut lse = server.upload(&vec![0.0; shapes[0][0] * shapes[0][1]]);
    macro_rules! run_on {
        ($signature:ty) => {{
            let kernel = server.kernel::<$signature>();
            let call = || kernel.call(q, k, v).varlen(lengths).window(left, right);
            call()
                .lse(&mut lse)
                .launch(stream, ViewMut::thd(&mut out, shapes[0]).unwrap())
                .unwrap();
            let merged =
                stream.clone_dtoh(&lse).unwrap().into_iter().map(|own| own + mode.parts.ln());
            lse = server.upload(&merged.collect::<Vec<f32>>());
            let call = call().deterministic(mode.deterministic);
            let backward = call.backward(View::thd(&out, shapes[0]).unwrap(), &lse, d_out);
            let bytes = backward.workspace_bytes().unwrap() - mode.shortfall;
            let mut workspace = server.upload(&vec![0xff; bytes]);
            let [to_q, to_k, to_v] = [(&mut dq, 0), (&mut dk, 1), (&mut dv, 2)]
                .map(|(to, i)| ViewMut::thd(to, shapes[i]).unwrap());
            backward.workspace(&mut workspace).launch(stream, to_q, to_k, to_v).unwrap();
        }};
    }
    if mode.is_on_hopper {
        run_on!(HopperTraining)
    } else {
        run_on!(Training)
    }
    let [out, dq, dk, dv] = [out, dq, dk, dv].map(|memory| download(stream, &memory));
    Solution { out, lse: download(stream, &lse), dq, dk, dv, ..Solution::default() }
}

#[test]
fn random_lengths_and_windows_agree_with_the_reference() {
    for (seed, (gpu, modes, dims)) in (1..).zip(families()) {
        Machine { seed: Some(seed), ..Machine::with(gpu) }.run_test(|| {
            let server = Server { stream: attn::context(0).unwrap().default_stream() };
            let mut random = fastrand::Rng::with_seed(seed);
            for round in 0..10 {
                let mut size = || {
                    [0, 1, 32 * random.usize(1..6) + random.usize(..3) - 1, random.usize(..170)]
                        [random.usize(..4)]
                };
                let lengths = [(); 3].map(|()| [size(), size()]);
                let window = [size(), size()].map(|side| (side % 3 != 2).then_some(side));
                let problem =
                    with_gradient(Problem { window, ..gaussians(&lengths, dims[round % 2]) });
                for mode in modes {
                    let verdict = check::<f16>(&problem, &solve(&server, &problem, mode));
                    assert!(verdict.is_ok(), "{lengths:?} with {window:?}, {mode:?}: {verdict:?}");
                }
            }
        });
    }
}

#[test]
fn a_sequence_beyond_its_limit_gets_nan_for_all_its_gradients_and_its_neighbour_is_spared() {
    for (gpu, modes, _) in families() {
        serve(gpu, |server| {
            let problem = with_gradient(gaussians(&[[3, 4], [300, 150]], 128));
            for mode in modes {
                // Neither limit has the heads split, and the first sequence has one tile, so its bits are the same.
                let limited = |max_q_len, shortfall| {
                    solve(&server, &problem, Mode { max_q_len, shortfall, ..mode })
                };
                let (got, whole) = (limited(3, 0), limited(300, 1));
                for (got, whole, rows) in [
                    (got.dq, whole.dq, 3 * 4),
                    (got.dk, whole.dk, 4 * 2),
                    (got.dv, whole.dv, 4 * 2),
                ] {
                    assert_eq!(got[..rows * 128], whole[..rows * 128], "{mode:?}");
                    assert!(got[rows * 128..].iter().all(|value| value.is_nan()), "{mode:?}");
                }
                let split = limited(299, 0);
                assert!(split.dv[4 * 2 * 128..].iter().all(|value| value.is_nan()), "{mode:?}");
            }
        });
    }
}

#[test]
fn heads_are_split_if_the_workspace_has_room_and_either_way_the_gradients_are_right() {
    for (gpu, [mode, _], _) in families() {
        for shortfall in [0, 1] {
            let outcome =
                Machine { seed: Some(shortfall as u64), ..Machine::with(gpu) }.run_test(|| {
                    let server = Server { stream: attn::context(0).unwrap().default_stream() };
                    let problem = crate::harness::gaussian::<f16>(
                        [1, 200, 140, 7, 1, 128],
                        attn::Mask::Window,
                        4,
                    );
                    let problem =
                        with_gradient(Problem { lengths: Some(vec![[200, 140]]), ..problem });
                    check::<f16>(&problem, &solve(&server, &problem, Mode { shortfall, ..mode }))
                        .unwrap();
                });
            if let Some(outcome) = outcome {
                let is_split = outcome.stats.kernels.keys().any(|name| name.ends_with("_sum_dkv"));
                assert_eq!(is_split, shortfall == 0, "{gpu}");
            }
        }
    }
}

#[test]
fn an_lse_that_was_merged_over_more_keys_gives_this_parts_share_of_the_gradients() {
    serve("l4", |server| {
        // Each score is 8 times the square of this: 2, 2,048, and 131,072.
        for (size, error) in [(0.5, 1e-3), (16.0, 1e-3), (128.0, 0.02)] {
            let mut problem = ramps(&[[1, 8]]);
            [&mut problem.q, &mut problem.k].into_iter().for_each(|x| x.values.fill(size));
            let problem = with_gradient(problem);
            for parts in [1.0, 2.0] {
                let exact = size / 8.0 / f64::from(parts);
                let dv = solve(&server, &problem, Mode { parts, ..PLAIN }).dv;
                assert!(
                    dv.iter().all(|got| (got / exact - 1.0).abs() < error),
                    "{} for {exact}",
                    dv[0]
                );
            }
        }
    });
}

/// The counts of the kernels for dK with dV and for dQ, at head dims 128 and 64.
fn counts(seed: u64, window: [Option<usize>; 2]) -> Vec<KernelStats> {
    let outcome = Machine { seed: Some(seed), ..Machine::with("l4") }.run_test(|| {
        let server = Server { stream: attn::context(0).unwrap().default_stream() };
        for dim in [64, 128] {
            let problem =
                crate::harness::gaussian::<f16>([1, 512, 512, 1, 1, dim], attn::Mask::Window, 4);
            solve(
                &server,
                &with_gradient(Problem { window, lengths: Some(vec![[512; 2]]), ..problem }),
                PLAIN,
            );
        }
    });
    let kernels = outcome.into_iter().flat_map(|outcome| outcome.stats.kernels);
    kernels
        .filter(|(name, _)| name.ends_with("_dq") || name.ends_with("_dkv"))
        .map(|(_, counts)| counts)
        .collect()
}

#[test]
fn hidden_tiles_are_skipped_and_no_access_has_a_bank_conflict() {
    for (seed, window, percent) in [(1, [None, Some(0)], 54), (2, [Some(32), Some(0)], 13)] {
        let kernels = counts(seed, window);
        // Four products for dK and dV, and three for dQ.
        for (kernel, (dim, products)) in kernels.iter().zip([(128, 4), (128, 3), (64, 4), (64, 3)])
        {
            let unmasked = products * 512 * 512 * dim / (16 * 8 * 16);
            assert!(
                kernel.count("mma.") * 100 <= unmasked * percent,
                "{} of {unmasked}",
                kernel.count("mma.")
            );
            assert_eq!(kernel.bank_conflicts, 0, "{:?}", kernel.bank_conflicts_by_line);
            assert_eq!(kernel.count("atom") + kernel.count("red."), 0);
        }
    }
}
