//! Running a call within autograd.

use attn_runtime::request::Role;
use candle_core::{Result, Tensor};

use crate::attention::{Attention, Forward, Statistics};
use crate::error::invalid;
use crate::graph::{join, join_with_lse};
use crate::memory::Output;

/// Runs `attention`, and gives its output and these `statistics`. Gradients flow through the output and the
/// log-sum-exp.
pub(crate) fn run(
    mut attention: Attention,
    statistics: Statistics,
) -> Result<(Tensor, Vec<Tensor>)> {
    let mut inputs = attention.differentiable();
    // Running is fine with one, as in inference on variables. Training must not go on without its gradient.
    let constant = attention.tracked_constant().map(|(name, tensor)| {
        inputs.push(tensor.clone());
        name
    });
    if !inputs.iter().any(Tensor::track_op) {
        let Forward { out, statistics } = attention.forward(statistics)?;
        return Ok((out.into_tensor(), statistics.into_iter().map(Output::into_tensor).collect()));
    }
    // The caller may advance it before the backward pass.
    if let Some(state) = &mut attention.arrays[Role::DropoutState] {
        *state = state.detach().copy()?;
    }

    let Forward { out, statistics: mut written } =
        attention.forward(statistics.max(Statistics::Lse))?;
    let lse = written.remove(0);
    let backward =
        move |results: &[Tensor; 2], d_out: &Tensor, d_lse: Option<&Tensor>| match constant {
            Some(name) => {
                Err(invalid!("attn gives no gradient for {name}; pass it through `detach`"))
            }
            None => attention.backward(results, d_out, d_lse),
        };
    if statistics == Statistics::None {
        let lse = lse.into_tensor();
        let backward =
            move |out: &Tensor, d_out: &Tensor| backward(&[out.clone(), lse.clone()], d_out, None);
        return Ok((join(&inputs, out, backward)?, Vec::new()));
    }
    let (out, lse) = join_with_lse(&inputs, [out, lse], backward)?;
    Ok((out, [lse].into_iter().chain(written.into_iter().map(Output::into_tensor)).collect()))
}
