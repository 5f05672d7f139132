//! `cp.async.bulk` and `cp.reduce.async.bulk`, with and without a tensor map.

use std::sync::Arc;

use super::Result;
use super::atomic::Operation;
use super::instruction::{Inst, Source, immediate, run};
use super::types::Type;
use crate::machine::{
    Access, Action, Combine, Fault, FaultKind, Piece, Step, Transfer, Window, check_alignment,
    lanes,
};
use crate::ptx::{Operand, Space};
use crate::tensor_map::{ELEMENTS, TensorMap};

/// The global side of a copy.
enum Global {
    Bytes { address: Source, count: Source },
    Tensor { map: Source, corner: Vec<Source> },
}

impl Global {
    /// One lane's copy, with the type of its elements if a tensor map gives one.
    fn transfer(
        &self,
        step: &mut Step,
        lane: usize,
        shared: u64,
        loads: bool,
    ) -> std::result::Result<(Transfer, Option<Type>), Fault> {
        match self {
            Self::Bytes { address, count } => {
                let (address, count) = (address.read(step)[lane], count.read(step)[lane]);
                [address, shared]
                    .into_iter()
                    .try_for_each(|address| check_alignment(lane, address, 16))?;
                if !count.is_multiple_of(16) || count >= 1 << 20 {
                    return Err(FaultKind::Misuse.at(lane, format!("it cannot copy {count} bytes")));
                }
                let piece = |offset| Piece {
                    shared: shared + offset,
                    global: address.wrapping_add(offset),
                    inside: (0, 16),
                };
                Ok((
                    Transfer { pieces: (0..count).step_by(16).map(piece).collect(), fill: [0; 16] },
                    None,
                ))
            }
            Self::Tensor { map, corner } => {
                let (address, mut words) = (map.read(step)[lane], [[0; 8]; 16]);
                for (half, offset) in words.as_flattened_mut().chunks_mut(64).zip([0, 64]) {
                    step.load(
                        Space::Generic,
                        lane,
                        address.wrapping_add(offset),
                        half,
                        Access::Read,
                    )?;
                }
                let is_readable = !matches!(
                    Window::resolve(Space::Generic, address).0,
                    Space::Local | Space::Shared
                );
                let map = TensorMap::from_words(words.map(u64::from_le_bytes))
                    .filter(|map| is_readable && map.rank == corner.len());
                let map = map.ok_or_else(|| FaultKind::Misuse.at(lane, format!("this is no tensor map of rank {} in parameter, constant or global memory", corner.len())))?;
                if loads {
                    step.check_map_base(lane, map.address)?;
                }
                let corner: Vec<i64> =
                    corner.iter().map(|position| position.read(step)[lane] as i64).collect();
                check_alignment(lane, shared, 128)?;
                check_alignment(
                    lane,
                    map.address.wrapping_add_signed(corner[0] * map.element_bytes() as i64),
                    16,
                )?;
                Ok((map.transfer(&corner, shared), Type::named(ELEMENTS[map.element])))
            }
        }
    }
}

pub(super) fn bulk(inst: &mut Inst) -> Result<Action> {
    inst.needs_sm(90)?;
    if inst.take("commit_group") {
        return Ok(run(|step| {
            step.commit_stores();
            Ok(())
        }));
    } else if inst.take("wait_group") {
        inst.take("read");
        let left = immediate(&inst.exactly::<1>()?[0])?;
        return Ok(run(move |step| step.wait_for_stores(left)));
    }

    inst.take_cache_hints();
    let rank = match inst.take("tensor") {
        true => {
            Some(usize::from(inst.require(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0'))
        }
        false => None,
    };
    if let Some(mode) = inst.take_any(&["tile::gather4", "tile::scatter4"]) {
        return Err(format!("`.{mode}` is not simulated"));
    }
    inst.take("tile");
    if inst.take("prefetch") {
        return super::memory::hint(inst);
    }
    let loads = match (inst.take_space(), inst.take_space()) {
        (Space::Shared, Space::Global) => {
            inst.require(&["mbarrier::complete_tx::bytes"]).map(|_| true)?
        }
        (Space::Global, Space::Shared) => inst.require(&["bulk_group"]).map(|_| false)?,
        _ => return Err("the simulator copies only between global and shared memory".into()),
    };
    let ([to, from], rest) = inst.operands.split_first_chunk().ok_or("it has too few operands")?;
    let (shared, global) = if loads { (to, from) } else { (from, to) };
    let (global, rest) = match (rank, global, rest) {
        (Some(rank), Operand::Address(parts), _) if parts.len() == 2 => (
            Global::Tensor {
                map: inst.source(&parts[0], Type::U64)?,
                corner: inst.sources(&parts[1], rank, Type::S32)?,
            },
            rest,
        ),
        (None, _, [count, rest @ ..]) => (
            Global::Bytes {
                address: inst.address(global, Space::Global)?.1,
                count: inst.source(count, Type::U32)?,
            },
            rest,
        ),
        _ => return Err("its operands are malformed".into()),
    };
    let mbarrier = match (loads, rest) {
        (true, [mbarrier]) => Some(inst.address(mbarrier, Space::Shared)?.1),
        (false, []) => None,
        _ => return Err("it has the wrong number of operands".into()),
    };
    let shared = inst.address(shared, Space::Shared)?.1;
    let operation = if !loads && inst.take("reduce") {
        Some(inst.take_with(Operation::named).ok_or("it names no reduction")?)
    } else {
        None
    };
    inst.take("noftz");
    let named_type =
        if operation.is_some() && rank.is_none() { Some(inst.take_type()?) } else { None };

    Ok(run(move |step| {
        for lane in lanes(step.mask) {
            let in_shared = |step: &Step, address: &Source| {
                Window::resolve(Space::Shared, address.read(step)[lane]).1
            };
            let (transfer, ty) = global.transfer(step, lane, in_shared(step, &shared), loads)?;
            let combine = operation.zip(ty.or(named_type)).map(|(operation, ty)| -> Combine {
                (
                    ty.bits as usize / 8,
                    Arc::new(move |old, new| operation.apply(ty, ty == Type::F32, old, new)),
                )
            });
            match &mbarrier {
                Some(mbarrier) => step.start_load(lane, transfer, in_shared(step, mbarrier))?,
                None => step.start_store(lane, transfer, combine)?,
            }
        }
        Ok(())
    }))
}
