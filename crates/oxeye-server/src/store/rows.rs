//! A cache of the tables' small rows.
//!
//! A lookup in a table costs several times as much as the rest of a get or a put, and a block
//! is mostly rows that nobody wants. Here rows lie packed in buckets of a fixed size, so the cache
//! never allocates, and a hit touches two or three cache lines.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::Entry;
use super::erased::Erased;
use crate::lock;

const BUCKET_BYTES: usize = 3900;
const SLOTS: usize = 64;
/// For a larger row, reading its block is cheap by comparison.
const LARGEST_ROW: usize = BUCKET_BYTES / 4;
/// A full bucket takes one new row in this many. Making room costs half as much as a miss, and a row
/// that is wanted often still gets in.
const ADMISSION: u32 = 8;
/// A row starts with its key's length.
const KEY_LENGTH: usize = size_of::<u16>();

/// Rows of the tables, for the snapshots of one edition. Each checkpoint begins a new edition, and
/// older snapshots then read past the cache.
pub(super) struct RowCache {
    buckets: Box<[Mutex<Option<Box<Bucket>>>]>,
    edition: AtomicU64,
    seed: u64,
}

/// Rows from oldest to newest, each with a byte of its key's hash and where it ends.
#[repr(C)]
struct Bucket {
    count: usize,
    /// How many new rows have found it full.
    crowded: u32,
    tags: [u8; SLOTS],
    ends: [u16; SLOTS],
    bytes: [u8; BUCKET_BYTES],
}

impl RowCache {
    pub(super) fn new(bytes: usize) -> Self {
        let buckets = (0..bytes.div_ceil(size_of::<Bucket>())).map(|_| Mutex::default()).collect();
        Self { buckets, edition: AtomicU64::new(0), seed: RandomState::new().hash_one(bytes) }
    }

    pub(super) fn edition(&self) -> u64 {
        self.edition.load(Ordering::SeqCst)
    }

    /// What `read` makes of the cached value of `key`. On a miss, `read` comes back unused.
    pub(super) fn get<T, F: FnOnce(&[u8]) -> T>(
        &self,
        edition: u64,
        key: &[u8],
        read: F,
    ) -> Result<T, F> {
        let (bucket, tag) = self.place(key);
        let bucket = lock(&self.buckets[bucket as usize]);
        let bucket = bucket.as_ref().filter(|_| edition == self.edition());
        match bucket.and_then(|bucket| Some(bucket.row(bucket.find(tag, key)?).1)) {
            Some(value) => Ok(read(value)),
            None => Err(read),
        }
    }

    /// Remembers a row that was read from the table.
    pub(super) fn offer(&self, edition: u64, key: &[u8], value: &[u8]) {
        let (bucket, tag) = self.place(key);
        let mut bucket = lock(&self.buckets[bucket as usize]);
        if edition == self.edition() {
            bucket.get_or_insert_with(Bucket::empty).set(tag, key, Some(value));
        }
    }

    /// Shuts out the readers of earlier editions. Those of the new one must find the keys that
    /// are about to be updated among their moving changes, until all of them are.
    pub(super) fn next_edition(&self) -> u64 {
        self.edition.fetch_add(1, Ordering::SeqCst) + 1
    }

    /// Drops the rows that a checkpoint is erasing.
    pub(super) fn erase(&self, erased: &Erased) {
        if erased.is_empty() {
            return;
        }
        for bucket in &self.buckets {
            let Some(bucket) = &mut *lock(bucket) else { continue };
            for slot in (0..bucket.count).rev() {
                if erased.covers(bucket.row(slot).0) {
                    bucket.remove(slot);
                }
            }
        }
    }

    /// Takes in the changes that a checkpoint is moving into a table, a bucket at a time.
    pub(super) fn update<'a>(&self, changes: impl IntoIterator<Item = &'a Entry>) {
        let place = |change: &'a Entry| {
            let (bucket, tag) = self.place(change.key());
            (bucket, tag, change)
        };
        let mut changes: Vec<_> = changes.into_iter().map(place).collect();
        changes.sort_unstable_by_key(|(bucket, ..)| *bucket);
        for group in changes.chunk_by(|a, b| a.0 == b.0) {
            let mut bucket = lock(&self.buckets[group[0].0 as usize]);
            let bucket = bucket.get_or_insert_with(Bucket::empty);
            for &(_, tag, change) in group {
                bucket.set(tag, change.key(), change.value());
            }
        }
    }

    /// A key's bucket and tag.
    fn place(&self, key: &[u8]) -> (u32, u8) {
        let hash = xxh3_64_with_seed(key, self.seed);
        (((hash >> u8::BITS) as usize % self.buckets.len()) as u32, hash as u8)
    }
}

impl Bucket {
    fn empty() -> Box<Self> {
        let (tags, ends, bytes) = ([0; SLOTS], [0; SLOTS], [0; BUCKET_BYTES]);
        Box::new(Self { count: 0, crowded: 0, tags, ends, bytes })
    }

    fn start(&self, slot: usize) -> usize {
        slot.checked_sub(1).map_or(0, |before| self.ends[before].into())
    }

    fn row(&self, slot: usize) -> (&[u8], &[u8]) {
        let row = &self.bytes[self.start(slot)..self.start(slot + 1)];
        row[KEY_LENGTH..].split_at(u16::from_le_bytes([row[0], row[1]]).into())
    }

    fn find(&self, tag: u8, key: &[u8]) -> Option<usize> {
        (0..self.count).find(|&slot| self.tags[slot] == tag && self.row(slot).0 == key)
    }

    /// Replaces, adds or removes a row. The oldest rows make room.
    fn set(&mut self, tag: u8, key: &[u8], value: Option<&[u8]>) {
        if let Some(slot) = self.find(tag, key) {
            let (end, length) = (self.start(slot + 1), self.row(slot).1.len());
            match value {
                Some(value) if value.len() == length => {
                    return self.bytes[end - length..end].copy_from_slice(value);
                }
                _ => self.remove(slot),
            }
        }
        let Some(value) = value else { return };
        let length = KEY_LENGTH + key.len() + value.len();
        if length > LARGEST_ROW {
            return;
        }
        let is_full = |it: &Self| it.count == SLOTS || it.start(it.count) + length > BUCKET_BYTES;
        if is_full(self) {
            self.crowded = (self.crowded + 1) % ADMISSION;
            if self.crowded != 0 {
                return;
            }
        }
        while is_full(self) {
            self.remove(0);
        }
        let mut end = self.start(self.count);
        for part in [&(key.len() as u16).to_le_bytes(), key, value] {
            self.bytes[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        (self.tags[self.count], self.ends[self.count]) = (tag, end as u16);
        self.count += 1;
    }

    fn remove(&mut self, slot: usize) {
        let (start, end, used) = (self.start(slot), self.start(slot + 1), self.start(self.count));
        self.bytes.copy_within(end..used, start);
        self.tags.copy_within(slot + 1..self.count, slot);
        self.count -= 1;
        for slot in slot..self.count {
            self.ends[slot] = self.ends[slot + 1] - (end - start) as u16;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::store::entry::Kind;

    #[test]
    fn a_hit_is_always_the_row_of_the_current_edition() {
        let (cache, mut table) = (RowCache::new(8000), BTreeMap::new());
        let (mut random, mut hits) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let (key, edition) = ([random.u8(..)], cache.edition());
            let value = vec![random.u8(..); random.choice([0, 1, 1, 1, 2, 90, 90, 1000]).unwrap()];
            let cached = cache.get(edition, &key, <[u8]>::to_vec).ok();
            assert!(cached.is_none() || cached.as_ref() == table.get(&key));
            hits += usize::from(cached.is_some());
            table.get(&key).inspect(|value| cache.offer(edition, &key, value));
            let (entry, old) = match random.u8(..8) {
                0 => (Entry::new(Kind::Deletion, &key, [&[], &[]]), table.remove(&key)),
                1..4 => (Entry::new(Kind::Put, &key, [&value, &[]]), table.insert(key, value)),
                _ => continue,
            };
            cache.next_edition();
            cache.update([&entry]);
            // A reader of the old edition neither sees the new row nor brings back the old.
            assert!(cache.get(edition, &key, |_| ()).is_err());
            old.inspect(|old| cache.offer(edition, &key, old));
        }
        assert!(hits > 5000, "{hits}");
    }
}
