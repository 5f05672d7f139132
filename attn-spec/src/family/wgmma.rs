//! FlashAttention-3 on Hopper's `wgmma` and TMA. It is warp-specialised: a producer warpgroup loads, and two or three
//! consumer warpgroups multiply.

use super::mma::Mma;
use super::resources::{
    RowBytes, check_accumulators, has_8_bit_scores, in_panels, is_heavy, panel_bytes,
};
use super::{Design, Launch, SharedMemory, Tiles, TmaBox, TmaBoxes, WIDE_HEAD_DIMS};
use crate::rules::{BuiltIn, Condition, Offer, Quantity, between, is, is_not, offer, rule};
use crate::tile::require;
use crate::{
    Architecture, BlockSide, Capability, Config, Entry, HeadDim, Key, Layout, Mask, Sm, Tile,
    TileShape,
};

/// The rows of one consumer warpgroup, which is the height of a `wgmma`.
const CONSUMER_ROWS: u32 = 64;
const WARPGROUP_WARPS: u32 = 4;
/// The two mbarriers of each stage: full and empty.
const BARRIER_BYTES: u32 = 16;
/// A stage of the ring by which the producer passes on a tile's description, or that a page was missing.
const NOTE_BYTES: u32 = 64;

pub(super) struct Wgmma;

impl Design for Wgmma {
    fn offers(&self) -> Vec<Offer> {
        let head_dims: String = (64..=256).step_by(8).map(|dim| format!("{dim} ")).collect();
        vec![
            offer(Key::Dtype, "f16 bf16 e4m3").ruled_out("f32 mxfp8"),
            offer(Key::OutDtype, "f16 bf16 e4m3").ruled_out("f32"),
            offer(Key::KvDtype, "f16 bf16 e4m3").ruled_out("f32 mxfp8"),
            offer(Key::Mask, "none causal causal_top_left window"),
            offer(Key::Layout, "dense varlen paged padded"),
            offer(Key::HeadDim, &format!("{head_dims}192/128 {WIDE_HEAD_DIMS}")),
            offer(Key::Softmax, "vanilla off_by_one learnable"),
            offer(Key::Softcap, "false true"),
            offer(Key::Alibi, "false true"),
            offer(Key::Bias, "false true"),
            offer(Key::BoolMask, "false true"),
            offer(Key::BlockMask, "false 64 128"),
            offer(Key::Visible, "false true"),
            offer(Key::Score, "false true"),
            offer(Key::Inputs, "false true"),
            offer(Key::Dropout, "false"),
            offer(Key::MaxLogit, "false true"),
            offer(Key::SplitKv, "false true"),
            offer(Key::Backward, "false true"),
            offer(Key::BiasGrad, "false true"),
            offer(Key::Deterministic, "true false"),
            offer(Key::Quant, "none int8_fp8"),
            offer(Key::Accum, "fp32 fp32+fp32").ruled_out("fp16 fp16+fp32 fp32+fp16"),
            offer(Key::Accum, "fp32").with(&[(Key::Quant, "none")]),
            offer(Key::Accum, "fp32+fp32").with(&[(Key::Quant, "int8_fp8")]),
            offer(Key::HeadDim, "64 128").with(&[(Key::Quant, "int8_fp8")]),
            offer(Key::HeadDim, "64 128").with(&[(Key::Dtype, "e4m3")]),
        ]
    }

    fn target_rules(&self) -> Vec<BuiltIn> {
        vec![
            rule(
                "wgmma-needs-sm90a",
                [is(Key::Family, "wgmma"), Condition::Lacks(Capability::Wgmma)],
            )
            .because("wgmma exists only on sm_90a, and this is {arch}")
            .explained("Hopper alone has those instructions; Blackwell dropped them")
            .remedy("use `family: auto`", "family=auto")
            .remedy("add `otherwise: [{ family: mma }]`", "family=mma")
            .examples(
                ["family=wgmma arch=8.9", "family=wgmma arch=10.0a"],
                ["family=wgmma arch=9.0a", "family=mma arch=8.9"],
            ),
        ]
    }

    fn call_rules(&self) -> Vec<BuiltIn> {
        let tma_rule = |id: &str, when: &[Condition]| {
            // The kernels for wider heads have no tensor maps.
            let has_maps =
                [is(Key::Family, "wgmma tcgen05"), between(Quantity::WidestDim, "<=256")];
            rule(id, [&has_maps, when].concat()).remedy(
                "make the tensor contiguous, or leave such a call to an mma kernel, as `family: auto` does where it has one",
                "family=auto",
            )
        };
        let unpaged = || is_not(Key::Layout, "paged padded");
        vec![
            tma_rule("tma-overlapping-rows", &[unpaged(), between(Quantity::RowOverlap, ">=1")])
                .because("a stride makes rows share {row_overlap} elements, which a TMA tensor map cannot express")
                .explained("a TMA tensor map cannot describe rows that overlap")
                .around("family=wgmma head_dim=256 layout=dense row_overlap=1", "family=mma head_dim=512 layout=paged row_overlap=0"),
            tma_rule("tma-stride-too-large", &[unpaged(), between(Quantity::MaxStrideBytes, ">=1099511627776")])
                .because("a stride is {max_stride_bytes} B, and those of a TMA tensor map are below 2^40")
                .explained("that is the limit of a TMA tensor map")
                .around("family=wgmma head_dim=256 layout=dense max_stride_bytes=1099511627776", "family=mma head_dim=512 layout=paged max_stride_bytes=1099511627760"),
            tma_rule("tma-packed-stride-too-large", &[is(Key::Layout, "varlen"), between(Quantity::MaxStrideBytes, ">=17179869184")])
                .because("a stride is {max_stride_bytes} B, and the tensor map of a packed tensor needs 2^34 less that stride to be positive")
                .explained("the tensor map of a packed tensor has an axis whose stride is 2^34 less that of a token, which must be positive")
                .around("family=wgmma head_dim=256 layout=varlen max_stride_bytes=17179869184", "family=mma head_dim=512 layout=dense max_stride_bytes=17179869168"),
        ]
    }

    fn label(&self, tile: &Tile) -> Option<String> {
        let rows =
            if consumers(tile.rows) == 2 { String::new() } else { format!("m{}_", tile.rows) };
        Some(format!("{rows}n{}_q{}_kv{}", tile.keys, tile.q_stages, tile.kv_stages))
    }

    fn class(&self) -> (&'static str, &'static str) {
        ("wgmma_forward", "WgmmaForward")
    }

    fn launch(&self, config: &Config, tile: &Tile) -> Launch {
        let RowBytes { q, k, v } = RowBytes::of(config);
        let of = |rows, token_bytes| TmaBox {
            rows,
            swizzle_bytes: swizzle_bytes(config, token_bytes),
            token_bytes,
        };
        // A box holds consecutive tokens of one head, so packed rows move by their addresses.
        let packs_gqa = packs_gqa(config);
        let boxes = TmaBoxes {
            q: (!packs_gqa).then(|| of(CONSUMER_ROWS, q)),
            k: of(tile.keys, k),
            v: of(tile.keys, v),
            out: (!packs_gqa && !has_8_bit_scores(config)).then(|| of(CONSUMER_ROWS, v)),
        };
        Launch {
            packs_gqa,
            is_persistent: is_persistent(config),
            boxes: (!gathers_kv(config)).then_some(boxes),
        }
    }
}

impl Tiles for Wgmma {
    fn default_tile(&self, config: &Config, entry: Entry, room: SharedMemory) -> Option<Tile> {
        match entry {
            // A `wgmma` has 64 rows, so decoding takes the `mma.sync` tile. Hopper only emulates that in FP8,
            // which is worth it where a cache is read.
            Entry::Decode if has_8_bit_scores(config) && !gathers_kv(config) => None,
            Entry::Decode => Mma.default_tile(config, entry, room),
            _ => Some(self.tile(config, entry, shapes(config).next().unwrap_or(shape(SMALLEST)))),
        }
    }

    fn tile(&self, config: &Config, entry: Entry, shape: TileShape) -> Tile {
        if entry == Entry::Decode {
            return Mma.tile(config, entry, shape);
        }
        let row_bytes = |width: u32| match has_8_bit_scores(config) {
            true => in_panels(width, width),
            false => 2 * width.next_multiple_of(32),
        };
        let (qk, v) = (row_bytes(config.head_dim.qk), row_bytes(config.head_dim.v));
        let stage = |rows: u32, row_bytes: u32| rows * row_bytes + BARRIER_BYTES;
        // An 8-bit V has a second pipeline, for its transpose.
        let copies_of_v = 1 + u32::from(has_8_bit_scores(config));
        let has_notes = match config.layout {
            Layout::Dense | Layout::Padded => false,
            Layout::Varlen => is_persistent(config),
            Layout::Paged => true,
        };
        let shared_bytes = shape.q_stages * stage(shape.rows, qk)
            + shape.kv_stages * (stage(shape.keys, qk) + copies_of_v * stage(shape.keys, v))
            + u32::from(widens_kv(config)) * shape.keys * (qk + v) / 2
            + u32::from(config.bias) * 2 * stage(shape.rows, row_bytes(shape.keys))
            + u32::from(has_notes) * 2 * stage(1, NOTE_BYTES);
        Tile { shared_bytes, ..Tile::new(shape) }
    }

    fn check(&self, config: &Config, tile: &Tile, entry: Entry) -> Result<(), String> {
        if entry == Entry::Decode {
            return Mma.check(config, tile, entry);
        }
        let TileShape { rows, keys, warps, q_stages, kv_stages, resident_blocks } = tile.shape();
        require(
            matches!(rows, 128 | 192) && warps == (1 + consumers(rows)) * WARPGROUP_WARPS,
            "a block has 12 or 16 warps: a producer warpgroup, and two or three consumers of 64 rows each",
        )?;
        require(resident_blocks == 1, "one block takes all the registers of an SM")?;
        require(q_stages <= 2, "Q has 1 or 2 stages")?;
        require(kv_stages >= 2, "K is loaded a tile ahead of V, which takes at least 2 stages")?;
        if has_8_bit_scores(config) {
            return require(
                rows == 128 && keys == 128,
                "the 8-bit kernels take 128 keys, and as many rows",
            );
        }
        require(
            matches!(keys, 32 | 64 | 80 | 96 | 128 | 160 | 192),
            "the 16-bit kernels take 32, 64, 80, 96, 128, 160 or 192 keys",
        )?;
        require(
            !gathers_kv(config) || keys <= 128,
            "each of the producer's 128 threads finds the address of one key",
        )?;
        require(
            !config.bias || (rows == 128 && keys.is_multiple_of(32)),
            "a tile of the bias has 128 rows, and a multiple of 32 keys",
        )?;
        // One tile's scores are computed while the 16-bit weights of the tile before are multiplied by V. A bias
        // takes as many registers as those weights.
        let columns =
            config.head_dim.v.next_multiple_of(32) + keys + (1 + u32::from(config.bias)) * keys / 2;
        require(
            consumers(rows) == 2 || columns <= 256,
            "three consumers have 160 registers each, of which accumulators may take 128",
        )?;
        check_accumulators(CONSUMER_ROWS / WARPGROUP_WARPS, columns)
    }

    fn alternatives(&self, config: &Config, entry: Entry, usual: &Tile) -> Vec<TileShape> {
        if entry == Entry::Decode {
            return Mma.alternatives(config, entry, usual);
        }
        let choices: &[Choice] = match config.head_dim.qk {
            _ if has_8_bit_scores(config) => &[[128, 128, 2, 2], [128, 128, 1, 4]],
            ..=64 => &[
                [192, 128, 2, 3],
                [128, 128, 2, 3],
                [128, 192, 2, 3],
                [192, 96, 2, 3],
                [128, 96, 2, 3],
                [128, 64, 2, 4],
                [128, 128, 2, 2],
            ],
            65..=128 => &[
                [128, 160, 2, 2],
                [128, 128, 1, 3],
                [192, 80, 2, 3],
                [128, 96, 2, 3],
                [128, 64, 2, 4],
                [128, 96, 1, 2],
                [128, 64, 1, 3],
            ],
            _ => &[[128, 96, 2, 2], [128, 80, 1, 3], [128, 64, 1, 3], [128, 32, 1, 4]],
        };
        let suits = |shape: &TileShape| match (consumers(shape.rows), shape.keys) {
            (2, ..=128) => true,
            (2, 160) => !is_heavy(config) && !config.is_sparse(),
            _ => is_lean(config),
        };
        fitted(config, choices).chain(shapes(config)).filter(suits).collect()
    }
}

fn consumers(rows: u32) -> u32 {
    rows / CONSUMER_ROWS
}

/// Whether the producer turns an e4m3 KV cache into the queries' type.
fn widens_kv(config: &Config) -> bool {
    config.kv_dtype.bytes() < config.dtype.bytes()
}

/// Whether K and V come by `cp.async`. TMA can neither follow a block table, nor stop short of a sequence's padding,
/// nor convert.
fn gathers_kv(config: &Config) -> bool {
    matches!(config.layout, Layout::Paged | Layout::Padded) || widens_kv(config)
}

/// Packing pays where sequences may be short, or a window narrow.
fn packs_gqa(config: &Config) -> bool {
    let is_plain =
        config.layout == Layout::Dense && !config.split_kv && config.mask != Mask::Window;
    gathers_kv(config) || !(is_plain || has_8_bit_scores(config))
}

/// A persistent kernel deals tiles out beforehand. The keys of a cache, of a padded batch or of a split are too
/// uneven for that.
fn is_persistent(config: &Config) -> bool {
    !matches!(config.layout, Layout::Paged | Layout::Padded) && !config.split_kv
}

/// The width of the panels of a tile with rows of `row_bytes`. A 16-bit row is padded to a multiple of 64 bytes.
fn swizzle_bytes(config: &Config, row_bytes: u32) -> u32 {
    match has_8_bit_scores(config) {
        true => panel_bytes(row_bytes),
        false if row_bytes.next_multiple_of(64).is_multiple_of(128) => 128,
        false => 64,
    }
}

/// A tile's rows and keys, and its stages for Q and for K and V.
type Choice = [u32; 4];

/// Legal with every option and head dim.
const SMALLEST: Choice = [128, 32, 1, 2];

fn shape([rows, keys, q_stages, kv_stages]: Choice) -> TileShape {
    let warps = (1 + consumers(rows)) * WARPGROUP_WARPS;
    TileShape { q_stages, kv_stages, ..TileShape::new(rows, keys, warps) }
}

/// Whether there are registers for a third consumer, which leaves the producer too few to gather rows without spilling.
fn is_lean(config: &Config) -> bool {
    !packs_gqa(config) && !is_heavy(config) && !config.is_sparse()
}

/// The legal tiles that are worth having, the default first. A second Q stage hides the next tile's loads behind
/// this one's epilogue, and 128 keys meet a causal diagonal without waste.
fn shapes(config: &Config) -> impl Iterator<Item = TileShape> {
    let HeadDim { qk, v } = config.head_dim;
    let choices: &[Choice] = match (qk, v) {
        _ if has_8_bit_scores(config) => &[[128, 128, 2, 3], [128, 128, 2, 2]],
        // A wider tile would visit the blocks of two columns of the mask.
        _ if config.block_mask == BlockSide::Of64 => {
            &[[128, 64, 2, 4], [128, 64, 2, 2], [128, 64, 1, 2]]
        }
        // Models with such heads have windows of about 128 keys, which larger tiles would mostly miss.
        (..=64, _) if config.mask == Mask::Window => {
            &[[128, 96, 2, 3], [128, 64, 2, 4], [128, 128, 2, 3]]
        }
        // The softmax is the longer part here, and a third consumer keeps the tensor cores busy under it.
        (..=64, _) if is_lean(config) => &[[192, 128, 2, 3], [128, 128, 2, 3]],
        (..=64, _) => &[[128, 128, 2, 3], [128, 128, 2, 2]],
        (..=128, _) => &[
            [128, 128, 2, 2],
            [128, 160, 2, 2],
            [128, 128, 1, 3],
            [128, 96, 2, 3],
            [128, 128, 1, 2],
            [128, 64, 2, 2],
        ],
        (_, ..=128) => &[[128, 128, 1, 2], [128, 96, 2, 2], [128, 64, 2, 2], [128, 64, 1, 2]],
        (..=192, _) => &[[128, 96, 2, 2], [128, 96, 1, 2], [128, 64, 2, 2], [128, 64, 1, 2]],
        _ => &[[128, 80, 1, 2], [128, 64, 1, 2]],
    };
    fitted(config, choices)
}

/// Those of `choices` that are legal, fit in shared memory, and do not straddle the blocks of a mask.
fn fitted(config: &Config, choices: &[Choice]) -> impl Iterator<Item = TileShape> {
    let room = Architecture::of(Sm(90)).map_or(0, |row| row.shared_bytes);
    choices.iter().filter_map(move |&choice| {
        let mut shape = shape(choice);
        // A block with one tile has one Q.
        if !is_persistent(config) && packs_gqa(config) {
            shape.q_stages = 1;
        }
        let tile = Wgmma.tile(config, Entry::Forward, shape);
        let is_legal = Wgmma.check(config, &tile, Entry::Forward).is_ok()
            && (!config.split_kv || Tile::SPLIT_MULTIPLE.is_multiple_of(shape.keys))
            // The 8-bit kernels have no tile as narrow as a block of 64.
            && (has_8_bit_scores(config) || config.block_mask.tokens().is_multiple_of(shape.keys as usize));
        (is_legal && tile.shared_bytes <= room).then_some(shape)
    })
}
