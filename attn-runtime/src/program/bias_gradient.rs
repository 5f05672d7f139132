//! The launch for the gradient of the bias, which has a block for each tile of that gradient.

use attn_spec::Entry;
use attn_spec::params::{BackwardParams, Params};

use super::passes::product;
use super::{Extra, Program, Steps};
use crate::Result;

impl Program<'_> {
    /// The gradient's `[batch, queries, heads, keys]`; or zeros, if the call asks for none. In a packed batch it may
    /// be larger than any sequence.
    fn d_bias_shape(&self) -> [u64; 4] {
        self.request
            .d_bias()
            .map_or([0; 4], |d_bias| d_bias.geometry.shape().map(|size| size as u64))
    }

    /// The most queries or keys that the kernel has to count.
    pub(super) fn d_bias_positions(&self) -> u64 {
        let [_, queries, _, keys] = self.d_bias_shape();
        queries.max(keys)
    }

    pub(super) fn d_bias_blocks(&self) -> u64 {
        let [batch, queries, heads, keys] = self.d_bias_shape();
        self.kernel.d_bias_tile.map_or(0, |tile| {
            product([
                batch,
                heads,
                queries.div_ceil(tile.rows.into()),
                keys.div_ceil(tile.keys.into()),
            ])
        })
    }

    /// To be called once the terms of every query are final.
    pub(super) fn sum_bias_gradient(
        &self,
        params: &Params,
        extra: &BackwardParams,
        steps: &mut impl Steps,
    ) -> Result<()> {
        if self.request.d_bias().is_none() {
            return Ok(());
        }
        let [_, d_bias_queries, _, d_bias_keys] = self.d_bias_shape().map(|size| size as i32);
        let extra = BackwardParams { d_bias_queries, d_bias_keys, ..*extra };
        let grid = [self.d_bias_blocks() as u32, 1, 1];
        steps.launch(Entry::DBias, grid, params, Extra::Backward(&extra))
    }
}
