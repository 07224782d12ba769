//! The builders of writes.

use super::request::{self, Ephemeral};
use crate::api::Client;
use crate::cluster::Target;
use crate::requests::Reply;
use crate::session::Session;
use crate::types::{Key, PutResult, Result};

macro_rules! write_builder {
    ($name:ident -> $output:ty) => {
        impl $name {
            /// Picks the shard by this key instead. Records with one partition key share a shard,
            /// and must be read and deleted with it too.
            pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
                self.request.target = Target::PartitionKey(key.into());
                self
            }

            /// Goes to this shard, whatever the key, and replaces a partition key. It fails if the
            /// shard has been split.
            pub fn shard(mut self, id: i64) -> Self {
                self.request.target = Target::Shard(id);
                self
            }

            /// Allows the client to send the write again when it cannot tell whether it was
            /// applied. It may then take effect twice, and one of those times after
            /// newer writes. Without this, the caller gets
            /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
            pub fn repeatable(mut self) -> Self {
                self.request.repeatable = true;
                self
            }

            /// Fixes the write's place in its shard's order, waits for room, and returns the future
            /// of its reply. The write goes ahead even if that is dropped. An error here means that
            /// nothing was sent. Dropping this future withdraws a write that has no room yet.
            pub async fn send(self) -> Result<Reply<$output>> {
                let reply = self.client.parts().requests.send(self.request).await?;
                Ok(reply.keeping(self.client.into_keep_alive()))
            }

            /// Fixes the write's place in its shard's order now, from any thread and without
            /// waiting, and returns the future of its reply. Dropping that withdraws a write that
            /// has not left yet. Awaiting the builder does the same.
            #[inline]
            pub fn enqueue(self) -> Reply<$output> {
                let reply = self.client.parts().requests.write(self.request);
                reply.keeping(self.client.into_keep_alive())
            }
        }

        impl IntoFuture for $name {
            type Output = Result<$output>;
            type IntoFuture = Reply<$output>;

            #[inline]
            fn into_future(self) -> Reply<$output> {
                self.enqueue()
            }
        }
    };
}

write_builder!(Put -> PutResult);
write_builder!(Delete -> bool);
write_builder!(DeleteRange -> ());

/// A put, from [`Client::put`]. Await it, or [`send`](Self::send) it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// // Both are on their way before either is answered, and they apply in this order.
/// let first = client.put("/jobs", "a").partition_key("jobs").sequence([1]).send().await?;
/// let second = client.put("/jobs", "b").partition_key("jobs").sequence([1]).send().await?;
/// assert_eq!(first.await?.key, "/jobs-00000000000000000001");
/// assert_eq!(second.await?.key, "/jobs-00000000000000000002");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a write does nothing until it is awaited or sent"]
pub struct Put {
    pub(super) client: Client,
    pub(super) request: request::Put,
}

impl Put {
    fn with(mut self, set: impl FnOnce(&mut request::Put)) -> Self {
        set(&mut self.request);
        self
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) if the record exists.
    pub fn if_absent(self) -> Self {
        self.if_version(request::Put::ABSENT)
    }

    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) unless the record has this version id.
    pub fn if_version(self, id: i64) -> Self {
        self.with(|put| put.if_version = Some(id))
    }

    /// Ties the record to this client's session on its shard, which is started if there is none.
    /// The record goes when the client closes or the session is lost.
    ///
    /// Under the natural key order, Oxia would keep a record whose key starts with a letter, a
    /// digit or one of `_~=:@`. Such a put fails there with
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn ephemeral(self) -> Self {
        self.with(|put| put.ephemeral = Ephemeral::Current)
    }

    /// Ties the record to this very session. If that has ended, the put fails with
    /// [`SessionLost`](crate::ErrorKind::SessionLost) instead of starting another.
    pub fn ephemeral_in(self, session: &Session) -> Self {
        self.with(|put| put.ephemeral = Ephemeral::In(session.clone()))
    }

    /// Makes the key a prefix, to which the server appends one number for each delta: the same
    /// number of the sequence's highest key, plus the delta. It needs a partition key, a first
    /// delta above zero, and from 1 to 32 deltas.
    pub fn sequence(self, deltas: impl IntoIterator<Item = u64>) -> Self {
        self.with(|put| put.sequence = Some(deltas.into_iter().collect()))
    }

    /// Enters the record into the index `name` under `key`. It may be called again, for the same
    /// index too, up to 1,024 times. The next put of the record replaces all its entries.
    pub fn index(self, name: impl Into<Key>, key: impl Into<Key>) -> Self {
        self.with(|put| put.indexes.push((name.into(), key.into())))
    }

    /// Stores this version id and modification count instead of the next ones, as a migration
    /// might. The shard's counter stays as it is, so its ids can then repeat.
    pub fn override_version(self, id: i64, modifications: i64) -> Self {
        self.with(|put| put.override_version_id = Some(id)).override_modifications(modifications)
    }

    /// Stores this modification count instead of the next one, as a restore does. The version id
    /// is the shard's next.
    pub fn override_modifications(self, count: i64) -> Self {
        self.with(|put| put.override_modifications = Some(count))
    }

    /// Fails as the put would if it breaks a rule or a limit that holds on every server. It sends
    /// nothing.
    pub fn check(self) -> Result<()> {
        self.request.check()
    }
}

/// A delete, from [`Client::delete`]. Await it, or [`send`](Self::send) it.
#[derive(Debug)]
#[must_use = "a write does nothing until it is awaited or sent"]
pub struct Delete {
    pub(super) client: Client,
    pub(super) request: request::Delete,
}

impl Delete {
    /// Fails with [`Conflict`](crate::ErrorKind::Conflict) unless the record exists and has this
    /// version id.
    pub fn if_version(mut self, id: i64) -> Self {
        self.request.if_version = Some(id);
        self
    }
}

/// A range delete, from [`Client::delete_range`]. Await it, or [`send`](Self::send) it.
///
/// If some shards apply it and others fail, the error is
/// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
#[derive(Debug)]
#[must_use = "a write does nothing until it is awaited or sent"]
pub struct DeleteRange {
    pub(super) client: Client,
    pub(super) request: request::DeleteRange,
}
