//! Work queues.
//!
//! A job is one record in a sequence, from its push to its end. Each step replaces the record and
//! names its version, which is unique. So a step can be repeated, and a late one changes nothing.
//!
//! A held job names a `worker`, which has a claim as a lock's holder has. The worker keeps an
//! `index` of the queue's front, in which a take does its `search`.

mod census;
mod format;
mod index;
mod job;
mod letters;
mod search;
mod store;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::time::{Instant, sleep};

pub use census::QueueCounts;
pub use format::JobId;
use format::{Content, State};
pub use job::Job;
pub use letters::DeadLetter;
use search::DRAFT_LIFE;
use store::{Store, Stored, Swap};
use worker::Worker;
pub(super) use worker::Workers;

use super::Recipes;
use super::retry::may_pass;
use crate::runtime::{KeepAlive, Severity};
use crate::session::suspend;
use crate::types::{Error, ErrorKind, Key, Result, Value, impl_debug};

/// The largest value of a job. Each take and each give-back writes it again.
pub const MAX_JOB_BYTES: usize = 16 << 20;
const DEFAULT_MAX_ATTEMPTS: u32 = 10;

impl Recipes {
    pub(crate) fn queue(self: &Arc<Self>, name: Key, keep_alive: KeepAlive) -> Queue {
        Queue {
            store: Store::new(self, &name),
            name,
            max_attempts: DEFAULT_MAX_ATTEMPTS,
            keep_alive,
        }
    }
}

/// A work queue, from [`Client::queue`](crate::Client::queue). Clones are cheap.
///
/// Each job is done at least once, by one holder at a time. It stays in the queue until it is
/// acknowledged, and is taken again if its worker dies.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let queue = client.queue("thumbnails");
/// queue.push("cat.png").await?;
///
/// let job = queue.take().await?;
/// assert_eq!(job.value(), "cat.png");
/// job.ack().await?;
/// assert!(queue.is_empty().await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Queue {
    store: Store,
    name: Key,
    max_attempts: u32,
    keep_alive: KeepAlive,
}

impl Queue {
    /// How often a job may be taken before this handle makes it a [dead letter](Self::dead_letters).
    /// An attempt whose worker dies counts too. The default is 10, and 0 is no limit.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// Adds a job at the end. It is stored once, also if replies are lost.
    ///
    /// The error is [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) only if the servers then stay out
    /// of reach for the request timeout. After any other error the job is not stored.
    pub async fn push(&self, value: impl Into<Value>) -> Result<JobId> {
        let (value, cluster) = (value.into(), &self.store.recipes().cluster);
        if value.len() > MAX_JOB_BYTES {
            let why =
                format_args!("the job has {} bytes; the limit is {MAX_JOB_BYTES}", value.len());
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        cluster.tasks.check_process()?;
        self.add(JobId(cluster.pool.randomness.fork().u128(..)), value).await
    }

    /// A sequence put cannot be made safe to repeat. So it stores only a draft, which no worker
    /// takes, and a put that names the draft's version makes that the job.
    async fn add(&self, id: JobId, value: Value) -> Result<JobId> {
        let (store, cluster) = (&self.store, &self.store.recipes().cluster);
        let content = Content { state: State::Waiting, id, attempts: 0, value };
        let patience = cluster.config.request_timeout;
        let push = async {
            let (mut retries, mut failing_since) = (cluster.retry_policy(), None);
            loop {
                let began = suspend::now();
                let failure = match store.append(&content).await {
                    Ok(draft) => {
                        let version = store.new_version(content.state);
                        let job = Stored { version, content: content.clone(), ..draft.clone() };
                        match store.swap(&draft, &job, Some(patience)).await? {
                            Swap::Done(_) => return Ok(id),
                            // Nothing but this push changes a draft before it is old.
                            Swap::Overtaken(_) if suspend::now() - began < DRAFT_LIFE / 2 => {
                                return Ok(id);
                            }
                            Swap::Overtaken(unknown) => return Err(unknown),
                            Swap::Refused => {
                                Error::unavailable("the server has lost the job's draft")
                            }
                        }
                    }
                    Err(error) if error.may_have_applied() => {
                        let failure = Error::unavailable("the job is not stored");
                        error.cause().cloned().into_iter().fold(failure, Error::because)
                    }
                    Err(error) => return Err(error),
                };
                if failing_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                    return Err(failure);
                }
                sleep(retries.delay()).await;
            }
        };
        cluster.tasks.enter(push).await
    }

    /// Waits for the oldest job that can be taken, and holds it. It waits through outages, and
    /// dropping it takes nothing.
    ///
    /// Workers that keep racing for one job spread over the oldest few, at most 128, so that they
    /// do not hold each other up.
    pub async fn take(&self) -> Result<Job> {
        Ok(self.next(false).await?.expect("it waits for a job"))
    }

    /// Like [`take`](Self::take), but it is `None` once no job is waiting, delayed or held. That
    /// includes those which the caller holds.
    pub async fn take_unless_empty(&self) -> Result<Option<Job>> {
        self.next(true).await
    }

    async fn next(&self, unless_empty: bool) -> Result<Option<Job>> {
        let attempt = || async {
            let worker = Worker::of(&self.store).await?;
            let job = tokio::select! {
                biased;
                error = worker.lost() => return Err(error),
                job = worker.take(self.max_attempts, unless_empty) => job?,
            };
            match job {
                Some(job) if job.is_lost() => Err(job.lost().await),
                job => Ok(job.map(|job| job.deliver(self.keep_alive.clone()))),
            }
        };
        let has_warned = AtomicBool::new(false);
        let severity = |error: &Error| {
            if !may_pass(error) && error.kind() != ErrorKind::LockLost {
                return Severity::Permanent;
            }
            if !has_warned.swap(true, Relaxed) {
                tracing::warn!(%error, "trouble while waiting for a job; trying again");
            }
            Severity::Transient
        };
        let cluster = &self.store.recipes().cluster;
        cluster.while_open(async { cluster.retry_policy().run(severity, attempt).await }).await
    }

    /// How many jobs are waiting, delayed or held. It reads them all.
    pub async fn len(&self) -> Result<u64> {
        self.counts().await.map(|counts| counts.waiting + counts.delayed + counts.held)
    }

    /// Whether no job is waiting, delayed or held. It reads only up to the first.
    pub async fn is_empty(&self) -> Result<bool> {
        self.store.recipes().cluster.while_open(self.store.is_empty()).await
    }

    /// How many jobs there are in each state. It reads them all.
    pub async fn counts(&self) -> Result<QueueCounts> {
        self.store.recipes().cluster.while_open(self.store.count()).await
    }

    /// The oldest `limit` of the jobs that have used up their attempts.
    pub async fn dead_letters(&self, limit: usize) -> Result<Vec<DeadLetter>> {
        self.store.recipes().cluster.while_open(self.store.read_dead_letters(limit)).await
    }

    /// Pushes a dead letter again, with its id and no attempts, and then discards it. Calls at the
    /// same moment push it once, and one that is gone is a [`Conflict`](ErrorKind::Conflict).
    ///
    /// A call that fails halfway can leave it both a job and a dead letter. Another call within half
    /// an hour completes the move, and a later one may push it again.
    pub async fn requeue(&self, letter: &DeadLetter) -> Result<JobId> {
        self.check_own(letter)?;
        self.store.recipes().cluster.tasks.enter(self.store.requeue(letter)).await
    }

    /// Deletes a dead letter. The result says whether it was still there.
    pub async fn discard(&self, letter: &DeadLetter) -> Result<bool> {
        self.check_own(letter)?;
        self.store.recipes().cluster.tasks.enter(self.store.discard(letter)).await
    }

    fn check_own(&self, letter: &DeadLetter) -> Result<()> {
        match letter.key.starts_with(&self.store.dead_letters().start) {
            true => Ok(()),
            false => Err(Error::invalid("the dead letter is another queue's").for_key(&letter.key)),
        }
    }
}

impl_debug!(Queue, it => name: it.name);
