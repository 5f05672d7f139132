//! A kernel as a manifest stores it, and the checks that it passes on its way back in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::interface::first;
use crate::text::quote;
use crate::{Config, Entry, Family, Kernel, Target, Tile};

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredKernel {
    config: Config,
    target: Target,
    tile: Tile,
    decode_tile: Option<Tile>,
    d_q_tile: Option<Tile>,
    d_kv_tile: Option<Tile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refine_tile: Option<Tile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    d_bias_tile: Option<Tile>,
    /// Absent in interface 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    linkage: Option<Linkage>,
}

/// What it takes to find a kernel's files and functions, and to call them.
#[derive(Serialize, Deserialize)]
struct Linkage {
    interface: u32,
    name: String,
    /// The symbol of each.
    entry_points: BTreeMap<Entry, String>,
}

impl Linkage {
    fn of(kernel: &Kernel) -> Self {
        let name = kernel.name();
        let entry_points = kernel.entries().map(|entry| (entry, entry.symbol_in(&name))).collect();
        Self { interface: kernel.interface, name, entry_points }
    }
}

impl From<Kernel> for StoredKernel {
    fn from(kernel: Kernel) -> Self {
        let Kernel {
            config,
            target,
            tile,
            decode_tile,
            d_q_tile,
            d_kv_tile,
            refine_tile,
            d_bias_tile,
            ..
        } = kernel;
        let linkage = (kernel.interface != first::NUMBER).then(|| Linkage::of(&kernel));
        Self {
            config,
            target,
            tile,
            decode_tile,
            d_q_tile,
            d_kv_tile,
            refine_tile,
            d_bias_tile,
            linkage,
        }
    }
}

impl TryFrom<StoredKernel> for Kernel {
    type Error = String;

    fn try_from(stored: StoredKernel) -> Result<Self, String> {
        let StoredKernel {
            config,
            target,
            tile,
            decode_tile,
            d_q_tile,
            d_kv_tile,
            refine_tile,
            d_bias_tile,
            linkage,
        } = stored;
        let (interface, entries) = match &linkage {
            Some(linkage) => (linkage.interface, linkage.entry_points.keys().copied().collect()),
            None => (first::NUMBER, first::entries(&config, decode_tile.is_some())),
        };
        let kernel = Self {
            config,
            target,
            tile,
            decode_tile,
            d_q_tile,
            d_kv_tile,
            refine_tile,
            d_bias_tile,
            interface,
            entries,
        };
        let checked = check(&kernel, linkage.as_ref());
        checked.map(|()| kernel).map_err(|how| format!("the kernel {} {how}", kernel.name()))
    }
}

fn check(kernel: &Kernel, linkage: Option<&Linkage>) -> Result<(), String> {
    if kernel.config.family == Family::Auto {
        return Err("has no family".into());
    }
    // Files are opened by names made of attn's own words, so no text of a manifest becomes a path.
    if let Some(stored) = linkage {
        let own = Linkage::of(kernel);
        let mut names = (stored.entry_points.values().chain([&stored.name]))
            .zip(own.entry_points.values().chain([&own.name]));
        if let Some((wrong, _)) = names.find(|(stored, own)| stored != own) {
            return Err(format!("is recorded as {}", quote(wrong)));
        }
    }
    for (entry, _) in Entry::ALL {
        match (kernel.entries.contains(entry), kernel.tile_of(entry)) {
            (true, Some(tile)) => tile.check().map_err(|how| format!("has a tile whose {how}"))?,
            (true, None) if entry.has_tile() => return Err(format!("has no tile for {entry:?}")),
            (false, Some(_)) => return Err(format!("has a tile for {entry:?}, which it lacks")),
            _ => {}
        }
    }
    Ok(())
}
