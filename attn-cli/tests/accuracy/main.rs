//! The tables of errors in the manual are what the kernels give.

#![cfg(unix)]

mod recorded;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/tensors.rs"]
mod tensors;

use std::fs;

use attn_runtime::reference::{Problem, Tensor, gaussian, round_to};
use attn_spec::{Dtype, Mask};
use safetensors::Dtype::{F8_E4M3, F16, F32};

use crate::support::{Finish, Scratch, case};
use crate::tensors::{Input, relative_error, values};

/// The last columns of each table. Its rows have no figure where a mode is refused.
const GPUS: [&str; 3] = ["l4", "h100", "rtx5090"];

/// Holds each figure in the table that begins with `heading` to `measure(row, gpu)`, within 5%.
fn check_table(heading: &str, measure: impl Fn(&[&str], &str) -> f64) {
    let page = fs::read_to_string(xtask::root().join("docs/numerics.md")).unwrap();
    let lines = page.lines().skip_while(|line| !line.starts_with(heading)).skip(2);
    let (mut checked, mut wrong) = (0, Vec::new());
    for line in lines.take_while(|line| line.starts_with('|')) {
        let cells = line[1..line.len() - 1].split('|');
        let row: Vec<&str> = cells.map(|cell| cell.trim_matches([' ', '`'])).collect();
        for (gpu, stated) in GPUS.into_iter().zip(&row[row.len() - GPUS.len()..]) {
            let Some(stated) = stated.strip_suffix('%') else { continue };
            let (stated, percent) = (stated.parse::<f64>().unwrap(), 100.0 * measure(&row, gpu));
            println!("{} | {} on {gpu}: {percent:.4}%", row[0], row[1]);
            wrong.extend(((stated - percent).abs() > 0.05 * stated).then_some((row[0], gpu)));
            checked += 1;
        }
    }
    assert!(checked >= 15 && wrong.is_empty(), "of {checked}: {wrong:?}");
}

#[test]
fn of_each_mode_on_recorded_activations() {
    check_table("| Mode | Case |", |row, gpu| {
        let folder = case(&format!("quantised/{}", row[1]));
        // The case's other keys stay, and its inputs have their own dtypes.
        let file = fs::read_to_string(folder.join("variants.yaml")).unwrap();
        let kept = file.lines().filter(|line| !line.contains("quant:") && !line.contains("accum:"));
        let added = row[0].split(", ").filter(|pair| !pair.contains("dtype"));
        let lines =
            kept.map(|line| format!("{line}\n")).chain(added.map(|pair| format!("    {pair}\n")));
        let scratch = Scratch::new(&lines.collect::<String>());
        let mut run = scratch.attn(&format!("sim --gpu {gpu} -- attn run --out got"));
        run.arg(folder.join("input.safetensors")).exits(0);
        let [got, exact] = [scratch.path("got"), folder.join("expected.safetensors")]
            .map(|path| values(&fs::read(path).unwrap(), "out"));
        relative_error(&got, &exact)
    });
}

/// Eight Gaussian queries on `keys` Gaussian keys, whose values have a mean of 1, with the exact output.
fn long_sequence(is_e4m3: bool, keys: usize) -> (Input, Vec<f64>) {
    let (dtype, stored) = if is_e4m3 { (Dtype::E4m3, F8_E4M3) } else { (Dtype::F16, F16) };
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = || gaussian(|| random.f64());
    let tensors = [(8, 0.0), (keys, 0.0), (keys, 1.0)]
        .map(|(len, mean)| Tensor::from_fn([1, len, 1, 64], |_| round_to(dtype, mean + draw())));
    let mut input = Input::default();
    for ((name, scale), tensor) in
        [("q", "q_scale"), ("k", "k_scale"), ("v", "v_scale")].into_iter().zip(&tensors)
    {
        input = input.with(name, stored, &tensor.shape, |index| tensor.values[index]);
        if is_e4m3 {
            input = input.with(scale, F32, &[1], |_| 1.0);
        }
    }
    (input, Problem::new(tensors, Mask::None).solve().out)
}

#[test]
fn of_each_mode_on_long_sequences_whose_values_have_a_mean() {
    let problems = std::cell::RefCell::new(std::collections::BTreeMap::new());
    check_table("| Mode | Keys |", |row, gpu| {
        let (is_e4m3, keys) = (row[0].contains("e4m3"), row[1].replace(',', "").parse().unwrap());
        let mut problems = problems.borrow_mut();
        let (input, exact) =
            problems.entry((is_e4m3, keys)).or_insert_with(|| long_sequence(is_e4m3, keys));
        let dtype = if is_e4m3 { "out_dtype" } else { "dtype" };
        let got = input.run(&format!("{dtype}: f16, head_dim: 64, {}", row[0]), gpu);
        relative_error(&got("out"), exact)
    });
}
