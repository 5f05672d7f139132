//! What attn knows without touching a file or a GPU: architectures, kernel options, the rules that
//! decide support, and the plan and dispatch that follow from them.
//!
//! This crate serves attn's other packages, which pin it exactly. Its stable part is what `attn`
//! re-exports.

mod arch;
mod attention_config;
mod axes;
mod config;
pub mod cudnn;
mod dispatch;
mod entry;
mod family;
pub mod function;
pub mod inputs;
mod interface;
mod kernel;
mod manifest;
mod options;
pub mod params;
mod plan;
pub mod rules;
#[doc(hidden)]
pub mod spelling;
pub mod text;
mod tile;
pub mod tuning;
mod value;
mod variant;
mod version;

pub use arch::{Arch, ArchList, Architecture, Capability, Presence, Sm, Suffix, Target};
pub use attention_config::AttentionConfig;
pub use axes::{Accum, BlockSide, Dtype, Family, HeadDim, Layout, Mask, Quant, Softmax};
pub use config::Settings;
pub use dispatch::{Choice, Dispatch, NoKernel, Rejection, Table};
pub use entry::{Entries, Entry};
pub use family::{Launch, Source, TmaBox, TmaBoxes, records};
pub use interface::Interface;
pub use kernel::Kernel;
pub use manifest::{Artifact, Form, Manifest, Resources, images};
pub use options::{Config, Effect, Key};
pub use plan::{
    Candidate, Cell, Name, ORDERING_IDS, Outcome, Plan, Refusals, Skipped, Stale, Status,
    pack_guards,
};
pub use text::ParseError;
pub use tile::{Tile, TileShape};
pub use value::Value;
pub use variant::{Variant, Variants};
pub use version::Version;
