//! Checking that a call's buffers are aligned, and that nothing overlaps what it writes.

use std::ops::Range;

use attn_spec::function::MOST_INPUTS;

use super::{Array, Operand, Role};
use crate::Result;
use crate::error::require;

/// Every tensor of a backward call, `k_rope`, a bias and its gradient, two masks, and every input and array.
const MOST: usize = 13 + MOST_INPUTS + Role::ALL.len();

/// The memory of the arguments so far.
pub(super) struct Extents {
    all: [Option<Extent>; MOST],
    count: usize,
}

struct Extent {
    name: &'static str,
    bytes: Range<u64>,
    is_written: bool,
}

impl Default for Extents {
    fn default() -> Self {
        Self { all: [const { None }; MOST], count: 0 }
    }
}

impl Extents {
    pub(super) fn add_tensor(
        &mut self,
        name: &'static str,
        operand: &Operand,
        is_written: bool,
    ) -> Result<()> {
        self.add(name, operand.bytes(), operand.dtype.bytes().into(), is_written)
    }

    pub(super) fn add_array(
        &mut self,
        role: Role,
        Array { address, len }: Array,
        is_written: bool,
    ) -> Result<()> {
        let bytes = (len as u64).saturating_mul(role.element().bytes() as u64);
        let alignment = role.element().alignment();
        self.add(role.name(), address..address.saturating_add(bytes), alignment, is_written)
    }

    /// `count` elements of `element` bytes each, which are only read.
    pub(super) fn add_read(
        &mut self,
        name: &'static str,
        address: u64,
        count: u64,
        element: u64,
    ) -> Result<()> {
        self.add(name, address..address.saturating_add(count * element), element, false)
    }

    pub(super) fn add_floats(
        &mut self,
        name: &'static str,
        address: u64,
        count: u64,
        is_written: bool,
    ) -> Result<()> {
        self.add(name, address..address.saturating_add(count.saturating_mul(4)), 4, is_written)
    }

    /// `alignment` is a power of two.
    fn add(
        &mut self,
        name: &'static str,
        bytes: Range<u64>,
        alignment: u64,
        is_written: bool,
    ) -> Result<()> {
        let Range { start, end } = bytes;
        require!(
            start == end || start & (alignment - 1) == 0,
            "{name} at {start:#x} is not aligned to {alignment} B"
        );
        for other in self.all[..self.count].iter().flatten() {
            if start.max(other.bytes.start) < end.min(other.bytes.end) {
                let [written, other_name] =
                    if other.is_written { [other.name, name] } else { [name, other.name] };
                require!(
                    !other.is_written && !is_written,
                    "{written} overlaps {other_name}; give it memory of its own"
                );
            }
        }
        self.all[self.count] = Some(Extent { name, bytes, is_written });
        self.count += 1;
        Ok(())
    }
}
