//! Calls that are written out as tensors, and run by `attn run`.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::fs;
use std::process::Command;

use attn_runtime::{F8E4M3, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::{Finish, Scratch};

/// A scratch folder whose one variant has these keys.
pub(crate) fn of_variant(keys: &str) -> Scratch {
    Scratch::new(&format!("version: 1\nvariants:\n  one: {{ {keys} }}\n"))
}

/// The values of one tensor in a file, which must be f32 or 16-bit.
pub(crate) fn values(file: &[u8], name: &str) -> Vec<f64> {
    let tensors = SafeTensors::deserialize(file).unwrap();
    let tensor = tensors.tensor(name).unwrap();
    let halves = tensor.data().as_chunks().0.iter();
    match tensor.dtype() {
        Dtype::F16 => halves.map(|&x| f16::from_le_bytes(x).into()).collect(),
        Dtype::BF16 => halves.map(|&x| bf16::from_le_bytes(x).into()).collect(),
        _ => tensor.data().as_chunks().0.iter().map(|&x| f32::from_le_bytes(x).into()).collect(),
    }
}

/// norm(error) / norm(exact).
pub(crate) fn relative_error(got: &[f64], exact: &[f64]) -> f64 {
    assert_eq!(got.len(), exact.len());
    let errors: f64 = got.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
    (errors / exact.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

/// Seeded Gaussian values, for [`Input::with`].
pub(crate) fn gaussians(seed: u64) -> impl FnMut(usize) -> f64 {
    // The streams of neighbouring seeds are correlated, and a V that follows K makes an error look small.
    let mut random = fastrand::Rng::with_seed(seed).fork();
    move |_| attn_runtime::reference::gaussian(|| random.f64())
}

/// The input of one call.
#[derive(Clone, Default)]
pub(crate) struct Input {
    tensors: Vec<(&'static str, Dtype, Vec<usize>, Vec<u8>)>,
    metadata: Vec<(String, String)>,
}

impl Input {
    /// Sets a tensor, from the value at each flat index.
    pub(crate) fn with(
        mut self,
        name: &'static str,
        dtype: Dtype,
        shape: &[usize],
        value: impl FnMut(usize) -> f64,
    ) -> Self {
        let encode = |x: f64| -> Vec<u8> {
            match dtype {
                Dtype::F16 => f16::from_f64(x).to_le_bytes().into(),
                Dtype::BF16 => bf16::from_f64(x).to_le_bytes().into(),
                Dtype::F8_E4M3 => vec![F8E4M3::from_f64(x).to_bits()],
                Dtype::U8 => vec![x as u8],
                Dtype::I32 => (x as i32).to_le_bytes().into(),
                Dtype::I64 => (x as i64).to_le_bytes().into(),
                _ => (x as f32).to_le_bytes().into(),
            }
        };
        let bytes = (0..shape.iter().product()).map(value).flat_map(encode).collect();
        self.tensors.retain(|tensor| tensor.0 != name);
        self.tensors.push((name, dtype, shape.into(), bytes));
        self
    }

    pub(crate) fn with_starts(self, name: &'static str, starts: &[i32]) -> Self {
        self.with(name, Dtype::I32, &[starts.len()], |index| starts[index].into())
    }

    pub(crate) fn with_option(mut self, name: &str, value: &str) -> Self {
        self.metadata.push((name.into(), value.into()));
        self
    }

    pub(crate) fn file(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, dtype, shape, bytes)| {
            (*name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, Some(self.metadata.iter().cloned().collect())).unwrap()
    }

    /// The command that runs it on `gpu`, and writes the file `got`.
    pub(crate) fn command(&self, scratch: &Scratch, gpu: &str) -> Command {
        scratch.write("in", self.file());
        scratch.attn(&format!("sim --gpu {gpu} -- attn run in --out got"))
    }

    /// Runs it with a variant that has `keys`, and gives each result by its name.
    #[track_caller]
    pub(crate) fn run(&self, keys: &str, gpu: &str) -> impl Fn(&str) -> Vec<f64> + use<> {
        let scratch = of_variant(keys);
        let done = self.command(&scratch, gpu).exits(0);
        assert!(!done.err.contains("NaN"), "{}", done.err);
        let file = fs::read(scratch.path("got")).unwrap();
        move |name| values(&file, name)
    }
}
