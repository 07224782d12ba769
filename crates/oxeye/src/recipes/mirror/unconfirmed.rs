//! Reads that the subscription has not caught up with yet.
//!
//! A read can see a write whose event has not arrived. If the server then loses that write, as in
//! a restore, the subscription has missed nothing and reports no gap. So what was read stays in
//! doubt until the subscription is confirmed after it, and is read again if that fails first.

use std::time::Instant;

use super::backlog::Backlog;
use crate::types::{Health, KeyOrder, State};

#[derive(Default)]
pub(super) struct UnconfirmedReads {
    /// What was read since the last review, and what before that moment.
    recent: Backlog,
    earlier: Option<(Backlog, Instant)>,
    /// The subscription's failures at the last review.
    failures: u64,
}

impl UnconfirmedReads {
    pub(super) fn failures(&self) -> u64 {
        self.failures
    }

    pub(super) fn add(&mut self, read: Backlog, order: KeyOrder) {
        self.recent.merge(Backlog { waiters: Vec::new(), ..read }, order);
    }

    /// Returns what has to be read again.
    pub(super) fn review(&mut self, health: &Health, now: Instant, order: KeyOrder) -> Backlog {
        if health.state != State::Live {
            return Backlog::default();
        }
        if std::mem::replace(&mut self.failures, health.failures) != health.failures {
            let mut all = std::mem::take(&mut self.recent);
            self.earlier.take().into_iter().for_each(|(read, _)| all.merge(read, order));
            return all;
        }
        self.earlier.take_if(|(_, until)| health.confirmed_at > Some(*until));
        if self.earlier.is_none() && !self.recent.is_empty() {
            self.earlier = Some((std::mem::take(&mut self.recent), now));
        }
        Backlog::default()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_read_is_repeated_only_if_a_failure_comes_before_the_next_confirmation() {
        let (start, order) = (Instant::now(), KeyOrder::Natural);
        let mut unconfirmed = UnconfirmedReads::default();
        let mut step = |key: &str, confirmed: u64, failures, now: u64| {
            let at = |seconds| start + Duration::from_secs(seconds);
            let (state, confirmed_at) = (State::Live, Some(at(confirmed)));
            unconfirmed.add(Backlog { keys: [key.into()].into(), ..Backlog::default() }, order);
            let health = Health { state, confirmed_at, failures, ..Health::default() };
            Vec::from_iter(unconfirmed.review(&health, at(now), order).keys)
        };
        assert!(step("a", 0, 0, 1).is_empty() && step("b", 2, 0, 3).is_empty());
        assert_eq!(step("c", 4, 1, 5), ["b", "c"]);
    }
}
