//! The ways into the recipes.

use std::time::Duration;

use crate::api::Client;
use crate::recipes::{
    Counter, Election, LiveMap, LiveValue, LockGuard, Mirror, Queue, Registration,
};
use crate::requests::Reply;
use crate::types::{Key, Record, Result, Value};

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
        self.reply(recipes.register(key.into(), value.into(), false, self.keep_alive())).await
    }

    /// Like [`register`](Self::register), but it fails with [`Conflict`](crate::ErrorKind::Conflict)
    /// if a record has the key, unless that has outlived its session.
    pub async fn register_if_absent(
        &self,
        key: impl Into<Key>,
        value: impl Into<Value>,
    ) -> Result<Registration> {
        let recipes = self.parts().recipes.clone();
        self.reply(recipes.register(key.into(), value.into(), true, self.keep_alive())).await
    }

    /// The work queue with this name, which may be any string.
    pub fn queue(&self, name: impl Into<Key>) -> Queue {
        self.parts().recipes.queue(name.into(), self.keep_alive())
    }

    /// The counter that is stored under this key.
    pub fn counter(&self, key: impl Into<Key>) -> Counter {
        self.parts().recipes.counter(key.into(), self.keep_alive())
    }

    /// Follows one record, as what `parse` makes of it. It returns once the record has been read.
    /// `parse` runs in a task of the client, and must not block.
    ///
    /// ```
    /// use oxeye::{Error, ErrorKind};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// client.put("/config/limit", "10").await?;
    /// let limit = client.watch_with("/config/limit", |record| {
    ///     let number = record.value.to_string_lossy().parse::<u32>();
    ///     number.map_err(|error| Error::new(ErrorKind::InvalidValue, error))
    /// });
    /// assert_eq!(limit.await?.get()?.as_deref(), Some(&10));
    /// # Ok(()) }
    /// ```
    pub async fn watch_with<T: Send + Sync + 'static>(
        &self,
        key: impl Into<Key>,
        parse: impl Fn(&Record) -> Result<T> + Send + Sync + 'static,
    ) -> Result<LiveValue<T>> {
        let recipes = self.parts().recipes.clone();
        self.reply(recipes.live_value(key.into(), Box::new(parse), self.keep_alive())).await
    }

    /// Like [`watch_with`](Self::watch_with), for every record whose key starts with `prefix`. It
    /// has a [`mirror`](Self::mirror) behind it, with the default limit.
    pub async fn mirror_with<T: Send + Sync + 'static>(
        &self,
        prefix: impl Into<Key>,
        parse: impl Fn(&Record) -> Result<T> + Send + Sync + 'static,
    ) -> Result<LiveMap<T>> {
        let mirror = self.mirror(prefix).await?;
        LiveMap::start(self.cluster(), mirror, Box::new(parse))
    }

    /// Deletes every record whose key starts with `prefix`, at any depth, in either key order and
    /// whatever its partition key. It returns how many there were.
    ///
    /// It is not atomic, and a record that is written meanwhile may stay. After
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), call it again. An empty prefix is refused.
    pub async fn delete_prefix(&self, prefix: impl Into<Key>) -> Result<u64> {
        self.cluster().tasks.enter(self.parts().recipes.delete_prefix(prefix.into())).await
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
