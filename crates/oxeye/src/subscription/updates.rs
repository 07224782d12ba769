//! The consumer's end of a subscription whose newer items can stand in for older ones.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use futures_core::Stream;

use super::Listener;
use super::callback::{Control, Deliver, listen};
use super::health::Board;
use crate::reply::register;
use crate::sync::{BoxFuture, Task, Tasks, lock};
use crate::{Client, Error, Result, Status, StatusWatch};

/// A stream of [`SequenceUpdates`](crate::SequenceUpdates), [`ShardUpdates`](crate::ShardUpdates)
/// or [`SessionLosses`](crate::SessionLosses). It keeps its client alive, and dropping it cancels
/// its calls.
///
/// Trouble that a retry may mend is never an item. A permanent failure is the last item, and
/// closing the client ends the stream.
#[must_use = "dropping a subscription closes it"]
pub struct Updates<T> {
    handle: Arc<Handle<T>>,
    client: Client,
}

struct Handle<T> {
    outbox: Outbox<T>,
    task: Task,
    tasks: Tasks,
}

/// The producer's end.
pub(crate) struct Outbox<T> {
    mail: Arc<Mutex<Mail<T>>>,
    pub(super) board: Board,
}

struct Mail<T> {
    items: VecDeque<T>,
    /// Set when no more items come, with the failure that is still to be told.
    ended: Option<Option<Error>>,
    waker: Option<Waker>,
}

impl<T> Outbox<T> {
    /// Lets `add` change the waiting items. It keeps their number bounded.
    pub(crate) fn push(&self, add: impl FnOnce(&mut VecDeque<T>)) {
        self.change(|mail| add(&mut mail.items));
    }

    pub(crate) fn status_sender(&self) -> tokio::sync::watch::Sender<Status> {
        self.board.sender()
    }

    fn end(&self, failure: Option<Error>) {
        self.board.close(failure.clone());
        self.change(|mail| mail.ended = mail.ended.take().or(Some(failure)));
    }

    fn change(&self, change: impl FnOnce(&mut Mail<T>)) {
        let mut mail = lock(&self.mail);
        change(&mut mail);
        let waker = mail.waker.take();
        drop(mail);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self { mail: self.mail.clone(), board: self.board.clone() }
    }
}

/// Ends the stream when the producer's task is dropped, with an error if that task has died.
struct EndOnDrop<T>(Outbox<T>, Tasks);

impl<T> Drop for EndOnDrop<T> {
    fn drop(&mut self) {
        self.0.end(self.1.failure());
    }
}

impl<T: Send + 'static> Updates<T> {
    /// Runs `produce`, which returns only with a permanent failure.
    pub(crate) fn spawn<Fut>(client: Client, produce: impl FnOnce(Outbox<T>) -> Fut) -> Self
    where
        Fut: Future<Output = Error> + Send + 'static,
    {
        let mail = Mail { items: VecDeque::new(), ended: None, waker: None };
        let outbox = Outbox { mail: Arc::new(Mutex::new(mail)), board: Board::default() };
        let tasks = client.context().tasks.clone();
        let (end, produce) = (EndOnDrop(outbox.clone(), tasks.clone()), produce(outbox.clone()));
        let task = tasks.spawn_abortable(async move {
            let end = end;
            end.0.end(Some(produce.await));
        });
        Self { handle: Arc::new(Handle { outbox, task, tasks }), client }
    }

    /// The next item, or `None` once the subscription is closed. Cancelling it loses no item.
    pub async fn try_next(&mut self) -> Result<Option<T>> {
        std::future::poll_fn(|cx| self.poll_item(cx)).await.transpose()
    }

    /// Hands each item to `callback` instead, in a task of its own.
    pub fn listen<F, Fut>(self, callback: F) -> Listener<Self>
    where
        F: FnMut(T) -> Fut + Send + 'static,
        Fut: Future<Output = ()> + Send,
    {
        listen(self, callback)
    }

    /// Ends the subscription, and returns once its calls are cancelled.
    pub async fn close(&self) {
        self.handle.stop().await;
    }

    pub(crate) fn status_watch(&self) -> StatusWatch {
        self.board().watch()
    }

    pub(super) fn board(&self) -> &Board {
        self.handle.board()
    }
}

impl<T: Send + 'static> Control for Handle<T> {
    fn board(&self) -> &Board {
        &self.outbox.board
    }

    fn stop(&self) -> BoxFuture<()> {
        self.task.stop.cancel();
        self.outbox.end(self.tasks.failure().filter(|_| self.tasks.has_failed()));
        Box::pin(self.task.ended.clone().cancelled_owned())
    }
}

impl<T: Send + 'static> Deliver for Updates<T> {
    type Item = T;

    fn client(&self) -> &Client {
        &self.client
    }

    fn control(&self) -> Arc<dyn Control> {
        self.handle.clone()
    }

    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if self.handle.task.stop.is_cancelled() && !self.handle.tasks.has_failed() {
            return Poll::Ready(None);
        }
        let mut mail = lock(&self.handle.outbox.mail);
        if let Some(item) = mail.items.pop_front() {
            return Poll::Ready(Some(Ok(item)));
        }
        if let Some(failure) = &mut mail.ended {
            return Poll::Ready(failure.take().map(Err));
        }
        let replaced = register(&mut mail.waker, cx.waker());
        drop((mail, replaced));
        Poll::Pending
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

impl<T> fmt::Debug for Updates<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Updates").finish_non_exhaustive()
    }
}
