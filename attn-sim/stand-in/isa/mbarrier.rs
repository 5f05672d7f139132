//! The `mbarrier` instructions.

use super::Result;
use super::instruction::{Inst, run};
use super::types::Type;
use crate::machine::{Action, Lanes, Step, Window, lanes};
use crate::ptx::Operand;

/// Decodes an address that is shared or generic, as a function that gives the shared address.
pub(super) fn shared_address(
    inst: &mut Inst,
    operand: &Operand,
) -> Result<impl Fn(&Step) -> Lanes<u64> + use<>> {
    let space = inst.take_space();
    inst.touches(space, 8);
    let (space, address) = inst.address(operand, space)?;
    Ok(move |step: &Step| address.read(step).map(|address| Window::resolve(space, address).1))
}

pub(super) fn mbarrier(inst: &mut Inst) -> Result<Action> {
    inst.needs_sm(80)?;
    let verb = inst.require(&[
        "init",
        "inval",
        "arrive",
        "arrive_drop",
        "expect_tx",
        "complete_tx",
        "test_wait",
        "try_wait",
    ])?;
    inst.require(&["b64"])?;
    inst.take_ordering();
    let has_result = verb.starts_with("arrive") || verb.ends_with("wait");
    let (result, address, rest) = match (inst.operands, has_result) {
        ([result, address, rest @ ..], true) => (inst.destination(result)?, address, rest),
        ([address, rest @ ..], false) => (inst.decoder.sink, address, rest),
        _ => return Err("it has too few operands".into()),
    };
    let address = shared_address(inst, address)?;
    // A count, a number of bytes, a parity or a state; the state that arrivals give is the phase.
    let operand = inst.source(rest.first().unwrap_or(&Operand::Integer(1)), Type::U32)?;
    let expects = verb.starts_with("arrive") && inst.take("expect_tx");
    inst.needs_sm(if expects || verb.ends_with("tx") || verb == "try_wait" { 90 } else { 0 })?;
    inst.take_any(if verb.ends_with("wait") { &["parity"] } else { &["noComplete"] });

    type PerLane =
        fn(&mut Step, usize, u64, u64) -> std::result::Result<u64, crate::machine::Fault>;
    let per_lane: PerLane = match verb {
        "init" => |step, lane, at, count| step.init_mbarrier(lane, at, count).map(|()| 0),
        "inval" => |step, lane, at, _| step.invalidate_mbarrier(lane, at).map(|()| 0),
        "arrive" => |step, lane, at, count| step.arrive_at_mbarrier(lane, at, count, false),
        "arrive_drop" => |step, lane, at, count| step.arrive_at_mbarrier(lane, at, count, true),
        "expect_tx" => {
            |step, lane, at, bytes| step.expect_bytes(lane, at, bytes as i64).map(|()| 0)
        }
        "complete_tx" => {
            |step, lane, at, bytes| step.expect_bytes(lane, at, -(bytes as i64)).map(|()| 0)
        }
        _ => |step, lane, at, parity| step.test_mbarrier(lane, at, parity).map(u64::from),
    };
    Ok(run(move |step| {
        let (addresses, operands) = (address(step), operand.read(step));
        let mut results = [0; 32];
        for lane in lanes(step.mask) {
            if expects {
                step.expect_bytes(lane, addresses[lane], operands[lane] as i64)?;
            }
            results[lane] =
                per_lane(step, lane, addresses[lane], if expects { 1 } else { operands[lane] })?;
        }
        step.registers.write(result, &results, step.mask);
        Ok(())
    }))
}
