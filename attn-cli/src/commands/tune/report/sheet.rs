//! What a report says of one GPU, in plain words that each of its three forms lays out.

use attn_build::tuning::{Check, TunedGpu, TunedKernel, Verdict};
use attn_spec::text::{distinct, list, one_line, shorten};
use attn_spec::tuning::{Setup, Subject};
use attn_spec::{Family, Sm};

use super::super::pytorch::stand_in;
use super::super::rates::{Instruction, Operands};
use super::figures::{Row, operands, over, sound};

/// The titles of [`Row::cells`].
pub(super) const COLUMNS: [&str; 11] = [
    "Call",
    "Default",
    "Tuned",
    "Speed-up",
    "TFLOP/s",
    "Of matrix",
    "Of copy",
    "SDPA flash",
    "SDPA cuDNN",
    "Search",
    "Chosen",
];

pub(super) struct Sheet {
    pub(super) title: String,
    /// What was found, in a sentence.
    pub(super) summary: String,
    /// The software and the rates, each with its name.
    pub(super) facts: Vec<(&'static str, String)>,
    /// The kernel of each failed check, and its setup with the reason.
    pub(super) failures: Vec<[String; 2]>,
    /// Those with a failure come first.
    pub(super) sections: Vec<Section>,
}

/// One kernel.
pub(super) struct Section {
    pub(super) title: String,
    /// Its verdicts, and whatever else its figures need.
    pub(super) remarks: String,
    /// The setups that never ran, with the reasons.
    pub(super) left_out: Vec<String>,
    pub(super) rows: Vec<Row>,
}

impl Sheet {
    pub(super) fn new(gpu: &TunedGpu) -> Self {
        let mut kernels = Vec::from_iter(&gpu.kernels);
        kernels.sort_by_key(|kernel| with(kernel, Verdict::Failed).next().is_none());
        let failures = kernels.iter().flat_map(|kernel| {
            with(kernel, Verdict::Failed).map(|check| [title(kernel), why(check)])
        });
        let sections = Vec::from_iter(kernels.iter().map(|kernel| Section::new(gpu, kernel)));
        let checks = Vec::from_iter(kernels.iter().flat_map(|kernel| &kernel.checks));
        Self {
            title: format!("{} ({})", tidy(&gpu.name, 80), gpu.arch),
            summary: format!("{}{}", verdicts(&checks), gains(&sections)),
            facts: facts(gpu),
            failures: failures.collect(),
            sections,
        }
    }
}

impl Section {
    fn new(gpu: &TunedGpu, kernel: &TunedKernel) -> Self {
        let rows = Vec::from_iter(kernel.shapes.iter().map(|shape| Row::new(gpu, kernel, shape)));
        let mut remarks = verdicts(&Vec::from_iter(&kernel.checks));
        if gpu.kernels.iter().any(|other| other.toolkit != kernel.toolkit) {
            remarks.extend(kernel.toolkit.map(|toolkit| format!(" Built with CUDA {toolkit}.")));
        }
        if let Ok(Subject { options, .. }) = kernel.subject() {
            let unproved = kernel.check_of(&Setup::of(Family::UNPROVED));
            if options.family == Family::Auto
                && unproved.is_some_and(|check| check.verdict == Verdict::Passed)
            {
                remarks += " tcgen05 takes the calls that were not timed.";
            }
            let [qk, pv] = operands(&options, gpu.arch).map(|one| one.name().replace('_', " "));
            if qk != pv && rows.iter().any(|row| row.matrix_rate.is_some()) {
                remarks += &format!(" Q K counts as {qk}, and P V as {pv}.");
            }
            if rows.iter().any(|row| row.pytorch != [None; 2]) {
                remarks.extend(stand_in(&options).map(|other| format!(" SDPA ran {other}.")));
            }
        }
        let left_out = with(kernel, Verdict::LeftOut).map(why).collect();
        Self { title: title(kernel), remarks, left_out, rows }
    }
}

impl Row {
    /// Under [`COLUMNS`].
    pub(super) fn cells(&self) -> Vec<String> {
        let cell = |figure: Option<f64>, show: fn(f64) -> String| figure.map_or("-".into(), show);
        let share = |share: f64| format!("{:.0}%", 100.0 * share);
        let flops = over(self.operations, self.tuned);
        vec![
            self.call.clone(),
            cell(self.default, duration),
            cell(self.tuned, duration),
            cell(self.speed_up(), |ratio| format!("{ratio:.2}x")),
            cell(flops, |flops| number(flops / 1e12)),
            cell(over(flops, self.matrix_rate), share),
            cell(over(over(self.bytes, self.tuned), self.copy_rate), share),
            cell(self.pytorch[0], duration),
            cell(self.pytorch[1], duration),
            self.is_finished.map_or("-", |is| if is { "finished" } else { "unfinished" }).into(),
            self.chosen.clone(),
        ]
    }
}

/// With three significant digits, or as many as lie before the point.
pub(super) fn number(value: f64) -> String {
    let decimals = [99.95, 9.995].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..0.9995e-3 => format!("{} µs", number(seconds * 1e6)),
        _ => format!("{} ms", number(seconds * 1e3)),
    }
}

/// A file's own words, on one line of about `room` bytes at most.
fn tidy(words: &str, room: usize) -> String {
    one_line(&shorten(words, room))
}

fn title(kernel: &TunedKernel) -> String {
    let functions = kernel.functions.as_ref().map(|digest| format!(" (functions {digest})"));
    tidy(&(kernel.title() + &functions.unwrap_or_default()), 400)
}

fn with(kernel: &TunedKernel, verdict: Verdict) -> impl Iterator<Item = &Check> {
    kernel.checks.iter().filter(move |check| check.verdict == verdict)
}

fn why(Check { setup, detail, .. }: &Check) -> String {
    match tidy(detail, 600) {
        none if none.is_empty() => setup.to_string(),
        detail => format!("{setup}: {detail}"),
    }
}

fn verdicts(checks: &[&Check]) -> String {
    let kinds =
        [(Verdict::Failed, "FAILED"), (Verdict::Passed, "passed"), (Verdict::LeftOut, "left out")];
    let count = |(verdict, word)| {
        let count = checks.iter().filter(|check| check.verdict == verdict).count();
        (count > 0).then(|| format!("{count} {word}"))
    };
    match checks {
        [] => "Nothing was checked.".into(),
        _ => format!("Checks: {}.", list(kinds.into_iter().filter_map(count))),
    }
}

fn gains(sections: &[Section]) -> String {
    let rows = || sections.iter().flat_map(|section| &section.rows);
    let ratios = Vec::from_iter(rows().filter_map(Row::speed_up));
    let (timed, faster) = (ratios.len(), ratios.iter().filter(|&&ratio| ratio > 1.0).count());
    let gains = match ratios.into_iter().reduce(f64::max) {
        None => " Nothing was timed.".into(),
        Some(_) if faster == 0 => " Nothing beat the defaults.".into(),
        Some(best) => format!(" Tuning sped up {faster} of {timed} shapes, by up to {best:.2}x."),
    };
    match rows().filter(|row| row.is_finished == Some(false)).count() {
        0 => gains,
        open => format!("{gains} The search is unfinished for {open}."),
    }
}

fn facts(gpu: &TunedGpu) -> Vec<(&'static str, String)> {
    let versions = |of: fn(&TunedKernel) -> Option<String>| match list(distinct(
        gpu.kernels.iter().filter_map(of),
    )) {
        none if none.is_empty() => "unknown".into(),
        some => format!("CUDA {some}"),
    };
    let rates = gpu.rates.clone().unwrap_or_default();
    let copy = sound(rates.copy_bytes_per_second)
        .map(|rate| format!("{} GB/s, read and written", number(rate / 1e9)));
    let matrix = list(rates.matrix_flops.iter().filter_map(|(operands, &rate)| {
        Some(format!("{} {}", tidy(operands, 20).replace('_', " "), number(sound(rate)? / 1e12)))
    }));
    let mut facts = vec![
        ("Driver", versions(|kernel| kernel.driver.map(|version| version.to_string()))),
        ("Toolkit", versions(|kernel| kernel.toolkit.map(|version| version.to_string()))),
        ("Copy rate", copy.unwrap_or("not measured".into())),
    ];
    match matrix.is_empty() {
        true => facts.push(("Matrix rates", "not measured".into())),
        false => facts.extend([
            ("Matrix rates", format!("{matrix} TFLOP/s")),
            ("Measured with", instruction(gpu.arch)),
        ]),
    }
    facts
}

/// What the matrix rates are those of, and what this GPU has that is faster.
fn instruction(sm: Sm) -> String {
    let f32 = Operands::F32.name();
    match Instruction::best_on(sm) {
        Instruction::Fma => {
            "FMA. attn does not use this GPU's tensor cores, which are faster.".into()
        }
        Instruction::Wgmma => format!("wgmma, and FMA for {f32}"),
        Instruction::Tcgen05 => format!("tcgen05, mma.sync for int8, and FMA for {f32}"),
        Instruction::Mma => format!("mma.sync, and FMA for {f32}"),
    }
}
