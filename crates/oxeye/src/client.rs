//! The handle that users hold.

use std::fmt;
use std::sync::Arc;

use crate::config::Config;
use crate::context::Context;
use crate::shared::Resources;
use crate::{
    ClientBuilder, Delete, DeleteRange, Get, Health, Key, KeyOrder, NotificationsBuilder, Put,
    Record, Result, Scan, SequenceUpdatesBuilder, Session, SessionLosses, Shard, ShardUpdates,
    Value,
};

/// A client of one namespace. Clones are cheap and share everything.
///
/// It closes with [`close`](Self::close), or in the background when its last clone, subscription
/// and reply are dropped. It also closes when the runtime in which it was made shuts down, or when
/// one of its tasks panics, as in a token provider. Then every request and stream ends with a
/// [`Closed`](crate::ErrorKind::Closed) error that names the cause.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

/// Tasks hold the context but not this, so they do not keep the client alive.
struct Owner {
    context: Arc<Context>,
    closes: bool,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.closes {
            self.context.begin_close();
        }
    }
}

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
        let client =
            Self(Arc::new(Owner { context: Context::start(resources, config)?, closes: true }));
        let context @ Context { config, router, .. } = &**client.context();
        if !config.lazy
            && let Err(error) = context.while_open(router.first_map(config.request_timeout)).await
        {
            client.close().await;
            return Err(error);
        }
        Ok(client)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// A handle for one of the client's own tasks, which does not keep the client alive.
    pub(crate) fn for_task(&self) -> Self {
        Self(Arc::new(Owner { context: self.context().clone(), closes: false }))
    }

    /// Creates or overwrites a record.
    ///
    /// Writes to one shard take effect in the order in which they were sent, whether or not their
    /// replies are awaited. A get can overtake a write that has not been answered.
    pub fn put(&self, key: impl Into<Key>, value: impl Into<Value>) -> Put {
        Put::new(self.clone(), key.into(), value.into())
    }

    /// Reads a record. The result is `None` if there is none.
    pub fn get(&self, key: impl Into<Key>) -> Get {
        Get::new(self.clone(), key.into())
    }

    /// Deletes a record. The result says whether there was one.
    pub fn delete(&self, key: impl Into<Key>) -> Delete {
        Delete::new(self.clone(), key.into())
    }

    /// Deletes the records from `start` up to but not including `end`, in the namespace's key
    /// order. It is atomic on each shard, but not across shards.
    pub fn delete_range(&self, start: impl Into<Key>, end: impl Into<Key>) -> DeleteRange {
        DeleteRange::new(self.clone(), start.into(), end.into())
    }

    /// Streams keys, in the namespace's key order.
    pub fn list(&self) -> Scan<Key> {
        Scan::new(self.clone())
    }

    /// Streams records, in the namespace's key order.
    pub fn range_scan(&self) -> Scan<Record> {
        Scan::new(self.clone())
    }

    /// Subscribes to the changes of records.
    pub fn notifications(&self) -> NotificationsBuilder {
        NotificationsBuilder::new(self.clone())
    }

    /// Subscribes to the highest key of the sequence that puts with this prefix and this partition
    /// key make.
    pub fn sequence_updates(
        &self,
        prefix: impl Into<Key>,
        partition_key: impl Into<Key>,
    ) -> SequenceUpdatesBuilder {
        SequenceUpdatesBuilder::new(self.clone(), prefix.into(), partition_key.into())
    }

    /// The namespace's shards, by rising hash. Empty while a [lazy](ClientBuilder::lazy) client has
    /// not reached a server.
    pub fn shards(&self) -> Vec<Shard> {
        self.context().router.current().map(|map| map.to_public()).unwrap_or_default()
    }

    /// Subscribes to the shards: the current ones first, then all of them after each change.
    pub fn shard_updates(&self) -> ShardUpdates {
        crate::subscription::shard_updates(self.clone())
    }

    /// The health of the subscription that keeps the shards current.
    pub fn assignments_health(&self) -> Health {
        self.context().router.health()
    }

    /// The order of the namespace's keys. The first call may cost one small request.
    pub async fn key_order(&self) -> Result<KeyOrder> {
        self.context().key_order().await
    }

    /// The session that owns this client's ephemeral records with this partition key, or with this
    /// key and none. It is started if there is none.
    pub async fn session(&self, key: impl AsRef<[u8]>) -> Result<Session> {
        let hash = oxeye_proto::hash::key_hash(key.as_ref());
        self.context().while_open(crate::session::for_hash(self.context(), hash)).await
    }

    /// Announces each session that this client loses from now on.
    pub fn session_losses(&self) -> SessionLosses {
        crate::session::losses(self.clone())
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.context().config.namespace
    }

    /// The name that this client's sessions and ephemeral records bear.
    pub fn identity(&self) -> &str {
        str::from_utf8(&self.context().identity).expect("it was made from a string")
    }

    /// Whether the client is closed or closing.
    pub fn is_closed(&self) -> bool {
        self.context().is_closing()
    }

    /// Closes the client, for every clone.
    ///
    /// Subscriptions, scans and gets end at once, and their calls are cancelled on the server.
    /// Writes that were already sent or queued get one attempt and up to 5 s. Then the sessions
    /// end, which removes the ephemeral records. Last, this waits for callbacks that are running.
    /// It may be called from inside one, and more than once.
    pub async fn close(&self) {
        self.context().close().await;
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("namespace", &self.namespace())
            .field("identity", &self.identity())
            .finish_non_exhaustive()
    }
}
