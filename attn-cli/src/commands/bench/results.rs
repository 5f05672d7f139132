//! What has been measured so far, as lines of a table, as JSON and in files.

use std::path::PathBuf;

use attn_build::files::write_whole;
use attn_spec::Kernel;
use serde::Serialize;

use super::chart;
use super::workload::{Pass, Workload};
use crate::commands::plan;
use crate::failure::{Failure, Result};

/// One result.
#[derive(Default, Serialize)]
pub(super) struct Timing {
    pub(super) kernel: String,
    #[serde(flatten)]
    pub(super) options: serde_json::Map<String, serde_json::Value>,
    pub(super) pass: &'static str,
    pub(super) workload: &'static str,
    pub(super) batch: usize,
    /// The mean of the sequences' keys.
    pub(super) length: usize,
    pub(super) max_q_len: usize,
    pub(super) max_kv_len: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) milliseconds: f64,
    pub(super) tflops: f64,
    /// For decoding: the rate at which K and V are read.
    pub(super) kv_bytes_per_second: Option<f64>,
    /// That rate, over that at which a copy reads and writes.
    pub(super) share_of_copy: Option<f64>,
}

/// A kernel that faulted or hung.
#[derive(Serialize)]
struct Loss {
    kernel: String,
    problem: String,
}

/// The files that hold the results.
#[derive(Clone, clap::Args)]
pub(super) struct Files {
    /// Also keep the JSON in FILE, which is rewritten after each result
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Also draw the results as a chart, which is redrawn after each
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// Its fields are those of `bench --json`.
#[derive(Serialize)]
pub(super) struct Results {
    device: String,
    copy_bytes_per_second: f64,
    results: Vec<Timing>,
    failures: Vec<Loss>,
    #[serde(skip)]
    name_width: usize,
    #[serde(skip)]
    files: Files,
}

impl Results {
    /// None yet. Writes the files, so that one that cannot be written shows before any time is spent.
    pub(super) fn new(
        device: String,
        copy_bytes_per_second: f64,
        name_width: usize,
        files: Files,
    ) -> Result<Self> {
        let (results, failures) = Default::default();
        let empty = Self { device, copy_bytes_per_second, results, failures, name_width, files };
        empty.save().map(|()| empty)
    }

    /// What stands above the table's lines.
    pub(super) fn heading(&self) -> String {
        let titles = [
            "kernel",
            "pass",
            "deterministic",
            "workload",
            "batch",
            "length",
            "heads",
            "ms",
            "TFLOP/s",
            "GB/s",
            "of copy",
        ];
        let (device, rate) = (&self.device, self.copy_bytes_per_second / 1e9);
        format!(
            "on {device}, which copies at {rate:.0} GB/s\n{}",
            self.line(titles.map(From::from))
        )
    }

    /// The columns have fixed widths, since each line is printed before the next is known.
    fn line(&self, cells: [String; 11]) -> String {
        let [kernel, pass, mode, kind, batch, length, heads, ms, tflops, rate, share] = cells;
        let width = self.name_width;
        format!("{kernel:width$}  {pass:8}  {mode:13}  {kind:8}  {batch:6}  {length:7}  {heads:5}  {ms:9}  {tflops:7}  {rate:5}  {share}")
            .trim_end()
            .to_owned()
    }

    /// Keeps the time of one call, and gives its line of the table.
    pub(super) fn add(&mut self, kernel: &Kernel, work: &Workload, seconds: f64) -> Result<String> {
        let Workload { pass, kind, batch, length, heads, kv_heads, .. } = *work;
        let [max_q_len, max_kv_len] = work.longest();
        let rate = (pass == Pass::Decode).then(|| work.kv_bytes() as f64 / seconds);
        let timing = Timing {
            kernel: kernel.name(),
            options: plan::options(&kernel.config),
            pass: pass.name(),
            workload: kind.name(),
            batch,
            length,
            max_q_len,
            max_kv_len,
            heads,
            kv_heads,
            milliseconds: seconds * 1e3,
            tflops: work.operations() / seconds / 1e12,
            kv_bytes_per_second: rate,
            share_of_copy: rate.map(|rate| rate / self.copy_bytes_per_second),
        };
        let mode = if kernel.config.deterministic { "yes" } else { "no" };
        let line = self.line([
            kernel.name(),
            pass.name().into(),
            if pass == Pass::Backward { mode } else { "" }.into(),
            kind.name().into(),
            batch.to_string(),
            length.to_string(),
            heads.to_string(),
            format!("{:.3}", timing.milliseconds),
            format!("{:.1}", timing.tflops),
            rate.map(|rate| format!("{:.0}", rate / 1e9)).unwrap_or_default(),
            timing.share_of_copy.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default(),
        ]);
        self.results.push(timing);
        self.save().map(|()| line)
    }

    /// Keeps what went wrong with a kernel.
    pub(super) fn add_failure(&mut self, kernel: &Kernel, problem: String) -> Result {
        self.failures.push(Loss { kernel: kernel.name(), problem });
        self.save()
    }

    pub(super) fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map_err(Failure::failed)
    }

    fn save(&self) -> Result {
        if let Some(path) = &self.files.out {
            write_whole(path, (self.to_json()? + "\n").as_bytes())?;
        }
        if let Some(path) = &self.files.svg {
            write_whole(path, chart::draw(&self.device, &self.results).as_bytes())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use attn_spec::{Arch, Config, Dtype, Family, Mask, Sm, Target};
    use serde_json::{Value, json};

    use super::super::workload::{Kind, tests::paged};
    use super::*;

    #[test]
    fn each_result_and_each_failure_is_in_the_files_as_soon_as_it_is_known() {
        let folder = tempfile::tempdir().unwrap();
        let [out, svg] = ["bench.json", "bench.svg"].map(|name| folder.path().join(name));
        let saved = || serde_json::from_slice::<Value>(&fs::read(&out).unwrap()).unwrap();
        let config = Config { family: Family::Mma, ..Config::new(Dtype::F16, 128.into()) };
        let kernel = Kernel::new(config, Arch { target: Target::plain(Sm(80)), ptx: false });
        let files = Files { out: Some(out.clone()), svg: Some(svg.clone()) };
        let mut results = Results::new("A100".into(), 1e12, 30, files).unwrap();
        assert_eq!(
            saved(),
            json!({ "device": "A100", "copy_bytes_per_second": 1e12, "results": [], "failures": [] })
        );

        // 4 x 16 sequences x 16 heads x 1,024^2 x 128 is 2^37 operations.
        let work = Workload::all(config, &[Kind::Uniform], &[1024])[0];
        let line = results.add(&kernel, &work, 1e-3).unwrap();
        assert_eq!(
            line.split_whitespace().collect::<Vec<_>>(),
            ["attn_mma_f16_d128_sm_80", "forward", "uniform", "16", "1024", "16", "1.000", "137.4"]
        );
        assert_eq!(line.find("137.4"), results.heading().lines().last().unwrap().find("TFLOP/s"));
        assert_eq!(saved()["results"][0]["milliseconds"], 1.0);
        assert!(fs::read_to_string(&svg).unwrap().contains(">137</text>"));

        results.add_failure(&kernel, "it hung".into()).unwrap();
        assert_eq!(saved()["failures"], json!([{ "kernel": kernel.name(), "problem": "it hung" }]));
        assert_eq!(saved()["results"][0]["head_dim"], 128);

        // 262,144 keys of 8 heads, with 512 B of K and V in each, are 2^30 B.
        let ragged = paged(Mask::Causal, Pass::Decode, Kind::Ragged, 4096);
        assert!(results.add(&kernel, &ragged, 2e-3).unwrap().ends_with("537    54%"));
        assert_eq!(saved()["results"][1]["workload"], "ragged");

        for (at, deterministic, cell) in [(2, true, "yes"), (3, false, "no")] {
            let config = Config { backward: true, deterministic, ..config };
            let kernel = Kernel::new(config, Arch { target: kernel.target, ptx: false });
            let work = Workload::all(config, &[Kind::Mqa], &[1024])[0];
            let line = results.add(&kernel, &work, 1e-3).unwrap();
            let cells = Vec::from_iter(line.split_whitespace().skip(1));
            assert_eq!(cells, ["backward", cell, "mqa", "16", "1024", "16", "1.000", "343.6"]);
            assert_eq!(saved()["results"][at]["deterministic"], deterministic);
        }
    }
}
