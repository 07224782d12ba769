//! Tells a sequence's new keys from replays and from reused numbers. No clock, no I/O.
//!
//! The server's messages are only hints: it announces keys before they are stored, some that never
//! are, and old ones again on each new call. What is delivered comes from reading the records.

use crate::types::{Key, Version};

/// A stored key of the sequence.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) version: Version,
    pub(super) shard: i64,
}

impl Entry {
    /// Whether this record was created after `other`. Version ids decide within one millisecond,
    /// but an overwrite changes them too, and so does a split.
    fn is_younger_than(&self, other: &Self) -> bool {
        let (own, others) = (&self.version, &other.version);
        own.created_ms > others.created_ms
            || (self.shard == other.shard && own.modifications == 0 && own.id > others.id)
    }
}

/// What is to be delivered.
#[derive(Debug, PartialEq)]
pub(super) struct Step {
    pub(super) restarted: bool,
    pub(super) key: Key,
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    last: Option<Entry>,
}

impl Progress {
    /// The last key that was delivered.
    pub(super) fn last(&self) -> Option<&Key> {
        self.last.as_ref().map(|entry| &entry.key)
    }

    /// Judges the sequence's `highest` key, and the `floor` of the last delivered one, read after it.
    /// A younger record at or below that key means that numbers are being reused, even if the
    /// sequence has already passed it again.
    pub(super) fn advance(&mut self, highest: Option<Entry>, floor: Option<Entry>) -> Option<Step> {
        let reused =
            self.last.as_ref().and_then(|last| floor.filter(|floor| floor.is_younger_than(last)));
        let restarted = reused.is_some();
        let entry = match (reused, &self.last) {
            (Some(floor), _) => {
                highest.filter(|highest| highest.is_younger_than(&floor)).unwrap_or(floor)
            }
            (None, Some(last)) => highest.filter(|highest| highest.key > last.key)?,
            (None, None) => highest?,
        };
        Some(Step { restarted, key: self.last.insert(entry).key.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(number: u8, id: i64) -> Option<Entry> {
        let version = Version::from_wire(oxeye_proto::messages::Version {
            version_id: id,
            ..Default::default()
        });
        Some(Entry { key: Key::from(&[number]), version, shard: 0 })
    }

    fn at_three() -> Progress {
        let mut progress = Progress::default();
        assert_eq!(progress.advance(entry(3, 30), None), step(false, 3));
        progress
    }

    fn step(restarted: bool, number: u8) -> Option<Step> {
        Some(Step { restarted, key: Key::from(&[number]) })
    }

    #[test]
    fn replays_and_deletes_deliver_nothing() {
        let mut progress = at_three();
        assert_eq!(progress.advance(entry(3, 30), entry(3, 30)), None);
        assert_eq!(progress.advance(entry(2, 20), entry(2, 20)), None);
        assert_eq!(progress.advance(None, None), None);
        assert_eq!(progress.advance(entry(4, 40), None), step(false, 4));
    }

    #[test]
    fn a_reused_number_is_a_restart_whether_lower_equal_or_passed() {
        assert_eq!(at_three().advance(entry(1, 31), entry(1, 31)), step(true, 1));
        assert_eq!(at_three().advance(entry(3, 33), entry(3, 33)), step(true, 3));
        assert_eq!(at_three().advance(entry(5, 35), entry(3, 33)), step(true, 5));
        assert_eq!(at_three().advance(entry(3, 30), entry(1, 31)), step(true, 1));
    }

    #[test]
    fn an_overwrite_or_a_split_is_no_restart() {
        let mut overwritten = entry(3, 31);
        overwritten.as_mut().unwrap().version.modifications = 1;
        assert_eq!(at_three().advance(overwritten.clone(), overwritten), None);
        let in_child = entry(3, 31).map(|entry| Entry { shard: 5, ..entry });
        assert_eq!(at_three().advance(in_child.clone(), in_child), None);
    }
}
