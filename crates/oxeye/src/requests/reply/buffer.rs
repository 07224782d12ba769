//! The answers to a group of gets, which go to one shard together.
//!
//! The batcher answers a whole group under one lock, and notes only where each answer lies in the
//! server's message. A caller reads its own in place, without a lock or a reference count.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use super::Answer;
use crate::requests::prefetch::{FOLLOWER, prefetch_beyond, prefetch_follower, task_address};
use crate::runtime::{lock, register};
use crate::types::{Error, Result};

/// The most gets in a group. It divides the default size of a batch.
pub(crate) const SLOTS: usize = 50;

/// Where an answer lies in its message.
pub(crate) type Span = Range<u32>;

struct ReplyBuffer {
    /// A bit for each slot whose caller has gone.
    gone: AtomicU64,
    /// The first message that had answers for this buffer.
    message: OnceLock<Answer>,
    places: [Place; SLOTS],
    rest: Mutex<Rest>,
}

struct Place {
    /// The slot's [`Span`] in the buffer's message, end above start, or 0.
    span: AtomicU64,
    /// The address of the follower's task.
    follower: AtomicUsize,
}

struct Rest {
    wakers: [Option<Waker>; SLOTS],
    /// Failures, and answers from other messages.
    others: Vec<(usize, Result<Answer>)>,
}

/// The slots that a job has to answer. Dropping it fails them.
pub(crate) struct ReplyWriter {
    buffer: Arc<ReplyBuffer>,
    open: Range<usize>,
}

/// The caller's end of one line.
pub(crate) struct ReplySlot {
    buffer: Arc<ReplyBuffer>,
    index: u8,
    done: bool,
}

impl ReplyWriter {
    pub(crate) fn new() -> Self {
        let buffer = Arc::new(ReplyBuffer {
            gone: AtomicU64::new(0),
            message: OnceLock::new(),
            places: [const { Place { span: AtomicU64::new(0), follower: AtomicUsize::new(0) } };
                SLOTS],
            rest: Mutex::new(Rest { wakers: [const { None }; SLOTS], others: Vec::new() }),
        });
        Self { buffer, open: 0..0 }
    }

    /// Adds a slot. There must be room, and none may have been split off.
    #[inline]
    pub(crate) fn add(&mut self) -> ReplySlot {
        self.open.end += 1;
        ReplySlot { buffer: self.buffer.clone(), index: self.open.end as u8 - 1, done: false }
    }

    pub(crate) fn split_first(&mut self) -> Self {
        let first = self.open.next().expect("there is a slot");
        Self { buffer: self.buffer.clone(), open: first..first + 1 }
    }

    /// Whether every caller has gone.
    pub(crate) fn are_abandoned(&self) -> bool {
        let slots = (1 << self.open.end) - (1 << self.open.start);
        self.buffer.gone.load(Relaxed) & slots == slots
    }

    /// Answers the first slots with these parts of `whole`, and collects their callers.
    pub(crate) fn answer(&mut self, whole: &Answer, spans: &[Span], callers: &mut Vec<Waker>) {
        let is_first = self.buffer.message.set(whole.clone()).is_ok();
        let rest = &mut *lock(&self.buffer.rest);
        for (span, slot) in spans.iter().zip(&mut self.open) {
            if is_first {
                let span = u64::from(span.end) << 32 | u64::from(span.start);
                self.buffer.places[slot].span.store(span, Release);
            } else {
                let message = whole.message.slice(span.start as usize..span.end as usize);
                rest.others.push((slot, Ok(Answer { message, shard: whole.shard })));
            }
            callers.extend(rest.wakers[slot].take());
        }
    }

    /// The addresses of the callers' tasks.
    pub(crate) fn note_callers(&self, tasks: &mut Vec<usize>) {
        let wakers = &lock(&self.buffer.rest).wakers[self.open.clone()];
        tasks.extend(wakers.iter().map(|waker| waker.as_ref().map_or(0, task_address)));
    }

    /// Gives each slot the task to prefetch as it is read.
    pub(crate) fn precede(&self, followers: &[usize]) {
        for (place, follower) in self.buffer.places[self.open.clone()].iter().zip(followers) {
            place.follower.store(*follower, Relaxed);
        }
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        let mut rest = lock(&self.buffer.rest);
        rest.others.extend(self.open.clone().map(|slot| (slot, Err(error.clone()))));
        let callers: Vec<_> =
            self.open.by_ref().flat_map(|slot| rest.wakers[slot].take()).collect();
        drop(rest);
        callers.into_iter().for_each(Waker::wake);
    }
}

impl Drop for ReplyWriter {
    fn drop(&mut self) {
        if !self.are_abandoned() {
            self.fail(&Error::closed());
        }
    }
}

impl ReplySlot {
    /// Gives `read` the message that holds the answer, and the answer's part of it.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&Answer, &[u8]) -> Result<T>,
    ) -> Poll<Result<T>> {
        let (buffer, slot) = (&*self.buffer, usize::from(self.index));
        let mut span = buffer.places[slot].span.load(Acquire);
        let mut other = None;
        if span == 0 {
            let mut rest = lock(&buffer.rest);
            span = buffer.places[slot].span.load(Acquire);
            if let Some(place) = rest.others.iter().position(|(index, _)| *index == slot) {
                other = Some(rest.others.swap_remove(place).1);
            } else if span == 0 {
                let _old = register(&mut rest.wakers[slot], cx.waker());
                drop(rest);
                return Poll::Pending;
            }
        }
        self.done = true;
        let (whole, part) = match &other {
            Some(Err(error)) => return Poll::Ready(Err(error.clone())),
            Some(Ok(answer)) => (answer, &answer.message[..]),
            None => {
                let whole = buffer.message.get().expect("it is set before any span");
                (whole, &whole.message[span as u32 as usize..(span >> 32) as usize])
            }
        };
        prefetch_follower(buffer.places[slot].follower.load(Relaxed), part);
        prefetch_beyond(&buffer.places[slot], 2 * FOLLOWER);
        Poll::Ready(read(whole, part))
    }
}

impl Drop for ReplySlot {
    #[inline]
    fn drop(&mut self) {
        if !self.done {
            self.buffer.gone.fetch_or(1 << self.index, Relaxed);
            // A waker may run foreign code as it is dropped, so that happens after the lock.
            let _waker = lock(&self.buffer.rest).wakers[usize::from(self.index)].take();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::ErrorKind;

    async fn text(mut slot: ReplySlot) -> Result<Vec<u8>, ErrorKind> {
        let read = std::future::poll_fn(|cx| slot.poll(cx, |_, part| Ok(part.to_vec())));
        read.await.map_err(|error| error.kind())
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn each_slot_gets_its_own_answer_from_whichever_message_has_it() {
        let (mut slots, mut callers) = (ReplyWriter::new(), Vec::new());
        let tasks: Vec<_> = (0..5).map(|_| tokio::spawn(text(slots.add()))).collect();
        let whole = |text: &'static str| Answer { message: text.into(), shard: 0 };
        slots.split_first().fail(&Error::invalid("no"));
        slots.answer(&whole(" a bc"), &[1..2, 3..5], &mut callers);
        slots.answer(&whole(" def"), &[1..4, 0..0][..1], &mut callers);
        callers.into_iter().for_each(Waker::wake);
        drop(slots);
        let found = futures_util::future::try_join_all(tasks).await.unwrap();
        let [a, bc, def] = ["a", "bc", "def"].map(|text| Ok(text.into()));
        assert_eq!(found, [Err(ErrorKind::InvalidArgument), a, bc, def, Err(ErrorKind::Closed)]);
    }

    #[test]
    fn a_replaced_waker_is_dropped_outside_the_lock() {
        struct Probe(Arc<ReplyBuffer>);
        impl futures_util::task::ArcWake for Probe {
            fn wake_by_ref(_: &Arc<Self>) {}
        }
        impl Drop for Probe {
            fn drop(&mut self) {
                assert!(self.0.rest.try_lock().is_ok());
            }
        }
        let mut slots = ReplyWriter::new();
        let mut slot = slots.add();
        let probe = futures_util::task::waker(Arc::new(Probe(slots.buffer.clone())));
        for waker in [probe, Waker::noop().clone()] {
            assert!(slot.poll(&mut Context::from_waker(&waker), |_, _| Ok(())).is_pending());
        }
    }

    #[test]
    fn slots_are_abandoned_once_all_their_callers_have_gone() {
        let mut slots = ReplyWriter::new();
        let mut callers: Vec<_> = (0..SLOTS).map(|_| slots.add()).collect();
        callers.truncate(1);
        assert!(!slots.are_abandoned());
        let first = slots.split_first();
        assert!(slots.are_abandoned() && !first.are_abandoned());
    }
}
