//! A stream that has no status: rows, a mirror's changes, and the like.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use oxeye::StatusWatch;
use pyo3::prelude::*;

use super::reader::{Items, Reader, Source, Wait, items, read};
use crate::bridge::{Close, Face, Outcome, Owned, faces};
use crate::convert::arguments::Argument;
use crate::convert::{Failure, Result, ToPython};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Stream")]
pub(crate) struct BaseStream(Owned<Plain>);

faces! {
    /// An iterator that can be closed, also from another thread or task. Dropping it closes it too.
    BaseStream => Stream, AsyncStream [generic], with: leave, for: iterate
}

struct Plain {
    reader: Reader<Items>,
    is_scan: bool,
}

impl Source for Plain {
    type Stream = Items;

    fn reader(&self) -> &Reader<Items> {
        &self.reader
    }

    fn must_be_whole(&self) -> bool {
        self.is_scan
    }
}

impl Close for Plain {
    async fn close(&self) -> Result<()> {
        self.reader.close();
        Ok(())
    }
}

impl BaseStream {
    pub(crate) fn new<T: ToPython, E: Into<Failure>>(
        face: &Face,
        stream: impl futures_util::Stream<Item = std::result::Result<T, E>> + Send + 'static,
    ) -> Self {
        Self(face.own(Plain { reader: Reader::new(items(stream)), is_scan: false }))
    }

    pub(crate) fn rows<T: ToPython>(
        face: &Face,
        rows: impl futures_util::Stream<Item = oxeye::Result<T>> + Send + 'static,
    ) -> Self {
        Self(face.own(Plain { reader: Reader::new(items(rows)), is_scan: true }))
    }

    /// The results of `next` up to the first None. The stream keeps its `source` alive.
    pub(crate) fn repeat<'py, S: Send + Sync + 'static, T: ToPython, F>(
        source: &Owned<S>,
        py: Python<'py>,
        next: impl Fn(Arc<S>) -> F + Send + 'static,
    ) -> Outcome<'py>
    where
        F: Future<Output = Result<Option<T>>> + Send + 'static,
    {
        let items = futures_util::stream::unfold(source.get()?.clone(), move |source| {
            next(source.clone()).map(|item| Some((item.transpose()?, source)))
        });
        Self::new(source.face(), items).to_python(py)
    }

    /// The present status, then each new one.
    pub(crate) fn statuses(face: &Face, watch: StatusWatch) -> Self {
        let statuses =
            futures_util::stream::unfold((watch, true), |(mut watch, is_first)| async move {
                let status =
                    if is_first { watch.wait_for(|_| true).await } else { watch.changed().await };
                Some((Ok::<_, Failure>(status?), (watch, false)))
            });
        Self::new(face, statuses)
    }

    fn iterate<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        read(py, &self.0, Wait::Iteration, Items::poll_next_unpin)
    }
}

#[pymethods]
impl BaseStream {
    /// The next item. After `timeout` it raises `TimeoutError` and loses nothing. At the end it
    /// raises `ClosedError`.
    #[pyo3(signature = (timeout=None))]
    fn next<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        read(py, &self.0, Wait::Call { timeout }, Items::poll_next_unpin)
    }

    /// Ends the stream, and cancels its calls.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Stream", |it| if it.reader.is_closed() { "closed" } else { "open" }.into())
    }
}
