//! The backward pass of a merge, without its Rust types.

use attn_spec::Config;
use attn_spec::params::MergeBackwardParams;

use super::extents::Extents;
use super::validate::AXES;
use super::{Array, MergeRequest, Operand};
use crate::Result;
use crate::error::require;

/// The gradients of a merged result, and where those of its two parts go.
#[derive(Clone, Copy, Debug)]
pub struct MergeBackwardRequest {
    /// Each output that was merged, with its log-sum-exp.
    pub parts: [(Operand, Array); 2],
    /// The gradient of the merged output.
    pub d_out: Operand,
    /// That of the merged log-sum-exp, if it has one.
    pub d_lse: Option<Array>,
    /// Where the gradients of `parts` go.
    pub of_parts: [(Operand, Array); 2],
}

impl MergeBackwardRequest {
    /// The merge itself, with `d_out` standing in for its output.
    pub(crate) fn forward(&self) -> MergeRequest {
        MergeRequest { parts: self.parts, out: self.d_out, lse: None }
    }

    /// The config nearest to `config` whose kernels have this pass.
    pub(crate) fn needed(&self, config: &Config) -> Config {
        Config { backward: true, ..self.forward().needed(config) }
    }

    pub(crate) fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.parts.iter().chain(&self.of_parts).map(|(operand, _)| operand).chain([&self.d_out])
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { parts: [first, second], d_out, d_lse, of_parts: [d_first, d_second] } = *self;
        let (rows, mut extents) = (self.forward().rows(), Extents::default());
        for (name, operand, lse_name, lse, is_written) in [
            ("d_out", d_out, "d_lse", d_lse, false),
            ("the first part", first.0, "the first part's lse", Some(first.1), false),
            ("the second part", second.0, "the second part's lse", Some(second.1), false),
            ("the first part's d_out", d_first.0, "the first part's d_lse", Some(d_first.1), true),
            (
                "the second part's d_out",
                d_second.0,
                "the second part's d_lse",
                Some(d_second.1),
                true,
            ),
        ] {
            let [shape, needed] = [operand, d_out].map(|one| one.geometry.shape());
            require!(shape == needed, "{name} is {shape:?}, and d_out is {needed:?} {AXES}");
            let [dtype, needed] = [operand.dtype, d_out.dtype];
            require!(dtype == needed, "{name} is {dtype}, and d_out is {needed}");
            extents.add_tensor(name, &operand, is_written)?;
            if let Some(Array { address, len }) = lse {
                require!(
                    len as u64 >= rows,
                    "{lse_name} has {len} elements, and needs {rows} for [batch, heads, queries]"
                );
                extents.add_floats(lse_name, address, rows, is_written)?;
            }
        }
        Ok(())
    }

    /// What the kernel takes beside the parameters of [`Self::forward`].
    pub(crate) fn params(&self) -> MergeBackwardParams {
        let [(d_first, d_first_lse), (d_second, d_second_lse)] = self.of_parts;
        MergeBackwardParams {
            d_out: self.d_out.to_param(),
            d_first: d_first.to_param(),
            d_second: d_second.to_param(),
            d_lse: self.d_lse.map_or(0, |d_lse| d_lse.address),
            d_first_lse: d_first_lse.address,
            d_second_lse: d_second_lse.address,
        }
    }
}
