//! Elections: a lock whose holder has a value, and which anybody can observe.

use std::fmt;

use tokio::time::{Instant, timeout_at};

use super::ORPHAN_CHECK;
use super::monitor::Monitor;
use super::queue::{Claim, Hold, Queue, payload};
use crate::{
    Client, Error, Event, Key, Notifications, Result, Status, StatusWatch, Updates, Value,
};

impl Client {
    /// The election with this name, which may be any string. It has nothing to do with a lock of
    /// the same name.
    pub fn election(&self, name: impl Into<Key>) -> Election {
        Election { client: self.clone(), queue: Queue::new(self, "election", &name.into()) }
    }
}

/// An election, from [`Client::election`]. Candidates lead one at a time, in the order in which
/// they came.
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
#[derive(Clone, Debug)]
pub struct Election {
    client: Client,
    queue: Queue,
}

/// Who leads an [`Election`], as the store has it. Only a [`Leadership`] proves that one leads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leader {
    /// The value with which it campaigned.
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
        self.status_watch().current()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        self.status_watch()
    }
}

impl Election {
    /// Waits until this candidate leads. Like [`Client::lock`] it waits through outages, and
    /// dropping it withdraws the candidate.
    pub async fn campaign(&self, value: impl Into<Value>) -> Result<Leadership> {
        let won = Claim::new(&self.client, self.queue.clone(), true).win(&value.into()).await?;
        Ok(Leadership(won.expect("the claim waits")))
    }

    /// Reads who leads now.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        self.client.context().while_open(leader(&self.queue)).await
    }

    /// Subscribes to who leads: the present state first, then each new one. `None` is nobody.
    pub async fn observe(&self) -> Result<Leaders> {
        let (events, queue) = (self.queue.notifications().await?, self.queue.clone());
        let first = self.leader().await?;
        Ok(Updates::spawn(self.client.clone(), |outbox| {
            let monitor = Monitor::new(&queue.client, &events, outbox.status_sender());
            async move {
                let (mut events, mut known) = (events, first);
                loop {
                    outbox.push(|waiting| *waiting = [known.clone()].into());
                    match monitor.during(next_leader(&queue, &monitor, &mut events, &known)).await {
                        Ok(next) => known = next,
                        Err(error) => return error,
                    }
                }
            }
        }))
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

    /// How long the lead lasts if it is not renewed again: zero once it is lost.
    pub fn time_left(&self) -> std::time::Duration {
        self.0.time_left()
    }

    /// Waits until the lead is lost, or may be, and says why. That is before anybody else leads,
    /// unless the server itself loses the claim.
    pub async fn lost(&self) -> Error {
        self.0.lost().await
    }

    /// Steps down and waits for that, up to the request timeout. If the lead had been lost, the
    /// error says why.
    pub async fn resign(self) -> Result<()> {
        self.0.release().await
    }
}

impl fmt::Debug for Leadership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leadership").field("token", &self.token()).finish_non_exhaustive()
    }
}
