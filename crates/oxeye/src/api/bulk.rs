//! Many operations from one task, with no future for each.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt};
use sync_wrapper::SyncWrapper;

use crate::api::{Client, Delete, Get, Put};
use crate::requests::Reply;
use crate::types::{Key, PutResult, Record, Result, Value, impl_debug};

/// No more operations start while those without a delivered result weigh this much.
const WINDOW: usize = 16 << 20;
/// What an operation weighs besides its bytes. It bounds their number.
const OVERHEAD: usize = 1 << 10;
/// What a value is taken to weigh until one has been read, and what a get of several steps weighs.
const GUESS: usize = 64 << 10;

impl Client {
    /// Reads these keys. See [`Bulk`].
    pub fn get_many<'a>(
        &self,
        keys: impl IntoIterator<Item: Into<Key>, IntoIter: Send + 'a>,
    ) -> Bulk<'a, Option<Record>> {
        let client = self.clone();
        self.bulk(keys.into_iter().map(move |key| client.get(key)))
    }

    /// Creates or overwrites these records. See [`Bulk`].
    pub fn put_many<'a, K: Into<Key>, V: Into<Value>>(
        &self,
        records: impl IntoIterator<Item = (K, V), IntoIter: Send + 'a>,
    ) -> Bulk<'a, PutResult> {
        let client = self.clone();
        self.bulk(records.into_iter().map(move |(key, value)| client.put(key, value)))
    }

    /// Deletes these records. See [`Bulk`].
    pub fn delete_many<'a>(
        &self,
        keys: impl IntoIterator<Item: Into<Key>, IntoIter: Send + 'a>,
    ) -> Bulk<'a, bool> {
        let client = self.clone();
        self.bulk(keys.into_iter().map(move |key| client.delete(key)))
    }

    /// Runs these gets, puts or deletes, each with its own options. See [`Bulk`].
    pub fn bulk<'a, O: Operation>(
        &self,
        operations: impl IntoIterator<Item = O, IntoIter: Send + 'a>,
    ) -> Bulk<'a, O::Output> {
        self.bulk_stream(stream::iter(operations))
    }

    /// Like [`bulk`](Self::bulk), for operations that come over time. None waits for a later one.
    pub fn bulk_stream<'a, O: Operation>(
        &self,
        operations: impl Stream<Item = O> + Send + 'a,
    ) -> Bulk<'a, O::Output> {
        Bulk {
            client: self.clone(),
            source: Some(SyncWrapper::new(operations.map(O::start).boxed())),
            started: VecDeque::new(),
            weight: 0,
            expected: O::FIRST_GUESS,
            measure: O::measure,
        }
    }
}

/// Many operations, and a stream of their results: one for each, in their order. A failure of one
/// does not end it. Awaiting it instead gives all results in a vector, or the first failure; then
/// the operations before that one have succeeded, those that had started are finished, and no more
/// start.
///
/// Each operation has the order, the limits and the errors of a single call, and they are not atomic
/// together. They are taken as the results are read, up to 16,384 or about 16 MiB ahead; a get counts
/// as much as the latest large values. Dropping it withdraws the writes that have not left.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// client.put_many([("/a", "1"), ("/b", "2")]).await?;
///
/// let mut created = client.bulk(["/b", "/c"].map(|key| client.put(key, "3").if_absent()));
/// assert!(created.next().await.unwrap().is_err());
/// assert!(created.next().await.unwrap().is_ok());
///
/// let records = client.get_many(["/c", "/d"]).await?;
/// assert!(records[0].is_some() && records[1].is_none());
/// # Ok(()) }
/// ```
#[must_use = "nothing is sent until it is awaited or read"]
pub struct Bulk<'a, T> {
    pub(super) client: Client,
    source: Option<SyncWrapper<BoxStream<'a, Weighed<T>>>>,
    started: VecDeque<Weighed<T>>,
    weight: usize,
    /// The bytes of the next result: those of the latest large one, less with each small one.
    expected: usize,
    measure: fn(&T) -> usize,
}

type Weighed<T> = (Reply<T>, usize);

impl<T> Bulk<'_, T> {
    /// The next operation's result, or `None` after the last. Cancelling it loses none.
    #[allow(clippy::should_implement_trait, reason = "it is the `next` of a stream")]
    pub async fn next(&mut self) -> Option<Result<T>> {
        StreamExt::next(self).await
    }

    /// Starts no more operations. The results of those that have started still come.
    pub fn stop(&mut self) {
        self.source = None;
    }
}

impl<T> Stream for Bulk<'_, T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let this = self.get_mut();
        while this.weight < WINDOW
            && let Some(source) = &mut this.source
            && let Poll::Ready(next) = source.get_mut().poll_next_unpin(cx)
        {
            let Some((reply, bytes)) = next else {
                this.stop();
                break;
            };
            let weight = OVERHEAD + bytes + this.expected;
            this.weight += weight;
            this.started.push_back((reply, weight));
        }
        let Some((reply, weight)) = this.started.front_mut() else {
            return if this.source.is_some() { Poll::Pending } else { Poll::Ready(None) };
        };
        let result = ready!(Pin::new(reply).poll(cx));
        this.weight -= *weight;
        this.started.pop_front();
        this.expected = result.as_ref().map_or(0, this.measure).max(this.expected / 16 * 15);
        Poll::Ready(Some(result))
    }
}

impl<'a, T: Send + 'a> IntoFuture for Bulk<'a, T> {
    type Output = Result<Vec<T>>;
    type IntoFuture = BoxFuture<'a, Result<Vec<T>>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut all = Ok(Vec::new());
            while let Some(result) = self.next().await {
                match (&mut all, result) {
                    (Ok(all), Ok(output)) => all.push(output),
                    (Ok(_), Err(error)) => {
                        self.stop();
                        all = Err(error);
                    }
                    (Err(_), _) => {}
                }
            }
            all
        })
    }
}

/// The newest go first, so that no write is sent behind one that was withdrawn.
impl<T> Drop for Bulk<'_, T> {
    fn drop(&mut self) {
        while self.started.pop_back().is_some() {}
    }
}

impl_debug!(Bulk<'a, T>, it => started: it.started.len());

/// What [`Client::bulk`] takes: a [`Get`], a [`Put`] or a [`Delete`].
pub trait Operation: Start + 'static {}

impl Operation for Get {}

impl Operation for Put {}

impl Operation for Delete {}

/// It is not exported, so nobody else can implement [`Operation`].
pub trait Start: Sized {
    type Output: 'static;

    const FIRST_GUESS: usize = 0;

    /// Sends it, and tells its bytes.
    fn start(self) -> Weighed<Self::Output>;

    /// The bytes of a result.
    fn measure(_: &Self::Output) -> usize {
        0
    }
}

impl Start for Get {
    type Output = Option<Record>;

    const FIRST_GUESS: usize = GUESS;

    #[inline]
    fn start(self) -> Weighed<Option<Record>> {
        let (bytes, reply) = (self.request.key.len(), self.into_future());
        if reply.is_sent() { (reply, bytes) } else { (reply.in_background(), bytes + GUESS) }
    }

    fn measure(record: &Option<Record>) -> usize {
        record.as_ref().map_or(0, |record| record.value.len())
    }
}

impl Start for Put {
    type Output = PutResult;

    #[inline]
    fn start(self) -> Weighed<PutResult> {
        let entries = self.request.indexes.iter().map(|(name, key)| name.len() + key.len());
        let bytes = self.request.key.len() + self.request.value.len() + entries.sum::<usize>();
        (self.enqueue(), bytes)
    }
}

impl Start for Delete {
    type Output = bool;

    #[inline]
    fn start(self) -> Weighed<bool> {
        let bytes = self.request.key.len();
        (self.enqueue(), bytes)
    }
}
