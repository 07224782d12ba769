//! A stream that has a status.

use futures_util::StreamExt;
use oxeye::{Control, Status, Updates};
use pyo3::prelude::*;

use super::BaseStream;
use super::reader::{Items, Reader, Source, Wait, items, read};
use crate::bridge::{Close, Face, Outcome, Owned, faces};
use crate::convert::arguments::Argument;
use crate::convert::{Result, ToPython};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Subscription")]
pub(crate) struct BaseSubscription(Owned<Controlled<Items>>);

faces! {
    /// An iterator that lasts through outages. Trouble that a retry may mend shows in its `status`,
    /// and only a permanent failure is raised. Closing or dropping it cancels its calls.
    BaseSubscription => Subscription, AsyncSubscription [generic], with: leave, for: iterate
}

pub(super) struct Controlled<S> {
    reader: Reader<S>,
    pub(super) control: Control,
}

impl<S> Controlled<S> {
    pub(super) fn new(control: Control, stream: S) -> Self {
        Self { reader: Reader::new(stream), control }
    }
}

impl<S: Send + 'static> Source for Controlled<S> {
    type Stream = S;

    fn reader(&self) -> &Reader<S> {
        &self.reader
    }
}

impl<S: Send + 'static> Close for Controlled<S> {
    async fn close(&self) -> Result<()> {
        // First, since dropping the stream would leave nothing to wait for.
        self.control.close().await;
        self.reader.close();
        Ok(())
    }
}

/// A word for a `repr`.
pub(crate) fn summary(status: &Status) -> String {
    let trouble = if status.is_healthy() { "recovering" } else { "unhealthy" };
    let open = if status.is_live() { "live" } else { trouble };
    if status.closed { "closed" } else { open }.into()
}

impl BaseSubscription {
    pub(crate) fn new<T: ToPython + Send + 'static>(face: &Face, updates: Updates<T>) -> Self {
        Self(face.own(Controlled::new(updates.control(), items(updates))))
    }

    fn iterate<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        read(py, &self.0, Wait::Iteration, Items::poll_next_unpin)
    }
}

#[pymethods]
impl BaseSubscription {
    /// The next item. After `timeout` it raises `TimeoutError` and loses nothing. Once closed it
    /// raises `ClosedError`.
    #[pyo3(signature = (timeout=None))]
    fn next<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        read(py, &self.0, Wait::Call { timeout }, Items::poll_next_unpin)
    }

    /// The subscription's health now.
    fn status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.control.status()))
    }

    /// A stream of the status: the present one, then one for each change of a shard's state.
    fn watch_status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseStream::statuses(self.0.face(), it.control.watch_status())))
    }

    /// Ends the subscription, and returns once its calls are cancelled.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Subscription", |it| summary(&it.control.status()))
    }
}
