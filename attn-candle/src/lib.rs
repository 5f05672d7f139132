//! attn's kernels on candle's CUDA tensors.
//!
//! [`Kernel`] loads a type that `#[attention_kernel]` marks. Its calls read strided tensors where they
//! lie, run on their device's stream, and take part in autograd if the variant has `backward: true`.
//!
//! ```no_run
//! use attn::attention_kernel;
//! use attn_candle::Kernel;
//! use candle_core::{DType, Device, Tensor};
//!
//! #[attention_kernel(variant = "prefill", dtype = bf16, head_dim = 128, mask = causal)]
//! struct Prefill;
//!
//! # fn main() -> candle_core::Result<()> {
//! let device = Device::new_cuda(0)?;
//! let prefill = Kernel::<Prefill>::load(&device)?;
//!
//! // [batch, sequence, heads, dim]
//! let q = Tensor::zeros((1, 512, 32, 128), DType::BF16, &device)?;
//! let kv = Tensor::zeros((1, 512, 8, 128), DType::BF16, &device)?;
//! let out = prefill.call(&q, &kv, &kv).run()?;
//! # Ok(())
//! # }
//! ```
//!
//! `flash_attn` and its relatives have the names and arguments of candle-flash-attn's, and need no
//! annotation.
//!
//! An error of attn's arrives as `candle_core::Error::Cuda`, and [`cause`] gets it out.

mod attention;
mod autograd;
mod call;
#[cfg(feature = "default-variants")]
mod defaults;
mod error;
#[cfg(feature = "default-variants")]
mod flash;
mod graph;
mod kernel;
mod lengths;
mod memory;
mod merge;
#[cfg(feature = "default-variants")]
mod mm_prefix;
mod sorted;
#[cfg(feature = "default-variants")]
mod words;

pub use call::Call;
pub use error::cause;
#[cfg(feature = "default-variants")]
pub use flash::*;
pub use kernel::Kernel;
pub use lengths::{Paged, Varlen};
pub use sorted::SortedTiles;
