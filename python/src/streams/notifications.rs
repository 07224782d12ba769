//! The subscription to the changes of records.

use std::pin::pin;
use std::task::{Context, Poll};

use oxeye::Notifications as Events;
use pyo3::prelude::*;

use super::reader::{Source, Wait, read};
use super::subscription::Controlled;
use super::{BaseStream, summary};
use crate::bridge::{Face, Outcome, Owned, faces};
use crate::convert::arguments::Argument;
use crate::convert::{Failure, Result};

#[pyclass(frozen, subclass, module = "oxeye._native", name = "_Notifications")]
pub(crate) struct BaseNotifications(Owned<Controlled<Events>>);

faces! {
    /// An iterator of events that lasts through outages. Where some may have been missed, it gives
    /// a `Gap`. Only a permanent failure is raised. Closing or dropping it cancels its calls.
    BaseNotifications => Notifications, AsyncNotifications, with: leave, for: iterate
}

/// These futures keep their state in the subscription, so each poll can make a new one.
fn poll<T>(
    read: impl Future<Output = oxeye::Result<Option<T>>>,
    cx: &mut Context<'_>,
) -> Poll<Option<Result<T>>> {
    pin!(read).poll(cx).map(|item| item.map_err(Failure::from).transpose())
}

impl BaseNotifications {
    pub(crate) fn new(face: &Face, events: Events) -> Self {
        Self(face.own(Controlled::new(events.control(), events)))
    }

    fn iterate<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        read(py, &self.0, Wait::Iteration, |it, cx| poll(it.try_next(), cx))
    }
}

#[pymethods]
impl BaseNotifications {
    /// The next event. After `timeout` it raises `TimeoutError` and loses nothing. Once closed it
    /// raises `ClosedError`.
    #[pyo3(signature = (timeout=None))]
    fn next<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        read(py, &self.0, Wait::Call { timeout }, |it, cx| poll(it.try_next(), cx))
    }

    /// Like `next`, for the events of a batch, or the rest of it. All are from one shard.
    #[pyo3(signature = (timeout=None))]
    fn next_batch<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        read(py, &self.0, Wait::Call { timeout }, |it, cx| poll(it.next_batch(), cx))
    }

    /// Like `next_batch`, but the batch stays until `acknowledge`: the cursor is before it, and the
    /// next call returns it again.
    #[pyo3(signature = (timeout=None))]
    fn receive<'py>(&self, py: Python<'py>, timeout: Option<&Argument<'py>>) -> Outcome<'py> {
        read(py, &self.0, Wait::Call { timeout }, |it, cx| poll(it.receive(), cx))
    }

    /// Moves past the batch that `receive` has returned, if there is one.
    fn acknowledge(&self) -> Result<()> {
        let busy = || Failure::invalid("another thread or task is reading the subscription");
        self.0.with(|it| it.reader().when_idle(Events::acknowledge).ok_or_else(busy))
    }

    /// The position after the last batch whose events have all been handed over, as text to store
    /// and to give to `resume`. That misses nothing, and repeats the part of a batch that was read.
    fn cursor(&self) -> Result<String> {
        self.0.with(|it| Ok(it.control.cursor().expect("notifications have one").to_string()))
    }

    /// The subscription's health now.
    fn status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(it.control.status()))
    }

    /// A stream of the status: the present one, then one for each change of a shard's state.
    fn watch_status<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.read(py, |it| Ok(BaseStream::statuses(self.0.face(), it.control.watch_status())))
    }

    /// Ends the subscription, and returns once the calls that only it needed are cancelled.
    fn close<'py>(&self, py: Python<'py>) -> Outcome<'py> {
        self.0.close(py)
    }

    fn __repr__(&self) -> String {
        self.0.repr("Notifications", |it| summary(&it.control.status()))
    }
}
