//! FlashAttention-4 on the `tcgen05` instructions of datacentre Blackwell. Scores, weights and the output live in tensor
//! memory, and each warp has one role: it loads, multiplies, computes the softmax or corrects the output.

use super::mma::Mma;
use super::resources::{RowBytes, has_8_bit_scores, is_heavy};
use super::{Design, Launch, SharedMemory, Tiles, TmaBox, TmaBoxes};
use crate::rules::{BuiltIn, Condition, Offer, is, offer, rule};
use crate::tile::require;
use crate::{
    Architecture, BlockSide, Capability, Config, Dtype, Entry, Key, Layout, Sm, Tile, TileShape,
};

/// The rows of one query tile, which are the lanes of tensor memory.
const QUERY_TILE_ROWS: u32 = 128;
const TENSOR_MEMORY_COLUMNS: u32 = 512;
/// The columns in which a query tile keeps the block scales of Q, K, P and V, for each 128 of Q's head dim.
const SCALE_COLUMNS: u32 = 16;
/// The two mbarriers of each stage: full and empty.
const BARRIER_BYTES: u32 = 16;
/// A query tile's rescaling factors, and its three mbarriers.
const HANDOVER_BYTES: u32 = 4 * QUERY_TILE_ROWS + 24;
/// The address of the block's tensor memory, and the report on missing pages.
const BLOCK_BYTES: u32 = 24;

pub(super) struct Tcgen05;

impl Design for Tcgen05 {
    fn offers(&self) -> Vec<Offer> {
        vec![
            offer(Key::Dtype, "f16 bf16 e4m3 mxfp8").ruled_out("f32"),
            offer(Key::OutDtype, "f16 bf16 e4m3").ruled_out("f32"),
            offer(Key::KvDtype, "f16 bf16 e4m3 mxfp8").ruled_out("f32"),
            offer(Key::Mask, "none causal causal_top_left window"),
            offer(Key::Layout, "dense varlen paged"),
            offer(Key::HeadDim, "64 128 192/128"),
            offer(Key::Softmax, "vanilla off_by_one learnable"),
            offer(Key::Softcap, "false true"),
            offer(Key::Alibi, "false true"),
            offer(Key::BoolMask, "false true"),
            offer(Key::BlockMask, "false 64 128"),
            offer(Key::Visible, "false true"),
            offer(Key::Score, "false true"),
            offer(Key::Inputs, "false true"),
            offer(Key::MaxLogit, "false true"),
            offer(Key::SplitKv, "false true"),
            offer(Key::Quant, "none"),
            offer(Key::Accum, "fp32"),
            offer(Key::KvDtype, "f16 bf16").with(&[(Key::Dtype, "f16 bf16")]),
        ]
    }

    fn target_rules(&self) -> Vec<BuiltIn> {
        vec![
            rule(
                "tcgen05-needs-sm100",
                [is(Key::Family, "tcgen05"), Condition::Lacks(Capability::Tcgen05)],
            )
            .because(
                "tcgen05 exists only on the `a` and `f` targets from sm_100 to sm_110, and this is {arch}",
            )
            .explained("only datacentre Blackwell and Jetson Thor have tensor memory")
            .remedy("use `family: auto`", "family=auto")
            .remedy("add `otherwise: [{ family: mma }]`", "family=mma")
            .examples(
                ["family=tcgen05 arch=9.0a", "family=tcgen05 arch=12.0f"],
                ["family=tcgen05 arch=10.0a", "family=mma arch=9.0a"],
            ),
        ]
    }

    fn class(&self) -> (&'static str, &'static str) {
        ("tcgen05_forward", "Tcgen05Forward")
    }

    fn launch(&self, config: &Config, tile: &Tile) -> Launch {
        let RowBytes { k, v, .. } = RowBytes::of(config);
        let of = |token_bytes: u32| TmaBox {
            rows: tile.keys,
            swizzle_bytes: if token_bytes.is_multiple_of(128) { 128 } else { 64 },
            token_bytes,
        };
        // TMA cannot follow a block table.
        let boxes = TmaBoxes { q: None, k: of(k), v: of(v), out: None };
        Launch { boxes: (config.layout != Layout::Paged).then_some(boxes), ..Launch::plain(config) }
    }
}

impl Tiles for Tcgen05 {
    fn default_tile(&self, config: &Config, entry: Entry, room: SharedMemory) -> Option<Tile> {
        match entry {
            // Decoding takes the `mma.sync` tile. FP8 is only emulated there, which is worth it where a cache is read.
            Entry::Decode if has_8_bit_scores(config) && config.layout != Layout::Paged => None,
            Entry::Decode => Mma.default_tile(config, entry, room),
            _ => Some(self.tile(config, entry, shapes(config).next().unwrap_or(shape(SMALLEST)))),
        }
    }

    fn tile(&self, config: &Config, entry: Entry, shape: TileShape) -> Tile {
        if entry == Entry::Decode {
            return Mma.tile(config, entry, shape);
        }
        let RowBytes { q, k, v } = RowBytes::of(config);
        let shared_bytes = shape.rows * q
            + shape.kv_stages * (shape.keys * (k + v) + 2 * BARRIER_BYTES)
            + query_tiles(shape.rows) * HANDOVER_BYTES
            + BLOCK_BYTES;
        Tile { shared_bytes, ..Tile::new(shape) }
    }

    fn check(&self, config: &Config, tile: &Tile, entry: Entry) -> Result<(), String> {
        if entry == Entry::Decode {
            return Mma.check(config, tile, entry);
        }
        let TileShape { rows, keys, warps, q_stages, kv_stages, resident_blocks } = tile.shape();
        require(
            matches!(rows, 128 | 256) && warps == warps_for(rows),
            "a block has 128 rows and 12 warps, or 256 rows and 16 warps",
        )?;
        require(resident_blocks == 1, "one block takes all the registers of an SM")?;
        require(q_stages == 1, "a block loads its Q once")?;
        require(kv_stages >= 2, "K is loaded a tile ahead of V, which takes at least 2 stages")?;
        require(matches!(keys, 64 | 128), "a tile has 64 or 128 keys")?;
        let groups = config.head_dim.qk.div_ceil(128);
        let scales = if config.dtype == Dtype::Mxfp8 { groups * SCALE_COLUMNS } else { 0 };
        require(
            query_tiles(rows) * (keys + config.head_dim.v + scales) <= TENSOR_MEMORY_COLUMNS,
            "its scores, outputs and block scales must fit in the 512 columns of tensor memory",
        )
    }

    fn alternatives(&self, config: &Config, entry: Entry, usual: &Tile) -> Vec<TileShape> {
        match entry {
            Entry::Decode => Mma.alternatives(config, entry, usual),
            _ => shapes(config).collect(),
        }
    }
}

fn query_tiles(rows: u32) -> u32 {
    rows / QUERY_TILE_ROWS
}

/// A warpgroup that loads and multiplies, one that corrects, and one for each query tile's softmax.
fn warps_for(rows: u32) -> u32 {
    4 * (2 + query_tiles(rows))
}

/// A tile's rows and keys, and its stages for K and V.
type Choice = [u32; 3];

/// Legal with every option and head dim.
const SMALLEST: Choice = [128, 64, 2];

fn shape([rows, keys, kv_stages]: Choice) -> TileShape {
    TileShape { kv_stages, ..TileShape::new(rows, keys, warps_for(rows)) }
}

/// The legal tiles that are worth having, the default first, each with as many stages as fit, up to four.
fn shapes(config: &Config) -> impl Iterator<Item = TileShape> {
    // A thread holds a whole row of scores, beside which these options need many registers.
    let is_crowded = is_heavy(config) || config.bool_mask || !config.functions.is_none();
    let sides: &[[u32; 2]] = match (config.block_mask, is_crowded) {
        (BlockSide::None, false) => &[[256, 128], [256, 64], [128, 128]],
        (BlockSide::None, true) => &[[256, 64], [128, 64]],
        // A larger tile would visit the hidden neighbours of a mask's blocks.
        (BlockSide::Of128, false) => &[[128, 128], [256, 128], [256, 64]],
        _ => &[[128, 64], [256, 64]],
    };
    let room = Architecture::of(Sm(100)).map_or(0, |row| row.shared_bytes);
    sides.iter().filter_map(move |&[rows, keys]| {
        (2..=4).rev().map(|stages| shape([rows, keys, stages])).find(|&shape| {
            let tile = Tcgen05.tile(config, Entry::Forward, shape);
            Tcgen05.check(config, &tile, Entry::Forward).is_ok() && tile.shared_bytes <= room
        })
    })
}
