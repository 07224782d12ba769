//! Finds out what a batch's range deletes did, where the batch does not say.
//!
//! A batch lists its entries by key. Servers up to v0.17.1 apply range deletes last, and later ones
//! in the writer's order, so a put inside a range may or may not have outlived it. An empty end
//! covers nothing on the former and everything on the latter. No client is told which a shard does,
//! so the records decide. What has happened to them since has events of its own, which follow.

use bytes::Bytes;
use oxeye_proto::frame;
use oxeye_proto::messages::{ListResponse, RangeRequest, Version};
use oxeye_proto::method::Method;
use oxeye_proto::order::KeyOrder;

use super::{ShardProber, in_time, is_declined};
use crate::stream::message_unless_stalled;
use crate::transport::{decode, exact};
use crate::types::{Event, Key, Result};
use crate::watch::notifications::batch::Batch;
use crate::watch::notifications::continuity::Stamp;

/// The most gets in one read, and the most records that are looked at for an empty end.
const GETS: usize = 1000;
/// A read settles each case, so taking in both orders costs no more than a needless get.
const ORDERS: [KeyOrder; 2] = [KeyOrder::Hierarchical, KeyOrder::Natural];

/// When a batch was written.
#[derive(Clone, Copy)]
struct Moment {
    stamp: Stamp,
    /// The shard's last version id before it, if known. It decides within a millisecond.
    previous_id: Option<i64>,
}

impl ShardProber {
    /// Rearranges `batch` so that applying its events in order gives the shard's state. Says whether
    /// the records have shown how.
    pub(in super::super) async fn resolve_ranges(
        &self,
        batch: &mut Batch,
        stamp: Stamp,
        previous_id: Option<i64>,
    ) -> Result<bool> {
        match self.rearrange(batch, Moment { stamp, previous_id }).await {
            Err(error) if is_declined(&error) => Ok(false),
            result => result,
        }
    }

    async fn rearrange(&self, batch: &mut Batch, moment: Moment) -> Result<bool> {
        let ranges: Vec<_> = batch.rest.iter().filter_map(bounds).collect();
        let (mut is_settled, mut void) = (true, Vec::new());
        for (start, _) in ranges.iter().filter(|(_, end)| end.is_empty()) {
            match self.has_cleared(start, batch, moment).await? {
                Some(true) => {}
                Some(false) => void.push(start),
                None => is_settled = false,
            }
        }
        let is_inside = |key: &Key| {
            let holds = |(start, end): &(Key, Key), order: KeyOrder| {
                order.compare(start, key).is_le()
                    && (end.is_empty() || order.compare(key, end).is_lt())
            };
            ranges.iter().any(|range| ORDERS.into_iter().any(|order| holds(range, order)))
        };
        let records = (0..batch.records.len()).map(|place| batch.event(place));
        let puts = records.filter(|event| event.version_id().is_some());
        let inside: Vec<_> = puts.filter(|put| put.key().is_some_and(is_inside)).collect();
        let versions = self.versions(inside.iter().filter_map(|put| put.key().cloned())).await?;
        let has_outlived = |put: &Event, version: Version| {
            let is_overwritten = version.modifications_count > 0
                && version.created_timestamp <= moment.stamp.timestamp;
            put.version_id() == Some(version.version_id) || is_overwritten
        };
        let mut last: Vec<_> = (inside.into_iter().zip(versions))
            .filter_map(|(put, version)| has_outlived(&put, version?).then_some(put))
            .collect();
        let is_last =
            |key: &[u8]| last.binary_search_by_key(&Some(&key.into()), Event::key).is_ok();
        batch.retain_records(|key| !is_last(key));
        last.extend(self.hidden_puts(&ranges, moment).await?);
        batch.rest.retain(|event| bounds(event).is_none_or(|(start, _)| !void.contains(&&start)));
        batch.rest.extend(last);
        Ok(is_settled)
    }

    /// Whether a range delete from `start` on took effect, or at least has left no record that is
    /// not written by this batch or a later one.
    async fn has_cleared(&self, start: &Key, batch: &Batch, at: Moment) -> Result<Option<bool>> {
        let range = RangeRequest {
            shard: Some(self.shard.id),
            start_inclusive: start.clone().into(),
            ..RangeRequest::default()
        };
        let list = self.router.pool.call(&self.address, Method::List, frame::encode(&range));
        let (mut list, mut keys) = (in_time(list).await?, Vec::<Bytes>::new());
        while keys.len() <= GETS
            && let Some(message) = message_unless_stalled(&mut list).await?
        {
            keys.extend(decode::<ListResponse>(message)?.keys);
        }
        drop(list);
        let (mut is_certain, time) = (keys.len() <= GETS, at.stamp.timestamp);
        let keys: Vec<_> = keys.iter().take(GETS).map(Key::from_wire).collect();
        for (key, version) in keys.iter().zip(self.versions(keys.iter().cloned()).await?) {
            let Some(version) = version else { continue };
            let has_event = version.modified_timestamp > time
                || batch.records.binary_search_by_key(&&**key, |it| batch.key(it)).is_ok();
            let is_older = at.previous_id.map(|id| version.version_id <= id).filter(|_| !has_event);
            if version.created_timestamp < time || is_older == Some(true) {
                return Ok(Some(false));
            }
            is_certain &= has_event || is_older.is_some();
        }
        Ok(is_certain.then_some(true))
    }

    /// A range takes the place of its start key's entry, also one that is empty and spares the key.
    async fn hidden_puts(&self, ranges: &[(Key, Key)], at: Moment) -> Result<Vec<Event>> {
        let may_be_empty = |(start, end): &&(Key, Key)| {
            ORDERS.into_iter().any(|order| order.compare(start, end).is_ge())
        };
        let starts: Vec<_> = ranges.iter().filter(may_be_empty).map(|it| it.0.clone()).collect();
        let versions = self.versions(starts.iter().cloned()).await?;
        let (shard, offset) = (self.shard.id, at.stamp.offset);
        let put = |(key, version): (Key, Option<Version>)| {
            let Version { version_id, modifications_count, modified_timestamp, .. } = version?;
            let is_of_batch =
                modified_timestamp == at.stamp.timestamp && Some(version_id) > at.previous_id;
            is_of_batch.then_some(match modifications_count {
                0 => Event::Created { key, version_id, shard, offset },
                _ => Event::Modified { key, version_id, shard, offset },
            })
        };
        Ok(starts.into_iter().zip(versions).filter_map(put).collect())
    }

    async fn versions(&self, keys: impl Iterator<Item = Key>) -> Result<Vec<Option<Version>>> {
        let gets: Vec<_> = keys.map(|key| exact(key, false)).collect();
        let mut versions = Vec::with_capacity(gets.len());
        for gets in gets.chunks(GETS) {
            versions.extend(self.read(gets.into()).await?.into_iter().map(|reply| reply.version));
        }
        Ok(versions)
    }
}

fn bounds(event: &Event) -> Option<(Key, Key)> {
    let Event::RangeDeleted { start, end, .. } = event else { return None };
    Some((start.clone(), end.clone()))
}
