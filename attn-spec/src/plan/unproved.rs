//! The family that has never run on a GPU of its own, which `auto` holds in reserve.

use super::{Candidate, Cell, Plan};
use crate::rules::Rule;
use crate::text::{distinct, list, quote};
use crate::tuning::OnModel;
use crate::{Family, Sm};

pub(super) const ID: &str = "unproved-family";

/// Why `auto` passes over a kernel that the rules allow. It has no conditions, since it depends on the other candidates.
pub(super) fn held_in_reserve() -> Rule {
    Rule::guard(
        ID.into(),
        Vec::new(),
        "`auto` takes tcgen05, which should be much faster there, only once it has passed on that GPU model".into(),
        "run `attn tune` on that GPU and keep its file, or set `family: tcgen05`, with `otherwise: [{ family: auto }]` for other GPUs"
            .into(),
    )
}

impl Candidate {
    /// Whether only [`held_in_reserve`] keeps it from being built.
    pub(super) fn is_held(&self) -> bool {
        self.refused().is_some_and(|refusals| refusals.rules().any(|rule| rule.id == ID))
    }
}

impl OnModel {
    /// Whether the unproved family has passed or failed there, which settles whether `auto` takes it.
    #[doc(hidden)]
    pub fn has_judged_the_unproved(&self) -> bool {
        let picked = self.picks.iter().map(|pick| &pick.kernel.config);
        picked.chain(&self.failed).any(|config| config.family == Family::UNPROVED)
    }
}

impl Cell {
    /// How to get the unproved family, if it could serve and no tuning has judged it; or that `auto` takes it.
    pub fn advice(&self) -> Option<String> {
        // A later architecture's failures are listed here too, and say nothing of this one.
        let is_own = |on: &&OnModel| !on.picks.is_empty() || on.sm == self.arch.target.sm;
        let judged = self.tuned.iter().filter(is_own).filter(|on| on.has_judged_the_unproved());
        self.advice_beside(&Vec::from_iter(judged.map(|on| quote(&on.model))))
    }

    /// The same for one GPU, which no other model's verdict concerns.
    #[doc(hidden)]
    pub fn advice_on(&self, sm: Sm, model: &str) -> Option<String> {
        let is_judged = self.on(sm, model).is_some_and(OnModel::has_judged_the_unproved);
        self.advice_beside(&[]).filter(|_| !is_judged)
    }

    /// The advice, where a tuning has given its verdict on the `judged` models.
    fn advice_beside(&self, judged: &[String]) -> Option<String> {
        let is_unproved = |one: &&Candidate| one.config.family == Family::UNPROVED;
        let reserve = self.candidates.iter().find(is_unproved)?;
        if self.config.family != Family::Auto {
            return None;
        } else if reserve.built().is_none() {
            let is_open = reserve.is_held() && judged.is_empty();
            return is_open.then(|| held_in_reserve().in_general().to_string());
        }
        let checked = match list(judged) {
            none if none.is_empty() => none,
            models => format!(", and your tuning has checked only on {models}"),
        };
        Some(format!(
            "no other family can serve, so `auto` takes tcgen05, which attn's authors have only simulated{checked}; \
             remedy: check it with `attn selftest` on each GPU model, and to say that you have, set `family: tcgen05`, \
             with `otherwise: [{{ family: auto }}]` for other GPUs [{ID}]"
        ))
    }
}

impl Plan {
    /// One line for each kind of [`Cell::advice`].
    pub(super) fn advice(&self) -> Vec<String> {
        let advised =
            Vec::from_iter(self.cells.iter().filter_map(|cell| Some((cell, cell.advice()?))));
        let line = |advice: &String| {
            let cells = || advised.iter().filter(|(_, own)| own == advice).map(|(cell, _)| cell);
            let mut names = distinct(cells().map(|cell| quote(&cell.variant)));
            if names.len() > 8 {
                names.splice(8.., ["others".into()]);
            }
            format!(
                "for {} on {}, {advice}",
                list(names),
                list(distinct(cells().map(|cell| cell.arch)))
            )
        };
        distinct(advised.iter().map(|(_, advice)| advice)).into_iter().map(line).collect()
    }
}
