//! Waiting for the front of a queue.

use std::sync::{Arc, Mutex};

use futures_util::future::try_join;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Queue;

use super::entry::{Attempt, Entry};
use super::hold::Hold;
use super::layout::{AttemptId, is_claim};
use super::watcher::LockWatcher;
use crate::recipes::ORPHAN_CHECK;
use crate::recipes::cleanup::Cleanup;
use crate::recipes::retry::may_pass;
use crate::runtime::{KeepAlive, Severity, lock};
use crate::types::{Error, ErrorKind, Record, Result};

/// How many numbers below its own a waiter reads first, so that a long queue costs it no more.
const NEARBY: u64 = 16;

/// One caller's wish for the front of a queue.
pub(in crate::recipes) struct Claim {
    /// What it wins holds this too.
    keep_alive: KeepAlive,
    queue: Queue,
    /// Whether it waits for other claims and through outages.
    waits: bool,
    trouble: Mutex<Option<Error>>,
}

/// What a read of the queue shows to the owner of an entry.
#[allow(clippy::large_enum_variant, reason = "a waiter has one at a time")]
enum QueuePosition {
    First,
    /// The claim just ahead, and whether there are entries far below it.
    Behind(Record, bool),
    Missing,
}

impl Claim {
    pub(in crate::recipes) fn new(queue: Queue, waits: bool, keep_alive: KeepAlive) -> Self {
        Self { keep_alive, queue, waits, trouble: Mutex::default() }
    }

    /// The failure that it is waiting out, if any.
    pub(in crate::recipes) fn trouble(&self) -> Option<Error> {
        lock(&self.trouble).clone()
    }

    /// It is `None` only for a claim that does not wait. One that does queues again when it loses
    /// its entry.
    pub(in crate::recipes) async fn win(&self, payload: &[u8]) -> Result<Option<Hold>> {
        self.queue.recipes.cluster.while_open(self.retry(|| self.attempt(payload))).await
    }

    /// Repeats `step` through trouble, if the claim waits.
    async fn retry<T, F: Future<Output = Result<T>>>(&self, step: impl FnMut() -> F) -> Result<T> {
        let severity = |error: &Error| {
            if !self.waits || !(may_pass(error) || error.kind() == ErrorKind::LockLost) {
                return Severity::Permanent;
            }
            if lock(&self.trouble).replace(error.clone()).is_none() {
                tracing::warn!(%error, "trouble while waiting for a lock; trying again");
            }
            Severity::Transient
        };
        let result = self.queue.recipes.cluster.retry_policy().run(severity, step).await;
        result.inspect(|_| *lock(&self.trouble) = None)
    }

    async fn attempt(&self, payload: &[u8]) -> Result<Option<Hold>> {
        let Queue { recipes, layout } = &self.queue;
        let (watcher, session) =
            try_join(LockWatcher::open(&self.queue), recipes.replicated_session(&layout.prefix))
                .await?;
        let mut entry = Entry::new(&self.queue, session.clone(), watcher.clone());
        let number = entry.enter(payload).await?;
        let notify = Arc::new(Notify::new());
        let interest = watcher.register(number, &notify);
        let position = tokio::select! {
            biased;
            error = session.lost() => Err(error),
            error = watcher.failed() => Err(error),
            position = self.advance(&entry, number, &notify) => position,
        };
        match position? {
            QueuePosition::First => {
                watcher.listen().await?;
                let lease = session.lease().await?;
                Ok(Some(Hold::new(
                    self.keep_alive.clone(),
                    entry,
                    number,
                    lease,
                    (notify, interest),
                )))
            }
            QueuePosition::Behind(..) => wait_for(&entry.withdraw()).await.map(|()| None),
            QueuePosition::Missing => {
                entry.doubt();
                Err(removed(&self.queue, number))
            }
        }
    }

    /// Waits until the entry is first or missing, if the claim waits.
    async fn advance(
        &self,
        entry: &Entry,
        number: u64,
        notify: &Arc<Notify>,
    ) -> Result<QueuePosition> {
        loop {
            if let Some(position) = self.retry(|| self.round(entry, number, notify)).await? {
                return Ok(position);
            }
        }
    }

    /// Reads the queue. If a claim is ahead, it returns nothing once that one may have gone.
    async fn round(
        &self,
        entry: &Entry,
        number: u64,
        notify: &Arc<Notify>,
    ) -> Result<Option<QueuePosition>> {
        let (ahead, is_long) = match look(&entry.attempt, number).await? {
            QueuePosition::Behind(ahead, is_long) => (ahead, is_long),
            position => return Ok(Some(position)),
        };
        let awaited = self.queue.number(&ahead.key)?;
        let _interest = entry.watcher.register(awaited, notify);
        if is_long && self.waits {
            entry.watcher.note_long_queue(awaited);
        }
        // A guard that was dropped before this call must not make it fail.
        let is_leaving = |id| self.queue.recipes.attempts.is_leaving(id);
        let mut waits = self.waits || AttemptId::of(&ahead).is_some_and(is_leaving);
        while stands(&self.queue, &ahead).await? {
            *lock(&self.trouble) = None;
            if !waits {
                return Ok(Some(QueuePosition::Behind(ahead, is_long)));
            }
            if timeout(ORPHAN_CHECK, notify.notified()).await.is_ok() {
                break;
            }
            waits = self.waits;
        }
        Ok(None)
    }
}

/// Reads the entries up to the attempt's own, and deletes those that are spent.
///
/// A new entry is always the last, so claims ahead can only go. That is why an old answer is never
/// too hopeful, and why the reads need not be one snapshot.
async fn look(attempt: &Attempt, number: u64) -> Result<QueuePosition> {
    let (queue, requests) = (&attempt.queue, &attempt.queue.recipes.requests);
    let near = number.saturating_sub(NEARBY);
    let (mut entries, has_more) = try_join(
        requests.collect::<Record>(queue.range(near, number + 1)),
        queue.has_entry_below(near),
    )
    .await?;
    if entries.pop().is_none_or(|last| !attempt.owns(&last)) {
        return Ok(QueuePosition::Missing);
    }
    if has_more && !entries.iter().any(is_claim) {
        entries.splice(..0, requests.collect::<Record>(queue.range(0, near)).await?);
    }
    let (mut claims, spent): (Vec<_>, _) = entries.into_iter().partition(is_claim);
    for entry in &spent {
        // The attempt's floor is above them. If this fails, the next claim does it.
        drop(requests.send(queue.delete(entry)).await);
    }
    Ok(claims.pop().map_or(QueuePosition::First, |ahead| QueuePosition::Behind(ahead, has_more)))
}

/// Whether `claim` is still there. It is deleted if it has outlived its session.
async fn stands(queue: &Queue, claim: &Record) -> Result<bool> {
    let session = queue.session_of(claim);
    let is_same = |now: &Record| is_claim(now) && now.version.session_id == Some(session.id());
    let Some(claim) = queue.get(claim.key.clone()).await?.filter(is_same) else {
        return Ok(false);
    };
    if !session.has_ended().await? {
        return Ok(true);
    }
    match queue.recipes.requests.write(queue.delete(&claim)).await {
        Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
        _ => Ok(false),
    }
}

/// Waits for the withdrawal of an entry. After a timeout that goes on in the background.
pub(super) async fn wait_for(withdrawal: &Option<Cleanup>) -> Result<()> {
    match withdrawal {
        Some(cleanup) => cleanup.wait().await,
        None => Ok(()),
    }
}

pub(super) fn removed(queue: &Queue, number: u64) -> Error {
    Error::new(ErrorKind::LockLost, "the claim is no longer in the store")
        .for_key(&queue.layout.key(number))
}
