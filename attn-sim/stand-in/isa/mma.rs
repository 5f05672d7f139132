//! `mma.sync`.
//!
//! In every shape, lane 4g + t holds neighbouring elements along k, as many as fill a register. For A,
//! register r covers row g + 8(r % 2) and the (r / 2)th stretch of k; for B, column g and the rth
//! stretch. Result i is at row g + 8(i / 2), column 2t + i % 2.
//!
//! Products are summed in f32 to nearest. Tensor cores align and truncate, so last bits can differ.

use std::array::from_fn;

use super::Result;
use super::float::Mode;
use super::instruction::{Inst, UNKNOWN, immediate, members, together};
use super::types::{Kind, Type};
use crate::float::Format;
use crate::machine::{Action, Lanes, Members, Reg, Step};
use crate::ptx::Operand;

/// Turns packed elements into f32, which holds every operand type exactly.
#[derive(Clone)]
pub(super) enum Widen {
    F16,
    Bf16,
    Tf32,
    /// For elements of up to 8 bits.
    Table(u32, Box<[f32; 256]>),
}

impl Widen {
    pub(super) fn new(ty: Type) -> Result<Self> {
        let value = |code: usize| {
            ty.format().map_or(ty.integer(code as u64) as f64, |format| format.decode(code as u64))
                as f32
        };
        Ok(match ty.format() {
            Some(Format::F16) => Self::F16,
            Some(Format::BF16) => Self::Bf16,
            Some(Format::TF32) => Self::Tf32,
            _ if ty.bits <= 8 && ty.kind != Kind::Bits => {
                Self::Table(ty.bits, Box::new(from_fn(value)))
            }
            _ => return Err(format!("{UNKNOWN} with these types")),
        })
    }

    /// Element `index` of each word.
    #[inline]
    pub(super) fn element<const N: usize>(&self, words: &[u32; N], index: usize) -> [f32; N] {
        match self {
            Self::F16 => words.map(|word| from_f16(word >> (16 * index))),
            Self::Bf16 => words.map(|word| f32::from_bits(word >> (16 * index) << 16)),
            Self::Tf32 => words.map(|word| f32::from_bits(word & !0x1fff)),
            Self::Table(bits, table) => {
                words.map(|word| table[(word >> (*bits as usize * index)) as usize & 0xff])
            }
        }
    }
}

#[inline]
fn from_f16(bits: u32) -> f32 {
    let moved = (bits & 0x7fff) << 13;
    let magnitude = match bits & 0x7c00 {
        0 => (bits & 0x3ff) as i32 as f32 / (1 << 24) as f32,
        0x7c00 => f32::from_bits(moved | 0x7f80_0000),
        _ => f32::from_bits(moved + ((127 - 15) << 23)),
    };
    f32::from_bits(magnitude.to_bits() | (bits & 0x8000) << 16)
}

/// `m16n8k16` as its three numbers.
pub(super) fn shape(modifier: &str) -> Option<[usize; 3]> {
    let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
}

/// How sums are added into accumulator registers.
#[derive(Clone, Copy)]
pub(super) struct Accumulate {
    pub(super) ty: Type,
    pub(super) saturates: bool,
}

impl Accumulate {
    /// How many results one register holds.
    pub(super) fn packing(self) -> usize {
        (32 / self.ty.bits as usize).max(1)
    }

    /// `held` plus `sums`, which are as many as one register holds.
    #[inline]
    pub(super) fn add(self, held: &Lanes<u32>, sums: &[Lanes<f32>]) -> Lanes<u32> {
        match self.ty.format() {
            Some(Format::F32) => {
                from_fn(|lane| (f32::from_bits(held[lane]) + sums[0][lane]).to_bits())
            }
            Some(format) => from_fn(|lane| {
                let half = |i: usize| {
                    Mode::plain(format).write(
                        (f64::from(from_f16(held[lane] >> (16 * i))) + f64::from(sums[i][lane]))
                            .into(),
                    )
                };
                (half(1) << 16 | half(0)) as u32
            }),
            None if self.saturates => {
                from_fn(|lane| (held[lane] as i32).saturating_add(sums[0][lane] as i32) as u32)
            }
            None => from_fn(|lane| held[lane].wrapping_add_signed(sums[0][lane] as i32)),
        }
    }
}

struct Mma {
    a: Vec<Reg>,
    b: Vec<Reg>,
    widen: [Widen; 2],
    /// 1 for m8, 2 for m16.
    row_groups: usize,
    /// The register of A's and of B's block scales, each with its byte and thread selector.
    scales: Option<[(Reg, usize, usize); 2]>,
}

impl Mma {
    /// A B, as each lane's four results. `N` elements fill a register.
    fn product<const N: usize>(&self, step: &Step) -> [Lanes<f32>; 4] {
        let widen = |operand: usize, reg: Reg| -> [Lanes<f32>; N] {
            from_fn(|i| self.widen[operand].element(step.registers.words(reg), i))
        };
        let mut sums = [[[0f32; 8]; 8]; 2];
        for (&b, a) in self.b.iter().zip(self.a.chunks(self.row_groups)) {
            let b = widen(1, b);
            let b: [[[f32; 8]; 4]; N] =
                from_fn(|i| from_fn(|t| from_fn(|column| b[i][4 * column + t])));
            for (&a, sums) in a.iter().zip(&mut sums) {
                let a = widen(0, a);
                for (g, sums) in sums.iter_mut().enumerate() {
                    let mut row = *sums;
                    for (t, i) in (0..4).flat_map(|t| (0..N).map(move |i| (t, i))) {
                        row = from_fn(|column| row[column] + a[i][4 * g + t] * b[i][t][column]);
                    }
                    *sums = row;
                }
            }
        }
        let mut results: [Lanes<f32>; 4] =
            from_fn(|i| from_fn(|lane| sums[i / 2][lane / 4][lane % 4 * 2 + i % 2]));
        if let Some([(a, a_byte, a_pair), (b, b_byte, b_thread)]) = self.scales {
            let scale = |reg: Reg, lane: usize, byte: usize| match step.registers.words(reg)[lane]
                >> (8 * byte)
                & 0xff
            {
                0xff => f64::NAN,
                exponent => 2f64.powi(exponent as i32 - 127),
            };
            for (i, lane) in (0..4).flat_map(|i| (0..32).map(move |lane| (i, lane))) {
                let of_row = scale(a, lane / 4 * 4 + 2 * a_pair + i / 2, a_byte);
                let of_column = scale(b, (lane % 4 * 2 + i % 2) * 4 + b_thread, b_byte);
                results[i][lane] = (f64::from(results[i][lane]) * of_row * of_column) as f32;
            }
        }
        results
    }
}

pub(super) fn mma(inst: &mut Inst) -> Result<Action> {
    for modifier in ["sync", "aligned", "row", "col"] {
        inst.require(&[modifier])?;
    }
    let [m, n, k] = inst.take_with(shape).ok_or(UNKNOWN)?;
    let saturates = inst.take("satfinite");
    let [result, a_type, b_type, held] =
        [inst.take_type()?, inst.take_type()?, inst.take_type()?, inst.take_type()?];
    if a_type.format() == Some(Format::F64) && [m, n, k] == [8, 8, 4] {
        return double(inst);
    }
    let per_register = (32 / a_type.bits as usize).max(1);
    let stretches = k / (4 * per_register);
    let is_known =
        matches!((m, n, stretches, a_type.format()), (16, 8, 1 | 2, _) | (8, 8, 1, None))
            && k == stretches * 4 * per_register
            && a_type.bits == b_type.bits
            && result == held
            && matches!(
                (result.kind, result.bits),
                (Kind::Float(Format::F32 | Format::F16), _) | (Kind::Signed, 32)
            );
    if !is_known {
        return Err(format!("{UNKNOWN} with this shape and these types"));
    }
    inst.needs_sm(match (a_type.format(), m * stretches) {
        (Some(Format::E4M3 | Format::E5M2), _) => 89,
        (Some(Format::F16), 16) | (None, 8) => 75,
        _ => 80,
    })?;

    let ([d, a, b, c], extra) =
        inst.operands.split_first_chunk().ok_or("it has too few operands")?;
    let accumulate = Accumulate { ty: result, saturates };
    let (row_groups, packing) = (m / 8, accumulate.packing());
    let mma = Mma {
        a: inst.words(a, row_groups * stretches, Type::U32)?,
        b: inst.words(b, stretches, Type::U32)?,
        widen: [Widen::new(a_type)?, Widen::new(b_type)?],
        row_groups,
        scales: block_scales(inst, extra)?,
    };
    let (results, held) = (
        inst.destinations(d, 2 * row_groups / packing)?,
        inst.words(c, 2 * row_groups / packing, held)?,
    );
    let product = [Mma::product::<1>, Mma::product::<2>, Mma::product::<4>, Mma::product::<8>]
        [per_register.ilog2() as usize];
    Ok(together(Members::WholeWarp, move |step| {
        let sums = product(&mma, step);
        let mut totals = [[0; 32]; 4];
        for ((total, &held), sums) in totals.iter_mut().zip(&held).zip(sums.chunks(packing)) {
            *total = accumulate.add(step.registers.words(held), sums);
        }
        results
            .iter()
            .zip(&totals)
            .for_each(|(&result, total)| step.registers.write_words(result, total, u32::MAX));
        Ok(())
    }))
}

fn block_scales(inst: &mut Inst, operands: &[Operand]) -> Result<Option<[(Reg, usize, usize); 2]>> {
    if !inst.take("block_scale") {
        return if operands.is_empty() { Ok(None) } else { Err("it has too many operands".into()) };
    }
    inst.require(&["kind::mxf8f6f4"])?;
    inst.require(&["ue8m0"])?;
    inst.take("scale_vec::1X");
    let target = inst.decoder.module.target;
    if target.sm / 10 != 12 || target.suffix.is_none() {
        return Err("it needs the a or f target of sm_120 or sm_121".into());
    }
    let [a, a_selectors, b, b_selectors] = operands else {
        return Err("it needs two scales with their selectors".into());
    };
    let mut scale = |data, selectors, threads| match members(selectors)
        .iter()
        .map(immediate)
        .collect::<Result<Vec<_>>>()?[..]
    {
        [byte @ 0..4, thread] if thread < threads => {
            Ok((inst.word(data, Type::U32)?, byte as usize, thread as usize))
        }
        _ => Err("a scale's selectors are out of range".to_owned()),
    };
    Ok(Some([scale(a, a_selectors, 2)?, scale(b, b_selectors, 4)?]))
}

/// `m8n8k4` on f64.
fn double(inst: &mut Inst) -> Result<Action> {
    inst.needs_sm(80)?;
    let ty = Type::new(Kind::Float(Format::F64), 64);
    let [d, a, b, c] = inst.exactly()?;
    let (results, a, b, held) = (
        inst.destinations(d, 2)?,
        inst.sources(a, 1, ty)?[0],
        inst.sources(b, 1, ty)?[0],
        inst.sources(c, 2, ty)?,
    );
    Ok(together(Members::WholeWarp, move |step| {
        let (a, b) = (a.read(step).map(f64::from_bits), b.read(step).map(f64::from_bits));
        let totals: [Lanes<u64>; 2] = from_fn(|i| {
            let held = held[i].read(step);
            from_fn(|lane| {
                let term = |sum: f64, t: usize| {
                    a[lane / 4 * 4 + t].mul_add(b[(lane % 4 * 2 + i) * 4 + t], sum)
                };
                (0..4).fold(f64::from_bits(held[lane]), term).to_bits()
            })
        });
        results
            .iter()
            .zip(&totals)
            .for_each(|(&result, total)| step.registers.write(result, total, u32::MAX));
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=0xffff {
            let (quick, general) = (f64::from(from_f16(bits)), Format::F16.decode(bits.into()));
            assert!(quick.to_bits() == general.to_bits() || quick.is_nan() && general.is_nan());
        }
    }
}
