//! The future of an operation's reply.

mod decode;
mod sheet;
mod slot;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
pub(crate) use decode::{Decode, is_found, unknown_status};
pub(crate) use sheet::{LINES, Line, Lines, Span};
pub(crate) use slot::Receiver;

use crate::metrics::Timer;
use crate::sync::BoxFuture;
use crate::{Client, Error, ErrorKind, Key, Record, Result};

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
pub struct Reply<T>(Stage<T>);

enum Stage<T> {
    Queued {
        receiver: Receiver,
        /// The server does not repeat it.
        key: Key,
        finish: fn(Option<Result<Answer>>, &Key) -> Result<T>,
        client: Client,
    },
    Asked {
        line: Line,
        key: Key,
        poll: fn(&mut Line, &Key, &mut Context<'_>) -> Poll<Result<T>>,
        client: Client,
    },
    /// The operation has to wait for room, or takes several requests.
    Boxed(BoxFuture<Result<T>>),
}

impl<T: Send + 'static> Reply<T> {
    #[inline]
    pub(crate) fn queued(client: Client, key: Key, receiver: Receiver) -> Self
    where
        T: Decode,
    {
        Self(Stage::Queued { receiver, key, finish, client })
    }

    pub(crate) fn boxed(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(Stage::Boxed(Box::pin(future)))
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self::boxed(async { Err(error) })
    }
}

impl Reply<Option<Record>> {
    #[inline]
    pub(crate) fn asked(client: Client, key: Key, line: Line) -> Self {
        Self(Stage::Asked { line, key, poll: poll_get, client })
    }
}

fn poll_get(line: &mut Line, key: &Key, cx: &mut Context<'_>) -> Poll<Result<Option<Record>>> {
    let record = line.poll(cx, |whole, part| {
        decode::record(whole, part, key).map_err(|error| error.on_shard(whole.shard))
    });
    record.map_err(|error| error.for_key(key))
}

/// Puts `waker` into `place`, and returns the one that it replaces. That may run any code as it is
/// dropped, so it has to outlive the lock on `place`.
#[inline]
pub(crate) fn register(place: &mut Option<Waker>, waker: &Waker) -> Option<Waker> {
    match place {
        Some(known) if known.will_wake(waker) => None,
        _ => place.replace(waker.clone()),
    }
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
fn explain(error: Error, key: &Key, client: &Client) -> Error {
    let tasks = &client.context().tasks;
    let is_closed = |error: &Error| error.kind() == ErrorKind::Closed && tasks.has_failed();
    if is_closed(&error) {
        tasks.closed_error().for_key(key)
    } else if error.may_have_applied() && error.cause().is_some_and(is_closed) {
        Error::outcome_unknown(tasks.closed_error()).for_key(key)
    } else {
        error
    }
}

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        match &mut self.0 {
            Stage::Boxed(future) => future.as_mut().poll(cx),
            Stage::Asked { line, key, poll, client } => {
                poll(line, key, cx).map_err(|error| explain(error, key, client))
            }
            Stage::Queued { receiver, key, finish, client } => {
                let result = finish(ready!(receiver.poll(cx)), key);
                Poll::Ready(result.map_err(|error| explain(error, key, client)))
            }
        }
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
