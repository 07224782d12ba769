//! Waiting for the front of a queue, and holding it.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::future::try_join;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Queue;
use super::attempts::Attempts;
use super::entry::{Attempt, Entry};
use super::layout::{AttemptId, is_claim};
use super::lookout::{Hook, Lookout};
use crate::backoff::Backoff;
use crate::recipes::ORPHAN_CHECK;
use crate::recipes::retry::{may_pass, retry};
use crate::sync::lock;
use crate::{Client, Error, ErrorKind, Lease, Record, Result};

/// How many numbers below its own a waiter reads first, so that a long queue costs it no more.
const NEARBY: u64 = 16;

/// One caller's wish for the front of a queue.
pub(in crate::recipes) struct Claim {
    client: Client,
    queue: Queue,
    /// Whether it waits for other claims and through outages.
    waits: bool,
    trouble: Mutex<Option<Error>>,
}

/// What a read of the queue shows to the owner of an entry.
enum Standing {
    First,
    Behind(Record),
    Missing,
}

impl Claim {
    /// `client` is kept alive by the claim and by what it wins.
    pub(in crate::recipes) fn new(client: &Client, queue: Queue, waits: bool) -> Self {
        Self { client: client.clone(), queue, waits, trouble: Mutex::default() }
    }

    /// The failure that it is waiting out, if any.
    pub(in crate::recipes) fn trouble(&self) -> Option<Error> {
        lock(&self.trouble).clone()
    }

    /// It is `None` only for a claim that does not wait. One that does queues again when it loses
    /// its entry.
    pub(in crate::recipes) async fn win(&self, payload: &[u8]) -> Result<Option<Hold>> {
        let attempts = async {
            let mut backoff = self.client.context().backoff();
            loop {
                let attempt = self.attempt(payload).await;
                if let Some(result) = self.accept(attempt, &mut backoff).await {
                    return result;
                }
            }
        };
        self.client.context().while_open(attempts).await
    }

    /// Gives `result` back, unless it is trouble to wait out. Then it pauses before the next try.
    async fn accept<T>(&self, result: Result<T>, backoff: &mut Backoff) -> Option<Result<T>> {
        match result {
            Err(error)
                if self.waits && (may_pass(&error) || error.kind() == ErrorKind::LockLost) =>
            {
                if lock(&self.trouble).replace(error.clone()).is_none() {
                    tracing::warn!(%error, "trouble while waiting for a lock; trying again");
                }
                sleep(backoff.next()).await;
                None
            }
            result => Some(result.inspect(|_| *lock(&self.trouble) = None)),
        }
    }

    async fn attempt(&self, payload: &[u8]) -> Result<Option<Hold>> {
        let Queue { client, layout } = &self.queue;
        let (lookout, session) =
            try_join(Lookout::open(&self.queue), client.session(&layout.prefix)).await?;
        let mut entry = Entry::new(&self.queue, session.clone(), lookout.clone());
        let number = entry.enter(payload).await?;
        let bell = Arc::new(Notify::new());
        let hook = lookout.hang(number, &bell);
        let standing = tokio::select! {
            biased;
            error = session.lost() => Err(error),
            error = lookout.failed() => Err(error),
            standing = self.advance(&entry, number, &bell) => standing,
        };
        match standing? {
            Standing::First => {
                let lease = session.lease().await?;
                Ok(Some(Hold::new(self.client.clone(), entry, number, lease, (bell, hook))))
            }
            Standing::Behind(_) => leave(&mut entry).await.map(|()| None),
            Standing::Missing => {
                entry.doubt();
                Err(removed(&self.queue, number))
            }
        }
    }

    /// Waits until the entry is first or missing, if the claim waits.
    async fn advance(&self, entry: &Entry, number: u64, bell: &Arc<Notify>) -> Result<Standing> {
        let mut backoff = self.client.context().backoff();
        loop {
            let round = self.round(entry, number, bell).await;
            match self.accept(round, &mut backoff).await.transpose()? {
                Some(Some(standing)) => return Ok(standing),
                Some(None) => backoff.reset(),
                None => {}
            }
        }
    }

    /// Reads the queue. If a claim is ahead, it returns nothing once that one may have gone.
    async fn round(
        &self,
        entry: &Entry,
        number: u64,
        bell: &Arc<Notify>,
    ) -> Result<Option<Standing>> {
        let ahead = match look(&entry.attempt, number).await? {
            Standing::Behind(ahead) => ahead,
            standing => return Ok(Some(standing)),
        };
        let _hook = entry.lookout.hang(self.queue.number(&ahead.key)?, bell);
        // A guard that was dropped before this call must not make it fail.
        let is_leaving = |id| Attempts::of(&self.client).is_leaving(id);
        let mut waits = self.waits || AttemptId::of(&ahead).is_some_and(is_leaving);
        while stands(&self.queue, &ahead).await? {
            *lock(&self.trouble) = None;
            if !waits {
                return Ok(Some(Standing::Behind(ahead)));
            }
            if timeout(ORPHAN_CHECK, bell.notified()).await.is_ok() {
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
async fn look(attempt: &Attempt, number: u64) -> Result<Standing> {
    let queue = &attempt.queue;
    let near = number.saturating_sub(NEARBY);
    let (mut entries, has_more) =
        try_join(queue.scan(near, number + 1).collect(), queue.has_entry_below(near)).await?;
    if entries.pop().is_none_or(|last| !attempt.owns(&last)) {
        return Ok(Standing::Missing);
    }
    if has_more && !entries.iter().any(is_claim) {
        entries.splice(..0, queue.scan(0, near).collect().await?);
    }
    let (mut claims, spent): (Vec<_>, _) = entries.into_iter().partition(is_claim);
    for entry in &spent {
        // The attempt's floor is above them. If this fails, the next claim does it.
        drop(queue.delete(entry).send().await);
    }
    Ok(claims.pop().map_or(Standing::First, Standing::Behind))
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
    match queue.delete(&claim).await {
        Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
        _ => Ok(false),
    }
}

/// Withdraws `entry`, and waits for that. After a timeout it goes on in the background.
async fn leave(entry: &mut Entry) -> Result<()> {
    match entry.withdraw() {
        Some(cleanup) => cleanup.wait().await,
        None => Ok(()),
    }
}

fn removed(queue: &Queue, number: u64) -> Error {
    Error::new(ErrorKind::LockLost, "the claim is no longer in the store")
        .for_key(&queue.layout.key(number))
}

/// The front of a queue. Dropping it lets the next claim in.
pub(in crate::recipes) struct Hold {
    pub(in crate::recipes) token: u64,
    loss: Arc<Loss>,
    _checks: DropGuard,
    entry: Entry,
    _lease: Lease,
    _client: Client,
}

/// A loss that is not the session's.
#[derive(Default)]
struct Loss {
    cause: OnceLock<Error>,
    known: CancellationToken,
}

impl Hold {
    fn new(
        client: Client,
        entry: Entry,
        token: u64,
        lease: Lease,
        (bell, hook): (Arc<Notify>, Hook),
    ) -> Self {
        let loss = Arc::<Loss>::default();
        let (attempt, lookout, found) =
            (entry.attempt.clone(), entry.lookout.clone(), loss.clone());
        let checks = client.context().tasks.spawn_abortable(async move {
            let _hook = hook;
            let cause = tokio::select! {
                biased;
                error = attempt.session.lost() => error,
                error = lookout.failed() => error,
                error = await_removal(&attempt, token, &bell) => error,
            };
            let _ = found.cause.set(cause);
            found.known.cancel();
        });
        let _checks = checks.stop.drop_guard();
        Self { token, loss, _checks, entry, _lease: lease, _client: client }
    }

    pub(in crate::recipes) fn is_lost(&self) -> bool {
        self.loss.known.is_cancelled() || self.entry.attempt.session.is_lost()
    }

    pub(in crate::recipes) fn time_left(&self) -> Duration {
        if self.is_lost() { Duration::ZERO } else { self.entry.attempt.session.time_left() }
    }

    pub(in crate::recipes) async fn lost(&self) -> Error {
        tokio::select! {
            biased;
            () = self.loss.known.cancelled() => self.loss.cause.get().cloned().expect("it is set first"),
            error = self.entry.attempt.session.lost() => error,
        }
    }

    pub(in crate::recipes) async fn release(mut self) -> Result<()> {
        if self.is_lost() {
            return Err(self.lost().await);
        }
        leave(&mut self.entry).await
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.is_lost() {
            self.entry.doubt();
        }
    }
}

/// Reads the entry again whenever something casts doubt on it. A doubt that no read settles within
/// the session timeout is a loss too.
async fn await_removal(attempt: &Attempt, number: u64, bell: &Notify) -> Error {
    let queue = &attempt.queue;
    let patience = queue.client.context().config.session_timeout;
    let mut recoveries = attempt.session.recoveries();
    loop {
        tokio::select! {
            biased;
            () = bell.notified() => {}
            _ = recoveries.changed() => {}
        }
        let trouble = Mutex::new(None);
        let read = retry(&queue.client, || async {
            queue.read(number).await.inspect_err(|error| *lock(&trouble) = Some(error.clone()))
        });
        let cause = match timeout(patience, read).await {
            Ok(Ok(Some(entry))) if attempt.owns(&entry) => continue,
            Ok(Ok(_)) => return removed(queue, number),
            Ok(Err(error)) => error,
            Err(_) => Error::timeout(patience, lock(&trouble).take()),
        };
        let why = "the claim may be gone, and cannot be read";
        return Error::new(ErrorKind::LockLost, why).because(cause);
    }
}
