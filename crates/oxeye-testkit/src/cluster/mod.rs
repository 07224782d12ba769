//! A scripted cluster: several proxies that act as nodes, in front of one store.

mod nodes;
mod script;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use oxeye_proto::frame;
use oxeye_proto::hash::{HashRange, key_hash};
use oxeye_proto::messages::KeySorting;

use self::nodes::Isolation;
use self::script::{Node, Script, Shard};
use crate::proxy::Action;
use crate::raw::assignments_at;
use crate::{
    Backup, Fault, KeyOrder, Method, Network, Protocol, Proxy, Split, Store, TestServer,
    TestServerBuilder, lock,
};

/// Several nodes in front of one embedded server. The test decides who leads each shard.
///
/// Each node is a [`Proxy`], so it counts calls and takes faults. It serves the scripted
/// assignments and refuses the shards that it does not lead, as Oxia does. Nodes are numbered from
/// 0, and at first node `s % nodes` leads shard `s`. Methods panic if they are given a node or a
/// shard that does not exist.
///
/// ```
/// use oxeye_testkit::TestServer;
///
/// oxeye_testkit::simulate(0, async |network| {
///     let builder = TestServer::builder().network(&network).shards(2);
///     let mut cluster = builder.start_cluster(3).await.unwrap();
///     // Connect the code under test to `cluster.addresses()`. Then:
///     cluster.move_shard(0, 2);
///     assert_eq!(cluster.leader(0), Some(2));
/// });
/// ```
pub struct Cluster {
    nodes: Vec<Proxy>,
    server: TestServer,
    key_order: KeyOrder,
    script: Arc<Mutex<Script>>,
    /// What silences the subscriptions at a node that has lost a shard, by shard and node.
    fences: BTreeMap<(i64, usize), Fault>,
    isolated: BTreeMap<usize, Isolation>,
}

impl TestServerBuilder {
    /// Starts a scripted [`Cluster`] of `nodes` nodes, always on the embedded server.
    pub async fn start_cluster(self, nodes: usize) -> io::Result<Cluster> {
        if self.namespaces != ["default"] {
            let message = "a cluster has only the namespace default";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let key_order = self.key_order;
        let server = self.embedded().start().await?;
        let is_newer = server.protocol() == Protocol::Newer;
        let cluster = Cluster::start(server, nodes, key_order).await?;
        if is_newer {
            cluster.announce_key_order();
        }
        Ok(cluster)
    }
}

impl Cluster {
    pub(crate) async fn start(
        server: TestServer,
        count: usize,
        key_order: KeyOrder,
    ) -> io::Result<Self> {
        if count == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a cluster needs a node"));
        }
        let node = |_| Proxy::on(server.network().port("node")?, server.address());
        let nodes = (0..count).map(node).collect::<io::Result<Vec<_>>>()?;
        let state = |node: &Proxy| Node { address: node.address().into(), ..Default::default() };
        let script = Arc::new(Mutex::new(Script {
            shards: BTreeMap::new(),
            nodes: nodes.iter().map(state).collect(),
            hints: true,
            key_sorting: KeySorting::Unknown,
        }));
        for (number, node) in nodes.iter().enumerate() {
            let (screen, rewrite) = (script.clone(), script.clone());
            node.calls(Method::ALL).script(Action::Screen(Box::new(move |request| {
                lock(&screen).refusal(number, request)
            })));
            node.calls(Method::GetShardAssignments).script(Action::Rewrite(Box::new(move |_| {
                vec![frame::encode(&lock(&rewrite).assignments(number))]
            })));
        }
        let (fences, isolated) = Default::default();
        let mut cluster = Self { nodes, server, key_order, script, fences, isolated };
        cluster.adopt_shards().await;
        Ok(cluster)
    }

    /// The address of node 0.
    pub fn address(&self) -> &str {
        self.nodes[0].address()
    }

    /// The address of each node.
    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.address().to_owned()).collect()
    }

    /// The network that the cluster is on.
    pub fn network(&self) -> &Network {
        self.server.network()
    }

    /// One node.
    pub fn node(&self, node: usize) -> &Proxy {
        &self.nodes[node]
    }

    /// All nodes.
    pub fn nodes(&self) -> &[Proxy] {
        &self.nodes
    }

    /// The data: trim its history, expire its sessions or back it up.
    pub fn store(&self) -> Store<'_> {
        self.server.store()
    }

    /// An address at which every shard is served, past all nodes and their faults.
    pub fn store_address(&self) -> &str {
        self.server.address()
    }

    /// The ids of the shards, in rising order.
    pub fn shards(&self) -> Vec<i64> {
        self.script().shards.keys().copied().collect()
    }

    /// The shard that holds a key or a partition key, unless it was removed.
    pub fn shard_of(&self, key: impl AsRef<[u8]>) -> Option<i64> {
        let (hash, script) = (key_hash(key.as_ref()), self.script());
        script.shards.iter().find(|(_, shard)| shard.range.contains(hash)).map(|(id, _)| *id)
    }

    /// The key hashes that `shard` owns.
    pub fn hashes(&self, shard: i64) -> RangeInclusive<u32> {
        let range = self.shard(shard).range;
        range.min..=range.max
    }

    /// The node that leads `shard`, if one does.
    pub fn leader(&self, shard: i64) -> Option<usize> {
        self.script().shards.get(&shard)?.leader
    }

    /// Makes `node` the leader of `shard`, in a higher term, and gives the shard's sessions a full
    /// timeout. The old leader refuses further requests. Its subscriptions stay open and silent, as
    /// on a fenced node.
    pub fn move_shard(&mut self, shard: i64, node: usize) {
        assert!(node < self.nodes.len(), "the cluster has no node {node}");
        self.elect(shard, Some(node));
        self.store().0.raise_term(shard);
    }

    /// Starts an election that lasts until [`move_shard`](Self::move_shard). The shard is listed
    /// with a blank leader, and its heartbeats are told, falsely, that the session is not found.
    pub fn clear_leader(&mut self, shard: i64) {
        self.elect(shard, None);
    }

    /// Takes `shard` out of the assignments. Its subscriptions stay open and silent.
    pub fn remove_shard(&mut self, shard: i64) {
        self.fence(shard, None);
        self.publish(|script| script.shards.remove(&shard));
    }

    /// Replaces `shard` by two new ones with half of its hashes each, and gives their ids. The
    /// first stays with its leader, and the second goes to the next node.
    pub fn split(&mut self, shard: i64, kind: Split) -> [i64; 2] {
        let Shard { range, leader } = self.shard(shard);
        let children = self.store().split(shard, kind);
        self.publish(|script| {
            script.shards.remove(&shard);
            for (step, range) in <[_; 2]>::from(range.halves()).into_iter().enumerate() {
                let leader = script.candidate(leader.unwrap_or(0) + step);
                script.shards.insert(children[step], Shard { range, leader });
            }
        });
        children
    }

    /// Whether refusals name the leader, as they do at first.
    pub fn send_hints(&self, hints: bool) {
        self.script().hints = hints;
    }

    /// Names the key order in the assignments, as servers after v0.17.1 do.
    pub fn announce_key_order(&self) {
        let sorting = match self.key_order {
            KeyOrder::Hierarchical => KeySorting::Hierarchical,
            KeyOrder::Natural => KeySorting::Natural,
        };
        self.publish(|script| script.key_sorting = sorting);
    }

    /// Shuts the whole cluster down cleanly and starts it on its old data.
    pub async fn restart(&mut self) -> io::Result<()> {
        self.server.restart().await?;
        self.reopen().await;
        Ok(())
    }

    /// Crashes the whole cluster and starts it without data, with the shards it first had.
    pub async fn wipe(&mut self) -> io::Result<()> {
        self.server.wipe().await?;
        self.reopen().await;
        Ok(())
    }

    /// Crashes the whole cluster and starts it on `backup`.
    pub async fn restore(&mut self, backup: &Backup) -> io::Result<()> {
        self.server.restore(backup).await?;
        self.reopen().await;
        Ok(())
    }

    /// Stops the cluster and waits until its tasks are gone.
    pub async fn shutdown(mut self) -> io::Result<()> {
        for node in self.nodes {
            node.shutdown().await;
        }
        self.server.stop().await
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        lock(&self.script)
    }

    fn shard(&self, id: i64) -> Shard {
        let shard = self.script().shards.get(&id).cloned();
        shard.unwrap_or_else(|| panic!("the cluster has no shard {id}"))
    }

    fn elect(&mut self, id: i64, leader: Option<usize>) {
        self.fence(id, leader);
        let shard = Shard { leader, ..self.shard(id) };
        self.publish(|script| script.shards.insert(id, shard));
    }

    /// Silences a shard's subscriptions at its leader, and lets those at `successor` go on.
    fn fence(&mut self, shard: i64, successor: Option<usize>) {
        if let Some(old) = self.shard(shard).leader {
            let calls = self.nodes[old].open_calls(Method::SUBSCRIPTIONS).shard(shard);
            self.fences.insert((shard, old), calls.script(Action::Mute));
        }
        if let Some(fence) = successor.and_then(|node| self.fences.remove(&(shard, node))) {
            fence.lift();
        }
    }

    /// Changes the script, and sends the assignments of each node whose view has changed.
    fn publish<T>(&self, change: impl FnOnce(&mut Script) -> T) {
        let views = |script: &Script| -> Vec<_> {
            (0..self.nodes.len()).map(|node| script.assignments(node)).collect()
        };
        let before = views(&self.script());
        change(&mut self.script());
        let after = views(&self.script());
        for ((node, before), after) in self.nodes.iter().zip(before).zip(after) {
            if before != after {
                let snapshot = Action::Inject(vec![frame::encode(&after)]);
                node.open_calls(Method::GetShardAssignments).script(snapshot);
            }
        }
    }

    /// Nodes that start again have no connections and no old views.
    async fn reopen(&mut self) {
        for node in 0..self.nodes.len() {
            self.nodes[node].close_connections();
            self.rejoin(node);
        }
        self.adopt_shards().await;
    }

    /// Lists the shards that the store has. Those that were listed keep their leaders.
    async fn adopt_shards(&mut self) {
        let stored = assignments_at(self.network(), self.store_address()).await;
        self.publish(|script| {
            let shards = stored.into_iter().map(|(id, shard)| {
                let bounds = shard.int32_hash_range.unwrap_or_default();
                let range =
                    HashRange { min: bounds.min_hash_inclusive, max: bounds.max_hash_inclusive };
                let leader = script.shards.get(&id).and_then(|shard| shard.leader);
                (id, Shard { range, leader: leader.or_else(|| script.candidate(id as usize)) })
            });
            script.shards = shards.collect();
        });
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("addresses", &self.addresses()).finish_non_exhaustive()
    }
}
