//! Where a shard's keys are in the store.
//!
//! A stored key is the shard's id, a region, and an encoding of the key that sorts in the
//! namespace's order.
//!
//! Oxia's hierarchical encoding turns `/` into 0xFF, so a key that holds a real 0xFF shares its
//! place with others. We give it that place, and append the key itself to tell them apart.

use oxeye_proto::internal::is_internal;
use oxeye_proto::order::{self, KeyOrder};

use crate::store::{Direction, Span};

const RECORDS: u8 = 0;
const INTERNAL: u8 = 1;
const HEAD: u8 = 2;
/// The bytes of the shard's id and the region.
const PREFIX: usize = 3;
const LEVEL: usize = 2;
// In the hierarchical encoding, a zero byte is followed by one of these.
const ORIGINAL_FOLLOWS: u8 = 0;
const PAST_EQUALS: u8 = 1;
const LITERAL_ZERO: u8 = 2;

/// The keys of one shard.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keyspace {
    pub(crate) shard: u16,
    pub(crate) order: KeyOrder,
}

impl Keyspace {
    /// The shard that a stored key belongs to, if any.
    pub(crate) fn shard_of(stored: &[u8]) -> Option<u16> {
        stored.first_chunk().map(|&id| u16::from_be_bytes(id))
    }

    /// The stored form of `key`.
    pub(crate) fn stored(self, key: &[u8]) -> Vec<u8> {
        let mut stored = self.before(key);
        if self.order == KeyOrder::Hierarchical && key.contains(&0xFF) {
            stored.extend([0, ORIGINAL_FOLLOWS]);
            stored.extend_from_slice(key);
        }
        stored
    }

    /// The reverse of [`Self::stored`].
    pub(crate) fn original(self, stored: &[u8]) -> Vec<u8> {
        if self.order == KeyOrder::Natural {
            return stored[PREFIX..].to_vec();
        }
        let mut bytes = stored[PREFIX + LEVEL..].iter();
        let mut key = Vec::with_capacity(bytes.len());
        while let Some(&byte) = bytes.next() {
            if byte == 0 && bytes.next() == Some(&ORIGINAL_FOLLOWS) {
                return bytes.as_slice().to_vec();
            }
            key.push(if byte == 0xFF { b'/' } else { byte });
        }
        key
    }

    /// The bound with every key that sorts below `key` on one side, and the rest on the other.
    pub(crate) fn before(self, key: &[u8]) -> Vec<u8> {
        let mut bound = Vec::with_capacity(PREFIX + LEVEL + key.len());
        bound.extend(self.shard.to_be_bytes());
        bound.push(if is_internal(key) { INTERNAL } else { RECORDS });
        if self.order == KeyOrder::Natural {
            bound.extend_from_slice(key);
            return bound;
        }
        bound.extend(order::level(key).to_be_bytes());
        for &byte in key {
            match byte {
                0 => bound.extend([0, LITERAL_ZERO]),
                b'/' => bound.push(0xFF),
                _ => bound.push(byte),
            }
        }
        bound
    }

    /// The bound with every key that sorts above `key` on one side, and the rest on the other.
    pub(crate) fn after(self, key: &[u8]) -> Vec<u8> {
        let mut bound = self.before(key);
        match self.order {
            KeyOrder::Natural => bound.push(0),
            KeyOrder::Hierarchical => bound.extend([0, PAST_EQUALS]),
        }
        bound
    }

    /// The keys that start with `prefix` and, in the hierarchical order, are on its level.
    pub(crate) fn children(self, prefix: &[u8]) -> Span {
        starting_with(self.before(prefix))
    }

    /// A bound below every key that starts with `prefix`, on any level.
    pub(crate) fn lowest_with(self, prefix: &[u8]) -> Vec<u8> {
        match self.order {
            KeyOrder::Natural => self.before(prefix),
            KeyOrder::Hierarchical => self.records().start,
        }
    }

    /// Whether `stored` lies among the keys of its level that start with `prefix`.
    pub(crate) fn is_among(self, prefix: &[u8], stored: &[u8]) -> bool {
        let head = if self.order == KeyOrder::Natural { PREFIX } else { PREFIX + LEVEL };
        stored[head..].starts_with(&self.before(prefix)[head..])
    }

    /// The keys that start with `prefix` on the level that a walk in `direction` reaches next,
    /// coming from `stored`, which is not one of them. The natural order has no levels.
    pub(crate) fn next_level(
        self,
        prefix: &[u8],
        stored: &[u8],
        direction: Direction,
    ) -> Option<Span> {
        if self.order == KeyOrder::Natural {
            return None;
        }
        let on_level = |level: u16| {
            let mut start = self.before(prefix);
            start[PREFIX..PREFIX + LEVEL].copy_from_slice(&level.to_be_bytes());
            starting_with(start)
        };
        let level = u16::from_be_bytes([stored[PREFIX], stored[PREFIX + 1]]);
        let same = on_level(level);
        match (direction, stored < &same.start[..]) {
            (Direction::Up, true) | (Direction::Down, false) => Some(same),
            (Direction::Up, false) => level.checked_add(1).map(on_level),
            (Direction::Down, true) => level.checked_sub(1).map(on_level),
        }
    }

    /// The users' records.
    pub(crate) fn records(self) -> Span {
        self.region(RECORDS)..self.region(INTERNAL)
    }

    /// The records, and after them the internal keys.
    pub(crate) fn visible(self) -> Span {
        self.region(RECORDS)..self.region(HEAD)
    }

    /// The part of `span` that holds users' records.
    pub(crate) fn records_in(self, span: Span) -> Span {
        span.start..span.end.min(self.region(INTERNAL))
    }

    /// The key of the shard's [`Head`](super::record::Head), which no client can name.
    pub(crate) fn head(self) -> Vec<u8> {
        self.region(HEAD)
    }

    fn region(self, region: u8) -> Vec<u8> {
        let [high, low] = self.shard.to_be_bytes();
        vec![high, low, region]
    }
}

fn starting_with(start: Vec<u8>) -> Span {
    let last = start.iter().rposition(|&byte| byte != 0xFF).expect("no region is 0xFF");
    let mut end = start[..=last].to_vec();
    end[last] += 1;
    start..end
}

/// The least stored key above `stored`.
pub(super) fn successor(stored: &[u8]) -> Vec<u8> {
    [stored, &[0]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_short_key() -> Vec<Vec<u8>> {
        let mut keys = vec![Vec::new()];
        for index in 0..1 + 5 + 25 {
            keys.extend([0, 1, b'/', b'a', 0xFF].map(|byte| [&keys[index][..], &[byte]].concat()));
        }
        keys
    }

    #[test]
    fn stored_keys_round_trip_and_bounds_divide_them_as_oxia_does() {
        let all = every_short_key();
        for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
            let keys = Keyspace { shard: 7, order };
            for key in &all {
                let stored = keys.stored(key);
                assert_eq!(&keys.original(&stored), key);
                for bound in &all {
                    let expected = order.compare(key, bound);
                    assert_eq!(stored < keys.before(bound), expected.is_lt(), "{key:?} {bound:?}");
                    assert_eq!(stored < keys.after(bound), expected.is_le(), "{key:?} {bound:?}");
                }
            }
        }
    }
}
