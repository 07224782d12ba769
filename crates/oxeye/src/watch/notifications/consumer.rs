//! The consumer's end of a notification subscription.

use std::any::Any;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::{FutureExt, TryFutureExt};

use super::broadcaster::SubscriberId;
use super::queue::{EventQueue, QueuedBatch};
use crate::runtime::{BoxFuture, KeepAlive};
use crate::stream::{Control, Deliver, Listener, StatusSender, StatusWatch, Subscription, listen};
use crate::types::{Error, Event, Result, Status, impl_debug};
use crate::watch::{Cursor, Watches};

/// A stream of [`Event`]s, from [`Client::notifications`](crate::Client::notifications). It keeps
/// its client alive, and dropping it cancels the calls that only it needs.
///
/// Trouble that a retry may mend is never an item: it shows in the [`status`](Self::status). A
/// permanent failure is the last item, and closing the client ends the stream. A consumer may be as
/// slow as it likes; it costs bounded memory and delays nobody else.
///
/// ```
/// use oxeye::Event;
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let mut events = client.notifications().prefix("/config/").await?;
/// # client.put("/config/limit", "10").await?;
/// while let Some(event) = events.try_next().await? {
///     match event {
///         Event::Created { key, .. } | Event::Modified { key, .. } => println!("{key} changed"),
///         Event::Gap { shard, .. } => println!("read shard {shard} again"),
///         _ => {}
///     }
/// #   break;
/// }
/// # Ok(()) }
/// ```
#[must_use = "dropping a subscription closes it"]
pub struct Notifications {
    handle: Arc<Handle>,
    keep_alive: KeepAlive,
    /// The batch that is being handed over, and the places of its events that are left.
    queued: Option<QueuedBatch>,
    events: VecDeque<usize>,
    /// Whether `receive` has returned those.
    is_received: bool,
}

struct Handle {
    watches: Arc<Watches>,
    queue: Arc<EventQueue>,
    id: SubscriberId,
}

impl Notifications {
    pub(super) fn new(
        watches: Arc<Watches>,
        queue: Arc<EventQueue>,
        id: SubscriberId,
        keep_alive: KeepAlive,
    ) -> Self {
        let handle = Arc::new(Handle { watches, queue, id });
        Self { handle, keep_alive, queued: None, events: VecDeque::new(), is_received: false }
    }

    /// The next event, or `None` once the subscription is closed. Cancelling it loses no event.
    pub async fn try_next(&mut self) -> Result<Option<Event>> {
        std::future::poll_fn(|cx| self.poll_event(cx)).await
    }

    /// The events of the next batch, or the rest of the present one. There is at least one, and all
    /// are from one shard. A [`cursor`](Self::cursor) taken after this repeats none of them.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Event>>> {
        let events = std::future::poll_fn(|cx| self.poll_item(cx)).await.transpose();
        self.handled();
        events
    }

    /// Like [`next_batch`](Self::next_batch), but the batch stays until it is
    /// [acknowledged](Self::acknowledge): the cursor is before it, and the next call returns it again.
    pub async fn receive(&mut self) -> Result<Option<Vec<Event>>> {
        let found = std::future::poll_fn(|cx| self.poll_events(cx)).await.transpose()?;
        self.is_received = found.is_some();
        Ok(found.map(|()| self.left()))
    }

    /// Moves past the batch that [`receive`](Self::receive) has returned, if there is one.
    pub fn acknowledge(&mut self) {
        if std::mem::take(&mut self.is_received) {
            self.events.clear();
            self.handled();
        }
    }

    /// Hands each batch to `callback` instead, in a task of its own.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// let listener = client.notifications().await?.listen(|events| async move {
    ///     println!("{events:?}");
    /// });
    /// listener.close().await;
    /// let cursor = listener.cursor();
    /// # Ok(()) }
    /// ```
    pub fn listen<F, Fut>(self, mut callback: F) -> Listener<Self>
    where
        F: FnMut(Vec<Event>) -> Fut + Send + 'static,
        Fut: Future<Output = ()> + Send,
    {
        listen(self, move |_, events| callback(events).map(Ok))
    }

    /// Like [`listen`](Self::listen), for a callback that can fail. It is also given the cursor after
    /// its batch, to store together with the batch's effects. An error ends the subscription with
    /// the [cursor](Listener::cursor) before that batch, and is the source of what
    /// [`closed`](Listener::closed) returns.
    pub fn try_listen<F, Fut, E>(self, mut callback: F) -> Listener<Self>
    where
        F: FnMut(Vec<Event>, Cursor) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        listen(self, move |Self { handle, queued, .. }, events| {
            let after = handle.queue.cursor_after(queued.as_ref().expect("the events are from it"));
            callback(events, after).map_err(|error| Error::callback(error.into()))
        })
    }

    /// A handle that closes the subscription, and reads its status and cursor, from elsewhere.
    pub fn control(&self) -> Control {
        Control(self.handle.clone())
    }

    /// The position after the last batch whose events have all been handed over. Resuming from it
    /// misses nothing, and repeats the part of a batch that was read.
    pub fn cursor(&self) -> Cursor {
        self.handle.queue.cursor()
    }

    /// The subscription's health now.
    pub fn status(&self) -> Status {
        self.handle.status().current()
    }

    /// A handle that awaits changes of the subscription's health.
    pub fn watch_status(&self) -> StatusWatch {
        self.handle.status().watch()
    }

    /// Ends the subscription, and returns once the calls that only it needed are cancelled.
    pub async fn close(&self) {
        self.handle.stop().await;
    }

    #[inline]
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Event>>> {
        if (self.events.is_empty() || self.handle.queue.consumer.is_closed())
            && ready!(self.poll_events(cx)?).is_none()
        {
            return Poll::Ready(Ok(None));
        }
        let (queued, place) =
            self.queued.as_ref().zip(self.events.pop_front()).expect("one is left");
        if !self.events.is_empty() {
            return Poll::Ready(Ok(Some(queued.batch.event(place))));
        }
        let last = queued.batch.event(place);
        self.handled();
        Poll::Ready(Ok(Some(last)))
    }

    /// The events of the present batch that have not been handed over.
    fn left(&self) -> Vec<Event> {
        let batch = &self.queued.as_ref().expect("they are from it").batch;
        self.events.iter().map(|place| batch.event(*place)).collect()
    }

    /// Makes sure that there are events to hand over.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<()>>> {
        let queue = &self.handle.queue;
        if self.events.is_empty() || queue.consumer.is_closed() {
            (self.queued, self.is_received) = (None, false);
            let queued = ready!(queue.consumer.poll(cx)?);
            let Some(queued) = queued else { return Poll::Ready(None) };
            queue.filter.select(&queued.batch).for_each(|place| self.events.push_back(place));
            let gaps =
                || queued.batch.rest.iter().filter(|e| matches!(e, Event::Gap { .. })).count();
            self.handle.watches.cluster.metrics.events(self.events.len(), gaps);
            self.queued = Some(queued);
        }
        Poll::Ready(Some(Ok(())))
    }
}

impl Subscription for Handle {
    fn status(&self) -> &StatusSender {
        &self.queue.consumer.status
    }

    fn stop(&self) -> BoxFuture<()> {
        self.queue.consumer.close();
        let in_process = self.watches.cluster.tasks.check_process();
        let stopped = in_process.map(|()| self.watches.broadcaster.unsubscribe(self.id));
        Box::pin(async {
            for task in stopped.unwrap_or_default() {
                task.shut_down().await;
            }
        })
    }
}

impl Control {
    /// The [cursor](Notifications::cursor), if the subscription is one to notifications.
    pub fn cursor(&self) -> Option<Cursor> {
        (&*self.0 as &dyn Any).downcast_ref::<Handle>().map(|handle| handle.queue.cursor())
    }
}

impl Listener<Notifications> {
    /// The position after the last batch from which the callback has returned. It is final once
    /// [`close`](Self::close) has returned to a caller outside the callback.
    pub fn cursor(&self) -> Cursor {
        self.control().cursor().expect("notifications have a cursor")
    }
}

impl Deliver for Notifications {
    type Item = Vec<Event>;

    fn parts(&self) -> (Control, &KeepAlive) {
        (self.control(), &self.keep_alive)
    }

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Vec<Event>>>> {
        self.poll_events(cx).map_ok(|()| {
            let events = self.left();
            self.events.clear();
            events
        })
    }

    fn handled(&mut self) {
        let Handle { watches, queue, id } = &*self.handle;
        let paused = self.queued.take().map(|queued| queue.finish(&queued)).unwrap_or_default();
        if !paused.is_empty() {
            watches.broadcaster.resume(watches, *id, paused);
        }
    }
}

impl Stream for Notifications {
    type Item = Result<Event>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        self.poll_event(cx).map(Result::transpose)
    }
}

impl Drop for Notifications {
    fn drop(&mut self) {
        drop(self.handle.stop());
    }
}

impl_debug!(Notifications, it => status: it.status());
