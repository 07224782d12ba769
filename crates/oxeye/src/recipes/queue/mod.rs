//! The queue of claims behind a lock or an election.
//!
//! A claim is an ephemeral record in a sequence. The lowest one holds, and its number is the fencing
//! token. Each of the others waits for the one just ahead of it. A work queue's workers have claims
//! too, as `member`s that wait for nobody.

mod attempts;
mod claim;
mod entry;
mod fence;
mod hold;
mod layout;
mod member;
mod sweep;
mod watcher;

pub(super) use attempts::Attempts;
pub(super) use claim::Claim;
pub(super) use hold::Hold;
pub(super) use layout::{Layout, ROOT, payload};
pub(super) use member::{Member, MemberId, Members};

pub use fence::Fence;
use layout::is_claim;
pub(super) use watcher::LockWatchers;

use std::sync::Arc;

use crate::cluster::{Target, on_leader};
use crate::recipes::Recipes;
use crate::requests::{Reply, Rows, request};
use crate::runtime::KeepAlive;
use crate::session::{ForeignSession, Session};
use crate::transport::exact;
use crate::types::{Error, ErrorKind, Key, PutResult, Record, Result, Value};
use crate::watch::Notifications;

/// The requests on one queue. It does not keep its client alive.
#[derive(Clone)]
pub(super) struct Queue {
    pub(super) recipes: Arc<Recipes>,
    pub(super) layout: Layout,
}

impl Queue {
    pub(super) fn new(recipes: &Arc<Recipes>, kind: &str, name: &[u8]) -> Self {
        Self { recipes: recipes.clone(), layout: Layout::new(kind, name) }
    }

    pub(super) fn number(&self, key: &Key) -> Result<u64> {
        let foreign = || Error::invalid("a record among a lock's entries is not one").for_key(key);
        self.layout.number(key).ok_or_else(foreign)
    }

    /// The lowest claim whose session is not known to be gone.
    pub(super) async fn front(&self) -> Result<Option<Record>> {
        let mut entries = self.entries().await?;
        while let Some(entry) = entries.try_next().await? {
            if is_claim(&entry) && !self.session_of(&entry).has_ended().await? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn session_of(&self, claim: &Record) -> ForeignSession<'_> {
        let id = claim.version.session_id.expect("a claim is ephemeral");
        ForeignSession::new(&self.recipes.sessions, &self.layout.prefix, id)
    }

    pub(super) async fn notifications(&self) -> Result<Notifications> {
        self.recipes.follow(&self.layout.prefix).await
    }

    pub(super) fn target(&self) -> Target {
        Target::PartitionKey(self.layout.prefix.clone())
    }

    /// The put of a new last entry.
    fn append(&self, value: impl Into<Value>) -> request::Put {
        let put = request::Put::new(&self.layout.prefix, value);
        request::Put { target: self.target(), sequence: Some(vec![1]), ..put }
    }

    /// Empties a claim of `session`, since a split can undo a delete. It names the version, since a
    /// restored shard can have given the key to somebody else.
    fn release(&self, key: Key, version: i64, session: &Session) -> Reply<PutResult> {
        let (target, ephemeral) = (self.target(), request::Ephemeral::In(session.clone()));
        let put = request::Put {
            key,
            target,
            if_version: Some(version),
            ephemeral,
            ..Default::default()
        };
        self.recipes.requests.write(put)
    }

    /// Releases an own `claim`, or deletes it if `session` is lost.
    async fn remove(&self, claim: &Record, session: &Session) -> Result<()> {
        match self.release(claim.key.clone(), claim.version.id, session).await {
            Err(error) if error.kind() == ErrorKind::SessionLost => {
                self.recipes.requests.write(self.delete(claim)).await.map(drop)
            }
            result => result.map(drop),
        }
    }

    /// Reads the entry `number` past the batches of users' gets, which could hold it up.
    async fn read(&self, number: u64) -> Result<Option<Record>> {
        let (cluster, key) = (&*self.recipes.cluster, self.layout.key(number));
        let (shard, get) = (cluster.owner(&self.layout.prefix).await?, &exact(key.clone(), true));
        let read = |address| async move {
            cluster.in_time(cluster.pool.read(&address, shard.id, vec![get.clone()])).await
        };
        let reply =
            on_leader(cluster, shard, cluster.config.session_timeout, read).await?.swap_remove(0);
        Ok(reply.version.is_some().then(|| Record::from_wire(reply, key, shard.id)))
    }

    fn get(&self, key: Key) -> Reply<Option<Record>> {
        self.recipes.requests.get(request::Get { target: self.target(), ..request::Get::new(key) })
    }

    fn delete(&self, entry: &Record) -> request::Delete {
        let delete = request::Delete::new(&entry.key);
        request::Delete { target: self.target(), if_version: Some(entry.version.id), ..delete }
    }

    /// The scan of the entries from the number `start` up to but not including `end`.
    fn range(&self, start: u64, end: u64) -> request::Scan {
        let (start, end) = (self.layout.key(start), self.layout.key(end));
        request::Scan { start, end, target: self.target(), ..Default::default() }
    }

    async fn entries(&self) -> Result<Rows<Record>> {
        self.recipes.requests.scan(self.range(0, u64::MAX), KeepAlive::default()).await
    }

    async fn has_entry_below(&self, number: u64) -> Result<bool> {
        if number == 0 {
            return Ok(false);
        }
        let (key, target, comparison) =
            (self.layout.key(number), self.target(), request::Comparison::Lower);
        let get = request::Get { key, target, comparison, index: None, without_value: true };
        let below = self.recipes.requests.get_unchecked(get).await?;
        Ok(below.is_some_and(|record| record.key.starts_with(&self.layout.prefix)))
    }
}
