use attn::attention_kernel;

use attn::cudarc::driver::CudaStream;
use attn::{Kernel, Mask, View, ViewMut, f16};

#[attention_kernel(variant = "prefill", dtype = f16, mask = causal)]
struct Causal;

#[attention_kernel(variant = "prefill", dtype = f16)]
struct AnyMask;

fn lacks_it(kernel: &Kernel<Causal>, x: View<f16>) {
    let _ = kernel.call(x, x, x).mask(Mask::None);
}

fn needs_it(kernel: &Kernel<AnyMask>, stream: &CudaStream, x: View<f16>, out: ViewMut<f16>) {
    let _ = kernel.call(x, x, x).launch(stream, out);
}

fn main() {}
