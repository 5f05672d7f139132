//! Branches, barriers and fences.

use super::Result;
use super::decoder::Symbol;
use super::instruction::{Inst, run, together};
use super::types::Type;
use crate::machine::{Action, BarrierWait, FaultKind, Members, Reduction};
use crate::ptx::Operand;

fn symbol(inst: &mut Inst, operand: &Operand) -> Result<Symbol> {
    match operand {
        Operand::Name(name, 0) => inst.decoder.lookup(name),
        _ => Err("expected a label".into()),
    }
}

fn label(symbol: Symbol) -> Result<usize> {
    match symbol {
        Symbol::Label(label) => Ok(label),
        _ => Err("expected a label".into()),
    }
}

pub(super) fn flow(inst: &mut Inst) -> Result<Action> {
    inst.take("uni");
    Ok(match inst.opcode {
        "bra" => Action::Jump(label(symbol(inst, &inst.exactly::<1>()?[0])?)?),
        "brx" => {
            inst.require(&["idx"])?;
            let [index, targets] = inst.exactly()?;
            let Symbol::Targets(names) = symbol(inst, targets)? else {
                return Err("expected `.branchtargets`".into());
            };
            let labels = names
                .iter()
                .map(|name| label(inst.decoder.lookup(name)?))
                .collect::<Result<_>>()?;
            Action::Switch(inst.word(index, Type::U32)?, labels)
        }
        "ret" => inst.decoder.calls.last().map_or(Action::Exit, |&(_, end)| Action::Jump(end)),
        "exit" => Action::Exit,
        "trap" => {
            run(|step| Err(FaultKind::Trap.at(step.first_lane(), "the kernel aborted itself")))
        }
        // Launches do not overlap, so there is never an earlier grid to wait for.
        "griddepcontrol" => {
            inst.require(&["wait", "launch_dependents"]).map(|_| run(|_| Ok(())))?
        }
        _ => {
            inst.require(&["u32"])?;
            run(|step| {
                step.yield_turn();
                Ok(())
            })
        }
    })
}

pub(super) fn barrier(inst: &mut Inst) -> Result<Action> {
    if inst.take("warp") {
        inst.require(&["sync"])?;
        return Ok(Action::SyncWarp(inst.word(&inst.exactly::<1>()?[0], Type::U32)?));
    }
    inst.take("cta");
    inst.take("aligned");
    let verb = inst.require(&["sync", "arrive", "red"])?;
    let (operands, reduce) = match (verb, inst.operands) {
        ("red", [result, operands @ .., vote]) => {
            let reduction = match inst.require(&["popc", "and", "or"])? {
                "popc" => Reduction::Count,
                "and" => Reduction::All,
                _ => Reduction::Any,
            };
            inst.take_type()?;
            (operands, Some((reduction, inst.predicate(vote)?, inst.destination(result)?)))
        }
        (_, operands) => (operands, None),
    };
    match (
        verb,
        &operands
            .iter()
            .map(|operand| inst.word(operand, Type::U32))
            .collect::<Result<Vec<_>>>()?[..],
    ) {
        ("arrive", &[id, threads]) => Ok(together(Members::Living, move |step| {
            let [id, threads] =
                [id, threads].map(|reg| step.registers.words(reg)[step.first_lane()]);
            step.arrive_at_barrier(id, threads)
        })),
        ("sync" | "red", [id, threads @ ..]) if threads.len() < 2 => {
            Ok(Action::Barrier(BarrierWait { id: *id, threads: threads.first().copied(), reduce }))
        }
        _ => Err("it has the wrong number of operands".into()),
    }
}

pub(super) fn fence(inst: &mut Inst) -> Result<Action> {
    if inst.take("proxy") {
        inst.require(&["async"])?;
        inst.needs_sm(90)?;
        let covers_shared = inst.take_space() != crate::ptx::Space::Global;
        return Ok(run(move |step| {
            if covers_shared {
                step.fence_async_proxy();
            }
            Ok(())
        }));
    }
    inst.take_ordering();
    inst.take_any(&["gl", "mbarrier_init"]);
    Ok(run(|step| {
        step.fence();
        Ok(())
    }))
}
