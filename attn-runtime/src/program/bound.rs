//! A workspace that is enough for every call that is no larger than a given one.
//!
//! What one call needs does not grow with it: a full batch may need no splits, and a light one many. Each
//! term here does grow with every count, and is at least what `passes` can give.

use attn_spec::params::Params;
use attn_spec::{Entry, Layout, Quant};

use super::Program;
use super::passes::{
    BALANCING_WAVES, MOST_AUTOMATIC_SPLITS, MOST_SPLIT_ROWS, fewest_keys, product,
};
use super::workspace::Arena;
use crate::request::{Sizes, Splits};

impl Program<'_> {
    /// This program's sizes are the limits, as those of a packed call.
    pub(crate) fn workspace_bound(&self) -> u64 {
        let config = &self.kernel.config;
        let [mut forward, mut backward] = [Arena::at(0); 2];
        if config.quant != Quant::None {
            self.place_quantised(&mut Params::default(), &mut forward);
        }
        // Without a plan, sequences that are too long for splits of a fixed size have a launch of their own.
        let long = (config.split_kv && !self.has_plan()).then_some(Entry::Forward);
        for entry in [Entry::Decode, Entry::Forward].into_iter().chain(long) {
            self.place_most_lists(entry, &mut forward);
        }
        if config.split_kv {
            let rows = self.most_automatic_parts().max(self.most_fixed_parts());
            self.place_splits(self.has_plan() && rows > 0, rows, &mut forward);
        }
        if config.backward {
            self.place_terms(&mut backward);
            self.place_most_lists(Entry::DQ, &mut backward);
            self.place_most_lists(Entry::DKv, &mut backward);
            self.place_most_key_parts(&mut backward);
        }
        forward.needed().max(backward.needed())
    }

    fn has_plan(&self) -> bool {
        self.kernel.entries.contains(Entry::Plan)
    }

    /// The rows of a batch with `tokens` queries that have room when it is split. Without a plan they include
    /// the rest of each sequence's last tile.
    fn rows_with_room(&self, tokens: u64) -> u64 {
        let Sizes { sequences, heads, .. } = self.sizes;
        let padding = match self.kernel.config.layout {
            _ if self.has_plan() => 0,
            Layout::Dense => tokens,
            _ => sequences.saturating_mul(self.kernel.tile.rows.into()),
        };
        tokens.saturating_add(padding).saturating_mul(heads)
    }

    fn most_automatic_parts(&self) -> u64 {
        let waves = if self.has_plan() { BALANCING_WAVES } else { 1 };
        let tiles = [Entry::Decode, Entry::Forward].map(|entry| self.kernel.tile_of(entry));
        let of_waves = tiles
            .into_iter()
            .flatten()
            .map(|tile| waves * self.device.resident_blocks(tile) * u64::from(tile.rows));
        let splits =
            (self.sizes.kv.max_len / fewest_keys(Entry::Decode)).min(MOST_AUTOMATIC_SPLITS);
        // The heads of a lone query fill no whole number of tiles either, and it has no plan.
        let rows = self.rows_with_room(self.sizes.q.tokens).max(self.sizes.heads.saturating_mul(2));
        if splits > 1 { rows.saturating_mul(splits).min(of_waves.sum()) } else { 0 }
    }

    fn most_fixed_parts(&self) -> u64 {
        let Sizes { sequences, heads, q, kv, .. } = self.sizes;
        match self.request.splits() {
            Some(Splits::Count(count @ 2..)) => {
                product([self.rows_with_room(q.tokens), count.into()])
            }
            Some(Splits::Size(size)) => {
                let rows = match self.kernel.config.layout {
                    _ if self.has_plan() => product([sequences.min(q.tokens), heads]),
                    Layout::Dense => {
                        self.rows_with_room(q.tokens.min(product([sequences, MOST_SPLIT_ROWS])))
                    }
                    _ => self.rows_with_room(q.tokens),
                };
                product([rows, kv.max_len.div_ceil(size.into()).max(1)])
            }
            _ => 0,
        }
    }
}
