//! What tuning can choose. None of it changes the precision or the range of a kernel.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Deserializer, Serialize};

use crate::text::list;
use crate::tile::require;
use crate::{Entry, Family, Kernel, Tile, TileShape};

/// One way to run a kernel. What it leaves out is the family's default.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    /// The kernel family.
    pub family: Family,
    /// The tiles of some entry points.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "read_tiles")]
    pub tiles: BTreeMap<Entry, TileShape>,
    /// How the work is shared out.
    #[serde(default, skip_serializing_if = "Splitting::is_default")]
    pub split: Splitting,
}

impl Setup {
    /// The defaults of `family`.
    pub const fn of(family: Family) -> Self {
        Self { family, tiles: BTreeMap::new(), split: Splitting::DEFAULT }
    }

    /// Whether it changes nothing about its family's kernel.
    pub fn is_plain(&self) -> bool {
        *self == Self::of(self.family)
    }

    /// Whether a failure in this setup rules out `other` too. Other tiles are one cubin, however its work is split.
    pub fn condemns(&self, other: &Self) -> bool {
        let has_its_cubin = !self.tiles.is_empty() && self.tiles == other.tiles;
        self == other || self.family == other.family && (self.is_plain() || has_its_cubin)
    }

    /// `usual`, a kernel of this family with its default tiles, in this setup; or why it cannot have it.
    pub fn applied_to(&self, usual: &Kernel) -> Result<Kernel, String> {
        let shapes = Vec::from_iter(self.tiles.iter().map(|(&entry, &shape)| (entry, shape)));
        let kernel = usual.retiled(&shapes)?;
        self.split.check(&kernel).map(|()| kernel)
    }
}

/// Such as `mma, forward m64n64w4b2, split_keys 512`.
impl Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiles =
            self.tiles.iter().map(|(entry, shape)| format!("{} {shape}", tile_name(*entry)));
        let split = (!self.split.is_default()).then(|| self.split.to_string());
        f.write_str(&list([self.family.to_string()].into_iter().chain(tiles).chain(split)))
    }
}

/// Only the entry points that have a tile belong to the file's format.
fn read_tiles<'de, D: Deserializer<'de>>(
    source: D,
) -> Result<BTreeMap<Entry, TileShape>, D::Error> {
    #[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Tiled {
        Forward,
        Decode,
        DQ,
        DKv,
    }
    let entry = |tiled| match tiled {
        Tiled::Forward => Entry::Forward,
        Tiled::Decode => Entry::Decode,
        Tiled::DQ => Entry::DQ,
        Tiled::DKv => Entry::DKv,
    };
    let tiles = BTreeMap::<Tiled, TileShape>::deserialize(source)?;
    Ok(tiles.into_iter().map(|(tiled, shape)| (entry(tiled), shape)).collect())
}

fn tile_name(entry: Entry) -> String {
    match entry {
        Entry::DQ => "d_q".into(),
        Entry::DKv => "d_kv".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

/// How the host shares a call's work among blocks. None of it needs compiling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Splitting {
    /// The fewest keys in an automatic split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split_keys: Option<u32>,
    /// The most automatic splits of one sequence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub most_splits: Option<u32>,
    /// The most rows (queries times the heads that share a tile) of a sequence that takes the decode tile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decode_rows: Option<u32>,
    /// Whether the heads of a GQA group share a forward tile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pack_heads: Option<bool>,
    /// The blocks among which a GQA group is split for dK and dV, as far as the workspace has room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head_splits: Option<u32>,
}

impl Splitting {
    /// Leaves everything to the host's own estimates.
    pub const DEFAULT: Self = Self {
        split_keys: None,
        most_splits: None,
        decode_rows: None,
        pack_heads: None,
        head_splits: None,
    };
    /// Beyond this, combining the splits takes longer than the keys that they spare.
    pub const MOST_SPLITS: u32 = 256;

    /// Whether it is [`Self::DEFAULT`].
    pub fn is_default(&self) -> bool {
        *self == Self::DEFAULT
    }

    /// Says why `kernel` cannot share out its work so, if it cannot.
    pub fn check(&self, kernel: &Kernel) -> Result<(), String> {
        let Self { split_keys, most_splits, decode_rows, pack_heads, head_splits } = *self;
        let config = &kernel.config;
        require(
            config.split_kv || (split_keys, most_splits) == (None, None),
            "`split_keys` and `most_splits` need `split_kv`",
        )?;
        require(
            split_keys.is_none_or(|keys| {
                (1..=1 << 20).contains(&keys) && keys.is_multiple_of(Tile::SPLIT_MULTIPLE)
            }),
            "`split_keys` must be a multiple of 128, up to 1,048,576",
        )?;
        require(
            most_splits.is_none_or(|most| (1..=Self::MOST_SPLITS).contains(&most)),
            "`most_splits` must be from 1 to 256",
        )?;
        require(
            decode_rows.is_none_or(|rows| kernel.decode_tile.is_some_and(|tile| rows <= tile.rows)),
            "`decode_rows` needs a decode tile with at least that many rows",
        )?;
        // The bound on a workspace counts the tile lists of packed heads.
        require(
            pack_heads.is_none() || (kernel.launch().packs_gqa && !config.is_sparse()),
            "`pack_heads` needs a kernel that can pack them, without a sparse mask",
        )?;
        require(
            head_splits.is_none_or(|splits| splits >= 1 && kernel.entries.contains(Entry::SumDKv)),
            "`head_splits` must be at least 1, and needs a backward pass on tensor cores",
        )
    }
}

/// Such as `split_keys 512, most_splits 16`.
impl Display for Splitting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { split_keys, most_splits, decode_rows, pack_heads, head_splits } = *self;
        let counts = [
            ("split_keys", split_keys),
            ("most_splits", most_splits),
            ("decode_rows", decode_rows),
            ("head_splits", head_splits),
        ];
        let counts =
            counts.into_iter().filter_map(|(name, count)| Some(format!("{name} {}", count?)));
        f.write_str(&list(counts.chain(pack_heads.map(|packs| format!("pack_heads {packs}")))))
    }
}
