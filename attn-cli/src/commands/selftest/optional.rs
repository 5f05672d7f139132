//! The inputs that a call may give or leave out. Some cases have each, where the rules let the kernel take it.

use attn_runtime::reference::gaussian;
use attn_spec::inputs::{Dropout, Role};
use fastrand::Rng;

use super::cases::Case;
use super::trial::Trial;
use crate::failure::Result;
use crate::host::HostCall;
use crate::subject::Loaded;

pub(super) fn add(loaded: &Loaded, trial: &mut Trial, case: Case) -> Result {
    let random = &mut Rng::with_seed(case.round as u64);
    if loaded.config.backward && case.round % 2 == 1 {
        add_d_lse(loaded, trial, random)?;
    }
    if matches!(case.round, 2 | 3) {
        add_dropout_state(loaded, &mut trial.call, random)?;
    }
    // A latent cache in two tensors.
    if case.round == 3
        && let Some(call) = trial.call.with_k_rope()
        && matches!(loaded.prepare(&call), Ok(Ok(_)))
    {
        trial.call = call;
    }
    Ok(())
}

/// It is as large as the sum of dO x O, from which it is subtracted, and NaN for padding.
fn add_d_lse(loaded: &Loaded, Trial { problem, call, .. }: &mut Trial, random: &mut Rng) -> Result {
    let [_, queries, heads, _] = problem.q.shape;
    let size = (problem.v.shape[3] as f64).sqrt() / 2.0;
    let draw = |at: usize| match &problem.padding {
        Some(used) if at % queries >= used[at / queries / heads].queries => f32::NAN,
        _ => (size * gaussian(|| random.f64())) as f32,
    };
    let values: Vec<f32> = (0..call.len_of(Role::DLse)?).map(draw).collect();
    call.set_floats(Role::DLse, values.clone());
    match loaded.prepare(call)? {
        Ok(_) => problem.d_lse = Some(values),
        Err(_) => call.arrays[Role::DLse] = None,
    }
    Ok(())
}

/// Moves a random part of the seed and of the offset to the device, which must leave the mask as it is.
fn add_dropout_state(loaded: &Loaded, call: &mut HostCall, random: &mut Rng) -> Result {
    let Some(whole) = call.options.dropout else { return Ok(()) };
    let state = [random.u64(..), random.u64(..)];
    let (seed, offset) = (whole.seed.wrapping_sub(state[0]), whole.offset.wrapping_sub(state[1]));
    let mut shared = call.clone();
    shared.options.dropout = Some(Dropout { seed, offset, ..whole });
    shared.arrays[Role::DropoutState] = Some(state.map(u64::to_le_bytes).concat());
    if loaded.prepare(&shared)?.is_ok() {
        *call = shared;
    }
    Ok(())
}
