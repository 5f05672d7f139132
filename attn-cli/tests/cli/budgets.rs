//! Static budgets for the main loops. They are necessary for speed, and do not measure it.

use std::path::Path;
use std::process::Command;

use attn_build::catalogue::Catalogue;
use attn_spec::{Architecture, Kernel, Resources};
use serde_json::Value;

use crate::support::{Finish, Scratch};

/// For each head dim: instructions for each MMA on the usual path, and in the whole loop.
const BUDGETS: [(u32, f64, f64); 2] = [(64, 4.2, 5.1), (128, 3.1, 4.4)];

/// A kernel's loop over interior tiles, which is the leanest that holds tensor work.
struct MainLoop {
    counts: Value,
    /// The opcodes from its top to its backward branch.
    opcodes: Vec<String>,
}

impl MainLoop {
    fn of(cubin: &Path) -> Self {
        let path = xtask::tools::path_with_disassemblers().unwrap();
        let mut python = xtask::tools::python().unwrap();
        let report = python
            .arg(xtask::root().join("tools/sass_loop.py"))
            .arg(cubin)
            .arg("--json")
            .env("PATH", &path)
            .exits(0)
            .json();
        let counts = report[0]["loops"]
            .as_array()
            .unwrap()
            .iter()
            .min_by_key(|counts| counts["hot"].as_u64())
            .unwrap()
            .clone();
        let listing =
            Command::new("cuobjdump").arg("-sass").arg(cubin).env("PATH", &path).exits(0).out;
        let opcode = |line: &str| {
            Some(
                line.trim()
                    .strip_prefix("/*")?
                    .split_once("*/")?
                    .1
                    .split_whitespace()
                    .find(|word| !word.starts_with('@'))?
                    .to_owned(),
            )
        };
        let [start, total] = ["start", "total"].map(|name| counts[name].as_u64().unwrap() as usize);
        Self {
            opcodes: listing.lines().filter_map(opcode).skip(start / 16).take(total).collect(),
            counts,
        }
    }

    fn on_usual_path(&self, prefix: &str) -> u64 {
        let mnemonics = self.counts["hot_mnemonics"].as_object().unwrap();
        mnemonics
            .iter()
            .filter(|(name, _)| name.starts_with(prefix))
            .filter_map(|(_, count)| count.as_u64())
            .sum()
    }

    /// For each commit of async copies, the MMAs before the next wait.
    fn overlaps(&self) -> Vec<usize> {
        let after = |commit: usize| {
            self.opcodes
                .iter()
                .cycle()
                .skip(commit)
                .take(self.opcodes.len())
                .take_while(|op| !op.starts_with("DEPBAR"))
        };
        let commits =
            (0..self.opcodes.len()).filter(|&index| self.opcodes[index].starts_with("LDGDEPBAR"));
        commits.map(|commit| after(commit).filter(|op| op.starts_with("HMMA")).count()).collect()
    }
}

fn resident_warps(kernel: &Kernel, used: Resources) -> u32 {
    // Each resident block also takes 1 KiB of shared memory for the system.
    let shared = Architecture::of(kernel.target.sm).unwrap().shared_bytes + 1024;
    let blocks = (shared / (kernel.tile.shared_bytes + 1024))
        .min(65_536 / (used.registers.next_multiple_of(8) * kernel.tile.threads));
    blocks * kernel.tile.threads / 32
}

#[test]
fn the_mma_kernels_meet_every_budget_and_guard() {
    let scratch =
        Scratch::new(&std::fs::read_to_string(xtask::root().join("tests/variants.yaml")).unwrap());
    scratch
        .attn("build --archs 8.0;8.9;12.0 --out out")
        .env("NVCC", xtask::tools::pinned_toolkit().unwrap().nvcc)
        .exits(0);
    let manifest = Catalogue::open(&scratch.path("out")).unwrap().manifest;
    assert_eq!(manifest.plan.kernels().len(), 36);
    for kernel in manifest.plan.kernels() {
        let (name, tile, dim) = (kernel.name(), kernel.tile, kernel.config.head_dim.qk);
        let (used, main) = (
            manifest.artifacts[&name].resources,
            MainLoop::of(&scratch.path(&format!("out/{name}.cubin"))),
        );
        let [hot, net, loads] = ["hot_per_mma_eq", "net_per_mma_eq", "ldsm_per_mma"]
            .map(|figure| main.counts[figure].as_f64().unwrap());
        println!(
            "{name}: hot {hot}, net {net}, ldmatrix {loads}, {} registers, overlaps {:?}",
            used.registers,
            main.overlaps()
        );
        let (_, hot_budget, net_budget) =
            BUDGETS.into_iter().find(|budget| budget.0 == dim).unwrap();
        assert!(hot <= hot_budget && net <= net_budget && loads <= 0.40, "{name}");
        assert!(used.spilled_bytes == 0 && resident_warps(&kernel, used) >= 8, "{name}: {used:?}");

        // The right path of the right loop was counted: it has all of a tile's work.
        let scores = u64::from(tile.rows * tile.keys / tile.threads);
        let copies = u64::from(2 * tile.keys * dim * 2 / 16 / tile.threads);
        let work = ["MUFU.EX2", "LDGSTS", "HMMA"].map(|prefix| main.on_usual_path(prefix));
        assert_eq!(
            work,
            [scores, copies, scores * 32 * 2 * u64::from(dim) / (16 * 8 * 16)],
            "{name}"
        );
        assert!(
            main.overlaps().len() == 2 && main.overlaps().iter().all(|&mmas| mmas >= 16),
            "{name}"
        );
    }
}
