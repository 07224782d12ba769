//! The mirror's working copy: what each shard holds, and which record stands for each key.

use std::collections::BTreeMap;

use super::Snapshot;
use crate::types::{Key, KeyOrder, Record};

/// What a record counts towards the limit on bytes, besides its key and value.
const OVERHEAD: usize = 200;

pub(super) fn weight(record: &Record) -> usize {
    OVERHEAD + record.key.len() + record.value.len()
}

pub(super) struct Replica {
    shown: Snapshot,
    /// Under different partition keys, several shards can hold one key. These are the records of
    /// such keys that were not written last.
    hidden: BTreeMap<Key, Vec<Record>>,
    /// How many records each shard holds.
    counts: BTreeMap<i64, usize>,
    bytes: usize,
}

impl Replica {
    pub(super) fn new(order: KeyOrder) -> Self {
        Self {
            shown: Snapshot::new(order),
            hidden: BTreeMap::new(),
            counts: BTreeMap::new(),
            bytes: 0,
        }
    }

    pub(super) fn shown(&self) -> &Snapshot {
        &self.shown
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The keys that `shard` holds from `start` on, in no particular order.
    pub(super) fn keys(&self, shard: i64, start: &Key) -> impl Iterator<Item = &Key> {
        let order = self.shown.order();
        let hidden = self.hidden.values().flatten();
        let hidden = hidden.filter(move |record| order.compare(&record.key, start).is_ge());
        let records = self.shown.range(start, "").chain(hidden);
        // The first read of each shard must not walk through the records of all others.
        let count = self.counts.get(&shard).copied().unwrap_or(0);
        records.filter(move |record| record.shard == shard).take(count).map(|record| &record.key)
    }

    /// Takes `record` in the place of what its shard, or one of that shard's `ancestors`, held.
    pub(super) fn put(&mut self, record: Record, ancestors: &[i64]) {
        if self.shown.get(&record.key) != Some(&record) {
            let (key, shard) = (record.key.clone(), record.shard);
            self.replace(&key, |held| held == shard || ancestors.contains(&held), Some(record));
        }
    }

    pub(super) fn remove(&mut self, key: &Key, shard: i64) {
        self.replace(key, |held| held == shard, None);
    }

    fn replace(&mut self, key: &Key, goes: impl Fn(i64) -> bool, new: Option<Record>) {
        let mut copies = self.hidden.remove(key).unwrap_or_default();
        copies.extend(self.shown.get(key).cloned());
        for old in copies.extract_if(.., |copy| goes(copy.shard)) {
            self.bytes -= weight(&old);
            self.counts.entry(old.shard).and_modify(|count| *count -= 1);
        }
        if let Some(new) = new {
            self.bytes += weight(&new);
            *self.counts.entry(new.shard).or_default() += 1;
            copies.push(new);
        }
        copies.sort_by_key(|copy| (copy.version.modified_ms, copy.shard));
        match copies.pop() {
            Some(latest) => self.shown.insert(latest),
            None => self.shown.remove(key),
        };
        if !copies.is_empty() {
            self.hidden.insert(key.clone(), copies);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::snapshot::tests::record;
    use super::*;

    #[test]
    fn of_several_shards_records_with_one_key_the_latest_shows() {
        let (mut replica, key) = (Replica::new(KeyOrder::Hierarchical), Key::from("k"));
        let shown = |replica: &Replica| replica.shown().get("k").map(|record| record.shard);
        replica.put(record("k", 0, 20), &[]);
        replica.put(record("k", 1, 10), &[]);
        assert_eq!((shown(&replica), replica.keys(1, &key).count()), (Some(0), 1));
        replica.put(record("k", 2, 10), &[1]);
        assert_eq!(replica.bytes(), 2 * weight(&record("k", 0, 0)));
        replica.remove(&key, 0);
        assert_eq!(shown(&replica), Some(2));
        replica.remove(&key, 2);
        assert_eq!((shown(&replica), replica.bytes()), (None, 0));
    }
}
