//! The future of an operation's reply.

mod buffer;
mod decode;

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use sync_wrapper::SyncWrapper;
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::{BoxFuture, KeepAlive, Tasks};
use crate::types::{Error, ErrorKind, Key, Result, impl_debug};

pub(crate) use buffer::{Answer, Delivery, ReplySlot, ReplyWriter, SLOTS};
pub(crate) use decode::Decode;

/// The reply to one operation. It borrows nothing, and keeps its client alive.
///
/// Dropping the reply of a write's `send` does not withdraw the write. Dropping that of a plain
/// `.await` withdraws a write that has not left yet.
pub struct Reply<T>(Pending<T>);

struct Pending<T> {
    stage: Stage<T>,
    keep_alive: KeepAlive,
}

impl<T> Stage<T> {
    #[inline]
    fn reply(self) -> Reply<T> {
        Reply(Pending { stage: self, keep_alive: KeepAlive::default() })
    }
}

enum Stage<T> {
    Queued {
        slot: ReplySlot,
        /// The server does not repeat it.
        key: Key,
        poll: fn(&mut ReplySlot, &Key, &mut Context<'_>) -> Poll<Result<T>>,
    },
    /// The operation has to wait for room, or takes several requests.
    Boxed(SyncWrapper<BoxFuture<Result<T>>>),
}

impl<T: Send + 'static> Reply<T> {
    #[inline]
    pub(crate) fn queued(key: Key, mut slot: ReplySlot) -> Self
    where
        T: Decode,
    {
        slot.is_write = T::IS_WRITE;
        Stage::Queued { slot, key, poll }.reply()
    }

    pub(crate) fn boxed(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Stage::Boxed(SyncWrapper::new(Box::pin(future))).reply()
    }

    /// Makes it fit for a user to hold.
    #[inline]
    pub(crate) fn keeping(self, keep_alive: KeepAlive) -> Self {
        Self(Pending { keep_alive, ..self.0 })
    }

    /// Whether the operation goes on while this is not polled.
    #[inline]
    pub(crate) fn is_sent(&self) -> bool {
        !matches!(self.0.stage, Stage::Boxed(_))
    }

    /// Lets a user's operation go on in a task, until the result is dropped.
    pub(crate) fn in_background(self) -> Self {
        let keep_alive = self.0.keep_alive.clone();
        let tasks = keep_alive.0.as_ref().map(|owner| &owner.tasks);
        let Some(tasks) = tasks.filter(|tasks| !tasks.has_failed()) else { return self };
        let task = AbortOnDropHandle::new(tasks.runtime().spawn(self));
        Self::boxed(async { task.await.unwrap_or_else(|_| Err(Error::closed())) })
            .keeping(keep_alive)
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self::boxed(async { Err(error) })
    }
}

fn poll<T: Decode>(slot: &mut ReplySlot, key: &Key, cx: &mut Context<'_>) -> Poll<Result<T>> {
    let read = |whole: &Answer, part: &[u8]| {
        T::decode(whole, part, key).map_err(|error| T::unanswered(error.on_shard(whole.shard)))
    };
    // Where nobody answers, as when the runtime stops, a write may be anywhere on its way.
    let result = ready!(slot.poll(cx, read));
    Poll::Ready(result.unwrap_or_else(|| Err(T::unanswered(Error::closed()))))
        .map_err(|error| error.for_key(key))
}

/// Says why the client is closed, if its tasks died and so could not.
#[cold]
fn explain(error: Error, tasks: &Tasks) -> Error {
    let is_closed = |error: &Error| error.kind() == ErrorKind::Closed && tasks.has_failed();
    let explained = if is_closed(&error) {
        tasks.closed_error()
    } else if error.may_have_applied() && error.cause().is_some_and(is_closed) {
        Error::outcome_unknown(tasks.closed_error())
    } else {
        return error;
    };
    error.key().into_iter().fold(explained, Error::for_key)
}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let Pending { stage, keep_alive: KeepAlive(owner) } = &mut self.0;
        let tasks = owner.as_deref().map(|owner| &owner.tasks);
        if let Some(Err(forked)) = tasks.map(Tasks::check_process) {
            // The parent goes on with a write that was queued before the fork.
            let is_write = matches!(stage, Stage::Queued { slot, .. } if slot.is_write);
            return Poll::Ready(Err(if is_write {
                Error::outcome_unknown(forked)
            } else {
                forked
            }));
        }
        let result = match stage {
            Stage::Boxed(future) => {
                let _inside = tasks.map(|tasks| tasks.runtime().enter());
                future.get_mut().as_mut().poll(cx)
            }
            Stage::Queued { slot, key, poll } => poll(slot, key, cx),
        };
        result.map_err(|error| tasks.into_iter().fold(error, explain))
    }
}

impl_debug!(Reply<T>);
