//! The requests on one queue's records.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::format::{Content, State};
use crate::recipes::Recipes;
use crate::recipes::queue::{self, Layout};
use crate::recipes::retry::may_pass;
use crate::requests::{Rows, request};
use crate::runtime::KeepAlive;
use crate::types::{Error, ErrorKind, Key, Record, Result};

/// It does not keep its client alive.
#[derive(Clone)]
pub(super) struct Store {
    /// The workers' claims. Their prefix is the partition key of all the queue's records.
    pub(super) holders: queue::Queue,
    pub(super) jobs: Layout,
    /// What the keys of the dead letters start with, before a dash.
    pub(super) dead: Key,
}

/// One version of a job's record.
#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) number: u64,
    pub(super) version: i64,
    pub(super) written_ms: u64,
    pub(super) content: Content,
}

/// How a conditional put has ended. No copy of it can apply later.
pub(super) enum Swap {
    Done(Stored),
    /// The record had another version.
    Refused,
    /// The same, but that may be the work of an earlier copy, which had this unknown outcome.
    Overtaken(Error),
}

impl Store {
    pub(super) fn new(recipes: &Arc<Recipes>, name: &[u8]) -> Self {
        let entries = Layout::new("queue", name).prefix;
        let folder = entries.strip_suffix(b"entry").expect("a layout's prefix ends so");
        let key = |name: &[u8]| Key::from([folder, name].concat());
        let holders = queue::Queue::new(recipes, "holder", name);
        Self { holders, jobs: Layout { prefix: key(b"job") }, dead: key(b"dead") }
    }

    pub(super) fn recipes(&self) -> &Arc<Recipes> {
        &self.holders.recipes
    }

    pub(super) fn new_version(&self, state: State) -> i64 {
        state.version_id(self.recipes().unique_version())
    }

    pub(super) fn parse(&self, record: &Record) -> Result<Stored> {
        let why = "a key among a queue's jobs is not one's; delete it";
        let foreign = || Error::new(ErrorKind::InvalidValue, why).for_key(&record.key);
        let number = self.jobs.number(&record.key).ok_or_else(foreign)?;
        let (version, written_ms) = (record.version.id, record.version.modified_ms);
        Ok(Stored { number, version, written_ms, content: Content::of(record)? })
    }

    pub(super) async fn get(&self, number: u64) -> Result<Option<Stored>> {
        let record = self.recipes().requests.get(self.get_of(number)).await?;
        record.map(|record| self.parse(&record)).transpose()
    }

    pub(super) async fn version_of(&self, number: u64) -> Result<Option<i64>> {
        let get = request::Get { without_value: true, ..self.get_of(number) };
        Ok(self.recipes().requests.get(get).await?.map(|record| record.version.id))
    }

    pub(super) async fn record(&self, key: Key) -> Result<Option<Record>> {
        self.recipes().requests.get(request::Get { key, ..self.get_of(0) }).await
    }

    /// The lowest number in use from `start` on.
    pub(super) async fn first_from(&self, start: u64) -> Result<Option<u64>> {
        let comparison = request::Comparison::Ceiling;
        let get = request::Get { comparison, without_value: true, ..self.get_of(start) };
        let found = self.recipes().requests.get_unchecked(get).await?;
        Ok(found.and_then(|record| self.jobs.number(&record.key)))
    }

    fn get_of(&self, number: u64) -> request::Get {
        request::Get { target: self.holders.target(), ..request::Get::new(self.jobs.key(number)) }
    }

    /// The records from the number `start` up to but not including `end`.
    pub(super) async fn scan(&self, start: u64, end: u64) -> Result<Rows<Record>> {
        let scan = self.range(self.jobs.key(start), self.jobs.key(end));
        self.recipes().requests.scan(scan, KeepAlive::default()).await
    }

    pub(super) fn dead_letters(&self) -> request::Scan {
        let bound = |byte| Key::from([&self.dead[..], &[byte]].concat());
        self.range(bound(b'-'), bound(b'-' + 1))
    }

    fn range(&self, start: Key, end: Key) -> request::Scan {
        request::Scan { start, end, target: self.holders.target(), ..Default::default() }
    }

    pub(super) fn delete(&self, key: Key, if_version: Option<i64>) -> request::Delete {
        request::Delete { target: self.holders.target(), if_version, ..request::Delete::new(key) }
    }

    fn put(&self, key: Key, content: &Content, version: i64) -> request::Put {
        let (target, override_version_id) = (self.holders.target(), Some(version));
        request::Put { target, override_version_id, ..request::Put::new(key, content.encode()) }
    }

    /// Stores a draft under the next number.
    pub(super) async fn append(&self, content: &Content) -> Result<Stored> {
        let (content, version) = (content.with(State::Draft), self.new_version(State::Draft));
        let put = self.put(self.jobs.prefix.clone(), &content, version);
        let put = self
            .recipes()
            .write_replicated(&request::Put { sequence: Some(vec![1]), ..put }, None)
            .await?;
        let number = self.jobs.number(&put.key).filter(|_| put.version.id == version);
        let why = "the server does not store a job under the key and version that it is given";
        let number =
            number.ok_or_else(|| Error::new(ErrorKind::Unsupported, why).for_key(&put.key))?;
        Ok(Stored { number, version, written_ms: put.version.modified_ms, content })
    }

    /// Replaces `old` by `content`, with a new version.
    pub(super) async fn change(&self, old: &Stored, content: Content) -> Result<Swap> {
        self.swap(old, &self.successor(old, content), None).await
    }

    /// The next version of `old`.
    pub(super) fn successor(&self, old: &Stored, content: Content) -> Stored {
        Stored { version: self.new_version(content.state), content, ..old.clone() }
    }

    /// Replaces `old` by `new`. A put whose outcome is unknown is repeated until it is answered, or
    /// for `patience`. Without that, outages are waited out from the start.
    pub(super) async fn swap(
        &self,
        old: &Stored,
        new: &Stored,
        patience: Option<Duration>,
    ) -> Result<Swap> {
        self.swap_at(self.jobs.key(old.number), old.version, new, patience).await
    }

    /// The same for the version `old` of any key.
    pub(super) async fn swap_at(
        &self,
        key: Key,
        old: i64,
        new: &Stored,
        patience: Option<Duration>,
    ) -> Result<Swap> {
        let put =
            request::Put { if_version: Some(old), ..self.put(key, &new.content, new.version) };
        let (mut retries, mut unknown) = (self.recipes().cluster.retry_policy(), None);
        loop {
            let error = match self.recipes().write_replicated(&put, None).await {
                Ok(put) => {
                    return Ok(Swap::Done(Stored {
                        written_ms: put.version.modified_ms,
                        ..new.clone()
                    }));
                }
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    return Ok(unknown.map_or(Swap::Refused, |(error, _)| Swap::Overtaken(error)));
                }
                Err(error) => error,
            };
            if error.may_have_applied() {
                unknown.get_or_insert_with(|| (error.clone(), Instant::now()));
            }
            let is_patient = |limit| unknown.as_ref().is_some_and(|(_, at)| at.elapsed() < limit);
            if !may_pass(&error) || !patience.is_none_or(is_patient) {
                return Err(unknown.map_or(error, |(unknown, _)| unknown));
            }
            sleep(retries.delay()).await;
        }
    }
}
