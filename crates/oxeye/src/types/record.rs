//! What operations return.

use std::cmp::Ordering;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use oxeye_proto::{hash, messages, order};

use crate::types::{Key, Value};

/// A stored record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Record {
    /// The primary key.
    pub key: Key,
    /// The value. Empty if the read asked for none.
    pub value: Value,
    /// The version that was read.
    pub version: Version,
    /// The shard that holds the record.
    pub shard: i64,
    /// The secondary key that matched, if the record was read through an index.
    pub index_key: Option<Key>,
}

impl Record {
    /// The record in `reply`. The server leaves the key out when it is the one that was asked for.
    pub(crate) fn from_wire(reply: messages::GetResponse, asked: Key, shard: i64) -> Self {
        Self {
            key: reply.key.as_ref().map_or(asked, Key::from_wire),
            value: reply.value.as_ref().map(Value::from_wire).unwrap_or_default(),
            version: Version::from_wire(reply.version.unwrap_or_default()),
            shard,
            index_key: reply.secondary_index_key.as_ref().map(Key::from_wire),
        }
    }
}

/// Shows `key = value`, each escaped as a [`Key`] displays.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}", self.key, self.value)
    }
}

/// The result of a put.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PutResult {
    /// The record's key: for a sequence put, the generated one.
    pub key: Key,
    /// The version that the put made.
    pub version: Version,
    /// The shard that holds the record.
    pub shard: i64,
}

/// One version of a record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Version {
    /// What conditional writes name. Ids rise within a shard, but a split can assign them anew.
    /// An update, a fenced write, a job and a claim have random ones from 2^52 up.
    pub id: i64,
    /// How often the record was overwritten since its creation.
    pub modifications: i64,
    /// When the record was created, in milliseconds since the Unix epoch on the server's clock.
    pub created_ms: u64,
    /// When this version was written, likewise.
    pub modified_ms: u64,
    /// The session that owns an ephemeral record.
    pub session_id: Option<i64>,
    /// The identity of the client that wrote an ephemeral record.
    pub client_identity: Option<Arc<str>>,
}

impl Version {
    /// When the record was created.
    pub fn created(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.created_ms)
    }

    /// When this version was written.
    pub fn modified(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.modified_ms)
    }

    /// Whether the record goes when its session ends.
    pub fn is_ephemeral(&self) -> bool {
        self.session_id.is_some()
    }

    #[inline]
    pub(crate) fn from_wire(version: messages::Version) -> Self {
        Self {
            id: version.version_id,
            modifications: version.modifications_count,
            created_ms: version.created_timestamp,
            modified_ms: version.modified_timestamp,
            session_id: version.session_id,
            client_identity: version.client_identity.map(|id| String::from_utf8_lossy(&id).into()),
        }
    }
}

/// One shard of a namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Shard {
    /// The id, unique in the cluster.
    pub id: i64,
    /// The key hashes that the shard owns.
    pub hashes: RangeInclusive<u32>,
    /// The `host:port` at which this client reaches the leader. There is none during an election.
    pub leader: Option<String>,
}

impl Shard {
    /// Whether a record with this partition key, or with this key and none, belongs here.
    pub fn owns(&self, key: impl AsRef<[u8]>) -> bool {
        self.hashes.contains(&Self::hash(key))
    }

    /// The hash that picks the shard for this partition key, or for this key if there is none.
    ///
    /// ```
    /// assert_eq!(oxeye::Shard::hash("foo"), 125_730_186);
    /// ```
    pub fn hash(key: impl AsRef<[u8]>) -> u32 {
        hash::key_hash(key.as_ref())
    }
}

/// The order in which a namespace keeps its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyOrder {
    /// Oxia's default: keys with fewer slashes first, then by bytes, with `/` as the highest.
    Hierarchical,
    /// By bytes.
    Natural,
}

impl KeyOrder {
    /// Compares two keys as the server does.
    ///
    /// ```
    /// use oxeye::KeyOrder;
    ///
    /// assert!(KeyOrder::Hierarchical.compare("/b/c", "/a/x/y").is_lt());
    /// assert!(KeyOrder::Natural.compare("/b/c", "/a/x/y").is_gt());
    /// ```
    pub fn compare(self, a: impl AsRef<[u8]>, b: impl AsRef<[u8]>) -> Ordering {
        let order = match self {
            Self::Hierarchical => order::KeyOrder::Hierarchical,
            Self::Natural => order::KeyOrder::Natural,
        };
        order.compare(a.as_ref(), b.as_ref())
    }
}
