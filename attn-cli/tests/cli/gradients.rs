//! What `run` and `selftest` make of the backward pass's optional inputs, and of its determinism.

use std::fs;

use safetensors::Dtype::{F16, F32, I64};

use crate::support::{Finish, Scratch, nvcc};
use crate::tensors::{Input, of_variant, values};

/// One packed sequence of 3 queries and keys that are all 0, with 2 heads and a sink for each.
fn zeros(dim: usize) -> Input {
    let input = (["q", "k", "v", "d_out"].into_iter())
        .fold(Input::default(), |input, name| input.with(name, F16, &[3, 2, dim], |_| 0.0));
    let input = input.with_starts("cu_seqlens_q", &[0, 3]).with_starts("cu_seqlens_kv", &[0, 3]);
    input.with("sinks", F32, &[2], |_| 0.0)
}

#[test]
fn run_passes_d_lse_to_the_sinks_on_the_deterministic_kernel_unless_told_otherwise() {
    let scratch = of_variant(
        "dtype: f16, head_dim: 64, layout: varlen, mask: causal, softmax: learnable, backward: true, \
         deterministic: [false, true]",
    );
    let with = |shape| zeros(64).with("d_lse", F32, shape, |at| (at / 3 + 1) as f64);
    let done = with(&[2, 3]).command(&scratch, "h100").exits(0);
    assert!(!done.out.contains("deterministic"), "{}", done.out);
    // The sink has a half, a third and a quarter of the three rows.
    let d_sinks = values(&fs::read(scratch.path("got")).unwrap(), "d_sinks");
    for (got, d_lse) in d_sinks.into_iter().zip([1.0, 2.0]) {
        assert!((got - d_lse * 13.0 / 12.0).abs() < 1e-5, "{got}");
    }
    with(&[3, 2]).command(&scratch, "h100").exits(2).says("`d_lse` is [3, 2], and `lse` is [2, 3]");
}

#[test]
fn a_catalogue_of_version_1_refuses_the_inputs_that_its_kernels_would_ignore() {
    let options = [("softcap", "30"), ("dropout", "0.5"), ("seed", "1")];
    let input = (options.into_iter())
        .fold(zeros(32), |input, (name, value)| input.with_option(name, value))
        .with("alibi_slopes", F32, &[2], |_| 0.0)
        .with("bias", F16, &[1, 1, 3, 3], |_| 0.0);
    let run = |input: Input, status| {
        let scratch = Scratch::new("");
        let mut command = input.command(&scratch, "l4");
        command.arg("--catalogue").arg(xtask::root().join("api/catalogue-1-modes")).exits(status)
    };
    run(input.clone(), 0);
    run(input.clone().with("d_lse", F32, &[2, 3], |_| 1.0), 1).says("[interface-1-d-lse]");
    run(input.with("dropout_state", I64, &[2], |_| 1.0), 1).says("[interface-1-dropout-state]");
}

#[test]
fn selftest_fails_a_backward_pass_whose_bits_change_even_where_dq_may() {
    let scratch = of_variant(
        "dtype: f16, head_dim: 8, softmax: learnable, backward: true, deterministic: false",
    );
    // Outputs begin as NaN, so this is right the first time, and one bit off the second.
    let code = "int* to = (int*)extra.d_sinks + blockIdx.x; const int old = *to; __syncthreads(); \
                if (old != -1) { if (threadIdx.x == 0) *to = old ^ 1; return; }";
    let edit = format!("*.cu) sed -i '/_dsinks(/ s/{{$/{{ {code}/' \"$word\";;");
    let script =
        format!("for word; do case $word in {edit} esac; done\nexec '{}' \"$@\"", nvcc().display());
    (scratch.attn("sim --gpu l4 -- attn selftest").env("NVCC", scratch.script("nvcc", &script)))
        .exits(1)
        .prints("d_sinks has other bits in a second run; 5 shapes passed");
}
