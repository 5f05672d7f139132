//! What a warp's `wgmma` operations hold while they are in flight, and the block's pool of registers.
//!
//! A product is computed when it is issued. Nothing can tell, because until its wait every use of its
//! registers and every write to the shared memory that it reads is a fault.

use std::collections::VecDeque;

use super::stamp::Stamp;
use super::{Access, Fault, FaultKind, Op, Reg, Step};

#[derive(Clone, Debug, Default)]
struct Group {
    /// Slots, each with whether it is an accumulator.
    registers: Vec<(u32, bool)>,
    /// The addresses of the 16-byte pieces that it reads, each with the op that does.
    pieces: Vec<(u64, usize)>,
}

/// A warp's unfinished products.
#[derive(Clone, Debug, Default)]
pub(super) struct Products {
    open: Group,
    committed: VecDeque<Group>,
    /// By slot, how many of them read it as an operand, and how many accumulate in it.
    holds: Vec<[u32; 2]>,
    has_fenced: bool,
    /// How many `wgmma` instructions it has run.
    progress: usize,
}

impl Products {
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        !(self.committed.is_empty() && self.open.registers.is_empty())
    }
}

impl Step<'_, '_> {
    /// The four warps of a warpgroup must run the same `wgmma` instructions, in the same order.
    pub(crate) fn keep_in_step(&mut self) -> Result<(), Fault> {
        let (sequence, progress) = (
            &mut self.block.warpgroup_ops[self.warp / 4],
            &mut self.block.products[self.warp].progress,
        );
        if *progress == sequence.len() {
            sequence.push(self.pc);
        }
        let expected = sequence[*progress];
        *progress += 1;
        if expected != self.pc {
            let line = self.launch.program.ops[expected].line;
            return Err(FaultKind::Misuse.at(
                0,
                format!(
                    "at this point another warp of its warpgroup ran the instruction at line {line}"
                ),
            ));
        }
        Ok(())
    }

    pub(crate) fn fence_products(&mut self) {
        self.block.products[self.warp].has_fenced = true;
    }

    /// Reads 16 bytes of an operand, which stay in use until the product is waited for.
    pub(crate) fn read_operand(&mut self, address: u64) -> Result<[u32; 4], Fault> {
        self.block.products[self.warp].open.pieces.push((address, self.pc));
        let words = self.read_shared(0, address, 16, Access::InFlightRead)?.as_chunks().0;
        Ok(std::array::from_fn(|index| u32::from_le_bytes(words[index])))
    }

    pub(crate) fn start_product(
        &mut self,
        accumulators: &[Reg],
        operand: &[Reg],
    ) -> Result<(), Fault> {
        let products = &mut self.block.products[self.warp];
        if !products.has_fenced {
            return Err(
                FaultKind::Misuse.at(0, "a wgmma.fence must come before a warp's first wgmma")
            );
        } else if self.warp / 4 * 128 + 128 > self.launch.threads() as usize {
            return Err(FaultKind::Misuse.at(0, "it needs a whole warpgroup of 128 threads"));
        }
        products.holds.resize(self.launch.program.slots as usize, [0; 2]);
        for (registers, accumulates) in [(accumulators, true), (operand, false)] {
            for reg in registers {
                products.holds[reg.slot as usize][usize::from(accumulates)] += 1;
                products.open.registers.push((reg.slot, accumulates));
            }
        }
        Ok(())
    }

    pub(crate) fn commit_products(&mut self) {
        let products = &mut self.block.products[self.warp];
        products.committed.push_back(std::mem::take(&mut products.open));
    }

    /// Finishes all but the newest `left` committed groups.
    pub(crate) fn wait_for_products(&mut self, left: usize) -> Result<(), Fault> {
        let block = &mut *self.block;
        let products = &mut block.products[self.warp];
        let mut mark = |group: &Group, access| {
            group.pieces.iter().try_for_each(|&(address, pc)| {
                let span = block.shared.span(address, 16, 0)?;
                block.shared.mark_read(
                    &span,
                    Stamp::new(block.clocks.now(self.warp), pc, self.warp * 32, access),
                );
                Ok(())
            })
        };
        for group in products.committed.drain(..products.committed.len().saturating_sub(left)) {
            group.registers.iter().for_each(|&(slot, accumulates)| {
                products.holds[slot as usize][usize::from(accumulates)] -= 1
            });
            mark(&group, Access::Read)?;
        }
        // Those that remain may be reading the same memory.
        products
            .committed
            .iter()
            .chain([&products.open])
            .try_for_each(|group| mark(group, Access::InFlightRead))
    }

    /// Faults if `op` would touch a register that a product in flight holds.
    pub(super) fn check_registers(&mut self, op: &Op) -> Result<(), Fault> {
        let holds = |step: &Self, slot: &u32| {
            step.block.products[step.warp].holds.get(*slot as usize).copied().unwrap_or_default()
        };
        let reads_accumulator = |step: &Self| op.reads.iter().any(|slot| holds(step, slot)[1] > 0);
        // Compilers emit moves of accumulators that ptxas either removes or puts a wait before (its
        // message C7517). Any other use is the programmer's.
        if op.name.starts_with("mov.") && reads_accumulator(self) {
            self.wait_for_products(0)?;
        }
        let problem = if reads_accumulator(self) {
            "reads an accumulator"
        } else if op.writes.iter().any(|slot| holds(self, slot) != [0; 2]) {
            "writes an accumulator or an operand"
        } else {
            return Ok(());
        };
        Err(FaultKind::RegisterInFlight
            .at(self.first_lane(), format!("it {problem} of a wgmma that has not been waited for")))
    }

    /// `setmaxnreg`. A claim waits until other warps have freed enough.
    pub(crate) fn set_registers(&mut self, wanted: u32, claims: bool) -> Result<(), Fault> {
        let block = &mut *self.block;
        let held = block.held_registers[self.warp];
        if held == 0 {
            return Err(FaultKind::Misuse.at(
                0,
                "the kernel's register count is unknown; load its cubin, or give it `.maxnreg`",
            ));
        } else if wanted != held && (wanted > held) != claims {
            return Err(FaultKind::Misuse.at(
                0,
                format!("the warp holds {held} registers, so {wanted} lies the other way"),
            ));
        }
        match (block.free_registers + held).checked_sub(wanted) {
            Some(free) => (block.free_registers, block.held_registers[self.warp]) = (free, wanted),
            None => (self.yields, self.retries) = (true, true),
        }
        Ok(())
    }
}
