//! What the batchers of writes and of gets have in common: waiting jobs, their deadlines, and the
//! search for the shard's leader.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, Sleep, sleep};

use super::dispatch::Inbox;
use super::{Dispatcher, Job};
use crate::cluster::{Cluster, LeaderResolver, Place, Routing, ShardKey};
use crate::runtime::{BoxFuture, RetryPolicy, lock, or_pending};
use crate::transport::Address;
use crate::types::Error;

/// How often a busy batcher looks at deadlines. One timer serves all its jobs.
const TICK: Duration = Duration::from_millis(100);
/// An emptied buffer that has grown past this many jobs is cut back.
const KEPT_CAPACITY: usize = 16 << 10;

pub(crate) struct Queue<J: Job> {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) dispatcher: Arc<Dispatcher<J>>,
    pub(crate) resolver: LeaderResolver,
    inbox: Arc<Inbox<J>>,
    jobs: VecDeque<J>,
    routing: latest::Receiver<Routing>,
    backoff: RetryPolicy,
    /// The wait after a failure.
    rest: Option<BoxFuture<()>>,
    last_error: Option<Error>,
    tick: Pin<Box<Sleep>>,
    ticking: bool,
    /// Whether a job has left since the last tick.
    moving: bool,
}

/// Closes a batcher's inbox when its task ends, in whatever way.
struct Intake<J: Job> {
    dispatcher: Arc<Dispatcher<J>>,
    inbox: Arc<Inbox<J>>,
}

impl<J: Job> Drop for Intake<J> {
    fn drop(&mut self) {
        let jobs = lock(&self.inbox.jobs).take();
        jobs.into_iter()
            .flatten()
            .for_each(|mut job| job.fail(self.dispatcher.cluster.tasks.closed_error()));
    }
}

/// Why a batcher woke up.
pub(crate) enum Wake {
    /// There are new jobs or new assignments, or a wait is over.
    Work,
    Tick,
}

impl<J: Job> Queue<J> {
    /// Starts the batcher of `shard`.
    pub(super) fn spawn(dispatcher: &Arc<Dispatcher<J>>, shard: ShardKey) -> Arc<Inbox<J>> {
        let jobs = Mutex::new(Some(VecDeque::new()));
        let inbox = Arc::new(Inbox { shard, jobs, arrived: Notify::new() });
        // It is made out here, since a runtime that has gone drops the task before it starts.
        let intake = Intake { dispatcher: dispatcher.clone(), inbox: inbox.clone() };
        // Boxing ends a cycle of types: a batcher's future contains this call.
        let batcher: BoxFuture<()> = Box::pin(async move {
            J::batcher(Self::new(intake.dispatcher.clone(), intake.inbox.clone())).await;
            drop(intake);
        });
        dispatcher.cluster.tasks.spawn(batcher);
        inbox
    }

    fn new(dispatcher: Arc<Dispatcher<J>>, inbox: Arc<Inbox<J>>) -> Self {
        let cluster = dispatcher.cluster.clone();
        Self {
            resolver: LeaderResolver::new(cluster.router.clone(), inbox.shard),
            inbox,
            jobs: VecDeque::new(),
            routing: cluster.router.routing.subscribe(),
            backoff: cluster.retry_policy(),
            rest: None,
            last_error: None,
            tick: Box::pin(sleep(TICK)),
            ticking: false,
            moving: false,
            cluster,
            dispatcher,
        }
    }

    pub(crate) fn shard(&self) -> i64 {
        self.inbox.shard.id
    }

    /// Waits for something to do. `busy` says that the batcher holds jobs of its own, which need ticks.
    pub(crate) async fn wait(&mut self, busy: bool) -> Wake {
        if !self.ticking && (busy || !self.jobs.is_empty()) {
            let period = TICK.min(self.cluster.config.request_timeout / 10);
            self.tick.as_mut().reset(Instant::now() + period);
            self.ticking = true;
        }
        tokio::select! {
            biased;
            () = &mut self.tick, if self.ticking => {
                self.ticking = false;
                self.expire();
                return Wake::Tick;
            }
            () = or_pending(self.rest.as_mut()) => self.rest = None,
            // New jobs could not pass those that are stuck here, so they wait for the next tick.
            () = self.inbox.arrived.notified(), if self.jobs.is_empty() => if busy {
                // A runtime with several threads runs a woken task next. Other callers go first.
                yield_now().await;
            },
            _ = self.routing.changed() => {}
        }
        Wake::Work
    }

    /// Takes over the jobs that callers have left.
    pub(crate) fn collect(&mut self) {
        let known = self.jobs.len();
        if known == 0 {
            // This moves the ring back to its start, so that the same memory serves again.
            self.jobs.clear();
            self.jobs.shrink_to(KEPT_CAPACITY);
        }
        match &mut *lock(&self.inbox.jobs) {
            Some(new) if known == 0 => std::mem::swap(new, &mut self.jobs),
            Some(new) => self.jobs.append(new),
            None => {}
        }
        if self.jobs.len() > known {
            let deadline = Instant::now() + self.cluster.config.request_timeout;
            for job in self.jobs.range_mut(known..) {
                job.ticket_mut().deadline.get_or_insert(deadline);
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(crate) fn is_resting(&self) -> bool {
        self.rest.is_some()
    }

    /// The next job that is still wanted here.
    #[inline]
    pub(crate) fn front(&mut self) -> Option<&mut J> {
        while let Some(job) = self.jobs.front_mut() {
            match job.ticket().named {
                Some(id) if id != self.inbox.shard.id => job.fail(Error::shard_not_found(id)),
                _ if job.is_abandoned() => {}
                _ => break,
            }
            self.jobs.pop_front();
        }
        self.jobs.front_mut()
    }

    /// The job that [`front`](Self::front) found. Asking that again could give the next one, since
    /// another thread can withdraw a job at any time.
    pub(crate) fn found(&mut self) -> Option<&mut J> {
        self.jobs.front_mut()
    }

    /// Takes the job that [`front`](Self::front) found, if it fits.
    #[inline]
    pub(crate) fn pop_if(&mut self, fits: impl FnOnce(&J) -> bool) -> Option<J> {
        self.moving = true;
        if fits(self.jobs.front()?) { self.jobs.pop_front() } else { None }
    }

    /// Replaces the front job by its operations.
    pub(crate) fn take_front_apart(&mut self) {
        let mut parts = Vec::new();
        self.jobs.pop_front().into_iter().for_each(|job| job.take_apart(|it| parts.push(it)));
        self.requeue(parts.into_iter());
    }

    /// Answers the front job with `error`.
    pub(crate) fn fail_front(&mut self, error: Error) {
        if let Some(mut job) = self.jobs.pop_front() {
            job.fail(error.on_shard(self.shard()));
        }
    }

    /// Puts jobs back, in their order and ahead of all others.
    pub(crate) fn requeue(&mut self, jobs: impl DoubleEndedIterator<Item = J>) {
        jobs.rev().for_each(|job| self.jobs.push_front(job));
    }

    /// Puts back jobs whose order does not matter, each where its deadline is looked at in time.
    pub(crate) fn requeue_by_deadline(&mut self, jobs: impl DoubleEndedIterator<Item = J>) {
        for job in jobs.rev() {
            let deadline = job.ticket().deadline;
            let place = self.jobs.partition_point(|other| other.ticket().deadline < deadline);
            self.jobs.insert(place, job);
        }
    }

    pub(crate) fn fail_all(&mut self, error: &Error) {
        let error = error.clone().on_shard(self.shard());
        self.jobs.drain(..).for_each(|mut job| job.fail(error.clone()));
    }

    pub(crate) fn succeeded(&mut self) {
        self.backoff.reset();
        self.last_error = None;
    }

    /// Starts the wait before the next attempt. A closing client makes none.
    pub(crate) fn failed(&mut self, at: Address, error: Error) {
        if self.cluster.is_closing() {
            return self.fail_all(&self.cluster.tasks.closed_error().because(error));
        }
        tracing::debug!(shard = self.shard(), %error, "a batch failed");
        self.cluster.metrics.retry(self.shard(), &error);
        if !self.resolver.failed(&at, &error) {
            self.rest = Some(Box::pin(self.resolver.pause(at, self.backoff.delay())));
        }
        self.blame(error);
    }

    /// Keeps `error` as the cause of the timeouts to come.
    pub(crate) fn blame(&mut self, error: Error) {
        self.last_error = Some(error);
    }

    /// The error for a job whose deadline has passed.
    pub(crate) fn timeout(&mut self) -> Error {
        let (time_limit, cause) = (self.cluster.config.request_timeout, self.last_error.clone());
        let error = match self.resolver.place() {
            Place::Leader(leader) if cause.is_none() => {
                Error::timeout(time_limit, None).at(&leader.target)
            }
            Place::Leader(_) => Error::timeout(time_limit, cause),
            _ => Error::timeout(time_limit, Some(self.cluster.router.no_leader())),
        };
        error.on_shard(self.shard())
    }

    fn expire(&mut self) {
        let now = Instant::now();
        let due = self.jobs.iter().take_while(|job| job.ticket().is_due(now)).count();
        if due > 0 {
            let error = self.timeout();
            self.jobs.drain(..due).for_each(|mut job| job.fail(error.clone()));
        }
        // Jobs whose callers have gone are dropped at the front. A stalled batcher gets none there.
        if !std::mem::take(&mut self.moving) && self.dispatcher.is_crowded() {
            self.jobs.retain(|job| !job.is_abandoned());
        }
    }

    /// Ends the batcher of a replaced shard, passing its jobs on.
    pub(crate) fn hand_over(&mut self) {
        let map = self.cluster.router.current().expect("a map has said that the shard is replaced");
        let jobs = std::mem::take(&mut self.jobs);
        self.dispatcher.hand_over(&self.inbox, jobs, &map);
    }

    /// Ends the batcher of a closed client.
    pub(crate) fn close(&mut self) {
        self.jobs.extend(lock(&self.inbox.jobs).take().unwrap_or_default());
        self.fail_all(&self.cluster.tasks.closed_error());
    }
}

/// The jobs of a batcher that dies have not left, and their callers must learn that.
impl<J: Job> Drop for Queue<J> {
    fn drop(&mut self) {
        self.fail_all(&self.cluster.tasks.closed_error());
    }
}
