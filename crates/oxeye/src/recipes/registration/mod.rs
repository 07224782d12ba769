//! An ephemeral record that puts itself back.

mod keeper;
mod slots;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use keeper::Keeper;
use oxeye_proto::latest;
pub(super) use slots::Slots;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cleanup::Cleanup;
use super::monitor;
use crate::cluster::Cluster;
use crate::recipes::Recipes;
use crate::runtime::{KeepAlive, lock};
use crate::session::Session;
use crate::stream::{StatusSender, StatusWatch};
use crate::types::{Error, Key, Result, Status, Value, impl_debug};

/// How long a deregistration is waited for. A process that stops has little time, and the record
/// goes with the session anyway.
const DEREGISTER_WAIT: Duration = Duration::from_secs(2);

impl Recipes {
    pub(crate) async fn register(
        self: Arc<Self>,
        key: Key,
        value: Value,
        if_absent: bool,
        keep_alive: KeepAlive,
    ) -> Result<Registration> {
        let events = self.follow(&key).await?;
        let (keeper, stop) =
            (Arc::new(Keeper::new(self.clone(), key, value)), CancellationToken::new());
        let (mut state, status) = keeper.subscribe();
        let (task, keeper) = (keeper.clone(), Arc::downgrade(&{ keeper }));
        let cleanup = Cleanup::spawn(&self.cluster, |cleaner| {
            task.run(if_absent, events, stop.clone(), cleaner)
        });
        let _stop = stop.clone().drop_guard();
        state
            .find(Option::clone)
            .await
            .unwrap_or_else(|| Err(self.cluster.tasks.closed_error()))?;
        let (cluster, _keep_alive) = (self.cluster.clone(), keep_alive);
        Ok(Registration {
            keeper,
            state,
            status,
            told: 0.into(),
            cleanup,
            stop,
            _stop,
            cluster,
            _keep_alive,
        })
    }
}

/// What has happened to a [`Registration`]. The two alternate, starting with a loss.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RegistrationEvent {
    /// The record is gone, or may be, for this reason.
    Lost(Error),
    /// The record is back.
    Restored,
}

#[derive(Clone)]
struct State {
    /// How many events there have been. It is odd while the record is lost.
    events: u64,
    last_loss: Option<Error>,
    /// The session in which the record was put last.
    session: Session,
}

impl State {
    fn new(session: Session) -> Self {
        Self { events: 0, last_loss: None, session }
    }
}

/// Nothing until the first put is answered, and an error after a permanent failure.
type Report = Option<Result<State>>;

/// A record that stays for as long as this lives, from
/// [`Client::register`](crate::Client::register). It keeps its client alive, and dropping it
/// deletes the record.
///
/// The record is put back after a lost session or a delete. If anybody overwrites it, another
/// registration of this client too, it is put back once that record is gone. So two owners of one
/// key do not fight, and neither deletes the other's record.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let registration = client.register("/services/api/1", "10.0.0.7:8080").await?;
/// let services = client.mirror("/services/api/").await?;
/// assert_eq!(services.snapshot()?.len(), 1);
///
/// registration.deregister().await?;
/// services.wait_until(|now| now.is_empty()).await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a registration deletes its record"]
pub struct Registration {
    keeper: Weak<Keeper>,
    state: latest::Receiver<Report>,
    status: StatusSender,
    /// How many events the reader has had or skipped.
    told: Mutex<u64>,
    cleanup: Cleanup,
    stop: CancellationToken,
    _stop: DropGuard,
    cluster: Arc<Cluster>,
    _keep_alive: KeepAlive,
}

impl Registration {
    /// Whether the record is there, as far as this client knows.
    pub fn is_registered(&self) -> bool {
        let state = self.state.borrow().clone().and_then(Result::ok);
        state.is_some_and(|state| state.events % 2 == 0 && !state.session.is_lost())
            && !self.cluster.is_closing()
            && !self.stop.is_cancelled()
    }

    /// The health of the subscription and of the requests that keep the record there.
    pub fn status(&self) -> Status {
        self.status.current()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        self.status.watch()
    }

    /// The next event, or `None` once the client is closed. A reader that falls behind hears only
    /// of the last loss. A permanent failure, such as a revoked token, is an error. The record is
    /// then deleted, or goes with its session.
    pub async fn try_next(&self) -> Result<Option<RegistrationEvent>> {
        let news = |report: &Report| {
            let told = &mut *lock(&self.told);
            match report {
                Some(Ok(State { events, .. })) if events == told => None,
                Some(Ok(State { events, .. })) if *told % 2 == 1 => {
                    *told = events - events % 2;
                    Some(Ok(Some(RegistrationEvent::Restored)))
                }
                Some(Ok(State { events, last_loss, .. })) => {
                    *told = (events - 1) | 1;
                    Some(Ok(last_loss.clone().map(RegistrationEvent::Lost)))
                }
                Some(Err(ending)) => Some(Err(ending.clone())),
                None => Some(Err(Error::closed())),
            }
        };
        let news = self.state.clone().find(news).await.unwrap_or_else(|| Err(Error::closed()));
        news.or_else(|ending| monitor::failure(&self.cluster, ending).map_or(Ok(None), Err))
    }

    /// Changes the value, with no moment in which the record is missing. It is put back with that
    /// value from now on. While another's record has the key, this fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) and changes nothing.
    pub async fn update(&self, value: impl Into<Value>) -> Result<()> {
        let (keeper, value) = (self.keeper.upgrade().ok_or_else(keeper::ended)?, value.into());
        self.cluster.tasks.enter(keeper.update(value, &self.stop)).await
    }

    /// Deletes the record and waits for that, up to 2 s. After a
    /// [`Timeout`](crate::ErrorKind::Timeout) the client goes on trying, and at the latest the
    /// record goes with its session.
    pub async fn deregister(self) -> Result<()> {
        self.close().await
    }

    /// Like [`deregister`](Self::deregister), through a shared reference. It may be called again.
    pub async fn close(&self) -> Result<()> {
        self.stop.cancel();
        self.cleanup.wait_at_most(DEREGISTER_WAIT).await
    }
}

impl_debug!(Registration, it => registered: it.is_registered());
