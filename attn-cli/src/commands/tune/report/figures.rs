//! The figures of one shape. A file may be edited by hand, so any of them can be absent.

use attn_build::tuning::{Measured, Rates, Shape, TunedGpu, TunedKernel, TunedShape};
use attn_spec::tuning::Pass;
use attn_spec::{Accum, Config, Dtype, Quant, Sm};

use super::super::pytorch::BACKENDS;
use super::super::rates::Operands;

/// One shape of one kernel. Times are in seconds, and every figure is positive and finite.
#[derive(Default)]
pub(super) struct Row {
    /// The call that was timed.
    pub(super) call: String,
    /// The calls that follow its choice.
    pub(super) calls: String,
    pub(super) chosen: String,
    /// Absent if it was not timed.
    pub(super) is_finished: Option<bool>,
    pub(super) default: Option<f64>,
    pub(super) tuned: Option<f64>,
    /// For each of [`BACKENDS`].
    pub(super) pytorch: [Option<f64>; 2],
    pub(super) operations: Option<f64>,
    pub(super) bytes: Option<f64>,
    /// The most operations in a second, for this kernel's types.
    pub(super) matrix_rate: Option<f64>,
    /// The most bytes in a second.
    pub(super) copy_rate: Option<f64>,
}

/// `figure`, if it could have been measured. Products and quotients of a few such are finite.
pub(super) fn sound(figure: f64) -> Option<f64> {
    (1e-12..1e24).contains(&figure).then_some(figure)
}

pub(super) fn over(above: Option<f64>, below: Option<f64>) -> Option<f64> {
    Some(above? / below?)
}

impl Row {
    pub(super) fn new(gpu: &TunedGpu, kernel: &TunedKernel, shape: &TunedShape) -> Self {
        // As in a build, a choice that failed is not followed.
        let (choice, chosen) = match (&shape.choice, &shape.measured) {
            (Some(setup), _) if kernel.rules_out(setup) => {
                (None, format!("default ({setup} failed)"))
            }
            (Some(setup), _) => (Some(setup), setup.to_string()),
            (None, Some(measured)) => (None, format!("default ({})", measured.default.setup)),
            (None, None) => (None, "default".into()),
        };
        let calls = shape.calls.to_string();
        let Some(measured @ Measured { default, candidates, .. }) = &shape.measured else {
            return Self { call: "not timed".into(), calls, chosen, ..Self::default() };
        };
        let tuned = match choice {
            Some(choice) => candidates.iter().chain([default]).find(|one| one.setup == *choice),
            None => Some(default),
        };
        let config = kernel.subject().ok().map(|subject| subject.options);
        Self {
            call: describe(&measured.shape),
            calls,
            chosen,
            is_finished: Some(measured.is_finished),
            default: sound(default.seconds),
            tuned: tuned.and_then(|timing| sound(timing.seconds)),
            pytorch: BACKENDS.map(|(key, _)| sound(*measured.pytorch.get(key)?)),
            operations: sound(measured.operations),
            bytes: sound(measured.bytes),
            matrix_rate: config.and_then(|config| matrix_rate(gpu, &config)),
            copy_rate: gpu.rates.as_ref().and_then(|rates| sound(rates.copy_bytes_per_second)),
        }
    }

    pub(super) fn speed_up(&self) -> Option<f64> {
        over(self.default, self.tuned)
    }
}

/// Such as `forward 4 x 4096, 32/8 heads`, or `forward 4 x 512 on 4096, 16 heads` with fewer queries than keys.
fn describe(&Shape { pass, batch, q_len, kv_len, heads, kv_heads }: &Shape) -> String {
    let work = match pass {
        Pass::Forward if q_len == 1 => format!("decode {batch} x {kv_len}"),
        _ if q_len == kv_len => format!("{pass} {batch} x {kv_len}"),
        _ => format!("{pass} {batch} x {q_len} on {kv_len}"),
    };
    match heads == kv_heads {
        true => format!("{work}, {heads} heads"),
        false => format!("{work}, {heads}/{kv_heads} heads"),
    }
}

/// The types whose rates bound a kernel's Q K and its P V on `sm`.
pub(super) fn operands(config: &Config, sm: Sm) -> [Operands; 2] {
    let of_inputs = match config.dtype {
        Dtype::F16 => Operands::F16,
        Dtype::Bf16 => Operands::Bf16,
        Dtype::E4m3 | Dtype::Mxfp8 => Operands::E4m3,
        _ => Operands::F32,
    };
    let (qk, pv) = match config.quant {
        Quant::Int8F16 => (Operands::Int8, Operands::F16),
        Quant::Int8Fp8 => (Operands::Int8, Operands::E4m3),
        _ => (of_inputs, of_inputs),
    };
    let pv = match (pv, config.accum) {
        (Operands::F16, Accum::Fp16 | Accum::Fp16Fp32) => Operands::F16IntoF16,
        (Operands::E4m3, Accum::Fp32Fp16) => Operands::E4m3IntoF16,
        _ => pv,
    };
    [qk, pv].map(|operands| operands.on(sm))
}

/// The rate of a kernel whose Q K and P V each ran at the measured rate of their own operands.
fn matrix_rate(gpu: &TunedGpu, config: &Config) -> Option<f64> {
    // No rate is measured for FP4.
    let Rates { matrix_flops, .. } = gpu.rates.as_ref().filter(|_| config.quant != Quant::Nvfp4)?;
    let rate = |operands: Operands| sound(*matrix_flops.get(operands.name())?);
    let [qk, pv] = operands(config, gpu.arch);
    let [qk_dim, v_dim] = [config.head_dim.qk, config.head_dim.v].map(f64::from);
    Some((qk_dim + v_dim) / (qk_dim / rate(qk)? + v_dim / rate(pv)?))
}
