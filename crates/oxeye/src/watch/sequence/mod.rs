//! The subscription to a sequence's highest key.

mod announcements;
mod progress;
mod watcher;

use std::sync::Arc;

use oxeye_proto::hash::{HashRange, key_hash};

use crate::runtime::KeepAlive;
use crate::stream::{StatusWatch, Updates};
use crate::types::{Key, Result, Status};
use crate::watch::Watches;

/// An item of [`SequenceUpdates`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SequenceUpdate {
    /// The sequence's highest key, which is stored. It is above every key since the last
    /// `Restarted`. Keys in between can be skipped: scan for them.
    Key(Key),
    /// The highest keys were deleted, and the server is using their numbers again. The next key may
    /// be at or below the ones before.
    Restarted,
}

/// The stream from [`Client::sequence_updates`](crate::Client::sequence_updates). It starts with
/// the present highest key, if there is one. A reader that is 1,024 keys behind skips to the
/// newest.
pub type SequenceUpdates = Updates<SequenceUpdate>;

impl SequenceUpdates {
    /// The subscription's health now.
    pub fn status(&self) -> Status {
        self.status_sender().current()
    }

    /// A handle that awaits changes of the subscription's health.
    pub fn watch_status(&self) -> StatusWatch {
        self.status_sender().watch()
    }
}

impl Watches {
    pub(crate) async fn sequence_updates(
        self: Arc<Self>,
        prefix: Key,
        partition_key: Key,
        keep_alive: KeepAlive,
    ) -> Result<SequenceUpdates> {
        let cluster = &self.cluster;
        let shard = cluster.while_open(cluster.owner(&partition_key)).await?;
        let updates = Updates::spawn(&cluster.tasks, keep_alive, |queue| {
            queue.status.measure(&cluster.metrics, "sequence_updates");
            queue.status.replace(None, [shard.id].into_iter());
            watcher::run(
                self.clone(),
                shard,
                HashRange::point(key_hash(&partition_key)),
                prefix,
                queue,
            )
        });
        updates.status_sender().opened(cluster.config.request_timeout).await.map(|()| updates)
    }
}
