//! Ranges of numbers and versions, as guards write them.

use serde::{Deserialize, Serialize};

use super::Quantity;
use crate::text::{ParseError, quote};

/// The values from `min` to `max`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    /// The first value.
    pub min: u64,
    /// The last value.
    pub max: u64,
}

impl Range {
    pub(crate) const ALL: Self = Self { min: 0, max: u64::MAX };

    pub(crate) fn contains(self, value: u64) -> bool {
        (self.min..=self.max).contains(&value)
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    /// Reads comparisons that must all hold, such as `>=12.4, <12.8`. A bare value means equality,
    /// and a version stands for all that begin with it: `12` is every 12.x.
    pub fn parse(quantity: Quantity, text: &str) -> Result<Vec<Self>, ParseError> {
        let is_operator = |c: char| "<>=!".contains(c);
        let mut ranges = vec![Self::ALL];
        let mut rest = text.trim();
        loop {
            let (operator, after) =
                rest.split_at(rest.find(|c| !is_operator(c)).unwrap_or(rest.len()));
            let after = after.trim_start();
            let end = after.find(|c: char| c == ',' || c.is_whitespace() || is_operator(c));
            let (operand, after) = after.split_at(end.unwrap_or(after.len()));
            let allowed =
                Self::literal(quantity, operand)?.compared(operator).ok_or_else(|| {
                    ParseError(format!(
                        "unknown comparison {}; use <, <=, >, >=, == or !=",
                        quote(operator)
                    ))
                })?;
            ranges = (ranges.iter())
                .flat_map(|a| {
                    allowed.iter().map(|b| Self { min: a.min.max(b.min), max: a.max.min(b.max) })
                })
                .filter(|range| range.min <= range.max)
                .collect();
            rest = after.trim_start_matches([',', ' ']);
            if rest.is_empty() {
                break;
            }
        }
        if ranges.is_empty() {
            return Err(ParseError(format!(
                "no {} meets {}; comparisons in one text must all hold, so write alternatives as a list",
                quantity.name(),
                quote(text)
            )));
        }
        Ok(ranges)
    }

    /// The values that `text` stands for.
    fn literal(quantity: Quantity, text: &str) -> Result<Self, ParseError> {
        let min = quantity.parse(text)?;
        let unstated = match (quantity.is_version(), text.matches('.').count()) {
            (true, 0) => 0xffff_ffff,
            (true, 1) => 0xffff,
            (true, _) if quantity != Quantity::Cudnn => {
                return Err(ParseError(format!(
                    "{} is finer than attn can tell; write {}",
                    quote(text),
                    quantity.show(min)
                )));
            }
            _ => 0,
        };
        Ok(Self { min, max: min | unstated })
    }

    fn compared(self, operator: &str) -> Option<Vec<Self>> {
        let below = self.min.checked_sub(1).map(|max| Self { min: 0, max });
        let above = self.max.checked_add(1).map(|min| Self { min, max: u64::MAX });
        Some(match operator {
            "" | "=" | "==" => vec![self],
            "<" => below.into_iter().collect(),
            ">" => above.into_iter().collect(),
            "<=" => vec![Self { min: 0, ..self }],
            ">=" => vec![Self { max: u64::MAX, ..self }],
            "!=" => below.into_iter().chain(above).collect(),
            _ => return None,
        })
    }

    /// As a condition on `quantity`, in words and symbols.
    pub(crate) fn describe(self, quantity: Quantity) -> String {
        let name = quantity.name();
        let (min, past) = (quantity.show(self.min), quantity.show(self.max.saturating_add(1)));
        match (self.min, self.max) {
            (low, high) if low == high => format!("{name} = {min}"),
            (_, u64::MAX) => format!("{name} >= {min}"),
            (0, _) => format!("{name} < {past}"),
            _ => format!("{min} <= {name} < {past}"),
        }
    }
}
