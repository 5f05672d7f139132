//! Merging the results of two calls, within autograd.

use std::sync::Arc;

use attn_runtime::engine::Engine;
use attn_runtime::request::{Array, MergeBackwardRequest, MergeRequest, Operand, Role};
use candle_core::{DType, Result, Tensor};

use crate::error::wrap;
use crate::graph::join_with_lse;
use crate::memory::{Inputs, Output, cuda_device};

/// The first part's output and log-sum-exp, and then the second's.
type Parts = [Tensor; 4];

pub(crate) fn run(engine: &Arc<Engine>, parts: Parts) -> Result<(Tensor, Tensor)> {
    let [out, lse] = forward(engine, &parts)?;
    if !parts.iter().any(Tensor::track_op) {
        return Ok((out.into_tensor(), lse.into_tensor()));
    }
    let (engine, saved) = (engine.clone(), parts.clone());
    join_with_lse(&parts, [out, lse], move |_, d_out, d_lse| {
        backward(&engine, &saved, d_out, d_lse)
    })
}

fn forward(engine: &Engine, parts: &Parts) -> Result<[Output; 2]> {
    let (inputs, read) = read(parts)?;
    let out = Output::new(inputs.device, parts[0].dims(), parts[0].dtype(), true)?;
    let lse = Output::new(inputs.device, &lse_dims(&parts[0]), DType::F32, true)?;
    let request = MergeRequest { parts: read, out: out.operand()?, lse: Some(lse.array()) };
    // SAFETY: the parts were checked against their storage, which is on this device and locked, and
    // the outputs were made to measure. cudarc frees all of them in the order of the stream.
    unsafe { engine.merge(&inputs.stream, &request) }.map_err(wrap)?;
    Ok([out, lse])
}

/// The gradient of each of `parts`.
fn backward(
    engine: &Engine,
    parts: &Parts,
    d_out: &Tensor,
    d_lse: Option<&Tensor>,
) -> Result<Vec<Tensor>> {
    let (d_out, d_lse) = (d_out.contiguous()?, d_lse.map(Tensor::contiguous).transpose()?);
    let (mut inputs, read) = read(parts)?;
    // A log-sum-exp may have more elements than the merge reads.
    let gradients = (parts.iter().zip([true, false, true, false]))
        .map(|(part, is_covered)| Output::new(inputs.device, part.dims(), part.dtype(), is_covered))
        .collect::<Result<Vec<_>>>()?;
    let request = MergeBackwardRequest {
        parts: read,
        d_out: inputs.operand("d_out", &d_out)?,
        d_lse: d_lse.as_ref().map(|d_lse| inputs.array(Role::DLse, d_lse)).transpose()?,
        of_parts: [
            (gradients[0].operand()?, gradients[1].array()),
            (gradients[2].operand()?, gradients[3].array()),
        ],
    };
    // SAFETY: as in `forward`.
    unsafe { engine.merge_backward(&inputs.stream, &request) }.map_err(wrap)?;
    drop(inputs);
    Ok(gradients.into_iter().map(Output::into_tensor).collect())
}

fn read(
    [first, first_lse, second, second_lse]: &Parts,
) -> Result<(Inputs<'_>, [(Operand, Array); 2])> {
    let mut inputs = Inputs::on(cuda_device("the first part", first.device())?);
    let parts = [
        (inputs.operand("the first part", first)?, inputs.array(Role::Lse, first_lse)?),
        (inputs.operand("the second part", second)?, inputs.array(Role::Lse, second_lse)?),
    ];
    Ok((inputs, parts))
}

/// `[batch, heads, queries]` or `[heads, tokens]`, for an output that has 4 or 3 dims.
fn lse_dims(out: &Tensor) -> Vec<usize> {
    let mut dims = out.dims()[..out.rank() - 1].to_vec();
    dims.swap(out.rank() - 3, out.rank() - 2);
    dims
}
