//! The launches of a backward call.

use attn_spec::params::{BackwardParams, Params};
use attn_spec::{Entry, records};

use super::tiling::Tiling;
use super::workspace::Arena;
use super::{Extra, Program, Steps};
use crate::Result;
use crate::request::{Gradients, Role};

impl Program<'_> {
    /// Takes the memory for what is kept of each query.
    pub(super) fn place_terms(&self, arena: &mut Arena) -> BackwardParams {
        let sizes = &self.sizes;
        let queries = [sizes.heads, sizes.batch(), sizes.q.tokens];
        BackwardParams {
            terms: arena.tensor(queries, records::TERMS),
            bases: arena.tensor(queries, records::BASE),
            has_bases: arena
                .tensor([sizes.heads, sizes.sequences, sizes.q.tokens.min(1)], records::HAS_BASES),
            ..BackwardParams::default()
        }
    }

    pub(super) fn backward_tilings(&self) -> [Tiling; 2] {
        let rows = [self.kernel.d_q_tile, self.kernel.d_kv_tile]
            .map(|tile| tile.map_or(1, |tile| tile.rows));
        self.unpacked_tilings(rows)
    }

    pub(super) fn backward(
        &self,
        gradients: &Gradients,
        mut params: Params,
        mut arena: Arena,
        steps: &mut impl Steps,
    ) -> Result<()> {
        let [d_q, d_k, d_v] = gradients.of_inputs.map(|operand| operand.to_param());
        let d_lse = self.request.arrays[Role::DLse]
            .map(|array| self.request.as_param(Role::DLse, &array, &self.sizes));
        let extra = BackwardParams {
            d_out: gradients.d_out.to_param(),
            d_q,
            d_k,
            d_v,
            d_lse: d_lse.unwrap_or_default(),
            d_bias: gradients.d_bias.map(|d_bias| d_bias.to_param()).unwrap_or_default(),
            d_sinks: self.request.address_of(Role::DSinks),
            ..self.place_terms(&mut arena)
        };
        let [queries, keys] = self.backward_tilings();
        let parts = self.kernel.d_kv_tile.map_or(1, |tile| tile.column_blocks);
        let sinks = if extra.d_sinks == 0 { 0 } else { self.sizes.heads };
        let [of_queries, of_keys] =
            self.lists(self.backward_sortings(), &params, &mut arena, steps)?;
        if self.kernel.entries.contains(Entry::PadGradients) {
            let grid = self.padding_grid(self.sizes.q.tokens.max(self.sizes.kv.tokens));
            steps.launch(Entry::PadGradients, grid, &params, Extra::Backward(&extra))?;
        }
        for (entry, tiling, blocks, parts) in [
            (Entry::Prepare, &queries, queries.blocks(), 1),
            // This mends the terms of rows with large scores, which the launches after it read.
            (Entry::DQ, &queries, queries.blocks(), 1),
            (Entry::DKv, &keys, keys.blocks(), parts),
            (Entry::Refine, &keys, keys.blocks(), parts),
            (Entry::DSinks, &queries, sinks, 1),
        ] {
            if !self.kernel.entries.contains(entry) {
                continue;
            }
            params.schedule = self.schedule(tiling);
            params.lists = if entry == Entry::DQ { of_queries } else { of_keys };
            steps.launch(entry, [blocks as u32, 1, parts], &params, Extra::Backward(&extra))?;
        }
        self.sum_bias_gradient(&params, &extra, steps)
    }
}
