//! A warp's registers. Immediates and special registers live here too, so that every operand is
//! read the same way.

use std::array::from_fn;

/// One value for each lane of a warp.
pub(crate) type Lanes<T> = [T; 32];

/// The lanes whose bits are set in `mask`.
pub(crate) fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A register. One of 64 bits takes two slots; a narrower one is kept zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reg {
    pub(crate) slot: u32,
    pub(crate) bits: u32,
}

#[derive(Clone, Debug, Hash)]
pub(crate) struct Registers(Vec<Lanes<u32>>);

impl Registers {
    /// Registers start as a NaN in every floating-point format, so that a stray use shows.
    pub(crate) fn new(slots: u32) -> Self {
        Self(vec![[0x7fff_7fff; 32]; slots as usize])
    }

    /// The low 32 bits.
    #[inline]
    pub(crate) fn words(&self, reg: Reg) -> &Lanes<u32> {
        &self.0[reg.slot as usize]
    }

    pub(crate) fn read(&self, reg: Reg) -> Lanes<u64> {
        let low = self.words(reg);
        if reg.bits <= 32 {
            return low.map(u64::from);
        }
        let high = &self.0[reg.slot as usize + 1];
        from_fn(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
    }

    /// The lanes in which `reg` is not zero.
    pub(crate) fn truth(&self, reg: Reg) -> u32 {
        self.words(reg)
            .iter()
            .enumerate()
            .fold(0, |mask, (lane, &word)| mask | u32::from(word != 0) << lane)
    }

    /// Writes a 32-bit register in the lanes of `mask`.
    #[inline]
    pub(crate) fn write_words(&mut self, reg: Reg, values: &Lanes<u32>, mask: u32) {
        let slot = &mut self.0[reg.slot as usize];
        if mask == u32::MAX {
            *slot = *values;
        } else {
            lanes(mask).for_each(|lane| slot[lane] = values[lane]);
        }
    }

    /// Writes as many low bits of `values` as `reg` holds.
    pub(crate) fn write(&mut self, reg: Reg, values: &Lanes<u64>, mask: u32) {
        let kept = u32::MAX >> (32 - reg.bits.min(32));
        self.write_words(reg, &values.map(|value| value as u32 & kept), mask);
        if reg.bits > 32 {
            self.write_words(
                Reg { slot: reg.slot + 1, ..reg },
                &values.map(|value| (value >> 32) as u32),
                mask,
            );
        }
    }
}
