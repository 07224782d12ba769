//! A local copy of the records under a prefix.
//!
//! The `follower` task turns events into a `backlog` for each shard, reads it in `round`s,
//! changes its `replica`, and publishes that as a `snapshot`. Handles only read what is published.

mod backlog;
mod changes;
mod fence;
mod follower;
mod replica;
mod round;
mod shard_sync;
mod snapshot;
mod unconfirmed;

use std::sync::Arc;
use std::time::Instant;

use oxeye_proto::latest;
use tokio::sync::{mpsc, oneshot};

pub use changes::{Change, Changes};
use follower::{Follower, Publisher, Request};
use round::Source;

use crate::recipes::Recipes;
use crate::runtime::{KeepAlive, Task, Tasks};
use crate::stream::{StatusSender, StatusWatch};
use crate::types::{Error, Key, PutResult, Record, Result, Status, impl_debug};
use crate::watch::Subscribe;

pub use snapshot::{Records, Snapshot};

/// How many callers' wishes for a read can be on their way to the task.
const REQUESTS: usize = 256;

/// Nothing before the first copy is whole, and an error once the mirror has ended.
type Published = Option<Result<Snapshot>>;

impl Recipes {
    pub(crate) async fn mirror(
        self: Arc<Self>,
        prefix: Key,
        max_bytes: usize,
        keep_alive: KeepAlive,
    ) -> Result<Mirror> {
        let (cluster, order) = (self.cluster.clone(), self.cluster.key_order().await?);
        let request = Subscribe { prefix: prefix.clone(), ..Subscribe::default() };
        let events = self.watches.clone().notifications(request, KeepAlive::default()).await?;
        let ((copy_in, copy), status) = (latest::channel(None), StatusSender::default());
        let (requests, inbox) = mpsc::channel(REQUESTS);
        let (subscription, staged) = (events.watch_status(), Default::default());
        let source =
            Source { recipes: self, prefix: prefix.clone(), subscription, max_bytes, staged };
        let publisher =
            Publisher { copy: copy_in, status: status.clone(), cluster: cluster.clone() };
        let follower = Follower::new(source, events, order, publisher, inbox);
        let (task, tasks) = (cluster.tasks.spawn_abortable(follower.run()), cluster.tasks.clone());
        let handle =
            Handle { prefix, copy, status, requests, task, tasks, _keep_alive: keep_alive };
        let mirror = Mirror(Arc::new(handle));
        mirror.wait_until(|_| true).await?;
        Ok(mirror)
    }
}

/// A local copy of the records under a prefix, from [`Client::mirror`](crate::Client::mirror).
/// Clones are cheap and share it. It keeps its client alive, and ends when its last clone is
/// dropped.
///
/// Reads never wait on the network. The copy follows the store through outages, lost history and
/// splits; while it cannot, reads give what it last knew and the [`status`](Self::status) says so.
/// They fail only once the mirror has ended, so a copy that nothing updates is never read unawares.
///
/// If several shards hold one key, under different partition keys, the mirror shows the record that
/// was written last.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// client.put("/config/limit", "10").await?;
/// let config = client.mirror("/config/").await?;
/// assert_eq!(config.get("/config/limit")?.unwrap().value, "10");
///
/// let written = client.put("/config/limit", "20").await?;
/// config.wait_for(&written).await?;
/// assert_eq!(config.get("/config/limit")?.unwrap().value, "20");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "dropping a mirror closes it"]
pub struct Mirror(Arc<Handle>);

struct Handle {
    prefix: Key,
    copy: latest::Receiver<Published>,
    status: StatusSender,
    requests: mpsc::Sender<Request>,
    task: Task,
    tasks: Tasks,
    _keep_alive: KeepAlive,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.stop.cancel();
    }
}

impl Mirror {
    /// The record with this key. A key outside the prefix is an error.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Record>> {
        self.check_key(key.as_ref())?;
        Ok(self.snapshot()?.get(key).cloned())
    }

    /// All records as they are now, to iterate over or to read several that belong together.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.0.tasks.check_process()?;
        self.0.copy.borrow().clone().expect("a mirror is handed out when it is whole")
    }

    /// The records as they are now, and the stream of their changes from exactly there on.
    ///
    /// ```
    /// use oxeye::Change;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// let (records, mut changes) = client.mirror("/config/").await?.changes()?;
    /// for record in &records {
    ///     println!("{} = {}", record.key, record.value);
    /// }
    /// # client.put("/config/limit", "10").await?;
    /// while let Some(change) = changes.try_next().await? {
    ///     match change {
    ///         Change::Put(record) => println!("{} = {}", record.key, record.value),
    ///         Change::Delete(record) => println!("{} is gone", record.key),
    ///         _ => {}
    ///     }
    /// #   break;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn changes(&self) -> Result<(Snapshot, Changes)> {
        let now = self.snapshot()?;
        Ok((now.clone(), Changes::new(self.clone(), now)))
    }

    /// Waits for a snapshot that meets `condition`, which is tried now and after each change.
    pub async fn wait_until(
        &self,
        mut condition: impl FnMut(&Snapshot) -> bool,
    ) -> Result<Snapshot> {
        let mut copy = self.0.copy.clone();
        loop {
            let now = copy.borrow_and_update().clone().transpose()?;
            if let Some(now) = now.filter(&mut condition) {
                return Ok(now);
            }
            copy.changed().await.ok_or_else(|| self.0.tasks.closed_error())?;
        }
    }

    /// Waits until the mirror holds this put, or what has become of its key since. Like
    /// [`refresh`](Self::refresh) and [`reload`](Self::reload), it waits through an outage.
    pub async fn wait_for(&self, put: &PutResult) -> Result<()> {
        if self.get(&put.key)?.is_some_and(|held| held.version == put.version) {
            return Ok(());
        }
        self.read(Some(put.key.clone()), Some(put.shard)).await
    }

    /// Reads one key again, from every shard. The mirror then holds every put and delete of that
    /// key that was answered before the call.
    pub async fn refresh(&self, key: impl Into<Key>) -> Result<()> {
        let key = key.into();
        self.check_key(&key)?;
        self.read(Some(key), None).await
    }

    /// Reads everything again. The mirror then holds every write that was answered before the call,
    /// range deletes too.
    pub async fn reload(&self) -> Result<()> {
        self.read(None, None).await
    }

    /// The copy's health on each shard. One that is being read again is
    /// [`Recovering`](crate::State::Recovering). Times and counters are up to a second old.
    pub fn status(&self) -> Status {
        self.0.status.current()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        self.0.status.watch()
    }

    /// When the whole copy was last known to be current. There is no such time while a new shard
    /// has not been reached.
    pub fn confirmed_at(&self) -> Option<Instant> {
        self.status().shards.values().map(|health| health.confirmed_at).min()?
    }

    /// Ends the mirror, for every clone.
    pub async fn close(&self) {
        self.0.task.shut_down().await;
    }

    fn check_key(&self, key: &[u8]) -> Result<()> {
        let prefix = &self.0.prefix;
        if key.starts_with(prefix) {
            return Ok(());
        }
        let why = format_args!("the key does not start with the mirror's prefix {prefix:?}");
        Err(Error::invalid(why).for_key(&key.into()))
    }

    async fn read(&self, key: Option<Key>, shard: Option<i64>) -> Result<()> {
        self.0.tasks.check_process()?;
        let (waiter, served) = oneshot::channel();
        // Either way, the task lets go of the waiter when it has published or ended.
        let _ = self.0.requests.send(Request { key, shard, waiter: Arc::new(waiter) }).await;
        let _ = served.await;
        if self.0.task.stop.is_cancelled() {
            self.close().await;
        }
        self.snapshot().map(drop)
    }
}

impl_debug!(Mirror, it => prefix: it.0.prefix);
