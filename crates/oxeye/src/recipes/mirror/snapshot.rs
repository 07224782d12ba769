//! A sorted table whose copies share every part that has not changed.

use std::cmp::Ordering;
use std::sync::Arc;

use super::Change;
use crate::types::{KeyOrder, Record, impl_debug};

/// The most records in a chunk. A change copies one chunk and the list of chunks.
const CHUNK: usize = 256;

/// A [`Mirror`](super::Mirror)'s records at one moment, in the namespace's key order.
///
/// It never changes. Taking or cloning one copies nothing, and it shares with the mirror the
/// records that have not changed since.
#[derive(Clone)]
pub struct Snapshot {
    order: KeyOrder,
    /// No chunk is empty.
    chunks: Arc<Vec<Arc<Vec<Record>>>>,
    len: usize,
}

/// A record's chunk and its index there, or the place just past the last chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place(usize, usize);

impl Snapshot {
    /// The record with this key.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<&Record> {
        self.at(self.seek(key.as_ref())).filter(|record| record.key == key)
    }

    /// All records.
    pub fn iter(&self) -> Records<'_> {
        self.range("", "")
    }

    /// The records from `start` up to but not including `end`. An empty bound is open.
    pub fn range(&self, start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> Records<'_> {
        let end = match end.as_ref() {
            [] => Place(self.chunks.len(), 0),
            end => self.seek(end),
        };
        Records { snapshot: self, next: self.seek(start.as_ref()), end }
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn new(order: KeyOrder) -> Self {
        Self { order, chunks: Arc::default(), len: 0 }
    }

    pub(super) fn order(&self) -> KeyOrder {
        self.order
    }

    /// Whether neither has changed since one was cloned from the other.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.chunks, &other.chunks)
    }

    /// Returns the record that had the key.
    pub(super) fn insert(&mut self, record: Record) -> Option<Record> {
        let Place(mut index, mut at) = self.seek(&record.key);
        let chunks = Arc::make_mut(&mut self.chunks);
        if index == chunks.len() {
            match chunks.last().filter(|last| last.len() < CHUNK) {
                Some(last) => (index, at) = (index - 1, last.len()),
                None => chunks.push(Arc::default()),
            }
        }
        let chunk = Arc::make_mut(&mut chunks[index]);
        if let Some(held) = chunk.get_mut(at).filter(|held| held.key == record.key) {
            return Some(std::mem::replace(held, record));
        }
        if chunk.len() == chunk.capacity() {
            // Doubling would leave a quarter of the memory unused.
            chunk.reserve_exact(CHUNK / 16);
        }
        chunk.insert(at, record);
        if chunk.len() > CHUNK {
            let upper = chunk.split_off(CHUNK / 2);
            chunk.shrink_to_fit();
            chunks.insert(index + 1, Arc::new(upper));
        }
        self.len += 1;
        None
    }

    pub(super) fn remove(&mut self, key: &[u8]) -> Option<Record> {
        let place @ Place(index, at) = self.seek(key);
        self.at(place).filter(|record| record.key == key)?;
        let chunks = Arc::make_mut(&mut self.chunks);
        let chunk = Arc::make_mut(&mut chunks[index]);
        let record = chunk.remove(at);
        if chunk.len() < chunk.capacity() / 2 {
            chunk.shrink_to_fit();
        }
        let left = chunk.len();
        if left == 0 {
            chunks.remove(index);
        } else if index > 0 && chunks[index - 1].len() + left <= CHUNK / 2 {
            let small = Arc::unwrap_or_clone(chunks.remove(index));
            Arc::make_mut(&mut chunks[index - 1]).extend(small);
        }
        self.len -= 1;
        Some(record)
    }

    /// The place of the first record at or above `key`.
    fn seek(&self, key: &[u8]) -> Place {
        let is_below = |record: &Record| self.order.compare(&record.key, key).is_lt();
        let index = self.chunks.partition_point(|chunk| chunk.last().is_some_and(is_below));
        Place(index, self.chunks.get(index).map_or(0, |chunk| chunk.partition_point(is_below)))
    }

    fn at(&self, Place(index, at): Place) -> Option<&Record> {
        self.chunks.get(index)?.get(at)
    }

    fn step(&self, place: &mut Place) -> Option<&Record> {
        let (record, Place(index, at)) = (self.at(*place)?, *place);
        let is_last = at + 1 == self.chunks[index].len();
        *place = if is_last { Place(index + 1, 0) } else { Place(index, at + 1) };
        Some(record)
    }
}

impl_debug!(Snapshot, it => len: it.len);

impl<'a> IntoIterator for &'a Snapshot {
    type Item = &'a Record;
    type IntoIter = Records<'a>;

    fn into_iter(self) -> Records<'a> {
        self.iter()
    }
}

/// An iterator over records of a [`Snapshot`], in the namespace's key order.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    snapshot: &'a Snapshot,
    next: Place,
    end: Place,
}

impl<'a> Iterator for Records<'a> {
    type Item = &'a Record;

    fn next(&mut self) -> Option<&'a Record> {
        if self.next < self.end { self.snapshot.step(&mut self.next) } else { None }
    }
}

/// The changes that turn one snapshot into another. Chunks that they share are skipped.
pub(super) struct Difference {
    old: (Snapshot, Place),
    new: (Snapshot, Place),
}

impl Difference {
    pub(super) fn new(old: Snapshot, new: Snapshot) -> Self {
        Self { old: (old, Place::default()), new: (new, Place::default()) }
    }
}

impl Iterator for Difference {
    type Item = Change;

    fn next(&mut self) -> Option<Change> {
        let Self { old: (old, in_old), new: (new, in_new) } = self;
        loop {
            if let (Some(a), Some(b)) = (old.chunks.get(in_old.0), new.chunks.get(in_new.0))
                && Arc::ptr_eq(a, b)
            {
                (*in_old, *in_new) = (Place(in_old.0 + 1, 0), Place(in_new.0 + 1, 0));
                continue;
            }
            let first = match (old.at(*in_old), new.at(*in_new)) {
                (Some(a), Some(b)) if a.key == b.key => Ordering::Equal,
                (Some(a), Some(b)) => new.order.compare(&a.key, &b.key),
                (Some(_), None) => Ordering::Less,
                (None, _) => Ordering::Greater,
            };
            match first {
                Ordering::Less => return old.step(in_old).cloned().map(Change::Delete),
                Ordering::Greater => return new.step(in_new).cloned().map(Change::Put),
                Ordering::Equal => {
                    let (a, b) = (old.step(in_old)?, new.step(in_new)?);
                    // A record that a split has only moved to another shard has not changed.
                    if a.version != b.version || a.value != b.value {
                        return Some(Change::Put(b.clone()));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::types::{Key, Version};

    pub(in super::super) fn record(key: &str, shard: i64, written: u64) -> Record {
        let version = Version { modified_ms: written, ..Version::from_wire(Default::default()) };
        Record { key: key.into(), value: "v".into(), version, shard, index_key: None }
    }

    #[test]
    fn a_snapshot_and_its_differences_agree_with_a_plain_map() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut table, mut model) = (Snapshot::new(KeyOrder::Natural), BTreeMap::new());
        let mut follower: BTreeMap<Key, Record> = BTreeMap::new();
        for round in 0..60 {
            let (before, was) = (table.clone(), model.clone());
            // The table grows to many chunks, and shrinks to almost nothing.
            let puts = if round < 30 { 0.9 } else { 0.02 };
            for _ in 0..rng.usize(..1000) {
                let new = record(&rng.u32(..3000).to_string(), 0, round);
                if rng.f64() < puts {
                    assert_eq!(table.insert(new.clone()), model.insert(new.key.clone(), new));
                } else {
                    assert_eq!(table.remove(&new.key), model.remove(&new.key));
                }
            }
            assert!(before.iter().eq(was.values()) && table.iter().eq(model.values()));
            assert_eq!((table.len(), table.get("77")), (model.len(), model.get(&b"77"[..])));
            let inside = model.range(Key::from("15")..Key::from("27")).map(|(_, record)| record);
            assert!(table.range("15", "27").eq(inside));
            assert_eq!(table.range("27", "15").count(), 0);
            for change in Difference::new(before, table.clone()) {
                match change {
                    Change::Put(new) => {
                        assert_ne!(follower.insert(new.key.clone(), new.clone()), Some(new));
                    }
                    Change::Delete(old) => assert_eq!(follower.remove(&old.key), Some(old)),
                }
            }
            assert_eq!(follower, model);
        }
    }
}
