//! The ways into the recipes.

use std::time::Duration;

use crate::api::Client;
use crate::recipes::{Election, LockGuard, Mirror, Registration};
use crate::requests::Reply;
use crate::types::{Key, Result, Value};

const DEFAULT_MAX_BYTES: usize = 1 << 30;

impl Client {
    /// Keeps a local copy of every record whose key starts with `prefix`, at any depth.
    pub fn mirror(&self, prefix: impl Into<Key>) -> MirrorBuilder {
        MirrorBuilder { client: self.clone(), prefix: prefix.into(), max_bytes: DEFAULT_MAX_BYTES }
    }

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
        self.parts().recipes.try_lock(name.into(), self.keep_alive()).await
    }

    /// The election with this name, which may be any string. It has nothing to do with a lock of
    /// the same name.
    pub fn election(&self, name: impl Into<Key>) -> Election {
        self.parts().recipes.election(name.into(), self.keep_alive())
    }

    /// Puts an ephemeral record, over any that has the key, and keeps it there until the result is
    /// dropped. With a [`mirror`](Self::mirror) of its prefix, that is service discovery.
    pub async fn register(
        &self,
        key: impl Into<Key>,
        value: impl Into<Value>,
    ) -> Result<Registration> {
        let recipes = self.parts().recipes.clone();
        self.reply(recipes.register(key.into(), value.into(), self.keep_alive())).await
    }
}

/// The wait for a lock, from [`Client::lock`]. Await it.
///
/// It waits through outages, and queues again if its session is lost. Dropping it gives up its
/// place. A lock is not reentrant: a second call waits for the first, on one client too.
#[derive(Debug)]
#[must_use = "a lock is not taken until it is awaited"]
pub struct Lock {
    pub(super) client: Client,
    name: Key,
    timeout: Option<Duration>,
}

impl Lock {
    /// Gives up after this long, with [`Timeout`](crate::ErrorKind::Timeout). With zero it makes one
    /// attempt, as [`Client::try_lock`] does.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

impl IntoFuture for Lock {
    type Output = Result<LockGuard>;
    type IntoFuture = Reply<LockGuard>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, name, timeout } = self;
        client.reply(client.parts().recipes.clone().lock(name, timeout, client.keep_alive()))
    }
}

/// Opens a [`Mirror`] when it is awaited.
///
/// It returns once the first copy is whole. It fails if a shard does not answer within the request
/// timeout before that.
#[derive(Debug)]
#[must_use = "a mirror does nothing until it is awaited"]
pub struct MirrorBuilder {
    pub(super) client: Client,
    prefix: Key,
    max_bytes: usize,
}

impl MirrorBuilder {
    /// The most that the records may take, counting each as its key, its value and 200 bytes. The
    /// default is 1 GiB. Past it the mirror ends with [`TooLarge`](crate::ErrorKind::TooLarge).
    /// While it reads shards again, it can hold as much once more.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes;
        self
    }
}

impl IntoFuture for MirrorBuilder {
    type Output = Result<Mirror>;
    type IntoFuture = Reply<Mirror>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, prefix, max_bytes } = self;
        client.reply(client.parts().recipes.clone().mirror(prefix, max_bytes, client.keep_alive()))
    }
}
