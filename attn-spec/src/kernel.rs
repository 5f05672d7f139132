//! One compiled kernel: its name, and the tile that it works in.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::{Config, Key, Target, Value};

/// A kernel for one target. Its `family` is never `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Kernel {
    /// What it computes.
    pub config: Config,
    /// What it is compiled for.
    pub target: Target,
    /// How it divides the work.
    pub tile: Tile,
}

impl Kernel {
    /// The kernel for `config` on `target`, with the tile that suits them.
    pub fn new(config: Config, target: Target) -> Self {
        Self { config, target, tile: Tile::choose(&config) }
    }

    /// The name of its entry point and of its files. It is made of attn's own words alone, so two
    /// variants that ask for one kernel share it, and no text of the user's becomes code or a path.
    pub fn name(&self) -> String {
        let mut name = format!("attn_{}", self.config.family);
        for (key, value) in self.config.essentials().iter() {
            let _ = match (key, value) {
                (Key::Family, _) => Ok(()),
                (Key::HeadDim, _) => write!(name, "_d{value}"),
                (_, Value::Flag(_)) => write!(name, "_{key}"),
                (Key::OutDtype | Key::KvDtype | Key::Accum, _) => write!(name, "_{key}_{value}"),
                _ => write!(name, "_{value}"),
            };
        }
        format!("{name}_{}", self.target).replace(['/', '+'], "_")
    }
}

/// The share of the work that one block takes, and what it needs for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tile {
    /// Queries in a block.
    pub rows: u32,
    /// Keys in one pass of the main loop.
    pub keys: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that must fit on an SM together, which bounds the registers of a thread.
    pub resident_blocks: u32,
    /// Dynamic shared memory. The generated source asserts that the kernel agrees.
    pub shared_bytes: u32,
}

impl Tile {
    /// Four warps of 32 rows: each K or V fragment that a warp loads then feeds four MMAs. The key
    /// count is what the registers that the output leaves can hold as scores.
    fn choose(config: &Config) -> Self {
        let rows = 128;
        let keys = if config.head_dim.v <= 64 { 64 } else { 32 };
        let elements = (rows + keys) * config.head_dim.qk + keys * config.head_dim.v;
        Self {
            rows,
            keys,
            threads: 128,
            resident_blocks: 2,
            shared_bytes: elements * config.dtype.bytes(),
        }
    }
}
