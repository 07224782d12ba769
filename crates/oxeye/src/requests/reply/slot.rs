//! A channel for the answer to one write, which needs no allocation of its own.
//!
//! With thousands of operations outstanding, most of an operation's cost is cache misses. A channel
//! on the heap adds several: when it is made, answered and read. These slots are small and lie side
//! by side in the order in which they are used, which the processor can prefetch.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::Answer;
use crate::requests::prefetch::{
    prefetch, prefetch_bytes, prefetch_follower, prefetch_task, task_address,
};
use crate::runtime::{lock, register};
use crate::types::{Error, Result};

const SLOTS_PER_PAGE: usize = 64;

enum State {
    Waiting(Option<Waker>),
    Answered(Answer),
    Failed(Error),
    /// One end has gone, or the answer has been taken.
    Over,
}

/// One cache line.
#[repr(align(64))]
struct Cell {
    state: Mutex<State>,
    /// The address in the receiver's waker, or [`GONE`]. It is read without the lock. With the
    /// answer it becomes the address of the follower's task.
    caller: AtomicUsize,
    /// The address of the follower's cell.
    follower: AtomicUsize,
}

/// The receiver has been dropped.
const GONE: usize = usize::MAX;

/// Freed when the last of its slots is.
type Page = [Cell; SLOTS_PER_PAGE];

struct Slot {
    page: Arc<Page>,
    index: u8,
    /// Whether this end has done its part, so that dropping it has nothing to tell.
    done: bool,
}

pub(super) struct Sender(Slot);
pub(crate) struct Receiver(Slot);

#[inline]
pub(super) fn channel() -> (Sender, Receiver) {
    thread_local! {
        static CURRENT: RefCell<(Arc<Page>, u8)> = RefCell::new((new_page(), 0));
    }
    let next = CURRENT.try_with(|current| {
        let (page, used) = &mut *current.borrow_mut();
        if usize::from(*used) == SLOTS_PER_PAGE {
            (*page, *used) = (new_page(), 0);
        }
        *used += 1;
        (page.clone(), *used - 1)
    });
    // A thread that is ending has lost its page.
    let (page, index) = next.unwrap_or_else(|_| (new_page(), 0));
    (
        Sender(Slot { page: page.clone(), index, done: false }),
        Receiver(Slot { page, index, done: false }),
    )
}

fn new_page() -> Arc<Page> {
    const fn cell() -> Cell {
        Cell {
            state: Mutex::new(State::Waiting(None)),
            caller: AtomicUsize::new(0),
            follower: AtomicUsize::new(0),
        }
    }
    Arc::new([const { cell() }; SLOTS_PER_PAGE])
}

impl Slot {
    #[inline]
    fn cell(&self) -> &Cell {
        &self.page[usize::from(self.index) % SLOTS_PER_PAGE]
    }

    #[inline]
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        lock(&self.cell().state)
    }
}

impl Sender {
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.0.cell().caller.load(Relaxed) == GONE
    }

    #[inline]
    pub(super) fn prefetch_slot(&self) {
        prefetch(self.0.cell());
    }

    #[inline]
    pub(super) fn prefetch_caller(&self) {
        prefetch_task(self.0.cell().caller.load(Relaxed));
    }

    /// Leaves word for this slot's caller to prefetch for that of `later`.
    #[inline]
    pub(super) fn precede(&self, later: &Self) {
        let (own, later) = (self.0.cell(), later.0.cell());
        own.follower.store(std::ptr::from_ref(later).addr(), Relaxed);
        own.caller.store(later.caller.load(Relaxed).min(GONE - 1), Relaxed);
    }

    #[inline]
    pub(super) fn send(mut self, result: Result<Answer>) {
        self.settle(result.map_or_else(State::Failed, State::Answered));
    }

    #[inline]
    fn settle(&mut self, new: State) {
        self.0.done = true;
        let mut state = self.0.state();
        let State::Waiting(waker) = &mut *state else { return };
        let waker = waker.take();
        *state = new;
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Sender {
    #[inline]
    fn drop(&mut self) {
        if !self.0.done {
            self.settle(State::Over);
        }
    }
}

impl Receiver {
    /// It is `None` if the sender was dropped.
    #[inline]
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Answer>>> {
        let mut state = self.0.state();
        if let State::Waiting(waker) = &mut *state {
            let _old = register(waker, cx.waker());
            self.0.cell().caller.store(task_address(cx.waker()).min(GONE - 1), Relaxed);
            drop(state);
            return Poll::Pending;
        }
        let settled = std::mem::replace(&mut *state, State::Over);
        drop(state);
        self.0.done = true;
        Poll::Ready(match settled {
            State::Answered(answer) => {
                let cell = self.0.cell();
                prefetch_follower(cell.caller.load(Relaxed), &answer.message);
                prefetch_bytes(cell.follower.load(Relaxed), 1);
                Some(Ok(answer))
            }
            State::Failed(error) => Some(Err(error)),
            State::Waiting(_) | State::Over => None,
        })
    }
}

impl Drop for Receiver {
    #[inline]
    fn drop(&mut self) {
        if !self.0.done {
            self.0.cell().caller.store(GONE, Relaxed);
            // A waker may run foreign code as it is dropped, so that happens after the lock.
            let _old = std::mem::replace(&mut *self.0.state(), State::Over);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    async fn shard(mut receiver: Receiver) -> Option<i64> {
        std::future::poll_fn(|cx| receiver.poll(cx)).await.map(|answer| answer.unwrap().shard)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn each_receiver_gets_its_own_answer_across_pages_and_threads() {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            (0..5 * SLOTS_PER_PAGE).map(|_| channel()).unzip();
        let tasks: Vec<_> =
            receivers.into_iter().map(|receiver| tokio::spawn(shard(receiver))).collect();
        let kept = |shard: &i64| shard % 7 != 0;
        for (shard, sender) in (0..).zip(senders).filter(|(shard, _)| kept(shard)) {
            sender.send(Ok(Answer { shard, ..Answer::default() }));
        }
        for (shard, task) in (0..).zip(tasks) {
            assert_eq!(task.await.unwrap(), Some(shard).filter(kept));
        }
    }

    #[test]
    fn an_answer_that_nobody_takes_is_freed_at_once() {
        let message = Bytes::from(vec![0; 8]);
        let answer = || Ok(Answer { message: message.clone(), shard: 0 });
        let ((early, gone), (late, unread)) = (channel(), channel());
        drop(gone);
        assert!(early.is_closed() && !late.is_closed());
        early.send(answer());
        late.send(answer());
        drop(unread);
        assert!(message.is_unique());
    }
}
