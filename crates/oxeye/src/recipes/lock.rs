//! Locks that say when they are lost.

use std::fmt;
use std::time::Duration;

use super::queue::{Claim, Hold, Queue};
use crate::{Client, Error, ErrorKind, Key, Reply, Result};

const KIND: &str = "lock";

impl Client {
    /// Waits for the lock with this name, which may be any string. Waiters are served in the order
    /// in which they reached the server.
    pub fn lock(&self, name: impl Into<Key>) -> Lock {
        Lock { client: self.clone(), name: name.into(), timeout: None }
    }

    /// Takes the lock with this name, unless somebody holds it or waits for it. It does not wait
    /// through an outage.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// let guard = client.try_lock("nightly report").await?;
    /// assert!(guard.is_some());
    /// assert!(client.try_lock("nightly report").await?.is_none());
    /// # Ok(()) }
    /// ```
    pub async fn try_lock(&self, name: impl Into<Key>) -> Result<Option<LockGuard>> {
        let claim = Claim::new(self, Queue::new(self, KIND, &name.into()), false);
        Ok(claim.win(b"").await?.map(LockGuard))
    }
}

/// The wait for a lock, from [`Client::lock`]. Await it.
///
/// It waits through outages, and queues again if its session is lost. Dropping it gives up its
/// place. A lock is not reentrant: a second call waits for the first, on one client too.
#[derive(Debug)]
#[must_use = "a lock is not taken until it is awaited"]
pub struct Lock {
    client: Client,
    name: Key,
    timeout: Option<Duration>,
}

impl Lock {
    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// Gives up after this long, with [`Timeout`](ErrorKind::Timeout). With zero it makes one
    /// attempt, as [`Client::try_lock`] does.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    async fn acquire(self) -> Result<LockGuard> {
        let Self { client, name, timeout } = self;
        let waits = timeout != Some(Duration::ZERO);
        let claim = Claim::new(&client, Queue::new(&client, KIND, &name), waits);
        let won = match timeout.filter(|_| waits) {
            Some(limit) => tokio::time::timeout(limit, claim.win(b"")).await.unwrap_or(Ok(None)),
            None => claim.win(b"").await,
        };
        won?.map(LockGuard).ok_or_else(|| {
            let limit = timeout.unwrap_or_default();
            let why = format_args!("the lock {name:?} was not acquired within {limit:?}");
            claim.trouble().into_iter().fold(Error::new(ErrorKind::Timeout, why), Error::because)
        })
    }
}

impl IntoFuture for Lock {
    type Output = Result<LockGuard>;
    type IntoFuture = Reply<LockGuard>;

    fn into_future(self) -> Self::IntoFuture {
        Reply::boxed(self.acquire())
    }
}

/// A lock that is held. It keeps its client alive, and dropping it releases the lock.
///
/// A lock can be lost, as when the servers cannot be reached for a session's timeout. The guard
/// knows that before anybody else can acquire it, unless the server itself loses the claim, as in a
/// restore. A process can also be paused between a check and what it does next, so what the lock
/// protects should check the [`token`](Self::token) too.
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

    /// Releases the lock and waits for that, up to the request timeout. If the lock had been lost,
    /// the error says why.
    pub async fn unlock(self) -> Result<()> {
        self.0.release().await
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard").field("token", &self.token()).finish_non_exhaustive()
    }
}
