//! One subscriber's waiting batches, its position and its status.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use oxeye_proto::hash::HashRange;
use tokio::time::Instant;

use super::Cursor;
use super::batch::Batch;
use super::continuity::Position;
use super::filter::Filter;
use crate::cluster::ShardKey;
use crate::runtime::Tasks;
use crate::stream::{Buffer, ConsumerQueue, Signal, StatusSender};

pub(super) struct EventQueue {
    /// The hashes whose shards are followed.
    pub(super) hashes: HashRange,
    pub(super) filter: Filter,
    pub(super) consumer: ConsumerQueue<Batches>,
    capacity: usize,
}

pub(super) struct Batches {
    batches: VecDeque<QueuedBatch>,
    weight: usize,
    /// The position after what the consumer has been handed.
    cursor: Cursor,
    /// The shards that have unfinished batches: how many, and the position after all that came.
    ahead: BTreeMap<ShardKey, (usize, Position)>,
    /// The shards that were left because the queue was full.
    paused: Vec<(ShardKey, Position)>,
}

impl Buffer for Batches {
    type Item = QueuedBatch;

    /// A batch that is taken counts for the cursor once it is [finished](EventQueue::finish).
    fn items(&mut self) -> &mut VecDeque<QueuedBatch> {
        &mut self.batches
    }
}

/// A batch for this subscriber, with the position after it.
#[derive(Clone)]
pub(super) struct QueuedBatch {
    pub(super) batch: Arc<Batch>,
    pub(super) shard: ShardKey,
    pub(super) position: Position,
    /// Whether the shard is new to the cursor.
    pub(super) introduces: bool,
}

/// How a queue stands after a delivery.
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
    pub(super) statuses: Vec<StatusSender>,
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.statuses.iter().for_each(StatusSender::announce);
        self.consumers.drain(..).for_each(Waker::wake);
    }
}

impl EventQueue {
    pub(super) fn new(
        hashes: HashRange,
        filter: Filter,
        cursor: Cursor,
        capacity: usize,
        tasks: Tasks,
    ) -> Self {
        let (batches, weight, ahead, paused) = Default::default();
        let consumer =
            ConsumerQueue::new(Batches { batches, weight, cursor, ahead, paused }, tasks);
        Self { hashes, filter, consumer, capacity }
    }

    pub(super) fn cursor(&self) -> Cursor {
        self.consumer.with(|state| state.cursor.clone())
    }

    /// What the cursor will be once `queued` is finished.
    pub(super) fn cursor_after(&self, queued: &QueuedBatch) -> Cursor {
        let mut cursor = self.cursor();
        queued.pass(&mut cursor, queued.position, self.hashes);
        cursor
    }

    pub(super) fn report(&self, shard: i64, signal: &Signal, now: Instant, wakeups: &mut Wakeups) {
        if self.consumer.status.record(shard, signal, now) {
            wakeups.statuses.push(self.consumer.status.clone());
        }
    }

    /// Queues a batch, or only moves the position if nothing in it is wanted.
    pub(super) fn deliver(
        &self,
        queued: &QueuedBatch,
        now: Instant,
        wakeups: &mut Wakeups,
    ) -> Fill {
        if self.filter.select(&queued.batch).next().is_none() {
            self.consumer.with(|state| match state.ahead.get_mut(&queued.shard) {
                Some((_, latest)) => *latest = queued.position,
                None => queued.pass(&mut state.cursor, queued.position, self.hashes),
            });
            return Fill::Low;
        }
        self.report(queued.shard.id, &Signal::Reached(queued.position.offset), now, wakeups);
        let (fill, consumer) = self.consumer.add(|state| {
            let unfinished = state.ahead.get(&queued.shard).map_or(0, |(count, _)| *count);
            state.ahead.insert(queued.shard, (unfinished + 1, queued.position));
            state.weight += queued.batch.weight;
            state.batches.push_back(queued.clone());
            // A consumer that keeps up must not need a new watcher for each large batch.
            if state.weight >= self.capacity && unfinished > 0 {
                state.paused.push((queued.shard, queued.position));
                return Fill::Full;
            }
            if state.weight > self.capacity / 4 { Fill::High } else { Fill::Low }
        });
        wakeups.consumers.extend(consumer);
        fill
    }

    /// Moves the cursor past `queued`. Returns the paused shards if there is room for them again.
    pub(super) fn finish(&self, queued: &QueuedBatch) -> Vec<(ShardKey, Position)> {
        self.consumer.with(|state| {
            let (unfinished, latest) = state.ahead.get_mut(&queued.shard).expect("it was counted");
            *unfinished -= 1;
            let position = if *unfinished == 0 { *latest } else { queued.position };
            if *unfinished == 0 {
                state.ahead.remove(&queued.shard);
            }
            queued.pass(&mut state.cursor, position, self.hashes);
            state.weight -= queued.batch.weight;
            let has_room = state.weight <= self.capacity / 2;
            if has_room { std::mem::take(&mut state.paused) } else { Vec::new() }
        })
    }
}

impl QueuedBatch {
    fn pass(&self, cursor: &mut Cursor, position: Position, followed: HashRange) {
        if self.introduces {
            cursor.add(self.shard, position, followed);
        } else {
            cursor.advance(self.shard, position);
        }
    }
}
