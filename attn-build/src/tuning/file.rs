//! The contents of a tuning file. `docs/tuning-file.md` describes the format.

use std::collections::BTreeMap;

use attn_spec::text::normalise;
use attn_spec::tuning::{Calls, Pass, Setup, Subject};
use attn_spec::{Config, Key, Settings, Sm, Version};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::plan_json;

/// A whole `attn-tuning.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TuningFile {
    /// The version of this format.
    pub version: u32,
    /// One for each GPU model.
    pub gpus: Vec<TunedGpu>,
}

impl TuningFile {
    /// The format that this release writes.
    pub const VERSION: u32 = 1;
}

impl Default for TuningFile {
    fn default() -> Self {
        Self { version: Self::VERSION, gpus: Vec::new() }
    }
}

/// All that was found on one GPU model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TunedGpu {
    /// The driver's name for it.
    pub name: String,
    /// Its compute capability.
    pub arch: Sm,
    /// What it can do at best.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rates: Option<Rates>,
    /// Its kernels.
    pub kernels: Vec<TunedKernel>,
}

/// The measured limits of a GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    /// The bytes that a copy within the device reads and writes in a second.
    pub copy_bytes_per_second: f64,
    /// The operations in a second of a loop of nothing but matrix instructions, by the type of their operands.
    #[serde(default)]
    pub matrix_flops: BTreeMap<String, f64>,
}

/// One kernel of a `variants.yaml`, as one toolkit compiled it from one release's sources.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TunedKernel {
    /// Under the keys of a variant. They stay as written, since a later release may have others.
    pub options: BTreeMap<String, Json>,
    /// The digest of its `visible` and `score` functions, in hexadecimal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub functions: Option<String>,
    /// The CUDA version of the driver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<Version>,
    /// The toolkit. Without one, the entry holds for all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toolkit: Option<Version>,
    /// What [`Templates::digest`](crate::templates::Templates::digest) gave. Without one, the entry holds for all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sources: Option<String>,
    /// The verdict on each setup that was checked.
    #[serde(default)]
    pub checks: Vec<Check>,
    /// What was timed and chosen.
    #[serde(default)]
    pub shapes: Vec<TunedShape>,
}

impl TunedKernel {
    /// An empty entry for `asked`, whose `family` may be `auto`.
    pub fn new(asked: &Config) -> Self {
        let (all, listed) = (plan_json::options(asked), asked.to_variant());
        let options = listed.iter().map(|(key, _)| (key.name().into(), all[key.name()].clone()));
        let functions = Subject::from(asked).functions.map(|digest| format!("{digest:016x}"));
        Self { options: options.collect(), functions, ..Self::default() }
    }

    /// The kernel that it is about, or why this release has none such.
    pub fn subject(&self) -> Result<Subject, String> {
        let setting = |(name, value): (&String, &Json)| {
            let key: Key = normalise(name).parse()?;
            key.parse(&plain(value)).map(|value| (key, value))
        };
        let settings: Result<Settings, _> = self.options.iter().map(setting).collect();
        let options = (settings.map_err(|error| error.to_string())?.complete())
            .ok_or("its options lack `dtype` or `head_dim`")?;
        let digest = |text: &String| u64::from_str_radix(text, 16);
        let functions = self.functions.as_ref().map(digest).transpose();
        Ok(Subject { options, functions: functions.map_err(|_| "`functions` is no digest")? })
    }

    /// Its options on one line, such as `dtype=bf16 head_dim=128 mask=causal`.
    pub fn title(&self) -> String {
        match self.subject() {
            Ok(subject) => subject.options.to_string(),
            Err(_) => {
                let pairs =
                    self.options.iter().map(|(key, value)| format!("{key}={}", plain(value)));
                Vec::from_iter(pairs).join(" ")
            }
        }
    }

    /// The verdict on `setup`, if it was checked.
    pub fn check_of(&self, setup: &Setup) -> Option<&Check> {
        self.checks.iter().find(|check| check.setup == *setup)
    }

    /// Whether one of its failures [takes `setup` with it](Setup::condemns).
    pub fn rules_out(&self, setup: &Setup) -> bool {
        self.checks.iter().any(|one| one.verdict == Verdict::Failed && one.setup.condemns(setup))
    }
}

fn plain(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// The verdict on one setup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    /// What was checked.
    pub setup: Setup,
    /// How it went.
    pub verdict: Verdict,
    /// What `selftest` said, or why it was left out.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Its results were right.
    Passed,
    /// It gave a wrong result, faulted or hung. If it has its family's defaults, that kernel is refused on this GPU.
    Failed,
    /// It never ran: it spills registers, did not compile, or is refused.
    LeftOut,
}

/// A range of calls, the shape that was timed for them, and what came of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TunedShape {
    /// The calls that take the choice.
    pub calls: Calls,
    /// What beat the default, if anything did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<Setup>,
    /// The evidence. A build does not read it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured: Option<Measured>,
}

/// The timings of one shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measured {
    /// The call that was timed.
    pub shape: Shape,
    /// The floating-point operations that it needs.
    pub operations: f64,
    /// The bytes that it must read and write.
    pub bytes: f64,
    /// What dispatch takes without this file.
    pub default: Timing,
    /// The other setups that were timed, each scaled by how the default did beside it.
    #[serde(default)]
    pub candidates: Vec<Timing>,
    /// The seconds that PyTorch's SDPA took, by back end.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pytorch: BTreeMap<String, f64>,
    /// Whether the search came to its end.
    pub is_finished: bool,
}

impl TunedShape {
    /// The seconds of the default and of the choice, which are the same if there is none.
    pub fn seconds(&self) -> Option<[f64; 2]> {
        let Measured { default, candidates, .. } = self.measured.as_ref()?;
        let chosen = candidates.iter().find(|one| Some(&one.setup) == self.choice.as_ref());
        Some([default.seconds, chosen.unwrap_or(default).seconds])
    }
}

/// One call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    /// Its pass.
    pub pass: Pass,
    /// Its sequences.
    pub batch: u32,
    /// The queries of each.
    pub q_len: u32,
    /// The keys of each.
    pub kv_len: u32,
    /// Query heads.
    pub heads: u32,
    /// KV heads.
    pub kv_heads: u32,
}

/// The time of one call in one setup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timing {
    /// What ran.
    pub setup: Setup,
    /// The median.
    pub seconds: f64,
}
