//! Compile targets, and NVIDIA's rules for where their code runs.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::Architecture;
use crate::text::{ParseError, quote, serde_as_text};

/// A compute capability: `Sm(89)` is 8.9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sm(pub u16);

impl Sm {
    /// The number before the point.
    pub const fn major(self) -> u16 {
        self.0 / 10
    }

    /// As `TORCH_CUDA_ARCH_LIST` spells it.
    pub fn dotted(self) -> String {
        format!("{}.{}", self.major(), self.0 % 10)
    }

    /// The number that the newest toolkit gives this chip.
    #[doc(hidden)]
    pub fn current_name(self) -> Self {
        Architecture::of(self).and_then(|row| row.renamed).map_or(self, |(_, name)| name)
    }

    fn is_tegra(self) -> bool {
        Architecture::of(self).is_some_and(|row| row.tegra)
    }
}

/// Which architecture-specific instructions a target unlocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Suffix {
    /// None of them.
    Plain,
    /// `f`: those shared by the later members of its family.
    Family,
    /// `a`: all, for this architecture alone.
    Specific,
}

/// What nvcc compiles for, such as `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    /// The compute capability.
    pub sm: Sm,
    /// The letter after it.
    pub suffix: Suffix,
}

impl Target {
    /// The target without a suffix.
    pub const fn plain(sm: Sm) -> Self {
        Self { sm, suffix: Suffix::Plain }
    }

    /// This target, then the narrower ones that a kernel may take in its place if it needs them.
    pub(crate) fn with_narrower(self) -> impl Iterator<Item = Self> {
        let row = Architecture::of(self.sm).filter(|_| self.suffix == Suffix::Plain);
        let exists =
            move |&suffix: &Suffix| row.is_some_and(|row| row.first_toolkit(suffix).is_some());
        let narrower = [Suffix::Family, Suffix::Specific].into_iter().filter(exists);
        [self.suffix].into_iter().chain(narrower).map(move |suffix| Self { suffix, ..self })
    }

    /// Whether `device` can load a cubin for this target: it must be a later member of the same
    /// generation. Jetson chips share no binary code with any other.
    pub(crate) fn cubin_runs_on(self, device: Sm) -> bool {
        let later_sibling = self.sm.major() == device.major()
            && self.sm < device
            && !self.sm.is_tegra()
            && !device.is_tegra();
        self.sm.current_name() == device.current_name()
            || (later_sibling && self.suffix != Suffix::Specific)
    }

    /// Whether a driver can compile PTX for this target for `device`.
    pub fn ptx_runs_on(self, device: Sm) -> bool {
        self.cubin_runs_on(device) || (self.suffix == Suffix::Plain && self.sm < device)
    }
}

/// One entry of an architecture list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arch {
    /// What to compile for.
    pub target: Target,
    /// Whether to ship the PTX too, for later GPUs.
    pub ptx: bool,
}

impl Arch {
    /// How directly this entry serves `device`, if it does; a greater rank is better.
    pub fn rank_on(self, device: Sm) -> Option<(bool, Target)> {
        let binary = self.target.cubin_runs_on(device);
        (binary || (self.ptx && self.target.ptx_runs_on(device))).then_some((binary, self.target))
    }

    /// The shared memory that a block may use on every device that this entry serves.
    pub(crate) fn shared_limit(self) -> u32 {
        let served = Architecture::ALL.iter().filter(|row| self.rank_on(row.sm).is_some());
        served.map(|row| row.shared_bytes).min().unwrap_or(0)
    }

    /// Reads any spelling of a number, without asking whether the architecture exists.
    fn read(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let text = text.strip_suffix("-real").unwrap_or(&text);
        let without_ptx = text.strip_suffix("+ptx").or(text.strip_suffix("-virtual"));
        let ptx = without_ptx.is_some() || text.starts_with("compute");
        let text = without_ptx.unwrap_or(text);
        let text = (text.strip_prefix("sm").or(text.strip_prefix("compute")))
            .map_or(text, |rest| rest.strip_prefix(['_', '-']).unwrap_or(rest));
        let (number, suffix) = match (text.strip_suffix('a'), text.strip_suffix('f')) {
            (Some(number), _) => (number, Suffix::Specific),
            (_, Some(number)) => (number, Suffix::Family),
            _ => (text, Suffix::Plain),
        };
        let digits = match number.split_once('.') {
            Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}"),
            _ => number.to_owned(),
        };
        let is_number =
            (2..=3).contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_digit());
        let sm = Sm(digits.parse().ok().filter(|_| is_number)?);
        Some(Self { target: Target { sm, suffix }, ptx })
    }
}

impl FromStr for Arch {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let refuse = |hint: String| {
            Err(ParseError(format!("{} is not an architecture; {hint}", quote(text))))
        };
        let Some(arch) = Self::read(text) else {
            return refuse(super::list::hint(text));
        };
        let Target { sm, suffix } = arch.target;
        match Architecture::of(sm) {
            Some(row) if row.first_toolkit(suffix).is_none() => {
                refuse(format!("{0} has no such suffix; did you mean `{0}`?", sm.dotted()))
            }
            None if !Architecture::is_plausible(sm) => {
                refuse(format!("did you mean `{}`?", Architecture::nearest(sm).dotted()))
            }
            _ => Ok(arch),
        }
    }
}

impl FromStr for Target {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse::<Arch>().map(|arch| arch.target)
    }
}

impl FromStr for Sm {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse::<Target>().map(|target| target.sm)
    }
}

impl Display for Sm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.suffix {
            Suffix::Plain => "",
            Suffix::Family => "f",
            Suffix::Specific => "a",
        };
        write!(f, "{}{suffix}", self.sm)
    }
}

impl Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.target, if self.ptx { "+PTX" } else { "" })
    }
}

serde_as_text!(Sm, Target, Arch);
