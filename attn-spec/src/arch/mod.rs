//! GPU architectures: how they are named, what they can do, and which code runs on which.

mod list;
mod table;
mod target;

pub use list::ArchList;
pub use table::{Architecture, Capability, Presence};
pub use target::{Arch, Sm, Suffix, Target};
