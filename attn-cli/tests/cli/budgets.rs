//! Static budgets for the main loops. They are necessary for speed, and do not measure it.

use std::path::Path;
use std::process::Command;

use attn_build::catalogue::Catalogue;
use attn_spec::{Architecture, Family, Kernel, Resources};
use serde_json::Value;

use crate::support::{Finish, Scratch};

/// For each head dim, and for each MMA: instructions on the usual path, in the whole loop, and `ldmatrix`.
const BUDGETS: [(u32, [f64; 3]); 3] =
    [(64, [4.2, 5.1, 0.40]), (128, [3.1, 4.4, 0.40]), (256, [2.65, 3.85, 0.65])];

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

    fn figures(&self) -> [f64; 3] {
        ["hot_per_mma_eq", "net_per_mma_eq", "ldsm_per_mma"]
            .map(|figure| self.counts[figure].as_f64().unwrap())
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

/// Every kernel of `family` for these architectures, under the pinned toolkit. No spills, and no warning
/// from ptxas, are asked of all.
fn kernels(family: Family, archs: &str) -> Vec<(Kernel, Resources, MainLoop)> {
    let scratch =
        Scratch::new(&std::fs::read_to_string(xtask::root().join("tests/variants.yaml")).unwrap());
    let done = scratch
        .attn(&format!("build --archs {archs} --out out"))
        .env("NVCC", xtask::tools::pinned_toolkit().unwrap().nvcc)
        .exits(0);
    assert!(!done.err.contains("warning"), "{}", done.err);
    let manifest = Catalogue::open(&scratch.path("out")).unwrap().manifest;
    let measure = |kernel: Kernel| {
        let name = kernel.name();
        let (used, main) = (
            manifest.artifacts[&name].resources,
            MainLoop::of(&scratch.path(&format!("out/{name}.cubin"))),
        );
        println!(
            "{name}: hot, net and ldmatrix {:?}, {} registers",
            main.figures(),
            used.registers
        );
        assert_eq!(
            (used.spilled_bytes, main.counts["counts"]["local"].as_u64()),
            (0, Some(0)),
            "{name}"
        );
        (kernel, used, main)
    };
    manifest
        .plan
        .kernels()
        .into_iter()
        .filter(|kernel| kernel.config.family == family)
        .map(measure)
        .collect()
}

#[test]
fn the_mma_kernels_meet_every_budget_and_guard() {
    let kernels = kernels(Family::Mma, "8.0;8.9;12.0");
    assert_eq!(kernels.len(), 54);
    for (kernel, used, main) in kernels {
        let (name, tile, dim) = (kernel.name(), kernel.tile, kernel.config.head_dim.qk);
        let (_, budgets) = BUDGETS.into_iter().find(|budget| budget.0 == dim).unwrap();
        assert!(
            main.figures().into_iter().zip(budgets).all(|(figure, budget)| figure <= budget),
            "{name}"
        );
        assert!(resident_warps(&kernel, used) >= 8, "{name}: {used:?}");

        // The right path of the right loop was counted: it has all of a tile's work.
        let scores = u64::from(tile.rows * tile.keys / tile.threads);
        let copies = u64::from(2 * tile.keys * dim * 2 / 16 / tile.threads);
        let work = ["MUFU.EX2", "LDGSTS", "HMMA"].map(|prefix| main.on_usual_path(prefix));
        assert_eq!(
            work,
            [scores, copies, scores * 32 * 2 * u64::from(dim) / (16 * 8 * 16)],
            "{name}"
        );
        let overlaps = main.overlaps();
        assert!(
            overlaps.len() == 2 && overlaps.iter().all(|&mmas| mmas >= 16),
            "{name}: {overlaps:?}"
        );
    }
}

#[test]
fn the_wgmma_kernels_are_lean_full_width_and_overlap_their_softmax() {
    let kernels = kernels(Family::Wgmma, "9.0a");
    assert_eq!(kernels.len(), 18);
    for (kernel, used, main) in kernels {
        let (name, keys, dim) =
            (kernel.name(), u64::from(kernel.tile.keys), u64::from(kernel.config.head_dim.qk));
        assert!(dim != 128 || main.figures()[0] <= 1.8, "{name}");
        // The split of registers in the kernel assumes this many at the start.
        assert_eq!(used.registers, 168, "{name}");

        let of_width = |width: u64| main.on_usual_path(&format!("HGMMA.64x{width}x16"));
        assert!(
            of_width(keys) >= dim / 16
                && of_width(dim) >= keys / 16
                && main.on_usual_path("HGMMA") == (dim + keys) / 16,
            "{name}"
        );
        assert_eq!(main.on_usual_path("MUFU.EX2"), keys / 2, "{name}");
        // Every product is issued before the first wait, and every weight is made before the second.
        let parts: Vec<&[String]> =
            main.opcodes.split(|op| op.starts_with("WARPGROUP.DEPBAR")).collect();
        let count = |part: &[String], prefix: &str| {
            part.iter().filter(|op| op.starts_with(prefix)).count() as u64
        };
        assert!(parts.len() == 3 && count(parts[0], "HGMMA") == (dim + keys) / 16, "{name}");
        assert!(
            count(parts[1], "MUFU.EX2") >= keys / 2,
            "{name}: {} weights overlap P V",
            count(parts[1], "MUFU.EX2")
        );
    }
}
