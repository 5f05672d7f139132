//! Gradients through candle's own `backward`.

use attn::{ErrorKind, Mask, attention_kernel};
use attn_candle::{Kernel, Varlen, flash_attn};
use attn_runtime::reference::{self, Problem};
use attn_runtime::request::Dropout;
use candle_core::{DType, Device, Tensor};

use crate::harness::*;

#[attention_kernel(variant = "training")]
struct Training;

#[attention_kernel(variant = "widest")]
struct Widest;

#[attention_kernel(variant = "sinks")]
struct Sinks;

#[attention_kernel(variant = "precise")]
struct Precise;

#[attention_kernel(variant = "plain", mask = none)]
struct ForwardOnly;

#[test]
fn annotated_and_flash_calls_give_the_references_gradients() {
    let (device, problem) = (gpu(), dense(Mask::Causal));
    let inputs = qkv(&problem, &device).map(variable);
    let [q, k, v] = &inputs;
    check_gradients(
        &problem,
        &Kernel::<Training>::load(&device).unwrap().call(q, k, v).run().unwrap(),
        &inputs,
    );
    check_gradients(&problem, &flash_attn(q, k, v, 0.125, true).unwrap(), &inputs);
}

#[test]
fn the_widest_heads_get_their_gradients_in_five_products() {
    let tensors =
        [draw([1, 37, HEADS, 512], 1), draw([1, 70, 2, 512], 2), draw([1, 70, 2, 512], 3)];
    let (device, problem) = (gpu(), Problem::new(tensors, Mask::None));
    let inputs = qkv(&problem, &device).map(variable);
    let [q, k, v] = &inputs;
    let out = Kernel::<Widest>::load(&device).unwrap().call(q, k, v).run().unwrap();
    check_gradients(&problem, &out, &inputs);
}

#[test]
fn sinks_and_a_bias_get_gradients_under_the_forward_passes_dropout() {
    let (device, bias, sinks) = (gpu(), draw([1, 37, 1, 70], 5), [0.5, -1.0, 3.0, 2.0]);
    let dropout = Some(Dropout { probability: 0.25, seed: 3, offset: 4 });
    let problem = Problem {
        sinks: Some(sinks.into()),
        bias: Some(bias.clone()),
        dropout,
        ..packed(Mask::None)
    };
    let ([q, k, v], [q_starts, kv_starts]) = (qkv(&problem, &device), starts(&problem, &device));
    let (bias, sinks) = (
        upload(&bias.values, &[1, 1, 37, 70], DType::F16, &device),
        Tensor::new(&sinks, &device).unwrap(),
    );
    let kernel = Kernel::<Sinks>::load(&device).unwrap();
    let run = |[q, k, v, sinks, bias]: &[Tensor; 5]| {
        let state = Tensor::new(&[1i64, 3], &device).unwrap();
        let call = kernel.call(q, k, v).varlen(Varlen::new(&q_starts, &kv_starts));
        let out = call.sinks(sinks).bias(bias).dropout(0.25, 2, 1).dropout_state(&state).run();
        // The next step's, which this backward pass must not see.
        state.slice_set(&Tensor::new(&[7i64, 7], &device).unwrap(), 0, 0).unwrap();
        out.unwrap()
    };
    let constants = [q, k, v, sinks, bias];
    let inputs = constants.clone().map(variable);
    let out = run(&inputs);
    check_gradients(&problem, &out, &inputs);

    for lone in [0, 3, 4] {
        let mut with_one_variable = constants.clone();
        with_one_variable[lone] = inputs[lone].clone();
        let gradient = |out: &Tensor| download(out.backward().unwrap().get(&inputs[lone]).unwrap());
        assert_eq!(gradient(&run(&with_one_variable)), gradient(&out), "input {lone}");
    }
}

#[test]
fn f32_gradients_flow_through_a_merge_and_the_log_sum_exp() {
    let (device, bias) = (gpu(), draw([1, 1, 1, 70], 5));
    let whole = Problem { bias: Some(bias.clone()), ..dense(Mask::None) };
    let upload = |host: &reference::Tensor| upload(&host.values, &host.shape, DType::F32, &device);
    // Each half of the keys is a variable of its own.
    let half = |host: &reference::Tensor, first: usize| {
        let shape = [2, 35, 2, 64];
        reference::Tensor::from_fn(shape, |[b, s, h, d]| host.row(b, first + s, h)[d])
    };
    let q = variable(upload(&whole.q));
    let [k, v] =
        [&whole.k, &whole.v].map(|all| [0, 35].map(|first| variable(upload(&half(all, first)))));
    let (kernel, bias) = (Kernel::<Precise>::load(&device).unwrap(), upload(&bias));
    let part = |i: usize, bias: &Tensor| {
        let call = kernel.call(&q, &k[i], &v[i]).bias(&bias.narrow(3, 35 * i, 35).unwrap());
        call.deterministic(i == 0).run_with_lse().unwrap()
    };
    let (first, second) = (part(0, &bias), part(1, &bias));
    let (out, lse) = kernel.merge((&first.0, &first.1), (&second.0, &second.1)).unwrap();

    let (d_out, d_lse) = (draw(whole.q.shape, 7), draw([2, HEADS, 37, 1], 8));
    let of_out = (&out * upload(&d_out)).unwrap();
    let of_lse = (&lse * upload(&d_lse).squeeze(3).unwrap()).unwrap();
    let d_lse = Some(d_lse.values.iter().map(|&x| x as f32).collect());
    let zeros = reference::Tensor::from_fn(whole.q.shape, |_| 0.0);
    for (loss, d_out, d_lse) in [(of_lse, zeros, d_lse), (of_out, d_out, None)] {
        let exact = Problem { d_out: Some(d_out), d_lse, ..whole.clone() }.solve();
        let gradients = loss.backward().unwrap();
        let assert_near = |of: &Tensor, exact: &[f64]| {
            let got = download(gradients.get(of).unwrap());
            let worst = got.iter().zip(exact).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp);
            assert!(got.len() == exact.len() && worst.unwrap() < 1e-5, "{worst:?}");
        };
        assert_near(&q, &exact.dq);
        for (halves, values) in [(&k, exact.dk), (&v, exact.dv)] {
            let exact = reference::Tensor { shape: whole.k.shape, values };
            (0..2).for_each(|i| assert_near(&halves[i], &half(&exact, 35 * i).values));
        }
    }

    let (learned, _) = part(0, &variable(bias.clone()));
    fails(learned.backward(), ErrorKind::NotBuilt, "bias_grad: true");
}

#[test]
fn without_a_backward_kernel_the_forward_runs_and_the_gradient_says_what_to_build() {
    let (device, problem): (Device, _) = (gpu(), dense(Mask::None));
    let [q, k, v] = qkv(&problem, &device).map(variable);
    let kernel = Kernel::<ForwardOnly>::load(&device).unwrap();
    let (out, lse) = kernel.call(&q, &k, &v).run_with_lse().unwrap();
    fails(out.backward(), ErrorKind::NotBuilt, "backward: true");
    fails(
        flash_attn(&q, &k, &v, 0.125, false).unwrap().backward(),
        ErrorKind::NotBuilt,
        "head_dim: 64, backward: true }",
    );
    let (merged, _) = kernel.merge((&out, &lse), (&out, &lse)).unwrap();
    fails(merged.backward(), ErrorKind::NotBuilt, "backward: true");
    check(&problem, Ok(out));
}
