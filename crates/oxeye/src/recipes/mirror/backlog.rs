//! What has to be read from one shard to make its copy current.
//!
//! An event only says what to read. Events can lag behind reads, and repeat after a gap, so
//! applying them would take the copy back in time.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::types::{Key, KeyOrder};

/// Past this many changed keys, the whole shard is read instead.
const MOST_KEYS: usize = 1 << 18;

/// A caller who waits for reads. It goes on when the last clone is dropped.
pub(super) type Waiter = Arc<oneshot::Sender<()>>;

#[derive(Clone, Default)]
pub(super) struct Backlog {
    pub(super) everything: bool,
    pub(super) keys: BTreeSet<Key>,
    /// Any key from here on may have been deleted.
    pub(super) thinned_from: Option<Key>,
    pub(super) waiters: Vec<Waiter>,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        !self.everything && self.keys.is_empty() && self.thinned_from.is_none()
    }

    pub(super) fn add_everything(&mut self) {
        (self.everything, self.keys, self.thinned_from) = (true, BTreeSet::new(), None);
    }

    pub(super) fn add_key(&mut self, key: Key) {
        if self.keys.len() >= MOST_KEYS {
            self.add_everything();
        } else if !self.everything {
            self.keys.insert(key);
        }
    }

    /// A range's end is of no use: the event may stand for a wider range with the same start.
    pub(super) fn add_range(&mut self, start: Key, order: KeyOrder) {
        let is_lowest = |held: &Key| order.compare(&start, held).is_lt();
        if !self.everything && self.thinned_from.as_ref().is_none_or(is_lowest) {
            self.thinned_from = Some(start);
        }
    }

    pub(super) fn add_waiter(&mut self, waiter: Waiter) {
        if self.waiters.len() == self.waiters.capacity() {
            self.waiters.retain(|waiter| !waiter.is_closed());
        }
        self.waiters.push(waiter);
    }

    /// Takes back what a failed round was to read.
    pub(super) fn merge(&mut self, other: Self, order: KeyOrder) {
        if other.everything {
            self.add_everything();
        }
        other.keys.into_iter().for_each(|key| self.add_key(key));
        other.thinned_from.into_iter().for_each(|start| self.add_range(start, order));
        other.waiters.into_iter().for_each(|waiter| self.add_waiter(waiter));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_stays_bounded_and_keeps_the_lowest_start() {
        let mut backlog = Backlog::default();
        for start in ["/b/c", "/z", "/a/b"] {
            backlog.add_range(start.into(), KeyOrder::Hierarchical);
        }
        assert_eq!(backlog.thinned_from, Some("/z".into()));
        (0..MOST_KEYS + 2).for_each(|n| backlog.add_key(Key::from(&n.to_be_bytes())));
        assert!(backlog.everything && backlog.keys.is_empty());
    }
}
