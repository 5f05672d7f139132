//! The launches of a backward call.

use attn_spec::params::{BackwardParams, Params, Schedule, TileLists};
use attn_spec::{Entry, Mask, records};

use super::passes::product;
use super::tiling::Tiling;
use super::workspace::Arena;
use super::{Extra, Program, Steps};
use crate::Result;
use crate::request::{Gradients, Role};

/// Up to this many blocks for each SM, a masked launch for dK and dV takes all its longest blocks first.
const SHORT_WAVES: u64 = 8;

impl Program<'_> {
    /// Takes the memory for what is kept of each query.
    pub(super) fn place_terms(&self, arena: &mut Arena) -> BackwardParams {
        let sizes = &self.sizes;
        let queries = [sizes.heads, sizes.batch(), sizes.q.tokens];
        let mut placed = BackwardParams {
            terms: arena.tensor(queries, records::TERMS),
            bases: arena.tensor(queries, records::BASE),
            has_bases: arena
                .tensor([sizes.heads, sizes.sequences, sizes.q.tokens.min(1)], records::HAS_BASES),
            ..BackwardParams::default()
        };
        if self.kernel.entries.contains(Entry::RoundDQ) {
            // Each panel has every head.
            let heads = sizes.heads.saturating_mul(self.q_panels());
            placed.q_sums = arena.tensor([heads, queries[1], queries[2]], records::Q_SUMS);
            placed.q_panel_stride = placed.q_sums.head_stride.wrapping_mul(sizes.heads as i64);
        }
        placed
    }

    fn q_panels(&self) -> u64 {
        self.kernel.config.head_dim.qk.div_ceil(records::Q_SUMS_WIDTH).into()
    }

    /// Takes all the memory of the call, or all but that of its split over heads.
    pub(super) fn place_backward(&self, arena: &mut Arena, with_splits: bool) {
        self.place_terms(arena);
        self.place_lists(self.backward_sortings(), arena);
        if with_splits {
            let [_, keys] = self.backward_tilings();
            self.place_key_parts(&keys, self.head_splits(&keys), arena);
        }
    }

    /// Those of the launches for dQ, and for dK and dV.
    pub(super) fn backward_tilings(&self) -> [Tiling; 2] {
        let rows = [self.kernel.d_q_tile, self.kernel.d_kv_tile]
            .map(|tile| tile.map_or(self.kernel.prepared_rows(), |tile| tile.rows));
        self.unpacked_tilings(rows)
    }

    /// Those of the slow launches for coarse log-sum-exps. The small launches over the queries take the first too.
    pub(super) fn refining_tilings(&self) -> [Tiling; 2] {
        self.unpacked_tilings([self.kernel.prepared_rows(); 2])
    }

    /// Blocks that own keys stream Q, dO and the sums of dQ, so it is those that a section keeps in L2.
    fn key_schedule(&self, keys: &Tiling) -> Schedule {
        let (config, sizes) = (&self.kernel.config, &self.sizes);
        let has_sums = self.kernel.entries.contains(Entry::RoundDQ);
        let query_bytes =
            u64::from((config.head_dim.qk + config.head_dim.v) * config.dtype.bytes())
                + u64::from(has_sums) * self.q_panels() * records::Q_SUMS;
        let cached =
            self.device.l2_bytes / 2 / product([sizes.group, sizes.q.max_len, query_bytes]).max(1);
        // In a short launch, a long block that starts late costs more than the cache saves.
        let is_short = keys.blocks() <= SHORT_WAVES * u64::from(self.device.multiprocessors);
        keys.schedule(
            sizes,
            if is_short && config.mask != Mask::None { u64::MAX } else { cached.max(1) },
        )
    }

    pub(super) fn backward(
        &self,
        gradients: &Gradients,
        mut params: Params,
        mut arena: Arena,
        steps: &mut impl Steps,
    ) -> Result<()> {
        let (kernel, sizes) = (self.kernel, &self.sizes);
        let [d_q, d_k, d_v] = gradients.of_inputs.map(|operand| operand.to_param());
        let d_lse = self.request.arrays[Role::DLse]
            .map(|array| self.request.as_param(Role::DLse, &array, &self.sizes));
        let mut extra = BackwardParams {
            d_out: gradients.d_out.to_param(),
            d_q,
            d_k,
            d_v,
            d_lse: d_lse.unwrap_or_default(),
            d_bias: gradients.d_bias.map(|d_bias| d_bias.to_param()).unwrap_or_default(),
            d_sinks: self.request.address_of(Role::DSinks),
            ..self.place_terms(&mut arena)
        };
        let ([queries, keys], [rows, refined_keys]) =
            (self.backward_tilings(), self.refining_tilings());
        let lists: [TileLists; 2] =
            self.lists(self.backward_sortings(), &params, &mut arena, steps)?;
        let (of_queries, of_keys) = (lists[0], lists[usize::from(kernel.d_q_tile.is_some())]);

        let mut splits = self.head_splits(&keys);
        extra.key_parts = self.place_key_parts(&keys, splits, &mut arena);
        if arena.needed() > self.request.len_of(Role::Workspace) as u64 {
            (splits, extra.key_parts) = (1, 0);
        }
        (extra.head_splits, extra.split_heads) =
            (splits as i32, sizes.group.div_ceil(splits) as i32);

        let sums = extra.q_panel_stride as u64 * self.q_panels() / size_of::<f32>() as u64;
        if sums > 0 {
            steps.fill(extra.q_sums.address, 0.0, sums as usize)?;
        }
        if kernel.entries.contains(Entry::PadGradients) {
            let grid = self.padding_grid(sizes.q.tokens.max(sizes.kv.tokens));
            steps.launch(Entry::PadGradients, grid, &params, Extra::Backward(&extra))?;
        }
        let summing =
            if splits > 1 { keys.tile_rows as u32 / records::KEYS_SUMMED_AT_ONCE } else { 0 };
        let sinks = if extra.d_sinks == 0 { 0 } else { sizes.heads };
        for (entry, tiling, blocks, y) in [
            (Entry::Prepare, &rows, rows.blocks(), 1),
            (Entry::DQ, &queries, queries.blocks(), 1),
            (Entry::DKv, &keys, keys.blocks() * splits, 1),
            (Entry::RoundDQ, &rows, rows.blocks(), 1),
            (Entry::SumDKv, &keys, keys.blocks(), summing),
            // This mends the terms of rows with large scores, which the launches after it read.
            (Entry::RefineQ, &rows, rows.blocks(), 1),
            (Entry::Refine, &refined_keys, refined_keys.blocks(), 1),
            (Entry::DSinks, &rows, sinks, 1),
        ] {
            if !kernel.entries.contains(entry) {
                continue;
            }
            params.schedule = match entry {
                Entry::DKv | Entry::SumDKv => self.key_schedule(tiling),
                _ => self.schedule(tiling),
            };
            params.lists = if entry == Entry::DQ { of_queries } else { of_keys };
            let grid =
                [blocks as u32, y, kernel.tile_of(entry).map_or(1, |tile| tile.column_blocks)];
            let with_d_out = Params { out: extra.d_out, ..params };
            let boxes = kernel.backward_boxes(entry);
            match boxes.map(|boxes| self.tensor_maps(&boxes, &with_d_out, steps)).transpose()? {
                Some(maps) => {
                    steps.launch(entry, grid, &params, Extra::BackwardAndMaps(&extra, &maps))
                }
                None => steps.launch(entry, grid, &params, Extra::Backward(&extra)),
            }?;
        }
        self.sum_bias_gradient(&params, &extra, steps)
    }
}
