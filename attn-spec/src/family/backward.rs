//! The backward pass, on `mma.sync`. For dQ a block keeps a tile of queries and streams the keys; for dK and dV it
//! keeps a tile of keys and streams the queries.

use super::resources::{check_accumulators, in_panels, is_heavy};
use super::{SharedMemory, Source, Tiles, records};
use crate::tile::require;
use crate::{BlockSide, Config, Entry, HeadDim, Kernel, Tile, TileShape};

const HEADER: &str = "mma_backward";
const PARAMETERS: &[&str] = &["Params", "BackwardParams"];
/// The streamed side is double-buffered.
const STAGES: u32 = 2;

pub(super) struct Backward;

impl Tiles for Backward {
    fn default_tile(&self, config: &Config, entry: Entry, room: SharedMemory) -> Option<Tile> {
        let choices: &[(u32, u32, u32)] = match config.head_dim.qk.max(config.head_dim.v) {
            _ if !config.backward => &[],
            // A taller tile would visit the blocks of two rows of the mask.
            _ if config.block_mask == BlockSide::Of64 => &[(64, 32, 4), (64, 16, 4)],
            ..=64
                if !(is_heavy(config) || config.softcap || config.score || config.is_sparse()) =>
            {
                &[(128, 32, 4)]
            }
            _ => &[(128, 32, 8), (64, 32, 4), (64, 16, 4)],
        };
        let tiles = choices.iter().map(|&(rows, keys, warps)| {
            let shape = TileShape { kv_stages: STAGES, ..TileShape::new(rows, keys, warps) };
            self.tile(config, entry, shape)
        });
        Tile::first_within(room.everywhere, tiles)
    }

    fn tile(&self, config: &Config, entry: Entry, shape: TileShape) -> Tile {
        let HeadDim { qk, v } = config.head_dim;
        let row_bytes = [qk, v].map(|dim| in_panels(2 * dim, 2 * qk.max(v))).iter().sum::<u32>();
        let streamed_row_bytes = row_bytes + records::TERMS as u32;
        Tile {
            // A warp has no room for both dK and dV of such heads, so they get a block each.
            column_blocks: if entry != Entry::DQ && qk + v > 320 { 2 } else { 1 },
            shared_bytes: shape.rows * row_bytes + STAGES * shape.keys * streamed_row_bytes,
            ..Tile::new(shape)
        }
    }

    fn check(&self, config: &Config, tile: &Tile, entry: Entry) -> Result<(), String> {
        let TileShape { rows, keys, warps, q_stages, kv_stages, .. } = tile.shape();
        require(matches!(warps, 4 | 8), "a block has 4 or 8 warps")?;
        require(q_stages == 1 && kv_stages == STAGES, "`q_stages` is 1 and `kv_stages` is 2")?;
        let warp_rows = rows / warps;
        require(matches!(warp_rows, 16 | 32), "each warp takes 16 or 32 rows")?;
        require(matches!(keys, 16 | 32 | 64), "`keys` is 16, 32 or 64")?;
        require(
            !config.dropout || warp_rows * keys <= 32 * 32,
            "a thread keeps dropout's mask in 32 bits, so a warp takes at most 1,024 scores",
        )?;
        let HeadDim { qk, v } = config.head_dim;
        let gradients = match (entry, tile.column_blocks) {
            (Entry::DQ, _) => qk,
            (_, 1) => qk + v,
            _ => qk.max(v),
        };
        // The scores and dP are held beside them.
        check_accumulators(warp_rows, gradients + 2 * keys)
    }
}

pub(super) fn prepare() -> Source {
    let function = format!("prepare_rows<Config, {}::kRows>", Entry::DQ.tile_name());
    Source::new("backward_rows", PARAMETERS, function).assuming(
        "BackwardWorkspace",
        [
            ("kTermsBytes", records::TERMS),
            ("kBaseBytes", records::BASE),
            ("kHasBasesBytes", records::HAS_BASES),
        ],
    )
}

pub(super) fn d_q(kernel: &Kernel) -> Source {
    let class = format!("MmaBackward<Config, {}, attn::Gradient::q>", Entry::DQ.tile_name());
    Source::tiled(HEADER, PARAMETERS, &class, (kernel, Entry::DQ))
}

/// For [`Entry::DKv`] or [`Entry::Refine`].
pub(super) fn d_kv(kernel: &Kernel, entry: Entry) -> Source {
    let class = format!("KeyGradients<Config, {}, {}>", entry.tile_name(), entry == Entry::Refine);
    Source::tiled(HEADER, PARAMETERS, &class, (kernel, entry))
}

pub(super) fn d_sinks() -> Source {
    Source::new("backward_rows", PARAMETERS, "sum_sink_gradient<Config>")
}
