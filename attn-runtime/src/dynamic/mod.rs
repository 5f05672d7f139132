//! Kernels that are chosen at run time, with dtypes and options as values. The typed calls wrap these.

mod append;
mod arguments;
mod backward;
mod call;
mod catalogue;
mod copy;
mod input;
mod kernels;
mod merge;
mod merge_backward;
mod view;

pub use append::Append;
pub use backward::Backward;
pub use call::Call;
pub use catalogue::Catalogue;
pub use copy::CacheCopy;
pub use input::Input;
pub use kernels::Kernels;
pub use merge::Merge;
pub use merge_backward::MergeBackward;
pub use view::{View, ViewMut};
