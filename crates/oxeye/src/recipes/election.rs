//! Elections: a lock whose holder has a value, and which anybody can observe.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use tokio::time::{Instant, timeout_at};

use super::ORPHAN_CHECK;
use super::monitor::Monitor;
use super::queue::{Claim, Fence, Hold, Queue, payload};
use crate::recipes::Recipes;
use crate::runtime::KeepAlive;
use crate::stream::{StatusWatch, Updates};
use crate::types::{Error, Event, Key, Record, Result, Status, Value, impl_debug};
use crate::watch::Notifications;

impl Recipes {
    pub(crate) fn election(self: &Arc<Self>, name: Key, keep_alive: KeepAlive) -> Election {
        Election { queue: Queue::new(self, "election", &name), keep_alive }
    }
}

/// An election, from [`Client::election`](crate::Client::election). Candidates lead one at a time,
/// in the order in which they came.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let election = client.election("scheduler");
/// let leadership = election.campaign("10.0.0.7:8080").await?;
/// assert_eq!(election.leader().await?.unwrap().value, "10.0.0.7:8080");
///
/// leadership.resign().await?;
/// assert_eq!(election.leader().await?, None);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Election {
    queue: Queue,
    keep_alive: KeepAlive,
}

impl_debug!(Election, it => layout: it.queue.layout);

/// Who leads an [`Election`], as the store has it. Only a [`Leadership`] proves that one leads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leader {
    /// The value with which it campaigned, or that it has set since.
    pub value: Value,
    /// Its fencing token.
    pub token: u64,
}

/// The stream from [`Election::observe`]. A reader that falls behind finds only the latest state.
///
/// While it cannot follow the election, its [`status`](Self::status) says so. A permanent failure,
/// such as a revoked token, is its last item.
pub type Leaders = Updates<Option<Leader>>;

impl Leaders {
    /// The health of the subscription and of the reads behind it.
    pub fn status(&self) -> Status {
        self.status_sender().current()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        self.status_sender().watch()
    }
}

impl Election {
    /// Waits until this candidate leads. Like [`Client::lock`](crate::Client::lock) it waits
    /// through outages, and dropping it withdraws the candidate.
    pub async fn campaign(&self, value: impl Into<Value>) -> Result<Leadership> {
        let claim = Claim::new(self.queue.clone(), true, self.keep_alive.clone());
        let won = claim.win(&value.into()).await?;
        Ok(Leadership(won.expect("the claim waits")))
    }

    /// Runs `job` whenever this candidate leads. When the lead is lost, or may be, the job's future
    /// is dropped and the candidate campaigns again. When the job ends, this resigns and returns
    /// its output. Dropping this drops the job first, and then resigns.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let server = oxeye_server::Server::in_memory().await?;
    /// # let client = oxeye::Client::connect(server.address().to_string()).await?;
    /// let election = client.election("scheduler");
    /// election.lead("10.0.0.7:8080", async |lead| lead.put("/schedule", "daily").await).await??;
    /// # Ok(()) }
    /// ```
    pub async fn lead<F: Future>(
        &self,
        value: impl Into<Value>,
        mut job: impl FnMut(Arc<Leadership>) -> F,
    ) -> Result<F::Output> {
        let value = value.into();
        loop {
            let term = Term(Arc::new(self.campaign(value.clone()).await?));
            let ending = term.run(job(term.0.clone())).await;
            match ending {
                Ok(output) => {
                    // The job is done whatever this says, and the resignation goes on by itself.
                    let _ = term.0.close().await;
                    return Ok(output);
                }
                Err(_) if self.queue.recipes.cluster.is_closing() => {}
                Err(cause) => tracing::warn!(%cause, "the lead is lost; campaigning again"),
            }
        }
    }

    /// Reads who leads now.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        self.queue.recipes.cluster.while_open(leader(&self.queue)).await
    }

    /// Subscribes to who leads: the present state first, then each new one. `None` is nobody.
    pub async fn observe(&self) -> Result<Leaders> {
        let (queue, cluster) = (self.queue.clone(), &self.queue.recipes.cluster);
        let events = cluster.while_open(queue.notifications()).await?;
        let first = self.leader().await?;
        Ok(Updates::spawn(&cluster.tasks, self.keep_alive.clone(), |updates| {
            let monitor = Monitor::new(cluster, &events, updates.status.clone());
            async move {
                let (mut events, mut known) = (events, first);
                loop {
                    updates.push(|waiting| *waiting = [known.clone()].into());
                    match monitor.during(next_leader(&queue, &monitor, &mut events, &known)).await {
                        Ok(next) => known = next,
                        Err(error) => return error,
                    }
                }
            }
        }))
    }
}

/// One lead of [`Election::lead`]. Dropping it resigns, even if the job has kept its handle.
struct Term(Arc<Leadership>);

impl Term {
    /// The job's output, or why the lead is lost.
    async fn run<F: Future>(&self, job: F) -> Result<F::Output> {
        let mut job = pin!(job);
        let guarded = poll_fn(|cx| {
            // After a pause the clock knows before any timer has fired.
            if !self.0.has_lasted() {
                return Poll::Ready(None);
            }
            // A job that ends after the loss has most likely failed because of it.
            job.as_mut().poll(cx).map(|output| self.0.has_lasted().then_some(output))
        });
        let lost = async {
            self.0.lost().await;
            // A job that has resigned by itself runs to its end.
            if self.0.has_lasted() {
                std::future::pending().await
            }
        };
        let output = tokio::select! {
            biased;
            output = guarded => output,
            () = lost => None,
        };
        match output {
            Some(output) => Ok(output),
            None => Err(self.0.lost().await),
        }
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.0.begin_release();
    }
}

async fn leader(queue: &Queue) -> Result<Option<Leader>> {
    let Some(claim) = queue.front().await? else { return Ok(None) };
    Ok(Some(Leader { value: payload(&claim), token: queue.number(&claim.key)? }))
}

async fn next_leader(
    queue: &Queue,
    monitor: &Monitor,
    events: &mut Notifications,
    known: &Option<Leader>,
) -> Result<Option<Leader>> {
    // Candidates that come and go behind the leader change nothing.
    let matters = |event: &Event| match (known, event.key()) {
        (Some(leader), Some(key)) => queue.number(key).ok() == Some(leader.token),
        _ => true,
    };
    loop {
        let check = Instant::now() + ORPHAN_CHECK;
        while let Ok(batch) = timeout_at(check, events.next_batch()).await {
            if batch?.ok_or_else(Error::closed)?.iter().any(matters) {
                break;
            }
        }
        let now = monitor.retry(|| leader(queue)).await?;
        if now != *known {
            return Ok(now);
        }
    }
}

/// The lead of an [`Election`]. It keeps its client alive, and dropping it resigns. It is lost as a
/// [`LockGuard`](crate::LockGuard) is.
#[must_use = "dropping a leadership resigns"]
pub struct Leadership(Hold);

impl Leadership {
    /// The fencing token. It is higher than that of every earlier leader of this election,
    /// unless the server's data has gone back since.
    pub fn token(&self) -> u64 {
        self.0.token
    }

    /// Whether the lead is lost, or may be. Once true, it stays true.
    pub fn is_lost(&self) -> bool {
        self.0.is_lost()
    }

    /// Whether the lead is held, or was until it resigned.
    pub fn has_lasted(&self) -> bool {
        !self.is_lost() || self.0.is_released()
    }

    /// How long the lead lasts if it is not renewed again: zero once it is lost.
    pub fn time_left(&self) -> std::time::Duration {
        self.0.time_left()
    }

    /// Waits until the lead is lost, or may be, and says why. That is before anybody else leads,
    /// unless the server itself loses the claim.
    pub async fn lost(&self) -> Error {
        self.0.lost().await
    }

    /// Changes the value that [`Election::leader`] and observers show, and keeps the lead.
    pub async fn set_value(&self, value: impl Into<Value>) -> Result<()> {
        self.0.publish(&value.into()).await
    }

    /// Writes a record, unless the lead is lost. However long this process is paused, the write
    /// cannot land on top of a later leader's. See [`Fence`].
    pub async fn put(&self, key: impl Into<Key>, value: impl Into<Value>) -> Result<Record> {
        self.0.fence.put(key.into(), value.into()).await
    }

    /// What ties an [update](crate::Update::fenced) to this lead.
    pub fn fence(&self) -> Fence {
        self.0.fence.clone()
    }

    /// Steps down and waits for that, up to the request timeout. If the lead had been lost, the
    /// error says why.
    pub async fn resign(self) -> Result<()> {
        self.close().await
    }

    /// Like [`resign`](Self::resign), through a shared reference. It may be called again, and
    /// afterwards the lead counts as lost.
    pub async fn close(&self) -> Result<()> {
        self.0.release().await
    }
}

impl_debug!(Leadership, it => token: it.token());
