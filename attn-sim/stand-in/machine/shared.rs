//! A block's shared memory, with a shadow that remembers who last wrote and read each part.

use std::ops::Range;

use super::clock::Clocks;
use super::{Fault, FaultKind, Lanes, lanes};

/// The address of the first byte. Like a GPU's, it is not 0, so a null address faults.
pub(crate) const SHARED_BASE: u64 = 1024;

/// How shared memory is touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// Volatile or atomic: two such accesses never race.
    StrongRead,
    StrongWrite,
    /// Claimed by an async copy that has not been waited for.
    InFlight,
}

impl Access {
    fn is_strong(self) -> bool {
        matches!(self, Self::StrongRead | Self::StrongWrite)
    }

    fn verb(self) -> &'static str {
        match self {
            Self::Read | Self::StrongRead => "reads",
            Self::Write | Self::StrongWrite => "writes",
            Self::InFlight => "starts a copy to",
        }
    }
}

/// One access by one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(super) time: u32,
    pub(super) line: u32,
    pub(super) thread: u16,
    pub(super) access: Access,
}

impl Stamp {
    const NEVER: Self = Self { time: 0, line: 0, thread: 0, access: Access::Write };

    fn fault(self, kind: FaultKind, offset: usize, problem: &str) -> Fault {
        let address = offset as u64 + SHARED_BASE;
        kind.at(
            usize::from(self.thread % 32),
            format!("it {} shared address {address:#x}, {problem}", self.access.verb()),
        )
    }

    #[cold]
    fn conflict(self, earlier: Self, offset: usize) -> Fault {
        let Self { thread, line, .. } = earlier;
        if earlier.access == Access::InFlight {
            let problem = format!(
                "but the async copy that thread {thread} started at line {line} has not been waited for"
            );
            return self.fault(FaultKind::EarlyUse, offset, &problem);
        }
        let verb = earlier.access.verb();
        self.fault(
            FaultKind::Race,
            offset,
            &format!("which thread {thread} {verb} at line {line}, with no barrier between"),
        )
    }

    #[inline]
    fn precedes(self, later: Self, clocks: &Clocks) -> bool {
        if self.access == Access::InFlight {
            return self.time <= clocks.origin();
        }
        clocks.orders(
            self.thread.into(),
            self.time,
            self.access == Access::Read,
            later.thread.into(),
        ) || self.access.is_strong() && later.access.is_strong()
    }
}

#[derive(Debug)]
pub(crate) struct SharedMemory {
    bytes: Vec<u8>,
    /// A cell of the shadow covers `1 << grain` bytes.
    grain: u32,
    writes: Vec<Stamp>,
    /// For each warp, its last read of each cell. Empty until the warp first reads.
    reads: Vec<Vec<Stamp>>,
}

impl SharedMemory {
    pub(super) fn new(bytes: usize, grain: u32, warps: usize) -> Self {
        let cells = bytes.div_ceil(grain as usize);
        Self {
            bytes: vec![0; bytes],
            grain: grain.ilog2(),
            writes: vec![Stamp::NEVER; cells],
            reads: vec![Vec::new(); warps],
        }
    }

    /// The offsets of `bytes` bytes at `address`, if they exist.
    #[inline]
    pub(super) fn span(
        &self,
        address: u64,
        bytes: usize,
        lane: usize,
    ) -> Result<Range<usize>, Fault> {
        let start = address.wrapping_sub(SHARED_BASE) as usize;
        if start.checked_add(bytes).is_none_or(|end| end > self.bytes.len()) {
            let (offset, size) = (start as isize, self.bytes.len());
            return Err(FaultKind::OutOfBounds
                .at(lane, format!("{bytes} B at offset {offset} of {size} B of shared memory")));
        }
        Ok(start..start + bytes)
    }

    fn cells(&self, span: &Range<usize>) -> Range<usize> {
        span.start >> self.grain..span.end.div_ceil(1 << self.grain)
    }

    #[inline]
    pub(super) fn read(
        &mut self,
        span: Range<usize>,
        by: Stamp,
        clocks: &Clocks,
    ) -> Result<&[u8], Fault> {
        let cells = self.cells(&span);
        let mut checked = None;
        for (cell, &write) in cells.clone().zip(&self.writes[cells.clone()]) {
            if checked.replace(write) == Some(write) {
                continue;
            } else if write.time <= clocks.origin() {
                return Err(by.fault(
                    FaultKind::Uninitialised,
                    cell << self.grain,
                    "which nothing has written",
                ));
            } else if !write.precedes(by, clocks) {
                return Err(by.conflict(write, cell << self.grain));
            }
        }
        let reads = &mut self.reads[usize::from(by.thread / 32)];
        reads.resize(self.writes.len(), Stamp::NEVER);
        reads[cells].fill(by);
        Ok(&self.bytes[span])
    }

    pub(super) fn write(
        &mut self,
        span: Range<usize>,
        data: &[u8],
        by: Stamp,
        clocks: &Clocks,
    ) -> Result<(), Fault> {
        // Compilers let several threads store one value to one place, which no order can spoil.
        let same_value = self.bytes[span.clone()] == *data;
        self.claim(&span, by, same_value, clocks)?;
        self.bytes[span].copy_from_slice(data);
        Ok(())
    }

    /// Checks that `by` may overwrite `span`, and records that it does.
    pub(super) fn claim(
        &mut self,
        span: &Range<usize>,
        by: Stamp,
        same_value: bool,
        clocks: &Clocks,
    ) -> Result<(), Fault> {
        let cells = self.cells(span);
        let harmless = |earlier: Stamp| same_value && earlier.access == Access::Write;
        for stamps in self.reads.iter().filter(|reads| !reads.is_empty()).chain([&self.writes]) {
            let mut earlier = cells.clone().zip(&stamps[cells.clone()]);
            if let Some((cell, &stamp)) =
                earlier.find(|&(_, &stamp)| !stamp.precedes(by, clocks) && !harmless(stamp))
            {
                return Err(by.conflict(stamp, cell << self.grain));
            }
        }
        self.writes[cells].fill(by);
        Ok(())
    }

    /// Completes a copy into a span that was claimed for it.
    pub(super) fn land(&mut self, span: Range<usize>, by: Stamp) -> &mut [u8] {
        let cells = self.cells(&span);
        self.writes[cells].fill(by);
        &mut self.bytes[span]
    }
}

/// The extra passes that one access of a warp takes because lanes want different words of one bank.
/// A pass serves 128 bytes, so wider accesses go by half or quarter warps.
pub(super) fn bank_conflicts(addresses: &Lanes<u64>, mask: u32, bytes: usize) -> u64 {
    let width = bytes.clamp(4, 16);
    let group = 128 / width;
    let in_group = |first: usize| {
        let members = mask & (u32::MAX >> (32 - group)) << first;
        let unit = |lane: usize| addresses[lane] >> width.ilog2();
        let bank = |unit: u64| unit as usize & (group - 1);
        if lanes(members).fold(0u32, |banks, lane| banks | 1 << bank(unit(lane))).count_ones()
            == members.count_ones()
        {
            return 0;
        }
        let mut wanted = [0; 32];
        for lane in lanes(members) {
            let is_first = lanes(members).find(|&other| unit(other) == unit(lane)) == Some(lane);
            wanted[bank(unit(lane))] += u64::from(is_first);
        }
        wanted.into_iter().max().unwrap_or(1) - 1
    };
    (0..32).step_by(group).map(in_group).sum()
}
