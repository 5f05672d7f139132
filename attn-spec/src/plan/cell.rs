//! One cell of the plan: a kernel that was asked for, on one architecture, with its fallbacks.

use serde::{Deserialize, Serialize};

use crate::rules::{Condition, Facts, Refusal, Rule, judge, refusals_on_every_target};
use crate::{
    Arch, Architecture, Config, Family, Kernel, Key, Settings, Sm, Target, Value, Variant,
};

/// What became of one wanted kernel on one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    /// The variant that asked for it.
    pub variant: String,
    /// What was asked for.
    pub config: Config,
    /// Where.
    pub arch: Arch,
    /// The ways to serve it, in the order that dispatch tries them.
    pub candidates: Vec<Candidate>,
}

/// One way to serve a cell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    /// The cell's config with a family chosen and any overrides applied.
    pub config: Config,
    /// Whether it comes from `otherwise`.
    pub fallback: bool,
    /// The verdict at build time.
    pub outcome: Outcome,
}

/// A candidate's verdict at build time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It is compiled.
    Built(Kernel),
    /// It is never rendered.
    Refused(Vec<Refusal>),
}

/// A cell's verdict in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// What was asked for is built.
    Built,
    /// It is refused, and an `otherwise` is built in its place.
    Fallback,
    /// Nothing is built.
    Refused,
}

impl Candidate {
    /// Its kernel, if it is built.
    pub fn kernel(&self) -> Option<&Kernel> {
        match &self.outcome {
            Outcome::Built(kernel) => Some(kernel),
            Outcome::Refused(_) => None,
        }
    }

    /// Why it is not built; empty if it is.
    pub fn refusals(&self) -> &[Refusal] {
        match &self.outcome {
            Outcome::Built(_) => &[],
            Outcome::Refused(refusals) => refusals,
        }
    }
}

impl Cell {
    /// The kernels that are built for it.
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.candidates.iter().filter_map(Candidate::kernel)
    }

    /// The first candidate that is built.
    pub(crate) fn first_built(&self) -> Option<&Candidate> {
        self.candidates.iter().find(|candidate| candidate.kernel().is_some())
    }

    /// The verdict.
    pub fn status(&self) -> Status {
        match self.first_built() {
            Some(candidate) if candidate.fallback => Status::Fallback,
            Some(_) => Status::Built,
            None => Status::Refused,
        }
    }

    /// Why what was asked for is not built. Under `family: auto` that is the answer of the last
    /// family, which is the most general.
    pub fn refusals(&self) -> &[Refusal] {
        match self.candidates.iter().rfind(|candidate| !candidate.fallback) {
            Some(candidate) if self.status() != Status::Built => candidate.refusals(),
            _ => &[],
        }
    }

    /// What `config`, one of the candidates', changes of what was asked for.
    pub fn overrides(&self, config: &Config) -> Settings {
        let mut config = *config;
        if self.config.family == Family::Auto && Family::AUTOMATIC.contains(&config.family) {
            config.family = self.config.family;
        }
        Settings::from(&config)
            .iter()
            .filter(|&(key, value)| self.config.get(key) != value)
            .collect()
    }

    /// Whether `kernel` ships with its PTX.
    pub(crate) fn has_ptx(&self, kernel: &Kernel) -> bool {
        self.arch.ptx && kernel.target == self.arch.target
    }
}

/// One architecture of one variant, with what is the same for all its cells.
pub(super) struct Site<'a> {
    arch: Arch,
    /// The devices for which no other entry of the list is closer.
    devices: Vec<Sm>,
    /// What `auto` tries here: the families that exist on this architecture, or else the most general.
    auto: Vec<Family>,
    known: Facts,
    guards: &'a [Rule],
}

/// The conditions still open in each rule that could refuse a built kernel at dispatch.
type Risks<'a> = Vec<Vec<&'a Condition>>;

impl<'a> Site<'a> {
    pub(super) fn new(arch: Arch, list: &[Arch], known: Facts, guards: &'a [Rule]) -> Self {
        let serves = |&device: &Sm| {
            let best = list.iter().filter_map(|other| other.rank_on(device)).max();
            best.is_some() && arch.rank_on(device) == best
        };
        let devices = Architecture::ALL.iter().map(|row| row.sm).filter(serves).collect();
        let exists = |&family: &Family| {
            let mut facts = known;
            facts.settings.set(Key::Family, Value::Family(family));
            family == Family::Mma || refusals_on_every_target(&[], facts, arch.target).is_none()
        };
        let auto = Family::AUTOMATIC.into_iter().filter(exists).collect();
        Self { arch, devices, auto, known, guards }
    }

    pub(super) fn plan(&self, variant: &Variant, asked: Config) -> Cell {
        let overridden = variant.otherwise.iter().map(|overrides| (asked.with(overrides), true));
        let configs =
            [(asked, false)].into_iter().chain(overridden).flat_map(|(config, fallback)| {
                let families = if config.family == Family::Auto {
                    self.auto.clone()
                } else {
                    vec![config.family]
                };
                families.into_iter().map(move |family| (Config { family, ..config }, fallback))
            });

        let mut candidates: Vec<Candidate> = Vec::new();
        let mut built: Vec<(Target, Risks)> = Vec::new();
        for (config, fallback) in configs {
            if candidates.iter().any(|earlier| earlier.config == config) {
                continue;
            }
            let outcome = match self.judge(config) {
                Ok((kernel, risks)) => {
                    if built.iter().any(|earlier| self.shadows(earlier, kernel.target, &risks)) {
                        continue;
                    }
                    built.push((kernel.target, risks));
                    Outcome::Built(kernel)
                }
                Err(refusals) => Outcome::Refused(refusals),
            };
            candidates.push(Candidate { config, fallback, outcome });
        }
        Cell { variant: variant.name.clone(), config: asked, arch: self.arch, candidates }
    }

    /// Judges `config` on the widest target that allows it: `9.0` and `12.0` become their `a` or `f`
    /// target only for a kernel that needs it.
    fn judge(&self, config: Config) -> Result<(Kernel, Risks<'a>), Vec<Refusal>> {
        let mut fewest: Option<Vec<Refusal>> = None;
        for target in self.arch.target.with_narrower() {
            let kernel = Kernel::new(
                config,
                Arch { target, ptx: self.arch.ptx && target == self.arch.target },
            );
            let facts = self.known.with_kernel(&kernel);
            match judge(self.guards, &facts) {
                Ok(pending) => return Ok((kernel, self.risks(&pending, &facts))),
                Err(refusals) if fewest.as_ref().is_none_or(|best| refusals.len() < best.len()) => {
                    fewest = Some(refusals);
                }
                Err(_) => {}
            }
        }
        Err(fewest.unwrap_or_default())
    }

    fn risks(&self, pending: &[&'a Rule], facts: &Facts) -> Risks<'a> {
        let can_hold_here = |condition: &&Condition| match condition {
            Condition::OnArch(archs) => archs.iter().any(|sm| self.devices.contains(sm)),
            _ => true,
        };
        (pending.iter().map(|rule| rule.open_conditions(facts).collect::<Vec<_>>()))
            .filter(|open| open.iter().all(can_hold_here))
            .collect()
    }

    /// Whether dispatch could never get past the `earlier` kernel to this one, because whatever
    /// refuses that refuses this too.
    fn shadows(&self, earlier: &(Target, Risks), target: Target, risks: &Risks) -> bool {
        let (earlier_target, earlier_risks) = earlier;
        let reaches_further = *earlier_target != target
            && target == self.arch.target
            && self.devices.iter().any(|&device| !earlier_target.cubin_runs_on(device));
        let follows = |theirs: &[&Condition], ours: &[&Condition]| {
            ours.iter().all(|needed| theirs.iter().any(|given| given.implies(needed)))
        };
        !reaches_further
            && earlier_risks.iter().all(|theirs| risks.iter().any(|ours| follows(theirs, ours)))
    }
}
