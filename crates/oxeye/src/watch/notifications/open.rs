//! What a notification subscription asks for, and opening it.

use std::sync::Arc;

use oxeye_proto::hash::{HashRange, key_hash};
use tokio::time::timeout;

use super::cursor::Start;
use super::filter::Filter;
use super::queue::EventQueue;
use crate::cluster::Target;
use crate::runtime::KeepAlive;
use crate::stream::PROBE_TIMEOUT;
use crate::types::{Error, ErrorKind, Key, Result};
use crate::watch::{Cursor, Notifications, Watches};

/// A subscription to changes of records. The fields are explained at the methods of
/// [`NotificationsBuilder`](crate::NotificationsBuilder).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Subscribe {
    /// What the keys start with.
    pub prefix: Key,
    /// The first key. Empty is open.
    pub start: Key,
    /// The key just past the last. Empty is open.
    pub end: Key,
    /// The shards to follow.
    pub target: Target,
    /// Where to resume, instead of starting now.
    pub cursor: Option<Cursor>,
}

impl Watches {
    pub(crate) async fn notifications(
        self: Arc<Self>,
        request: Subscribe,
        keep_alive: KeepAlive,
    ) -> Result<Notifications> {
        let (Subscribe { prefix, start, end, target, cursor }, cluster) = (request, &self.cluster);
        let (namespace, time_limit) = (&cluster.config.namespace, cluster.config.request_timeout);
        if let Some(other) = cursor.as_ref().map(Cursor::namespace).filter(|it| it != namespace) {
            let why = format!("the cursor is from the namespace {other:?}, not from {namespace:?}");
            return Err(Error::new(ErrorKind::InvalidCursor, why));
        }
        let mut filter = Filter { prefix, start, end, order: None };
        if filter.has_range() {
            filter.order = Some(cluster.key_order().await?);
        } else if !filter.prefix.is_empty() {
            // The order only spares some range deletes here, which is not worth a long wait.
            let order = timeout(PROBE_TIMEOUT.min(time_limit), cluster.key_order()).await;
            filter.order = order.ok().and_then(Result::ok);
        }
        let hashes = match target {
            Target::Auto => HashRange::ALL,
            Target::PartitionKey(key) => HashRange::point(key_hash(&key)),
            Target::Shard(id) => match cluster.shard_map().await?.by_id(id) {
                Ok(shard) => shard.hashes,
                Err(gone) => cursor.as_ref().and_then(|it| it.hashes_of(id)).ok_or(gone)?,
            },
        };
        let shards = cluster.while_open(cluster.owners(hashes)).await?;
        let start = |shard| (shard, cursor.as_ref().map_or(Start::Now, |it| it.start(shard)));
        let starts = shards.into_iter().map(start).collect();
        let cursor = cursor.unwrap_or_else(|| Cursor::new(namespace));
        let capacity = cluster.config.subscription_buffer;
        let queue =
            Arc::new(EventQueue::new(hashes, filter, cursor, capacity, cluster.tasks.clone()));
        queue.consumer.status.measure(&cluster.metrics, "notifications");
        let id = self.broadcaster.subscribe(&self, queue.clone(), starts);
        let events = Notifications::new(self, queue.clone(), id, keep_alive);
        queue.consumer.status.opened(time_limit).await.map(|()| events)
    }
}
