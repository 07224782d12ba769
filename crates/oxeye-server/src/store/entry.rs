//! One change of the store, as memory, the log and the tables hold it.
//!
//! It is a little-endian `u32` with the kind in its top two bits and the key's length below, the
//! key, then the value. In a file it follows its own length as a `u32`.

use std::cmp::Ordering;
use std::sync::Arc;

use equivalent::{Comparable, Equivalent};

const HEADER: usize = 4;
const KIND_SHIFT: u32 = 30;
/// The reference counts, the allocator's header, and a place in a partly filled node of the map.
const OVERHEAD: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Put = 0,
    /// Deletes the keys from this one up to the value. Only the log holds these.
    Erasure = 1,
    Deletion = 2,
    /// A put whose value says where in the table the real one is.
    Apart = 3,
}

/// An entry, read in place.
#[derive(Clone, Copy)]
pub(super) struct Parts<'a> {
    pub(super) kind: Kind,
    pub(super) key: &'a [u8],
    pub(super) value: &'a [u8],
}

impl<'a> Parts<'a> {
    /// Reads the next entry of a file's contents.
    #[inline]
    pub(super) fn take_from(stored: &mut &'a [u8]) -> Option<Self> {
        let (length, rest) = stored.split_first_chunk()?;
        let (bytes, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        *stored = rest;
        Self::of(bytes)
    }

    #[inline]
    fn of(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk()?;
        let header = u32::from_le_bytes(*header);
        let (key, value) = rest.split_at_checked((header & ((1 << KIND_SHIFT) - 1)) as usize)?;
        let kinds = [Kind::Put, Kind::Erasure, Kind::Deletion, Kind::Apart];
        Some(Self { kind: kinds[(header >> KIND_SHIFT) as usize], key, value })
    }

    /// Appends what [`Self::take_from`] reads.
    pub(super) fn store_in(self, stored: &mut Vec<u8>) {
        let length = HEADER + self.key.len() + self.value.len();
        stored.extend_from_slice(&(length as u32).to_le_bytes());
        stored.extend_from_slice(&header(self.kind, self.key));
        stored.extend_from_slice(self.key);
        stored.extend_from_slice(self.value);
    }
}

fn header(kind: Kind, key: &[u8]) -> [u8; HEADER] {
    ((kind as u32) << KIND_SHIFT | key.len() as u32).to_le_bytes()
}

/// An entry in one shared allocation. Entries compare by key alone.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    lead: Lead,
    bytes: Arc<[u8]>,
}

/// A key's first bytes, padded with zeros. It lies in the map's nodes, where it settles most
/// comparisons without a cache miss on the entry itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lead([u64; 2]);

impl Lead {
    fn of(key: &[u8]) -> Self {
        let mut padded = [0; 16];
        let length = key.len().min(padded.len());
        padded[..length].copy_from_slice(&key[..length]);
        let number = u128::from_be_bytes(padded);
        Self([(number >> 64) as u64, number as u64])
    }
}

/// A key to look for among entries.
pub(super) struct Probe<'a> {
    lead: Lead,
    key: &'a [u8],
}

impl<'a> Probe<'a> {
    pub(super) fn new(key: &'a [u8]) -> Self {
        Self { lead: Lead::of(key), key }
    }
}

impl Comparable<Entry> for Probe<'_> {
    fn compare(&self, entry: &Entry) -> Ordering {
        self.lead.cmp(&entry.lead).then_with(|| self.key.cmp(entry.key()))
    }
}

impl Equivalent<Entry> for Probe<'_> {
    fn equivalent(&self, entry: &Entry) -> bool {
        self.compare(entry).is_eq()
    }
}

impl Entry {
    /// The value is `start` and then `rest`.
    pub(super) fn new(kind: Kind, key: &[u8], [start, rest]: [&[u8]; 2]) -> Self {
        let parts = [&header(kind, key)[..], key, start, rest];
        let length = parts.iter().map(|part| part.len()).sum();
        let mut bytes: Arc<[u8]> = std::iter::repeat_n(0, length).collect();
        let mut unfilled = Arc::get_mut(&mut bytes).expect("it is new");
        for part in parts {
            let place;
            (place, unfilled) = unfilled.split_at_mut(part.len());
            place.copy_from_slice(part);
        }
        Self { lead: Lead::of(key), bytes }
    }

    /// Reads the next entry of a log's record.
    pub(super) fn take_from(log: &mut &[u8]) -> Option<Self> {
        Parts::take_from(log).map(|it| Self::new(it.kind, it.key, [it.value, &[]]))
    }

    /// What a file holds after the length.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// About how much memory the entry takes in a map.
    pub(super) fn memory(&self) -> usize {
        OVERHEAD + self.bytes.len()
    }

    #[inline]
    pub(super) fn parts(&self) -> Parts<'_> {
        Parts::of(&self.bytes).expect("it was made of parts")
    }

    #[inline]
    pub(super) fn key(&self) -> &[u8] {
        self.parts().key
    }

    /// The value, unless this is a deletion.
    pub(super) fn value(&self) -> Option<&[u8]> {
        let Parts { kind, value, .. } = self.parts();
        (kind != Kind::Deletion).then_some(value)
    }
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        self.lead.cmp(&other.lead).then_with(|| self.key().cmp(other.key()))
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Entry {}
