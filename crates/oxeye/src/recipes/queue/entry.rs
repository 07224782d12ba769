//! One attempt's entry: putting it, recognising it, and making sure that it goes.

use std::sync::Arc;

use super::Queue;
use super::attempts::Attempts;
use super::layout::{AttemptId, is_claim};
use super::watcher::LockWatcher;
use crate::recipes::cleanup::Cleanup;
use crate::requests::{Reply, request};
use crate::session::Session;
use crate::types::ErrorKind::{Conflict, SessionLost};
use crate::types::{Key, PutResult, Record, Result};

/// Who makes an attempt, and where.
#[derive(Clone)]
pub(super) struct Attempt {
    pub(super) queue: Queue,
    pub(super) session: Session,
    id: AttemptId,
}

/// What is known of an attempt's entry.
enum Trace {
    Nothing,
    Sent(Reply<PutResult>),
    At {
        number: u64,
        version: i64,
    },
    /// Its put was not answered, or a read has missed it.
    Uncertain,
    /// A task has taken it over.
    Withdrawn,
}

/// An attempt's entry, which is withdrawn when this is dropped.
pub(super) struct Entry {
    pub(super) attempt: Attempt,
    pub(super) watcher: Arc<LockWatcher>,
    trace: Trace,
}

impl Entry {
    pub(super) fn new(queue: &Queue, session: Session, watcher: Arc<LockWatcher>) -> Self {
        let id = Attempts::begin(&queue.recipes, &session);
        let attempt = Attempt { queue: queue.clone(), session, id };
        Self { attempt, watcher, trace: Trace::Nothing }
    }

    /// Puts the entry at the end of the queue and a floor above it, and returns its number.
    ///
    /// A sequence goes on from its highest key. The floor outlives the entry and its session, so no
    /// number up to it is given out again.
    pub(super) async fn enter(&mut self, payload: &[u8]) -> Result<u64> {
        let attempt = self.attempt.clone();
        let Attempt { queue, session, id } = &attempt;
        let requests = &queue.recipes.requests;
        let put = request::Put {
            ephemeral: request::Ephemeral::In(session.clone()),
            override_version_id: Some(id.version_id()),
            override_modifications: Some(0),
            ..queue.append(id.entry_value(payload))
        };
        let new_floor = || request::Put { repeatable: true, ..queue.append("") };
        self.trace = Trace::Sent(requests.send(put).await?);
        let floor = requests.send(new_floor()).await?;
        let answer = self.trace.settle(&attempt).await;
        let mut floor = queue.number(&floor.await?.key)?;
        let number = match answer {
            Err(error) if error.may_have_applied() => {
                let entry = attempt.find().await?.ok_or(error)?;
                let number = queue.number(&entry.key)?;
                self.trace = Trace::At { number, version: entry.version.id };
                number
            }
            answer => answer?.expect("the put was sent"),
        };
        while floor <= number {
            floor = queue.number(&requests.write(new_floor()).await?.key)?;
        }
        Ok(number)
    }

    /// Notes that the entry's key may be somebody else's by now.
    pub(super) fn doubt(&mut self) {
        if matches!(self.trace, Trace::At { .. }) {
            self.trace = Trace::Uncertain;
        }
    }

    /// Starts the task that withdraws the entry, unless there is one.
    pub(super) fn withdraw(&mut self) -> Option<Cleanup> {
        let mut trace = std::mem::replace(&mut self.trace, Trace::Withdrawn);
        if matches!(trace, Trace::Withdrawn) {
            return None;
        }
        let (attempt, recipes) = (self.attempt.clone(), &self.attempt.queue.recipes);
        recipes.attempts.leave(attempt.id);
        Some(Cleanup::spawn(&recipes.cluster, |cleaner| async move {
            let _ = trace.settle(&attempt).await;
            let known = match trace {
                Trace::At { number, version } => Some((attempt.queue.layout.key(number), version)),
                _ => None,
            };
            if !matches!(trace, Trace::Nothing) {
                cleaner.finish(&attempt.session, || attempt.remove(known.clone())).await;
            }
            attempt.queue.recipes.attempts.end(attempt.id);
        }))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Trace {
    /// Waits for the put's reply if that is outstanding, and returns the number in it.
    async fn settle(&mut self, attempt: &Attempt) -> Result<Option<u64>> {
        let Self::Sent(reply) = self else { return Ok(None) };
        let answer =
            reply.await.and_then(|put| Ok((attempt.queue.number(&put.key)?, put.version.id)));
        *self = match &answer {
            &Ok((number, version)) => Self::At { number, version },
            Err(error) if error.may_have_applied() => {
                attempt.queue.recipes.attempts.expect_stray(&attempt.session);
                Self::Uncertain
            }
            Err(_) => Self::Nothing,
        };
        answer.map(|(number, _)| Some(number))
    }
}

impl Attempt {
    pub(super) fn owns(&self, record: &Record) -> bool {
        AttemptId::of(record) == Some(self.id)
            && record.version.session_id == Some(self.session.id())
    }

    async fn find(&self) -> Result<Option<Record>> {
        let mut entries = self.queue.entries().await?;
        while let Some(entry) = entries.try_next().await? {
            if is_claim(&entry) && self.owns(&entry) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Removes the entry, which had this key and version if they are `known`.
    async fn remove(&self, known: Option<(Key, i64)>) -> Result<()> {
        if let Some((key, version)) = known {
            match self.queue.release(key, version, &self.session).await {
                Err(error) if matches!(error.kind(), Conflict | SessionLost) => {}
                result => return result.map(drop),
            }
        }
        match self.find().await? {
            Some(entry) => self.queue.remove(&entry, &self.session).await,
            None => Ok(()),
        }
    }
}
