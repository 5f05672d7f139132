//! The tiles of the backward pass on `mma.sync`.

use super::{has, sums_d_q};
use crate::family::resources::{check_accumulators, in_panels, is_heavy};
use crate::family::{SharedMemory, Tiles, records};
use crate::tile::require;
use crate::{BlockSide, Config, Entry, HeadDim, Tile, TileShape};

/// The streamed side is double-buffered.
const STAGES: u32 = 2;

pub(super) struct MmaBackward;

/// The warps that share the channels of a row, so that the registers of each hold its part of both dK and dV.
fn slices(HeadDim { qk, v }: HeadDim) -> u32 {
    match qk + v {
        ..=256 => 1,
        257..=512 => 2,
        _ => 4,
    }
}

/// The rows, streamed positions and warps of the tiles that are worth having, best first.
fn shapes(config: &Config, entry: Entry) -> &'static [(u32, u32, u32)] {
    let is_light = entry != Entry::Refine
        && !(is_heavy(config) || config.softcap || config.score || config.is_sparse());
    let is_narrow = config.head_dim.qk.max(config.head_dim.v) <= 64;
    // The warps of such a block keep V in registers, which leaves fewer for the scores.
    let is_crowded = entry == Entry::DKv
        && !is_light
        && !is_narrow
        && (sums_d_q(config, entry) || slices(config.head_dim) > 1);
    match slices(config.head_dim) {
        4 => &[(32, 16, 8), (16, 16, 4)],
        2 if is_crowded => &[(64, 16, 8), (32, 16, 4)],
        2 => &[(64, 32, 8), (64, 16, 8), (32, 16, 4)],
        // A taller tile would visit the blocks of two rows of the mask.
        _ if config.block_mask == BlockSide::Of64 && is_crowded => &[(64, 16, 4)],
        _ if config.block_mask == BlockSide::Of64 => &[(64, 32, 4), (64, 16, 4)],
        _ if is_crowded => &[(128, 16, 8), (64, 16, 4)],
        _ if is_narrow && is_light && sums_d_q(config, entry) => &[(128, 64, 8)],
        _ if is_narrow && is_light => &[(128, 32, 4)],
        _ => &[(128, 32, 8), (64, 32, 4), (64, 16, 4)],
    }
}

impl Tiles for MmaBackward {
    fn default_tile(&self, config: &Config, entry: Entry, room: SharedMemory) -> Option<Tile> {
        let tiles = shapes(config, entry).iter().map(|&(rows, keys, warps)| {
            let shape = TileShape { kv_stages: STAGES, ..TileShape::new(rows, keys, warps) };
            self.tile(config, entry, shape)
        });
        // At head dim 512, a tile that fits everywhere has only four warps.
        let limit = if slices(config.head_dim) == 4 { room.required } else { room.everywhere };
        Tile::first_within(limit, tiles).filter(|_| has(config, entry))
    }

    fn tile(&self, config: &Config, entry: Entry, shape: TileShape) -> Tile {
        let (HeadDim { qk, v }, TileShape { rows, keys, warps, .. }) = (config.head_dim, shape);
        let [qk_bytes, v_bytes] = [qk, v].map(|dim| in_panels(2 * dim, 2 * qk.max(v)));
        let column_warps = slices(config.head_dim);
        // Two buffers of dS, and each warp's partial S and dP in f32, take the place of the owned V or dO.
        let d_scores =
            u32::from(sums_d_q(config, entry)) * 2 * rows * in_panels(2 * keys, 2 * keys);
        let partials = u32::from(column_warps > 1) * warps * 2 * 16 * keys * 4;
        let owned = rows * qk_bytes + (rows * v_bytes).max(d_scores + partials);
        let stage = keys * (qk_bytes + v_bytes + records::TERMS as u32);
        Tile { column_warps, shared_bytes: owned + STAGES * stage, ..Tile::new(shape) }
    }

    fn check(&self, config: &Config, tile: &Tile, entry: Entry) -> Result<(), String> {
        let TileShape { rows, keys, warps, q_stages, kv_stages, .. } = tile.shape();
        require(matches!(warps, 4 | 8), "a block has 4 or 8 warps")?;
        require(q_stages == 1 && kv_stages == STAGES, "`q_stages` is 1 and `kv_stages` is 2")?;
        let (slices, warp_rows) = (tile.column_warps, rows * tile.column_warps / warps);
        require(
            slices == 1 || warp_rows == 16,
            &format!("at this head dim, {slices} warps share each 16 rows"),
        )?;
        require(matches!(warp_rows, 16 | 32), "each warp takes 16 or 32 rows")?;
        require(matches!(keys, 16 | 32 | 64), "`keys` is 16, 32 or 64")?;
        require(
            !config.dropout || warp_rows * keys <= 32 * 32,
            "a thread keeps dropout's mask in 32 bits, so a warp takes at most 1,024 scores",
        )?;
        let HeadDim { qk, v } = config.head_dim;
        let gradients = if entry == Entry::DQ { qk } else { qk + v };
        // The scores and dP are held beside them.
        check_accumulators(warp_rows, gradients / slices + 2 * keys)
    }
}
