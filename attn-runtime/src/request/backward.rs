//! Checks on what only a backward call has.

use attn_spec::inputs::Access;

use super::{Request, Role};
use crate::error::require;
use crate::{Result, invalid_argument};

impl Request {
    pub(super) fn check_backward(&self) -> Result<()> {
        for role in Role::ALL {
            let (name, is_given) = (role.name(), self.arrays.has(role));
            match role.access() {
                Access::Saved => require!(is_given, "the backward pass needs the forward's {name}"),
                Access::Statistic => require!(
                    !is_given,
                    "{name} belongs to the forward pass; leave it out of the backward"
                ),
                _ => {}
            }
        }
        require!(
            self.options.splits.is_none(),
            "splits belong to the forward pass; leave them out of the backward"
        );
        let gradients =
            self.gradients.iter().flat_map(|all| [all.d_out].into_iter().chain(all.of_inputs));
        let of = [("d_out", &self.out), ("dq", &self.q), ("dk", &self.k), ("dv", &self.v)];
        for (gradient, (name, tensor)) in gradients.zip(of) {
            let (dtype, needed) = (gradient.dtype, tensor.dtype);
            require!(dtype == needed, "{name} is {dtype}, and must be {needed}");
        }
        Ok(())
    }

    /// The bias's gradient has the bias's shape. Where the bias is expanded with a stride of 0, the caller chooses
    /// between the gradient of each copy and, by a size of 1, their sum.
    pub(super) fn check_d_bias(&self) -> Result<()> {
        let Some(d_bias) = self.d_bias() else { return Ok(()) };
        let bias =
            self.bias.ok_or_else(|| invalid_argument("d_bias needs a call with a bias".into()))?;
        let (dtype, needed) = (d_bias.dtype, bias.dtype);
        require!(dtype == needed, "d_bias is {dtype}, and must be {needed}");
        let [own, of_bias] = [d_bias.geometry.shape(), bias.geometry.shape()];
        let is_expanded =
            |axis: usize| bias.geometry.span() > 0 && bias.geometry.strides().get(axis) == Some(&0);
        let stored = |[batch, queries, heads, keys]: [usize; 4]| [batch, heads, queries, keys];
        require!(
            (0..4).all(|axis| own[axis] == of_bias[axis] || (own[axis] == 1 && is_expanded(axis))),
            "d_bias is {:?}, and must be {:?} like the bias, as [batch, heads, queries, keys]",
            stored(own),
            stored(of_bias)
        );
        Ok(())
    }
}
