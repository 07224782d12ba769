//! Counting a queue's jobs, and reading its dead letters.

use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt};

use super::format::{Content, JobId, State};
use super::index::END;
use super::store::Store;
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::types::{Key, Record, Result, Value};

/// How many jobs a [`Queue`](crate::Queue) has in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct QueueCounts {
    /// They can be taken. Those of workers that are gone are among them.
    pub waiting: u64,
    /// They were given back with a delay, which is not over by this machine's clock.
    pub delayed: u64,
    /// A worker has them.
    pub held: u64,
    /// They are dead letters.
    pub dead: u64,
}

/// A job that has used up its attempts. It stays until it is [requeued](crate::Queue::requeue) or
/// [discarded](crate::Queue::discard).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The id that its push returned.
    pub id: JobId,
    /// What was pushed.
    pub value: Value,
    /// How often it was taken.
    pub attempts: u32,
    pub(super) key: Key,
}

impl Store {
    pub(super) async fn count(&self) -> Result<QueueCounts> {
        let (mut records, mut counts) = (self.scan(0, END).await?, QueueCounts::default());
        let members = self.holders.members().await?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        while let Some(record) = records.try_next().await? {
            let due = |millis| u128::from(record.version.modified_ms.saturating_add(millis));
            match Content::of(&record)?.state {
                State::Draft | State::Done => {}
                State::Delayed(millis) if due(millis) > now => counts.delayed += 1,
                State::Held(holder) if members.shows(holder) => counts.held += 1,
                _ => counts.waiting += 1,
            }
        }
        let letters =
            self.recipes().requests.scan::<Key>(self.dead_letters(), KeepAlive::default());
        counts.dead = letters.await?.try_fold(0, async |count, _| Ok(count + 1)).await?;
        Ok(counts)
    }

    pub(super) async fn is_empty(&self) -> Result<bool> {
        let mut records = self.scan(0, END).await?;
        while let Some(record) = records.try_next().await? {
            if !matches!(Content::of(&record)?.state, State::Draft | State::Done) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A deposed leader would show an old queue, but cannot commit the write before the read.
    pub(super) async fn is_certainly_empty(&self) -> Result<bool> {
        let nothing = self.delete(self.jobs.key(0), Some(request::Put::ABSENT));
        self.recipes().requests.write(nothing).await?;
        self.is_empty().await
    }

    pub(super) async fn read_dead_letters(&self, limit: usize) -> Result<Vec<DeadLetter>> {
        let records = self.recipes().requests.scan(self.dead_letters(), KeepAlive::default());
        let letter = |record: Result<Record>| {
            let record = record?;
            let Content { id, value, attempts, .. } = Content::of(&record)?;
            Ok(DeadLetter { id, value, attempts, key: record.key })
        };
        records.await?.take(limit).map(letter).try_collect().await
    }
}
