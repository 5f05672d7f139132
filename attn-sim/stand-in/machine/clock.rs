//! Which accesses happen before which, as vector clocks with one entry for each warp.
//!
//! Lanes of one warp are not assumed to run in step: between them, too, order comes only from
//! synchronisation.

use super::{Lanes, lanes};

/// For each warp, the time up to which its accesses are ordered before some point.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct VectorClock([u32; 32]);

impl VectorClock {
    pub(super) fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(mine, theirs)| *mine = theirs.max(*mine));
    }
}

#[derive(Clone, Debug)]
struct WarpClock {
    now: u32,
    seen: VectorClock,
    /// For each lane, what it has seen of each other lane through a partial `bar.warp.sync`.
    seen_by_lane: Lanes<Lanes<u32>>,
    /// When the whole warp last met, as for a shuffle. That orders no write, but every earlier read
    /// has its value by then.
    met: u32,
}

#[derive(Debug)]
pub(crate) struct Clocks {
    warps: Vec<WarpClock>,
    /// Times up to this one belong to earlier blocks, which saves clearing what they left.
    origin: u32,
}

impl Clocks {
    pub(super) fn new(warps: usize) -> Self {
        let clock =
            WarpClock { now: 0, seen: VectorClock::default(), seen_by_lane: [[0; 32]; 32], met: 0 };
        Self { warps: vec![clock; warps], origin: 0 }
    }

    pub(super) fn begin_block(&mut self) {
        self.origin = self.warps.iter().map(|warp| warp.now).max().unwrap_or(0);
        for warp in &mut self.warps {
            (warp.now, warp.seen) = (self.origin + 1, VectorClock([self.origin; 32]));
        }
    }

    pub(super) fn origin(&self) -> u32 {
        self.origin
    }

    pub(super) fn now(&self, warp: usize) -> u32 {
        self.warps[warp].now
    }

    /// What `warp` has done and seen so far, for another to acquire.
    pub(crate) fn release(&mut self, warp: usize) -> VectorClock {
        let clock = &mut self.warps[warp];
        let mut published = clock.seen;
        published.0[warp] = clock.now;
        clock.now += 1;
        published
    }

    pub(crate) fn acquire(&mut self, warp: usize, published: &VectorClock) {
        self.warps[warp].seen.join(published);
    }

    pub(super) fn meet(&mut self, warp: usize) {
        let clock = &mut self.warps[warp];
        clock.met = clock.now;
        clock.now += 1;
    }

    /// `bar.warp.sync` among `members`.
    pub(super) fn sync_lanes(&mut self, warp: usize, members: u32, living: u32) {
        let clock = &mut self.warps[warp];
        if living & !members == 0 {
            clock.seen.0[warp] = clock.now;
        } else {
            let seen_of = |other: usize| match members >> other & 1 {
                1 => clock.now,
                _ => lanes(members).map(|lane| clock.seen_by_lane[lane][other]).max().unwrap_or(0),
            };
            let joined: Lanes<u32> = std::array::from_fn(seen_of);
            lanes(members).for_each(|lane| clock.seen_by_lane[lane] = joined);
        }
        clock.now += 1;
    }

    /// Whether what thread `earlier` did at `time` is ordered before what `thread` does now.
    #[inline]
    pub(super) fn orders(&self, earlier: usize, time: u32, was_read: bool, thread: usize) -> bool {
        let clock = &self.warps[thread / 32];
        time <= clock.seen.0[earlier / 32 % 32]
            || earlier / 32 == thread / 32
                && (earlier == thread
                    || time <= clock.seen_by_lane[thread % 32][earlier % 32]
                    || was_read && time <= clock.met)
    }
}
