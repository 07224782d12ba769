//! The future of an operation's reply.

mod buffer;
mod decode;
mod slot;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use sync_wrapper::SyncWrapper;

use crate::runtime::{BoxFuture, KeepAlive, Tasks, Timer};
use crate::types::{Error, ErrorKind, Key, Record, Result};

pub(crate) use buffer::{ReplySlot, ReplyWriter, SLOTS, Span};
pub(crate) use decode::Decode;
pub(crate) use slot::Receiver;

/// The server's response to an operation, or to many, still encoded. The caller decodes it.
#[derive(Clone, Default)]
pub(crate) struct Answer {
    pub(crate) message: Bytes,
    pub(crate) shard: i64,
}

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
        receiver: Receiver,
        /// The server does not repeat it.
        key: Key,
        finish: fn(Option<Result<Answer>>, &Key) -> Result<T>,
    },
    Asked {
        slot: ReplySlot,
        key: Key,
        poll: fn(&mut ReplySlot, &Key, &mut Context<'_>) -> Poll<Result<T>>,
    },
    /// The operation has to wait for room, or takes several requests.
    Boxed(SyncWrapper<BoxFuture<Result<T>>>),
}

impl<T: Send + 'static> Reply<T> {
    #[inline]
    pub(crate) fn queued(key: Key, receiver: Receiver) -> Self
    where
        T: Decode,
    {
        Stage::Queued { receiver, key, finish }.reply()
    }

    pub(crate) fn boxed(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Stage::Boxed(SyncWrapper::new(Box::pin(future))).reply()
    }

    /// Makes it fit for a user to hold.
    #[inline]
    pub(crate) fn keeping(self, keep_alive: KeepAlive) -> Self {
        Self(Pending { keep_alive, ..self.0 })
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self::boxed(async { Err(error) })
    }
}

impl Reply<Option<Record>> {
    #[inline]
    pub(crate) fn asked(key: Key, slot: ReplySlot) -> Self {
        Stage::Asked { slot, key, poll: poll_get }.reply()
    }
}

fn poll_get(slot: &mut ReplySlot, key: &Key, cx: &mut Context<'_>) -> Poll<Result<Option<Record>>> {
    let record = slot.poll(cx, |whole, part| {
        decode::record(whole, part, key).map_err(|error| error.on_shard(whole.shard))
    });
    record.map_err(|error| error.for_key(key))
}

fn finish<T: Decode>(answer: Option<Result<Answer>>, key: &Key) -> Result<T> {
    let error = match answer.transpose()? {
        Some(answer) => match T::decode(&answer, key) {
            Ok(result) => return Ok(result),
            Err(malformed) => Error::protocol(malformed).on_shard(answer.shard),
        },
        // Nobody answered, as when the runtime stops: a write may be anywhere on its way.
        None => Error::closed(),
    };
    Err(Error::outcome_unknown(error).for_key(key))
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
            let is_queued = matches!(stage, Stage::Queued { .. });
            return Poll::Ready(Err(if is_queued {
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
            Stage::Asked { slot, key, poll } => poll(slot, key, cx),
            Stage::Queued { receiver, key, finish } => receiver.poll(cx).map(|it| finish(it, key)),
        };
        result.map_err(|error| tasks.into_iter().fold(error, explain))
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

/// The end of a [`Reply`] that a write holds.
pub(crate) struct Responder {
    sender: slot::Sender,
    timer: Timer,
}

impl Responder {
    #[inline]
    pub(crate) fn new(timer: Timer) -> (Self, Receiver) {
        let (sender, receiver) = slot::channel();
        (Self { sender, timer }, receiver)
    }

    /// Whether the caller has gone.
    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    #[inline]
    pub(crate) fn prefetch_slot(&self) {
        self.sender.prefetch_slot();
    }

    /// It reads the slot, so that should have been fetched before.
    #[inline]
    pub(crate) fn prefetch_caller(&self) {
        self.sender.prefetch_caller();
    }

    #[inline]
    pub(crate) fn precede(&self, later: &Self) {
        self.sender.precede(&later.sender);
    }

    #[inline]
    pub(crate) fn send(self, result: Result<Answer>) {
        self.timer.finish(result.as_ref().err());
        self.sender.send(result);
    }
}
