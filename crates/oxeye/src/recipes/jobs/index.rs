//! What a worker knows of the front of its queue, in memory that does not grow with the backlog.
//!
//! Below the frontier, every job that can be taken is a candidate or will be after an event that is
//! on its way. A candidate that is none after all costs one read. Times are the server's.

use std::collections::BTreeSet;

use super::format::Phase;

const MOST_CANDIDATES: usize = 1024;
const MOST_DELAYED: usize = 4096;
/// The frontier once the queue has been read to its end.
pub(super) const END: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Index {
    candidates: BTreeSet<u64>,
    held: BTreeSet<u64>,
    /// The delayed jobs that are due first, by time and number.
    delayed: BTreeSet<(u64, u64)>,
    /// When the first of the other delayed jobs is due.
    horizon: Option<u64>,
    frontier: u64,
    /// Where a read began that has not ended.
    reading: Option<u64>,
    /// The highest number that has been seen.
    pub(super) highest: u64,
}

impl Index {
    /// Takes in an event. A delete has no phase.
    pub(super) fn note(&mut self, number: u64, phase: Option<Phase>) {
        self.candidates.remove(&number);
        self.held.remove(&number);
        match phase {
            Some(Phase::Open) => self.offer(number),
            Some(Phase::Held) => self.hold(number),
            Some(Phase::Closed) => {}
            None => return,
        }
        self.see(number);
    }

    pub(super) fn see(&mut self, number: u64) {
        self.highest = self.highest.max(number);
    }

    pub(super) fn offer(&mut self, number: u64) {
        if number < self.frontier {
            self.candidates.insert(number);
        }
        if self.candidates.len() > MOST_CANDIDATES {
            self.retreat(*self.candidates.last().expect("there are many"));
        }
    }

    pub(super) fn hold(&mut self, number: u64) {
        if number < self.frontier {
            self.held.insert(number);
        }
    }

    pub(super) fn delay(&mut self, number: u64, due: u64) {
        self.delayed.insert((due, number));
        if self.delayed.len() > MOST_DELAYED {
            let (due, _) = self.delayed.pop_last().expect("there are many");
            self.horizon = Some(self.horizon.map_or(due, |horizon| horizon.min(due)));
        }
    }

    /// Has the held jobs read again, since one's worker may be gone.
    pub(super) fn doubt_holders(&mut self) {
        if let Some(&first) = self.held.first() {
            self.retreat(first);
        }
    }

    /// Has everything read again.
    pub(super) fn forget(&mut self) {
        *self = Self { highest: self.highest, ..Self::default() };
    }

    fn retreat(&mut self, frontier: u64) {
        self.frontier = self.frontier.min(frontier);
        self.candidates.split_off(&self.frontier);
        self.held.split_off(&self.frontier);
    }

    /// Where to read on from, if there are fewer than `wanted` candidates at `now`. Until
    /// [`has_read`](Self::has_read), events count wherever they are, so that none slips by.
    pub(super) fn next_read(&mut self, wanted: usize, now: u64) -> Option<u64> {
        if let Some(abandoned) = self.reading.take() {
            self.retreat(abandoned);
        }
        if self.horizon.is_some_and(|horizon| horizon <= now) {
            self.forget();
        }
        while let Some(&(_, number)) = self.delayed.first().filter(|(due, _)| *due <= now) {
            self.delayed.pop_first();
            self.offer(number);
        }
        if self.candidates.len() < wanted && self.frontier != END {
            self.reading = Some(std::mem::replace(&mut self.frontier, END));
        }
        self.reading
    }

    /// The read has covered the numbers up to but not including `end`.
    pub(super) fn has_read(&mut self, end: u64) {
        self.reading = None;
        self.retreat(end);
    }

    pub(super) fn len(&self) -> usize {
        self.candidates.len()
    }

    /// Takes out the candidate that has `rank` older ones.
    pub(super) fn pick(&mut self, rank: usize) -> Option<u64> {
        let number = *self.candidates.iter().nth(rank)?;
        self.candidates.take(&number)
    }

    pub(super) fn next_due(&self) -> Option<u64> {
        self.delayed.first().map(|(due, _)| *due).into_iter().chain(self.horizon).min()
    }

    /// Whether it knows of no job at all.
    pub(super) fn is_drained(&self) -> bool {
        self.candidates.is_empty() && self.held.is_empty() && self.next_due().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_jobs_moves_the_frontier_back_and_fills_no_memory() {
        let mut index = Index::default();
        assert_eq!(index.next_read(1, 0), Some(0));
        index.has_read(END);
        (1..100_000).for_each(|number| index.note(number, Some(Phase::Open)));
        assert_eq!(index.len(), MOST_CANDIDATES);
        assert!(std::iter::from_fn(|| index.pick(0)).eq(1..=MOST_CANDIDATES as u64));
        assert_eq!(index.next_read(1, 0), Some(MOST_CANDIDATES as u64 + 1));
    }

    #[test]
    fn an_event_during_a_read_counts_and_an_abandoned_read_is_made_again() {
        let mut index = Index::default();
        index.next_read(1, 0);
        index.note(5, Some(Phase::Open));
        index.note(50, Some(Phase::Open));
        index.has_read(10);
        assert_eq!((index.pick(0), index.pick(0)), (Some(5), None));
        assert_eq!([index.next_read(1, 0), index.next_read(1, 0)], [Some(10); 2]);
    }

    #[test]
    fn delayed_jobs_that_were_not_kept_are_read_again_when_the_first_is_due() {
        let (mut index, kept) = (Index::default(), MOST_DELAYED as u64);
        index.next_read(1, 0);
        (1..10_000).for_each(|number| index.delay(number, 20_000 - number));
        index.has_read(END);
        assert_eq!((index.next_read(1, 10_000), index.next_due()), (None, Some(10_001)));
        assert_eq!((index.next_read(1, 10_001), index.pick(0)), (None, Some(9999)));
        assert_eq!(index.next_read(1, 10_001 + kept), Some(0));
    }
}
