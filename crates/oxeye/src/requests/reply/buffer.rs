//! Where the answers to one job's operations wait for their callers.
//!
//! The batcher answers a whole job under one lock, and notes only where each answer lies in the
//! server's message. A caller reads its own in place.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use oxeye_proto::fields::Outcome;

use crate::requests::prefetch::{prefetch_after, prefetch_follower, task_address, wake_all};
use crate::runtime::{Timer, lock, register};
use crate::transport::is_found;
use crate::types::{Error, Result};

/// The most operations in a job. It divides the default size of a batch.
pub(crate) const SLOTS: usize = 50;

/// One message of the server, with the answers to many operations.
pub(crate) struct Answer {
    pub(crate) message: Bytes,
    pub(crate) shard: i64,
    /// The addresses of the callers' tasks, in the order in which they are woken.
    tasks: OnceLock<Vec<usize>>,
}

/// An [`Answer`] that is being handed out. Dropping it wakes the callers, so no lock may be held then.
pub(crate) struct Delivery {
    pub(crate) answer: Arc<Answer>,
    callers: Vec<Waker>,
}

impl Delivery {
    pub(crate) fn new(message: Bytes, shard: i64) -> Self {
        let answer = Arc::new(Answer { message, shard, tasks: OnceLock::new() });
        Self { answer, callers: Vec::new() }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.answer.tasks.get_or_init(|| self.callers.iter().map(task_address).collect());
        wake_all(std::mem::take(&mut self.callers));
    }
}

struct ReplyBuffer {
    /// A bit for each slot whose caller has gone.
    gone: AtomicU64,
    /// The first message that had answers for this buffer.
    first: OnceLock<Arc<Answer>>,
    /// Those that nobody has used yet may be missing.
    slots: Mutex<Vec<Slot>>,
}

enum Slot {
    Waiting(Option<Waker>),
    /// It lies at `span` in the first message or in an `other`, and its caller runs in this `turn`.
    Answered {
        span: Range<u32>,
        turn: u32,
        other: Option<Arc<Answer>>,
    },
    /// There is no error if the job was dropped.
    Failed(Option<Error>),
}

#[inline]
fn slot(slots: &mut Vec<Slot>, index: u8) -> &mut Slot {
    let index = usize::from(index);
    if slots.len() <= index {
        slots.resize_with(index + 1, || Slot::Waiting(None));
    }
    prefetch_after(&slots[..index]);
    &mut slots[index]
}

/// The slots that a job has to answer.
pub(crate) struct ReplyWriter {
    buffer: Arc<ReplyBuffer>,
    open: Range<u8>,
    /// Those that are running, each with its slot.
    timers: Vec<(u8, Timer)>,
}

/// The caller's end of one slot.
pub(crate) struct ReplySlot {
    buffer: Arc<ReplyBuffer>,
    index: u8,
    done: bool,
    pub(super) is_write: bool,
}

impl ReplyWriter {
    pub(crate) fn with_capacity(slots: usize) -> Self {
        let slots = Mutex::new(Vec::with_capacity(slots));
        let buffer = ReplyBuffer { gone: AtomicU64::new(0), first: OnceLock::new(), slots };
        Self { buffer: Arc::new(buffer), open: 0..0, timers: Vec::new() }
    }

    /// Adds a slot, up to [`SLOTS`]. None may have been split off.
    #[inline]
    pub(crate) fn add(&mut self, timer: Timer) -> ReplySlot {
        let index = self.open.end;
        self.open.end += 1;
        if timer.is_running() {
            self.timers.push((index, timer));
        }
        ReplySlot { buffer: self.buffer.clone(), index, done: false, is_write: false }
    }

    /// Splits off the first `count` slots, or as many as are open.
    pub(crate) fn split_off(&mut self, count: usize) -> Self {
        let open = self.open.start..self.open.start + count.min(self.open.len()) as u8;
        self.open.start = open.end;
        let timers = self.timers.extract_if(.., |(slot, _)| *slot < open.end).collect();
        Self { buffer: self.buffer.clone(), open, timers }
    }

    /// How many slots are unanswered.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.open.len()
    }

    /// How many of those have lost their callers.
    #[inline]
    pub(crate) fn abandoned(&self) -> usize {
        let open = (1 << self.open.end) - (1 << self.open.start);
        (self.buffer.gone.load(Relaxed) & open).count_ones() as usize
    }

    /// Answers the first slots with these `parts` of the delivery's message.
    pub(crate) fn answer(&mut self, Delivery { answer, callers }: &mut Delivery, parts: &[&[u8]]) {
        let (start, message) = (self.open.start, answer.message.as_ptr().addr());
        let part = |index: u8| parts.get(usize::from(index - start));
        for (index, timer) in self.timers.extract_if(.., |(index, _)| part(*index).is_some()) {
            let outcome = Outcome::of_get(parts[usize::from(index - start)]);
            let found = outcome.map_err(Error::protocol).and_then(|it| is_found(it.status));
            timer.finish(found.err().as_ref());
        }
        let is_first = Arc::ptr_eq(self.buffer.first.get_or_init(|| answer.clone()), answer);
        let slots = &mut *lock(&self.buffer.slots);
        for (part, index) in parts.iter().zip(&mut self.open) {
            let start = (part.as_ptr().addr() - message) as u32;
            let (span, turn) = (start..start + part.len() as u32, callers.len() as u32);
            let answered =
                Slot::Answered { span, turn, other: (!is_first).then(|| answer.clone()) };
            if let Slot::Waiting(Some(caller)) = std::mem::replace(slot(slots, index), answered) {
                callers.push(caller);
            }
        }
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        self.timers.drain(..).for_each(|(_, timer)| timer.finish(Some(error)));
        self.end(Some(error));
    }

    #[cold]
    fn end(&mut self, error: Option<&Error>) {
        let (mut slots, mut callers) = (lock(&self.buffer.slots), Vec::new());
        for index in &mut self.open {
            let failed = Slot::Failed(error.cloned());
            if let Slot::Waiting(caller) = std::mem::replace(slot(&mut slots, index), failed) {
                callers.extend(caller);
            }
        }
        drop(slots);
        wake_all(callers);
    }
}

impl Drop for ReplyWriter {
    #[inline]
    fn drop(&mut self) {
        if !self.open.is_empty() {
            self.end(None);
        }
    }
}

impl ReplySlot {
    /// Gives `read` the message that holds the answer, and the answer's part of it. There is no
    /// result if the job was dropped.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&Answer, &[u8]) -> Result<T>,
    ) -> Poll<Option<Result<T>>> {
        let mut slots = lock(&self.buffer.slots);
        let slot = slot(&mut slots, self.index);
        if let Slot::Waiting(waker) = slot {
            let _old = register(waker, cx.waker());
            drop(slots);
            return Poll::Pending;
        }
        let settled = std::mem::replace(slot, Slot::Failed(None));
        drop(slots);
        self.done = true;
        Poll::Ready(match settled {
            Slot::Answered { span, turn, other } => {
                let answer = other.as_ref().or(self.buffer.first.get()).expect("it has a message");
                let part = &answer.message[span.start as usize..span.end as usize];
                prefetch_follower(answer.tasks.get().map_or(&[], |it| &it[turn as usize..]), part);
                Some(read(answer, part))
            }
            Slot::Failed(error) => error.map(Err),
            Slot::Waiting(_) => unreachable!("that has returned"),
        })
    }

    #[cold]
    fn abandon(&self) {
        self.buffer.gone.fetch_or(1 << self.index, Relaxed);
        // A waker may run foreign code as it is dropped, so that happens after the lock.
        let _old =
            std::mem::replace(slot(&mut lock(&self.buffer.slots), self.index), Slot::Failed(None));
    }
}

impl Drop for ReplySlot {
    #[inline]
    fn drop(&mut self) {
        if !self.done {
            self.abandon();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::ErrorKind;

    async fn text(mut slot: ReplySlot) -> Option<Result<Vec<u8>, ErrorKind>> {
        let read = std::future::poll_fn(|cx| slot.poll(cx, |_, part| Ok(part.to_vec())));
        Some(read.await?.map_err(|error| error.kind()))
    }

    /// Answers with the words of `message`.
    fn answer(slots: &mut ReplyWriter, message: &Bytes) {
        let words: Vec<_> = message.split(|byte| *byte == b' ').collect();
        slots.answer(&mut Delivery::new(message.clone(), 0), &words);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn each_slot_gets_its_own_answer_from_whichever_message_has_it() {
        let mut slots = ReplyWriter::with_capacity(1);
        let tasks: Vec<_> =
            (0..5).map(|_| tokio::spawn(text(slots.add(Timer::default())))).collect();
        slots.split_off(1).fail(&Error::invalid("no"));
        answer(&mut slots, &"a bc".into());
        answer(&mut slots, &"def".into());
        drop(slots);
        let found = futures_util::future::try_join_all(tasks).await.unwrap();
        let [a, bc, def] = ["a", "bc", "def"].map(|text| Some(Ok(text.into())));
        assert_eq!(found, [Some(Err(ErrorKind::InvalidArgument)), a, bc, def, None]);
    }

    #[test]
    fn a_replaced_waker_is_dropped_outside_the_lock() {
        struct Probe(Arc<ReplyBuffer>);
        impl futures_util::task::ArcWake for Probe {
            fn wake_by_ref(_: &Arc<Self>) {}
        }
        impl Drop for Probe {
            fn drop(&mut self) {
                assert!(self.0.slots.try_lock().is_ok());
            }
        }
        let mut slots = ReplyWriter::with_capacity(1);
        let mut slot = slots.add(Timer::default());
        for _ in 0..2 {
            let probe = futures_util::task::waker(Arc::new(Probe(slots.buffer.clone())));
            assert!(slot.poll(&mut Context::from_waker(&probe), |_, _| Ok(())).is_pending());
        }
    }

    #[test]
    fn slots_are_abandoned_once_their_callers_have_gone() {
        let mut slots = ReplyWriter::with_capacity(1);
        let mut callers: Vec<_> = (0..SLOTS).map(|_| slots.add(Timer::default())).collect();
        callers.truncate(1);
        assert_eq!(slots.abandoned(), SLOTS - 1);
        let first = slots.split_off(1);
        assert_eq!([first.abandoned(), slots.abandoned()], [0, slots.len()]);
    }

    #[test]
    fn an_answer_that_nobody_takes_is_freed_with_its_job() {
        let (message, mut slots) = (Bytes::from(b"a b".to_vec()), ReplyWriter::with_capacity(2));
        let (gone, unread) = (slots.add(Timer::default()), slots.add(Timer::default()));
        drop(gone);
        answer(&mut slots, &message);
        drop((unread, slots));
        assert!(message.is_unique());
    }
}
