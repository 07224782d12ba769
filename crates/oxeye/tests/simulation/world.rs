//! One run: a cluster, a storm of faults and then calm, and what a workload may know of them.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use oxeye::{Client, ClientBuilder, Error, ErrorKind};
use oxeye_testkit::internal::proto::hash::key_hash;
use oxeye_testkit::{Cluster, KeyOrder, Method, Network, Protocol, TestServer};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::faults::{self, Fault};

/// How long after the storm everything must work again.
const RECOVERY: Duration = Duration::from_secs(30);
/// The same, if all that a client has to find is muted calls.
const RECOVERY_FROM_MUTES: Duration = Duration::from_secs(10);
pub(crate) const REQUEST_TIMEOUTS: [u64; 3] = [2, 10, 30];

type Lives = Vec<RangeInclusive<Duration>>;

pub(crate) struct World {
    network: Network,
    addresses: Vec<String>,
    /// How many of the addresses each client is given.
    pub(crate) given_addresses: usize,
    /// What the storm draws from.
    pub(crate) faults: Vec<Fault>,
    pub(crate) protocol: Protocol,
    pub(crate) key_order: KeyOrder,
    cluster: Mutex<Cluster>,
    start: Instant,
    rng: RefCell<Rng>,
    calm: CancellationToken,
    calm_at: Cell<Option<Instant>>,
    upheavals: RefCell<Vec<Upheaval>>,
    /// Each fault that has struck, with its time.
    pub(crate) strikes: RefCell<Vec<(Duration, Fault)>>,
    /// Every shard there has been, by id and hashes, with the times at which it was there. After a
    /// wipe, an id can come back with other hashes.
    shards: RefCell<BTreeMap<(i64, u32, u32), Lives>>,
    /// Kept until the end, so that only `close` can have ended their tasks and calls.
    clients: RefCell<Vec<Client>>,
    report: RefCell<Report>,
    verbose: bool,
}

/// A fault that changed the store or its leaders, and so may excuse something.
#[derive(Clone, Debug)]
pub(crate) struct Upheaval {
    pub(crate) at: Duration,
    /// When it was over. Most take no time.
    pub(crate) until: Duration,
    pub(crate) hashes: RangeInclusive<u32>,
    pub(crate) kind: Change,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Change {
    /// The batches up to this offset were deleted.
    Trim {
        through: i64,
    },
    /// A control entry with no batch stored below it. Nothing tells it from a trimmed batch.
    BareHole {
        through: i64,
    },
    BusySplit,
    IdleSplit,
    Election,
    /// Sessions were ended before their timeout.
    EarlyExpiry,
    /// A leader was cut off while clients may have had no way to learn of its successor. Its old
    /// state then looks exactly like a restored backup.
    HiddenSuccessor,
    /// Internal keys were refused or hidden.
    KeysWithheld,
    /// A wipe or a restore: what was written from `since` on is gone.
    Erase {
        since: Duration,
    },
}

impl Change {
    /// Whether a client may see a shard's offsets fall.
    pub(crate) fn rewinds(self) -> bool {
        matches!(self, Self::IdleSplit | Self::Erase { .. } | Self::HiddenSuccessor)
    }
}

/// What happened in one run, or in many.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Report {
    trace: Vec<String>,
    counts: BTreeMap<&'static str, usize>,
    slowest_recovery: Duration,
}

impl World {
    /// Runs `workload` beside a storm drawn from `faults`. Then closes its clients and checks that
    /// they leave no call, connection or task behind.
    pub(crate) fn run(
        seed: u64,
        faults: &[Fault],
        verbose: bool,
        workload: &impl AsyncFn(&World),
    ) -> Report {
        oxeye_testkit::simulate(seed, async |network| {
            let world = Self::new(seed, faults, network, verbose).await;
            let _logs = verbose.then(|| world.print_logs());
            let tasks = alive_tasks().await;
            let storm = async {
                faults::storm(&world).await;
                world.note("calm");
                world.calm_at.set(Some(Instant::now()));
                world.calm.cancel();
            };
            futures_util::future::join(storm, workload(&world)).await;
            world.finish(tasks).await
        })
    }

    async fn new(seed: u64, faults: &[Fault], network: Network, verbose: bool) -> Self {
        let (mut rng, start) = (Rng::with_seed(seed), Instant::now());
        let order = if rng.bool() { KeyOrder::Hierarchical } else { KeyOrder::Natural };
        let builder = TestServer::builder().network(&network).shards(rng.u32(1..=3));
        let protocol = rng.choice([Protocol::V0_17_1, Protocol::V0_17_1, Protocol::Newer]).unwrap();
        let mut builder = builder.key_order(order).protocol(protocol);
        if protocol == Protocol::Newer && rng.bool() {
            builder = builder.confirm_resumed_calls();
        }
        let cluster = builder.start_cluster(3).await.unwrap();
        cluster.send_hints(rng.u8(..4) > 0);
        for node in cluster.nodes() {
            let latency = Duration::from_millis(rng.choice([0, 1, 5, 20]).unwrap());
            node.calls(Method::ALL).delay(latency);
            node.calls(Method::ALL).delay_requests(latency);
        }
        Self {
            network,
            addresses: cluster.addresses(),
            given_addresses: rng.choice([1, 2, 3, 3]).unwrap(),
            faults: faults::draw(&mut rng, faults),
            protocol,
            key_order: order,
            cluster: Mutex::new(cluster),
            start,
            rng: RefCell::new(rng),
            calm: CancellationToken::new(),
            calm_at: Cell::default(),
            upheavals: RefCell::default(),
            strikes: RefCell::default(),
            shards: RefCell::default(),
            clients: RefCell::default(),
            report: RefCell::default(),
            verbose,
        }
    }

    async fn finish(self, tasks_before: usize) -> Report {
        let (cluster, clients) = (self.cluster.into_inner(), self.clients.into_inner());
        for client in &clients {
            client.close().await;
        }
        assert_eq!(alive_tasks().await, tasks_before, "tasks are left after close");
        let mut report = self.report.into_inner();
        for node in cluster.nodes() {
            let open = node.open_calls(Method::ALL).log();
            assert!(open.is_empty(), "calls are left after close: {open:#?}");
            assert_eq!(node.open_connections(), 0, "connections are left after close");
            *report.counts.entry("calls").or_default() += node.calls(Method::ALL).count();
            report.trace.push(format!("{} calls", node.calls(Method::ALL).count()));
        }
        report
    }

    /// The simulated time since the start.
    pub(crate) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// A generator of its own for one actor.
    pub(crate) fn rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }

    /// Adds a line to the trace.
    pub(crate) fn note(&self, line: impl Display) {
        if self.verbose {
            let line = format!("{:8.3} {line}", self.now().as_secs_f64());
            println!("{line}");
            self.report.borrow_mut().trace.push(line);
        }
    }

    /// Counts something for the summary.
    pub(crate) fn count(&self, what: &'static str) {
        *self.report.borrow_mut().counts.entry(what).or_default() += 1;
    }

    pub(crate) async fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().await
    }

    pub(crate) fn upheavals(&self) -> Ref<'_, [Upheaval]> {
        Ref::map(self.upheavals.borrow(), Vec::as_slice)
    }

    pub(crate) fn record(&self, kind: Change, hashes: RangeInclusive<u32>) {
        let at = self.now();
        self.upheavals.borrow_mut().push(Upheaval { at, until: at, hashes, kind });
    }

    /// Records a change that lasts until [`end`](Self::end) is called for its kind.
    pub(crate) fn begin(&self, kind: Change, hashes: RangeInclusive<u32>) {
        let (at, until) = (self.now(), Duration::MAX);
        self.upheavals.borrow_mut().push(Upheaval { at, until, hashes, kind });
    }

    pub(crate) fn end(&self, kind: Change) {
        for upheaval in self.upheavals.borrow_mut().iter_mut().filter(|it| it.kind == kind) {
            upheaval.until = upheaval.until.min(self.now());
        }
    }

    pub(crate) fn record_shards(&self, cluster: &Cluster) {
        let shards = cluster.shards().into_iter().map(|id| (id, cluster.hashes(id).into_inner()));
        let present: BTreeSet<_> = shards.map(|(id, (min, max))| (id, min, max)).collect();
        let (mut known, now) = (self.shards.borrow_mut(), self.now());
        for shard in &present {
            known.entry(*shard).or_default();
        }
        for (shard, lives) in known.iter_mut() {
            match (
                lives.last_mut().filter(|it| *it.end() == Duration::MAX),
                present.contains(shard),
            ) {
                (Some(life), false) => *life = *life.start()..=now,
                (None, true) => lives.push(now..=Duration::MAX),
                _ => {}
            }
        }
    }

    /// Whether a shard with this id has ever held one of `hashes`.
    pub(crate) fn shard_overlaps(&self, shard: i64, hashes: &RangeInclusive<u32>) -> bool {
        let shards = self.shards.borrow();
        shards
            .keys()
            .any(|&(id, min, max)| id == shard && min <= *hashes.end() && *hashes.start() <= max)
    }

    /// Whether the shard that had this id at the time `at`, or else the next to have it, held `key`.
    pub(crate) fn shard_held(&self, shard: i64, key: &str, at: Duration) -> bool {
        let shards = self.shards.borrow();
        let lives = shards.iter().filter(|((id, ..), _)| *id == shard).flat_map(|(it, lives)| {
            lives.iter().filter(|life| *life.end() >= at).map(|life| (*life.start(), it.1..=it.2))
        });
        let first = lives.min_by_key(|(start, _)| *start);
        first.is_some_and(|(_, hashes)| hashes.contains(&key_hash(key.as_bytes())))
    }

    /// Whether a shard with this id, and not with this lowest hash, was there until `recently`.
    pub(crate) fn was_anothers(&self, shard: i64, min: u32, recently: Duration) -> bool {
        let is_recent =
            |life: &RangeInclusive<_>| *life.end() >= self.now().saturating_sub(recently);
        let shards = self.shards.borrow();
        shards.iter().any(|(it, lives)| it.0 == shard && it.1 != min && lives.iter().any(is_recent))
    }

    /// Whether some shard has held one of two keys and not the other.
    pub(crate) fn has_parted(&self, one: &str, other: &str) -> bool {
        let [one, other] = [one, other].map(|key| key_hash(key.as_bytes()));
        let shards = self.shards.borrow();
        let mut hashes = shards.keys().map(|&(_, min, max)| min..=max);
        hashes.any(|hashes| hashes.contains(&one) != hashes.contains(&other))
    }

    /// Checks that a fault explains a failed attempt or a loss.
    pub(crate) fn check_failure(&self, error: &Error) {
        use ErrorKind::{
            LockLost, OutcomeUnknown, SessionLost, ShardNotFound, Timeout, Unavailable,
        };
        self.note(format_args!("{error:?}"));
        let has_been =
            |is_cause: fn(Change) -> bool| self.upheavals().iter().any(|it| is_cause(it.kind));
        let has_cause = match error.kind() {
            // The claim was found missing.
            LockLost if error.cause().is_none() => {
                has_been(|kind| matches!(kind, Change::Erase { .. } | Change::EarlyExpiry))
            }
            ShardNotFound => has_been(|kind| matches!(kind, Change::BusySplit | Change::IdleSplit)),
            LockLost | SessionLost | OutcomeUnknown | Timeout | Unavailable => {
                self.strikes.borrow().iter().any(|(_, fault)| !fault.is_harmless())
            }
            _ => false,
        };
        assert!(has_cause, "no fault explains {error:?}");
    }

    pub(crate) fn is_calm(&self) -> bool {
        self.calm.is_cancelled()
    }

    /// Waits until the storm is over.
    pub(crate) async fn calm(&self) {
        self.calm.cancelled().await;
    }

    /// Sleeps for up to `millis`, mostly much less, and says whether the storm still goes on.
    pub(crate) async fn pause(&self, rng: &mut Rng, millis: u64) -> bool {
        let longest = rng.u64(..=millis);
        self.calm.run_until_cancelled(sleep(Duration::from_millis(rng.u64(..=longest)))).await;
        !self.is_calm()
    }

    /// Waits for the calm and then for `recovery`, which must end within [`RECOVERY`] of it.
    pub(crate) async fn recover<T>(&self, what: &str, recovery: impl Future<Output = T>) -> T {
        let outcome = self.after_calm(RECOVERY, what, recovery).await;
        let slowest = &mut self.report.borrow_mut().slowest_recovery;
        *slowest = self.calm_at.get().unwrap().elapsed().max(*slowest);
        outcome
    }

    /// The same for what needs nothing but subscriptions, which find a muted call sooner.
    pub(crate) async fn recover_delivery<T>(&self, recovery: impl Future<Output = T>) -> T {
        let limit = if faults::only_mute(&self.faults) { RECOVERY_FROM_MUTES } else { RECOVERY };
        self.recover("delivery", self.after_calm(limit, "delivery", recovery)).await
    }

    /// The same for what needs requests. One that went into a muted call has to time out first,
    /// since a write may not be sent twice.
    pub(crate) async fn recover_requests<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let longest = Duration::from_secs(REQUEST_TIMEOUTS[2]);
        self.calm().await;
        let has_struck = |fault| self.strikes.borrow().iter().any(|(_, it)| *it == fault);
        // Health checks find a muted connection, but after a GOAWAY it takes none.
        let is_unchecked = has_struck(Fault::MuteConnections) && has_struck(Fault::GoAway);
        match has_struck(Fault::Mute) || is_unchecked {
            true => self.after_calm(RECOVERY + longest, what, work).await,
            false => self.recover(what, work).await,
        }
    }

    async fn after_calm<T>(&self, limit: Duration, what: &str, work: impl Future<Output = T>) -> T {
        self.calm().await;
        let outcome = timeout_at(self.calm_at.get().unwrap() + limit, work).await;
        if outcome.is_err() {
            for (node, proxy) in self.cluster().await.nodes().iter().enumerate() {
                for call in proxy.open_calls(Method::ALL).log() {
                    self.note(format_args!("open at node {node}: {call:?}"));
                }
            }
        }
        outcome.unwrap_or_else(|_| panic!("{limit:?} after the storm, still waiting for {what}"))
    }

    /// Options for a client of the cluster, drawn at random.
    pub(crate) fn builder(&self) -> ClientBuilder {
        let mut rng = self.rng();
        let mut addresses = self.addresses.clone();
        rng.shuffle(&mut addresses);
        let max_age = Duration::from_secs(rng.choice([4, 20, 600, 600]).unwrap());
        let mut builder = Client::builder(addresses[..self.given_addresses].join(","))
            .connector(self.network.connector())
            .random_seed(rng.u64(..))
            .lazy()
            .subscription_max_age(max_age)
            .request_timeout(Duration::from_secs(rng.choice(REQUEST_TIMEOUTS).unwrap()))
            .subscription_buffer_bytes(rng.choice([1, 1000, 4 << 20]).unwrap())
            .max_batch_operations(rng.choice([1, 3, 1000]).unwrap())
            .write_batches_in_flight(rng.choice([1, 4]).unwrap());
        if self.faults.iter().any(|fault| fault.withholds_keys()) {
            builder = builder.key_order(match self.key_order {
                KeyOrder::Natural => oxeye::KeyOrder::Natural,
                _ => oxeye::KeyOrder::Hierarchical,
            });
        }
        // Without checks only its age ends a muted call, so that has to fit into the recovery.
        if max_age < RECOVERY_FROM_MUTES && rng.u8(..2) == 0 {
            builder.disable_liveness_checks()
        } else {
            builder
        }
    }

    /// Sends a client's connections over a link that is gone for good once `cut` is cancelled.
    pub(crate) fn over_link(
        &self,
        builder: ClientBuilder,
        cut: &CancellationToken,
    ) -> ClientBuilder {
        let (network, cut) = (self.network.clone(), cut.clone());
        builder.connector(move |address| {
            let (network, cut) = (network.clone(), cut.clone());
            async move {
                if cut.is_cancelled() {
                    return Err(std::io::ErrorKind::NetworkUnreachable.into());
                }
                let mut node = network.connect(&address).await?;
                let (near, mut far) = tokio::io::duplex(64 << 10);
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        () = cut.cancelled() => {}
                        _ = tokio::io::copy_bidirectional(&mut far, &mut node) => {}
                    }
                });
                Ok(near)
            }
        })
    }

    /// A client that the world closes at the end.
    pub(crate) async fn connect(&self, builder: ClientBuilder) -> Client {
        let client = builder.connect().await.unwrap();
        self.clients.borrow_mut().push(client.clone());
        client
    }

    /// A client with options drawn at random.
    pub(crate) async fn client(&self) -> Client {
        self.connect(self.builder()).await
    }

    /// A client of the store itself, past the nodes and their faults.
    pub(crate) async fn inspector(&self) -> Client {
        let builder = Client::builder(self.cluster().await.store_address());
        self.connect(builder.connector(self.network.connector()).random_seed(0)).await
    }

    /// Puts the client's own logs among the trace.
    fn print_logs(&self) -> tracing::subscriber::DefaultGuard {
        use tracing_subscriber::fmt::{format::Writer, time::FormatTime};
        use tracing_subscriber::prelude::*;

        struct Since(Instant);
        impl FormatTime for Since {
            fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
                write!(writer, "{:8.3}    ", self.0.elapsed().as_secs_f64())
            }
        }
        let ours = tracing_subscriber::filter::Targets::new()
            .with_target("oxeye::", tracing::Level::TRACE);
        let lines =
            tracing_subscriber::fmt::layer().with_timer(Since(self.start)).with_test_writer();
        tracing_subscriber::registry().with(lines).with(ours).set_default()
    }
}

/// The number of tasks, once those that are ending have ended.
async fn alive_tasks() -> usize {
    sleep(Duration::from_millis(1)).await;
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

impl Report {
    pub(crate) fn add(&mut self, run: Self) {
        for (what, count) in run.counts {
            *self.counts.entry(what).or_default() += count;
        }
        self.slowest_recovery = self.slowest_recovery.max(run.slowest_recovery);
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.counts.iter().try_for_each(|(what, count)| write!(f, "{count} {what}, "))?;
        write!(f, "slowest recovery {:.1?}", self.slowest_recovery)
    }
}
