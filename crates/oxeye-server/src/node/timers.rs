//! The tasks that act when time passes. They sleep until something is due.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use super::{Node, Shard, Writer};
use crate::health::Trouble;
use crate::limits;
use crate::machine::Command;

/// As in Oxia, this many expiries share a notification batch.
const EXPIRIES_PER_BATCH: usize = 128;
/// Writers wait for no more trimming than this at a time.
const TRIM_STEP: usize = 1000;

/// Ends the sessions whose heartbeats have stopped.
pub(crate) async fn expire_sessions(node: Arc<Node>) {
    let _guard = node.health.guard("the task that ends sessions");
    loop {
        let due = node.live().leases.expire(Instant::now());
        for (shard, ids) in due {
            let Ok(shard) = node.shard(shard) else { continue };
            for ids in ids.chunks(EXPIRIES_PER_BATCH) {
                if let Err(status) = node.execute(&shard, Command::EndSessions(ids.to_vec())).await
                {
                    tracing::debug!(shard = shard.id(), "no session expired: {}", status.message());
                }
            }
        }
        let (next, granted) = (node.live().leases.next_deadline(), node.lease_granted.notified());
        match next {
            Some(deadline) => timeout_at(deadline, granted).await.unwrap_or(()),
            None => granted.await,
        }
    }
}

/// Ends the server's health while its disk hangs. The thread that commits gives it back.
pub(crate) async fn watch_disk(node: Arc<Node>) {
    const LOOKS: u32 = 6;
    let (mut seen, mut idle_looks) = (0, 0);
    while let Writer::Thread(_) = node.writer {
        // Several looks, so that a process that was suspended does not blame its disk.
        sleep(limits::HANGING_DISK / LOOKS).await;
        let steps = node.steps.load(Relaxed);
        idle_looks = if std::mem::replace(&mut seen, steps) == steps { idle_looks + 1 } else { 0 };
        if idle_looks == LOOKS {
            let reason = format!("none has been stored for {:?}", limits::HANGING_DISK);
            node.health.set(Some(Trouble::Disk(reason)));
        }
    }
}

/// Deletes the notification batches that are past the retention time.
pub(crate) async fn trim_notifications(node: Arc<Node>) {
    let _guard = node.health.guard("the task that trims notifications");
    let retention = node.settings.retention;
    let least = (retention / 10).clamp(Duration::from_millis(500), Duration::from_secs(10));
    loop {
        let shards: Vec<_> = node.live().shards.values().cloned().collect();
        let mut pause = retention;
        for shard in shards {
            pause = pause.min(trim(&node, &shard).await.unwrap_or_else(|status| {
                tracing::debug!(shard = shard.id(), "trimming failed: {}", status.message());
                least
            }));
        }
        sleep(pause.max(least)).await;
    }
}

/// Trims one shard, and returns how long its oldest batch has left.
async fn trim(node: &Node, shard: &Arc<Shard>) -> Result<Duration, Status> {
    let retention_ms = u64::try_from(node.settings.retention.as_millis()).unwrap_or(u64::MAX);
    let cutoff = node.settings.clock.now().saturating_sub(retention_ms);
    loop {
        let aged = node
            .read(node.snapshot(), shard.keys, move |view| view.aged_batches(cutoff, TRIM_STEP));
        let aged = aged.await?;
        let Some(through) = aged.through else {
            return Ok(aged
                .next
                .map_or(Duration::MAX, |next| Duration::from_millis(next - cutoff)));
        };
        node.execute(shard, Command::Trim(through)).await?;
    }
}
