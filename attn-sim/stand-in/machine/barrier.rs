//! A block's sixteen numbered barriers.

use super::block::BlockState;
use super::clock::VectorClock;

/// How `bar.red` combines its predicates.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reduction {
    Count,
    All,
    Any,
}

/// The threads that reached a barrier, and how many of them with a true predicate.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Votes {
    pub(super) threads: u32,
    pub(super) ayes: u32,
}

impl Votes {
    pub(super) fn reduce(self, reduction: Reduction) -> u32 {
        match reduction {
            Reduction::Count => self.ayes,
            Reduction::All => (self.ayes == self.threads).into(),
            Reduction::Any => (self.ayes > 0).into(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Barrier {
    /// A barrier counts whole warps, however many of their threads have exited.
    pub(super) warps: u32,
    /// How many threads it waits for, if not the whole block.
    pub(super) expected: Option<u32>,
    /// The warps that have arrived and wait.
    waiting: u32,
    votes: Votes,
    clock: VectorClock,
}

impl BlockState<'_> {
    /// A whole warp reaches barrier `id`. With `votes` it waits there, until `released` says otherwise.
    pub(super) fn arrive(
        &mut self,
        warp: usize,
        id: u32,
        threads: Option<u32>,
        votes: Option<Votes>,
    ) -> Result<(), String> {
        let barrier =
            self.barriers.get_mut(id as usize).ok_or(format!("there is no barrier {id}"))?;
        if let Some(threads) =
            threads.filter(|threads| *threads == 0 || !threads.is_multiple_of(32))
        {
            return Err(format!(
                "a barrier's thread count is {threads}, and must be a multiple of 32"
            ));
        }
        let whole_block = self.released.len() as u32 * 32;
        let (ours, theirs) =
            (threads.unwrap_or(whole_block), barrier.expected.unwrap_or(whole_block));
        if barrier.warps > 0 && ours != theirs {
            return Err(format!(
                "it tells barrier {id} to expect {ours} threads, and another warp said {theirs}"
            ));
        }
        barrier.expected = threads;
        barrier.warps += 1;
        barrier.clock.join(&self.clocks.release(warp));
        if let Some(votes) = votes {
            barrier.waiting |= 1 << warp;
            barrier.votes = Votes {
                threads: barrier.votes.threads + votes.threads,
                ayes: barrier.votes.ayes + votes.ayes,
            };
        }
        self.open_if_full(id as usize);
        Ok(())
    }

    /// A barrier for the whole block does not wait for a warp that has exited.
    pub(super) fn retire_warp(&mut self, warp: usize) {
        self.living_warps -= 1;
        self.retired.join(&self.clocks.release(warp));
        (0..self.barriers.len()).for_each(|id| self.open_if_full(id));
    }

    fn open_if_full(&mut self, id: usize) {
        let Barrier { warps, expected, waiting, votes, mut clock } = self.barriers[id];
        if warps == 0 || warps < expected.map_or(self.living_warps, |threads| threads / 32) {
            return;
        }
        if expected.is_none() {
            clock.join(&self.retired);
        }
        for warp in super::lanes(waiting) {
            self.clocks.acquire(warp, &clock);
            self.released[warp] = Some(votes);
        }
        self.barriers[id] = Barrier::default();
    }
}
