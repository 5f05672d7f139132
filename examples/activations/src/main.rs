//! Runs a kernel on Q, K and V recorded inside SmolLM2-135M-Instruct (Hugging Face, Apache-2.0), and
//! compares the result with PyTorch's in float64.

use std::error::Error;
use std::fs;

use attn::{View, ViewMut, attention_kernel, bf16};
use safetensors::SafeTensors;

#[attention_kernel(variant = "prefill", dtype = bf16, head_dim = 128, mask = causal)]
struct Prefill;

const CASE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/cases/dense/bf16_d128_causal_gqa");

fn main() -> Result<(), Box<dyn Error>> {
    let context = attn::context(0)?;
    let stream = context.default_stream();
    let prefill = Prefill::load(&context)?;

    let input = fs::read(format!("{CASE}/input.safetensors"))?;
    let input = SafeTensors::deserialize(&input)?;
    let upload = |name: &str| -> Result<_, Box<dyn Error>> {
        let tensor = input.tensor(name)?;
        let values: Vec<bf16> =
            tensor.data().as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x)).collect();
        Ok((stream.clone_htod(&values)?, <[usize; 4]>::try_from(tensor.shape())?))
    };
    let ((q, q_shape), (k, k_shape), (v, v_shape)) = (upload("q")?, upload("k")?, upload("v")?);
    let [batch, tokens, heads, _] = q_shape;
    let mut out = stream.alloc_zeros::<bf16>(q.len())?;
    let mut lse = stream.alloc_zeros::<f32>(batch * heads * tokens)?;

    prefill
        .call(View::bshd(&q, q_shape)?, View::bshd(&k, k_shape)?, View::bshd(&v, v_shape)?)
        .lse(&mut lse)
        .launch(&stream, ViewMut::bshd(&mut out, q_shape)?)?;

    println!("device: {}", context.name()?);
    println!(
        "call:   causal attention on SmolLM2's activations, q {q_shape:?}, k and v {k_shape:?}"
    );
    let expected = fs::read(format!("{CASE}/expected.safetensors"))?;
    let expected = SafeTensors::deserialize(&expected)?;
    let out = stream.clone_dtoh(&out)?.into_iter().map(f32::from).collect();
    for (name, got) in [("out", out), ("lse", stream.clone_dtoh(&lse)?)] {
        let error = relative_error(&got, expected.tensor(name)?.data());
        println!("{name}:    relative error {error:.1e} against the recorded answer");
        if error.is_nan() || error > bf16::EPSILON.to_f32() {
            return Err(format!("{name} is off by more than one bf16 ulp").into());
        }
    }
    Ok(())
}

/// norm(got - expected) / norm(expected), with `expected` as the bytes of f32.
fn relative_error(got: &[f32], expected: &[u8]) -> f32 {
    let expected = expected.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x));
    let squared_error: f32 =
        expected.clone().zip(got).map(|(want, got)| (got - want).powi(2)).sum();
    (squared_error / expected.map(|want| want * want).sum::<f32>()).sqrt()
}
