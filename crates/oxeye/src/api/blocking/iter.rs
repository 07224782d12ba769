//! Streams as iterators, and callbacks that may block.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_core::{Stream, TryStream};
use futures_util::{StreamExt, TryStreamExt};

use super::block_on;
use crate::api::Client;
use crate::runtime::{BoxFuture, as_callback, lock};
use crate::stream::Updates;
use crate::types::{Error, ErrorKind, Event, Result};
use crate::watch::{Cursor, Notifications};

/// A scan or a subscription as an iterator that blocks. It dereferences to the stream, for its
/// cursor and its status. Dropping it cancels its calls, and closing the client from another thread
/// ends it.
#[derive(Debug)]
#[must_use = "dropping it cancels its calls"]
pub struct Iter<S> {
    stream: S,
    client: Client,
}

impl<S> Iter<S> {
    pub(super) fn new(client: Client, stream: S) -> Self {
        Self { stream, client }
    }
}

impl<S: TryStream<Error = Error> + Unpin> Iter<S> {
    /// The next item, or `None` at the end. If none comes in time the error is
    /// [`NoItemYet`](ErrorKind::NoItemYet), nothing is lost, and the stream stays open. Any other
    /// error is the stream's own, and its end.
    pub fn next_timeout(&mut self, time_limit: Duration) -> Result<Option<S::Ok>> {
        let next = async { tokio::time::timeout(time_limit, self.stream.try_next()).await };
        let nothing =
            |_| Error::new(ErrorKind::NoItemYet, format_args!("no item within {time_limit:?}"));
        block_on(&self.client, next)?.map_err(nothing)?
    }
}

impl<T, S: Stream<Item = Result<T>> + Unpin> Iterator for Iter<S> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        block_on(&self.client, self.stream.next()).unwrap_or_else(|error| Some(Err(error)))
    }
}

impl<S> Deref for Iter<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.stream
    }
}

impl Iter<Notifications> {
    /// See [`Notifications::next_batch`].
    pub fn next_batch(&mut self) -> Result<Option<Vec<Event>>> {
        block_on(&self.client, self.stream.next_batch())?
    }

    /// See [`Notifications::try_listen`]. The callback runs as that of [`listen`](Self::listen).
    pub fn try_listen<E>(
        self,
        mut callback: impl FnMut(Vec<Event>, Cursor) -> Result<(), E> + Send + 'static,
    ) -> Listener<Notifications>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>> + Send + 'static,
    {
        let mut call = off_thread(move |(events, cursor)| callback(events, cursor));
        let listener = self.stream.try_listen(move |events, cursor| call((events, cursor)));
        Listener { listener, client: self.client }
    }
}

macro_rules! subscription {
    ($stream:ty $(where $generic:ident)? => $item:ty) => {
        impl$(<$generic: Send + 'static>)? Iter<$stream> {
            /// Feeds `callback` instead, one call at a time and on another thread. It may block,
            /// use the client and close it.
            pub fn listen(self, callback: impl FnMut($item) + Send + 'static) -> Listener<$stream> {
                Listener { listener: self.stream.listen(off_thread(callback)), client: self.client }
            }

            /// Ends the subscription, and returns once its calls are cancelled.
            pub fn close(&self) -> Result<()> {
                block_on(&self.client, self.stream.close())
            }
        }
    };
}

subscription!(Notifications => Vec<Event>);
subscription!(Updates<T> where T => T);

/// Keeps `callback` off the client's thread, which has heartbeats to send.
fn off_thread<T: Send + 'static, U: Send + 'static>(
    callback: impl FnMut(T) -> U + Send + 'static,
) -> impl FnMut(T) -> BoxFuture<U> {
    let callback = Arc::new(Mutex::new(callback));
    move |item| {
        let callback = callback.clone();
        let call = tokio::task::spawn_blocking(as_callback(move || lock(&callback)(item)));
        Box::pin(async {
            match call.await.map_err(|error| error.try_into_panic()) {
                Ok(result) => result,
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                // The runtime is shutting down, and drops this task next.
                Err(Err(_)) => std::future::pending().await,
            }
        })
    }
}

/// A subscription that feeds a blocking callback. It dereferences to the async
/// [`Listener`](crate::Listener), for its cursor and its status.
#[derive(Debug)]
#[must_use = "dropping a listener closes its subscription"]
pub struct Listener<S> {
    listener: crate::stream::Listener<S>,
    client: Client,
}

impl<S> Listener<S> {
    /// See [`Listener::close`](crate::Listener::close).
    pub fn close(&self) -> Result<()> {
        block_on(&self.client, self.listener.close())
    }

    /// See [`Listener::closed`](crate::Listener::closed).
    pub fn closed(&self) -> Result<()> {
        block_on(&self.client, self.listener.closed())?
    }
}

impl<S> Clone for Listener<S> {
    fn clone(&self) -> Self {
        Self { listener: self.listener.clone(), client: self.client.clone() }
    }
}

impl<S> Deref for Listener<S> {
    type Target = crate::stream::Listener<S>;

    fn deref(&self) -> &Self::Target {
        &self.listener
    }
}
