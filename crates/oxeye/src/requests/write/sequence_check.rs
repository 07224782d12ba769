//! Remembers which sequences of a shard are known to take a put.
//!
//! A sequence put is malformed if the sequence's highest key has more numbers than the put has
//! deltas, or a piece that is no number. The server then rejects the whole batch, and v0.17.1 may
//! not start again. So the highest key is read before the first put with each prefix and number of
//! deltas, and again when a write of this client's may have changed it. What remains is a race with
//! other clients' writes, which the protocol has no condition to rule out.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;
use oxeye_proto::messages::{GetRequest, KeyComparisonType};
use oxeye_proto::sequence::{self, Malformed};

use crate::types::{Key, Result};

/// Past this many prefixes the memory starts afresh.
const CAPACITY: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Checked {
    sequences: HashMap<Key, Sequence>,
    lengths: BTreeSet<usize>,
}

struct Sequence {
    deltas: usize,
    /// The keys from this one up are well formed, and it hides any that are not. There is none if
    /// all are well formed.
    cover: Option<Key>,
    may_be_uncovered: bool,
}

impl Checked {
    pub(super) fn covers(&self, prefix: &Key, deltas: usize) -> bool {
        self.sequences.get(prefix).is_some_and(|it| it.deltas == deltas && !it.may_be_uncovered)
    }

    /// The reads of a check: for the highest key, and for the one below a cover. Without the second,
    /// a queue would need a check each time that it is emptied.
    pub(super) fn reads(&self, prefix: &Key) -> Vec<GetRequest> {
        let cover = self.sequences.get(prefix).and_then(|it| it.cover.clone());
        let comparison_type = KeyComparisonType::Lower.into();
        let below = |key| GetRequest { key, comparison_type, ..GetRequest::default() };
        let bounds = [Some(sequence::upper_bound(prefix).into()), cover.map(Bytes::from)];
        bounds.into_iter().flatten().map(below).collect()
    }

    /// Judges a put by the keys that the [`reads`](Self::reads) have `found`.
    pub(super) fn check(
        &mut self,
        prefix: Key,
        deltas: &[u64],
        found: &[Option<Bytes>],
    ) -> Result<(), Malformed> {
        let take = |key: &Option<Bytes>| sequence::next(&prefix, key.as_deref(), deltas);
        take(&found[0])?;
        let is_same = self.sequences.get(&prefix).is_some_and(|it| it.deltas == deltas.len());
        let lowest = found.get(1).filter(|key| is_same && take(key).is_ok()).unwrap_or(&found[0]);
        let cover = lowest.as_ref().filter(|key| key.starts_with(&prefix)).map(Key::from);
        if self.sequences.len() >= CAPACITY {
            self.clear();
        }
        self.lengths.insert(prefix.len());
        let sequence = Sequence { deltas: deltas.len(), cover, may_be_uncovered: false };
        self.sequences.insert(prefix, sequence);
        Ok(())
    }

    pub(super) fn note_delete(&mut self, key: &[u8]) {
        for &length in self.lengths.range(..=key.len()) {
            if let Some(sequence) = self.sequences.get_mut(&key[..length]) {
                sequence.may_be_uncovered |= sequence.cover.as_ref().is_some_and(|it| it == key);
            }
        }
    }

    pub(super) fn note_range_delete(&mut self) {
        self.sequences.values_mut().for_each(|it| it.may_be_uncovered = it.cover.is_some());
    }

    /// Forgets the sequences whose highest key a put of one of `keys` could become. A sequence put
    /// has its prefix here, and `-` and digits follow.
    pub(super) fn note_puts<'a>(&mut self, keys: impl IntoIterator<Item = &'a [u8]>) {
        if self.sequences.is_empty() {
            return;
        }
        for key in keys {
            // With a greater byte after the prefix, the key sorts above the whole sequence.
            for &length in self.lengths.range(..key.len()).filter(|&&at| key[at] <= b'-') {
                self.sequences.remove(&key[..length]);
            }
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_put_inside_a_sequence_makes_it_unchecked() {
        let (mut checked, prefix) = (Checked::default(), Key::from("q"));
        checked.check(prefix.clone(), &[1], &[None]).unwrap();
        assert!(checked.covers(&prefix, 1) && !checked.covers(&prefix, 2));
        checked.note_puts(["q", "queue", "r-1", "q/a"].map(str::as_bytes));
        assert!(checked.covers(&prefix, 1));
        checked.note_puts([&b"q-1-2"[..]]);
        assert!(!checked.covers(&prefix, 1));
    }
}
