//! Views, validation, dispatch and launch, on cudarc.
//!
//! This crate serves attn's other packages, which pin it exactly. Its stable part is what `attn`
//! re-exports.

mod cache;
mod call;
mod current;
pub mod device;
mod driver;
pub mod dynamic;
mod element;
pub mod engine;
mod error;
mod input;
mod kernel;
mod launcher;
mod mask;
mod memory;
mod ordering;
mod program;
pub mod reference;
pub mod request;
pub mod selector;
pub mod signature;
mod slice;
mod stream;
mod tensor_map;
mod view;

pub use cache::{Index, KvCache, Rope, RopeLayout, Slots};
pub use call::{Append, Backward, CacheCopy, Call, Merge, MergeBackward, Paged, Varlen};
pub use cudarc;
pub use device::context;
pub use element::Element;
pub use error::{Error, ErrorKind, Result, invalid_argument, not_built};
pub use float8::F8E4M3;
pub use half::{bf16, f16};
pub use input::{Input, InputElement};
pub use kernel::Kernel;
pub use mask::{MaskView, SortedTiles};
pub use request::{Limits, Splits};
pub use signature::Signature;
pub use slice::{Slice, SliceMut};
pub use view::{View, ViewMut};
