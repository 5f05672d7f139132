//! Moving 8 x 8 matrices of 16-bit elements. Lane l holds elements 2(l % 4) and 2(l % 4) + 1 of row
//! l / 4, so a matrix in memory order is simply the 32 lanes' words in order.

use std::array::from_fn;

use super::Result;
use super::instruction::{Inst, together};
use super::types::Type;
use crate::machine::{Access, Action, Lanes, Members};

fn transposed(matrix: &Lanes<u32>) -> Lanes<u32> {
    let element =
        |row: usize, column: usize| matrix[4 * row + column / 2] >> (column % 2 * 16) & 0xffff;
    from_fn(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16)
}

/// `ldmatrix`, `stmatrix` and `movmatrix`.
pub(super) fn move_matrices(inst: &mut Inst) -> Result<Action> {
    for modifier in ["sync", "aligned", "m8n8", "b16"] {
        inst.require(&[modifier])?;
    }
    inst.needs_sm(if inst.opcode == "stmatrix" { 90 } else { 75 })?;
    let transposes = inst.take("trans");
    let orient = move |matrix: &Lanes<u32>| if transposes { transposed(matrix) } else { *matrix };
    let [first, second] = inst.exactly()?;
    if inst.opcode == "movmatrix" {
        let (result, source) = (inst.destination(first)?, inst.word(second, Type::U32)?);
        return Ok(together(Members::WholeWarp, move |step| {
            step.registers.write_words(result, &orient(step.registers.words(source)), u32::MAX);
            Ok(())
        }));
    }

    let count = usize::from(inst.require(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let addressing = u32::MAX >> (32 - 8 * count);
    let space = inst.take_space();
    if inst.opcode == "stmatrix" {
        let ((space, address), sources) =
            (inst.address(first, space)?, inst.words(second, count, Type::U32)?);
        return Ok(together(Members::WholeWarp, move |step| {
            let addresses = address.read(step);
            for (index, &source) in sources.iter().enumerate() {
                let words = orient(step.registers.words(source)).map(u32::to_le_bytes);
                for (row, lane) in words.as_flattened().chunks(16).zip(8 * index..) {
                    step.store(space, lane, addresses[lane], row, Access::Write)?;
                }
            }
            step.count_conflicts(space, &addresses, addressing, 16);
            Ok(())
        }));
    }

    let (results, (space, address)) =
        (inst.destinations(first, count)?, inst.address(second, space)?);
    Ok(together(Members::WholeWarp, move |step| {
        let addresses = address.read(step);
        for (index, &result) in results.iter().enumerate() {
            let mut words = [[0; 4]; 32];
            for (row, lane) in
                words.as_flattened_mut().as_chunks_mut::<16>().0.iter_mut().zip(8 * index..)
            {
                step.load(space, lane, addresses[lane], row, Access::Read)?;
            }
            step.registers.write_words(result, &orient(&words.map(u32::from_le_bytes)), u32::MAX);
        }
        step.count_conflicts(space, &addresses, addressing, 16);
        Ok(())
    }))
}
