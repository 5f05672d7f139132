//! The GPUs that can be simulated, with NVIDIA's published figures.
//!
//! These are kept apart from attn's own architecture table on purpose: a slip in either shows as a
//! disagreement in tests.

use std::str::FromStr;

/// One model of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Its short name, or `None` for a bare compute capability.
    pub name: Option<&'static str>,
    /// Its compute capability: 89 is 8.9.
    pub sm: u32,
    /// Streaming multiprocessors.
    pub multiprocessors: u32,
    /// Device memory in GiB.
    pub memory_gib: u32,
    /// L2 cache in MiB.
    pub l2_mib: u32,
}

const fn model(
    name: &'static str,
    sm: u32,
    multiprocessors: u32,
    memory_gib: u32,
    l2_mib: u32,
) -> Gpu {
    Gpu { name: Some(name), sm, multiprocessors, memory_gib, l2_mib }
}

const MODELS: &[Gpu] = &[
    model("t4", 75, 40, 16, 4),
    model("a100", 80, 108, 80, 40),
    model("a10", 86, 72, 24, 6),
    model("l4", 89, 58, 24, 48),
    model("rtx4090", 89, 128, 24, 72),
    model("h100", 90, 132, 80, 50),
    model("b200", 100, 148, 180, 126),
    model("rtx5090", 120, 170, 32, 96),
];

impl Gpu {
    /// The most shared memory that one block may opt in to.
    pub fn shared_bytes_per_block(&self) -> u32 {
        let kibibytes = match self.sm {
            ..70 => 48,
            70..75 => 96,
            75..80 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        kibibytes * 1024
    }
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "sm_{}", self.sm),
        }
    }
}

impl FromStr for Gpu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.to_ascii_lowercase().replace([' ', '-', '_', '.'], "");
        if let Some(gpu) = MODELS.iter().find(|gpu| gpu.name == Some(&word)) {
            return Ok(*gpu);
        }
        // A suffix belongs to code, not to a chip, but people write `sm_90a` for both.
        match word.trim_start_matches("sm").trim_end_matches(['a', 'f']).parse() {
            Ok(sm @ 30..1000) => {
                let like = MODELS.iter().rfind(|gpu| gpu.sm <= sm).unwrap_or(&MODELS[0]);
                Ok(Self { name: None, sm, ..*like })
            }
            _ => {
                let names: Vec<_> = MODELS.iter().filter_map(|gpu| gpu.name).collect();
                Err(format!(
                    "unknown GPU `{text}`; expected one of {}, or a number like sm_87",
                    names.join(", ")
                ))
            }
        }
    }
}
