//! Problems of the f64 reference, as candle tensors. None of this runs a kernel of candle's.

use attn::{Dtype, ErrorKind, Mask};
use attn_runtime::reference::{self, Problem, Solution, gaussian, round_to};
use attn_spec::Config;
use candle_core::{DType, Device, Result, Tensor, Var};

pub(crate) const HEADS: usize = 4;

pub(crate) fn gpu() -> Device {
    Device::new_cuda(0).unwrap()
}

/// Values that f16 holds exactly.
pub(crate) fn draw(shape: [usize; 4], seed: u64) -> reference::Tensor {
    // The streams of neighbouring seeds are correlated.
    let mut random = fastrand::Rng::with_seed(seed).fork();
    reference::Tensor::from_fn(shape, |_| round_to(Dtype::F16, gaussian(|| random.f64())))
}

pub(crate) fn dense(mask: Mask) -> Problem {
    Problem::new(
        [draw([2, 37, HEADS, 64], 1), draw([2, 70, 2, 64], 2), draw([2, 70, 2, 64], 3)],
        mask,
    )
}

pub(crate) fn packed(mask: Mask) -> Problem {
    Problem { lengths: Some(vec![[5, 70], [37, 41]]), ..dense(mask) }
}

pub(crate) fn upload(values: &[f64], dims: &[usize], dtype: DType, device: &Device) -> Tensor {
    Tensor::from_slice(values, dims, &Device::Cpu)
        .and_then(|t| t.to_dtype(dtype)?.to_device(device))
        .unwrap()
}

/// As f16. `side` is 0 for a tensor with a row for each query, and 1 for one with a row for each key.
pub(crate) fn tensor(
    problem: &Problem,
    host: &reference::Tensor,
    side: usize,
    device: &Device,
) -> Tensor {
    let Some(lengths) = &problem.lengths else {
        return upload(&host.values, &host.shape, DType::F16, device);
    };
    let [_, tokens, heads, dim] = host.shape;
    let sequences = host.values.chunks(tokens * heads * dim).zip(lengths);
    let values: Vec<f64> =
        sequences.flat_map(|(all, lens)| all[..lens[side] * heads * dim].to_vec()).collect();
    upload(&values, &[values.len() / (heads * dim), heads, dim], DType::F16, device)
}

pub(crate) fn qkv(problem: &Problem, device: &Device) -> [Tensor; 3] {
    [(&problem.q, 0), (&problem.k, 1), (&problem.v, 1)]
        .map(|(host, side)| tensor(problem, host, side, device))
}

/// The cumulative lengths of the queries and of the keys.
pub(crate) fn starts(problem: &Problem, device: &Device) -> [Tensor; 2] {
    [0, 1].map(|side| {
        let ends =
            (0..=2).map(|end| (0..end).map(|i| problem.lengths_of(i)[side] as u32).sum::<u32>());
        Tensor::from_iter(ends, device).unwrap()
    })
}

/// The keys and values of a [`packed`] problem in pages of 16, in reverse order, and their block table.
pub(crate) fn pages(problem: &Problem, device: &Device) -> [Tensor; 3] {
    let paged = |host: &reference::Tensor| {
        let cache = reference::Tensor::from_fn([10, 16, 2, 64], |[page, slot, head, i]| {
            host.row((9 - page) / 5, (9 - page) % 5 * 16 + slot, head)[i]
        });
        upload(&cache.values, &cache.shape, DType::F16, device)
    };
    [
        paged(&problem.k),
        paged(&problem.v),
        Tensor::from_vec((0..10).rev().collect::<Vec<i32>>(), (2, 5), device).unwrap(),
    ]
}

pub(crate) fn download(tensor: &Tensor) -> Vec<f64> {
    tensor
        .to_device(&Device::Cpu)
        .and_then(|t| t.to_dtype(DType::F64)?.flatten_all()?.to_vec1())
        .unwrap()
}

/// Requires `got` to be within the bound of an f16 kernel. Without an LSE, that is not checked.
#[track_caller]
pub(crate) fn check_all(problem: &Problem, mut got: Solution) {
    let mut config = Config::new(Dtype::F16, 64.into());
    (config.softcap, config.max_logit) = (problem.softcap.is_some(), !got.max_logit.is_empty());
    if !got.d_sinks.is_empty() {
        config.softmax = attn::Softmax::Learnable;
    }
    config.bias_grad = !got.d_bias.is_empty();
    if got.lse.is_empty() {
        got.lse = problem.solve().lse;
    }
    problem.check(&config, &got).unwrap();
}

#[track_caller]
pub(crate) fn check(problem: &Problem, out: Result<Tensor>) {
    check_all(problem, Solution { out: download(&out.unwrap()), ..Solution::default() });
}

pub(crate) fn variable(tensor: Tensor) -> Tensor {
    Var::from_tensor(&tensor).unwrap().into_inner()
}

/// Checks `out`, and the gradients of its product with `d_out` for Q, K, V, and then any sinks and any bias of one head.
#[track_caller]
pub(crate) fn check_gradients(problem: &Problem, out: &Tensor, inputs: &[Tensor]) {
    let d_out = draw(problem.q.shape, 7);
    let gradients = (out * tensor(problem, &d_out, 0, out.device())).unwrap().backward().unwrap();
    let [dq, dk, dv, d_sinks, d_bias] = [0, 1, 2, 3, 4]
        .map(|i| inputs.get(i).map_or(vec![], |x| download(gradients.get(x).unwrap())));
    let got = Solution { out: download(out), dq, dk, dv, d_sinks, d_bias, ..Solution::default() };
    check_all(&Problem { d_out: Some(d_out), ..problem.clone() }, got);
}

#[track_caller]
pub(crate) fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(attn_candle::cause(&error).map(attn::Error::kind), Some(kind), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}
