use attn::attention_kernel;

use attn::cudarc::driver::CudaStream;
use attn::{Kernel, View, ViewMut, bf16, f16};

#[attention_kernel(variant = "prefill", dtype = bf16, mask = causal)]
struct OnlyBf16;

#[attention_kernel(variant = "prefill", mask = causal)]
struct Either;

fn input(kernel: &Kernel<OnlyBf16>, x: View<f16>) {
    let _ = kernel.call(x, x, x);
}

fn mixed(kernel: &Kernel<Either>, q: View<f16>, kv: View<bf16>) {
    let _ = kernel.call(q, kv, kv);
}

fn output(kernel: &Kernel<Either>, stream: &CudaStream, x: View<bf16>, out: ViewMut<f32>) {
    let _ = kernel.call(x, x, x).launch(stream, out);
}

fn main() {}
