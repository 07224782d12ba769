//! Hooks with which the test kit makes an in-memory server do what a cluster does.
//!
//! Any release may change them. A method that changes the data panics on a server with a data
//! directory, and when it is given a shard that does not exist.

mod split;

use std::io;
use std::sync::{Arc, MutexGuard};

pub use oxeye_proto::method::Method;
use tokio::time::Instant;

pub use self::split::Split;
use crate::clock::Clock;
pub use crate::features::Features;
use crate::machine::{Command, Editor};
use crate::node::{Node, Shard, Writer};
use crate::rpc::Acceptor;
pub use crate::store::FileOperation;
use crate::store::catalog::Layout;
use crate::store::{Snapshot, Transaction};
use crate::{Builder, Server, lock};

impl Builder {
    /// Makes timestamps start at `unix_ms` now, and follow tokio's clock alone.
    #[doc(hidden)]
    pub fn simulated_clock(mut self, unix_ms: u64) -> Self {
        self.settings.clock = Clock::Simulated { origin: Instant::now(), unix_ms };
        self
    }

    /// Picks what the server takes from the newer protocol.
    #[doc(hidden)]
    pub fn features(mut self, features: Features) -> Self {
        self.settings.features = features;
        self
    }

    /// Shows `intercept` each change to a data file, by the file's name, before it is made. An
    /// error takes the change's place.
    #[doc(hidden)]
    pub fn intercept_files(
        mut self,
        intercept: impl Fn(&str, FileOperation<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.interceptor = Some(Arc::new(intercept));
        self
    }
}

impl Server {
    /// The hooks of the test kit.
    #[doc(hidden)]
    pub fn control(&self) -> Control {
        Control(self.acceptor.node.clone())
    }
}

/// The hooks of one server. Each has taken effect when it returns.
#[derive(Clone)]
pub struct Control(Arc<Node>);

/// A server's data and shards at one moment.
#[derive(Clone)]
pub struct Backup {
    store: Snapshot,
    layout: Layout,
}

impl Control {
    /// The number of calls of `method` that are in progress.
    pub fn open_calls(&self, method: Method) -> usize {
        self.0.counters.open_calls(method)
    }

    /// The ids of the shards, in rising order.
    pub fn shards(&self) -> Vec<i64> {
        self.0.live().shards.keys().copied().collect()
    }

    /// The shard and the id of every session.
    pub fn sessions(&self) -> Vec<(i64, i64)> {
        self.0.live().leases.sessions().collect()
    }

    /// Ends a session as if its heartbeats had stopped, and says whether it existed.
    pub fn expire_session(&self, shard: i64, session: i64) -> bool {
        self.execute(shard, Command::EndSessions(vec![session]))
    }

    /// Deletes a shard's notification batches up to and including `through`, or all of them.
    pub fn trim_notifications(&self, shard: i64, through: Option<i64>) {
        self.execute(shard, Command::Trim(through.unwrap_or(i64::MAX)));
    }

    /// Takes an offset without storing a batch, as a cluster's checksum does, and returns it.
    pub fn append_control_entry(&self, shard: i64) -> i64 {
        let _turn = self.turn();
        let (transaction, offset) =
            self.edit(&self.shard(shard), |mut editor| Ok(editor.take_offset()));
        self.0.publish(transaction, []);
        offset
    }

    /// Raises a shard's term and gives its sessions a full timeout, as an election does. Its calls
    /// go on.
    pub fn raise_term(&self, shard: i64) {
        self.execute(shard, Command::BeginTerm);
        for session in self.sessions().into_iter().filter(|session| session.0 == shard) {
            self.0.live().leases.renew(session, Instant::now());
        }
    }

    /// A server without a listener on a copy of the current state, terms included. It never
    /// expires a session or trims a batch. Call this on a tokio runtime.
    pub fn frozen_copy(&self) -> Server {
        let Backup { store, layout } = self.backup();
        let node = Node::in_memory(self.0.settings.clone(), store.clone(), &layout);
        node.publish(Transaction::new(store), []);
        Server::passive(Acceptor::new(node))
    }

    /// Ends every call and connection as a shutdown does, and starts again on the same data. The
    /// terms rise and the sessions get a full timeout. The listener stays open.
    pub fn restart(&self) {
        let _turn = self.turn();
        self.start_from(self.backup());
    }

    /// Restarts without data, and with the shards that the server first had.
    pub fn wipe(&self) {
        self.restore(&Backup { store: Snapshot::default(), layout: self.0.settings.layout() });
    }

    /// The current data and shards.
    pub fn backup(&self) -> Backup {
        let live = self.0.live();
        let layout = live.shards.values().map(|shard| shard.placement.clone()).collect();
        Backup { store: (*live.store).clone(), layout }
    }

    /// Restarts on a backup, which must come from a server with the same key order.
    pub fn restore(&self, backup: &Backup) {
        let _turn = self.turn();
        self.start_from(backup.clone());
    }

    fn start_from(&self, Backup { store, layout }: Backup) {
        std::mem::replace(&mut self.0.live().term, self.0.stopping.child_token()).cancel();
        in_memory(self.0.begin_term(Transaction::new(store), &layout, |_| true, |_| Ok(())));
    }

    /// Keeps writers out.
    fn turn(&self) -> MutexGuard<'_, ()> {
        match &self.0.writer {
            Writer::Caller(turn) => lock(turn),
            Writer::Thread(_) => panic!("only a server in memory can be changed in this way"),
        }
    }

    fn shard(&self, id: i64) -> Arc<Shard> {
        self.0.shard(id).unwrap_or_else(|_| panic!("the server has no shard {id}"))
    }

    fn execute(&self, shard: i64, command: Command) -> bool {
        let _turn = self.turn();
        let shard = self.shard(shard);
        let (transaction, mut applied) = self.edit(&shard, |editor| editor.apply(command));
        self.0.publish(transaction, [(&*shard, &mut applied)]);
        applied.reply.is_ok()
    }

    fn edit<T>(
        &self,
        shard: &Shard,
        edit: impl FnOnce(Editor<'_>) -> io::Result<T>,
    ) -> (Transaction, T) {
        let mut transaction = Transaction::new((*self.0.snapshot()).clone());
        let editor = self.0.editor(&mut transaction, shard.keys, self.0.settings.clock.now());
        let result = in_memory(editor.and_then(edit));
        (transaction, result)
    }
}

fn in_memory<T>(result: io::Result<T>) -> T {
    result.expect("a store in memory does not fail")
}
