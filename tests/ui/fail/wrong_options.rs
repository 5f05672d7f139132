use attn::attention_kernel;

use attn::cudarc::driver::CudaStream;
use attn::{Kernel, Mask, View, ViewMut, f16};

#[attention_kernel(variant = "prefill", dtype = f16, mask = causal)]
struct Causal;

#[attention_kernel(variant = "prefill", dtype = f16)]
struct AnyMask;

#[attention_kernel(variant = "gemma")]
struct Gemma;

#[attention_kernel(variant = "precisions")]
struct AnyPrecision;

fn lacks_it(kernel: &Kernel<Causal>, x: View<f16>) {
    let _ = kernel.call(x, x, x).mask(Mask::None);
}

fn needs_it(kernel: &Kernel<AnyMask>, stream: &CudaStream, x: View<f16>, out: ViewMut<f16>) {
    let _ = kernel.call(x, x, x).launch(stream, out);
}

fn lacks_a_softcap(kernel: &Kernel<Causal>, x: View<f16>) {
    let _ = kernel.call(x, x, x).softcap(50.0);
}

fn has_no_backward(kernel: &Kernel<Causal>, x: View<f16>, lse: attn::Slice<f32>) {
    let _ = kernel.call(x, x, x).backward(x, lse, x);
}

fn needs_a_softcap(kernel: &Kernel<Gemma>, x: View<f16>, pages: attn::Paged) {
    let _ = kernel.call(x, x, x).paged(pages).window(4095, 0).workspace_bytes();
}

fn needs_its_precision_named(kernel: &Kernel<AnyPrecision>, x: View<f16>) {
    let _ = kernel.call(x, x, x).workspace_bytes();
}

fn main() {}
