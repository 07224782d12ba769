//! Dead letters: moving a job to them, reading them, and taking one out.
//!
//! A move spans two records, and no write can name the versions of both. So its destination starts
//! as a draft, which counts only after a write to its source has shown that the move is still due.

use std::future::ready;

use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep};

use super::format::{Content, JobId, Phase, State};
use super::search::DRAFT_LIFE;
use super::store::{Store, Stored, Swap};
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::types::{Error, ErrorKind, Key, Record, Result, Value};

/// A job that has used up its attempts. It stays until it is [requeued](crate::Queue::requeue) or
/// [discarded](crate::Queue::discard).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The id that its push returned.
    pub id: JobId,
    /// What was pushed.
    pub value: Value,
    /// How often it was taken.
    pub attempts: u32,
    pub(super) key: Key,
}

impl Store {
    pub(super) async fn letters(&self) -> Result<impl Stream<Item = Result<DeadLetter>> + use<>> {
        let records = self.recipes().requests.scan(self.dead_letters(), KeepAlive::default());
        let letter = |record: Record| {
            let Content { state, id, value, attempts } = Content::of(&record)?;
            Ok((state != State::Draft).then_some(DeadLetter {
                id,
                value,
                attempts,
                key: record.key,
            }))
        };
        Ok(records.await?.try_filter_map(move |record| ready(letter(record))))
    }

    pub(super) async fn read_dead_letters(&self, limit: usize) -> Result<Vec<DeadLetter>> {
        self.letters().await?.take(limit).try_collect().await
    }

    /// The record at a dead letter's key, with the number that its job had.
    async fn letter(&self, key: &Key) -> Result<Option<Stored>> {
        let Some(record) = self.record(key.clone()).await? else { return Ok(None) };
        let digits = key.get(self.dead.len() + 1..).and_then(|rest| rest.get(..20));
        let why = "a key among a queue's dead letters is not one's; delete it";
        let number = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
        let number = number.ok_or_else(|| Error::new(ErrorKind::InvalidValue, why).for_key(key))?;
        let (version, written_ms) = (record.version.id, record.version.modified_ms);
        Ok(Some(Stored { number, version, written_ms, content: Content::of(&record)? }))
    }

    /// Moves a dead job to the dead letters. Anybody may, more than once, and however late.
    pub(super) async fn bury(&self, dead: &Stored) -> Result<Swap> {
        let name = format!("-{:020}-{}", dead.number, dead.content.id);
        let key: Key = [&self.dead[..], name.as_bytes()].concat().into();
        let write = async |old, state| {
            let new = self.successor(dead, dead.content.with(state));
            match self.swap_at(key.clone(), old, &new, None).await? {
                Swap::Done(letter) => Ok(Some(letter)),
                _ => self.letter(&key).await,
            }
        };
        let mut letter = write(request::Put::ABSENT, State::Draft).await?;
        if let Some(draft) = letter.take_if(|letter| letter.content.state == State::Draft) {
            // No letter is taken out while its job is still dead, so this draft is the first.
            if !matches!(self.swap(dead, dead, None).await?, Swap::Done(_)) {
                drop(self.recipes().requests.write(self.delete(key, Some(draft.version))).await);
                return Ok(Swap::Refused);
            }
            letter = write(draft.version, State::Dead).await?;
        }
        match letter.filter(|letter| letter.content.state != State::Draft) {
            Some(_) => self.change(dead, dead.content.with(State::Done)).await,
            None => Ok(Swap::Refused),
        }
    }

    /// Reads a letter and completes its burial, which could otherwise bring it back.
    async fn settle(&self, key: &Key) -> Result<Option<Stored>> {
        let letter = self.letter(key).await?.filter(|it| it.content.state != State::Draft);
        let Some(letter) = letter else { return Ok(None) };
        let job = self.get(letter.number).await?.filter(|job| job.content.id == letter.content.id);
        if let Some(dead) = job.filter(|job| job.content.state == State::Dead) {
            let done = self.successor(&dead, dead.content.with(State::Done));
            self.swap(&dead, &done, Some(self.recipes().cluster.config.request_timeout)).await?;
        }
        Ok(Some(letter))
    }

    pub(super) async fn discard(&self, letter: &DeadLetter) -> Result<bool> {
        self.recipes().await_replication(&self.holders.layout.prefix).await?;
        match self.settle(&letter.key).await? {
            Some(_) => self.recipes().requests.write(self.delete(letter.key.clone(), None)).await,
            None => Ok(false),
        }
    }

    /// The letter names one draft, and whoever finds it so makes that draft the job.
    pub(super) async fn requeue(&self, letter: &DeadLetter) -> Result<JobId> {
        let (key, patience) = (&letter.key, Some(self.recipes().cluster.config.request_timeout));
        let why = "the dead letter has been requeued or discarded";
        let gone = || Error::new(ErrorKind::Conflict, why).for_key(key);
        let mut letter = self.settle(key).await?.ok_or_else(gone)?;
        let content = Content { attempts: 0, ..letter.content.with(State::Waiting) };
        let outcome = loop {
            // An import keeps the state, but not the version id that it needs.
            if let (State::Requeued { number, drafted_ms }, Phase::Closed) =
                (letter.content.state, Phase::of(letter.version))
            {
                let draft = Stored { number, ..letter.clone() };
                let job = self.successor(&draft, content.clone());
                let outcome = match self.swap(&draft, &job, patience).await? {
                    Swap::Done(_) => break Ok(content.id),
                    Swap::Overtaken(_) => Ok(content.id),
                    Swap::Refused => Err(gone()),
                };
                // Only an old draft can have been cleared away instead. A write tells the time.
                let again = self.swap_at(key.clone(), letter.version, &letter, patience).await?;
                let Swap::Done(now) = again else { return outcome };
                let age = u128::from(now.written_ms.saturating_sub(drafted_ms));
                if age < DRAFT_LIFE.as_millis() / 2 {
                    break outcome;
                }
            }
            letter = self.name_draft(key, &letter).await?.ok_or_else(gone)?;
        };
        let delete = self.delete(key.clone(), Some(letter.version));
        match self.recipes().requests.write(delete).await {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(Error::outcome_unknown(error)),
            _ => outcome,
        }
    }

    /// Has the letter name a new draft. It is `None` if somebody else has changed the letter.
    async fn name_draft(&self, key: &Key, letter: &Stored) -> Result<Option<Stored>> {
        let cluster = &self.recipes().cluster;
        let (since, limit) = (Instant::now(), cluster.config.request_timeout);
        let mut retries = cluster.retry_policy();
        let draft = loop {
            match self.append(&Content { attempts: 0, ..letter.content.clone() }).await {
                Err(error) if error.may_have_applied() && since.elapsed() < limit => {}
                result => break result?,
            }
            sleep(retries.delay()).await;
        };
        let state = State::Requeued { number: draft.number, drafted_ms: draft.written_ms };
        let new = Stored {
            version: draft.version,
            content: letter.content.with(state),
            ..letter.clone()
        };
        let swap = match self.swap_at(key.clone(), letter.version, &new, Some(limit)).await? {
            // A put that names the new version tells whose it is.
            Swap::Overtaken(_) => self.swap_at(key.clone(), new.version, &new, Some(limit)).await?,
            swap => swap,
        };
        if let Swap::Done(letter) = swap {
            return Ok(Some(letter));
        }
        // If this fails, a worker clears the draft away when it is old.
        let done = self.successor(&draft, draft.content.with(State::Done));
        drop(self.swap(&draft, &done, Some(limit)).await);
        Ok(None)
    }
}
