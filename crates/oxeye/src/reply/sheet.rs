//! The answers to a run of gets, which go to one shard together.
//!
//! The lane answers a whole run under one lock, and notes only where each answer lies in the
//! server's message. A caller reads its own in place, without a lock or a reference count.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use super::{Answer, register};
use crate::prefetch::{FOLLOWER, prefetch_beyond, prefetch_follower, task_address};
use crate::sync::lock;
use crate::{Error, Result};

/// The most gets in a run. It divides the default size of a batch.
pub(crate) const LINES: usize = 50;

/// Where an answer lies in its message.
pub(crate) type Span = Range<u32>;

struct Sheet {
    /// A bit for each line whose caller has gone.
    gone: AtomicU64,
    /// The first message that had answers for this sheet.
    message: OnceLock<Answer>,
    places: [Place; LINES],
    rest: Mutex<Rest>,
}

struct Place {
    /// The line's [`Span`] in the sheet's message, end above start, or 0.
    span: AtomicU64,
    /// The address of the follower's task.
    follower: AtomicUsize,
}

struct Rest {
    wakers: [Option<Waker>; LINES],
    /// Failures, and answers from other messages.
    others: Vec<(usize, Result<Answer>)>,
}

/// The lines that a job has to answer. Dropping it fails them.
pub(crate) struct Lines {
    sheet: Arc<Sheet>,
    open: Range<usize>,
}

/// The caller's end of one line.
pub(crate) struct Line {
    sheet: Arc<Sheet>,
    index: u8,
    done: bool,
}

impl Lines {
    pub(crate) fn new() -> Self {
        let sheet = Arc::new(Sheet {
            gone: AtomicU64::new(0),
            message: OnceLock::new(),
            places: [const { Place { span: AtomicU64::new(0), follower: AtomicUsize::new(0) } };
                LINES],
            rest: Mutex::new(Rest { wakers: [const { None }; LINES], others: Vec::new() }),
        });
        Self { sheet, open: 0..0 }
    }

    /// Adds a line. There must be room, and none may have been split off.
    #[inline]
    pub(crate) fn add(&mut self) -> Line {
        self.open.end += 1;
        Line { sheet: self.sheet.clone(), index: self.open.end as u8 - 1, done: false }
    }

    pub(crate) fn split_first(&mut self) -> Self {
        let first = self.open.next().expect("there is a line");
        Self { sheet: self.sheet.clone(), open: first..first + 1 }
    }

    /// Whether every caller has gone.
    pub(crate) fn are_abandoned(&self) -> bool {
        let lines = (1 << self.open.end) - (1 << self.open.start);
        self.sheet.gone.load(Relaxed) & lines == lines
    }

    /// Answers the first lines with these parts of `whole`, and collects their callers.
    pub(crate) fn answer(&mut self, whole: &Answer, spans: &[Span], callers: &mut Vec<Waker>) {
        let is_first = self.sheet.message.set(whole.clone()).is_ok();
        let rest = &mut *lock(&self.sheet.rest);
        for (span, line) in spans.iter().zip(&mut self.open) {
            if is_first {
                let span = u64::from(span.end) << 32 | u64::from(span.start);
                self.sheet.places[line].span.store(span, Release);
            } else {
                let message = whole.message.slice(span.start as usize..span.end as usize);
                rest.others.push((line, Ok(Answer { message, shard: whole.shard })));
            }
            callers.extend(rest.wakers[line].take());
        }
    }

    /// The addresses of the callers' tasks.
    pub(crate) fn note_callers(&self, tasks: &mut Vec<usize>) {
        let wakers = &lock(&self.sheet.rest).wakers[self.open.clone()];
        tasks.extend(wakers.iter().map(|waker| waker.as_ref().map_or(0, task_address)));
    }

    /// Gives each line the task to prefetch as it is read.
    pub(crate) fn precede(&self, followers: &[usize]) {
        for (place, follower) in self.sheet.places[self.open.clone()].iter().zip(followers) {
            place.follower.store(*follower, Relaxed);
        }
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        let mut rest = lock(&self.sheet.rest);
        rest.others.extend(self.open.clone().map(|line| (line, Err(error.clone()))));
        let callers: Vec<_> =
            self.open.by_ref().flat_map(|line| rest.wakers[line].take()).collect();
        drop(rest);
        callers.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        if !self.are_abandoned() {
            self.fail(&Error::closed());
        }
    }
}

impl Line {
    /// Gives `read` the message that holds the answer, and the answer's part of it.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&Answer, &[u8]) -> Result<T>,
    ) -> Poll<Result<T>> {
        let (sheet, line) = (&*self.sheet, usize::from(self.index));
        let mut span = sheet.places[line].span.load(Acquire);
        let mut other = None;
        if span == 0 {
            let mut rest = lock(&sheet.rest);
            span = sheet.places[line].span.load(Acquire);
            if let Some(place) = rest.others.iter().position(|(index, _)| *index == line) {
                other = Some(rest.others.swap_remove(place).1);
            } else if span == 0 {
                let _old = register(&mut rest.wakers[line], cx.waker());
                drop(rest);
                return Poll::Pending;
            }
        }
        self.done = true;
        let (whole, part) = match &other {
            Some(Err(error)) => return Poll::Ready(Err(error.clone())),
            Some(Ok(answer)) => (answer, &answer.message[..]),
            None => {
                let whole = sheet.message.get().expect("it is set before any span");
                (whole, &whole.message[span as u32 as usize..(span >> 32) as usize])
            }
        };
        prefetch_follower(sheet.places[line].follower.load(Relaxed), part);
        prefetch_beyond(&sheet.places[line], 2 * FOLLOWER);
        Poll::Ready(read(whole, part))
    }
}

impl Drop for Line {
    #[inline]
    fn drop(&mut self) {
        if !self.done {
            self.sheet.gone.fetch_or(1 << self.index, Relaxed);
            // A waker may run foreign code as it is dropped, so that happens after the lock.
            let _waker = lock(&self.sheet.rest).wakers[usize::from(self.index)].take();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    async fn text(mut line: Line) -> Result<Vec<u8>, ErrorKind> {
        let read = std::future::poll_fn(|cx| line.poll(cx, |_, part| Ok(part.to_vec())));
        read.await.map_err(|error| error.kind())
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn each_line_gets_its_own_answer_from_whichever_message_has_it() {
        let (mut lines, mut callers) = (Lines::new(), Vec::new());
        let tasks: Vec<_> = (0..5).map(|_| tokio::spawn(text(lines.add()))).collect();
        let whole = |text: &'static str| Answer { message: text.into(), shard: 0 };
        lines.split_first().fail(&Error::invalid("no"));
        lines.answer(&whole(" a bc"), &[1..2, 3..5], &mut callers);
        lines.answer(&whole(" def"), &[1..4, 0..0][..1], &mut callers);
        callers.into_iter().for_each(Waker::wake);
        drop(lines);
        let found = futures_util::future::try_join_all(tasks).await.unwrap();
        let [a, bc, def] = ["a", "bc", "def"].map(|text| Ok(text.into()));
        assert_eq!(found, [Err(ErrorKind::InvalidArgument), a, bc, def, Err(ErrorKind::Closed)]);
    }

    #[test]
    fn a_replaced_waker_is_dropped_outside_the_lock() {
        struct Probe(Arc<Sheet>);
        impl futures_util::task::ArcWake for Probe {
            fn wake_by_ref(_: &Arc<Self>) {}
        }
        impl Drop for Probe {
            fn drop(&mut self) {
                assert!(self.0.rest.try_lock().is_ok());
            }
        }
        let mut lines = Lines::new();
        let mut line = lines.add();
        let probe = futures_util::task::waker(Arc::new(Probe(lines.sheet.clone())));
        for waker in [probe, Waker::noop().clone()] {
            assert!(line.poll(&mut Context::from_waker(&waker), |_, _| Ok(())).is_pending());
        }
    }

    #[test]
    fn lines_are_abandoned_once_all_their_callers_have_gone() {
        let mut lines = Lines::new();
        let mut callers: Vec<_> = (0..LINES).map(|_| lines.add()).collect();
        callers.truncate(1);
        assert!(!lines.are_abandoned());
        let first = lines.split_first();
        assert!(lines.are_abandoned() && !first.are_abandoned());
    }
}
