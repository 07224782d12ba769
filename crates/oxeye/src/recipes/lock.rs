//! Locks that say when they are lost.

use std::sync::Arc;
use std::time::Duration;

use super::queue::{Claim, Fence, Hold, Queue};
use crate::recipes::Recipes;
use crate::runtime::KeepAlive;
use crate::types::{Error, ErrorKind, Key, Record, Result, Value, impl_debug};

const KIND: &str = "lock";

impl Recipes {
    /// Waits for a lock, for up to `limit`. With zero it makes one attempt.
    pub(crate) async fn lock(
        self: Arc<Self>,
        name: Key,
        limit: Option<Duration>,
        keep_alive: KeepAlive,
    ) -> Result<LockGuard> {
        let waits = limit != Some(Duration::ZERO);
        let claim = Claim::new(Queue::new(&self, KIND, &name), waits, keep_alive);
        let won = match limit.filter(|_| waits) {
            Some(limit) => tokio::time::timeout(limit, claim.win(b"")).await.unwrap_or(Ok(None)),
            None => claim.win(b"").await,
        };
        won?.map(LockGuard).ok_or_else(|| {
            let limit = limit.unwrap_or_default();
            let why = format_args!("the lock {name:?} was not acquired within {limit:?}");
            claim.trouble().into_iter().fold(Error::new(ErrorKind::Timeout, why), Error::because)
        })
    }

    pub(crate) async fn try_lock(
        self: &Arc<Self>,
        name: Key,
        keep_alive: KeepAlive,
    ) -> Result<Option<LockGuard>> {
        let claim = Claim::new(Queue::new(self, KIND, &name), false, keep_alive);
        Ok(claim.win(b"").await?.map(LockGuard))
    }
}

/// A lock that is held. It keeps its client alive, and dropping it releases the lock.
///
/// A lock can be lost, as when the servers cannot be reached for a session's timeout. The guard
/// knows that before anybody else can acquire it, unless the server itself loses the claim, as in a
/// restore. A process can also be paused between a check and what it does next, so what the lock
/// protects should check the [`token`](Self::token) too. For records, [`put`](Self::put) sees to it.
///
/// ```
/// # async fn compact(_token: u64) {}
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let guard = client.lock("compactor").await?;
/// tokio::select! {
///     () = compact(guard.token()) => guard.unlock().await?,
///     cause = guard.lost() => eprintln!("stopped: {cause}"),
/// }
/// # Ok(()) }
/// ```
#[must_use = "dropping a guard releases the lock"]
pub struct LockGuard(Hold);

impl LockGuard {
    /// The fencing token. It is higher than that of every earlier holder of this lock, unless
    /// the server's data has gone back since.
    pub fn token(&self) -> u64 {
        self.0.token
    }

    /// Whether the lock is lost, or may be. This reads the clock, so it is right even just after
    /// the process was paused or the machine suspended. Once true, it stays true.
    pub fn is_lost(&self) -> bool {
        self.0.is_lost()
    }

    /// How long the lock lasts if it is not renewed again: zero once it is lost. Work that takes
    /// time to stop should begin to when this runs low.
    pub fn time_left(&self) -> Duration {
        self.0.time_left()
    }

    /// Waits until the lock is lost, or may be, and says why.
    pub async fn lost(&self) -> Error {
        self.0.lost().await
    }

    /// Writes a record, unless the lock is lost. However long this process is paused, the write
    /// cannot land on top of a later holder's. See [`Fence`].
    pub async fn put(&self, key: impl Into<Key>, value: impl Into<Value>) -> Result<Record> {
        self.0.fence.put(key.into(), value.into()).await
    }

    /// What ties an [update](crate::Update::fenced) to this lock.
    pub fn fence(&self) -> Fence {
        self.0.fence.clone()
    }

    /// Releases the lock and waits for that, up to the request timeout. If the lock had been lost,
    /// the error says why.
    pub async fn unlock(self) -> Result<()> {
        self.close().await
    }

    /// Like [`unlock`](Self::unlock), through a shared reference. It may be called again, and
    /// afterwards the lock counts as lost.
    pub async fn close(&self) -> Result<()> {
        self.0.release().await
    }
}

impl_debug!(LockGuard, it => token: it.token());
