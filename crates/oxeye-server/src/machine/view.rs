//! Lookups in one state of one shard.

use std::io;

use oxeye_proto::{frame, internal, sequence};
use prost::Message;

use super::Keyspace;
use super::record::{BatchHeader, Head, Record, Session};
use crate::budget::Room;
use crate::store::{Direction, Item, Snapshot, Span};

/// A subscriber takes about this much from the store at a time.
const BATCHES_BYTES: usize = 256 << 10;

/// One state of one shard.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) store: &'a Snapshot,
    pub(crate) keys: Keyspace,
}

/// Notification batches, ready to be sent.
pub(crate) struct Batches {
    pub(crate) frames: Vec<u8>,
    /// The offset to go on from.
    pub(crate) through: i64,
    pub(crate) has_more: bool,
}

/// The oldest batches of a shard, as trimming sees them.
#[derive(Debug, Default)]
pub(crate) struct Aged {
    /// The offset of the last batch that can go now.
    pub(crate) through: Option<i64>,
    /// The timestamp of the batch after that.
    pub(crate) next: Option<u64>,
}

impl<'a> View<'a> {
    pub(crate) fn head(self) -> io::Result<Head> {
        Ok(self
            .store
            .get(&self.keys.head(), |head| Ok(Head::decode(&*head.bytes()?)?))?
            .unwrap_or_default())
    }

    pub(crate) fn record(self, key: &[u8]) -> io::Result<Option<Record>> {
        self.store.get(&self.keys.stored(key), Record::read)
    }

    /// The number that an internal key holds, or -1.
    pub(crate) fn number(self, key: &[u8]) -> io::Result<i64> {
        let number = self.store.get(&self.keys.stored(key), |stored| {
            String::from_utf8_lossy(Record::parse(&stored.bytes()?)?.1)
                .parse()
                .map_err(io::Error::other)
        })?;
        Ok(number.unwrap_or(-1))
    }

    /// The offset that a new notification call starts after.
    pub(crate) fn latest_offset(self) -> io::Result<i64> {
        self.head().map(|head| head.next_offset.max(head.inherited_offsets) - 1)
    }

    pub(super) fn first(self, span: &Span, direction: Direction) -> io::Result<Option<Item<'a>>> {
        self.store.scan(span, direction).next().transpose()
    }

    /// The greatest user's key in `span`.
    pub(super) fn last_key(self, span: Span) -> io::Result<Option<Vec<u8>>> {
        let last = self.first(&self.keys.records_in(span), Direction::Down)?;
        Ok(last.map(|item| self.keys.original(item.key())))
    }

    /// The key that a sequence call starts with.
    pub(crate) fn highest_in_sequence(self, prefix: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let bound = |number| self.keys.before(&sequence::key(prefix, number));
        self.last_key(bound(0)..bound(i64::MAX as u64))
    }

    /// Every session's id and timeout.
    pub(crate) fn sessions(self) -> io::Result<Vec<(i64, u32)>> {
        let mut sessions = Vec::new();
        let span = self.keys.children(internal::SESSIONS.as_bytes());
        for item in self.store.scan(&span, Direction::Up) {
            let item = item?;
            if let Some(id) = internal::session_id(&self.keys.original(item.key())) {
                sessions.push((
                    id,
                    Session::decode(Record::parse(&item.value().bytes()?)?.1)?.timeout_ms,
                ));
            }
        }
        Ok(sessions)
    }

    /// Where the batches above `offset` are.
    pub(crate) fn batches_after(self, offset: i64) -> Span {
        let all = self.keys.children(internal::NOTIFICATIONS.as_bytes());
        if offset < 0 { all } else { self.keys.after(&internal::notification_key(offset))..all.end }
    }

    /// The first of the batches above `offset`, as many as there is `room` for.
    pub(crate) fn batches(self, offset: i64, room: &mut Room) -> io::Result<Batches> {
        let mut batches = Batches { frames: Vec::new(), through: offset, has_more: false };
        // A shard that a split has rewound holds stale batches above its commit offset.
        if self.number(internal::COMMIT_OFFSET)? <= offset {
            return Ok(batches);
        }
        for item in self.store.scan(&self.batches_after(offset), Direction::Up) {
            let item = item?;
            let length = batches.frames.len() + frame::HEADER + item.value().len();
            if !room.admits(length, !batches.frames.is_empty()) {
                batches.has_more = true;
                break;
            }
            frame::append(&mut batches.frames, Record::parse(&item.value().bytes()?)?.1);
            let offset = internal::notification_offset(&self.keys.original(item.key()));
            batches.through = offset.ok_or_else(|| io::Error::other("a batch has no offset"))?;
            batches.has_more = batches.frames.len() >= BATCHES_BYTES;
            if batches.has_more {
                break;
            }
        }
        Ok(batches)
    }

    /// Up to `most` of the oldest batches with timestamps up to `cutoff`.
    pub(crate) fn aged_batches(self, cutoff: u64, most: usize) -> io::Result<Aged> {
        let mut aged = Aged::default();
        for (count, item) in self.store.scan(&self.batches_after(-1), Direction::Up).enumerate() {
            let batch = BatchHeader::decode(Record::parse(&item?.value().bytes()?)?.1)?;
            if batch.timestamp > cutoff || count == most {
                aged.next = Some(batch.timestamp);
                break;
            }
            aged.through = Some(batch.offset);
        }
        Ok(aged)
    }
}
