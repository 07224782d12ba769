//! The task behind a registration.

use std::sync::Mutex;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::slots::Share;
use super::{Report, State};
use crate::recipes::ORPHAN_CHECK;
use crate::recipes::cleanup::Cleaner;
use crate::recipes::cues::Cues;
use crate::recipes::monitor::{self, Monitor};
use crate::session::ForeignSession;
use crate::sync::lock;
use crate::{Client, Error, ErrorKind, Key, Notifications, Record, Result, Session, Status, Value};

pub(super) struct Keeper {
    client: Client,
    key: Key,
    value: Value,
    share: Share,
    /// The session of the last put that was answered, and those of the puts since.
    sessions: Mutex<Vec<Session>>,
    report: watch::Sender<Report>,
    status: watch::Sender<Status>,
}

impl Keeper {
    pub(super) fn new(client: Client, key: Key, value: Value) -> Self {
        let share = Share::new(&client, &key);
        let (sessions, report, status) = Default::default();
        Self { client, key, value, share, sessions, report, status }
    }

    pub(super) fn subscribe(&self) -> (watch::Receiver<Report>, watch::Receiver<Status>) {
        (self.report.subscribe(), self.status.subscribe())
    }

    pub(super) async fn run(
        self,
        events: Notifications,
        stop: CancellationToken,
        cleaner: Cleaner,
    ) {
        let monitor = Monitor::new(&self.client, &events, self.status.clone());
        let mut cues = Cues::new(events);
        let first = {
            let _turn = self.share.turn().await;
            self.put(None).await
        };
        let ending = match first {
            Ok(session) => {
                self.report.send_replace(Some(Ok(State::new(session.clone()))));
                let keep = monitor.during(self.keep(session, &monitor, &mut cues));
                stop.run_until_cancelled(keep).await.and_then(Result::err)
            }
            Err(error) => Some(error),
        };
        let ending = ending.unwrap_or_else(Error::closed);
        monitor::close(&self.status, &self.client, &ending);
        self.report.send_replace(Some(Err(ending)));
        drop(cues);
        let last = lock(&self.sessions).last().cloned();
        if let Some(session) = last {
            cleaner.finish(&session, || self.delete()).await;
        }
    }

    async fn keep(&self, mut session: Session, monitor: &Monitor, cues: &mut Cues) -> Result<()> {
        loop {
            let cause = tokio::select! {
                biased;
                cause = session.lost() => cause,
                cause = self.await_removal(&session, monitor, cues) => cause?,
            };
            tracing::warn!(key = %self.key, %cause, "a registration is lost; putting it back");
            self.tell(|state| state.last_loss = Some(cause));
            session = loop {
                if let Some(session) = monitor.retry(|| self.restore()).await? {
                    break session;
                }
                timeout(ORPHAN_CHECK, self.await_cue(cues)).await.unwrap_or(Ok(()))?;
            };
            tracing::info!(key = %self.key, "a registration is back");
            self.tell(|state| state.session = session.clone());
        }
    }

    fn tell(&self, change: impl FnOnce(&mut State)) {
        self.report.send_modify(|report| {
            if let Some(Ok(state)) = report {
                state.events += 1;
                change(state);
            }
        });
    }

    /// Waits until the record may have changed.
    async fn await_cue(&self, cues: &mut Cues) -> Result<()> {
        while cues
            .next()
            .await?
            .is_some_and(|event| event.key().is_some_and(|key| *key != self.key))
        {}
        Ok(())
    }

    async fn await_removal(
        &self,
        session: &Session,
        monitor: &Monitor,
        cues: &mut Cues,
    ) -> Result<Error> {
        let mut recoveries = session.recoveries();
        loop {
            tokio::select! {
                biased;
                cue = self.await_cue(cues) => cue?,
                _ = recoveries.changed() => {}
            }
            let why = match monitor.retry(|| self.client.get(&self.key).into_future()).await? {
                None => "the record was deleted",
                Some(held) if self.is_own(&held) => continue,
                Some(_) => "the record was overwritten",
            };
            return Ok(Error::new(ErrorKind::Conflict, why).for_key(&self.key));
        }
    }

    /// Puts the record back, unless another's is in its place.
    async fn restore(&self) -> Result<Option<Session>> {
        let _turn = self.share.turn().await;
        let expected = match self.client.get(&self.key).await? {
            None => -1,
            Some(held) if self.is_own(&held) || self.is_orphan(&held).await? => held.version.id,
            Some(_) => return Ok(None),
        };
        self.put(Some(expected)).await.map(Some)
    }

    async fn is_orphan(&self, record: &Record) -> Result<bool> {
        let Some(id) = record.version.session_id else { return Ok(false) };
        ForeignSession::new(self.client.context(), &self.key, id).has_ended().await
    }

    /// The caller has the turn.
    async fn put(&self, expected: Option<i64>) -> Result<Session> {
        let session = self.client.session(&self.key).await?;
        let put = self.client.put(&self.key, self.value.clone()).ephemeral_in(&session);
        let (owner, earlier) = (self.share.take_over(&self.value), lock(&self.sessions).clone());
        if !earlier.iter().any(|earlier| earlier.is(&session)) {
            lock(&self.sessions).push(session.clone());
        }
        let result = match expected {
            Some(version) => put.if_version(version).await,
            None => put.repeatable().await,
        };
        match &result {
            Ok(_) => *lock(&self.sessions) = vec![session.clone()],
            Err(error) if error.may_have_applied() => {}
            Err(_) => {
                self.share.hand_back(owner);
                *lock(&self.sessions) = earlier;
            }
        }
        result.map(|_| session)
    }

    async fn delete(&self) -> Result<()> {
        let _turn = self.share.turn().await;
        // A put may still be on its way, and a get could overtake it. This write cannot.
        match self.client.delete(&self.key).if_version(-1).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            result => return result.map(drop),
        }
        if let Some(held) = self.client.get(&self.key).await?.filter(|held| self.is_own(held)) {
            self.client.delete(&self.key).if_version(held.version.id).await?;
        }
        Ok(())
    }

    /// Two clients can be given one identity, so the session counts too.
    fn is_own(&self, record: &Record) -> bool {
        let is_in = |session: &Session| record.version.session_id == Some(session.id());
        record.version.client_identity.as_deref() == Some(self.client.identity())
            && record.value == self.value
            && !self.share.is_anothers(&self.value)
            && lock(&self.sessions).iter().any(is_in)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        monitor::close(&self.status, &self.client, &Error::closed());
    }
}
