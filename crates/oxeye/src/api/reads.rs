//! The builders of gets, lists and scans.

use std::marker::PhantomData;

use futures_util::TryStreamExt;

use super::request::{self, Comparison};
use crate::api::Client;
use crate::cluster::Target;
use crate::requests::{Reply, Row, Rows};
use crate::types::{Key, Record, Result};

/// A get, from [`Client::get`]. Await it.
///
/// A get of the nearest key, or through an index, asks every shard unless it names a partition key
/// or a shard.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// client.put("/users/7", "Ada").index("email", "ada@example.com").await?;
///
/// assert_eq!(client.get("/users/9").await?, None);
/// assert_eq!(client.get("/users/9").floor().await?.unwrap().key, "/users/7");
/// assert_eq!(client.get("ada@example.com").index("email").await?.unwrap().value, "Ada");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a get does nothing until it is awaited"]
pub struct Get {
    pub(super) client: Client,
    pub(super) request: request::Get,
}

impl Get {
    fn compare(mut self, comparison: Comparison) -> Self {
        self.request.comparison = comparison;
        self
    }

    /// Reads the greatest key at or below the given one.
    pub fn floor(self) -> Self {
        self.compare(Comparison::Floor)
    }

    /// Reads the least key at or above the given one.
    pub fn ceiling(self) -> Self {
        self.compare(Comparison::Ceiling)
    }

    /// Reads the greatest key below the given one.
    pub fn lower(self) -> Self {
        self.compare(Comparison::Lower)
    }

    /// Reads the least key above the given one.
    pub fn higher(self) -> Self {
        self.compare(Comparison::Higher)
    }

    /// Takes the key as a secondary key of this index. Of several records with one secondary key it
    /// reads the first, but the last if that key is below the given one.
    pub fn index(mut self, name: impl Into<Key>) -> Self {
        self.request.index = Some(name.into());
        self
    }

    /// Leaves the value out.
    pub fn without_value(mut self) -> Self {
        self.request.without_value = true;
        self
    }

    /// Asks only the shard of this partition key.
    pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
        self.request.target = Target::PartitionKey(key.into());
        self
    }

    /// Asks only this shard. It fails if the shard has been split.
    pub fn shard(mut self, id: i64) -> Self {
        self.request.target = Target::Shard(id);
        self
    }
}

impl IntoFuture for Get {
    type Output = Result<Option<Record>>;
    type IntoFuture = Reply<Option<Record>>;

    #[inline]
    fn into_future(self) -> Self::IntoFuture {
        let reply = self.client.parts().requests.get(self.request);
        reply.keeping(self.client.into_keep_alive())
    }
}

/// A list of keys or a scan of records, from [`Client::list`] or [`Client::range_scan`]. Await it
/// for a stream of [`Rows`], or [`collect`](Self::collect) it. By default it selects everything.
///
/// One range of one shard is read from one snapshot, unless its call is cut and has to go on in
/// another. Shards, the levels of a prefix, and the records of an index are read at different times.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// for key in ["/app/b", "/app/a/deep", "/app/a", "/other"] {
///     client.put(key, "v").await?;
/// }
/// assert_eq!(client.list().children("/app").collect().await?, ["/app/a", "/app/b"]);
///
/// let mut records = client.range_scan().prefix("/app/").await?;
/// while let Some(record) = records.try_next().await? {
///     println!("{} = {}", record.key, record.value);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a scan does nothing until it is awaited"]
pub struct Scan<T> {
    pub(super) client: Client,
    pub(super) request: request::Scan,
    pub(super) row: PhantomData<fn() -> T>,
}

impl<T: Row> Scan<T> {
    /// Selects from `start` up to but not including `end`, in the namespace's key order. An empty
    /// bound is open.
    pub fn range(mut self, start: impl Into<Key>, end: impl Into<Key>) -> Self {
        (self.request.start, self.request.end) = (start.into(), end.into());
        self
    }

    /// Selects every key that starts with `prefix`, at any depth. With a range, both must hold.
    pub fn prefix(mut self, prefix: impl Into<Key>) -> Self {
        (self.request.prefix, self.request.children_only) = (prefix.into(), false);
        self
    }

    /// Selects the direct children of `parent`: `/a/b` is one of `/a`, and `/a` one of `/`. A slash
    /// at the end of `parent` makes no difference.
    pub fn children(mut self, parent: impl AsRef<[u8]>) -> Self {
        let parent = parent.as_ref();
        self.request.prefix = [parent.strip_suffix(b"/").unwrap_or(parent), b"/"].concat().into();
        self.request.children_only = true;
        self
    }

    /// Goes through this index: the selection is of secondary keys, and rows come in their order,
    /// once for each entry. A list still yields primary keys.
    pub fn index(mut self, name: impl Into<Key>) -> Self {
        self.request.index = Some(name.into());
        self
    }

    /// Selects the records that have this very secondary key in the [`index`](Self::index). With a
    /// range or a prefix, those must hold too.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// for (key, owner) in [("/a", "bob"), ("/b", "bobby"), ("/c", "bob")] {
    ///     client.put(key, "v").index("owner", owner).await?;
    /// }
    /// let owned = client.list().index("owner").secondary_key("bob").collect().await?;
    /// assert_eq!(owned, ["/a", "/c"]);
    /// # Ok(()) }
    /// ```
    pub fn secondary_key(mut self, key: impl Into<Key>) -> Self {
        self.request.secondary_key = Some(key.into());
        self
    }

    /// Reads only the shard of this partition key. Other records of that shard are not left out.
    pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
        self.request.target = Target::PartitionKey(key.into());
        self
    }

    /// Reads only this shard. It fails if the shard has been split.
    pub fn shard(mut self, id: i64) -> Self {
        self.request.target = Target::Shard(id);
        self
    }

    /// Includes the server's own keys, under `__oxia/`. Where a gateway hides those, the scan fails
    /// with [`Unsupported`](crate::ErrorKind::Unsupported), as does one through an index.
    ///
    /// On Oxia, a `range_scan` that takes in `__oxia/notifications/` is refused: it can crash that.
    pub fn include_internal_keys(mut self) -> Self {
        self.request.internal_keys = true;
        self
    }

    /// Reads each shard's rows from one snapshot of that shard. If a call is cut, the scan fails
    /// with [`Unavailable`](crate::ErrorKind::Unavailable) instead of going on in another.
    ///
    /// It takes a [`range`](Self::range). A prefix or an index needs several calls, and is refused.
    pub fn atomic(mut self) -> Self {
        self.request.atomic = true;
        self
    }

    /// Fails as the scan would if its options do not go together. It sends nothing.
    pub fn check(&self) -> Result<()> {
        self.request.validate()
    }

    /// Reads every row into memory.
    pub async fn collect(self) -> Result<Vec<T>> {
        self.await?.try_collect().await
    }
}

impl<T: Row> IntoFuture for Scan<T> {
    type Output = Result<Rows<T>>;
    type IntoFuture = Reply<Rows<T>>;

    fn into_future(self) -> Self::IntoFuture {
        let (requests, keep_alive) =
            (self.client.parts().requests.clone(), self.client.keep_alive());
        self.client.reply(async move { requests.scan(self.request, keep_alive).await })
    }
}
