//! The task of a list or a scan, and the stream of its rows.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::TryStreamExt;
use tokio::sync::mpsc;
use tokio_util::sync::DropGuard;
use tracing::Instrument;

use super::shard_scan::Row;
use crate::requests::{Requests, request};
use crate::runtime::{KeepAlive, Task, Tasks};
use crate::types::{Error, ErrorKind, Result, impl_debug};

impl Requests {
    /// Returns once the first rows have come.
    pub(crate) async fn scan<T: Row>(
        &self,
        scan: request::Scan,
        keep_alive: KeepAlive,
    ) -> Result<Rows<T>> {
        let (cluster, scan) = (self.gets.cluster.clone(), Arc::new(scan));
        let (tasks, operation) =
            (cluster.tasks.clone(), if T::VALUES { "range_scan" } else { "list" });
        let timer = cluster.metrics.operation(operation);
        let (sender, chunks) = mpsc::channel(1);
        let scan = async move {
            let result = super::merge::run(&cluster, &scan, &sender).await;
            timer.finish(result.as_ref().err());
            // An empty chunk shows that the result is whole.
            let _ = sender.send(result.map(|()| Vec::new())).await;
        };
        // In a task, the calls end with the client even if nobody polls the rows.
        let task = tasks.spawn_abortable(scan.instrument(tracing::debug_span!("scan", operation)));
        let (chunk, _stop) = (Vec::new().into_iter(), task.stop.clone().drop_guard());
        let mut rows =
            Rows { chunk, chunks: Some(chunks), task, _stop, tasks, _keep_alive: keep_alive };
        std::future::poll_fn(|cx| rows.poll_chunk(cx)).await?;
        Ok(rows)
    }

    /// Reads every row into memory.
    pub(crate) async fn collect<T: Row>(&self, scan: request::Scan) -> Result<Vec<T>> {
        self.scan(scan, KeepAlive::default()).await?.try_collect().await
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
    task: Task,
    _stop: DropGuard,
    tasks: Tasks,
    _keep_alive: KeepAlive,
}

impl<T: Unpin> Rows<T> {
    /// The next row, or `None` at the end. Cancelling it loses no row.
    pub async fn try_next(&mut self) -> Result<Option<T>> {
        TryStreamExt::try_next(self).await
    }

    /// Cancels the calls, and returns once they are. Unless all rows had come by then, the stream
    /// ends with [`Closed`](crate::ErrorKind::Closed). It may be called again.
    pub async fn close(&self) {
        self.task.shut_down().await;
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(chunks) = self.chunks.as_mut().filter(|_| self.chunk.len() == 0) else {
            return Poll::Ready(Ok(()));
        };
        let closed = || match self.tasks.stop.is_cancelled() || self.tasks.has_failed() {
            true => Err(self.tasks.closed_error()),
            false => Err(Error::new(ErrorKind::Closed, "the scan is closed")),
        };
        let chunk = match self.tasks.check_process() {
            Ok(()) => ready!(chunks.poll_recv(cx)).unwrap_or_else(closed),
            Err(forked) => Err(forked),
        };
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

impl_debug!(Rows<T>);
