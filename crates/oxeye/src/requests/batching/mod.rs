//! The way of an operation from its caller to a batch.
//!
//! Each shard has one batcher for writes and one for gets: a task with a queue. It sends whatever has
//! queued up whenever its window has room, so batches grow with the load and need no timer.

mod backlog;
mod dispatch;
mod group;
mod queue;

use std::sync::Arc;

use oxeye_proto::hash::{HashRange, key_hash};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::cluster::Target;
use crate::types::Error;

pub(crate) use backlog::Admission;
pub(crate) use dispatch::Dispatcher;
pub(crate) use group::Group;
pub(crate) use queue::{Queue, Wake};

/// An operation, or a group of them, with the means to answer.
pub(crate) trait Job: Sized + Send + 'static {
    /// What its batchers need besides the cluster.
    type Needs: Send + Sync;

    /// The task that works off one shard's queue.
    fn batcher(queue: Queue<Self>) -> impl Future<Output = ()> + Send;

    fn ticket(&self) -> &Ticket;

    fn ticket_mut(&mut self) -> &mut Ticket;

    /// Whether it can be left out because its caller has gone.
    fn is_abandoned(&self) -> bool;

    /// Answers with an error, unless it has been answered.
    fn fail(&mut self, error: Error);

    /// A copy for another shard, if this is an operation on many.
    fn fork(&self) -> Option<Self> {
        None
    }

    /// Gives `each` its operations as jobs of their own, which can go different ways.
    fn take_apart(self, each: impl FnMut(Self));
}

/// A job's part of the limit on pending bytes, which dropping gives back.
#[derive(Debug)]
struct Share {
    room: Arc<Semaphore>,
    bytes: usize,
}

impl Drop for Share {
    #[inline]
    fn drop(&mut self) {
        self.room.add_permits(self.bytes);
    }
}

/// What routing and queueing need to know about a job.
#[derive(Debug)]
pub(crate) struct Ticket {
    /// It goes to every shard that owns one of these hashes.
    hashes: HashRange,
    /// The shard that the caller named. The job fails rather than go to another.
    named: Option<i64>,
    /// Its batcher sets this as it takes the job over, with one look at the clock for all new ones.
    deadline: Option<Instant>,
    share: Option<Share>,
}

impl Ticket {
    /// `implied` is evaluated only if `target` names no shard.
    #[inline]
    pub(crate) fn new(target: &Target, implied: impl FnOnce() -> HashRange) -> Self {
        let (hashes, named) = match target {
            Target::Auto => (implied(), None),
            Target::PartitionKey(key) => (HashRange::point(key_hash(key)), None),
            Target::Shard(id) => (HashRange::ALL, Some(*id)),
        };
        Self { hashes, named, deadline: None, share: None }
    }

    /// Has the job fail unless its hash belongs to this `shard`, if one is given.
    #[inline]
    pub(crate) fn only_on(self, shard: Option<i64>) -> Self {
        Self { named: shard.or(self.named), ..self }
    }

    /// The shard that it names, if its hash is still to be taken from that.
    #[inline]
    fn unplaced(&self) -> Option<i64> {
        self.named.filter(|_| self.hashes == HashRange::ALL)
    }

    /// The hash of an operation on one shard.
    #[inline]
    pub(crate) fn hash(&self) -> u32 {
        self.hashes.min
    }

    /// Whether the two, if they are for one batcher, can share a job.
    #[inline]
    pub(crate) fn goes_with(&self, other: &Self) -> bool {
        self.named == other.named
    }

    /// The ticket of one of a job's `operations`, with its part of the job's room.
    pub(crate) fn split_off(&mut self, hash: u32, operations: usize) -> Self {
        let share = self.share.as_mut().map(|share| {
            let bytes = share.bytes / operations;
            share.bytes -= bytes;
            Share { room: share.room.clone(), bytes }
        });
        Self { hashes: HashRange::point(hash), share, ..*self }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    pub(crate) fn fork(&self) -> Self {
        Self { share: None, ..*self }
    }
}
