//! `mma.sync`. In B's register r, lane 4g + t holds column g and its part of the rth stretch of k.

use std::array::from_fn;

use super::Result;
use super::instruction::{Inst, UNKNOWN, immediate, members, together};
use super::tensor_core::{Accumulate, Widen, product, shape};
use super::types::{Kind, Type};
use crate::float::Format;
use crate::machine::{Action, Lanes, Members, Reg, Step};
use crate::ptx::Operand;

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
        let (mut a, mut b) = ([[[[0.0; 32]; N]; 2]; 2], [[[0.0; 32]; N]; 2]);
        for (stretch, (&b_reg, a_regs)) in
            self.b.iter().zip(self.a.chunks(self.row_groups)).enumerate()
        {
            let mut by_thread = [0; 32];
            for (column, words) in step.registers.words(b_reg).as_chunks::<4>().0.iter().enumerate()
            {
                [
                    by_thread[column],
                    by_thread[8 + column],
                    by_thread[16 + column],
                    by_thread[24 + column],
                ] = *words;
            }
            self.widen[1].elements(&by_thread, &mut b[stretch]);
            for (half, &reg) in a_regs.iter().enumerate() {
                self.widen[0].elements(step.registers.words(reg), &mut a[stretch][half]);
            }
        }
        let mut results = product(&a[..self.b.len()], &b);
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
    let multiply = [Mma::product::<1>, Mma::product::<2>, Mma::product::<4>, Mma::product::<8>]
        [per_register.ilog2() as usize];
    Ok(together(Members::WholeWarp, move |step| {
        let sums = multiply(&mma, step);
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
    inst.needs_specific_target("sm_120a, sm_120f or their kin", |sm| sm / 10 == 12)?;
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
