//! Counting a queue's jobs.

use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::TryStreamExt;

use super::format::{Content, State};
use super::index::END;
use super::store::Store;
use crate::requests::request;
use crate::types::Result;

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
        counts.dead = self.letters().await?.try_fold(0, async |count, _| Ok(count + 1)).await?;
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
}
