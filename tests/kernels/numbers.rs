//! Small inputs on which other libraries have given wrong numbers.

use attn::{ErrorKind, Mask, View, ViewMut, bf16, f16};
use attn_runtime::reference::{Problem, Tensor};

use crate::harness::{Storage, check, gaussian, on, on_each_gpu, ramp, rows};

#[test]
fn a_row_without_keys_is_zero_with_an_lse_of_minus_infinity() {
    on_each_gpu(|rig| {
        let got = rig.solve(&ramp(5, 2, 64, Mask::Causal));
        assert_eq!(rows(&got.out, 64), [0.0, 0.0, 0.0, 1.0, 1.5]);
        assert_eq!(got.lse[..4], [f64::NEG_INFINITY, f64::NEG_INFINITY, f64::NEG_INFINITY, 0.0]);

        let got = rig.solve(&ramp(130, 0, 128, Mask::None));
        assert_eq!((rows(&got.out, 128), got.lse), (vec![0.0; 130], vec![f64::NEG_INFINITY; 130]));
    });
}

#[test]
fn the_two_causal_masks_align_at_opposite_corners() {
    on_each_gpu(|rig| {
        assert_eq!(rows(&rig.solve(&ramp(2, 5, 64, Mask::Causal)).out, 64), [2.5, 3.0]);
        assert_eq!(rows(&rig.solve(&ramp(2, 5, 64, Mask::CausalTopLeft)).out, 64), [1.0, 1.5]);
    });
}

#[test]
fn very_negative_scores_are_not_taken_for_a_mask() {
    on_each_gpu(|rig| {
        let mut problem = ramp(1, 64, 128, Mask::None);
        problem.q.values.fill(1.0);
        problem.k.values.fill(-512.0);
        let got = rig.solve(&problem);
        assert_eq!(rows(&got.out, 128), [32.5]);
        assert!((got.lse[0] + 5788.46).abs() < 0.01, "{}", got.lse[0]);
    });
}

#[test]
fn scores_of_any_size_stay_finite() {
    on_each_gpu(|rig| {
        // K is one value for the first 200 keys, and another for the last 55.
        for (q, early, late, mean) in [
            (1.0, -1e30, -1e30, 128.0),
            (3e4, 3e4, 3e4, 128.0),
            (1e9, -7e9, 0.0, 228.0),
            (1e9, 1.0, 7e9, 228.0),
            (1e9, 7e9, -1.0, 100.5),
        ] {
            let mut problem = ramp(1, 255, 128, Mask::None);
            problem.q.values.fill(bf16::from_f64(q).to_f64());
            problem.k = Tensor::from_fn(problem.k.shape, |[_, key, ..]| {
                bf16::from_f64(if key < 200 { early } else { late }).to_f64()
            });
            let (got, exact) =
                (rig.solve_stored::<bf16>(&problem, [Storage::BSHD; 4]), problem.solve());
            assert_eq!(rows(&got.out, 128), [mean]);
            assert!(
                (got.lse[0] / exact.lse[0] - 1.0).abs() < 1e-5,
                "{} for {}",
                got.lse[0],
                exact.lse[0]
            );
        }
    });
}

#[test]
fn scores_that_leap_between_tiles_are_rescaled() {
    on_each_gpu(|rig| {
        for leap in [0.6, 0.75, 40.0, -40.0] {
            let mut problem = gaussian::<f16>([1, 3, 400, 1, 1, 64], Mask::None, 1);
            problem.q.values.fill(1.0);
            problem.k = Tensor::from_fn(problem.k.shape, |[_, key, ..]| {
                f16::from_f64((key / 64) as f64 * leap).to_f64()
            });
            check::<f16>(&problem, &rig.solve(&problem)).unwrap();
        }
    });
}

#[test]
fn sums_beyond_the_range_of_f16_are_kept() {
    on_each_gpu(|rig| {
        for (keys, value) in [(4096, 32.0), (64, 2048.0)] {
            let mut problem = ramp(1, keys, 64, Mask::None);
            problem.v.values.fill(value);
            assert_eq!(rows(&rig.solve(&problem).out, 64), [value]);
        }
    });
}

#[test]
fn lse_is_a_natural_log() {
    on_each_gpu(|rig| {
        for (dim, mask) in
            [(64, Mask::None), (128, Mask::None), (64, Mask::Causal), (128, Mask::Causal)]
        {
            assert!((rig.solve(&ramp(1, 256, dim, mask)).lse[0] - 5.5452).abs() < 1e-4);
        }
    });
}

#[test]
fn what_the_output_held_before_does_not_matter() {
    on("l4", |rig| {
        let problem = gaussian::<f16>([1, 70, 9, 1, 1, 64], Mask::Causal, 3);
        let upload = |tensor: &Tensor| {
            rig.stream
                .clone_htod(&tensor.values.iter().map(|&x| f16::from_f64(x)).collect::<Vec<_>>())
                .unwrap()
        };
        let (q, k, v) = (upload(&problem.q), upload(&problem.k), upload(&problem.v));
        let results = [f16::ZERO, f16::NAN, f16::INFINITY].map(|before| {
            let mut out = rig.stream.clone_htod(&vec![before; q.len()]).unwrap();
            let [k, v] = [&k, &v].map(|buffer| View::bshd(buffer, problem.k.shape).unwrap());
            let call =
                rig.kernel.call(View::bshd(&q, problem.q.shape).unwrap(), k, v).mask(Mask::Causal);
            call.launch(&rig.stream, ViewMut::bshd(&mut out, problem.q.shape).unwrap()).unwrap();
            rig.download(&out)
        });
        assert!(results[0] == results[1] && results[0] == results[2]);
    });
}

#[test]
fn every_option_changes_the_output() {
    on("l4", |rig| {
        let base = gaussian::<f16>([1, 4, 9, 1, 1, 64], Mask::None, 4);
        let changed = [
            (Mask::None, None),
            (Mask::Causal, None),
            (Mask::CausalTopLeft, None),
            (Mask::None, Some(0.3)),
        ];
        let outputs =
            changed.map(|(mask, scale)| rig.solve(&Problem { mask, scale, ..base.clone() }).out);
        assert!((0..4).all(|a| (0..a).all(|b| outputs[a] != outputs[b])));
    });
}

#[test]
fn a_request_gives_the_same_bits_alone_and_among_others() {
    on_each_gpu(|rig| {
        let batch = gaussian::<f16>([64, 2, 70, 1, 1, 64], Mask::Causal, 5);
        let pick = |tensor: &Tensor| {
            Tensor::from_fn([1, tensor.shape[1], 1, 64], |[_, token, _, dim]| {
                tensor.row(17, token, 0)[dim]
            })
        };
        let alone =
            Problem { q: pick(&batch.q), k: pick(&batch.k), v: pick(&batch.v), ..batch.clone() };
        assert_eq!(rig.solve(&alone).out, rig.solve(&batch).out[17 * 128..18 * 128]);
    });
}

#[test]
fn a_scale_that_is_not_positive_or_not_finite_is_refused() {
    let outcome = on("l4", |rig| {
        let (x, mut out) = (
            rig.stream.alloc_zeros::<f16>(128).unwrap(),
            rig.stream.alloc_zeros::<f16>(128).unwrap(),
        );
        let x = View::bshd(&x, [1, 2, 1, 64]).unwrap();
        let mut refusal = |scale| {
            let call = rig.kernel.call(x, x, x).mask(Mask::Causal).scale(scale);
            call.launch(&rig.stream, ViewMut::bshd(&mut out, x.shape()).unwrap()).unwrap_err()
        };
        for error in [0.0, -1.0].map(&mut refusal) {
            assert_eq!(
                (error.kind(), error.rules().collect()),
                (ErrorKind::Unsupported, vec!["scale-not-positive"])
            );
        }
        assert!(
            [f32::NAN, f32::INFINITY, f32::MAX]
                .map(refusal)
                .iter()
                .all(|error| error.kind() == ErrorKind::InvalidArgument)
        );
    });
    outcome.inspect(|outcome| assert_eq!(outcome.stats.total.launches, 0));
}

#[test]
fn an_empty_call_succeeds_without_a_launch() {
    let outcome = on("l4", |rig| {
        for shape in [[0, 5, 5, 2, 1, 64], [2, 0, 5, 2, 1, 64], [2, 5, 5, 0, 0, 64]] {
            assert_eq!(rig.solve(&gaussian::<f16>(shape, Mask::Causal, 0)).out, []);
        }
    });
    outcome.inspect(|outcome| assert_eq!(outcome.stats.total.launches, 0));
}

#[test]
fn a_launch_sees_what_was_written_late_on_its_own_stream_or_another() {
    on("l4", |rig| {
        let [writer, other] = [(); 2].map(|()| rig.stream.context().new_stream().unwrap());
        for stream in [&writer, &other] {
            let (zeros, mut v, mut out) = (
                writer.alloc_zeros::<f16>(64).unwrap(),
                writer.alloc_zeros::<f16>(64).unwrap(),
                writer.alloc_zeros(64).unwrap(),
            );
            writer.synchronize().unwrap();
            writer.memcpy_htod(&[f16::from_f32(7.0); 64], &mut v).unwrap();
            let [zeros, v] = [&zeros, &v].map(|buffer| View::bshd(buffer, [1, 1, 1, 64]).unwrap());
            rig.kernel
                .call(zeros, zeros, v)
                .mask(Mask::None)
                .launch(stream, ViewMut::<f16>::bshd(&mut out, v.shape()).unwrap())
                .unwrap();
            assert_eq!(stream.clone_dtoh(&out).unwrap(), [f16::from_f32(7.0); 64]);
        }
    });
}
