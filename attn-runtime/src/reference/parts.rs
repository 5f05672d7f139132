//! Sharing a problem's rows among threads.
//!
//! The parts follow from the problem's size alone, and are joined in order, so the results have the
//! same bits on any number of cores.

use std::{array, panic, thread};

use super::row::Row;
use super::{Place, Problem, Solution, add_scaled};

/// The multiply-adds that are worth a thread.
const PART_WORK: usize = 1 << 22;
/// Twice the cores of a usual GPU host, since rows under a mask are uneven.
const MOST_PARTS: usize = 32;
/// The fewest rows of a part with gradients. Each such part has a dK and a dV of its own to fill and add.
const GRADIENT_ROWS: usize = 4;

impl Problem {
    /// Has `add` put each row into `N` solutions, which start empty.
    pub(super) fn sum_rows<const N: usize>(
        &self,
        add: impl Fn(&Row, &mut [Solution; N]) + Sync,
    ) -> [Solution; N] {
        let places: Vec<Place> = self.places().collect();
        let row_work = self.k.shape[1] * (self.k.shape[3] + self.v.shape[3]);
        let fewest_rows = if self.d_out.is_some() { GRADIENT_ROWS } else { 1 };
        let rows = PART_WORK.div_ceil(row_work.max(1)).max(places.len().div_ceil(MOST_PARTS));
        self.sum_in_parts(&places, rows.max(fewest_rows), add)
    }

    /// The same for `places`, with a thread for each `rows` of them.
    pub(super) fn sum_in_parts<const N: usize>(
        &self,
        places: &[Place],
        rows: usize,
        add: impl Fn(&Row, &mut [Solution; N]) + Sync,
    ) -> [Solution; N] {
        let solve = &|part: &[Place]| {
            let mut sums = array::from_fn(|_| self.empty(part.len()));
            for (row, &place) in part.iter().enumerate() {
                add(&Row::new(self, Place { row, ..place }), &mut sums);
            }
            sums
        };
        let (first, rest) = places.split_at(rows.min(places.len()));
        thread::scope(|scope| {
            let threads: Vec<_> = (rest.chunks(rows))
                .map(|part| (part, thread::Builder::new().spawn_scoped(scope, move || solve(part))))
                .collect();
            let mut sums = solve(first);
            for (part, thread) in threads {
                let later = match thread {
                    Ok(thread) => thread.join().unwrap_or_else(|why| panic::resume_unwind(why)),
                    // The system has no more threads to give.
                    Err(_) => solve(part),
                };
                sums.iter_mut().zip(later).for_each(|(sum, later)| sum.join(later));
            }
            sums
        })
    }

    /// The results of no row at all. `out` and `dq` have room for `rows`, and the rest is whole.
    fn empty(&self, rows: usize) -> Solution {
        let ([batches, _, heads, qk_dim], [.., kv_heads, v_dim]) = (self.q.shape, self.v.shape);
        let [queries, keys] = self.tokens_before(batches);
        let gradient = |len: usize| vec![0.0; if self.d_out.is_some() { len } else { 0 }];
        Solution {
            out: vec![0.0; rows * v_dim],
            lse: vec![0.0; queries * heads],
            max_logit: vec![f64::NEG_INFINITY; heads],
            dq: gradient(rows * qk_dim),
            dk: gradient(keys * kv_heads * qk_dim),
            dv: gradient(keys * kv_heads * v_dim),
            d_sinks: gradient(self.sinks.as_ref().map_or(0, Vec::len)),
            d_bias: gradient(self.bias.as_ref().map_or(0, |bias| bias.values.len())),
        }
    }
}

impl Solution {
    /// Takes in the results of the rows that follow its own.
    fn join(&mut self, later: Self) {
        let Self { out, lse, max_logit, dq, dk, dv, d_sinks, d_bias } = later;
        self.out.extend(out);
        self.dq.extend(dq);
        for (sums, terms) in [
            (&mut self.lse, lse),
            (&mut self.dk, dk),
            (&mut self.dv, dv),
            (&mut self.d_sinks, d_sinks),
            (&mut self.d_bias, d_bias),
        ] {
            add_scaled(sums, 0, 1.0, terms.into_iter());
        }
        self.max_logit.iter_mut().zip(max_logit).for_each(|(own, other)| *own = own.max(other));
    }
}
