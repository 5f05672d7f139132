//! The type modifiers of instructions.

use crate::float::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bits,
    Unsigned,
    Signed,
    Float(Format),
}

/// `count` elements of `bits` each, packed in one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Type {
    pub(super) kind: Kind,
    pub(super) bits: u32,
    pub(super) count: u32,
}

/// The lowest `bits` bits.
pub(super) fn ones(bits: u32) -> u64 {
    u64::MAX.checked_shr(64 - bits).unwrap_or(0)
}

impl Type {
    pub(super) const PRED: Self = Self::new(Kind::Bits, 1);
    pub(super) const U32: Self = Self::new(Kind::Unsigned, 32);
    pub(super) const S32: Self = Self::new(Kind::Signed, 32);
    pub(super) const U64: Self = Self::new(Kind::Unsigned, 64);
    pub(super) const F32: Self = Self::new(Kind::Float(Format::F32), 32);

    pub(super) const fn new(kind: Kind, bits: u32) -> Self {
        Self { kind, bits, count: 1 }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        let (name, count) = name.strip_suffix("x2").map_or((name, 1), |element| (element, 2));
        let float =
            |format: Format| Self::new(Kind::Float(format), format.bits().next_power_of_two());
        let element = match name {
            "pred" => Self::PRED,
            "f64" => float(Format::F64),
            "f32" => Self::F32,
            "tf32" => float(Format::TF32),
            "f16" => float(Format::F16),
            "bf16" => float(Format::BF16),
            "e4m3" => float(Format::E4M3),
            "e5m2" => float(Format::E5M2),
            _ => {
                let (letter, bits) = name.split_at_checked(1)?;
                let kind = [("b", Kind::Bits), ("u", Kind::Unsigned), ("s", Kind::Signed)]
                    .into_iter()
                    .find(|k| k.0 == letter)?
                    .1;
                Self::new(kind, bits.parse().ok().filter(|bits| [4, 8, 16, 32, 64].contains(bits))?)
            }
        };
        Some(Self { count, ..element }).filter(|ty| ty.width() <= 64)
    }

    pub(super) fn width(self) -> u32 {
        self.bits * self.count
    }

    pub(super) fn format(self) -> Option<Format> {
        match self.kind {
            Kind::Float(format) => Some(format),
            _ => None,
        }
    }

    pub(super) fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    /// The low element of `raw`, extended to 64 bits as its sign demands.
    #[inline]
    pub(super) fn extend(self, raw: u64) -> u64 {
        let spare = 64 - self.bits;
        if self.is_signed() {
            ((raw << spare) as i64 >> spare) as u64
        } else {
            raw << spare >> spare
        }
    }

    /// The low element of `raw` as a number.
    #[inline]
    pub(super) fn integer(self, raw: u64) -> i128 {
        if self.is_signed() { (self.extend(raw) as i64).into() } else { self.extend(raw).into() }
    }

    /// The nearest value that one element can hold.
    pub(super) fn saturate(self, value: i128) -> u64 {
        let magnitude = i128::from(ones(self.bits - u32::from(self.is_signed())));
        value.clamp(if self.is_signed() { -magnitude - 1 } else { 0 }, magnitude) as u64
    }

    /// Applies `f` to each packed element in turn.
    #[inline]
    pub(super) fn map_elements<const N: usize>(
        self,
        operands: [u64; N],
        f: impl Fn([u64; N]) -> u64,
    ) -> u64 {
        let element = |shift: u32| {
            (f(operands.map(|raw| raw >> shift & ones(self.bits))) & ones(self.bits)) << shift
        };
        (0..self.count).map(|index| element(index * self.bits)).sum()
    }
}
