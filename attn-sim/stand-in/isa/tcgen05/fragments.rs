//! `tcgen05.ld` and `tcgen05.st`, which move fragments between a warp's registers and its quarter of tensor
//! memory. A load's registers may be used at once, since the manual respects that dependency.

use super::{Checked, address, lane_and_column, uniform, whole_warp};
use crate::float::canonical;
use crate::isa::Result;
use crate::isa::float::pick;
use crate::isa::instruction::{Inst, Source, UNKNOWN, immediate};
use crate::isa::types::Type;
use crate::machine::{Action, BAND, Column, FaultKind, Operation, Reg, Region, Step, each_lane};

/// The upper half of a cell that holds 16 bits. The manual leaves it open, so it is made to show.
pub(super) const UNUSED_HALF: u32 = 0xffff_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    S32x32,
    S16x64,
    S16x128,
    S16x256,
    S16x32Twice,
}

/// Each shape's name, and the registers and the columns of one repeat.
const SHAPES: [(&str, Shape, usize, usize); 5] = [
    ("32x32b", Shape::S32x32, 1, 1),
    ("16x64b", Shape::S16x64, 1, 2),
    ("16x128b", Shape::S16x128, 2, 4),
    ("16x256b", Shape::S16x256, 4, 8),
    ("16x32bx2", Shape::S16x32Twice, 1, 1),
];

struct Fragment {
    shape: Shape,
    address: Source,
    registers: Vec<Reg>,
    columns: usize,
    /// Whether a register holds the lower halves of two neighbouring columns.
    is_packed: bool,
    /// The columns from the first access of `16x32bx2` to the second.
    split: usize,
}

impl Fragment {
    /// The lane and the column of thread `t`'s register `i`, from the address.
    #[inline(always)]
    fn place(&self, t: usize, i: usize) -> (usize, usize) {
        let (lane, column) = match self.shape {
            Shape::S32x32 => (t, i),
            Shape::S16x64 => (t / 4 + 8 * (t % 2), t / 2 % 2 + 2 * i),
            Shape::S16x128 => (t / 4 + 8 * (i % 2), t % 4 + 4 * (i / 2)),
            Shape::S16x256 => (t / 4 + 8 * (i / 2 % 2), 2 * (t % 4) + i % 2 + 8 * (i / 4)),
            Shape::S16x32Twice => (t % 16, i),
        };
        (lane, (column << usize::from(self.is_packed)) + self.split * (t / 16))
    }

    /// The lane and the column of its address.
    fn origin(&self, step: &mut Step) -> Checked<(usize, usize)> {
        let (lane, column) = lane_and_column(uniform(&self.address.read(step), "addresses")?);
        let (own, height) = (step.warp % 4 * 32, self.height());
        if lane < own || lane + height > own + 32 {
            let problem = format!(
                "it uses lanes {lane} to {} of tensor memory, and warp {} has only lanes {own} to {}",
                lane + height - 1,
                step.warp,
                own + 31
            );
            return Err(FaultKind::OutOfBounds.at(0, problem));
        } else if !lane.is_multiple_of(BAND) {
            return Err(FaultKind::NotSimulated.at(0, format!("lane {lane} is no multiple of 16")));
        }
        Ok((lane, column))
    }

    fn height(&self) -> usize {
        if self.shape == Shape::S32x32 { 32 } else { 16 }
    }

    /// Triton gives `16x32bx2` the same cells twice, where threads 16 to 31 repeat the others.
    fn has_overlapping_halves(&self) -> bool {
        self.shape == Shape::S16x32Twice && self.split < self.columns
    }

    /// Its cells, each of them once.
    fn regions(&self, (lane, column): (usize, usize)) -> impl Iterator<Item = Region> + use<> {
        let bands = (self.height() as u8 / 8 - 1) << (lane / BAND);
        let (end, second) = (column + self.columns, column + self.split);
        let halves = [column..end, end.max(second)..second + self.columns];
        halves
            .into_iter()
            .filter(|half| !half.is_empty())
            .map(move |columns| Region { columns, bands })
    }

    /// Whether its cells already hold what its registers would store.
    fn is_in_place(&self, step: &mut Step, (first, column): (usize, usize)) -> bool {
        let (columns, registers) = step.tensor_memory();
        self.registers
            .iter()
            .enumerate()
            .all(|(i, &reg)| *registers.words(reg) == self.gather(&columns[column..], first, i))
    }

    /// What a load gives each thread in its register `i`, from the lane `first` of `columns`.
    #[inline(always)]
    fn gather(&self, columns: &[Column], first: usize, i: usize) -> [u32; 32] {
        if self.is_plain() {
            return columns[i].as_chunks().0[first / 32];
        }
        each_lane(|t| {
            let (lane, column) = self.place(t, i);
            let cell = |column: usize| columns[column][first + lane];
            if self.is_packed {
                cell(column + 1) << 16 | cell(column) & 0xffff
            } else {
                cell(column)
            }
        })
    }

    fn is_plain(&self) -> bool {
        self.shape == Shape::S32x32 && !self.is_packed
    }

    fn load(&self, step: &mut Step) -> Checked<()> {
        let origin @ (first, column) = self.origin(step)?;
        let by = step.tensor_use(0, Operation::Load);
        self.regions(origin).try_for_each(|region| step.touch(by, &region))?;
        let (columns, registers) = step.tensor_memory();
        for (i, &reg) in self.registers.iter().enumerate() {
            registers.write_words(reg, &self.gather(&columns[column..], first, i), u32::MAX);
        }
        Ok(())
    }

    fn store(&self, step: &mut Step) -> Checked<()> {
        let origin = self.origin(step)?;
        let by = step.tensor_use(0, Operation::Store);
        // Triton lets two warpgroups store the same scales at once.
        if self.regions(origin).all(|region| step.may_repeat_a_store(&region))
            && self.is_in_place(step, origin)
        {
            self.regions(origin).for_each(|region| step.repeat_store(by, &region));
            return Ok(());
        }
        self.regions(origin).try_for_each(|region| step.touch(by, &region))?;
        self.scatter(step, origin);
        if self.has_overlapping_halves() && !self.is_in_place(step, origin) {
            return Err(FaultKind::Misuse.at(0, "its two halves give one cell different values"));
        }
        Ok(())
    }

    fn scatter(&self, step: &mut Step, (first, column): (usize, usize)) {
        let (columns, registers) = step.tensor_memory();
        let columns = &mut columns[column..];
        for (i, &reg) in self.registers.iter().enumerate() {
            if self.is_plain() {
                columns[i].as_chunks_mut().0[first / 32] = *registers.words(reg);
                continue;
            }
            for (t, &word) in registers.words(reg).iter().enumerate() {
                let (lane, column) = self.place(t, i);
                columns[column][first + lane] = word;
                if self.is_packed {
                    columns[column][first + lane] |= UNUSED_HALF;
                    columns[column + 1][first + lane] = word >> 16 | UNUSED_HALF;
                }
            }
        }
    }
}

pub(super) fn load_or_store(inst: &mut Inst, loads: bool) -> Result<Action> {
    let (_, shape, registers, columns) = inst
        .take_with(|modifier| SHAPES.into_iter().find(|shape| shape.0 == modifier))
        .ok_or_else(|| format!("{UNKNOWN} with this shape"))?;
    let repeats = inst
        .take_with(|modifier| modifier.strip_prefix('x')?.parse::<usize>().ok())
        .filter(|repeats| repeats.is_power_of_two() && *repeats <= 128 / registers)
        .ok_or("it needs a count from `.x1` to 128 registers' worth")?;
    let reduces = loads && inst.take("red");
    let is_packed = !reduces && inst.take(if loads { "pack::16b" } else { "unpack::16b" });
    let (data, place, split, extremum) = match (inst.operands, loads, reduces, shape) {
        ([data, result, place], _, true, Shape::S32x32) if repeats > 1 => {
            (data, place, 0, Some(result))
        }
        (_, _, true, _) => {
            return Err("`.red` is not simulated except on `.32x32b`, from `.x2`".into());
        }
        ([data, place, split], true, _, Shape::S16x32Twice)
        | ([place, split, data], false, _, Shape::S16x32Twice) => {
            (data, place, immediate(split)?, None)
        }
        ([data, place], true, ..) | ([place, data], false, ..) if shape != Shape::S16x32Twice => {
            (data, place, 0, None)
        }
        _ => return Err("it has the wrong number of operands".into()),
    };
    let count = registers * repeats;
    let fragment = Fragment {
        shape,
        address: address(inst, place)?,
        registers: if loads {
            inst.destinations(data, count)?
        } else {
            inst.words(data, count, Type::U32)?
        },
        columns: (columns * repeats) << usize::from(is_packed),
        is_packed,
        split: split as usize,
    };
    if let Some(result) = extremum {
        let result = inst.destination(result)?;
        return load_and_reduce(inst, fragment, result);
    }
    inst.require(&["b32"])?;
    whole_warp(inst, move |step| if loads { fragment.load(step) } else { fragment.store(step) })
}

/// `tcgen05.ld.red`, which also gives the least or the greatest of what each thread loads.
fn load_and_reduce(inst: &mut Inst, fragment: Fragment, result: Reg) -> Result<Action> {
    inst.needs_specific_target("sm_103a, sm_110a or their kin", |sm| sm > 100)?;
    let greater = inst.require(&["min", "max"])? == "max";
    let ty = inst.require(&["f32", "u32", "s32"])?;
    let (is_float, bias) = (ty == "f32", u32::from(ty == "s32") << 31);
    let (magnitudes, keeps_nan) = (is_float && inst.take("abs"), is_float && inst.take("NaN"));
    let choose = move |a: u32, b: u32| {
        if !is_float {
            return if (a ^ bias > b ^ bias) == greater { a } else { b };
        }
        let [a, b] = [a, b].map(f32::from_bits).map(|x| if magnitudes { x.abs() } else { x });
        let is_nan = keeps_nan && (a.is_nan() || b.is_nan());
        canonical(if is_nan { f32::NAN } else { pick(a.into(), b.into(), greater) as f32 })
    };
    whole_warp(inst, move |step| {
        fragment.load(step)?;
        let loaded = fragment.registers.iter().map(|&reg| *step.registers.words(reg));
        let chosen = loaded.reduce(|a, b| each_lane(|t| choose(a[t], b[t])));
        step.registers.write_words(result, &chosen.unwrap_or_default(), u32::MAX);
        Ok(())
    })
}
