//! The current shards of one namespace, as its assignment subscription reports them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxeye_proto::hash::HashRange;
use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::succession::Succession;
use super::{Place, ShardKey, ShardMap};
use crate::runtime::lock;
use crate::transport::{Address, Pool};
use crate::types::{Error, Health, KeyOrder, Result};

/// The most nodes that are remembered, besides the given addresses.
const REMEMBERED: usize = 32;

pub(crate) struct Router {
    pub(crate) namespace: String,
    pub(crate) pool: Arc<Pool>,
    pub(crate) routing: latest::Sender<Routing>,
    /// Signalled when a node denies leading a shard, which suggests that the map is stale.
    pub(crate) maybe_stale: Notify,
    /// Signalled when the assignments name another leader than the client follows.
    pub(super) disputed: Notify,
    /// The last hint that any part of the client was given for each shard.
    pub(super) hints: Mutex<BTreeMap<ShardKey, Address>>,
    pub(crate) health: Mutex<Health>,
    /// The key order that a probe found. A restarted server may have another.
    pub(crate) probed_order: Mutex<Option<KeyOrder>>,
    /// The given addresses, then the leaders that have been seen.
    nodes: Mutex<Vec<Address>>,
}

#[derive(Default)]
pub(crate) struct Routing {
    /// The shards, each with the leader that the client follows.
    pub(crate) map: Option<Arc<ShardMap>>,
    pub(super) succession: Succession,
    /// Rises from a random number whenever `map` changes.
    changes: u64,
    /// Why no request can succeed, until the next snapshot comes.
    pub(crate) fatal: Option<Error>,
    /// Set while there is no map and every address has been found unreachable.
    pub(crate) unreachable: Option<Error>,
}

impl Routing {
    pub(crate) fn place(&self, shard: ShardKey) -> Place {
        match (&self.fatal, &self.map) {
            (Some(error), _) => Place::Failed(error.clone()),
            (None, Some(map)) => map.place(shard),
            (None, None) => Place::Unknown,
        }
    }
}

impl Router {
    pub(crate) fn new(namespace: &str, pool: Arc<Pool>) -> Self {
        let routing = Routing { changes: pool.randomness.fork().u64(..), ..Routing::default() };
        Self {
            namespace: namespace.into(),
            nodes: Mutex::new(pool.seeds.clone()),
            pool,
            routing: latest::Sender::new(routing),
            maybe_stale: Notify::new(),
            disputed: Notify::new(),
            hints: Mutex::default(),
            health: Mutex::default(),
            probed_order: Mutex::default(),
        }
    }

    pub(crate) fn current(&self) -> Option<Arc<ShardMap>> {
        self.routing.borrow().map.clone()
    }

    /// The last snapshot, with the leaders that it named.
    pub(crate) fn announced(&self) -> Option<Arc<ShardMap>> {
        self.routing.borrow().succession.announced.clone()
    }

    /// Routes by a snapshot. `continues` says that the last one came on the same call.
    pub(crate) fn install(&self, map: ShardMap, continues: bool) {
        self.remember_leaders(&map);
        lock(&self.hints).retain(|shard, _| map.leader(*shard).is_some());
        self.change(|succession| succession.announce(map, continues));
        self.routing.send_if_modified(|routing| {
            routing.unreachable = None;
            routing.fatal.take().is_some()
        });
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Succession)) {
        let mut is_disputed = false;
        self.routing.send_if_modified(|routing| {
            change(&mut routing.succession);
            is_disputed = !routing.succession.disputes().is_empty();
            let before = std::mem::replace(&mut routing.map, routing.succession.map());
            routing.changes = routing.changes.wrapping_add((before != routing.map).into());
            before != routing.map
        });
        if is_disputed {
            self.disputed.notify_one();
        }
    }

    /// The nodes that can be asked about the cluster.
    pub(crate) fn nodes(&self) -> Vec<Address> {
        lock(&self.nodes).clone()
    }

    fn remember_leaders(&self, map: &ShardMap) {
        let (mut nodes, seeds) = (lock(&self.nodes), self.pool.seeds.len());
        for leader in map.leaders() {
            if !nodes.contains(leader) {
                nodes.push(leader.clone());
            }
        }
        let excess = nodes.len().saturating_sub(seeds + REMEMBERED);
        nodes.drain(seeds..seeds + excess);
    }

    pub(crate) fn health(&self) -> Health {
        lock(&self.health).clone()
    }

    /// A number that stays the same only while the assignments neither change nor fail. No other
    /// client has it.
    pub(crate) fn epoch(&self) -> u64 {
        let failures = lock(&self.health).failures;
        self.routing.borrow().changes.wrapping_add(failures)
    }

    /// Why a shard has no known leader.
    pub(crate) fn no_leader(&self) -> Error {
        let health = self.health();
        (health.last_error.filter(|_| health.troubled_since.is_some()))
            .unwrap_or_else(|| Error::unavailable("no leader is known"))
    }

    /// Waits for a map.
    pub(crate) async fn map(&self, time_limit: Duration) -> Result<Arc<ShardMap>> {
        self.wait(time_limit, |routing| routing.map.clone().map(Ok)).await
    }

    /// Waits for a map, but not for servers that cannot be reached.
    pub(crate) async fn first_map(&self, time_limit: Duration) -> Result<Arc<ShardMap>> {
        self.wait(time_limit, |routing| {
            routing.map.clone().map(Ok).or(routing.unreachable.clone().map(Err))
        })
        .await
    }

    /// Waits until every one of `hashes` has a shard, and returns those shards.
    pub(crate) async fn owners(
        &self,
        hashes: HashRange,
        time_limit: Duration,
    ) -> Result<Vec<ShardKey>> {
        self.wait(time_limit, |routing| {
            let owners = routing.map.as_ref()?.owners(hashes);
            owners.iter().all(|shard| shard.id >= 0).then_some(Ok(owners))
        })
        .await
    }

    async fn wait<T>(
        &self,
        time_limit: Duration,
        pick: impl Fn(&Routing) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut changes = self.routing.subscribe();
        let found =
            changes.find(|routing| routing.fatal.clone().map(Err).or_else(|| pick(routing)));
        let picked = timeout(time_limit, found).await.ok().flatten();
        picked.unwrap_or_else(|| Err(Error::timeout(time_limit, Some(self.no_leader()))))
    }
}
