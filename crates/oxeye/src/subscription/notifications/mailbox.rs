//! One subscriber's waiting batches, its position and its status.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use oxeye_proto::hash::HashRange;
use tokio::time::Instant;

use super::Cursor;
use super::batch::Batch;
use super::continuity::Position;
use super::filter::Filter;
use crate::reply::register;
use crate::routing::ShardKey;
use crate::subscription::health::{Board, Signal};
use crate::sync::{Tasks, lock};
use crate::{Error, Result};

pub(super) struct Mailbox {
    /// The hashes whose shards are followed.
    pub(super) hashes: HashRange,
    pub(super) filter: Filter,
    pub(super) board: Board,
    capacity: usize,
    tasks: Tasks,
    /// Set by closing, after which not even waiting batches are delivered.
    closed: AtomicBool,
    state: Mutex<State>,
}

struct State {
    letters: VecDeque<Letter>,
    weight: usize,
    /// The position after what the consumer has been handed.
    cursor: Cursor,
    /// The shards that have unfinished letters: how many, and the position after all that came.
    ahead: BTreeMap<ShardKey, (usize, Position)>,
    /// The shards that were left because the mailbox was full.
    paused: Vec<(ShardKey, Position)>,
    /// Set after a permanent failure, which is taken when it is told.
    failed: Option<Option<Error>>,
    waker: Option<Waker>,
}

/// A batch for this subscriber, with the position after it.
#[derive(Clone)]
pub(super) struct Letter {
    pub(super) batch: Arc<Batch>,
    pub(super) shard: ShardKey,
    pub(super) position: Position,
    /// Whether the shard is new to the cursor.
    pub(super) introduces: bool,
}

/// How a mailbox stands after a delivery.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fill {
    Low,
    High,
    /// It takes no more from this shard until it has been read.
    Full,
}

/// The consumers and watchers to be woken when this is dropped. A waker is foreign code, which may
/// use the client, so none runs under a lock.
#[derive(Default)]
pub(super) struct Wakeups {
    consumers: Vec<Waker>,
    pub(super) boards: Vec<Board>,
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.boards.iter().for_each(Board::announce);
        self.consumers.drain(..).for_each(Waker::wake);
    }
}

impl Mailbox {
    pub(super) fn new(
        hashes: HashRange,
        filter: Filter,
        cursor: Cursor,
        capacity: usize,
        tasks: Tasks,
    ) -> Self {
        let state = Mutex::new(State {
            letters: VecDeque::new(),
            weight: 0,
            cursor,
            ahead: BTreeMap::new(),
            paused: Vec::new(),
            failed: None,
            waker: None,
        });
        Self {
            hashes,
            filter,
            board: Board::default(),
            capacity,
            tasks,
            closed: AtomicBool::new(false),
            state,
        }
    }

    pub(super) fn cursor(&self) -> Cursor {
        lock(&self.state).cursor.clone()
    }

    pub(super) fn report(&self, shard: i64, signal: &Signal, now: Instant, wakeups: &mut Wakeups) {
        if self.board.record(shard, signal, now) {
            wakeups.boards.push(self.board.clone());
        }
    }

    /// Leaves a letter, or only moves the position if nothing in it is wanted.
    pub(super) fn deliver(&self, letter: &Letter, now: Instant, wakeups: &mut Wakeups) -> Fill {
        let wanted = self.filter.select(&letter.batch).next().is_some();
        if wanted {
            self.report(letter.shard.id, &Signal::Reached(letter.position.offset), now, wakeups);
        }
        let mut state = lock(&self.state);
        if !wanted {
            match state.ahead.get_mut(&letter.shard) {
                Some((_, latest)) => *latest = letter.position,
                None => state.pass(letter, letter.position, self.hashes),
            }
            return Fill::Low;
        }
        let unfinished = state.ahead.get(&letter.shard).map_or(0, |(count, _)| *count);
        state.ahead.insert(letter.shard, (unfinished + 1, letter.position));
        state.weight += letter.batch.weight;
        state.letters.push_back(letter.clone());
        let fill = match state.weight {
            // A consumer that keeps up must not need a new feed for each large batch.
            weight if weight >= self.capacity && unfinished > 0 => Fill::Full,
            weight if weight > self.capacity / 4 => Fill::High,
            _ => Fill::Low,
        };
        if fill == Fill::Full {
            state.paused.push((letter.shard, letter.position));
        }
        wakeups.consumers.extend(state.waker.take());
        fill
    }

    /// The next letter. Its position does not count until it is [finished](Self::finish).
    pub(super) fn poll(&self, cx: &mut Context<'_>) -> Poll<Option<Result<Letter>>> {
        let mut state = lock(&self.state);
        if self.is_closed() {
            return Poll::Ready(None);
        }
        if let Some(letter) = state.letters.pop_front() {
            return Poll::Ready(Some(Ok(letter)));
        }
        if let Some(failure) = &mut state.failed {
            return Poll::Ready(failure.take().map(Err));
        }
        let replaced = register(&mut state.waker, cx.waker());
        drop((state, replaced));
        Poll::Pending
    }

    /// Moves the cursor past `letter`. Returns the paused shards if there is room for them again.
    pub(super) fn finish(&self, letter: &Letter) -> Vec<(ShardKey, Position)> {
        let mut state = lock(&self.state);
        let (unfinished, latest) =
            state.ahead.get_mut(&letter.shard).expect("the letter was counted");
        *unfinished -= 1;
        let position = if *unfinished == 0 { *latest } else { letter.position };
        if *unfinished == 0 {
            state.ahead.remove(&letter.shard);
        }
        state.pass(letter, position, self.hashes);
        state.weight -= letter.batch.weight;
        if state.weight <= self.capacity / 2 {
            std::mem::take(&mut state.paused)
        } else {
            Vec::new()
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Ends the subscription, with an error if the client's tasks have died.
    pub(super) fn close(&self) {
        self.end(self.tasks.failure().filter(|_| self.tasks.has_failed()));
    }

    /// Ends the subscription. A failure is told after the letters that came before it.
    pub(super) fn end(&self, failure: Option<Error>) {
        self.board.close(failure.clone());
        let mut state = lock(&self.state);
        if failure.is_some() {
            state.failed.get_or_insert(failure);
        } else {
            self.closed.store(true, Relaxed);
            state.letters = VecDeque::new();
        }
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl State {
    fn pass(&mut self, letter: &Letter, position: Position, followed: HashRange) {
        if letter.introduces {
            self.cursor.add(letter.shard, position, followed);
        } else {
            self.cursor.advance(letter.shard, position);
        }
    }
}
