//! One compiled kernel: its name, and the tile that it works in.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::{Config, Family, HeadDim, Key, Target, Value};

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
        Self { config, target, tile: Tile::choices(&config)[0] }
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
        if self.config.family == Family::Wgmma {
            let Tile { keys, q_stages, kv_stages, .. } = self.tile;
            let _ = write!(name, "_n{keys}_q{q_stages}_kv{kv_stages}");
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
    /// Buffers for Q.
    pub q_stages: u32,
    /// Buffers for K, and as many for V.
    pub kv_stages: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that must fit on an SM together, which bounds the registers of a thread.
    pub resident_blocks: u32,
    /// Dynamic shared memory. The generated source asserts that the kernel agrees.
    pub shared_bytes: u32,
}

impl Tile {
    /// The tile that `config` is built with, and then those that a sweep compares with it.
    pub fn choices(config: &Config) -> Vec<Self> {
        let width = config.head_dim.v;
        if config.family != Family::Wgmma {
            return vec![Self::for_mma(config, width)];
        }
        // Keys, Q stages and KV stages. A second Q stage lets the next tile's loads hide behind this
        // one's output, and 128 keys meet a causal diagonal without waste.
        let choices: &[[u32; 3]] = match width {
            ..=64 => &[[128, 2, 3], [128, 2, 2], [160, 2, 3], [192, 2, 3]],
            65..=128 => &[[128, 2, 2], [160, 2, 2], [128, 1, 3], [96, 2, 3]],
            _ => &[[80, 1, 2], [64, 1, 2]],
        };
        let tile = |&[keys, q_stages, kv_stages]: &[u32; 3]| {
            // Each stage has two barriers of 8 bytes.
            let shared_bytes = 16 * (q_stages + 2 * kv_stages);
            Self {
                rows: 128,
                keys,
                q_stages,
                kv_stages,
                threads: 384,
                resident_blocks: 1,
                shared_bytes,
            }
            .with_buffers(config)
        };
        choices.iter().map(tile).collect()
    }

    /// Warps of 32 rows where the output's registers allow, so that each K or V fragment that a warp
    /// loads feeds four MMAs; else of 16. The key count is what the remaining registers hold as scores.
    fn for_mma(config: &Config, width: u32) -> Self {
        let (keys, threads) = match width {
            ..=64 => (64, 128),
            65..=128 => (32, 128),
            _ => (32, 256),
        };
        Self {
            rows: 128,
            keys,
            q_stages: 1,
            kv_stages: 1,
            threads,
            resident_blocks: 256 / threads,
            shared_bytes: 0,
        }
        .with_buffers(config)
    }

    fn with_buffers(mut self, config: &Config) -> Self {
        let HeadDim { qk, v } = config.head_dim;
        self.shared_bytes += (self.q_stages * self.rows * qk
            + self.kv_stages * self.keys * (qk + v))
            * config.dtype.bytes();
        self
    }
}
