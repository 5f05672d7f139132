//! Finding the candidates of a cell.

use std::sync::Arc;

use super::findings::Findings;
use super::picks::Changes;
use super::refusals::{Book, Refusals};
use super::rule_set::RuleSet;
use super::sieve::{ByOption, OnTarget};
use super::{Candidate, Cell, Name, Outcome};
use crate::dispatch::order::{is_emulated, order_on};
use crate::rules::{Condition, Facts, Quantity, refusals_on_every_target};
use crate::tuning::OnModel;
use crate::{
    Arch, Architecture, Config, Family, Kernel, Key, Presence, Settings, Sm, Target, Value, Version,
};

/// One entry of the architecture list, with what is the same for all variants.
pub(super) struct Entry<'a> {
    pub(super) arch: Arch,
    /// Its own target, then the narrower ones: `9.0` and `12.0` become their `a` or `f` target only for a
    /// kernel that needs it, or is faster for it.
    targets: Vec<OnTarget<'a>>,
    /// What `auto` tries here: the families that exist on this architecture, or else the most general.
    auto: Vec<Family>,
    /// Whether [`Family::UNPROVED`] exists on it too.
    has_reserve: bool,
}

impl<'a> Entry<'a> {
    pub(super) fn new(book: &'a Book, arch: Arch, toolkit: Version) -> Self {
        let on = |target| {
            OnTarget::new(book, Arch { target, ptx: arch.ptx && target == arch.target }, toolkit)
        };
        let exists = |&family: &Family| {
            let mut facts = Facts::default().with_version(Quantity::Toolkit, toolkit);
            facts.settings.set(Key::Family, Value::Family(family));
            family == Family::GENERAL || refusals_on_every_target(&[], facts, arch.target).is_none()
        };
        Self {
            arch,
            targets: arch.target.with_narrower().map(on).collect(),
            auto: Family::AUTOMATIC.into_iter().filter(exists).collect(),
            has_reserve: exists(&Family::UNPROVED),
        }
    }
}

/// An entry among the others that a variant is for.
pub(super) struct Site<'a> {
    entry: &'a Entry<'a>,
    book: &'a Arc<Book>,
    by_option: &'a ByOption<'a>,
    /// The devices for which no other entry of the list is closer.
    devices: Vec<Sm>,
    /// The first of them that has less shared memory than the entry's own architecture.
    smaller: Option<&'static Architecture>,
    /// The rules that wait for a device that is not among them.
    elsewhere: RuleSet,
}

/// A kernel that is built, with the rules that could refuse it at dispatch.
struct Allowed<'a> {
    on: &'a OnTarget<'a>,
    risks: RuleSet,
}

/// A candidate, before it is known whether dispatch can get to it.
struct Judged<'a> {
    config: Config,
    fallback: bool,
    /// Whether it failed on a GPU that it is for, which then needs what comes after it.
    has_failed: bool,
    verdict: Result<Allowed<'a>, Refusals>,
}

impl Judged<'_> {
    fn allowed(&self) -> Option<&Config> {
        self.verdict.is_ok().then_some(&self.config)
    }

    /// How many of its refusals are for something that the GPU does not have.
    fn lacking_capabilities(&self) -> usize {
        let is_a_lack = |condition: &Condition| matches!(condition, Condition::Lacks(_));
        let rules = self.verdict.as_ref().err().into_iter().flat_map(Refusals::rules);
        rules.filter(|rule| rule.when.iter().any(is_a_lack)).count()
    }
}

/// Where nothing in `judged` can serve, moves one of `reserves` there: the first that can, or else one that comes closer
/// than what was asked for, and so has the better reason. Gives the others.
fn call_up<'a>(mut reserves: Vec<Judged<'a>>, judged: &mut Vec<Judged<'a>>) -> Vec<Judged<'a>> {
    reserves.retain(|one| judged.iter().all(|other| other.config != one.config));
    if reserves.is_empty() || judged.iter().any(|one| one.verdict.is_ok() && !one.has_failed) {
        return reserves;
    }
    let asked = judged.iter().take_while(|one| !one.fallback).count();
    let refusals = |one: &Judged| one.verdict.as_ref().err().map_or(0, Refusals::count);
    let usual = &judged[asked - 1];
    let distance = |one: &Judged| (one.lacking_capabilities(), refusals(one));
    let is_closer = |one: &Judged| !one.fallback && distance(one) < distance(usual);
    let called = (reserves.iter().position(|one| one.verdict.is_ok()))
        .or_else(|| reserves.iter().position(is_closer));
    if let Some(one) = called.map(|at| reserves.remove(at)) {
        judged.insert(if one.fallback { judged.len() } else { asked }, one);
    }
    reserves
}

impl<'a> Site<'a> {
    /// A site for each of `entries`.
    pub(super) fn all(
        entries: &[&'a Entry<'a>],
        book: &'a Arc<Book>,
        by_option: &'a ByOption<'a>,
    ) -> Vec<Self> {
        let best_on = |device| entries.iter().filter_map(|entry| entry.arch.rank_on(device)).max();
        let best: Vec<_> =
            Architecture::ALL.iter().filter_map(|row| Some((row.sm, best_on(row.sm)?))).collect();
        let site = |&entry: &&'a Entry<'a>| {
            let served = best.iter().filter(|&&(sm, rank)| entry.arch.rank_on(sm) == Some(rank));
            let devices: Vec<Sm> = served.map(|&(sm, _)| sm).collect();
            let is_elsewhere = |condition: &&Condition| matches!(condition, Condition::OnArch(archs) if !archs.iter().any(|sm| devices.contains(sm)));
            let open = &entry.targets[0].open;
            let elsewhere = (0..open.len()).filter(|&n| open[n].iter().any(is_elsewhere)).collect();
            let own = Architecture::of(entry.arch.target.sm).map_or(0, |row| row.shared_bytes);
            let smaller = devices
                .iter()
                .filter_map(|&sm| Architecture::of(sm))
                .find(|row| row.shared_bytes < own);
            Self { entry, book, by_option, devices, smaller, elsewhere }
        };
        entries.iter().map(site).collect()
    }

    pub(super) fn plan(
        &self,
        variant: &Name,
        asked: Config,
        otherwise: &[Settings],
        findings: &Findings,
    ) -> Cell {
        let of_cell = self.by_option.for_cell(&asked);
        let overridden = otherwise.iter().map(|overrides| (asked.with(overrides), true));
        let modes = [(asked, false)].into_iter().chain(overridden);
        let mut judged: Vec<Judged> = Vec::new();
        for (config, fallback) in modes.clone() {
            for &family in self.families(&config.family) {
                let config = Config { family, ..config };
                if judged.iter().any(|earlier| earlier.config == config) {
                    continue;
                }
                let verdict = self.judge(config, of_cell);
                let faster = verdict.as_ref().ok().and_then(|on| self.faster(config, of_cell, on));
                let verdicts = faster.map(Ok).into_iter().chain([verdict]);
                let has_failed = !findings.is_empty()
                    && findings.failures(&config).iter().any(|on| self.serves(on.sm));
                judged.extend(verdicts.map(|verdict| Judged {
                    config,
                    fallback,
                    has_failed,
                    verdict,
                }));
            }
        }
        let reserves =
            modes.clone().filter(|(mode, _)| self.entry.has_reserve && mode.family == Family::Auto);
        let reserves = reserves.map(|(mode, fallback)| {
            let config = Config { family: Family::UNPROVED, ..mode };
            Judged { config, fallback, has_failed: false, verdict: self.judge(config, of_cell) }
        });
        let reserves = call_up(reserves.collect(), &mut judged);
        let (arch, mut candidates) = (self.entry.arch, self.candidates(&judged));
        if let Some(held) = reserves.iter().find(|one| !one.fallback && one.verdict.is_ok()) {
            let numbers = RuleSet::from_iter([self.book.holding_back()]);
            let outcome =
                Outcome::Refused(Refusals { book: self.book.clone(), numbers, subject: None });
            candidates.insert(0, Candidate { config: held.config, fallback: false, outcome });
        }
        judged.extend(reserves);
        let mut cell =
            Cell { variant: variant.clone(), config: asked, arch, candidates, tuned: Vec::new() };
        if !findings.is_empty() {
            cell.tuned = self.tuned(&cell, modes.map(|(config, _)| config), &judged, findings);
        }
        cell
    }

    /// Those that a kernel which asks for `family` may have.
    fn families<'b>(&'b self, family: &'b Family) -> &'b [Family] {
        if *family == Family::Auto { &self.entry.auto } else { std::slice::from_ref(family) }
    }

    /// Whether a GPU of this architecture turns here first.
    fn serves(&self, sm: Sm) -> bool {
        self.devices.contains(&sm)
            || Architecture::of(sm).is_none() && self.entry.arch.rank_on(sm).is_some()
    }

    /// What `findings` change about `cell`, whose variant and fallbacks ask for `modes`.
    fn tuned(
        &self,
        cell: &Cell,
        modes: impl Iterator<Item = Config>,
        judged: &[Judged],
        findings: &Findings,
    ) -> Vec<OnModel> {
        let mut changes = Changes::default();
        // A GPU must not get the kernel that failed from an earlier architecture either.
        let could_run = |one: &&Candidate| one.built().is_some() || one.is_held();
        for config in cell.candidates.iter().filter(could_run).map(|one| &one.config) {
            for record in findings
                .failures(config)
                .into_iter()
                .filter(|on| cell.arch.rank_on(on.sm).is_some())
            {
                changes.add_failure(record, *config);
            }
        }
        for mode in modes {
            let is_in_mode = |config: &Config| {
                let family = config.family;
                *config == Config { family, ..mode }
                    && (family == mode.family
                        || mode.family == Family::Auto && family.is_automatic())
            };
            let allowed = judged.iter().filter(|one| is_in_mode(&one.config));
            let allowed: Vec<_> = allowed
                .filter_map(|one| Some((one.config, one.verdict.as_ref().ok()?.on.arch)))
                .collect();
            let records = findings.tuned(&mode, |record| self.serves(record.sm));
            // Nothing is built for a fallback that no call can get to.
            if cell.candidates.iter().filter_map(Candidate::built).any(is_in_mode) {
                let reserve = (allowed.iter().map(|(config, _)| config))
                    .find(|one| mode.family == Family::Auto && one.family == Family::UNPROVED);
                let is_held = reserve.is_some_and(|it| cell.kernels().all(|one| one.config != *it));
                changes.add_choices(findings, &records, &allowed, reserve, is_held);
            }
        }
        changes.0
    }

    /// Those that are refused, and those that dispatch can get to on some device.
    fn candidates(&self, judged: &[Judged]) -> Vec<Candidate> {
        let own = self.entry.arch.target.sm;
        let as_declared = self.unshadowed(judged, 0..judged.len());
        let mut reached = Vec::new();
        for &device in [own].iter().chain(&self.devices) {
            if as_declared.iter().any(|&at| is_emulated(&judged[at].config, device)) {
                reached.extend(self.unshadowed(judged, order_on(device, judged, Judged::allowed)));
            } else {
                reached.extend(&as_declared);
            }
        }
        // An emulated kernel that no device gets to is not built. Dispatch then cannot tell which kernels went
        // before it, so those are listed in their final order.
        let dropped = as_declared.into_iter().find(|at| !reached.contains(at));
        let mut order = Vec::from_iter(0..dropped.map_or(judged.len(), |at| at + 1));
        if let Some(dropped) = dropped {
            order.extend(order_on(own, judged, Judged::allowed).filter(|&at| at > dropped));
        }
        let candidate = |at: usize| {
            let Judged { config, fallback, ref verdict, .. } = judged[at];
            let outcome = match verdict {
                Err(refusals) => Outcome::Refused(refusals.clone()),
                Ok(Allowed { on, .. }) if reached.contains(&at) => {
                    Outcome::Built(Kernel::new(config, on.arch))
                }
                Ok(_) if dropped == Some(at) => {
                    let numbers = RuleSet::from_iter([self.book.giving_way()]);
                    Outcome::Refused(Refusals { book: self.book.clone(), numbers, subject: None })
                }
                Ok(_) => return None,
            };
            Some(Candidate { config, fallback, outcome })
        };
        let mut candidates = Vec::new();
        for candidate in order.into_iter().filter_map(candidate) {
            let beside = self.for_smaller_devices(&candidate);
            candidates.push(candidate);
            candidates.extend(beside);
        }
        candidates.shrink_to_fit();
        candidates
    }

    /// What stands beside a kernel that is too large for some of the devices that rely on it: the same kernel for the
    /// first of those, whose cubin runs on the others.
    fn for_smaller_devices(&self, candidate: &Candidate) -> Option<Candidate> {
        let (device, kernel) = (self.smaller?, candidate.kernel()?);
        let arch = Arch { target: Target::plain(device.sm), ptx: false };
        (kernel.shared_bytes() > device.shared_bytes && kernel.target.cubin_runs_on(device.sm))
            .then(|| Candidate {
                outcome: Outcome::Built(Kernel::new(kernel.config, arch)),
                ..*candidate
            })
    }

    /// The positions of the kernels that dispatch can get to, if it tries them in this order.
    fn unshadowed(&self, judged: &[Judged], order: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut built: Vec<(usize, &Allowed)> = Vec::new();
        for at in order {
            if let Ok(allowed) = &judged[at].verdict
                && !(built.iter()).any(|&(before, earlier)| {
                    !judged[before].has_failed && self.shadows(earlier, allowed)
                })
            {
                built.push((at, allowed));
            }
        }
        built.into_iter().map(|(at, _)| at).collect()
    }

    /// The same kernel on a narrower target than `usual`, if one has instructions that make it faster.
    fn faster(&self, config: Config, of_cell: RuleSet, usual: &Allowed) -> Option<Allowed<'a>> {
        let capability = config.family.design().gains_from(&config)?;
        let has_it = |on: &OnTarget| capability.on(on.arch.target) == Presence::Native;
        let by_options = self.by_option.for_candidate(of_cell, &config);
        self.entry.targets.iter().filter(|on| has_it(on) && !has_it(usual.on)).find_map(|on| {
            let verdict = on.judge(config, by_options);
            let risks = verdict.pending.without(&self.elsewhere);
            verdict.refusing.is_empty().then_some(Allowed { on, risks })
        })
    }

    /// Judges `config` on the widest target that allows it. If none does, it gives the fewest refusals.
    #[expect(clippy::result_large_err, reason = "most candidates of a large plan are refused")]
    fn judge(&self, config: Config, of_cell: RuleSet) -> Result<Allowed<'a>, Refusals> {
        let by_options = self.by_option.for_candidate(of_cell, &config);
        let (mut closest, mut numbers) = (&self.entry.targets[0], RuleSet::default());
        for on in &self.entry.targets {
            let verdict = on.judge(config, by_options);
            if verdict.refusing.is_empty() {
                return Ok(Allowed { on, risks: verdict.pending.without(&self.elsewhere) });
            } else if numbers.is_empty() || verdict.refusing.len() < numbers.len() {
                (closest, numbers) = (on, verdict.refusing);
            }
        }
        Err(Refusals { book: self.book.clone(), numbers, subject: Some(closest.subject(config)) })
    }

    /// Whether dispatch could never get past the `earlier` kernel to the `later` one, because whatever
    /// refuses that refuses this too.
    fn shadows(&self, earlier: &Allowed, later: &Allowed) -> bool {
        let (theirs, ours) = (earlier.on.arch.target, later.on.arch.target);
        // PTX also reaches GPUs that are newer than the table.
        let reaches_further = theirs != ours
            && ours == self.entry.arch.target
            && (self.entry.arch.ptx
                || self.devices.iter().any(|&device| !theirs.cubin_runs_on(device)));
        let follows = |number| !earlier.on.implied_by(number).and(&later.risks).is_empty();
        !reaches_further && earlier.risks.without(&later.risks).iter().all(follows)
    }
}
