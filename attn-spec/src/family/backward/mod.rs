//! The backward pass. For dQ a block keeps a tile of queries and streams the keys; for dK and dV it
//! keeps a tile of keys and streams the queries. On tensor cores without `deterministic`, the second kind also
//! adds to dQ.

mod mma;
mod portable;
mod wgmma;

use super::{Source, Tiles, TmaBoxes, records};
use crate::interface::first;
use crate::{Config, Entry, Family, Kernel, Tile};

const PARAMETERS: &[&str] = &["Params", "BackwardParams"];

/// What decides the tile of `entry`. The slow kernels for coarse log-sum-exps are always on `mma.sync`.
pub(super) fn tiles_of(config: &Config, entry: Entry) -> &'static dyn Tiles {
    match config.family {
        Family::Portable => &portable::PortableBackward,
        _ if wgmma::serves(config, entry) => &wgmma::WgmmaBackward,
        _ => &mma::MmaBackward,
    }
}

/// Whether a tensor-core kernel with `config` has `entry`.
fn has(config: &Config, entry: Entry) -> bool {
    config.backward && (entry != Entry::DQ || config.deterministic)
}

/// Whether the blocks of `entry` add their keys' share to dQ.
fn sums_d_q(config: &Config, entry: Entry) -> bool {
    entry == Entry::DKv && !config.deterministic
}

impl Kernel {
    /// The TMA boxes of a launch of the backward pass, if it takes tensor maps. That of the output loads dO.
    #[doc(hidden)]
    pub fn backward_boxes(&self, entry: Entry) -> Option<TmaBoxes> {
        let has_maps = self.interface != first::NUMBER && wgmma::serves(&self.config, entry);
        self.tile_of(entry).filter(|_| has_maps).map(|tile| wgmma::boxes(&self.config, tile, entry))
    }

    /// The rows in a tile of the backward pass's small launches over the queries.
    #[doc(hidden)]
    pub fn prepared_rows(&self) -> u32 {
        self.refine_tile.or(self.d_q_tile).map_or(1, |tile: Tile| tile.rows)
    }
}

pub(super) fn prepare(kernel: &Kernel) -> Source {
    let function = format!("prepare_rows<Config, {}>", kernel.prepared_rows());
    Source::new("backward_rows", PARAMETERS, function).assuming(
        "BackwardWorkspace",
        [
            ("kTermsBytes", records::TERMS),
            ("kBaseBytes", records::BASE),
            ("kHasBasesBytes", records::HAS_BASES),
        ],
    )
}

/// For an entry point that works in a tile.
pub(super) fn gradients(kernel: &Kernel, entry: Entry) -> Source {
    let owned = if matches!(entry, Entry::DQ | Entry::RefineQ) { "queries" } else { "keys" };
    let arguments = format!("Config, {}, attn::Axis::{owned}", entry.tile_name());
    if kernel.config.family == Family::Portable {
        let class = format!("PortableBackward<{arguments}>");
        return Source::tiled("portable_backward", PARAMETERS, &class, (kernel, entry));
    }
    let Some(boxes) = kernel.backward_boxes(entry) else {
        let refines = matches!(entry, Entry::RefineQ | Entry::Refine);
        let class = format!("MmaBackward<{arguments}, {refines}>");
        return Source::tiled("mma_backward", PARAMETERS, &class, (kernel, entry));
    };
    let class = format!("WgmmaBackward<{arguments}>");
    let parameters = &["Params", "BackwardParams", "TensorMaps"];
    Source::tiled("wgmma_backward", parameters, &class, (kernel, entry))
        .assuming(&class, [("kSwizzleBytes", boxes.k.swizzle_bytes)])
}

/// Rounds the sums of dQ.
pub(super) fn round_d_q(kernel: &Kernel) -> Source {
    let order = match wgmma::serves(&kernel.config, Entry::DKv) {
        false => "plain",
        true if wgmma::shares_rows(&kernel.config, Entry::DKv) => "by_lane",
        true => "swizzled",
    };
    let class = format!("QuerySums<Config, attn::SumOrder::{order}>");
    let function = format!("{class}::round<{}>", kernel.prepared_rows());
    Source::new("query_sums", PARAMETERS, function).assuming(
        &class,
        [("kPanelWidth", records::Q_SUMS_WIDTH.into()), ("kRowBytes", records::Q_SUMS)],
    )
}

/// Adds the parts of dK and dV.
pub(super) fn sum_d_kv(config: &Config) -> Source {
    let class = format!("KeyParts<Config, {}::kRows>", Entry::DKv.tile_name());
    Source::new("key_parts", PARAMETERS, format!("{class}::sum")).assuming(
        &class,
        [
            ("kRowBytes", records::key_part(config)),
            ("kBlockRows", records::KEYS_SUMMED_AT_ONCE.into()),
        ],
    )
}

pub(super) fn d_sinks() -> Source {
    Source::new("backward_rows", PARAMETERS, "sum_sink_gradient<Config>")
}
