//! An ephemeral record that puts itself back.

mod keeper;
mod slots;

use std::fmt;

use keeper::Keeper;
pub(super) use slots::Slots;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cleanup::Cleanup;
use super::monitor;
use crate::{Client, Error, Key, Result, Session, Status, StatusWatch, Value};

impl Client {
    /// Puts an ephemeral record, over any that has the key, and keeps it there until the result is
    /// dropped. With a [`mirror`](Self::mirror) of its prefix, that is service discovery.
    pub async fn register(
        &self,
        key: impl Into<Key>,
        value: impl Into<Value>,
    ) -> Result<Registration> {
        let (client, key, value) = (self.for_task(), key.into(), value.into());
        let events = client.notifications().partition_key(&key).prefix(&key).await?;
        let (keeper, stop) = (Keeper::new(client, key, value), CancellationToken::new());
        let (state, status) = keeper.subscribe();
        let cleanup = Cleanup::spawn(self, |cleaner| keeper.run(events, stop.clone(), cleaner));
        let (stop, client) = (stop.drop_guard(), self.clone());
        let mut registration = Registration { state, status, told: 0, cleanup, stop, client };
        registration.opened().await?;
        Ok(registration)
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

/// A record that stays for as long as this lives, from [`Client::register`]. It keeps its client
/// alive, and dropping it deletes the record.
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
    state: watch::Receiver<Report>,
    status: watch::Receiver<Status>,
    told: u64,
    cleanup: Cleanup,
    stop: DropGuard,
    client: Client,
}

impl Registration {
    /// Whether the record is there, as far as this client knows.
    pub fn is_registered(&self) -> bool {
        let state = self.state.borrow().clone().and_then(Result::ok);
        state.is_some_and(|state| state.events % 2 == 0 && !state.session.is_lost())
            && !self.client.is_closed()
    }

    /// The health of the subscription and of the requests that keep the record there.
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// A handle that awaits changes of the [`status`](Self::status).
    pub fn watch_status(&self) -> StatusWatch {
        let mut status = self.status.clone();
        status.mark_unchanged();
        StatusWatch::new(status)
    }

    /// The next event, or `None` once the client is closed. A reader that falls behind hears only
    /// of the last loss. A permanent failure, such as a revoked token, is an error. The record is
    /// then deleted, or goes with its session.
    pub async fn try_next(&mut self) -> Result<Option<RegistrationEvent>> {
        let is_news = |report: &Report| !matches!(report, Some(Ok(s)) if s.events == self.told);
        let report = self.state.wait_for(is_news).await.ok().and_then(|report| report.clone());
        let State { events, last_loss, .. } = match report {
            Some(Ok(state)) => state,
            ending => {
                let ending = ending.and_then(Result::err).unwrap_or_else(Error::closed);
                return monitor::failure(&self.client, ending).map_or(Ok(None), Err);
            }
        };
        if self.told % 2 == 1 {
            self.told = events - events % 2;
            return Ok(Some(RegistrationEvent::Restored));
        }
        self.told = (events - 1) | 1;
        Ok(last_loss.map(RegistrationEvent::Lost))
    }

    /// Deletes the record and waits for that, up to the request timeout.
    pub async fn deregister(self) -> Result<()> {
        drop(self.stop);
        self.cleanup.wait().await
    }

    async fn opened(&mut self) -> Result<()> {
        let report = self.state.wait_for(Option::is_some).await.ok().and_then(|r| r.clone());
        report.unwrap_or_else(|| Err(self.client.context().tasks.closed_error())).map(drop)
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("registered", &self.is_registered()).finish()
    }
}
