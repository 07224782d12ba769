//! The queue between a subscription's tasks and its consumer, and how it ends.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use super::StatusSender;
use crate::runtime::{Tasks, lock, register};
use crate::types::{Error, Result};

/// What holds the waiting items. Whoever adds to it keeps it bounded.
pub(crate) trait Buffer {
    type Item;

    fn items(&mut self) -> &mut VecDeque<Self::Item>;
}

impl<T> Buffer for VecDeque<T> {
    type Item = T;

    fn items(&mut self) -> &mut Self {
        self
    }
}

pub(crate) struct ConsumerQueue<B> {
    pub(crate) status: StatusSender,
    pub(crate) tasks: Tasks,
    /// Set by closing, after which not even waiting items are delivered.
    closed: AtomicBool,
    state: Mutex<Contents<B>>,
}

struct Contents<B> {
    buffer: B,
    /// Set after a permanent failure, which is taken when it is told.
    failed: Option<Option<Error>>,
    waker: Option<Waker>,
}

impl<B: Buffer> ConsumerQueue<B> {
    pub(crate) fn new(buffer: B, tasks: Tasks) -> Self {
        let state = Mutex::new(Contents { buffer, failed: None, waker: None });
        Self { status: StatusSender::default(), tasks, closed: AtomicBool::new(false), state }
    }

    /// Looks at the buffer, or changes it in a way that wakes nobody.
    pub(crate) fn with<T>(&self, look: impl FnOnce(&mut B) -> T) -> T {
        look(&mut lock(&self.state).buffer)
    }

    /// Lets `add` add items, and returns the consumer to wake once no lock is held.
    pub(crate) fn add<T>(&self, add: impl FnOnce(&mut B) -> T) -> (T, Option<Waker>) {
        let mut state = lock(&self.state);
        (add(&mut state.buffer), state.waker.take())
    }

    pub(crate) fn poll(&self, cx: &mut Context<'_>) -> Poll<Option<Result<B::Item>>> {
        if let Err(forked) = self.tasks.check_process() {
            return Poll::Ready((!self.closed.swap(true, Relaxed)).then_some(Err(forked)));
        }
        let mut state = lock(&self.state);
        if self.is_closed() {
            return Poll::Ready(None);
        }
        if let Some(item) = state.buffer.items().pop_front() {
            return Poll::Ready(Some(Ok(item)));
        }
        if let Some(failure) = &mut state.failed {
            return Poll::Ready(failure.take().map(Err));
        }
        let replaced = register(&mut state.waker, cx.waker());
        drop((state, replaced));
        Poll::Pending
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Ends the subscription, with an error if the client's tasks have died.
    pub(crate) fn close(&self) {
        if self.tasks.check_process().is_ok() {
            self.end(self.tasks.failure().filter(|_| self.tasks.has_failed()));
        }
    }

    /// Ends the subscription. A failure is told after the items that came before it.
    pub(crate) fn end(&self, failure: Option<Error>) {
        self.status.close(failure.clone());
        let mut state = lock(&self.state);
        if failure.is_some() {
            state.failed.get_or_insert(failure);
        } else {
            self.closed.store(true, Relaxed);
            *state.buffer.items() = VecDeque::new();
        }
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}
