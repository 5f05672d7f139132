//! Runs a `Problem` through the public API.

use std::sync::Arc;

use attn::cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits};
use attn::signature::{Reads, Writes};
use attn::{Element, Error, ErrorKind, Kernel, Mask, View, ViewMut, attention_kernel, bf16, f16};
use attn_runtime::reference::{Problem, Solution, Tensor, round_to};
use attn_sim::Machine;
use attn_sim::testing::Outcome;
use attn_spec::Config;

#[attention_kernel(variant = "every")]
pub(crate) struct Every;

const GPUS: [&str; 4] = ["a100", "l4", "h100", "rtx5090"];

pub(crate) trait Half: Element + DeviceRepr + ValidAsZeroBits + Into<f64> + Default {
    fn of(value: f64) -> Self;
}

impl Half for f16 {
    fn of(value: f64) -> Self {
        Self::from_f64(value)
    }
}

impl Half for bf16 {
    fn of(value: f64) -> Self {
        Self::from_f64(value)
    }
}

/// The order of batch, sequence and heads in memory from the inside out, and the padding after each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Storage {
    pub(crate) order: [usize; 3],
    pub(crate) padding: [usize; 3],
}

impl Storage {
    pub(crate) const BSHD: Self = Self { order: [2, 1, 0], padding: [0; 3] };

    /// The strides, and the length of the buffer.
    fn lay_out(self, shape: [usize; 4]) -> ([usize; 4], usize) {
        let (mut strides, mut extent) = ([1; 4], shape[3]);
        for (axis, padding) in self.order.into_iter().zip(self.padding) {
            strides[axis] = extent + padding;
            extent = strides[axis] * shape[axis].max(1);
        }
        (strides, extent)
    }
}

fn offsets(shape: [usize; 4], strides: [usize; 4]) -> impl Iterator<Item = usize> {
    Tensor::from_fn(shape, |index| {
        index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>() as f64
    })
    .values
    .into_iter()
    .map(|offset| offset as usize)
}

pub(crate) struct Rig {
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) kernel: Kernel<Every>,
}

impl Rig {
    pub(crate) fn new(ordinal: usize) -> Self {
        let context = attn::context(ordinal).unwrap();
        Self { stream: context.default_stream(), kernel: Every::load(&context).unwrap() }
    }

    /// A buffer with NaN wherever the tensor is not.
    fn upload<T: Half>(&self, tensor: &Tensor, storage: Storage) -> (CudaSlice<T>, [usize; 4]) {
        let (strides, len) = storage.lay_out(tensor.shape);
        let mut stored = vec![T::of(f64::NAN); len];
        offsets(tensor.shape, strides)
            .zip(&tensor.values)
            .for_each(|(offset, &value)| stored[offset] = T::of(value));
        (self.stream.clone_htod(&stored).unwrap(), strides)
    }

    pub(crate) fn solve(&self, problem: &Problem) -> Solution {
        self.solve_stored::<f16>(problem, [Storage::BSHD; 4])
    }

    /// Also checks that nothing between the output's rows is written.
    pub(crate) fn solve_stored<T: Half>(&self, problem: &Problem, storage: [Storage; 4]) -> Solution
    where
        Every: Reads<T> + Writes<T>,
    {
        let tensors = [&problem.q, &problem.k, &problem.v];
        let inputs = [0, 1, 2].map(|i| self.upload::<T>(tensors[i], storage[i]));
        let [q, k, v] =
            [0, 1, 2].map(|i| View::strided(&inputs[i].0, tensors[i].shape, inputs[i].1).unwrap());
        let shape @ [batch, q_len, heads, _] = problem.q.shape;
        let (mut out, strides) =
            self.upload::<T>(&Tensor::from_fn(shape, |_| f64::INFINITY), storage[3]);
        let mut lse = self.stream.clone_htod(&vec![f32::NAN; batch * heads * q_len + 1]).unwrap();

        let call = self.kernel.call(q, k, v).mask(problem.mask).lse(&mut lse);
        let call = match problem.scale {
            Some(scale) => call.scale(scale),
            None => call,
        };
        call.launch(&self.stream, ViewMut::strided(&mut out, shape, strides).unwrap()).unwrap();

        let mut stored = self.download(&out);
        let out = offsets(shape, strides)
            .map(|offset| std::mem::replace(&mut stored[offset], f64::NAN))
            .collect();
        let mut lse = self.download(&lse);
        assert!(stored.iter().chain(&lse.pop()).all(|value| value.is_nan()), "padding was written");
        Solution { out, lse, ..Solution::default() }
    }

    pub(crate) fn download<T: DeviceRepr + Into<f64>>(&self, buffer: &CudaSlice<T>) -> Vec<f64> {
        download(&self.stream, buffer)
    }
}

pub(crate) fn on(gpu: &str, body: impl FnOnce(Rig)) -> Option<Outcome> {
    Machine::with(gpu).run_test(|| body(Rig::new(0)))
}

pub(crate) fn on_each_gpu(body: impl Fn(Rig)) {
    GPUS.iter().for_each(|gpu| drop(on(gpu, &body)));
}

/// Q is 0 and every element of V's row j is j + 1, so an output is the mean position of the visible keys.
pub(crate) fn ramp(q_len: usize, kv_len: usize, head_dim: usize, mask: Mask) -> Problem {
    let zeros = |len| Tensor::from_fn([1, len, 1, head_dim], |_| 0.0);
    let v = Tensor::from_fn([1, kv_len, 1, head_dim], |[_, key, ..]| key as f64 + 1.0);
    Problem::new([zeros(q_len), zeros(kv_len), v], mask)
}

/// Gaussian values that `T` holds exactly. `shape` is batch, queries, keys, heads, KV heads and head dim.
pub(crate) fn gaussian<T: Half>(shape: [usize; 6], mask: Mask, seed: u64) -> Problem {
    let [batch, q_len, kv_len, heads, kv_heads, dim] = shape;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut draw = |len, heads| {
        Tensor::from_fn([batch, len, heads, dim], |_| {
            round_to(T::DTYPE, attn_runtime::reference::gaussian(|| random.f64()))
        })
    };
    Problem::new([draw(q_len, heads), draw(kv_len, kv_heads), draw(kv_len, kv_heads)], mask)
}

/// The one value of each output row, which must be the same across the head dim.
pub(crate) fn rows(out: &[f64], head_dim: usize) -> Vec<f64> {
    out.chunks(head_dim)
        .inspect(|row| assert!(row.iter().all(|value| *value == row[0]), "{row:?}"))
        .map(|row| row[0])
        .collect()
}

pub(crate) fn download<T: DeviceRepr + Into<f64>>(
    stream: &Arc<CudaStream>,
    buffer: &CudaSlice<T>,
) -> Vec<f64> {
    stream.clone_dtoh(buffer).unwrap().into_iter().map(Into::into).collect()
}

/// Holds `got` to the bounds of a tensor-core kernel in `T`.
pub(crate) fn check<T: Half>(problem: &Problem, got: &Solution) -> Result<f64, String> {
    problem.check(&Config::new(T::DTYPE, (problem.q.shape[3] as u32).into()), got)
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("this should be refused");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
