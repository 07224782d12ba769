//! The subscription to a namespace's shard assignments.

mod nodes;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::frame;
use oxeye_proto::messages::{ShardAssignments, ShardAssignmentsRequest};
use oxeye_proto::method::Method;
use tokio::time::Instant;

use crate::cluster::{Cluster, Router, ShardMap};
use crate::runtime::{Config, HealthMeter, KeepAlive, Metrics, Severity, lock};
use crate::stream::{Ending, Opening, Signal, Source, Updates, drive, next_message};
use crate::transport::{Address, Call, decode};
use crate::types::{Error, ErrorKind, Result, Shard, State};

/// How many calls of a node that can be reached may fail before `connect` gives it up.
const OPENING_ATTEMPTS: u32 = 3;

/// The stream from [`Client::shard_updates`](crate::Client::shard_updates). A slow reader gets the
/// newest shards only.
pub type ShardUpdates = Updates<Vec<Shard>>;

/// Keeps the router's map current. It never gives up: a namespace can be created, and a token
/// replaced, while a client waits.
pub(crate) async fn follow_assignments(router: Arc<Router>, config: Config) {
    let mut nodes = nodes::Nodes::new(router.clone(), &config);
    let meter = HealthMeter::new(&Metrics::new(&config), "assignments");
    meter.show(None, Some(&router.health()));
    let mut source = Assignments { router: router.clone(), meter, failures: BTreeMap::new() };
    let follow = drive(&router.pool, &config, &mut nodes, &mut source);
    tokio::join!(biased; follow, router.clone().settle_disputes());
}

pub(crate) fn shard_updates(cluster: &Cluster, keep_alive: KeepAlive) -> ShardUpdates {
    let mut routing = cluster.router.routing.subscribe();
    Updates::spawn(&cluster.tasks, keep_alive, |queue| async move {
        loop {
            let (map, fatal) = {
                let routing = routing.borrow_and_update();
                (routing.map.clone(), routing.fatal.clone())
            };
            if let Some(error) = fatal {
                return error;
            }
            if let Some(map) = map {
                queue.push(|waiting| *waiting = [map.to_public()].into());
            }
            if routing.changed().await.is_none() {
                return Error::closed();
            }
        }
    })
}

struct Assignments {
    router: Arc<Router>,
    meter: HealthMeter,
    /// How often each address has failed while there was no map.
    failures: BTreeMap<String, u32>,
}

fn request(router: &Router) -> Bytes {
    frame::encode(&ShardAssignmentsRequest { namespace: router.namespace.clone() })
}

/// The map in a message from the node at `source`.
fn parse(router: &Router, source: &Address, message: Bytes) -> Result<ShardMap> {
    let message: ShardAssignments = decode(message)?;
    let namespace = message.namespaces.get(&router.namespace).ok_or_else(|| not_found(router))?;
    ShardMap::new(namespace, |leader| router.pool.leader(leader, Some(source)))
}

fn not_found(router: &Router) -> Error {
    let name = &router.namespace;
    Error::new(ErrorKind::NamespaceNotFound, format_args!("the namespace {name:?} does not exist"))
}

impl Assignments {
    /// Each message is a whole snapshot. The one before it routes until it comes.
    async fn install(&mut self, source: &Address, message: Bytes, continues: bool) -> Result<()> {
        let map = parse(&self.router, source, message)?;
        if !continues && self.router.is_from_before_a_split(&map).await {
            return Err(Error::unavailable("the node's assignments are from before a split"));
        }
        self.report(Signal::Confirmed { offset: None });
        self.router.install(map, continues);
        Ok(())
    }

    fn on_trouble(&mut self, error: &Error) {
        *lock(&self.router.probed_order) = None;
        // One node's word on the namespace is not enough. `Nodes` asks the others.
        if self.router.current().is_some() || error.kind() == ErrorKind::NamespaceNotFound {
            return;
        }
        // A refusal with a reason, such as "not initialized", comes from a server that is starting,
        // and a call that has reached its age is routine. The request timeout bounds both.
        let counts = error.refusal().is_none() && error.kind() != ErrorKind::Timeout;
        if let Some(address) = error.address().filter(|_| counts) {
            let weight = if error.is_transient() { 1 } else { OPENING_ATTEMPTS };
            let failures = self.failures.entry(address.into()).or_default();
            *failures = failures.saturating_add(weight);
        }
        let pool = &self.router.pool;
        let has_failed = |seed: &Address| {
            let failures = self.failures.get(&*seed.target);
            failures.is_some_and(|&failures| failures >= OPENING_ATTEMPTS || pool.is_down(seed))
        };
        let failure = Some(error.clone()).filter(|_| pool.seeds.iter().all(has_failed));
        self.router.routing.send_modify(|routing| {
            routing.fatal = failure.clone().filter(|error| !error.is_transient());
            let missing =
                routing.unreachable.take().filter(|it| it.kind() == ErrorKind::NamespaceNotFound);
            routing.unreachable = missing.or(failure.filter(|_| counts));
        });
    }
}

/// Nothing keeps the shards current from here on, which their health must show.
impl Drop for Assignments {
    fn drop(&mut self) {
        if let Some(failure) = self.router.pool.failure() {
            let mut health = lock(&self.router.health);
            health.apply(&Signal::Trouble(failure), Instant::now());
            health.state = State::Unhealthy;
        }
    }
}

impl Source for Assignments {
    const METHOD: Method = Method::GetShardAssignments;

    fn shard(&self) -> Option<i64> {
        None
    }

    async fn prepare(&mut self, _: &Address) -> Result<Opening> {
        Ok(Opening { request: request(&self.router), prompt: true })
    }

    async fn follow(
        &mut self,
        address: &Address,
        mut call: Call,
        mut first: Option<Bytes>,
    ) -> Ending {
        loop {
            let (message, continues) = match first.take() {
                Some(message) => (Ok(message), false),
                None => (next_message(&mut call).await, true),
            };
            if let Err(error) = async { self.install(address, message?, continues).await }.await {
                return error.into();
            }
        }
    }

    fn report(&mut self, signal: Signal) {
        lock(&self.router.health).apply(&signal, Instant::now());
        self.meter.show(None, Some(&self.router.health()));
        if let Signal::Trouble(error) = &signal {
            self.on_trouble(error);
        }
    }

    fn severity(&self, _: &Error) -> Severity {
        Severity::Transient
    }
}
