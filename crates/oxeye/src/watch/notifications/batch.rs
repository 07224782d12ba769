//! A batch of events, decoded once for all its subscribers.

use oxeye_proto::fields::{self, Field, Malformed};
use oxeye_proto::messages::NotificationType;

use super::continuity::Stamp;
use crate::types::{Error, Event, GapReason, Key, Result};

/// What a batch weighs besides its events.
const OVERHEAD: usize = 256;
/// No shard's counter gets this far, so higher version ids were chosen by their writers.
const CHOSEN_IDS: i64 = 1 << 52;

#[derive(Debug, Default)]
pub(super) struct Batch {
    /// The events about one record, by the bytes of their keys.
    pub(super) records: Vec<Event>,
    /// What applies after them: range deletes, the puts that have outlived those, and gaps.
    pub(super) rest: Vec<Event>,
    /// About how much memory it holds.
    pub(super) weight: usize,
    /// The lowest and the highest version id from the shard's counter.
    pub(super) first_version_id: Option<i64>,
    pub(super) last_version_id: Option<i64>,
    pub(super) chosen_version_id: Option<i64>,
}

/// An encoded `NotificationBatch` whose header has been read.
pub(super) struct RawBatch<'a> {
    pub(super) stamp: Stamp,
    entries: usize,
    message: &'a [u8],
    /// The shard that was asked. The batches that a split's child inherits bear the parent's id.
    shard: i64,
}

impl Batch {
    pub(super) fn gap(shard: i64, reason: GapReason) -> Self {
        Self { rest: vec![Event::Gap { shard, reason }], weight: OVERHEAD, ..Self::default() }
    }

    /// Adds an encoded `NotificationEntry`.
    #[inline(always)]
    fn add(&mut self, entry: &[u8], shard: i64, offset: i64) -> Result<(), Malformed> {
        let (mut key, mut end, mut kind, mut version) = (&[][..], &[][..], 0, None);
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
        let (key, version_id) = (Key::from(key), version.unwrap_or(-1));
        let Self { records, rest, .. } = self;
        match NotificationType::try_from(kind) {
            Ok(NotificationType::KeyCreated) => {
                records.push(Event::Created { key, version_id, shard, offset })
            }
            Ok(NotificationType::KeyModified) => {
                records.push(Event::Modified { key, version_id, shard, offset })
            }
            Ok(NotificationType::KeyDeleted) => records.push(Event::Deleted { key, shard, offset }),
            Ok(NotificationType::KeyRangeDeleted) => {
                rest.push(Event::RangeDeleted { start: key, end: end.into(), shard, offset })
            }
            Err(_) => rest.push(Event::Gap { shard, reason: GapReason::UnknownEvent }),
        }
        Ok(())
    }
}

impl<'a> RawBatch<'a> {
    pub(super) fn read(message: &'a [u8], shard: i64) -> Result<Self> {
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
            records: Vec::with_capacity(self.entries),
            weight: OVERHEAD,
            ..Batch::default()
        };
        fields::each(self.message, |number, field| match (number, field) {
            (4, Field::Bytes(entry)) => batch.add(entry, self.shard, self.stamp.offset),
            _ => Ok(()),
        })
        .map_err(Error::protocol)?;
        // Older servers send them in any order.
        if !batch.records.is_sorted_by_key(Event::key) {
            batch.records.sort_by(|a, b| a.key().cmp(&b.key()));
        }
        Ok(batch)
    }
}
