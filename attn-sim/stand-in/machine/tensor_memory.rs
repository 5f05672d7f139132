//! A block's tensor memory: its allocations, and who last wrote and read each part.
//!
//! Every `tcgen05` operation takes effect when it is issued. Nothing can tell, because until it is known to
//! have finished, any use that could is a fault.

use std::ops::Range;

use super::registers::Registers;
use super::tensor_order::{Operation, Use};
use super::{Access, Fault, FaultKind, SHARED_BASE, Step};
use crate::ptx::Space;

const COLUMNS: usize = 512;
/// Nothing touches fewer lanes than this, so uses are recorded for such bands.
pub(crate) const BAND: usize = 16;
/// With more shared memory than this, a block has its multiprocessor to itself.
const HALF_OF_SHARED_MEMORY: u64 = 113 << 10;

/// One 32-bit cell for each lane.
pub(crate) type Column = [u32; 128];

/// Some columns, in the bands of lanes whose bits are set.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) columns: Range<usize>,
    pub(crate) bands: u8,
}

/// The last write to one band of one column, and each thread's last read since.
#[derive(Clone, Default)]
struct History {
    /// `None` outside every allocation.
    write: Option<Use>,
    /// Those since the write, and other warps' stores of the same values.
    reads: Vec<Use>,
}

#[derive(Default)]
pub(super) struct TensorMemory {
    columns: Vec<Column>,
    /// By band, and then by column.
    histories: Vec<Vec<History>>,
    allocations: Vec<(Range<usize>, Use)>,
    /// The size of the latest allocation.
    latest: Option<usize>,
    /// The op that gave up the right to allocate.
    relinquished: Option<usize>,
}

impl TensorMemory {
    pub(super) fn new() -> Self {
        Self {
            columns: vec![[0; 128]; COLUMNS],
            histories: vec![vec![History::default(); COLUMNS]; 128 / BAND],
            ..Self::default()
        }
    }

    /// At the end of a block, an allocation that remains, with its warp and its op.
    pub(super) fn leak(&self) -> Option<(usize, usize, Fault)> {
        self.allocations.first().map(|(columns, by)| {
            let problem = format!(
                "the block ended with no tcgen05.dealloc of these {} columns",
                columns.len()
            );
            (by.thread / 32, by.pc, FaultKind::Leak.at(0, problem))
        })
    }

    fn reset(&mut self, columns: &Range<usize>, write: Option<Use>) {
        // This is a NaN in every format that has one.
        self.columns[columns.clone()].fill([u32::MAX; 128]);
        for band in &mut self.histories {
            band[columns.clone()].fill(History { write, reads: Vec::new() });
        }
    }
}

impl Step<'_, '_> {
    /// `tcgen05.alloc`, which waits until so many columns are free, and stores their address at `slot`.
    pub(crate) fn allocate_columns(&mut self, slot: u64, count: usize) -> Result<(), Fault> {
        let (memory, program) = (&self.block.tensor_memory, self.launch.program);
        let misuse = |problem: String| Err(FaultKind::Misuse.at(0, problem));
        if !(count.is_power_of_two() && (32..=COLUMNS).contains(&count)) {
            return misuse(format!("{count} columns are no power of two from 32 to 512"));
        } else if let Some(pc) = memory.relinquished {
            let line = program.ops[pc].line;
            return misuse(format!("the block gave up its right to allocate at line {line}"));
        } else if let Some(latest) = memory.latest.filter(|&latest| latest < count) {
            return misuse(format!("an allocation may not grow, from {latest} columns to {count}"));
        }
        let mut free = (0..COLUMNS).step_by(count).filter(|&first| {
            memory.histories[0][first..first + count].iter().all(|cell| cell.write.is_none())
        });
        // Where another block could hold the first columns, a kernel must not count on getting them.
        let is_alone = self.launch.shared_bytes() > HALF_OF_SHARED_MEMORY;
        let Some(first) = (if is_alone { free.next() } else { free.next_back() }) else {
            (self.yields, self.retries) = (true, true);
            return Ok(());
        };

        self.store(Space::Shared, 0, slot, &(first as u32).to_le_bytes(), Access::Write)?;
        if !program.needs_tcgen05_fences {
            self.block.shared.excuse_from_proxy_fence((slot - SHARED_BASE) as usize);
        }
        let (columns, by) = (first..first + count, self.tensor_use(0, Operation::Allocate));
        self.block.clocks.sync_lanes(self.warp, u32::MAX, u32::MAX);
        let memory = &mut self.block.tensor_memory;
        memory.reset(&columns, Some(by));
        memory.allocations.push((columns, by));
        memory.latest = Some(count);
        Ok(())
    }

    /// `tcgen05.dealloc`. Whatever used the columns must be known to have finished.
    pub(crate) fn free_columns(&mut self, address: usize, count: usize) -> Result<(), Fault> {
        let (columns, allocations) =
            (address..address + count, &self.block.tensor_memory.allocations);
        let index = allocations.iter().position(|(held, _)| *held == columns).ok_or_else(|| {
            let problem = format!("no allocation has {count} columns at address {address:#x}");
            FaultKind::Unallocated.at(0, problem)
        })?;
        let region = Region { columns, bands: u8::MAX };
        self.touch(self.tensor_use(0, Operation::Free), &region)?;
        self.block.tensor_memory.allocations.remove(index);
        self.block.tensor_memory.reset(&region.columns, None);
        Ok(())
    }

    pub(crate) fn relinquish_allocation(&mut self) {
        self.block.tensor_memory.relinquished = Some(self.pc);
    }

    /// Checks that `by` may use `region`, and records that it does.
    pub(crate) fn touch(&mut self, by: Use, region: &Region) -> Result<(), Fault> {
        self.check_uses(by, region)?;
        self.block.effects += u64::from(by.operation.writes());
        for band in super::lanes(region.bands.into()) {
            for history in &mut self.block.tensor_memory.histories[band][region.columns.clone()] {
                if by.operation.writes() {
                    history.write = Some(by);
                    history.reads.clear();
                } else {
                    history.reads.retain(|read| !by.supersedes(read));
                    history.reads.push(by);
                }
            }
        }
        Ok(())
    }

    /// Whether another warp has stored to all of `region`, and nothing has read it since. What came before that store is
    /// forgotten, so only a kernel that is excused from the fences may repeat it.
    pub(crate) fn may_repeat_a_store(&self, region: &Region) -> bool {
        if self.launch.program.needs_tcgen05_fences {
            return false;
        }
        let is_theirs =
            |one: &Use| one.operation == Operation::Store && one.thread / 32 != self.warp;
        let is_fresh = |history: &History| {
            history.write.as_ref().is_some_and(is_theirs) && history.reads.iter().all(is_theirs)
        };
        super::lanes(region.bands.into()).all(|band| {
            let histories = self.block.tensor_memory.histories[band].get(region.columns.clone());
            histories.is_some_and(|all| all.iter().all(is_fresh))
        })
    }

    /// Records a store that changes no cell. Like a read, it matters only to the next write.
    pub(crate) fn repeat_store(&mut self, by: Use, region: &Region) {
        for band in super::lanes(region.bands.into()) {
            for history in &mut self.block.tensor_memory.histories[band][region.columns.clone()] {
                history.reads.push(by);
            }
        }
    }

    fn check_uses(&self, by: Use, region: &Region) -> Result<(), Fault> {
        let mut allowed = None;
        for band in super::lanes(region.bands.into()) {
            for column in region.columns.clone() {
                let fault = |(kind, problem): (FaultKind, String)| {
                    let (verb, lane) = (by.operation.verb(), band * BAND);
                    let place = format!("lane {lane}, column {column} of tensor memory");
                    kind.at(by.thread % 32, format!("it {verb} {place}, {problem}"))
                };
                let Some(History { write: Some(write), reads }) =
                    self.block.tensor_memory.histories[band].get(column)
                else {
                    return Err(fault((
                        FaultKind::Unallocated,
                        "which is in no allocation".into(),
                    )));
                };
                // The reads followed the write, so what follows them does too.
                let reads = if by.operation.writes() { &reads[..] } else { &[] };
                let follows_a_read = reads.iter().any(|one| !one.operation.writes());
                for earlier in reads.iter().chain((!follows_a_read).then_some(write)) {
                    if allowed != Some(earlier) {
                        self.check_order(earlier, &by).map_err(fault)?;
                        allowed = Some(earlier);
                    }
                }
                if by.operation.needs_values() && write.operation == Operation::Allocate {
                    return Err(fault((FaultKind::Unwritten, "which nothing has written".into())));
                }
            }
        }
        Ok(())
    }

    /// The cells, of which an instruction may use those that it has touched, and the warp's registers.
    pub(crate) fn tensor_memory(&mut self) -> (&mut [Column], &mut Registers) {
        (&mut self.block.tensor_memory.columns, self.registers)
    }
}
