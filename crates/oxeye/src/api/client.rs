//! The handle that users hold.

use std::sync::Arc;

use super::parts::{CloseOnDrop, Parts};
use super::request::{self, Request};
use crate::api::{
    ClientBuilder, Delete, DeleteRange, Get, NotificationsBuilder, Put, Scan,
    SequenceUpdatesBuilder,
};
use crate::cluster::{Cluster, Resources, ShardUpdates, shard_updates};
use crate::requests::Reply;
use crate::runtime::{Config, KeepAlive, Metric, Owner};
use crate::session::{Session, SessionLosses};
use crate::types::{Health, Key, KeyOrder, Record, Result, Shard, Value, impl_debug};

/// A client of one namespace. Clones are cheap and share everything.
///
/// It closes with [`close`](Self::close), or in the background when its last clone, subscription
/// and reply are dropped. It also closes when the runtime in which it was made shuts down, or when
/// one of its tasks panics, as in a token provider. Then every request and stream ends with a
/// [`Closed`](crate::ErrorKind::Closed) error that names the cause. So they do in the child of a
/// fork, which has to make a client of its own.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

impl Client {
    /// Connects with the default options.
    ///
    /// An address is `host`, `host:port` or `[::1]:port`; the default port is 6648. `tls://` in
    /// front turns TLS on. gRPC's `dns:///host:port` and Pulsar's `oxia://host:port/namespace` work
    /// too. Several addresses of one cluster are separated by commas.
    pub async fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::builder(address).connect().await
    }

    /// Starts building a client. `address` is as for [`connect`](Self::connect).
    pub fn builder(address: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::new(address.as_ref())
    }

    pub(crate) async fn open(resources: Arc<Resources>, config: Config) -> Result<Self> {
        let client = Self(Arc::new(Parts::start(resources, config)?));
        let cluster @ Cluster { config, router, .. } = client.cluster();
        if !config.lazy
            && let Err(error) = cluster.while_open(router.first_map(config.request_timeout)).await
        {
            client.close().await;
            return Err(error);
        }
        Ok(client)
    }

    #[inline]
    pub(super) fn parts(&self) -> &Parts {
        &self.0.client.downcast_ref::<CloseOnDrop>().expect("`Parts::start` made it").0
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.parts().cluster
    }

    #[inline]
    pub(super) fn into_keep_alive(self) -> KeepAlive {
        KeepAlive(Some(self.0))
    }

    pub(super) fn keep_alive(&self) -> KeepAlive {
        self.clone().into_keep_alive()
    }

    /// The reply to an operation that takes several steps.
    pub(super) fn reply<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Reply<T> {
        Reply::boxed(work).keeping(self.keep_alive())
    }

    /// Takes a [request](crate::request) that is plain data, and gives its builder to await.
    #[inline]
    pub fn execute<R: Request>(&self, request: R) -> R::Builder {
        request.bind(self.clone())
    }

    /// Creates or overwrites a record.
    ///
    /// Writes to one shard take effect in the order in which they were sent, whether or not their
    /// replies are awaited. A get can overtake a write that has not been answered.
    #[inline]
    pub fn put(&self, key: impl Into<Key>, value: impl Into<Value>) -> Put {
        self.execute(request::Put::new(key, value))
    }

    /// Reads a record. The result is `None` if there is none.
    #[inline]
    pub fn get(&self, key: impl Into<Key>) -> Get {
        self.execute(request::Get::new(key))
    }

    /// Deletes a record. The result says whether there was one.
    pub fn delete(&self, key: impl Into<Key>) -> Delete {
        self.execute(request::Delete::new(key))
    }

    /// Deletes the records from `start` up to but not including `end`, in the namespace's key
    /// order. It is atomic on each shard, but not across shards.
    pub fn delete_range(&self, start: impl Into<Key>, end: impl Into<Key>) -> DeleteRange {
        self.execute(request::DeleteRange::new(start, end))
    }

    /// Streams keys, in the namespace's key order.
    pub fn list(&self) -> Scan<Key> {
        self.execute(request::List::default())
    }

    /// Streams records, in the namespace's key order.
    pub fn range_scan(&self) -> Scan<Record> {
        self.execute(request::Scan::default())
    }

    /// Subscribes to the changes of records.
    pub fn notifications(&self) -> NotificationsBuilder {
        self.execute(request::Subscribe::default())
    }

    /// Subscribes to the highest key of the sequence that puts with this prefix and this partition
    /// key make.
    pub fn sequence_updates(
        &self,
        prefix: impl Into<Key>,
        partition_key: impl Into<Key>,
    ) -> SequenceUpdatesBuilder {
        let (prefix, partition_key) = (prefix.into(), partition_key.into());
        SequenceUpdatesBuilder { client: self.clone(), prefix, partition_key }
    }

    /// The namespace's shards, by rising hash. Empty while a [lazy](ClientBuilder::lazy) client has
    /// not reached a server.
    pub fn shards(&self) -> Vec<Shard> {
        self.cluster().shards()
    }

    /// Subscribes to the shards: the current ones first, then all of them after each change.
    pub fn shard_updates(&self) -> ShardUpdates {
        shard_updates(self.cluster(), self.keep_alive())
    }

    /// The health of the subscription that keeps the shards current.
    pub fn assignments_health(&self) -> Health {
        self.cluster().router.health()
    }

    /// The order of the namespace's keys. The first call may cost one small request.
    pub async fn key_order(&self) -> Result<KeyOrder> {
        self.cluster().key_order().await
    }

    /// The session that owns this client's ephemeral records with this partition key, or with this
    /// key and none. It is started if there is none.
    pub async fn session(&self, key: impl AsRef<[u8]>) -> Result<Session> {
        self.parts().sessions.for_key(key.as_ref()).await
    }

    /// Announces each session that this client loses from now on.
    pub fn session_losses(&self) -> SessionLosses {
        self.parts().sessions.losses(self.keep_alive())
    }

    /// The client's metrics since it was made, or `None` unless it
    /// [collects](ClientBuilder::collect_metrics) them. Those of the shard assignments are in
    /// [`assignments_health`](Self::assignments_health).
    pub fn metrics(&self) -> Option<Vec<Metric>> {
        self.cluster().metrics.snapshot()
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.cluster().config.namespace
    }

    /// The name that this client's sessions and ephemeral records bear.
    pub fn identity(&self) -> &str {
        str::from_utf8(&self.cluster().identity).expect("it was made from a string")
    }

    /// Whether the client is closed or closing.
    pub fn is_closed(&self) -> bool {
        self.cluster().is_closing()
    }

    /// Closes the client, for every clone.
    ///
    /// Subscriptions, scans and gets end at once, and their calls are cancelled on the server.
    /// Writes that were already sent or queued get one attempt and up to 5 s. Then the sessions
    /// end, which removes the ephemeral records. Last, this waits for callbacks that are running.
    /// It may be called from inside one, and more than once.
    pub async fn close(&self) {
        self.parts().close().await;
    }
}

impl_debug!(Client, it => namespace: it.namespace(), identity: it.identity());
