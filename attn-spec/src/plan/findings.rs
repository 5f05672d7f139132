//! The records of a tuning that hold for one plan, and why the others do not.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use crate::rules::{Facts, Quantity, Rule, judge};
use crate::text::{list, one_line, quote, shorten};
use crate::tuning::{Record, Setup, Subject};
use crate::{Arch, Config, Family, Kernel, Variants, Version};

/// An entry of the user's tuning file, or one of its choices, that a plan does not follow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PassedOver {
    model: String,
    title: String,
    why: String,
}

impl PassedOver {
    fn new(record: &Record, why: String) -> Self {
        Self { model: record.model.clone(), title: record.title.clone(), why }
    }
}

/// The entries of a tuning file that a plan passes over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stale {
    /// Those that cannot be followed.
    unusable: Vec<PassedOver>,
    /// Those whose kernel the plan does not have.
    unlisted: Vec<PassedOver>,
}

impl Stale {
    /// One line for each GPU model and reason.
    pub fn warnings(&self) -> Vec<String> {
        lines(self.unusable.iter().chain(&self.unlisted))
    }

    /// The same for a plan that has only some of the kernels that are wanted.
    pub fn warnings_of_a_part(&self) -> Vec<String> {
        lines(self.unusable.iter())
    }
}

fn lines<'a>(all: impl Iterator<Item = &'a PassedOver>) -> Vec<String> {
    const MOST_LINES: usize = 20;
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|one| (&one.model, &one.why));
    all.dedup();
    let line = |same: &[&PassedOver]| {
        let PassedOver { model, title, why } = same[0];
        let more = match same.len() - 1 {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        one_line(&format!(
            "the tuning of ({}){more} on {} is passed over: {}",
            shorten(title, 400),
            quote(model),
            shorten(why, 1000)
        ))
    };
    let mut groups = all.chunk_by(|a, b| (&a.model, &a.why) == (&b.model, &b.why));
    let mut lines = Vec::from_iter(groups.by_ref().take(MOST_LINES).map(line));
    let rest: usize = groups.map(<[_]>::len).sum();
    lines.extend((rest > 0).then(|| format!("{rest} more entries of the tuning are passed over")));
    lines
}

const AGAIN: &str = "remedy: run `attn tune` again on that GPU";

pub(super) struct Findings<'a> {
    toolkit: Version,
    guards: &'a [Rule],
    /// Those for GPUs that the plan serves.
    records: Vec<&'a Record>,
    /// Those whose sources are the present ones, by their kernel without its family.
    by_mode: HashMap<Subject, Vec<&'a Record>>,
    /// The records that some cell has asked for.
    used: RefCell<HashSet<*const Record>>,
    unusable: RefCell<Vec<PassedOver>>,
}

fn mode_of(subject: Subject) -> Subject {
    Subject { options: Config { family: Family::Auto, ..subject.options }, ..subject }
}

impl<'a> Findings<'a> {
    pub(super) fn new(wanted: &'a Variants, archs: &[Arch], toolkit: Version) -> Self {
        let is_served =
            |record: &&Record| archs.iter().any(|arch| arch.rank_on(record.sm).is_some());
        let records = Vec::from_iter(wanted.tuning.records.iter().filter(is_served));
        let mut by_mode = HashMap::<_, Vec<_>>::new();
        for &record in records.iter().filter(|record| !record.is_outdated) {
            if let Ok(subject) = record.subject {
                by_mode.entry(mode_of(subject)).or_default().push(record);
            }
        }
        let (used, unusable) = Default::default();
        Self { toolkit, guards: &wanted.guards, records, by_mode, used, unusable }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_mode.is_empty()
    }

    fn about(&self, config: &Config) -> &[&'a Record] {
        self.by_mode.get(&mode_of(config.into())).map_or(&[], Vec::as_slice)
    }

    fn has_its_toolkit(&self, record: &Record) -> bool {
        let release = |version: Version| (version.major(), version.minor());
        record.toolkit.is_none_or(|own| release(own) == release(self.toolkit))
    }

    /// Whether the kernel with `config` failed in `setup` on `model`.
    fn has_failed(&self, model: &str, config: &Config, setup: &Setup) -> bool {
        self.verdict(model, config, setup).is_some_and(|(_, has_failed)| has_failed)
    }

    /// The weight of the verdict that holds, and whether it is a failure. The user's under this toolkit decides; else
    /// theirs under another, since a fault is seldom the compiler's; else attn's own.
    fn verdict(&self, model: &str, config: &Config, setup: &Setup) -> Option<([bool; 2], bool)> {
        let verdicts = self.about(config).iter().filter(|one| one.model == model).flat_map(|one| {
            let weight = [!one.is_default, self.has_its_toolkit(one)];
            let own = one.verdicts.iter().filter(|(checked, _)| checked == setup);
            own.map(move |&(_, has_passed)| (weight, !has_passed))
        });
        verdicts.max()
    }

    /// Whether some failure of the kernel with `config` on `model` takes `setup` with it. That of a tile gives way to a
    /// weightier pass of `setup` itself.
    pub(super) fn rules_out(&self, model: &str, config: &Config, setup: &Setup) -> bool {
        let own = self.verdict(model, config, setup);
        let holds = |checked: &Setup| match self.verdict(model, config, checked) {
            failure @ Some((_, true)) => checked.is_plain() || failure >= own,
            _ => false,
        };
        let mut verdicts = self.about(config).iter().flat_map(|record| &record.verdicts);
        verdicts
            .any(|(checked, has_passed)| !has_passed && checked.condemns(setup) && holds(checked))
    }

    /// The records that say that the kernel with `config` failed, and that nothing overrules.
    pub(super) fn failures(&self, config: &Config) -> Vec<&'a Record> {
        let failure = (Setup::of(config.family), false);
        let holds = |one: &&Record| {
            one.verdicts.contains(&failure) && self.has_failed(&one.model, config, &failure.0)
        };
        self.using(self.about(config).iter().copied().filter(holds).collect())
    }

    fn using(&self, records: Vec<&'a Record>) -> Vec<&'a Record> {
        self.used.borrow_mut().extend(records.iter().map(|&one| one as *const Record));
        records
    }

    /// The records whose choices hold for `asked`, on the GPUs that `is_wanted`.
    pub(super) fn tuned(
        &self,
        asked: &Config,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Vec<&'a Record> {
        let is_it = |one: &&Record| one.subject == Ok(asked.into()) && is_wanted(one);
        let all = self.using(self.about(asked).iter().copied().filter(is_it).collect());
        all.into_iter().filter(|one| self.has_its_toolkit(one)).collect()
    }

    /// Says which rule refuses `kernel` on the GPU of `record` whatever the call, if one does.
    pub(super) fn judge(&self, record: &Record, kernel: &Kernel) -> Result<(), String> {
        let mut facts = Facts::default().with_version(Quantity::Toolkit, self.toolkit);
        facts.device = Some(record.sm);
        let verdict = judge(self.guards, &facts.with_kernel(kernel));
        verdict.map(drop).map_err(|refusals| format!("{} refuses it", quote(&refusals[0].rule)))
    }

    /// Notes that a choice of `record` cannot be followed.
    pub(super) fn pass_over(&self, record: &Record, setup: &Setup, why: &str) {
        if !record.is_default {
            let why = format!(
                "its choice ({setup}) cannot be had, since {why}; remedy: delete that `choice`, or run \
                 `attn tune --afresh` on that GPU"
            );
            self.unusable.borrow_mut().push(PassedOver::new(record, why));
        }
    }

    /// Call it once every cell is planned.
    pub(super) fn stale(self) -> Stale {
        let mut stale = Stale { unusable: self.unusable.take(), unlisted: Vec::new() };
        let own = || self.records.iter().copied().filter(|record| !record.is_default);
        let is_current = |record: &&Record| !record.is_outdated && self.has_its_toolkit(record);
        let current: HashSet<_> =
            own().filter(is_current).map(|r| (&r.model, &r.subject)).collect();
        for record in own() {
            let is_superseded = current.contains(&(&record.model, &record.subject));
            let why = match (&record.subject, record.toolkit) {
                (Err(why), _) => format!("{why}; remedy: delete its entry, or upgrade attn"),
                _ if is_current(&record) => {
                    if !self.used.borrow().contains(&(record as *const Record)) {
                        let why = "no variant has that kernel there; remedy: delete its entry";
                        stale.unlisted.push(PassedOver::new(record, why.into()));
                    }
                    continue;
                }
                _ if is_superseded => continue,
                (_, Some(tuned)) if !record.is_outdated => format!(
                    "it was tuned with CUDA {tuned}, and the toolkit is {}, so only its failures count; {AGAIN}",
                    self.toolkit
                ),
                _ => format!("attn's kernels have changed since{}; {AGAIN}", lapsed(record)),
            };
            stale.unusable.push(PassedOver::new(record, why));
        }
        stale
    }
}

/// What is to be said of the failures in an outdated record.
fn lapsed(record: &Record) -> String {
    let failed =
        record.verdicts.iter().filter(|(setup, has_passed)| setup.is_plain() && !has_passed);
    match list(failed.map(|(setup, _)| setup.family)) {
        none if none.is_empty() => none,
        families => format!(", so its {families} kernel, which failed there, is no longer refused"),
    }
}
