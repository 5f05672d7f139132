//! The present GPU as a lab: kernels run in a worker, and a loss is put down to its cause.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use attn_build::tuning::{Rates, Shape};
use attn_spec::tuning::{Pass, Setup};
use attn_spec::{Config, Family};

use super::compiler::Compiler;
use super::kernels::Contender;
use super::lab::{Going, Heat, Kind, Lab, Setback, Stop};
use super::progress::Progress;
use super::trial::{Finding, Trial};
use super::{pytorch, rates, shapes};
use crate::commands::selftest::{Check, Checked, Depth, Verdict};
use crate::failure::Failure;
use crate::isolation::{Cause, Limits, Loss, Supervisor, Timeout};

/// Gives the seconds of a call in one setup, in place of a simulated GPU's timer.
pub type Clock = fn(&Shape, &Setup) -> f64;

/// The findings of a trial, and what cut it short.
type Answer = (Vec<Finding>, Option<Loss>);

pub(super) struct Workshop<'a> {
    pub(super) is_simulated: bool,
    pub(super) clock: Option<Clock>,
    pub(super) compiler: Compiler,
    pub(super) supervisor: Supervisor<Trial>,
    pub(super) timeout: &'a Timeout,
    pub(super) deadline: Instant,
    pub(super) progress: &'a Progress,
}

impl Workshop<'_> {
    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// What another process may take, which then has the device to itself. The search keeps most of the time.
    fn time_for_a_yardstick(&mut self, most: Duration) -> Option<Duration> {
        let share = Some(self.time_left() / 4).filter(|&share| share >= Duration::from_secs(5))?;
        self.supervisor.dismiss();
        Some(share.min(most))
    }

    /// The worker's answer to `trial`, or why one of `contenders` cannot run.
    fn run(
        &mut self,
        trial: &Trial,
        contenders: &[Contender],
        silence: Duration,
    ) -> Going<Result<Answer, Setback>> {
        if self.time_left().is_zero() {
            return Err(Stop::OutOfTime);
        }
        let mut kernels = Vec::new();
        for (of, contender) in contenders.iter().enumerate() {
            match self.compiler.image(contender) {
                Ok(image) => kernels.push((contender.plan.clone(), image)),
                Err(words) => return Ok(Err(Setback { of, kind: Kind::LeftOut, words })),
            }
        }
        let (limits, mut findings) =
            (Limits { silence, deadline: Some(self.deadline) }, Vec::new());
        let loss = self.supervisor.run_together(trial, &kernels, limits, |finding| {
            findings.push(finding);
            Ok(())
        })?;
        match loss {
            Some(Loss { cause: Cause::Deadline, .. }) => Err(Stop::OutOfTime),
            Some(loss @ Loss { cause: Cause::NoDevice, .. }) => Err(Failure::failed(format!(
                "the GPU cannot be had: {loss}; run `attn tune` again when it is free"
            ))
            .into()),
            loss => Ok(Ok((findings, loss))),
        }
    }
}

/// A loss before any kernel has begun is no kernel's fault.
fn kind_of(loss: &Loss, has_begun: bool) -> Kind {
    match loss.cause {
        Cause::Fault | Cause::Hang | Cause::Watchdog if has_begun => Kind::Failed,
        Cause::Error => Kind::LeftOut,
        _ => Kind::Mishap,
    }
}

/// The seconds that a sound kernel could take for a call on the slowest GPU.
fn longest(config: &Config, shape: &Shape) -> f64 {
    let flops = if config.family == Family::Portable { 5e10 } else { 1e12 };
    // A varied batch has no narrow window, and a backward pass needs its forward one.
    let unmasked = Config { mask: attn_spec::Mask::None, ..*config };
    let passes = if shape.pass == Pass::Backward { 1.4 } else { 1.0 };
    passes * shapes::operations(&unmasked, shape) / flops + shapes::bytes(&unmasked, shape) / 1e9
}

impl Lab for Workshop<'_> {
    fn compile(&mut self, needed: &Contender, ahead: &mut dyn Iterator<Item = Contender>) -> Going {
        self.compiler.compile(needed, ahead, self.deadline, self.progress)
    }

    fn check(&mut self, contender: &Contender, depth: Depth) -> Going<Result<String, Setback>> {
        let trial =
            Trial::Check(Check { depth: if self.is_simulated { Depth::Glance } else { depth } });
        let silence = self.timeout.where_simulated(self.is_simulated, 1);
        let (findings, loss) = match self.run(&trial, std::slice::from_ref(contender), silence)? {
            Ok(outcome) => outcome,
            Err(setback) => return Ok(Err(setback)),
        };
        let has_begun = !findings.is_empty();
        let checked = Vec::from_iter(findings.into_iter().filter_map(Finding::into_checked));
        // A case that a rule keeps from a kernel goes to another, and says nothing against this one.
        let by_rule = |one: &Checked| one.refused().is_some_and(|refused| !refused.is_by_guard);
        let refusal = checked.iter().find_map(|one| Some(one.refused()?.message.clone()));
        let is_wrong = checked.iter().any(Checked::is_wrong);
        let kind = loss
            .as_ref()
            .filter(|_| !is_wrong)
            .map_or(Kind::Failed, |loss| kind_of(loss, has_begun));
        let checked = checked.into_iter().filter(|one| !by_rule(one)).collect();
        Ok(match Verdict::new(checked, loss.map(|loss| loss.to_string())) {
            Verdict::Passed(words) => Ok(words),
            Verdict::Excused(words) => {
                let words = refusal
                    .map_or(words, |why| format!("every shape of its check is refused: {why}"));
                Err(Setback { of: 0, kind: Kind::Refused, words })
            }
            Verdict::Failed(words) => {
                // It may have written over what the worker keeps.
                self.supervisor.dismiss();
                Err(Setback { of: 0, kind, words })
            }
        })
    }

    fn time(
        &mut self,
        contenders: &[Contender],
        shape: &Shape,
        heat: Heat,
    ) -> Going<Result<Vec<f64>, Setback>> {
        let launched = if self.is_simulated { shapes::in_miniature(shape) } else { *shape };
        let longest = longest(&contenders[0].kernel.config, &launched);
        let silence = self.timeout.where_simulated(self.is_simulated, (longest / 60.0) as u32 + 1);
        let (findings, loss) = match self.run(&Trial::Time(launched, heat), contenders, silence)? {
            Ok(outcome) => outcome,
            Err(setback) => return Ok(Err(setback)),
        };
        let (mut running, last) = (None, contenders.len() - 1);
        for finding in findings {
            let (of, kind, words) = match finding {
                Finding::Running(at) => {
                    running = at;
                    continue;
                }
                Finding::Checked(_) => continue,
                Finding::Refused(of, words) => (of, Kind::Refused, words),
                Finding::NotFinite(of, words) => {
                    self.supervisor.dismiss();
                    (of, Kind::Failed, words)
                }
                Finding::Differs(of, words) => {
                    self.supervisor.dismiss();
                    (of, Kind::Differs, words)
                }
                Finding::Seconds(_) if self.is_simulated => {
                    // Without a clock they all tie, and the figure is neither shown nor kept.
                    let read =
                        |one: &Contender| self.clock.map_or(1.0, |clock| clock(shape, &one.setup));
                    return Ok(Ok(contenders.iter().map(read).collect()));
                }
                Finding::Seconds(Some(seconds)) => return Ok(Ok(seconds)),
                Finding::Seconds(None) => {
                    (last, Kind::Mishap, "the GPU's timer gave no time".into())
                }
            };
            return Ok(Err(Setback { of, kind, words }));
        }
        let loss =
            loss.ok_or_else(|| Failure::failed("a worker ended its job without a result"))?;
        let (kind, words) = match loss.cause {
            Cause::Hang if longest > silence.as_secs_f64() => {
                (Kind::Mishap, format!("{loss}; so large a call may need a longer `--timeout`"))
            }
            Cause::Watchdog if longest > 1.0 => {
                (Kind::Mishap, format!("{loss}; so large a call may need a GPU without a display"))
            }
            _ => (kind_of(&loss, running.is_some()), loss.to_string()),
        };
        Ok(Err(Setback { of: running.unwrap_or(last), kind, words }))
    }

    fn rates(&mut self) -> Option<Rates> {
        let limit =
            self.time_for_a_yardstick(Duration::from_secs(30)).filter(|_| self.clock.is_none())?;
        let warn =
            |why: &Failure| self.progress.warn(format!("the GPU's own rates are missing: {why}"));
        rates::measure(limit).inspect_err(warn).ok().filter(|_| !self.is_simulated)
    }

    fn pytorch(&mut self, calls: &[(Config, Shape)]) -> Vec<BTreeMap<String, f64>> {
        let limit = self.time_for_a_yardstick(Duration::MAX).filter(|_| !self.is_simulated);
        limit.map(|limit| pytorch::time(calls, limit)).unwrap_or_default()
    }
}
