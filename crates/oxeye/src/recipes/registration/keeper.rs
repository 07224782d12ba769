//! The task behind a registration.

use std::sync::{Arc, Mutex};

use oxeye_proto::latest;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::slots::Share;
use super::{Report, State};
use crate::recipes::cleanup::Cleaner;
use crate::recipes::hints::ChangeHints;
use crate::recipes::monitor::{self, Monitor};
use crate::recipes::{ORPHAN_CHECK, Recipes};
use crate::requests::{Reply, request};
use crate::runtime::lock;
use crate::session::{ForeignSession, Session};
use crate::stream::StatusSender;
use crate::types::{Error, ErrorKind, Key, Record, Result, Value};
use crate::watch::Notifications;

/// How many values it remembers of updates that were not answered.
const MOST_VALUES: usize = 64;

pub(super) fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the registration has ended")
}

pub(super) struct Keeper {
    recipes: Arc<Recipes>,
    key: Key,
    /// The value of the last put that was answered, and those since. The last is the one to keep.
    values: Mutex<Vec<Value>>,
    share: Share,
    /// The session of the last put that was answered, and those of the puts since.
    sessions: Mutex<Vec<Session>>,
    report: latest::Sender<Report>,
    status: StatusSender,
}

impl Keeper {
    pub(super) fn new(recipes: Arc<Recipes>, key: Key, value: Value) -> Self {
        let share = Share::new(&recipes.registered, &key);
        let (sessions, report, status) = Default::default();
        Self { recipes, key, values: vec![value].into(), share, sessions, report, status }
    }

    pub(super) fn subscribe(&self) -> (latest::Receiver<Report>, StatusSender) {
        (self.report.subscribe(), self.status.clone())
    }

    pub(super) async fn run(
        self: Arc<Self>,
        if_absent: bool,
        events: Notifications,
        stop: CancellationToken,
        cleaner: Cleaner,
    ) {
        let monitor = Monitor::new(&self.recipes.cluster, &events, self.status.clone());
        let mut hints = ChangeHints::new(events);
        let ending = match self.first_put(if_absent).await {
            Ok(session) => {
                self.report.send_replace(Some(Ok(State::new(session.clone()))));
                let keep = monitor.during(self.keep(session, &monitor, &mut hints));
                stop.run_until_cancelled(keep).await.and_then(Result::err)
            }
            Err(error) => Some(error),
        };
        let ending = ending.unwrap_or_else(Error::closed);
        self.status.close(monitor::failure(&self.recipes.cluster, ending.clone()));
        self.report.send_replace(Some(Err(ending)));
        drop(hints);
        let last = lock(&self.sessions).last().cloned();
        if let Some(session) = last {
            cleaner.finish(&session, || self.delete()).await;
        }
    }

    async fn first_put(&self, if_absent: bool) -> Result<Session> {
        let _turn = self.share.turn().await;
        match if_absent {
            true => self.put_unless_taken(self.value()).await,
            false => self.put(None, self.value()).await,
        }
    }

    pub(super) async fn update(&self, value: Value, stop: &CancellationToken) -> Result<()> {
        let _turn = self.share.turn().await;
        if stop.is_cancelled() || matches!(*self.report.borrow(), Some(Err(_))) {
            return Err(ended());
        }
        self.put_unless_taken(value).await.map(drop)
    }

    /// The caller has the turn. After an unknown outcome the record shows whose it is.
    async fn put_unless_taken(&self, value: Value) -> Result<Session> {
        let taken =
            || Error::new(ErrorKind::Conflict, "another's record has the key").for_key(&self.key);
        let unknown = match self.put_if_free(value.clone()).await {
            Err(error) if error.may_have_applied() => error,
            result => return result?.ok_or_else(taken),
        };
        // The first put can overtake the second, which then conflicts with the own record.
        let again = match self.put_if_free(value.clone()).await {
            Err(error) if error.kind() == ErrorKind::Conflict => self.put_if_free(value).await,
            result => result,
        };
        // Another's record may have replaced the first put's.
        again.ok().flatten().ok_or(unknown)
    }

    fn value(&self) -> Value {
        lock(&self.values).last().expect("there is always one").clone()
    }

    async fn keep(
        &self,
        mut session: Session,
        monitor: &Monitor,
        hints: &mut ChangeHints,
    ) -> Result<()> {
        loop {
            let cause = tokio::select! {
                biased;
                cause = session.lost() => cause,
                cause = self.await_removal(&session, monitor, hints) => cause?,
            };
            tracing::warn!(key = %self.key, %cause, "a registration is lost; putting it back");
            self.tell(|state| state.last_loss = Some(cause));
            session = loop {
                if let Some(session) = monitor.retry(|| self.restore()).await? {
                    break session;
                }
                timeout(ORPHAN_CHECK, self.await_hint(hints)).await.unwrap_or(Ok(()))?;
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
    async fn await_hint(&self, hints: &mut ChangeHints) -> Result<()> {
        while hints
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
        hints: &mut ChangeHints,
    ) -> Result<Error> {
        let mut recoveries = session.recoveries();
        loop {
            tokio::select! {
                biased;
                hint = self.await_hint(hints) => hint?,
                _ = recoveries.changed() => {}
            }
            let is_own = || async {
                // An update must not come between the read and the comparison.
                let _turn = self.share.turn().await;
                Ok(self.get().await?.map(|held| self.is_own(&held)))
            };
            let why = match monitor.retry(is_own).await? {
                None => "the record was deleted",
                Some(true) => continue,
                Some(false) => "the record was overwritten",
            };
            return Ok(Error::new(ErrorKind::Conflict, why).for_key(&self.key));
        }
    }

    /// Puts the record back, unless another's is in its place.
    async fn restore(&self) -> Result<Option<Session>> {
        let _turn = self.share.turn().await;
        self.put_if_free(self.value()).await
    }

    async fn put_if_free(&self, value: Value) -> Result<Option<Session>> {
        let expected = match self.get().await? {
            None => request::Put::ABSENT,
            Some(held) if self.is_own(&held) || self.is_orphan(&held).await? => held.version.id,
            Some(_) => return Ok(None),
        };
        self.put(Some(expected), value).await.map(Some)
    }

    async fn is_orphan(&self, record: &Record) -> Result<bool> {
        let Some(id) = record.version.session_id else { return Ok(false) };
        ForeignSession::new(&self.recipes.sessions, &self.key, id).has_ended().await
    }

    /// The caller has the turn.
    async fn put(&self, expected: Option<i64>, value: Value) -> Result<Session> {
        let session = self.recipes.sessions.for_key(&self.key).await?;
        let put = request::Put {
            ephemeral: request::Ephemeral::In(session.clone()),
            if_version: expected,
            repeatable: expected.is_none(),
            ..request::Put::new(&self.key, value.clone())
        };
        let (owner, earlier) = (self.share.take_over(&value), lock(&self.sessions).clone());
        let earlier_values = lock(&self.values).clone();
        if value != self.value() {
            let mut values = lock(&self.values);
            if values.len() >= MOST_VALUES {
                values.remove(1);
            }
            values.push(value.clone());
        }
        if !earlier.iter().any(|earlier| earlier.is(&session)) {
            lock(&self.sessions).push(session.clone());
        }
        let result = self.recipes.requests.write(put).await;
        match &result {
            Ok(_) => {
                *lock(&self.sessions) = vec![session.clone()];
                *lock(&self.values) = vec![value];
            }
            Err(error) if error.may_have_applied() => {}
            Err(_) => {
                self.share.hand_back(owner);
                *lock(&self.sessions) = earlier;
                *lock(&self.values) = earlier_values;
            }
        }
        result.map(|_| session)
    }

    fn get(&self) -> Reply<Option<Record>> {
        self.recipes.requests.get(request::Get::new(&self.key))
    }

    async fn delete(&self) -> Result<()> {
        let delete = |version| {
            let delete = request::Delete::new(&self.key);
            self.recipes.requests.write(request::Delete { if_version: Some(version), ..delete })
        };
        let _turn = self.share.turn().await;
        // A put may still be on its way, and a get could overtake it. This write cannot.
        match delete(request::Put::ABSENT).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            result => return result.map(drop),
        }
        if let Some(held) = self.get().await?.filter(|held| self.is_own(held)) {
            delete(held.version.id).await?;
        }
        Ok(())
    }

    /// Two clients can be given one identity, so the session counts too.
    fn is_own(&self, record: &Record) -> bool {
        let is_in = |session: &Session| record.version.session_id == Some(session.id());
        record
            .version
            .client_identity
            .as_deref()
            .is_some_and(|it| *it == self.recipes.cluster.identity)
            && lock(&self.values).contains(&record.value)
            && !self.share.is_anothers(&record.value)
            && lock(&self.sessions).iter().any(is_in)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.status.close(self.recipes.cluster.tasks.failure());
    }
}
