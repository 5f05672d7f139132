use attn_spec::{Config, Dtype, Quant};

use super::*;

fn ramp(q_len: usize, kv_len: usize, mask: Mask) -> Problem {
    let zeros = |len| Tensor::from_fn([1, len, 1, 1], |_| 0.0);
    let v = Tensor::from_fn([1, kv_len, 1, 1], |[_, key, ..]| key as f64 + 1.0);
    Problem::new([zeros(q_len), zeros(kv_len), v], mask)
}

/// Values between -1 and 1 without a pattern that attention could follow.
fn scattered(shape: [usize; 4], seed: f64) -> Tensor {
    let mut count = 0.0;
    Tensor::from_fn(shape, |_| {
        count += 1.0;
        (seed * count * count).sin()
    })
}

#[test]
fn the_two_causal_masks_align_at_opposite_corners() {
    let rounded =
        |problem: Problem| problem.solve().out.iter().map(|&x| x as f32).collect::<Vec<_>>();
    assert_eq!(rounded(ramp(2, 5, Mask::Causal)), [2.5, 3.0]);
    assert_eq!(rounded(ramp(2, 5, Mask::CausalTopLeft)), [1.0, 1.5]);
    assert_eq!(rounded(ramp(5, 2, Mask::Causal)), [0.0, 0.0, 0.0, 1.0, 1.5]);
    assert_eq!(ramp(3, 2, Mask::Causal).solve().lse, [f64::NEG_INFINITY, 0.0, 2f64.ln()]);
}

#[test]
fn the_check_refuses_three_roundoffs_a_nan_and_a_finite_stand_in_for_minus_infinity() {
    let problem = ramp(3, 2, Mask::Causal);
    let spoilt = |spoil: fn(&mut Solution)| {
        let mut solution = problem.solve();
        spoil(&mut solution);
        problem.check(&Config::new(Dtype::F16, 1.into()), &solution)
    };
    assert_eq!(spoilt(|_| {}), Ok(0.0));
    assert!(spoilt(|s| s.out[1] += 3.0 / 2048.0).is_err());
    assert!(spoilt(|s| s.out[2] = f64::NAN).is_err());
    assert!(spoilt(|s| s.lse[0] = -1e30).is_err());
    assert!(spoilt(|s| s.lse[2] += 1e-4).is_err());
    assert!(spoilt(|s| s.out.clear()).is_err());
}

#[test]
fn the_check_refuses_a_tenth_too_much_in_a_gradient_and_a_third_in_the_coarsest_mode() {
    let mut problem =
        Problem::new([1.1, 2.3, 3.7].map(|seed| scattered([1, 200, 1, 64], seed)), Mask::None);
    let config = Config::new(Dtype::Bf16, 64.into());
    let passes = |problem: &Problem,
                  config: &Config,
                  factor: f64,
                  field: fn(&mut Solution) -> &mut Vec<f64>| {
        let mut solution = problem.solve();
        field(&mut solution).iter_mut().for_each(|value| *value *= factor);
        problem.check(config, &solution).is_ok()
    };
    assert!(!passes(&problem, &Config { quant: Quant::Int8Fp8, ..config }, 1.33, |s| &mut s.out));
    problem.d_out = Some(scattered([1, 200, 1, 64], 4.1));
    assert!(passes(&problem, &config, 1.001, |s| &mut s.dq));
    assert!(!passes(&problem, &config, 1.1, |s| &mut s.dq));
    assert!(!passes(&problem, &config, 1.1, |s| &mut s.dk));
    assert!(!passes(&problem, &config, 1.1, |s| &mut s.dv));
    problem.bias = Some(scattered([1, 1, 1, 200], 5.3));
    let config = Config { bias: true, backward: true, bias_grad: true, ..config };
    assert!(passes(&problem, &config, 1.001, |s| &mut s.d_bias));
    assert!(!passes(&problem, &config, 1.1, |s| &mut s.d_bias));
}

#[test]
fn gradients_agree_with_finite_differences_under_every_option_at_once() {
    let inputs = [([2, 4, 4, 3], 1.1), ([2, 6, 2, 3], 2.3), ([2, 6, 2, 2], 3.7)];
    let problem = Problem {
        window: [Some(3), Some(1)],
        softcap: Some(0.7),
        slopes: Some(vec![0.1, 0.2, 0.3, 0.4]),
        bias: Some(scattered([1, 4, 4, 6], 5.3)),
        sinks: Some(vec![-1.0, 0.0, 0.5, 2.0]),
        dropout: Some(Dropout { probability: 0.3, seed: 1, offset: 2 }),
        d_out: Some(scattered([2, 4, 4, 2], 4.1)),
        d_lse: Some((0..32).map(|row| (row as f32).sin()).collect()),
        ..Problem::new(inputs.map(|(shape, seed)| scattered(shape, seed)), Mask::Window)
    };
    let exact = problem.solve();
    // Exact in f32, which the sinks are.
    const STEP: f64 = 1.0 / 65_536.0;
    type Nudge = fn(&mut Problem, usize, f64);
    let nudges: [(&[f64], Nudge); 5] = [
        (&exact.dq, |problem, i, by| problem.q.values[i] += by),
        (&exact.dk, |problem, i, by| problem.k.values[i] += by),
        (&exact.dv, |problem, i, by| problem.v.values[i] += by),
        (&exact.d_sinks, |problem, i, by| problem.sinks.as_mut().unwrap()[i] += by as f32),
        (&exact.d_bias, |problem, i, by| problem.bias.as_mut().unwrap().values[i] += by),
    ];
    for (gradient, nudge) in nudges {
        assert!(gradient.iter().any(|value| value.abs() > 0.01));
        for (index, wanted) in gradient.iter().enumerate() {
            let loss = |by| {
                let mut nudged = problem.clone();
                nudge(&mut nudged, index, by);
                let d_out = &problem.d_out.as_ref().unwrap().values;
                let d_lse = problem.d_lse.iter().flatten().map(|&d| f64::from(d));
                let Solution { out, lse, .. } = nudged.solve();
                let weights = d_out.iter().copied().chain(d_lse);
                out.iter().chain(&lse).zip(weights).map(|(x, d)| x * d).sum::<f64>()
            };
            let slope = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
            assert!((slope - wanted).abs() < 1e-8, "{slope} for {wanted}");
        }
    }
}

#[test]
fn sharing_the_rows_among_threads_changes_only_the_order_of_sums() {
    let inputs = [([3, 5, 4, 3], 1.1), ([3, 6, 2, 3], 2.3), ([3, 6, 2, 2], 3.7)];
    let problem = Problem {
        lengths: Some(vec![[5, 3], [0, 2], [4, 6]]),
        sinks: Some(vec![f32::NEG_INFINITY, 0.0, 0.5, 2.0]),
        bias: Some(scattered([1, 5, 1, 6], 5.3)),
        d_out: Some(scattered([3, 5, 4, 2], 4.1)),
        ..Problem::new(inputs.map(|(shape, seed)| scattered(shape, seed)), Mask::Causal)
    };
    let places: Vec<Place> = problem.places().collect();
    let in_parts_of = |rows| {
        let [Solution { out, lse, max_logit, dq, dk, dv, d_sinks, d_bias }] =
            problem.sum_in_parts(&places, rows, |row, [sum]| row.add_to(sum));
        ([out, lse, max_logit, dq], [dk, dv, d_sinks, d_bias].concat())
    };
    let (of_rows, sums) = in_parts_of(places.len());
    for rows in [1, 5, 35] {
        let shared = in_parts_of(rows);
        assert_eq!((&shared.0, shared.1.len()), (&of_rows, sums.len()));
        assert!(shared.1.iter().zip(&sums).all(|(a, b)| (a - b).abs() < 1e-14));
    }
}

#[test]
fn a_large_problem_gets_many_threads_and_a_small_one_none() {
    let threads = |queries| {
        let inputs = [queries, 1024, 1024].map(|len| scattered([1, len, 1, 64], 1.1));
        let seen = std::sync::Mutex::new(std::collections::HashSet::new());
        Problem::new(inputs, Mask::None).sum_rows(|_, []| {
            seen.lock().unwrap().insert(std::thread::current().id());
        });
        seen.into_inner().unwrap().len()
    };
    assert_eq!([8, 512].map(threads), [1, 16]);
}

#[test]
fn e4m3_may_lose_what_its_tensor_cores_cut_from_lse_and_max_logit_and_from_nothing_else() {
    // One key, whose 64 products of 1 sum to a score of 8: the cut is at most 64 x 2^-16 of that.
    let ones = || Tensor::from_fn([1, 1, 1, 64], |_| 1.0);
    let many = || Tensor::from_fn([1, 40_000, 1, 64], |_| 1.0);
    let passes = |problem: &Problem, dtype, spoil: &dyn Fn(&mut Solution)| {
        let config =
            Config { out_dtype: Dtype::F16, max_logit: true, ..Config::new(dtype, 64.into()) };
        let mut solution = problem.solve();
        spoil(&mut solution);
        problem.check(&config, &solution).is_ok()
    };
    let (problem, cut) = (Problem::new([ones(), ones(), ones()], Mask::None), 8.0 / 1024.0);
    for (dtype, share, is_allowed) in [
        (Dtype::E4m3, 0.95, true),
        (Dtype::E4m3, 1.05, false),
        (Dtype::Mxfp8, 0.2, false),
        (Dtype::F16, 0.01, false),
    ] {
        assert_eq!(passes(&problem, dtype, &|s| s.lse[0] -= share * cut), is_allowed);
        assert_eq!(passes(&problem, dtype, &|s| s.max_logit[0] -= share * cut), is_allowed);
    }
    // So many keys that the noise of rounding their weights is far below the cut.
    let long = Problem::new([ones(), many(), many()], Mask::None);
    assert!(!passes(&long, Dtype::E4m3, &|s| s.out[0] -= cut));
}
