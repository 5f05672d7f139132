//! The program of a user who asks for SageAttention's fastest mode.

use attn::{View, ViewMut, attention_kernel, f16};

#[attention_kernel(variant = "sage", accum = fp32+fp16)]
struct Sage;

fn main() -> attn::Result<()> {
    let context = attn::context(0)?;
    let (stream, sage) = (context.default_stream(), Sage::load(&context)?);
    let threes = stream.clone_htod(&vec![f16::from_f32(3.0); 256 * 128])?;
    let (q, mut out) = (stream.alloc_zeros::<f16>(128)?, stream.alloc_zeros::<f16>(128)?);
    let (q, kv) = (View::bshd(&q, [1, 1, 1, 128])?, View::bshd(&threes, [1, 256, 1, 128])?);
    let call = sage.call(q, kv, kv);
    let (mut workspace, mut lse) = (stream.alloc_zeros(call.workspace_bytes()?)?, stream.alloc_zeros(1)?);
    call.workspace(&mut workspace).lse(&mut lse).launch(&stream, ViewMut::bshd(&mut out, q.shape())?)?;
    println!("[{:.1}, {:.4}]", stream.clone_dtoh(&out)?[0].to_f32(), stream.clone_dtoh(&lse)?[0]);
    Ok(())
}
