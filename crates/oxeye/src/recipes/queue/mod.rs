//! The queue of claims behind a lock or an election.
//!
//! A claim is an ephemeral record in a sequence. The lowest one holds, and its number is the fencing
//! token. Each of the others waits for the one just ahead of it.

mod attempts;
mod claim;
mod entry;
mod layout;
mod lookout;
mod sweep;

pub(super) use attempts::Attempts;
pub(super) use claim::{Claim, Hold};
pub(super) use layout::payload;
use layout::{Layout, is_claim};
pub(super) use lookout::Lookouts;

use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::messages::GetRequest;

use crate::metrics::Timer;
use crate::routing::retry;
use crate::session::{ForeignSession, in_time};
use crate::{
    Client, Delete, Error, ErrorKind, Get, Key, NotificationsBuilder, Put, Record, Result, Scan,
    Session, Value,
};

/// The requests on one queue. It does not keep its client alive.
#[derive(Clone, Debug)]
pub(super) struct Queue {
    pub(super) client: Client,
    layout: Layout,
}

impl Queue {
    pub(super) fn new(client: &Client, kind: &str, name: &[u8]) -> Self {
        Self { client: client.for_task(), layout: Layout::new(kind, name) }
    }

    pub(super) fn number(&self, key: &Key) -> Result<u64> {
        let foreign = || Error::invalid("a record among a lock's entries is not one").for_key(key);
        self.layout.number(key).ok_or_else(foreign)
    }

    /// The lowest claim whose session is not known to be gone.
    pub(super) async fn front(&self) -> Result<Option<Record>> {
        let mut entries = self.scan(0, u64::MAX).await?;
        while let Some(entry) = entries.try_next().await? {
            if is_claim(&entry) && !self.session_of(&entry).has_ended().await? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn session_of(&self, claim: &Record) -> ForeignSession<'_> {
        let id = claim.version.session_id.expect("a claim is ephemeral");
        ForeignSession::new(self.client.context(), &self.layout.prefix, id)
    }

    pub(super) fn notifications(&self) -> NotificationsBuilder {
        self.client.notifications().partition_key(&self.layout.prefix).prefix(&self.layout.prefix)
    }

    fn append(&self, value: impl Into<Value>) -> Put {
        self.client.put(&self.layout.prefix, value).partition_key(&self.layout.prefix).sequence([1])
    }

    /// Empties a claim of `session`, since a split can undo a delete. It names the version, since a
    /// restored shard can have given the key to somebody else.
    fn release(&self, key: Key, version: i64, session: &Session) -> Put {
        let put = self.client.put(key, "").partition_key(&self.layout.prefix);
        put.if_version(version).ephemeral_in(session)
    }

    /// Releases an own `claim`, or deletes it if `session` is lost.
    async fn remove(&self, claim: &Record, session: &Session) -> Result<()> {
        match self.release(claim.key.clone(), claim.version.id, session).await {
            Err(error) if error.kind() == ErrorKind::SessionLost => {
                self.delete(claim).await.map(drop)
            }
            result => result.map(drop),
        }
    }

    /// Reads the entry `number` past the batches of users' gets, which could hold it up.
    async fn read(&self, number: u64) -> Result<Option<Record>> {
        let (context, key) = (self.client.context(), self.layout.key(number));
        let (config, hash) = (&context.config, HashRange::point(key_hash(&self.layout.prefix)));
        let shard = context.router.owners(hash, config.request_timeout).await?[0];
        let get =
            &GetRequest { key: key.clone().into(), include_value: true, ..Default::default() };
        let read = |address| async move {
            in_time(config, context.pool.read(&address, shard.id, vec![get.clone()])).await
        };
        let reply = retry(context, shard, config.session_timeout, read).await?.swap_remove(0);
        Ok(reply.version.is_some().then(|| Record::from_wire(reply, key, shard.id)))
    }

    fn get(&self, key: Key) -> Get {
        self.client.get(key).partition_key(&self.layout.prefix)
    }

    fn delete(&self, entry: &Record) -> Delete {
        let delete = self.client.delete(&entry.key).partition_key(&self.layout.prefix);
        delete.if_version(entry.version.id)
    }

    /// The entries from the number `start` up to but not including `end`.
    fn scan(&self, start: u64, end: u64) -> Scan<Record> {
        let scan = self.client.range_scan().partition_key(&self.layout.prefix);
        scan.range(self.layout.key(start), self.layout.key(end))
    }

    async fn has_entry_below(&self, number: u64) -> Result<bool> {
        if number == 0 {
            return Ok(false);
        }
        let below = self.get(self.layout.key(number)).lower().without_value();
        let below = below.ask_as_it_is(Timer::default()).await?;
        Ok(below.is_some_and(|record| record.key.starts_with(&self.layout.prefix)))
    }
}
