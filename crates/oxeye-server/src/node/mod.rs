//! The running node: its current state, and everyone who waits for that to change.

mod commit;
mod durable;
mod leases;
mod readers;
mod shard;
mod timers;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use oxeye_proto::order::KeyOrder;
use oxeye_proto::refusal::{Reason, Refusal};
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;

pub(crate) use self::commit::{Chain, Receipt, Writer};
use self::leases::Leases;
pub(crate) use self::shard::Shard;
pub(crate) use self::timers::{expire_sessions, trim_notifications, watch_disk};
use crate::budget::Budget;
use crate::clock::Clock;
use crate::counters::Counters;
use crate::features::Features;
use crate::health::{Health, Trouble};
use crate::machine::{Command, Editor, Keyspace, View};
use crate::store::catalog::{Catalog, Layout, Namespace};
use crate::store::{Snapshot, Transaction, is_damage};
use crate::{limits, lock};

/// The options that the node itself needs.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) namespaces: Vec<Namespace>,
    pub(crate) request_memory: usize,
    pub(crate) order: KeyOrder,
    pub(crate) notifications: bool,
    pub(crate) retention: Duration,
    pub(crate) clock: Clock,
    pub(crate) features: Features,
}

impl Settings {
    /// The shards of a new store.
    pub(crate) fn layout(&self) -> Layout {
        Catalog::default().add(&self.namespaces).expect("the builder has checked them")
    }
}

pub(crate) struct Node {
    pub(crate) settings: Settings,
    pub(crate) counters: Counters,
    pub(crate) health: Health,
    pub(crate) budget: Arc<Budget>,
    /// Cancelled when the server stops.
    pub(crate) stopping: CancellationToken,
    /// Every task of the server.
    pub(crate) tasks: TaskTracker,
    /// Signalled when shards come or go.
    pub(crate) layout_changed: Notify,
    /// Signalled after each checkpoint, and after work on the tables that failed.
    pub(crate) checkpointed: Notify,
    pub(crate) writer: Writer,
    /// How many steps the thread that commits has made. It makes one every few seconds.
    steps: AtomicU64,
    /// Signalled when a lease may end sooner than any did before.
    lease_granted: Notify,
    write_room: Arc<Semaphore>,
    readers: readers::Readers,
    live: Mutex<Live>,
}

/// What changes. Readers see a commit's data and its effects together or not at all.
pub(crate) struct Live {
    pub(crate) store: Arc<Snapshot>,
    pub(crate) shards: BTreeMap<i64, Arc<Shard>>,
    pub(crate) leases: Leases,
    /// Ends the connections and calls of the current term.
    pub(crate) term: CancellationToken,
}

impl Node {
    /// A node without shards. [`Self::begin_term`] opens them.
    fn new(settings: Settings, writer: Writer) -> Self {
        let stopping = CancellationToken::new();
        let (store, shards, leases) = Default::default();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            budget: Arc::new(Budget::new(settings.request_memory)),
            settings,
            health: Health::default(),
            counters: Counters::default(),
            live: Mutex::new(Live { store, shards, leases, term: stopping.child_token() }),
            stopping,
            tasks: TaskTracker::new(),
            layout_changed: Notify::new(),
            checkpointed: Notify::new(),
            readers: readers::Readers::new(cores),
            writer,
            steps: AtomicU64::new(0),
            lease_granted: Notify::new(),
            write_room: Arc::new(Semaphore::new(limits::QUEUED_WRITE_BYTES)),
        }
    }

    /// A node that keeps everything in memory, starting from `store`.
    pub(crate) fn in_memory(settings: Settings, store: Snapshot, layout: &Layout) -> Arc<Self> {
        let node = Self::new(settings, Writer::Caller(Mutex::default()));
        let begun = node.begin_term(Transaction::new(store), layout, |_| false, |_| Ok(()));
        begun.expect("a store in memory does not fail");
        Arc::new(node)
    }

    /// Tells every task and thread to end.
    pub(crate) fn stop(&self) {
        self.stopping.cancel();
        if let Writer::Thread(inputs) = &self.writer {
            // The thread may have ended already.
            let _ = inputs.send(durable::Input::Wake);
        }
    }

    pub(crate) fn live(&self) -> MutexGuard<'_, Live> {
        lock(&self.live)
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.live().store.clone()
    }

    pub(crate) fn shard(&self, id: i64) -> Result<Arc<Shard>, Status> {
        self.live().shards.get(&id).cloned().ok_or_else(|| not_leader(id))
    }

    pub(crate) fn keys(&self, shard: u16) -> Keyspace {
        Keyspace { shard, order: self.settings.order }
    }

    pub(crate) fn editor<'a>(
        &self,
        transaction: &'a mut Transaction,
        keys: Keyspace,
        now: u64,
    ) -> io::Result<Editor<'a>> {
        Editor::new(transaction, keys, self.settings.notifications, self.settings.features, now)
    }

    /// Serves the shards of `layout` from `transaction`, in place of those that `retires` picks. Their
    /// terms rise, and their sessions get a full timeout. `persist` makes the new terms durable.
    pub(crate) fn begin_term(
        &self,
        mut transaction: Transaction,
        layout: &Layout,
        retires: impl Fn(i64) -> bool,
        persist: impl FnOnce(&Transaction) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut sessions = Vec::new();
        for placement in layout {
            let (keys, now) = (self.keys(placement.id), self.settings.clock.now());
            self.editor(&mut transaction, keys, now)?.apply(Command::BeginTerm)?;
            sessions.push(View { store: transaction.state(), keys }.sessions()?);
        }
        persist(&transaction)?;
        let (mut live, now) = (self.live(), tokio::time::Instant::now());
        live.store = Arc::new(transaction.into_state());
        for (_, shard) in live.shards.extract_if(.., |&id, _| retires(id)) {
            shard.closed.cancel();
        }
        let retired: Vec<_> = live.leases.sessions().filter(|&(shard, _)| retires(shard)).collect();
        for session in retired {
            live.leases.revoke(session);
        }
        for (placement, sessions) in layout.iter().zip(sessions) {
            let id = placement.id;
            let shard = Shard::new(self.keys(id), placement.clone(), live.term.child_token());
            live.shards.insert(id.into(), Arc::new(shard));
            for (session, timeout_ms) in sessions {
                live.leases.grant((id.into(), session), timeout_ms, now);
            }
        }
        self.lease_granted.notify_one();
        self.layout_changed.notify_waiters();
        Ok(())
    }

    /// Runs `read` on a shard's state in `store`, away from the async threads if it can block.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        store: Arc<Snapshot>,
        keys: Keyspace,
        read: impl FnOnce(View<'_>) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let blocks = store.has_table();
        let run = move || read(View { store: &store, keys });
        let result = if blocks { self.readers.run(&self.tasks, run).await } else { run() };
        result.map_err(|error| self.failed("the read failed", &error))
    }

    /// The status for an error of the store. Damage also ends the server's health.
    fn failed(&self, what: &str, error: &io::Error) -> Status {
        if !is_damage(error) {
            return Status::unknown(format!("{what}: {error}"));
        }
        self.health.set(Some(Trouble::Damaged(error.to_string())));
        Status::data_loss(format!("{what}: {error}"))
    }
}

fn not_leader(shard: i64) -> Status {
    Refusal::from(Reason::NotLeader).into_status(format!("shard {shard} is not served here"))
}

/// What a call ends with when its shard closes under it.
pub(crate) fn closing() -> Status {
    Refusal::from(Reason::ResourceUnavailable).into_status("the shard is closing")
}
