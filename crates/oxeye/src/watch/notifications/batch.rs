//! A batch of events, read once for all its subscribers. Each makes its own [`Event`]s from it.

use std::ops::Range;

use bytes::Bytes;
use oxeye_proto::fields::{self, Field, Malformed};
use oxeye_proto::messages::NotificationType;

use super::continuity::Stamp;
use crate::types::{Error, Event, GapReason, Result, Value};

/// What a batch weighs besides its events.
const OVERHEAD: usize = 256;
/// No shard's counter gets this far, so higher version ids were chosen by their writers.
const CHOSEN_IDS: i64 = 1 << 52;

#[derive(Debug, Default)]
pub(super) struct Batch {
    message: Value,
    shard: i64,
    offset: i64,
    /// The events about one record, by the bytes of their keys.
    pub(super) records: Vec<Entry>,
    /// What applies after them: range deletes, the puts that have outlived those, and gaps.
    pub(super) rest: Vec<Event>,
    /// About how much memory it holds.
    pub(super) weight: usize,
    /// The lowest and the highest version id from the shard's counter.
    pub(super) first_version_id: Option<i64>,
    pub(super) last_version_id: Option<i64>,
    pub(super) chosen_version_id: Option<i64>,
}

/// An event about one record.
#[derive(Debug)]
pub(super) struct Entry {
    kind: NotificationType,
    /// Where its key lies in the message.
    key: Range<u32>,
    version_id: i64,
}

/// An encoded `NotificationBatch` whose header has been read.
pub(super) struct RawBatch<'a> {
    pub(super) stamp: Stamp,
    entries: usize,
    message: &'a Bytes,
    /// The shard that was asked. The batches that a split's child inherits bear the parent's id.
    shard: i64,
}

impl Batch {
    pub(super) fn gap(shard: i64, reason: GapReason) -> Self {
        Self { rest: vec![Event::Gap { shard, reason }], weight: OVERHEAD, ..Self::default() }
    }

    #[inline]
    pub(super) fn key(&self, entry: &Entry) -> &[u8] {
        entry.key(&self.message)
    }

    /// The event at `place` among the records and then the rest.
    #[inline(always)]
    pub(super) fn event(&self, place: usize) -> Event {
        let Some(entry @ &Entry { kind, version_id, .. }) = self.records.get(place) else {
            return self.rest[place - self.records.len()].clone();
        };
        let (key, shard, offset) = (self.key(entry).into(), self.shard, self.offset);
        match kind {
            NotificationType::KeyCreated => Event::Created { key, version_id, shard, offset },
            NotificationType::KeyModified => Event::Modified { key, version_id, shard, offset },
            _ => Event::Deleted { key, shard, offset },
        }
    }

    pub(super) fn retain_records(&mut self, keeps: impl Fn(&[u8]) -> bool) {
        self.records.retain(|entry| keeps(entry.key(&self.message)));
    }

    /// Adds an encoded `NotificationEntry`, which lies in `message`.
    #[inline(always)]
    fn add(&mut self, entry: &[u8], message: &[u8]) -> Result<(), Malformed> {
        let (mut key, mut end, mut kind, mut version) = (&entry[..0], &[][..], 0, None);
        fields::each(entry, |number, field| match (number, field) {
            (1, Field::Bytes(bytes)) => {
                key = bytes;
                Ok(())
            }
            (2, Field::Bytes(change)) => fields::each(change, |number, field| {
                match (number, field) {
                    (1, Field::Number(number)) => kind = number as i32,
                    (2, Field::Number(id)) => version = Some(id as i64),
                    (3, Field::Bytes(bytes)) => end = bytes,
                    _ => {}
                }
                Ok(())
            }),
            _ => Ok(()),
        })?;
        self.weight += size_of::<Event>() + key.len() + end.len();
        match version {
            Some(CHOSEN_IDS..) => self.chosen_version_id = version,
            Some(id) => {
                self.first_version_id = Some(self.first_version_id.map_or(id, |it| it.min(id)));
                self.last_version_id = self.last_version_id.max(version);
            }
            None => {}
        }
        let (shard, offset) = (self.shard, self.offset);
        match NotificationType::try_from(kind) {
            Ok(NotificationType::KeyRangeDeleted) => {
                self.rest.push(Event::range_deleted(key, end, shard, offset))
            }
            Ok(kind) => {
                let start = (key.as_ptr().addr() - message.as_ptr().addr()) as u32;
                let (key, version_id) = (start..start + key.len() as u32, version.unwrap_or(-1));
                self.records.push(Entry { kind, key, version_id });
            }
            Err(_) => self.rest.push(Event::Gap { shard, reason: GapReason::UnknownEvent }),
        }
        Ok(())
    }
}

impl Entry {
    #[inline]
    fn key<'a>(&self, message: &'a [u8]) -> &'a [u8] {
        &message[self.key.start as usize..self.key.end as usize]
    }
}

impl<'a> RawBatch<'a> {
    pub(super) fn read(message: &'a Bytes, shard: i64) -> Result<Self> {
        let (mut named, mut offset, mut timestamp, mut entries) = (0, 0, 0, 0);
        fields::each(message, |number, field| {
            match (number, field) {
                (1, Field::Number(id)) => named = id as i64,
                (2, Field::Number(number)) => offset = number as i64,
                (3, Field::Number(number)) => timestamp = number,
                (4, Field::Bytes(_)) => entries += 1,
                _ => {}
            }
            Ok(())
        })
        .map_err(Error::protocol)?;
        Ok(Self {
            stamp: Stamp { offset, timestamp, inherited: named != shard },
            entries,
            message,
            shard,
        })
    }

    /// Whether it only answers a call, and stands for no entry of the log.
    pub(super) fn is_confirmation(&self) -> bool {
        self.stamp.timestamp == 0 && self.entries == 0
    }

    pub(super) fn events(&self) -> Result<Batch> {
        let mut batch = Batch {
            message: Value::from_wire(self.message),
            shard: self.shard,
            offset: self.stamp.offset,
            records: Vec::with_capacity(self.entries),
            weight: OVERHEAD,
            ..Batch::default()
        };
        fields::each(self.message, |number, field| match (number, field) {
            (4, Field::Bytes(entry)) => batch.add(entry, self.message),
            _ => Ok(()),
        })
        .map_err(Error::protocol)?;
        // Older servers send them in any order.
        let key = |entry: &Entry| entry.key(self.message);
        if !batch.records.is_sorted_by_key(key) {
            batch.records.sort_by_key(key);
        }
        Ok(batch)
    }
}
