//! The builder of lists and scans, and the stream of their rows.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::TryStreamExt;
use tokio::sync::mpsc;
use tokio_util::sync::DropGuard;
use tracing::Instrument;

use super::plan::Selection;
use super::shard_scan::Row;
use crate::lane::Target;
use crate::{Client, Key, Reply, Result};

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
    client: Client,
    selection: Selection,
    target: Target,
    row: PhantomData<fn() -> T>,
}

impl<T: Row> Scan<T> {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, selection: Selection::default(), target: Target::Implied, row: PhantomData }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// Selects from `start` up to but not including `end`, in the namespace's key order. An empty
    /// bound is open.
    pub fn range(mut self, start: impl Into<Key>, end: impl Into<Key>) -> Self {
        (self.selection.start, self.selection.end) = (start.into(), end.into());
        self
    }

    /// Selects every key that starts with `prefix`, at any depth. With a range, both must hold.
    pub fn prefix(mut self, prefix: impl Into<Key>) -> Self {
        (self.selection.prefix, self.selection.children_only) = (prefix.into(), false);
        self
    }

    /// Selects the direct children of `parent`: `/a/b` is one of `/a`, and `/a` one of `/`. A slash
    /// at the end of `parent` makes no difference.
    pub fn children(mut self, parent: impl AsRef<[u8]>) -> Self {
        let parent = parent.as_ref();
        self.selection.prefix = [parent.strip_suffix(b"/").unwrap_or(parent), b"/"].concat().into();
        self.selection.children_only = true;
        self
    }

    /// Goes through this index: the selection is of secondary keys, and rows come in their order,
    /// once for each entry. A list still yields primary keys.
    pub fn index(mut self, name: impl Into<Key>) -> Self {
        self.selection.index = Some(name.into());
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
        self.selection.secondary_key = Some(key.into());
        self
    }

    /// Reads only the shard of this partition key. Other records of that shard are not left out.
    pub fn partition_key(mut self, key: impl Into<Key>) -> Self {
        self.target = Target::Partition(key.into());
        self
    }

    /// Reads only this shard. It fails if the shard has been split.
    pub fn shard(mut self, id: i64) -> Self {
        self.target = Target::Shard(id);
        self
    }

    /// Includes the server's own keys, under `__oxia/`. Where a gateway hides those, the scan fails
    /// with [`Unsupported`](crate::ErrorKind::Unsupported), as does one through an index.
    pub fn include_internal_keys(mut self) -> Self {
        self.selection.internal_keys = true;
        self
    }

    /// Reads each shard's rows from one snapshot of that shard. If a call is cut, the scan fails
    /// with [`Unavailable`](crate::ErrorKind::Unavailable) instead of going on in another.
    ///
    /// It takes a [`range`](Self::range). A prefix or an index needs several calls, and is refused.
    pub fn atomic(mut self) -> Self {
        self.selection.atomic = true;
        self
    }

    /// Reads every row into memory.
    pub async fn collect(self) -> Result<Vec<T>> {
        self.await?.try_collect().await
    }

    async fn start(self) -> Result<Rows<T>> {
        let Self { client, selection, target, .. } = self;
        let operation = if T::VALUES { "range_scan" } else { "list" };
        let timer = client.context().metrics.operation(operation);
        let (sender, chunks) = mpsc::channel(1);
        let (context, selection) = (client.context().clone(), Arc::new(selection));
        let scan = async move {
            let result = super::merge::run(&context, &selection, &target, &sender).await;
            timer.finish(result.as_ref().err());
            // An empty chunk shows that the result is whole.
            let _ = sender.send(result.map(|()| Vec::new())).await;
        };
        // In a task, the calls end with the client even if nobody polls the rows.
        let task = client
            .context()
            .tasks
            .spawn_abortable(scan.instrument(tracing::debug_span!("scan", operation)));
        let (chunk, _stop) = (Vec::new().into_iter(), task.stop.drop_guard());
        let mut rows = Rows { chunk, chunks: Some(chunks), _stop, client };
        std::future::poll_fn(|cx| rows.poll_chunk(cx)).await?;
        Ok(rows)
    }
}

impl<T: Row> IntoFuture for Scan<T> {
    type Output = Result<Rows<T>>;
    type IntoFuture = Reply<Rows<T>>;

    fn into_future(self) -> Self::IntoFuture {
        Reply::boxed(self.start())
    }
}

/// The rows of a list or a scan, in key order. Dropping it cancels its calls.
///
/// It ends without an error only if the result is whole. It holds a few MiB per shard at most,
/// beyond the largest record.
#[must_use = "rows do nothing unless they are read"]
pub struct Rows<T> {
    chunk: std::vec::IntoIter<T>,
    chunks: Option<mpsc::Receiver<Result<Vec<T>>>>,
    _stop: DropGuard,
    client: Client,
}

impl<T: Unpin> Rows<T> {
    /// The next row, or `None` at the end. Cancelling it loses no row.
    pub async fn try_next(&mut self) -> Result<Option<T>> {
        TryStreamExt::try_next(self).await
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(chunks) = self.chunks.as_mut().filter(|_| self.chunk.len() == 0) else {
            return Poll::Ready(Ok(()));
        };
        let closed = || Err(self.client.context().tasks.closed_error());
        let chunk = ready!(chunks.poll_recv(cx)).unwrap_or_else(closed);
        if chunk.as_ref().map_or(true, Vec::is_empty) {
            self.chunks = None;
        }
        Poll::Ready(chunk.map(|chunk| self.chunk = chunk.into_iter()))
    }
}

impl<T: Unpin> Stream for Rows<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        self.poll_chunk(cx).map(|filled| filled.map(|()| self.chunk.next()).transpose())
    }
}

impl<T> fmt::Debug for Rows<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").finish_non_exhaustive()
    }
}
