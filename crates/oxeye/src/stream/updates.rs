//! The consumer's end of a subscription whose newer items can stand in for older ones.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_core::Stream;
use futures_util::FutureExt;

use super::{ConsumerQueue, Control, Deliver, Listener, StatusSender, Subscription, listen};
use crate::runtime::{BoxFuture, KeepAlive, Task, Tasks};
use crate::types::{Error, Result, impl_debug};

/// A stream of [`SequenceUpdates`](crate::SequenceUpdates), [`ShardUpdates`](crate::ShardUpdates)
/// or [`SessionLosses`](crate::SessionLosses). It keeps its client alive, and dropping it cancels
/// its calls.
///
/// Trouble that a retry may mend is never an item. A permanent failure is the last item, and
/// closing the client ends the stream.
#[must_use = "dropping a subscription closes it"]
pub struct Updates<T> {
    handle: Arc<Handle<T>>,
    keep_alive: KeepAlive,
}

struct Handle<T> {
    queue: Arc<UpdateQueue<T>>,
    task: Task,
}

/// The producer's end.
pub(crate) type UpdateQueue<T> = ConsumerQueue<VecDeque<T>>;

impl<T> UpdateQueue<T> {
    /// Lets `add` change the waiting items. It must keep their number bounded.
    pub(crate) fn push(&self, add: impl FnOnce(&mut VecDeque<T>)) {
        self.add(add).1.into_iter().for_each(Waker::wake);
    }
}

/// Ends the stream when the producer's task is dropped: with what that returned, or else with an
/// error if it has died.
struct EndOnDrop<T>(Arc<UpdateQueue<T>>, Option<Error>);

impl<T> Drop for EndOnDrop<T> {
    fn drop(&mut self) {
        self.0.end(self.1.take().or_else(|| self.0.tasks.failure()));
    }
}

impl<T: Send + 'static> Updates<T> {
    /// Runs `produce`, which returns only with a permanent failure.
    pub(crate) fn spawn<Fut>(
        tasks: &Tasks,
        keep_alive: KeepAlive,
        produce: impl FnOnce(Arc<UpdateQueue<T>>) -> Fut,
    ) -> Self
    where
        Fut: Future<Output = Error> + Send + 'static,
    {
        let queue = Arc::new(UpdateQueue::new(VecDeque::new(), tasks.clone()));
        let (end, produce) = (EndOnDrop(queue.clone(), None), produce(queue.clone()));
        let task = tasks.spawn_abortable(async move {
            let mut end = end;
            end.1 = Some(produce.await);
            drop(end);
        });
        Self { handle: Arc::new(Handle { queue, task }), keep_alive }
    }

    /// The next item, or `None` once the subscription is closed. Cancelling it loses no item.
    pub async fn try_next(&mut self) -> Result<Option<T>> {
        std::future::poll_fn(|cx| self.poll_item(cx)).await.transpose()
    }

    /// Hands each item to `callback` instead, in a task of its own.
    pub fn listen<F, Fut>(self, mut callback: F) -> Listener<Self>
    where
        F: FnMut(T) -> Fut + Send + 'static,
        Fut: Future<Output = ()> + Send,
    {
        listen(self, move |_, item| callback(item).map(Ok))
    }

    /// A handle that closes the subscription and reads its status from elsewhere.
    pub fn control(&self) -> Control {
        Control(self.handle.clone())
    }

    /// Ends the subscription, and returns once its calls are cancelled.
    pub async fn close(&self) {
        self.handle.stop().await;
    }

    pub(crate) fn status_sender(&self) -> &StatusSender {
        self.handle.status()
    }
}

impl<T: Send + 'static> Subscription for Handle<T> {
    fn status(&self) -> &StatusSender {
        &self.queue.status
    }

    fn stop(&self) -> BoxFuture<()> {
        let task = self.task.clone();
        task.stop.cancel();
        self.queue.close();
        Box::pin(async move { task.shut_down().await })
    }
}

impl<T: Send + 'static> Deliver for Updates<T> {
    type Item = T;

    fn parts(&self) -> (Control, &KeepAlive) {
        (self.control(), &self.keep_alive)
    }

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if self.handle.task.stop.is_cancelled() {
            self.handle.queue.close();
        }
        self.handle.queue.poll(cx)
    }
}

impl<T: Send + 'static> Stream for Updates<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        self.poll_item(cx)
    }
}

impl<T> Drop for Updates<T> {
    fn drop(&mut self) {
        self.handle.task.stop.cancel();
    }
}

impl_debug!(Updates<T>);
