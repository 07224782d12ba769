//! Holding one job. A task takes it, watches it and ends the hold, so dropping a caller strands none.

use std::sync::Arc;
use std::time::Duration;

use oxeye_proto::latest;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::format::{Content, JobId, State};
use super::store::{Stored, Swap};
use super::worker::{Ownership, Worker};
use crate::recipes::retry::{read_held, severity};
use crate::runtime::{KeepAlive, lock};
use crate::types::{Error, ErrorKind, Result, Value, impl_debug};

/// A job that this worker holds, from [`Queue::take`](crate::Queue::take). It keeps its client
/// alive, and dropping it gives the job back.
///
/// It is lost as a [`LockGuard`](crate::LockGuard) is: the holder knows before anybody else can take
/// the job, unless the server itself loses data.
#[must_use = "dropping a job gives it back"]
pub struct Job {
    hold: Arc<JobHold>,
    /// There is none until a caller has the job.
    keep_alive: Option<KeepAlive>,
}

struct JobHold {
    worker: Arc<Worker>,
    job: Stored,
    max_attempts: u32,
    ending: latest::Sender<Option<Ending>>,
    /// Why the hold has ended, if not with the worker.
    loss: latest::Sender<Option<Error>>,
    outcome: latest::Sender<Option<Result<()>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Ack,
    GiveBack(Duration),
    /// Its caller went away before it came, so it was no attempt.
    Unseen,
}

impl Job {
    pub(super) fn deliver(mut self, keep_alive: KeepAlive) -> Self {
        self.keep_alive = Some(keep_alive);
        self
    }

    /// The id that its push returned. A job can be done twice, and this tells when it is.
    pub fn id(&self) -> JobId {
        self.hold.job.content.id
    }

    /// What was pushed.
    pub fn value(&self) -> &Value {
        &self.hold.job.content.value
    }

    /// How often the job has been taken, counting this time.
    pub fn attempt(&self) -> u32 {
        self.hold.job.content.attempts
    }

    /// Whether the job is lost, or may be. This reads the clock, so it is right even just after the
    /// process was paused. It is also true once the job is acknowledged or given back.
    pub fn is_lost(&self) -> bool {
        self.hold.is_lost()
    }

    /// How long the hold lasts if it is not renewed again: zero once it is lost.
    pub fn time_left(&self) -> Duration {
        if self.is_lost() { Duration::ZERO } else { self.hold.worker.member.hold.time_left() }
    }

    /// Waits until the job is lost, or may be, and says why.
    pub async fn lost(&self) -> Error {
        self.hold.lost().await
    }

    /// Removes the job from the queue for good. If it had been lost, the error says why, and the
    /// attempt counts as failed. It may be called again.
    pub async fn ack(&self) -> Result<()> {
        self.end(Ending::Ack).await
    }

    /// Lets the job be taken again after `delay`, in its old place. After its
    /// [last attempt](crate::Queue::max_attempts) it becomes a dead letter instead.
    pub async fn give_back(&self, delay: Duration) -> Result<()> {
        self.end(Ending::GiveBack(delay)).await
    }

    async fn end(&self, ending: Ending) -> Result<()> {
        let (hold, cluster) = (&self.hold, &self.hold.worker.store.recipes().cluster);
        cluster.tasks.check_process()?;
        hold.decide(ending);
        let mut outcome = hold.outcome.subscribe();
        let limit = cluster.config.request_timeout * 2;
        let wait = async {
            let found = timeout(limit, outcome.find(Option::clone)).await;
            found.ok().flatten().ok_or_else(|| Error::timeout(limit, None))
        };
        let known = hold.outcome.borrow().clone();
        match known {
            Some(outcome) => outcome?,
            None => cluster.while_open(wait).await.map_err(Error::outcome_unknown)??,
        }
        let is_ack = |ending| ending == Some(Ending::Ack);
        match is_ack(*hold.ending.borrow()) == is_ack(Some(ending)) {
            true => Ok(()),
            false => Err(Error::invalid("a job is either acknowledged or given back, not both")),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let was_seen = self.keep_alive.is_some();
        self.hold.decide(if was_seen { Ending::GiveBack(Duration::ZERO) } else { Ending::Unseen });
    }
}

impl_debug!(Job, it => id: it.id(), attempt: it.attempt());

/// Tries for the candidate `number`.
pub(super) async fn take(
    worker: &Arc<Worker>,
    number: u64,
    max_attempts: u32,
) -> Result<Option<Job>> {
    let ((sender, taken), tasks) = (oneshot::channel(), &worker.store.recipes().cluster.tasks);
    let worker = worker.clone();
    tasks.spawn_abortable(async move {
        let claimed = tokio::select! {
            biased;
            error = worker.lost() => Err(error),
            claimed = claim(&worker, number, max_attempts) => claimed,
        };
        let (job, ownership) = match claimed {
            Ok(Some(claimed)) => claimed,
            other => {
                if other.is_err() {
                    lock(&worker.index).offer(number);
                }
                // Another take may be waiting for what this one has found out.
                worker.changes.send_replace(());
                return drop(sender.send(other.map(|_| None)));
            }
        };
        let (ending, loss, outcome) = Default::default();
        let hold = Arc::new(JobHold { worker, job, max_attempts, ending, loss, outcome });
        drop(sender.send(Ok(Some(Job { hold: hold.clone(), keep_alive: None }))));
        hold.keep(ownership).await;
    });
    taken.await.unwrap_or_else(|_| Err(tasks.closed_error()))
}

async fn claim(
    worker: &Arc<Worker>,
    number: u64,
    max_attempts: u32,
) -> Result<Option<(Stored, Ownership)>> {
    let store = &worker.store;
    let Some(old) = store.get(number).await? else { return Ok(None) };
    if !worker.examine(&old, &mut None).await? {
        return Ok(None);
    }
    if is_spent(&old.content, max_attempts) {
        if let Swap::Done(dead) = store.change(&old, old.content.with(State::Dead)).await? {
            worker.examine(&dead, &mut None).await?;
        }
        return Ok(None);
    }
    let (state, attempts) = (State::Held(worker.member.id), old.content.attempts.saturating_add(1));
    let content = Content { attempts, ..old.content.with(state) };
    let new = Stored { version: store.new_version(state), content, ..old.clone() };
    let ownership = worker.own(&new);
    let swap = match store.swap(&old, &new, None).await? {
        // A put that names the new version tells whose it is. A read could be a deposed leader's.
        Swap::Overtaken(_) => store.swap(&new, &new, None).await?,
        swap => swap,
    };
    worker.note_race(matches!(swap, Swap::Done(_)));
    let Swap::Done(job) = swap else { return Ok(None) };
    worker.set_clock(&job, true);
    Ok(Some((job, ownership)))
}

fn is_spent(content: &Content, max_attempts: u32) -> bool {
    max_attempts > 0 && content.attempts >= max_attempts
}

impl JobHold {
    fn is_lost(&self) -> bool {
        self.worker.is_lost() || self.loss.borrow().is_some()
    }

    async fn lost(&self) -> Error {
        let mut loss = self.loss.subscribe();
        tokio::select! {
            biased;
            Some(error) = loss.find(Option::clone) => error,
            error = self.worker.lost() => error,
        }
    }

    fn gone(&self, why: &str) -> Error {
        Error::new(ErrorKind::LockLost, why).for_key(&self.worker.store.jobs.key(self.job.number))
    }

    /// The first ending counts.
    fn decide(&self, ending: Ending) {
        if self.worker.store.recipes().cluster.tasks.check_process().is_ok() {
            self.ending.set(ending);
        }
    }

    async fn keep(&self, ownership: Ownership) {
        let mut endings = self.ending.subscribe();
        let mut ended = std::pin::pin!(endings.find(|ending| *ending));
        let ending = tokio::select! {
            biased;
            ending = &mut ended => ending,
            cause = self.await_loss(&ownership) => {
                // Its successor changes the record, which is then not the cause.
                self.loss.set(if self.worker.is_lost() { self.worker.lost().await } else { cause });
                ended.await
            }
        };
        let mut ending = ending.expect("this has the sender");
        if self.is_lost() {
            self.outcome.set(Err(self.lost().await));
            // It may yet be held in the store, and nobody else could take it.
            if ending == Ending::Ack {
                ending = Ending::GiveBack(Duration::ZERO);
            }
        }
        self.loss.set(self.gone("the job was acknowledged or given back"));
        let outcome = tokio::select! {
            biased;
            cause = self.worker.lost() => Err(Error::outcome_unknown(cause)),
            outcome = self.release(ending) => outcome,
        };
        self.outcome.set(outcome);
    }

    /// Reads the record again whenever something casts doubt on it. A doubt that no read settles
    /// within the session timeout is a loss too.
    async fn await_loss(&self, ownership: &Ownership) -> Error {
        let (store, cluster) = (&self.worker.store, &self.worker.store.recipes().cluster);
        loop {
            ownership.doubt.notified().await;
            let cause = match read_held(cluster, || store.version_of(self.job.number)).await {
                Ok(Some(version)) if version == self.job.version => continue,
                Ok(_) => return self.gone("the job's record was changed or deleted"),
                Err(error) => error,
            };
            return self
                .gone("the job's record may have changed, and cannot be read")
                .because(cause);
        }
    }

    async fn release(&self, ending: Ending) -> Result<()> {
        let Self { worker, job, .. } = self;
        let content = match ending {
            Ending::Ack => job.content.with(State::Done),
            Ending::Unseen => {
                Content { attempts: job.content.attempts - 1, ..job.content.with(State::Waiting) }
            }
            _ if is_spent(&job.content, self.max_attempts) => job.content.with(State::Dead),
            Ending::GiveBack(Duration::ZERO) => job.content.with(State::Waiting),
            Ending::GiveBack(delay) => {
                // Timestamps are cut to milliseconds, and the job must not come back early.
                let millis = u64::try_from(delay.as_nanos().div_ceil(1_000_000) + 1);
                job.content.with(State::Delayed(millis.unwrap_or(u64::MAX)))
            }
        };
        let new = match worker.store.change(job, content).await? {
            Swap::Done(new) => new,
            Swap::Refused => return Err(self.gone("the job's record was changed or deleted")),
            // Nobody else changes a job while its holder's claim stands, but a server can have
            // removed that unnoticed.
            Swap::Overtaken(unknown) => {
                let retries = worker.store.recipes().cluster.retry_policy();
                let claim = retries.run(severity, || worker.member.hold.fence.check()).await;
                return claim.map(drop).map_err(|_| unknown);
            }
        };
        // The next take must not depend on the event. What fails here, another worker does.
        if let Ok(true) = worker.examine(&new, &mut None).await {
            lock(&worker.index).offer(new.number);
        }
        worker.changes.send_replace(());
        Ok(())
    }
}
