//! Checking a kernel or timing some side by side, in a worker.

use std::rc::Rc;

use attn_build::tuning::Shape;
use attn_spec::{Accum, Config, Quant};
use serde::{Deserialize, Serialize};

use super::lab::Heat;
use super::shapes;
use super::stopwatch::Stopwatch;
use super::wanted::spell;
use crate::commands::selftest::{Check, Checked};
use crate::device_call::{DeviceCall, DeviceInputs};
use crate::failure::{Failure, Result};
use crate::isolation::{Reporter, Task};
use crate::subject::Loaded;
use crate::timed_batch::Batch;

#[derive(Serialize, Deserialize)]
pub(crate) enum Trial {
    Check(Check),
    /// The first kernel is the default.
    Time(Shape, Heat),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Finding {
    Checked(Checked),
    /// The position of the kernel that has the device to itself from now on, if any has.
    Running(Option<usize>),
    /// Why the kernel at this position does not take the call.
    Refused(usize, String),
    /// Which result of the kernel at this position is not finite, though its inputs are.
    NotFinite(usize, String),
    /// What is odd about the results of the kernel at this position.
    Differs(usize, String),
    /// Of one call of each kernel, if the timer gave any.
    Seconds(Option<Vec<f64>>),
}

impl From<Checked> for Finding {
    fn from(checked: Checked) -> Self {
        Self::Checked(checked)
    }
}

impl Finding {
    pub(super) fn into_checked(self) -> Option<Checked> {
        if let Self::Checked(checked) = self { Some(checked) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Kept {
    stopwatch: Option<Stopwatch>,
    /// Those of the last call that was timed.
    inputs: Option<(Batch, Rc<DeviceInputs>)>,
}

impl Task for Trial {
    const NAME: &str = "tune";
    type Finding = Finding;
    type Kept = Kept;

    fn run(&self, kernels: &[Loaded], kept: &mut Kept, reporter: &Reporter<Finding>) -> Result {
        let first = kernels.first().ok_or_else(|| Failure::input("the job has no kernel"))?;
        match self {
            Self::Check(check) => {
                reporter.found(Finding::Running(Some(0)))?;
                check.on(first, reporter)
            }
            Self::Time(shape, heat) => reporter.found(time(kernels, shape, *heat, kept, reporter)?),
        }
    }
}

fn time(
    kernels: &[Loaded],
    shape: &Shape,
    heat: Heat,
    kept: &mut Kept,
    reporter: &Reporter<Finding>,
) -> Result<Finding> {
    let (gpu, config) = (kernels[0].gpu, &kernels[0].config);
    // The device is idle at each of these, so whatever goes wrong next is that kernel's doing.
    let running = |at| reporter.found(Finding::Running(at));
    let batch = shapes::batch(config, shape, heat == Heat::Varied);
    reporter.doing(format!("for {}", spell(shape)))?;
    let inputs = match kept.inputs.take().filter(|(known, _)| *known == batch) {
        Some((_, inputs)) => inputs,
        None => DeviceInputs::upload(gpu, &batch.call()?)?,
    };
    kept.inputs = Some((batch, inputs.clone()));
    let stopwatch = match &mut kept.stopwatch {
        Some(stopwatch) => stopwatch,
        none => none.insert(Stopwatch::new(gpu)?),
    };
    let mut calls = Vec::new();
    for (at, loaded) in kernels.iter().enumerate() {
        match loaded.prepare_on(inputs.clone())? {
            // The default's own splits would be timed in its name.
            Ok(call) if loaded.passes_over_its_picks(&call)? => {
                return Ok(Finding::Refused(
                    at,
                    "dispatch gives such a call no tuned splits".into(),
                ));
            }
            Ok(call) => calls.push(call),
            Err(refused) => return Ok(Finding::Refused(at, refused.message)),
        }
    }
    gpu.stream.synchronize()?;
    for (at, call) in calls.iter().enumerate() {
        running(Some(at))?;
        call.forward()?;
        call.backward()?;
        gpu.stream.synchronize()?;
    }
    running(None)?;
    let samples = calls.iter().map(DeviceCall::samples).collect::<Result<Vec<_>>>()?;
    if let Some((at, how)) = not_finite(&samples) {
        // The user's own function may have no value at these lengths.
        let finding =
            if config.functions.has_score() { Finding::Differs } else { Finding::NotFinite };
        return Ok(finding(at, how));
    } else if let Some((at, how)) = difference(config, &samples) {
        return Ok(Finding::Differs(at, how));
    }
    let seconds =
        stopwatch.race(&calls, shapes::is_decoding(shape), heat, &|at| running(Some(at)))?;
    Ok(Finding::Seconds(
        Some(seconds).filter(|all| all.iter().all(|&one| one.is_finite() && one > 0.0)),
    ))
}

/// Values from one of a call's results, with its name.
type Sample = (&'static str, Vec<f64>);

/// The first call with a result that is not finite.
fn not_finite(calls: &[Vec<Sample>]) -> Option<(usize, String)> {
    (0..).zip(calls).find_map(|(at, own)| {
        let (name, _) = own.iter().find(|(_, values)| values.iter().any(|x| !x.is_finite()))?;
        Some((at, format!("its {name} is not finite")))
    })
}

/// The first call whose results are further from the default's than rounding could make them. The
/// reference cannot follow to these sizes, and a tile may go wrong only there.
fn difference(config: &Config, calls: &[Vec<Sample>]) -> Option<(usize, String)> {
    let is_narrow =
        [config.dtype, config.kv_dtype, config.out_dtype].iter().any(|dtype| dtype.bytes() == 1)
            || config.quant != Quant::None
            || config.accum != Accum::Fp32;
    let allowed = if is_narrow { 0.3 } else { 0.05 };
    let of_result = |((name, own), (_, usual)): (&Sample, &Sample)| {
        let error: f64 = usual.iter().zip(own).map(|(a, b)| (a - b) * (a - b)).sum();
        // Gradients that are 0 in exact arithmetic, as with a single key, are all rounding.
        let size: f64 = usual.iter().map(|value| value * value + 1e-6).sum();
        let share = (error / size).sqrt();
        (share > allowed).then(|| {
            format!("its {name} differs from the default's by {:.0}% of its size", 100.0 * share)
        })
    };
    (0..)
        .zip(calls)
        .find_map(|(at, own)| Some((at, own.iter().zip(&calls[0]).find_map(of_result)?)))
}

#[cfg(test)]
mod tests {
    use attn_spec::Dtype;

    use super::*;

    #[test]
    fn rounding_is_no_difference_and_one_lost_row_in_a_hundred_is() {
        let config = Config::new(Dtype::Bf16, 128.into());
        let of = |change: fn(usize, f64) -> f64| {
            vec![("out", (0..12_800).map(|at| change(at, 0.1 * (at as f64).sin())).collect())]
        };
        let usual = || of(|_, value| value);
        assert_eq!(difference(&config, &[usual(), of(|_, value| 1.01 * value)]), None);
        let lost = of(|at, value| if at < 128 { 0.0 } else { value });
        assert_eq!(
            difference(&config, &[usual(), lost]),
            Some((1, "its out differs from the default's by 10% of its size".into()))
        );
        let unwritten = of(|at, value| if at == 77 { f64::NAN } else { value });
        assert_eq!(not_finite(&[unwritten, usual()]), Some((0, "its out is not finite".into())));
        assert_eq!(not_finite(&[usual()]), None);
    }
}
