//! What a plan has to tell the user.

use super::{Cell, Plan, Refusals, Status};
use crate::rules::Refusal;
use crate::text::{distinct, list, quote, share};
use crate::tuning::OnModel;

/// The bytes that a plan's warnings share out for their reasons.
const ROOM: usize = 4 << 20;

impl Cell {
    /// Why it is refused or replaced; empty if it is built as asked.
    pub fn reason(&self) -> String {
        self.reason_within(ROOM)
    }

    /// As [`Self::reason`], ending soon after `room` bytes.
    pub fn reason_within(&self, room: usize) -> String {
        if let Some(refusal) = self.overtaken() {
            return refusal.to_string();
        }
        let say =
            |refused: Option<&Refusals>, room| refused.map(|r| r.excerpt(room)).unwrap_or_default();
        let mut reason = say(self.refused(), room).to_string();
        if self.status() == Status::Refused {
            let mut fallbacks = self.candidates.iter().filter(|c| c.fallback).peekable();
            while let Some(candidate) = fallbacks.next() {
                if reason.len() > room {
                    return reason + ". Every fallback is refused too";
                }
                let overrides = self.overrides(&candidate.config);
                // Under `auto`, the last family speaks for all.
                if fallbacks.peek().is_none_or(|next| self.overrides(&next.config) != overrides) {
                    let refusals = say(candidate.refused(), room - reason.len());
                    reason += &format!(". With {overrides}, {refusals}");
                }
            }
        }
        reason
    }

    /// What the user should know of the kernel that is built, if it is slower than its mode suggests.
    pub fn note(&self) -> Option<String> {
        let kernel = self.kernels().next().filter(|kernel| kernel.is_emulated())?;
        let is_native_somewhere = self.tuned_kernels().any(|one| !one.is_emulated());
        let except =
            if is_native_somewhere { ", except where the tuning takes tcgen05" } else { "" };
        Some(format!(
            "FP8 mma.sync is emulated on {}: ptxas turns each into conversions and two f16 MMAs, so expect no more than the speed of f16{except}",
            kernel.target.sm
        ))
    }

    /// One line for each of its kernels that failed where `on` is about.
    pub fn failures(&self, on: &OnModel) -> impl Iterator<Item = String> {
        let (variant, model) = (quote(&self.variant), quote(&on.model));
        on.failed.iter().map(move |config| {
            format!("{variant} ({config}) is refused on {model}, where it failed in `attn tune`")
        })
    }

    fn warning(&self, room: usize) -> Option<String> {
        let built = self.first_built();
        let verdict = match self.status() {
            Status::Built => return self.note().map(|note| format!("is built, but {note}")),
            Status::Fallback => format!("falls back to {}", self.overrides(&built?.config)),
            Status::Refused => "is refused".into(),
        };
        let note = self.note().map(|note| format!(". Also, {note}")).unwrap_or_default();
        Some(format!("{verdict}: {}{note}", self.reason_within(room)))
    }
}

impl Plan {
    /// One line for each skipped architecture, and for each kernel that is refused, replaced or emulated; then those
    /// about the tuning.
    pub fn warnings(&self) -> Vec<String> {
        let failures = distinct(
            self.cells.iter().flat_map(|cell| cell.tuned.iter().flat_map(|on| cell.failures(on))),
        );
        [self.lines(|_| true), self.advice(), failures, self.stale.warnings()].concat()
    }

    /// Why the build must fail, if it must.
    pub fn failure(&self, strict: bool) -> Option<String> {
        let problems = || self.lines(|cell| cell.status() == Status::Refused);
        let (headline, mut lines) = if self.cells.iter().all(|c| c.status() == Status::Refused) {
            ("nothing can be built", problems())
        } else if strict {
            Some(("strict is set, and not everything can be built", problems()))
                .filter(|(_, lines)| !lines.is_empty())?
        } else {
            return None;
        };
        if lines.is_empty() {
            lines.push(format!("no variant's `archs` includes any of {}", list(&self.archs)));
        }
        const MOST_LINES: usize = 20;
        if lines.len() > MOST_LINES {
            let more = format!("and {} more", lines.len() - MOST_LINES);
            lines.splice(MOST_LINES.., [more]);
        }
        Some(format!("{headline}:\n  {}", lines.join("\n  ")))
    }

    fn lines(&self, include: impl Fn(&Cell) -> bool) -> Vec<String> {
        let mut lines: Vec<String> = (self.skipped.iter())
            .map(|skipped| {
                format!("{} is skipped: {}", skipped.arch, Refusal::join(&skipped.refusals))
            })
            .collect();
        let unbuilt = self.cells.iter().filter(|cell| cell.status() != Status::Built);
        let room = share(ROOM, unbuilt.count());
        for row in self.rows() {
            let warned: Vec<(&Cell, String)> = (row.iter().filter(|cell| include(cell)))
                .filter_map(|cell| Some((cell, cell.warning(room)?)))
                .collect();
            for same in warned.chunk_by(|a, b| a.1 == b.1) {
                let (cell, warning) = &same[0];
                let archs = list(same.iter().map(|(cell, _)| cell.arch));
                lines.push(format!(
                    "{} ({}) on {archs} {warning}",
                    quote(&cell.variant),
                    cell.config
                ));
            }
        }
        lines
    }

    /// The cells, in runs that differ only in architecture.
    pub fn rows(&self) -> impl Iterator<Item = &[Cell]> {
        self.cells.chunk_by(|a, b| a.config == b.config && a.variant == b.variant)
    }
}
