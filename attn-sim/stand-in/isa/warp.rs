//! Instructions that exchange values between the lanes of a warp.

use std::array::from_fn;

use super::Result;
use super::atomic::Operation;
use super::instruction::{Inst, UNKNOWN, run, together};
use super::types::Type;
use crate::float::canonical;
use crate::machine::{Action, Lanes, Members, lanes};

pub(super) fn shuffle(inst: &mut Inst) -> Result<Action> {
    inst.require(&["sync"])?;
    inst.require(&["b32"])?;
    let direction = inst.require(&["up", "down", "bfly", "idx"])?.as_bytes()[0];
    let [results, value, offset, control, members] = inst.exactly()?;
    let [result, in_range] = inst.destination_pair(results)?;
    let [value, offset, control, members] =
        [value, offset, control, members].map(|operand| inst.word(operand, Type::U32));
    let (value, offset, control) = (value?, offset?, control?);
    Ok(together(Members::Mask(members?), move |step| {
        let [values, offsets, controls] =
            [value, offset, control].map(|reg| *step.registers.words(reg));
        let sources: Lanes<Option<usize>> = from_fn(|lane| {
            let (own, offset) = (lane as i32, offsets[lane] as i32 & 31);
            let (clamp, segment) = (controls[lane] as i32 & 31, controls[lane] as i32 >> 8 & 31);
            let bound = own & segment | clamp & !segment;
            let source = match direction {
                b'u' => own - offset,
                b'd' => own + offset,
                b'b' => own ^ offset,
                _ => own & segment | offset & !segment,
            };
            (if direction == b'u' { source >= bound } else { source <= bound })
                .then_some(source as usize)
        });
        step.registers.write_words(
            result,
            &from_fn(|lane| values[sources[lane].unwrap_or(lane)]),
            step.mask,
        );
        step.registers.write_words(
            in_range,
            &sources.map(|source| source.is_some().into()),
            step.mask,
        );
        Ok(())
    }))
}

/// What one lane gets, as a value and a predicate, from every lane's value and its own group.
type Gather = Box<dyn Fn(&Lanes<u64>, u32, usize) -> (u64, bool) + Send + Sync>;

/// `vote`, `match`, `redux` and `elect`.
pub(super) fn collective(inst: &mut Inst) -> Result<Action> {
    inst.require(&["sync"])?;
    let (results, input, members) = match (inst.opcode, inst.operands) {
        ("elect", [results, members]) => (results, members, members),
        (_, [results, input, members]) => (results, input, members),
        _ => return Err("it has the wrong number of operands".into()),
    };
    let ty = if inst.opcode == "elect" { Type::U32 } else { inst.take_type()? };
    let (input, negated) = match inst.opcode {
        "vote" => inst.predicate(input).map(|predicate| (predicate.reg, predicate.negated))?,
        _ => (inst.word(input, ty)?, false),
    };
    let having = |values: &Lanes<u64>, group: u32, value: u64| {
        lanes(group).filter(|&lane| values[lane] == value).fold(0, |mask, lane| mask | 1 << lane)
    };
    let gather: Gather = match inst.opcode {
        "vote" => {
            let outcome: fn(u32, u32) -> u32 =
                match inst.require(&["all", "any", "uni", "ballot"])? {
                    "all" => |ayes, group| (ayes == group).into(),
                    "any" => |ayes, _| (ayes != 0).into(),
                    "uni" => |ayes, group| (ayes == 0 || ayes == group).into(),
                    _ => |ayes, _| ayes,
                };
            Box::new(move |values, group, _| {
                (outcome(having(values, group, (!negated).into()), group).into(), false)
            })
        }
        "match" => {
            let needs_all = inst.require(&["all", "any"])? == "all";
            Box::new(move |values, group, lane| match having(values, group, values[lane]) {
                same if needs_all && same != group => (0, false),
                same => (same.into(), true),
            })
        }
        "redux" => {
            inst.needs_sm(if ty == Type::F32 { 100 } else { 80 })?;
            let operation = inst.take_with(Operation::named).ok_or(UNKNOWN)?;
            let is_float = ty == Type::F32;
            let kept = if is_float && inst.take("abs") { 0x7fff_ffff } else { u64::MAX };
            let keeps_nan = is_float && inst.take("NaN");
            Box::new(move |values, group, _| {
                let inputs = || lanes(group).map(|lane| values[lane] & kept);
                let result = match keeps_nan && inputs().any(|x| f32::from_bits(x as u32).is_nan())
                {
                    true => canonical(f32::NAN).into(),
                    false => inputs().reduce(|a, b| operation.apply(ty, false, a, b)).unwrap_or(0),
                };
                (result, false)
            })
        }
        _ => {
            inst.needs_sm(90)?;
            Box::new(|_, group, lane| {
                (group.trailing_zeros().into(), group.trailing_zeros() as usize == lane)
            })
        }
    };
    let is_uniform = matches!(inst.opcode, "vote" | "redux");
    let ([result, predicate], members) =
        (inst.destination_pair(results)?, inst.word(members, Type::U32)?);
    Ok(together(Members::Mask(members), move |step| {
        let (values, groups) = (step.registers.read(input), step.registers.words(members));
        let (mut results, mut latest) = ([(0, false); 32], None);
        for lane in lanes(step.mask) {
            let group = groups[lane] & step.mask;
            results[lane] = match latest {
                Some((same, result)) if is_uniform && same == group => result,
                _ => gather(&values, group, lane),
            };
            latest = Some((group, results[lane]));
        }
        step.registers.write(result, &results.map(|(value, _)| value), step.mask);
        step.registers.write(predicate, &results.map(|(_, truth)| truth.into()), step.mask);
        Ok(())
    }))
}

pub(super) fn active_mask(inst: &mut Inst) -> Result<Action> {
    inst.require(&["b32"])?;
    let (result, _) = inst.signature(&[])?;
    Ok(run(move |step| {
        step.registers.write_words(result, &[step.mask; 32], step.mask);
        Ok(())
    }))
}
