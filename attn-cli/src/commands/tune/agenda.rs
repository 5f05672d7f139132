//! What is to be done next. It follows from the tuning file alone, so a run goes on where another stopped.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use attn_build::tuning::{Measured, Shape, Verdict};
use attn_spec::tuning::Setup;
use attn_spec::{Config, Family};

use super::kernels::Tunable;
use super::lab::Kind;
use super::proposals::Axis;
use super::ranges::as_call;
use super::shapes;
use super::store::Store;
use super::wanted::Wanted;

/// The search moves on from a setup that takes less than this share of the best one's time. Small gains can add up.
pub(super) const STEP: f64 = 0.99;
/// The proposals that one shape tries before the others get their turn.
const TURN: usize = 3;

/// One shape of one kernel.
#[derive(Clone)]
pub(super) struct Job {
    pub(super) tunable: Rc<Tunable>,
    pub(super) shape: Shape,
    pub(super) default: Setup,
    /// Its place among the kernel's shapes.
    pub(super) rank: usize,
}

/// The setups that a job has yet to try along one axis.
pub(super) struct Pending {
    pub(super) axis: Axis,
    /// The less, the sooner.
    pub(super) turn: [usize; 3],
    pub(super) setups: Vec<Setup>,
}

pub(super) struct Agenda {
    pub(super) store: Store,
    pub(super) wanted: Vec<Wanted>,
    /// The device memory that is free, in bytes.
    pub(super) memory: f64,
    /// What this run does not try again, on one shape or on any.
    set_aside: HashMap<(Config, Option<Shape>, Setup), Kind>,
    /// The axes that are not searched.
    pub(super) closed: HashSet<Axis>,
}

impl Agenda {
    pub(super) fn new(store: Store, wanted: Vec<Wanted>, memory: f64) -> Self {
        Self { store, wanted, memory, set_aside: HashMap::new(), closed: HashSet::new() }
    }

    pub(super) fn verdict(&self, asked: &Config, setup: &Setup) -> Option<Verdict> {
        self.store.verdict(asked, setup).map(|check| check.verdict)
    }

    pub(super) fn has_failed(&self, asked: &Config, family: Family) -> bool {
        self.verdict(asked, &Setup::of(family)) == Some(Verdict::Failed)
    }

    pub(super) fn set_aside(
        &mut self,
        asked: &Config,
        shape: Option<Shape>,
        setup: &Setup,
        why: Kind,
    ) {
        self.set_aside.insert((*asked, shape, setup.clone()), why);
    }

    /// Why this run has given up on `setup`, if it has.
    pub(super) fn why_set_aside(
        &self,
        asked: &Config,
        shape: Option<Shape>,
        setup: &Setup,
    ) -> Option<Kind> {
        let on = |shape| self.set_aside.get(&(*asked, shape, setup.clone())).copied();
        on(shape).or_else(|| on(None))
    }

    /// Whether `setup` is out of the running. A plain one that was only left out gets another chance in each run.
    pub(super) fn is_out(&self, asked: &Config, shape: Option<Shape>, setup: &Setup) -> bool {
        self.store.rules_out(asked, setup)
            || self.verdict(asked, setup) == Some(Verdict::LeftOut) && !setup.is_plain()
            || self.why_set_aside(asked, shape, setup).is_some()
    }

    /// Whether another run could try something on `job` that this one could not.
    pub(super) fn had_a_mishap(&self, job: &Job) -> bool {
        self.set_aside.iter().any(|((asked, shape, _), &why)| {
            why == Kind::Mishap
                && *asked == job.tunable.asked
                && shape.is_none_or(|one| one == job.shape)
        })
    }

    /// Each shape of `tunable`, with its job or why it has none.
    pub(super) fn jobs_of(&self, tunable: &Rc<Tunable>) -> Vec<(Shape, Result<Job, String>)> {
        let (asked, mut seen) = (&tunable.asked, Vec::new());
        let mut job = |rank, shape| {
            shapes::why_not_timed(asked).map_or(Ok(()), Err)?;
            let needed = shapes::memory(asked, &shape);
            if needed > self.memory {
                let [needed, free] = [needed, self.memory].map(|bytes| bytes / f64::from(1 << 30));
                return Err(format!(
                    "it needs {needed:.1} GiB of device memory, and {free:.1} GiB are free"
                ));
            } else if seen.contains(&as_call(&shape)) {
                return Err("an earlier shape has the same lengths, group and batch x heads".into());
            }
            seen.push(as_call(&shape));
            let is_sound = |setup: &Setup| match setup.is_plain() {
                true => !self.has_failed(asked, setup.family),
                false => !self.is_out(asked, None, setup),
            };
            Ok(Job {
                tunable: tunable.clone(),
                shape,
                default: tunable.default_for(&shape, is_sound)?,
                rank,
            })
        };
        let shapes = shapes::all(asked, &self.wanted).into_iter().enumerate();
        shapes.map(|(rank, shape)| (shape, job(rank, shape))).collect()
    }

    /// The first shape of every kernel, then the second, and so on.
    pub(super) fn jobs(&self, tunables: &[Rc<Tunable>]) -> Vec<Job> {
        let all = tunables.iter().flat_map(|tunable| self.jobs_of(tunable));
        let mut jobs = Vec::from_iter(all.filter_map(|(_, job)| job.ok()));
        jobs.sort_by_key(|job| job.rank);
        jobs
    }

    /// Its timings, unless they were held against another default.
    pub(super) fn measured(&self, job: &Job) -> Option<&Measured> {
        let measured = self.store.shape(&job.tunable.asked, &job.shape)?.measured.as_ref();
        measured.filter(|measured| measured.default.setup == job.default)
    }

    /// Replays the coordinate descent on the timings that there are, up to the first axis that lacks some.
    pub(super) fn pending(&self, job: &Job) -> Option<Pending> {
        let Job { tunable, shape, rank, .. } = job;
        let measured = self.measured(job).filter(|measured| !measured.is_finished)?;
        let is_in = |setup: &Setup| !self.is_out(&tunable.asked, Some(*shape), setup);
        let timing = |setup: &Setup| {
            [&measured.default]
                .into_iter()
                .chain(&measured.candidates)
                .find(|one| one.setup == *setup)
        };
        let mut best = Some(&measured.default).filter(|default| is_in(&default.setup))?;
        for axis in Axis::ALL.into_iter().filter(|axis| !self.closed.contains(axis)) {
            let proposals = axis.proposals(tunable, shape, &best.setup);
            let is_open = |setup: &&Setup| is_in(setup) && timing(setup).is_none();
            let setups = Vec::from_iter(proposals.iter().filter(is_open).cloned());
            if !setups.is_empty() {
                let turn = [axis.stage(), (proposals.len() - setups.len()) / TURN, *rank];
                return Some(Pending { axis, turn, setups });
            }
            let timed = proposals.iter().filter(|setup| is_in(setup)).filter_map(timing);
            let fastest = timed.min_by(|a, b| a.seconds.total_cmp(&b.seconds));
            best = fastest.filter(|one| one.seconds < STEP * best.seconds).unwrap_or(best);
        }
        None
    }
}
