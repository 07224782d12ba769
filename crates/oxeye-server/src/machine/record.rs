//! The stored forms of values. They are part of the data directory's format.

use std::io;

use bytes::Bytes;
use oxeye_proto::messages::{SecondaryIndex, Version};
use prost::Message;

use crate::store::Value;

/// The version id of the server's own records, and the condition "does not exist".
pub(super) const NO_VERSION: i64 = -1;

/// All of a record but its key and value. It is stored with a length prefix, before the value.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Record {
    #[prost(int64, tag = 1)]
    pub(crate) version_id: i64,
    #[prost(int64, tag = 2)]
    pub(crate) modifications: i64,
    #[prost(uint64, tag = 3)]
    pub(crate) created: u64,
    #[prost(uint64, tag = 4)]
    pub(crate) modified: u64,
    #[prost(int64, optional, tag = 5)]
    pub(crate) session: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 6)]
    pub(crate) client_identity: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = 7)]
    pub(crate) partition_key: Option<Bytes>,
    #[prost(message, repeated, tag = 8)]
    pub(crate) indexes: Vec<SecondaryIndex>,
}

impl Record {
    /// A record that was never modified.
    pub(crate) fn new(version_id: i64, timestamp: u64) -> Self {
        Self { version_id, created: timestamp, modified: timestamp, ..Self::default() }
    }

    /// The record and the value in `stored`.
    pub(crate) fn parse(mut stored: &[u8]) -> io::Result<(Self, &[u8])> {
        Ok((Self::decode_length_delimited(&mut stored)?, stored))
    }

    /// The record in `stored`, with as little of its value read as can be.
    pub(crate) fn read(stored: Value<'_>) -> io::Result<Self> {
        let parse = |bytes: &[u8]| Ok(Self::parse(bytes)?.0);
        parse(&stored.start()?).or_else(|_: io::Error| parse(&stored.bytes()?))
    }

    pub(super) fn into_version(self) -> Version {
        Version {
            version_id: self.version_id,
            modifications_count: self.modifications,
            created_timestamp: self.created,
            modified_timestamp: self.modified,
            session_id: self.session,
            client_identity: self.client_identity,
        }
    }
}

/// A shard's counters.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Head {
    #[prost(int64, tag = 1)]
    pub(crate) next_offset: i64,
    #[prost(int64, tag = 2)]
    pub(crate) next_version_id: i64,
    /// The latest timestamp. The next is no earlier, even if the clock is set back.
    #[prost(uint64, tag = 3)]
    pub(crate) timestamp: u64,
    /// How many offsets were inherited from a split, if `next_offset` then started anew.
    #[prost(int64, tag = 4)]
    pub(crate) inherited_offsets: i64,
}

/// The value of a session's record, as in Oxia.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Session {
    #[prost(uint32, tag = 1)]
    pub(super) timeout_ms: u32,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) client_identity: Bytes,
}

/// A `NotificationBatch` without its entries.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct BatchHeader {
    #[prost(int64, tag = 2)]
    pub(super) offset: i64,
    #[prost(fixed64, tag = 3)]
    pub(super) timestamp: u64,
}
