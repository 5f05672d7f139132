//! A tuning file as a table for the terminal, a Markdown page and a chart.

mod chart;
mod figures;
mod sheet;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use attn_build::files::write_whole;
use attn_build::markdown::{self, text};
use attn_build::tuning::TuningFile;

use crate::failure::{Failure, Result};
use crate::{output, svg};
use figures::Row;
use sheet::{COLUMNS, Sheet};

const HEADING: &str = "# attn tune";
const EMPTY: &str = "The tuning file holds no GPU.";

const LEGEND: &str = "\
A call is batch x length, with query/KV heads; `512 on 4096` is queries on keys. Times are medians of CUDA graph replays. \
TFLOP/s and the shares are the tuned kernel's. *Of matrix* is over the measured rate of its operands' type; where Q K and \
P V have different types, as in the int8 modes, each product counts at its own rate. *Of copy* is the bytes that the call \
must read and write, over the measured rate of a copy. SDPA is PyTorch's `scaled_dot_product_attention`.";

fn sheets(file: &TuningFile) -> Vec<Sheet> {
    file.gpus.iter().map(Sheet::new).collect()
}

/// For the terminal.
pub(super) fn table(file: &TuningFile) -> String {
    let mut parts = Vec::new();
    for sheet in sheets(file) {
        let facts = sheet.facts.iter().map(|(name, value)| vec![(*name).into(), value.clone()]);
        let facts = output::table(&Vec::from_iter(facts));
        parts.push(format!("{}\n{}\n{facts}", sheet.title, sheet.summary));
        let failures = Vec::from_iter(
            sheet.failures.iter().map(|[kernel, why]| format!("FAIL  {kernel}: {why}")),
        );
        parts.extend((!failures.is_empty()).then(|| failures.join("\n")));
        for section in &sheet.sections {
            let mut part = format!("{}\n{}", section.title, section.remarks);
            if !section.rows.is_empty() {
                let titles = COLUMNS.map(String::from).to_vec();
                let rows = [titles].into_iter().chain(section.rows.iter().map(Row::cells));
                part += &format!("\n{}", output::table(&without_empty_columns(rows.collect())));
            }
            parts.push(part);
        }
    }
    if parts.is_empty() { EMPTY.into() } else { parts.join("\n\n") }
}

/// A terminal is narrow. The first row has the titles.
fn without_empty_columns(mut rows: Vec<Vec<String>>) -> Vec<Vec<String>> {
    for column in (0..COLUMNS.len()).rev() {
        if rows[1..].iter().all(|row| row[column] == "-") {
            rows.iter_mut().for_each(|row| drop(row.remove(column)));
        }
    }
    rows
}

/// Writes the page and the chart beside the tuning file, and gives their paths.
pub(super) fn write(file: &TuningFile, tuning_path: &Path) -> Result<[PathBuf; 2]> {
    // Only `.json` gives way, so that neither can be the tuning file itself.
    let is_json = tuning_path.extension().is_some_and(|extension| extension == "json");
    let [page_path, chart_path] = ["md", "svg"].map(|extension| match is_json {
        true => tuning_path.with_extension(extension),
        false => tuning_path.with_added_extension(extension),
    });
    check_replaceable(&page_path, HEADING)?;
    check_replaceable(&chart_path, svg::OPENING)?;
    let sheets = sheets(file);
    write_whole(&chart_path, chart::draw(&sheets).as_bytes())?;
    write_whole(&page_path, page(&sheets, &chart_path).as_bytes())?;
    Ok([page_path, chart_path])
}

/// The report takes its names from the tuning file, so they may be those of other files. The first line of its
/// own ends with `mark`.
fn check_replaceable(path: &Path, mark: &str) -> Result {
    let is_foreign = |text: &str| text.lines().next().is_some_and(|line| !line.ends_with(mark));
    match fs::read(path) {
        Ok(old) if is_foreign(&String::from_utf8_lossy(&old)) => Err(Failure::input(format!(
            "the tuning is saved, but its report would replace {}, which attn did not write; remedy: move that \
                 file, or name another tuning file with ATTN_TUNING",
            path.display()
        ))),
        _ => Ok(()),
    }
}

fn page(sheets: &[Sheet], chart: &Path) -> String {
    let bullets = |lines: Vec<String>| String::from_iter(lines.iter().map(|l| format!("- {l}\n")));
    let mut parts = vec![HEADING.to_owned()];
    for sheet in sheets {
        parts.extend([format!("## {}", text(&sheet.title)), sheet.summary.clone()]);
        let failures =
            sheet.failures.iter().map(|both| format!("**FAILED** {}", text(&both.join(": "))));
        parts.push(bullets(failures.collect()));
        let (names, values): (Vec<_>, _) =
            sheet.facts.iter().map(|(name, value)| (*name, text(value))).unzip();
        parts.push(markdown::table(&names, [values]));
        for section in &sheet.sections {
            parts.extend([format!("### {}", text(&section.title)), text(&section.remarks)]);
            if !section.rows.is_empty() {
                let cells = |row: &Row| {
                    row.cells().iter().chain([&row.calls]).map(|cell| text(cell)).collect()
                };
                let titles = [&COLUMNS[..], &["For"]].concat();
                parts.push(markdown::table(&titles, section.rows.iter().map(cells)));
            }
            let left_out = section.left_out.iter().map(|line| format!("Left out: {}", text(line)));
            parts.push(bullets(left_out.collect()));
        }
    }
    match sheets {
        [] => parts.push(EMPTY.into()),
        _ => parts.extend([
            "## Chart".into(),
            format!("![Default against tuned]({})", link_to(chart)),
            LEGEND.into(),
        ]),
    }
    let parts = parts.iter().map(|part| part.trim_end()).filter(|part| !part.is_empty());
    Vec::from_iter(parts).join("\n\n") + "\n"
}

/// The address of a file from a page in its folder.
fn link_to(file: &Path) -> String {
    let escape = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-._".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    file.file_name().unwrap_or_default().as_encoded_bytes().iter().map(escape).collect()
}
