//! The builder of a notification subscription, and the consumer's end of it.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use oxeye_proto::hash::{HashRange, key_hash};
use tokio::time::timeout;

use super::cursor::Start;
use super::filter::Filter;
use super::hub::SubscriberId;
use super::mailbox::{Letter, Mailbox};
use super::{Cursor, Event};
use crate::subscription::callback::{Control, Deliver, listen};
use crate::subscription::health::Board;
use crate::subscription::liveness::PATIENCE;
use crate::sync::BoxFuture;
use crate::{Client, Error, ErrorKind, Key, Listener, Reply, Result, Status, StatusWatch};

/// Opens [`Notifications`] when it is awaited.
///
/// It returns once the subscription is live on every shard: each write is then either visible to a
/// read that starts afterwards, or delivered. It fails if a step of that takes longer than the request timeout.
#[derive(Debug)]
#[must_use = "a subscription does nothing until it is awaited"]
pub struct NotificationsBuilder {
    client: Client,
    filter: Filter,
    hashes: HashRange,
    cursor: Option<Cursor>,
}

impl NotificationsBuilder {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, filter: Filter::default(), hashes: HashRange::ALL, cursor: None }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// Keeps only the keys that start with `prefix`. Gaps always pass, and so does every range
    /// delete that might reach such a key.
    pub fn prefix(mut self, prefix: impl Into<Key>) -> Self {
        self.filter.prefix = prefix.into();
        self
    }

    /// Keeps only the keys from `start` up to but not including `end`, in the namespace's key
    /// order. An empty bound is open. Gaps always pass, and so does every range delete that starts
    /// before `end`.
    pub fn range(mut self, start: impl Into<Key>, end: impl Into<Key>) -> Self {
        (self.filter.start, self.filter.end) = (start.into(), end.into());
        self
    }

    /// Follows only the shard of this partition key, through splits too. Other records of that
    /// shard are not left out.
    pub fn partition_key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.hashes = HashRange::point(key_hash(key.as_ref()));
        self
    }

    /// Starts after the events that `cursor` has passed, instead of now. Where that history is
    /// gone, there is a [`Gap`](Event::Gap).
    pub fn resume(mut self, cursor: Cursor) -> Self {
        self.cursor = Some(cursor);
        self
    }

    async fn open(self) -> Result<Notifications> {
        let Self { client, mut filter, hashes, cursor } = self;
        let context = client.context().clone();
        let (namespace, patience) = (client.namespace(), context.config.request_timeout);
        if let Some(other) =
            cursor.as_ref().map(Cursor::namespace).filter(|other| *other != namespace)
        {
            let why =
                format_args!("the cursor is from the namespace {other:?}, not from {namespace:?}");
            return Err(Error::new(ErrorKind::InvalidCursor, why.to_string()));
        }
        if filter.has_range() {
            filter.order = Some(context.key_order().await?);
        } else if !filter.prefix.is_empty() {
            // The order only spares some range deletes here, which is not worth a long wait.
            let order = timeout(PATIENCE.min(patience), context.key_order()).await;
            filter.order = order.ok().and_then(Result::ok);
        }
        let shards = context.while_open(context.router.owners(hashes, patience)).await?;
        let start =
            |shard| (shard, cursor.as_ref().map_or(Start::Now, |cursor| cursor.start(shard)));
        let starts = shards.into_iter().map(start).collect();
        let cursor = cursor.unwrap_or_else(|| Cursor::new(namespace));
        let capacity = context.config.subscription_buffer;
        let mailbox =
            Arc::new(Mailbox::new(hashes, filter, cursor, capacity, context.tasks.clone()));
        mailbox.board.measure(&context.metrics, "notifications");
        let id = context.hub.subscribe(&context, mailbox.clone(), starts);
        let handle = Arc::new(Handle { context, mailbox, id });
        let events = Notifications { handle, client, letter: None, events: VecDeque::new() };
        events.handle.board().opened(patience).await?;
        Ok(events)
    }
}

impl IntoFuture for NotificationsBuilder {
    type Output = Result<Notifications>;
    type IntoFuture = Reply<Notifications>;

    fn into_future(self) -> Self::IntoFuture {
        Reply::boxed(self.open())
    }
}

/// A stream of [`Event`]s, from [`Client::notifications`]. It keeps its client alive, and dropping
/// it cancels the calls that only it needs.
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
    client: Client,
    /// The batch that is being handed over, and its events that are left.
    letter: Option<Letter>,
    events: VecDeque<Event>,
}

struct Handle {
    context: Arc<crate::context::Context>,
    mailbox: Arc<Mailbox>,
    id: SubscriberId,
}

impl Notifications {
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
    pub fn listen<F, Fut>(self, callback: F) -> Listener<Self>
    where
        F: FnMut(Vec<Event>) -> Fut + Send + 'static,
        Fut: Future<Output = ()> + Send,
    {
        listen(self, callback)
    }

    /// The position after the last batch whose events have all been handed over. Resuming from it
    /// misses nothing, and repeats the part of a batch that was read.
    pub fn cursor(&self) -> Cursor {
        self.handle.mailbox.cursor()
    }

    /// The subscription's health now.
    pub fn status(&self) -> Status {
        self.handle.board().current()
    }

    /// A handle that awaits changes of the subscription's health.
    pub fn watch_status(&self) -> StatusWatch {
        self.handle.board().watch()
    }

    /// Ends the subscription, and returns once the calls that only it needed are cancelled.
    pub async fn close(&self) {
        self.handle.stop().await;
    }

    #[inline]
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Event>>> {
        if self.events.len() <= 1 || self.handle.mailbox.is_closed() {
            if ready!(self.poll_events(cx)?).is_none() {
                return Poll::Ready(Ok(None));
            }
            if self.events.len() == 1 {
                self.handled();
            }
        }
        Poll::Ready(Ok(self.events.pop_front()))
    }

    /// Makes sure that there are events to hand over.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<()>>> {
        let mailbox = &self.handle.mailbox;
        if self.events.is_empty() || mailbox.is_closed() {
            self.letter = None;
            let letter = ready!(mailbox.poll(cx)?);
            let Some(mut letter) = letter else { return Poll::Ready(None) };
            match Arc::get_mut(&mut letter.batch).filter(|_| mailbox.filter.keeps_all()) {
                // The batch's last reader need not copy it.
                Some(batch) => {
                    batch.records.append(&mut batch.rest);
                    self.events = std::mem::take(&mut batch.records).into();
                }
                None => self.events.extend(mailbox.filter.select(&letter.batch).cloned()),
            }
            let gaps = || self.events.iter().filter(|e| matches!(e, Event::Gap { .. })).count();
            self.handle.context.metrics.events(self.events.len(), gaps);
            self.letter = Some(letter);
        }
        Poll::Ready(Some(Ok(())))
    }
}

impl Control for Handle {
    fn board(&self) -> &Board {
        &self.mailbox.board
    }

    fn stop(&self) -> BoxFuture<()> {
        self.mailbox.close();
        let stopped = self.context.hub.unsubscribe(self.id);
        Box::pin(async {
            for task in stopped {
                task.ended.cancelled().await;
            }
        })
    }

    fn cursor(&self) -> Option<Cursor> {
        Some(self.mailbox.cursor())
    }
}

impl Deliver for Notifications {
    type Item = Vec<Event>;

    fn client(&self) -> &Client {
        &self.client
    }

    fn control(&self) -> Arc<dyn Control> {
        self.handle.clone()
    }

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Vec<Event>>>> {
        self.poll_events(cx).map_ok(|()| std::mem::take(&mut self.events).into())
    }

    fn handled(&mut self) {
        let Handle { context, mailbox, id } = &*self.handle;
        let paused = self.letter.take().map(|letter| mailbox.finish(&letter)).unwrap_or_default();
        if !paused.is_empty() {
            context.hub.resume(context, *id, paused);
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

impl fmt::Debug for Notifications {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifications").field("status", &self.status()).finish_non_exhaustive()
    }
}
