//! Waiting far back in a queue, without a subscription.
//!
//! Every subscriber is sent every event, so a hand-over would cost as much as the queue is long. But
//! each session ahead takes a write of its own to leave, and a notification call that starts after a
//! future offset is silent until the shard gets there. Such a call is the alarm for the next look.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::super::Queue;
use super::super::layout::is_claim;
use crate::cluster::{ShardKey, direct, on_leader};
use crate::recipes::ORPHAN_CHECK;
use crate::types::{Record, Result};

/// With more sessions ahead than this, a waiter is far back.
const NEAR: usize = 6;
/// So many sessions are still ahead at the alarm, which leaves time to subscribe.
const MARGIN: usize = 3;
/// How many numbers below its own a waiter reads.
const HORIZON: u64 = 256;
/// The pause after an alarm, for each session that was ahead. It is less than a hand-over takes. It
/// lets the next holder go first, and bounds the looks on a shard that is busy with other writes.
const PAUSE: Duration = Duration::from_micros(250);

/// How many sessions had claims ahead, at some time after the shard had reached `offset`.
pub(super) struct Distance {
    shard: ShardKey,
    offset: i64,
    sessions: usize,
}

impl Distance {
    /// That of the entry `number`, if more than a few sessions and `spare` are ahead of it.
    pub(super) async fn if_far(queue: &Queue, number: u64, spare: usize) -> Result<Option<Self>> {
        let shard = queue.recipes.cluster.owner(&queue.layout.prefix).await?;
        let stored = direct::commit_offset(&queue.recipes.cluster, shard).await?;
        let Some(offset) = stored else { return Ok(None) };
        let ahead = queue.range(number.saturating_sub(HORIZON), number);
        let entries = queue.recipes.requests.collect::<Record>(ahead).await?;
        let claims = entries.iter().filter(|entry| is_claim(entry));
        let sessions = claims.map(|it| it.version.session_id).collect::<BTreeSet<_>>().len();
        Ok((sessions > NEAR + spare).then_some(Self { shard, offset, sessions }))
    }

    /// Returns when the entry may be near the front. One write can also remove the claims of many
    /// sessions, and a call can be muted, so it waits no longer than for an orphan.
    pub(super) async fn until_in_doubt(&self, queue: &Queue) -> Result<()> {
        let (cluster, writes) = (&*queue.recipes.cluster, self.sessions - MARGIN);
        let after = Some(self.offset + writes as i64 - 1);
        let call = |address| async move {
            direct::first_batch(&cluster.pool, &address, self.shard.id, after).await
        };
        let alarm = on_leader(cluster, self.shard, ORPHAN_CHECK * 2, call);
        if let Ok(rung) = timeout(ORPHAN_CHECK, alarm).await {
            rung?;
            sleep(PAUSE * writes as u32).await;
        }
        Ok(())
    }
}
