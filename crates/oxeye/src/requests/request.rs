//! Requests as plain data. An option is a field here, and a method of its builder in `api`.

use crate::cluster::Target;
use crate::session::Session;
use crate::types::{Key, Value};

/// A put. The fields are explained at the methods of [`Put`](crate::Put).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Put {
    /// The key, or a sequence's prefix.
    pub key: Key,
    /// The value.
    pub value: Value,
    /// The shard.
    pub target: Target,
    /// The version id that the record must have, or [`ABSENT`](Self::ABSENT).
    pub if_version: Option<i64>,
    /// Which session owns the record.
    pub ephemeral: Ephemeral,
    /// The deltas of a sequence put.
    pub sequence: Option<Vec<u64>>,
    /// The record's index entries, each an index's name and a secondary key.
    pub indexes: Vec<(Key, Key)>,
    /// The version id to store instead of the next one.
    pub override_version_id: Option<i64>,
    /// The modification count to store instead of the next one.
    pub override_modifications: Option<i64>,
    /// Whether it may be sent again when its outcome is unknown.
    pub repeatable: bool,
    /// The shard that `target` must mean. After a split the put fails, rather than go to a child.
    pub(crate) only_on: Option<i64>,
}

impl Put {
    /// The version id that means "no record".
    pub const ABSENT: i64 = -1;

    /// A put without options.
    #[inline]
    pub fn new(key: impl Into<Key>, value: impl Into<Value>) -> Self {
        Self { key: key.into(), value: value.into(), ..Self::default() }
    }
}

/// Which session owns a record.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Ephemeral {
    /// None: it stays until it is deleted.
    #[default]
    No,
    /// The client's session on the record's shard, which is started if there is none.
    Current,
    /// This very session.
    In(Session),
}

/// A delete. The fields are explained at the methods of [`Delete`](crate::Delete).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Delete {
    /// The key.
    pub key: Key,
    /// The shard.
    pub target: Target,
    /// The version id that the record must have.
    pub if_version: Option<i64>,
    /// Whether it may be sent again when its outcome is unknown.
    pub repeatable: bool,
}

impl Delete {
    /// A delete without options.
    pub fn new(key: impl Into<Key>) -> Self {
        Self { key: key.into(), ..Self::default() }
    }
}

/// A range delete, as [`Client::delete_range`](crate::Client::delete_range) makes it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeleteRange {
    /// The first key.
    pub start: Key,
    /// The key just past the last.
    pub end: Key,
    /// The shards.
    pub target: Target,
    /// Whether it may be sent again when its outcome is unknown.
    pub repeatable: bool,
}

impl DeleteRange {
    /// A range delete on every shard.
    pub fn new(start: impl Into<Key>, end: impl Into<Key>) -> Self {
        Self { start: start.into(), end: end.into(), ..Self::default() }
    }
}

/// A get. The fields are explained at the methods of [`Get`](crate::Get).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Get {
    /// The key, or a secondary key of the index.
    pub key: Key,
    /// The shards to ask.
    pub target: Target,
    /// Which key near the given one is read.
    pub comparison: Comparison,
    /// The name of the index to go through.
    pub index: Option<Key>,
    /// Whether the value is left out.
    pub without_value: bool,
}

impl Get {
    /// A get of this very key.
    #[inline]
    pub fn new(key: impl Into<Key>) -> Self {
        Self { key: key.into(), ..Self::default() }
    }
}

/// Which key a get reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Comparison {
    /// The given one.
    #[default]
    Equal,
    /// The greatest at or below it.
    Floor,
    /// The least at or above it.
    Ceiling,
    /// The greatest below it.
    Lower,
    /// The least above it.
    Higher,
}

/// A scan of records. The default selects everything. The fields are explained at the methods of
/// [`Scan`](crate::Scan).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scan {
    /// The first key. Empty is open.
    pub start: Key,
    /// The key just past the last. Empty is open.
    pub end: Key,
    /// What the keys start with.
    pub prefix: Key,
    /// Keeps only keys with something after the prefix, and no slash in that.
    pub children_only: bool,
    /// The name of the index whose secondary keys are selected.
    pub index: Option<Key>,
    /// The one secondary key that is wanted.
    pub secondary_key: Option<Key>,
    /// The shards to read.
    pub target: Target,
    /// Whether the server's own keys are included.
    pub internal_keys: bool,
    /// Whether each shard's rows must come from one snapshot.
    pub atomic: bool,
}
