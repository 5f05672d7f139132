//! What a tuning changes about one cell.

use super::findings::Findings;
use crate::tile::require;
use crate::tuning::{Calls, OnModel, Pass, Pick, Record, Setup};
use crate::{Arch, Architecture, Config, Family, Kernel, Sm, Target};

/// The changes that have been found so far, for each GPU model.
#[derive(Default)]
pub(super) struct Changes(pub(super) Vec<OnModel>);

impl Changes {
    fn on(&mut self, record: &Record) -> &mut OnModel {
        let at = self.0.iter().position(|on| on.model == record.model).unwrap_or_else(|| {
            let (model, sm) = (record.model.clone(), record.sm);
            self.0.push(OnModel { model, sm, failed: Vec::new(), picks: Vec::new() });
            self.0.len() - 1
        });
        &mut self.0[at]
    }

    /// Notes that the candidate with `config` failed on the GPU of `record`.
    pub(super) fn add_failure(&mut self, record: &Record, config: Config) {
        let failed = &mut self.on(record).failed;
        if !failed.contains(&config) {
            failed.push(config);
        }
    }

    /// Follows the choices of `records`. `allowed` has each config that they may choose, with what that is built for.
    /// Once the `reserve` has passed, it takes every forward call that was not timed. If it `is_held`, it takes none before.
    pub(super) fn add_choices(
        &mut self,
        findings: &Findings,
        records: &[&Record],
        allowed: &[(Config, Arch)],
        reserve: Option<&Config>,
        is_held: bool,
    ) {
        let unproved = Setup::of(Family::UNPROVED);
        let has_passed = |model: &str| {
            let passed = |one: &&Record| {
                one.model == model && one.verdicts.contains(&(unproved.clone(), true))
            };
            reserve.is_some_and(|config| {
                records.iter().any(passed) && !findings.rules_out(model, config, &unproved)
            })
        };
        for record in records {
            let may_take_it = !is_held || has_passed(&record.model);
            for (calls, setup) in &record.choices {
                match may_take_it || setup.family != Family::UNPROVED {
                    true => self.add(findings, record, (*calls, setup), allowed),
                    false => findings.pass_over(record, setup, "that family has not passed there"),
                }
            }
        }
        let proving = Vec::from_iter(records.iter().filter(|record| has_passed(&record.model)));
        for record in &proving {
            for (calls, default) in &record.defaults {
                self.add(findings, record, (*calls, default), allowed);
            }
        }
        for record in &proving {
            self.add(findings, record, (Calls::all(Pass::Forward), &unproved), allowed);
        }
    }

    fn add(
        &mut self,
        findings: &Findings,
        record: &Record,
        (calls, setup): (Calls, &Setup),
        allowed: &[(Config, Arch)],
    ) {
        let kernel = kernel_for(findings, record, setup, allowed).and_then(|kernel| {
            let has_pass = kernel.config.backward || calls.pass == Pass::Forward;
            require(has_pass, "the kernel has no backward pass")?;
            findings.judge(record, &kernel).map(|()| kernel)
        });
        match kernel.map(|kernel| Pick { calls, kernel, splitting: setup.split }) {
            Ok(pick) if self.on(record).picks.contains(&pick) => {}
            Ok(pick) => self.on(record).picks.push(pick),
            Err(why) => findings.pass_over(record, setup, &why),
        }
    }
}

fn kernel_for(
    findings: &Findings,
    record: &Record,
    setup: &Setup,
    allowed: &[(Config, Arch)],
) -> Result<Kernel, String> {
    let is_it = |(config, arch): &&(Config, Arch)| {
        config.family == setup.family && arch.rank_on(record.sm).is_some()
    };
    let &(config, arch) = allowed.iter().find(is_it).ok_or_else(|| not_allowed(setup.family))?;
    if findings.rules_out(&record.model, &config, setup) {
        return Err("it failed its check there".into());
    }
    let kernel = setup.applied_to(&Kernel::new(config, arch))?;
    match Architecture::of(record.sm) {
        // As beside a default kernel that is too large, the GPU gets one for its own architecture.
        Some(own) if kernel.shared_bytes() > own.shared_bytes => {
            setup.applied_to(&Kernel::new(config, natively(record.sm)))
        }
        _ => Ok(kernel),
    }
}

fn natively(sm: Sm) -> Arch {
    Arch { target: Target::plain(sm), ptx: false }
}

fn not_allowed(family: Family) -> String {
    format!("the variant, the rules or the architecture list leave it no `{family}` kernel")
}
