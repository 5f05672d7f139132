//! The family that has never run on a GPU of its own, which `auto` holds in reserve.

use super::{Candidate, Cell, Plan};
use crate::Family;
use crate::rules::Rule;
use crate::text::{distinct, list};
use crate::tuning::OnModel;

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
        if self.config.family != Family::Auto
            || self.tuned.iter().any(OnModel::has_judged_the_unproved)
        {
            return None;
        }
        let is_unproved = |one: &&Candidate| one.config.family == Family::UNPROVED;
        match self.candidates.iter().find(is_unproved)?.refused() {
            Some(refusals) => {
                let rule = refusals.rules().find(|rule| rule.id == ID)?;
                Some(rule.in_general().to_string())
            }
            None => Some(
                "no other family can serve, so `auto` takes tcgen05, which attn's authors have only simulated; \
                 remedy: run `attn tune` on that GPU and keep its file, or check it with `attn selftest` there and set \
                 `family: tcgen05`, with `otherwise: [{ family: auto }]` for other GPUs [unproved-family]"
                    .into(),
            ),
        }
    }
}

impl Plan {
    /// One line for each kind of [`Cell::advice`].
    pub(super) fn advice(&self) -> Vec<String> {
        let advised =
            Vec::from_iter(self.cells.iter().filter_map(|cell| Some((cell, cell.advice()?))));
        let line = |advice: &String| {
            let cells = || advised.iter().filter(|(_, own)| own == advice).map(|(cell, _)| cell);
            let mut names = distinct(cells().map(|cell| crate::text::quote(&cell.variant)));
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
