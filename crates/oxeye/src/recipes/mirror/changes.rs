//! The stream of a mirror's changes.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use futures_core::Stream;
use futures_util::stream::{self, BoxStream, StreamExt};

use super::snapshot::Difference;
use super::{Mirror, Snapshot};
use crate::runtime::lock;
use crate::types::{ErrorKind, Record, Result, impl_debug};

/// A change of a [`Mirror`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// The record is new, or has a new version.
    Put(Record),
    /// The key is gone. This is the last record that the stream had for it.
    Delete(Record),
}

impl Change {
    /// The record that came or went.
    pub fn record(&self) -> &Record {
        let (Self::Put(record) | Self::Delete(record)) = self;
        record
    }
}

/// A stream of [`Change`]s, from [`Mirror::changes`]. It keeps its mirror alive.
///
/// Applying the changes in order gives the mirror's state. Nothing is queued: whenever the reader
/// has caught up, it gets the difference between what it has seen and what the mirror holds, in key
/// order. So a slow reader skips versions but misses no key, and holds at most two old snapshots.
///
/// A permanent failure is the last item, and closing the mirror or its client ends the stream.
#[must_use = "changes do nothing unless they are read"]
pub struct Changes(Mutex<BoxStream<'static, Result<Change>>>);

impl Changes {
    pub(super) fn new(mirror: Mirror, seen: Snapshot) -> Self {
        let steps = stream::unfold(Some((mirror, seen)), |state| async move {
            let (mirror, seen) = state?;
            match mirror.wait_until(|now| !now.is(&seen)).await {
                Ok(now) => {
                    let changes = stream::iter(Difference::new(seen, now.clone()).map(Ok));
                    Some((changes.left_stream(), Some((mirror, now))))
                }
                Err(error)
                    if error.kind() == ErrorKind::Closed && mirror.status().failure.is_none() =>
                {
                    None
                }
                Err(error) => Some((stream::iter([Err(error)]).right_stream(), None)),
            }
        });
        Self(Mutex::new(steps.flatten().fuse().boxed()))
    }

    /// The next change, or `None` once the mirror is closed. Cancelling it loses no change.
    pub async fn try_next(&mut self) -> Result<Option<Change>> {
        self.next().await.transpose()
    }

    /// Ends the stream, and lets go of its mirror. It may be called again.
    pub fn close(&self) {
        let _ended = std::mem::replace(&mut *lock(&self.0), stream::empty().boxed());
    }
}

impl Stream for Changes {
    type Item = Result<Change>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Change>>> {
        lock(&self.0).poll_next_unpin(cx)
    }
}

impl_debug!(Changes);
