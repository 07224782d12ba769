//! The builders of subscriptions.

use crate::api::Client;
use crate::cluster::Target;
use crate::requests::{MAX_KEY_BYTES, Reply};
use crate::types::{Error, ErrorKind, Key, Result};
use crate::watch::{Cursor, Notifications, SequenceUpdates, Subscribe};

/// Opens [`Notifications`] when it is awaited.
///
/// It returns once the subscription is live on every shard: each write is then either visible to a
/// read that starts afterwards, or delivered. It fails if a step of that takes longer than the
/// request timeout.
#[derive(Debug)]
#[must_use = "a subscription does nothing until it is awaited"]
pub struct NotificationsBuilder {
    pub(super) client: Client,
    pub(super) request: Subscribe,
}

impl NotificationsBuilder {
    /// Keeps only the keys that start with `prefix`. Gaps always pass, and so does every range
    /// delete that might reach such a key.
    pub fn prefix(mut self, prefix: impl Into<Key>) -> Self {
        self.request.prefix = prefix.into();
        self
    }

    /// Keeps only the keys from `start` up to but not including `end`, in the namespace's key
    /// order. An empty bound is open. Gaps always pass, and so does every range delete that starts
    /// before `end`.
    pub fn range(mut self, start: impl Into<Key>, end: impl Into<Key>) -> Self {
        (self.request.start, self.request.end) = (start.into(), end.into());
        self
    }

    /// Follows only the shard of this partition key, through splits too. Other records of that
    /// shard are not left out.
    pub fn partition_key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.request.target = Target::PartitionKey(key.as_ref().into());
        self
    }

    /// Follows only this shard, and after a split its children. It fails if the shard is gone
    /// already, unless it resumes a cursor of such a subscription.
    pub fn shard(mut self, id: i64) -> Self {
        self.request.target = Target::Shard(id);
        self
    }

    /// Starts after the events that `cursor` has passed, instead of now. Where that history is
    /// gone, there is a [`Gap`](crate::Event::Gap).
    pub fn resume(mut self, cursor: Cursor) -> Self {
        self.request.cursor = Some(cursor);
        self
    }
}

impl IntoFuture for NotificationsBuilder {
    type Output = Result<Notifications>;
    type IntoFuture = Reply<Notifications>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, request } = self;
        client.reply(client.parts().watches.clone().notifications(request, client.keep_alive()))
    }
}

/// Opens [`SequenceUpdates`] when it is awaited. Every later key is then seen, or a higher one.
///
/// ```
/// use oxeye::SequenceUpdate;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let mut updates = client.sequence_updates("/jobs", "jobs").await?;
/// let put = client.put("/jobs", "work").partition_key("jobs").sequence([1]).await?;
/// assert_eq!(updates.try_next().await?, Some(SequenceUpdate::Key(put.key)));
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a subscription does nothing until it is awaited"]
pub struct SequenceUpdatesBuilder {
    pub(super) client: Client,
    pub(super) prefix: Key,
    pub(super) partition_key: Key,
}

impl IntoFuture for SequenceUpdatesBuilder {
    type Output = Result<SequenceUpdates>;
    type IntoFuture = Reply<SequenceUpdates>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, prefix, partition_key } = self;
        if prefix.len() > MAX_KEY_BYTES {
            let error = Error::new(ErrorKind::TooLarge, "the prefix is longer than any key");
            return Reply::failed(error.for_key(&prefix));
        }
        let watches = client.parts().watches.clone();
        client.reply(watches.sequence_updates(prefix, partition_key, client.keep_alive()))
    }
}
