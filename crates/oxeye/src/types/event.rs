//! Events.

use std::fmt;

use crate::types::Key;

/// A change of the store, or the news that some may have been missed.
///
/// Events of one shard come in order, and applying them in that order gives the shard's state. The
/// writes of one batch share an offset, and only the last one to each key has an event. Events carry
/// no values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Event {
    /// A record was created.
    #[non_exhaustive]
    Created {
        /// The record's key.
        key: Key,
        /// The id of the new version.
        version_id: i64,
        /// The shard that holds it.
        shard: i64,
        /// The batch's place in the shard's log.
        offset: i64,
    },
    /// A record was overwritten. It may have been created in the same batch.
    #[non_exhaustive]
    Modified {
        /// The record's key.
        key: Key,
        /// The id of the new version.
        version_id: i64,
        /// The shard that holds it.
        shard: i64,
        /// The batch's place in the shard's log.
        offset: i64,
    },
    /// A record was deleted, or its session ended.
    #[non_exhaustive]
    Deleted {
        /// The record's key.
        key: Key,
        /// The shard that held it.
        shard: i64,
        /// The batch's place in the shard's log.
        offset: i64,
    },
    /// A shard's records in a range were deleted, if it had any. They get no events of their own.
    ///
    /// A put of the same batch comes before it if the range erased the record, and after it if not.
    ///
    /// Of several entries with one key in a batch, Oxia keeps only the last, and a range counts
    /// under its start. So it can drop a range without a trace. This client sends no such batches.
    #[non_exhaustive]
    RangeDeleted {
        /// The first key of the range.
        start: Key,
        /// The key just past the range. If it is empty, the range has no end.
        end: Key,
        /// The shard on which it was applied.
        shard: i64,
        /// The batch's place in the shard's log.
        offset: i64,
    },
    /// Changes on a shard may have been missed. Read what you need from it again: such a read sees
    /// every missed change, and every later one is delivered. Some events may come again.
    #[non_exhaustive]
    Gap {
        /// The shard.
        shard: i64,
        /// Why continuity cannot be proved.
        reason: GapReason,
    },
}

impl Event {
    /// The shard that the event is from.
    pub fn shard(&self) -> i64 {
        match *self {
            Self::Created { shard, .. }
            | Self::Modified { shard, .. }
            | Self::Deleted { shard, .. }
            | Self::RangeDeleted { shard, .. }
            | Self::Gap { shard, .. } => shard,
        }
    }

    /// The key, for an event about one record.
    pub fn key(&self) -> Option<&Key> {
        match self {
            Self::Created { key, .. } | Self::Modified { key, .. } | Self::Deleted { key, .. } => {
                Some(key)
            }
            Self::RangeDeleted { .. } | Self::Gap { .. } => None,
        }
    }

    pub(crate) fn version_id(&self) -> Option<i64> {
        match *self {
            Self::Created { version_id, .. } | Self::Modified { version_id, .. } => {
                Some(version_id)
            }
            _ => None,
        }
    }

    /// The offset in the shard's log, for any event but a gap.
    pub fn offset(&self) -> Option<i64> {
        match *self {
            Self::Created { offset, .. }
            | Self::Modified { offset, .. }
            | Self::Deleted { offset, .. }
            | Self::RangeDeleted { offset, .. } => Some(offset),
            Self::Gap { .. } => None,
        }
    }
}

/// Events for your own tests.
impl Event {
    /// Makes a [`Created`](Self::Created).
    pub fn created(key: impl Into<Key>, version_id: i64, shard: i64, offset: i64) -> Self {
        Self::Created { key: key.into(), version_id, shard, offset }
    }

    /// Makes a [`Modified`](Self::Modified).
    pub fn modified(key: impl Into<Key>, version_id: i64, shard: i64, offset: i64) -> Self {
        Self::Modified { key: key.into(), version_id, shard, offset }
    }

    /// Makes a [`Deleted`](Self::Deleted).
    pub fn deleted(key: impl Into<Key>, shard: i64, offset: i64) -> Self {
        Self::Deleted { key: key.into(), shard, offset }
    }

    /// Makes a [`RangeDeleted`](Self::RangeDeleted).
    pub fn range_deleted(
        start: impl Into<Key>,
        end: impl Into<Key>,
        shard: i64,
        offset: i64,
    ) -> Self {
        Self::RangeDeleted { start: start.into(), end: end.into(), shard, offset }
    }

    /// Makes a [`Gap`](Self::Gap).
    pub fn gap(shard: i64, reason: GapReason) -> Self {
        Self::Gap { shard, reason }
    }
}

/// One line for people, such as `created "/a" on shard 0`.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Created { key, .. } => write!(f, "created {key:?}"),
            Self::Modified { key, .. } => write!(f, "modified {key:?}"),
            Self::Deleted { key, .. } => write!(f, "deleted {key:?}"),
            Self::RangeDeleted { start, end, .. } => write!(f, "deleted {start:?}..{end:?}"),
            Self::Gap { reason, .. } => write!(f, "gap ({reason})"),
        }?;
        write!(f, " on shard {}", self.shard())
    }
}

/// Why there is a [`Gap`](Event::Gap).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum GapReason {
    /// The server has dropped history past its retention time that may not have been received.
    Trimmed,
    /// The shard's history is no longer the one that was received: it was wiped or restored, or it
    /// is the child of a split whose log began again.
    Rewound,
    /// The shard has taken over keys from another, as in a split, or the cursor does not cover it.
    Split,
    /// The server sent a kind of event that this version does not know.
    UnknownEvent,
    /// The server refuses or hides the reads that would show that nothing was missed.
    Unproved,
}

impl fmt::Display for GapReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Trimmed => "trimmed",
            Self::Rewound => "rewound",
            Self::Split => "split",
            Self::UnknownEvent => "unknown_event",
            Self::Unproved => "unproved",
        })
    }
}
