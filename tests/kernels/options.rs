//! The options of the scores, merging, and the last resort.

use attn::{ErrorKind, Mask, View, ViewMut, attention_kernel, f16};
use attn_runtime::reference::{Problem, Solution, Tensor};
use attn_runtime::request::Dropout;

use crate::harness::{Every, assert_refused, check, download, gaussian, on_each_gpu, ramp, rows};
use crate::packed::{Server, serve};

#[attention_kernel(variant = "options")]
struct Everything;

#[attention_kernel(variant = "last_resort")]
struct LastResort;

fn with_every_option(problem: Problem) -> Problem {
    let ([_, q_len, heads, _], kv_len) = (problem.q.shape, problem.k.shape[1]);
    Problem {
        mask: Mask::Window,
        window: [Some(20), Some(2)],
        scale: Some(0.2),
        softcap: Some(5.0),
        slopes: Some(vec![0.1; heads]),
        bias: Some(Tensor::from_fn([1, q_len, 1, kv_len], |[_, query, _, key]| {
            ((query * key) % 5) as f64 / 4.0
        })),
        sinks: Some(vec![1.0; heads]),
        dropout: Some(Dropout { probability: 0.25, seed: 1, offset: 0 }),
        d_out: Some(problem.q.clone()),
        ..problem
    }
}

/// Forward and backward, for a problem that has every option.
fn solve(server: &Server, problem: &Problem) -> Solution {
    solve_with(server, problem, false)
}

/// A bias that `is_expanded` is its first head, with a stride of 0 over all the heads.
fn solve_with(server: &Server, problem: &Problem, is_expanded: bool) -> Solution {
    let (kernel, stream) = (server.kernel::<Everything>(), &server.stream);
    let halves = |tensor: &Tensor| {
        server.upload(&tensor.values.iter().map(|&x| f16::from_f64(x)).collect::<Vec<_>>())
    };
    let (bias, d_out) = (problem.bias.as_ref().unwrap(), problem.d_out.as_ref().unwrap());
    let tensors = [&problem.q, &problem.k, &problem.v, bias, d_out];
    let memory = tensors.map(halves);
    let [q, k, v, bias, d_out] =
        [0, 1, 2, 3, 4].map(|i| View::bshd(&memory[i], tensors[i].shape).unwrap());
    let bias_shape @ [_, queries, own_heads, keys] = bias.shape();
    let (expanded, strides) = ([1, queries, q.shape()[2], keys], [0, own_heads * keys, 0, 1]);
    let bias =
        if is_expanded { View::strided(&memory[3], expanded, strides).unwrap() } else { bias };
    let [slopes, sinks] =
        [&problem.slopes, &problem.sinks].map(|values| server.upload(values.as_ref().unwrap()));
    let Dropout { probability, seed, offset } = problem.dropout.unwrap();
    let call = || {
        (kernel
            .call(q, k, v)
            .scale(problem.scale.unwrap())
            .window(problem.window[0], problem.window[1]))
        .softcap(problem.softcap.unwrap())
        .alibi(&slopes)
        .bias(bias)
        .sinks(&sinks)
        .dropout(probability, seed, offset)
    };

    let [mut out, mut dq, mut dk, mut dv, mut d_bias] =
        [0, 0, 1, 2, 3].map(|i| server.upload(&vec![f16::NAN; memory[i].len()]));
    let [mut lse, mut max_logit, mut d_sinks] =
        [out.len() / 64, sinks.len(), sinks.len()].map(|len| server.upload(&vec![f32::NAN; len]));
    call()
        .lse(&mut lse)
        .max_logit(&mut max_logit)
        .launch(stream, ViewMut::bshd(&mut out, q.shape()).unwrap())
        .unwrap();
    let backward = call()
        .backward(View::bshd(&out, q.shape()).unwrap(), &lse, d_out)
        .d_sinks(&mut d_sinks)
        .d_bias(ViewMut::bshd(&mut d_bias, bias_shape).unwrap());
    let mut workspace = stream.alloc_zeros(backward.workspace_bytes().unwrap()).unwrap();
    let [to_q, to_k, to_v] = [(&mut dq, q), (&mut dk, k), (&mut dv, v)]
        .map(|(to, of)| ViewMut::bshd(to, of.shape()).unwrap());
    backward.workspace(&mut workspace).launch(stream, to_q, to_k, to_v).unwrap();

    let ([out, dq, dk, dv, d_bias], [lse, max_logit, d_sinks]) = (
        [out, dq, dk, dv, d_bias].map(|x| download(stream, &x)),
        [lse, max_logit, d_sinks].map(|x| download(stream, &x)),
    );
    Solution { out, lse, max_logit, dq, dk, dv, d_sinks, d_bias }
}

/// What the reference needs to know of that kernel.
fn config() -> attn_spec::Config {
    attn_spec::Config {
        softcap: true,
        max_logit: true,
        softmax: attn::Softmax::Learnable,
        bias_grad: true,
        ..attn_spec::Config::new(attn::Dtype::F16, 64.into())
    }
}

#[test]
fn every_option_changes_the_output_and_the_gradients_as_it_does_the_reference() {
    serve("l4", |server| {
        let base = with_every_option(gaussian::<f16>([1, 40, 50, 2, 1, 64], Mask::None, 1));
        let changes: [fn(&mut Problem); 11] = [
            |_| {},
            |problem| problem.window[0] = Some(19),
            |problem| problem.window[1] = Some(3),
            |problem| problem.scale = Some(0.25),
            |problem| problem.softcap = Some(3.0),
            |problem| problem.slopes = Some(vec![0.1, 0.2]),
            |problem| problem.bias.as_mut().unwrap().values[7] = 3.0,
            |problem| problem.sinks = Some(vec![1.0, f32::NEG_INFINITY]),
            |problem| problem.dropout.as_mut().unwrap().probability = 0.0,
            |problem| problem.dropout.as_mut().unwrap().seed = 1 << 40,
            |problem| problem.dropout.as_mut().unwrap().offset = 1,
        ];
        let solutions = changes.map(|change| {
            let mut problem = base.clone();
            change(&mut problem);
            let got = solve(&server, &problem);
            problem.check(&config(), &got).unwrap();
            got
        });
        assert!(
            solutions[1..]
                .iter()
                .all(|other| other.out != solutions[0].out && other.dk != solutions[0].dk)
        );
    });
}

#[test]
fn an_expanded_bias_gets_a_gradient_for_each_copy_or_their_sum() {
    serve("l4", |server| {
        let mut problem = with_every_option(gaussian::<f16>([1, 9, 11, 2, 1, 64], Mask::None, 4));
        let one = problem.bias.take().unwrap();
        for heads in [1, 2] {
            let copy = |[b, query, _, key]: [usize; 4]| one.row(b, query, 0)[key];
            problem.bias = Some(Tensor::from_fn([1, 9, heads, 11], copy));
            problem.check(&config(), &solve_with(&server, &problem, true)).unwrap();
        }
    });
}

#[test]
fn a_softcap_does_not_uncover_a_hidden_key() {
    serve("l4", |server| {
        let mut problem = with_every_option(ramp(2, 2, 64, Mask::None));
        (problem.window, problem.softcap) = ([None, Some(0)], Some(1.0));
        problem.sinks = Some(vec![f32::NEG_INFINITY]);
        problem.dropout.as_mut().unwrap().probability = 0.0;
        assert_eq!(rows(&solve(&server, &problem).out, 64)[0], 1.0);
    });
}

#[test]
fn rows_without_keys_and_keys_without_rows_have_gradients_of_zero_and_huge_scores_finite_ones() {
    serve("l4", |server| {
        let mut problem = with_every_option(gaussian::<f16>([1, 9, 5, 1, 1, 64], Mask::None, 2));
        (problem.window, problem.sinks) = ([None, Some(0)], Some(vec![f32::NEG_INFINITY]));
        problem.bias =
            Some(Tensor::from_fn(
                [1, 1, 1, 5],
                |[.., key]| if key == 3 { f64::NEG_INFINITY } else { 0.0 },
            ));
        let got = solve(&server, &problem);
        let is_zero = |values: &[f64]| values.iter().all(|&value| value == 0.0);
        assert!(
            is_zero(&got.dq[..4 * 64])
                && is_zero(&got.dk[3 * 64..4 * 64])
                && is_zero(&got.dv[3 * 64..4 * 64])
        );
        assert!(is_zero(&got.d_sinks) && !is_zero(&got.dq));

        (problem.softcap, problem.scale) = (Some(1e12), Some(1e9));
        problem.d_out.as_mut().unwrap().values.fill(0.0);
        let got = solve(&server, &problem);
        assert!([got.dq, got.dk, got.dv].iter().all(|gradient| is_zero(gradient)));
    });
}

#[test]
fn merging_two_passes_equals_one_and_ignores_a_pass_without_keys() {
    on_each_gpu(|rig| {
        let whole = gaussian::<f16>([2, 3, 256, 2, 2, 64], Mask::None, 3);
        let upload = |values: &[f64]| {
            rig.stream
                .clone_htod(&values.iter().map(|&x| f16::from_f64(x)).collect::<Vec<_>>())
                .unwrap()
        };
        let part = |keys: std::ops::Range<usize>| {
            let cut = |tensor: &Tensor| {
                Tensor::from_fn([2, keys.len(), 2, 64], |[b, s, h, d]| {
                    tensor.row(b, keys.start + s, h)[d]
                })
            };
            let mut got =
                rig.solve(&Problem { k: cut(&whole.k), v: cut(&whole.v), ..whole.clone() });
            if keys.is_empty() {
                got.out.fill(f64::NAN);
            }
            (
                upload(&got.out),
                rig.stream
                    .clone_htod(&got.lse.iter().map(|&x| x as f32).collect::<Vec<_>>())
                    .unwrap(),
            )
        };
        for cut in [192, 0] {
            let ([first, second], (mut out, mut lse)) =
                ([part(0..cut), part(cut..256)], part(0..0));
            let view = |memory| View::bshd(memory, whole.q.shape).unwrap();
            (rig.kernel
                .merge((view(&first.0), &first.1), (view(&second.0), &second.1))
                .lse(&mut lse))
            .launch(&rig.stream, ViewMut::bshd(&mut out, whole.q.shape).unwrap())
            .unwrap();
            check::<f16>(
                &whole,
                &Solution {
                    out: rig.download(&out),
                    lse: rig.download(&lse),
                    ..Solution::default()
                },
            )
            .unwrap();
        }
    });
}

#[test]
fn a_merge_of_parts_that_disagree_is_refused() {
    serve("l4", |server| {
        let (x, mut out, lse) = (
            server.upload(&[f16::ZERO; 128]),
            server.upload(&[f16::ZERO; 128]),
            server.upload(&[0.0]),
        );
        let kernel = server.kernel::<Every>();
        let mut merge = |first, second| {
            let part = |shape| (View::bshd(&x, shape).unwrap(), &lse);
            kernel
                .merge(part(first), part(second))
                .launch(&server.stream, ViewMut::bshd(&mut out, first).unwrap())
        };
        assert_refused(
            merge([1, 1, 1, 64], [1, 1, 1, 128]),
            ErrorKind::InvalidArgument,
            "must agree",
        );
        assert_refused(
            merge([1, 2, 1, 64], [1, 2, 1, 64]),
            ErrorKind::InvalidArgument,
            "an lse has 1 elements",
        );
        assert_refused(merge([1, 1, 1, 32], [1, 1, 1, 32]), ErrorKind::NotBuilt, "head_dim: 32");
    });
}

#[test]
fn the_portable_fallback_takes_a_misaligned_call_and_no_other() {
    let outcome = serve("l4", |server| {
        let values: Vec<f16> = (0..400).map(|i| f16::from_f32((i / 68 + 1) as f32)).collect();
        let (memory, zeros) = (server.upload(&values), server.upload(&[f16::ZERO; 80]));
        for (start, stride, mean) in [(1, 68, 2.0), (0, 0, 1.0)] {
            let (q, v, mut out) =
                (zeros.slice(start..), memory.slice(start..), server.upload(&[f16::NAN; 64]));
            let (q, v) = (
                View::bshd(&q, [1, 1, 1, 64]).unwrap(),
                View::strided(&v, [1, 3, 1, 64], [0, stride, 0, 1]).unwrap(),
            );
            server
                .kernel::<LastResort>()
                .call(q, v, v)
                .launch(&server.stream, ViewMut::bshd(&mut out, q.shape()).unwrap())
                .unwrap();
            assert_eq!(download(&server.stream, &out), [mean; 64]);
        }
    });
    let launches = outcome.map(|outcome| {
        outcome.stats.kernels.into_values().map(|kernel| kernel.launches).collect::<Vec<_>>()
    });
    launches.inspect(|launches| assert_eq!(launches, &[1, 1]));
}
