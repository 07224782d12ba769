//! Lets any number of threads and tasks read one stream, and any of them close it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use oxeye::ErrorKind;
use pyo3::prelude::*;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::bridge::{Outcome, Owned, within};
use crate::convert::arguments::{self, Argument};
use crate::convert::{Failure, Result, ToPython};

/// A stream whose type Python need not know.
pub(super) type Items = BoxStream<'static, Result<Py<PyAny>>>;

pub(super) fn items<T: ToPython, E: Into<Failure>>(
    stream: impl Stream<Item = std::result::Result<T, E>> + Send + 'static,
) -> Items {
    let convert = |item: T| Python::attach(|py| Ok(item.to_python(py)?.unbind()));
    stream.map(move |item| item.map_err(Into::into).and_then(convert)).fuse().boxed()
}

pub(super) struct Reader<S> {
    /// A stream wakes only its last reader, so the others queue here.
    stream: Mutex<Option<S>>,
    closed: CancellationToken,
    reads: AtomicU8,
}

impl<S> Reader<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream: Mutex::new(Some(stream)), closed: Default::default(), reads: 0.into() }
    }

    /// `None` is the end. It is safe to drop, since `poll` takes an item only as it returns it.
    pub(super) async fn read<T>(
        &self,
        mut poll: impl FnMut(&mut S, &mut Context<'_>) -> Poll<Option<Result<T>>>,
    ) -> Result<Option<T>> {
        let mut slot = self.stream.lock().await;
        let Some(stream) = &mut *slot else { return Ok(None) };
        match self.closed.run_until_cancelled(std::future::poll_fn(|cx| poll(stream, cx))).await {
            Some(item) => item.transpose(),
            None => {
                *slot = None;
                Ok(None)
            }
        }
    }

    /// Gives way after every 256 reads, so that a flood keeps out neither other tasks nor Ctrl-C.
    pub(super) async fn take_turns(&self) {
        if self.reads.fetch_add(1, Relaxed) == u8::MAX {
            tokio::task::yield_now().await;
        }
    }

    /// `None` while somebody reads.
    pub(super) fn when_idle(&self, action: impl FnMut(&mut S)) -> Option<()> {
        self.stream.try_lock().ok().map(|mut slot| slot.iter_mut().for_each(action))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// It does not wait for a reader, which may be the very thread that a signal has interrupted.
    pub(super) fn close(&self) {
        self.closed.cancel();
        if let Ok(mut slot) = self.stream.try_lock() {
            *slot = None;
        }
    }
}

/// What a class with `next` and `__next__` holds.
pub(super) trait Source: Send + Sync + 'static {
    type Stream: Send;

    fn reader(&self) -> &Reader<Self::Stream>;

    /// Whether closing it early is an error for its reader, who would take the part for the whole.
    fn must_be_whole(&self) -> bool {
        false
    }
}

/// What a read does at the end of the stream, and how long it waits.
pub(super) enum Wait<'a, 'py> {
    Iteration,
    Call { timeout: Option<&'a Argument<'py>> },
}

pub(super) fn read<'py, S: Source, T: ToPython + Send>(
    py: Python<'py>,
    source: &Owned<S>,
    wait: Wait<'_, 'py>,
    poll: impl FnMut(&mut S::Stream, &mut Context<'_>) -> Poll<Option<Result<T>>> + Send + 'static,
) -> Outcome<'py> {
    let (is_iteration, limit) = match wait {
        Wait::Iteration => (true, None),
        Wait::Call { timeout } => (false, arguments::timeout(timeout)?),
    };
    source.start(py, true, |it, face| async move {
        let reader = it.reader();
        reader.take_turns().await;
        within(limit, "nothing came", reader.read(poll)).await??.ok_or_else(|| {
            match is_iteration && !(reader.is_closed() && it.must_be_whole()) {
                true => face.stop(),
                false => Failure::new(ErrorKind::Closed, "the stream is closed, or at its end"),
            }
        })
    })
}
