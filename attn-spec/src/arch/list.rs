//! Architecture lists, in the spellings of PyTorch, CMake, nvcc and candle.

use std::str::FromStr;

use super::{Arch, Architecture, Sm, Target};
use crate::Version;
use crate::text::{ParseError, closest};

/// PyTorch's names, with what it expands them to.
const NAMES: &[(&str, &str)] = &[
    ("Kepler+Tesla", "3.7"),
    ("Kepler", "3.5+PTX"),
    ("Maxwell+Tegra", "5.3"),
    ("Maxwell", "5.0 5.2+PTX"),
    ("Pascal", "6.0 6.1+PTX"),
    ("Volta+Tegra", "7.2"),
    ("Volta", "7.0+PTX"),
    ("Turing", "7.5+PTX"),
    ("Ampere+Tegra", "8.7"),
    ("Ampere", "8.0 8.6+PTX"),
    ("Ada", "8.9+PTX"),
    ("Hopper", "9.0+PTX"),
    ("Blackwell+Tegra", "11.0"),
    ("Blackwell", "10.0 10.3 12.0 12.1+PTX"),
    ("Rubin", "10.7+PTX"),
];

/// The architectures to build for, as the user wrote them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ArchList {
    /// Those named one by one.
    pub named: Vec<Arch>,
    /// Those that a word like `All` stands for. One that the toolkit lacks was not asked for.
    pub implied: Vec<Arch>,
    /// Whether the list says `native`. Whoever can see the GPUs adds them to `named`.
    pub native: bool,
}

impl ArchList {
    /// Whether the list names nothing.
    pub fn is_empty(&self) -> bool {
        self.named.is_empty() && self.implied.is_empty() && !self.native
    }

    /// Adds the entries of `other`.
    pub fn extend(&mut self, other: Self) {
        self.named.extend(other.named);
        self.implied.extend(other.implied);
        self.native |= other.native;
    }

    /// The compute capabilities that the list mentions.
    pub fn sms(&self) -> Vec<Sm> {
        let mut sms: Vec<Sm> =
            self.named.iter().chain(&self.implied).map(|arch| arch.target.sm).collect();
        sms.sort();
        sms.dedup();
        sms
    }

    /// The entries, ascending, once each, under the numbers that `toolkit` uses, and each with
    /// whether it was named.
    pub(crate) fn resolve(&self, toolkit: Version) -> Vec<(Arch, bool)> {
        let named = self.named.iter().map(|&arch| (arch, true));
        let mut entries: Vec<_> =
            named.chain(self.implied.iter().map(|&arch| (arch, false))).collect();
        for (arch, _) in &mut entries {
            if let Some((since, name)) =
                Architecture::of(arch.target.sm).and_then(|row| row.renamed)
                && toolkit >= since
            {
                arch.target.sm = name;
            }
        }
        entries.sort();
        entries.dedup_by(|(arch, named), (kept, kept_named)| {
            let same = arch.target == kept.target;
            if same {
                kept.ptx |= arch.ptx;
                *kept_named |= *named;
            }
            same
        });
        entries
    }

    fn add(&mut self, token: &str) -> Result<(), ParseError> {
        let word = token.to_ascii_lowercase();
        let mut imply = |keep: fn(&Architecture) -> bool| {
            let rows = Architecture::ALL.iter().filter(|row| row.sm >= Sm(80) && keep(row));
            self.implied.extend(rows.map(|row| Arch { target: Target::plain(row.sm), ptx: false }));
        };
        match word.as_str() {
            "all" => imply(|_| true),
            "all-major" => imply(|row| row.sm.0.is_multiple_of(10)),
            "common" => imply(|row| !row.tegra),
            "native" | "auto" => self.native = true,
            _ => {
                let name = word.strip_suffix("+ptx").unwrap_or(&word);
                match NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
                    Some((_, expansion)) => {
                        self.extend(expansion.parse()?);
                        if let Some(last) = self.named.last_mut() {
                            last.ptx |= name != word;
                        }
                    }
                    None => self.named.push(token.parse()?),
                }
            }
        }
        Ok(())
    }
}

impl FromStr for ArchList {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_separator =
            |c: char| c.is_whitespace() || ";,:|\"'[]\u{2018}\u{2019}\u{201c}\u{201d}".contains(c);
        // `8.6 + PTX` is one entry.
        let joined = text.split('+').map(str::trim).collect::<Vec<_>>().join("+");
        let mut list = Self::default();
        let problems: Vec<String> = (joined.split(is_separator).filter(|token| !token.is_empty()))
            .filter_map(|token| list.add(token).err())
            .map(|error| error.0)
            .collect();
        if problems.is_empty() { Ok(list) } else { Err(ParseError(problems.join(" "))) }
    }
}

/// What to write in place of a token that is neither a name nor a number.
pub(super) fn hint(token: &str) -> String {
    let numbers = Architecture::ALL.iter().flat_map(|row| {
        let has_a = row.first_toolkit(super::Suffix::Specific).is_some();
        let spellings = [row.sm.dotted(), row.sm.to_string()];
        spellings.into_iter().flat_map(move |plain| {
            [has_a.then(|| format!("{plain}a")), Some(format!("{plain}+PTX")), Some(plain)]
        })
    });
    let numbers: Vec<String> = numbers.flatten().collect();
    let names = NAMES.iter().map(|&(name, _)| name).chain(["All", "native"]);
    match closest(token, names.chain(numbers.iter().map(String::as_str))) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => "write a number like `8.9`, `sm_90a` or `12.0+PTX`, or a name like `Ada`.".into(),
    }
}
