//! Loads, stores and cache hints.

use super::Result;
use super::instruction::{Inst, run};
use crate::machine::{Access, Action, Lanes, lanes, little_endian};

pub(super) fn load_or_store(inst: &mut Inst) -> Result<Action> {
    inst.take_cache_hints();
    let ordering = inst.take_ordering().filter(|&ordering| ordering != "weak");
    let fences = matches!(ordering, Some("acquire" | "release"));
    let (space, count, ty) = (inst.take_space(), inst.take_vector(), inst.take_type()?);
    let element = ty.width() as usize / 8;
    let bytes = element * count;
    if !(1..=32).contains(&bytes) {
        return Err(format!("it cannot move {bytes} bytes"));
    }
    inst.needs_sm(if bytes == 32 { 100 } else { 0 })?;
    inst.touches(space, bytes);
    let [first, second] = inst.exactly()?;

    if inst.opcode == "st" {
        let ((space, address), sources) =
            (inst.address(first, space)?, inst.sources(second, count, ty)?);
        let access = if ordering.is_some() { Access::StrongWrite } else { Access::Write };
        return Ok(run(move |step| {
            let addresses = address.read(step);
            let mut data = [[0; 40]; 32];
            for (index, source) in sources.iter().enumerate() {
                // Each element is written as eight bytes, and the next one covers the excess.
                data.iter_mut().zip(source.read(step)).for_each(|(data, value)| {
                    data[index * element..][..8].copy_from_slice(&value.to_le_bytes())
                });
            }
            lanes(step.mask).try_for_each(|lane| {
                step.store(space, lane, addresses[lane], &data[lane][..bytes], access)
            })?;
            step.count_conflicts(space, &addresses, step.mask, bytes);
            if fences {
                step.fence();
            }
            Ok(())
        }));
    }

    let (results, (space, address)) =
        (inst.destinations(first, count)?, inst.address(second, space)?);
    let access = if ordering.is_some() { Access::StrongRead } else { Access::Read };
    Ok(run(move |step| {
        let addresses = address.read(step);
        let mut data = [[0; 40]; 32];
        lanes(step.mask).try_for_each(|lane| {
            step.load(space, lane, addresses[lane], &mut data[lane][..bytes], access)
        })?;
        step.count_conflicts(space, &addresses, step.mask, bytes);
        for (index, &result) in results.iter().enumerate() {
            let values: Lanes<u64> = std::array::from_fn(|lane| {
                ty.extend(little_endian(&data[lane][index * element..][..8]))
            });
            step.registers.write(result, &values, step.mask);
        }
        if fences {
            step.fence();
        }
        Ok(())
    }))
}

/// Prefetches and cache policies. There are no caches, so they have no effect.
pub(super) fn hint(inst: &mut Inst) -> Result<Action> {
    inst.take_cache_hints();
    inst.take_space();
    while inst.take_any(&["L1", "L2", "tensormap", "fractional", "range", "b64"]).is_some() {}
    Ok(run(|_| Ok(())))
}
