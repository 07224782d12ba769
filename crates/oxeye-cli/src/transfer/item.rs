//! A record with all that is needed to write it again elsewhere.

use std::ops::RangeInclusive;

use bytes::Bytes;
use oxeye::{Key, Record, Shard};
use prost::Message;

/// The partition key that stands for an unknown one starts so, and goes on with `MIN-MAX/NUMBER`.
const STAND_IN: &str = "__oxia/unknown/";

#[derive(Clone, PartialEq, Message)]
pub(super) struct Item {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) value: Bytes,
    #[prost(int64, optional, tag = 3)]
    pub(super) modifications: Option<i64>,
    #[prost(message, repeated, tag = 4)]
    pub(super) indexes: Vec<Index>,
    #[prost(bytes = "bytes", optional, tag = 5)]
    pub(super) partition_key: Option<Bytes>,
    /// Whether `partition_key` is known to be what the record was written with, also if it is none.
    #[prost(bool, tag = 6)]
    pub(super) is_placed: bool,
    /// Where its readers look for it. There are none for a line that was written by hand.
    #[prost(message, optional, tag = 7)]
    pub(super) hashes: Option<Hashes>,
    #[prost(int64, tag = 8)]
    pub(super) shard: i64,
    #[prost(bool, tag = 9)]
    pub(super) is_ephemeral: bool,
    #[prost(message, required, tag = 10)]
    pub(super) history: History,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub(super) struct Index {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) name: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) key: Bytes,
}

/// What an export shows and no import keeps.
#[derive(Clone, PartialEq, Message)]
pub(super) struct History {
    #[prost(int64, tag = 1)]
    pub(super) version_id: i64,
    #[prost(uint64, tag = 2)]
    pub(super) created_ms: u64,
    #[prost(uint64, tag = 3)]
    pub(super) modified_ms: u64,
    #[prost(int64, optional, tag = 4)]
    pub(super) session_id: Option<i64>,
    #[prost(string, optional, tag = 5)]
    pub(super) client_identity: Option<String>,
}

/// A range of key hashes, with both its ends.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub(super) struct Hashes {
    #[prost(fixed32, tag = 1)]
    pub(super) min: u32,
    #[prost(fixed32, tag = 2)]
    pub(super) max: u32,
}

impl Hashes {
    pub(super) const ALL: Self = Self { min: 0, max: u32::MAX };

    pub(super) fn of_key(key: &[u8]) -> Self {
        let hash = Shard::hash(key);
        Self { min: hash, max: hash }
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    /// A partition key that goes to `shard`, and says that the true one is among these hashes.
    /// Without it, oxeye's server would tell a later export that the record has none.
    pub(super) fn stand_in(self, shard: &Shard) -> Bytes {
        let mut keys =
            (0u64..).map(|number| format!("{STAND_IN}{}-{}/{number}", self.min, self.max));
        keys.find(|key| shard.owns(key)).expect("there is no end to them").into()
    }

    fn of_stand_in(partition_key: &[u8]) -> Option<Self> {
        let (range, _) =
            str::from_utf8(partition_key).ok()?.strip_prefix(STAND_IN)?.split_once('/')?;
        let (min, max) = range.split_once('-')?;
        Some(Self { min: min.parse().ok()?, max: max.parse().ok()? })
    }
}

impl From<&RangeInclusive<u32>> for Hashes {
    fn from(range: &RangeInclusive<u32>) -> Self {
        Self { min: *range.start(), max: *range.end() }
    }
}

impl Item {
    /// A record of `shard`, with no partition key known and no index entries.
    pub(super) fn new(record: Record, shard: &Shard) -> Self {
        let version = record.version;
        Self {
            key: record.key.into(),
            value: record.value.into(),
            modifications: Some(version.modifications),
            hashes: Some((&shard.hashes).into()),
            shard: shard.id,
            is_ephemeral: version.is_ephemeral(),
            history: History {
                version_id: version.id,
                created_ms: version.created_ms,
                modified_ms: version.modified_ms,
                session_id: version.session_id,
                client_identity: version.client_identity.as_deref().map(Into::into),
            },
            ..Self::default()
        }
    }

    /// Takes in the partition key that its server has stored.
    pub(super) fn set_partition_key(&mut self, stored: Option<Bytes>) {
        if let Some(hashes) = stored.as_deref().and_then(Hashes::of_stand_in) {
            self.hashes = Some(hashes);
        } else {
            // A put that names its shard can lie anywhere.
            let hash = Hashes::of_key(stored.as_ref().unwrap_or(&self.key));
            self.is_placed = self.hashes.is_some_and(|hashes| hashes.contains(hash));
            self.partition_key = stored.filter(|_| self.is_placed);
        }
    }

    /// The key, for a message.
    pub(super) fn name(&self) -> Key {
        self.key.clone().into()
    }

    pub(super) fn bytes(&self) -> usize {
        self.encoded_len()
    }
}
