//! A session as its users see it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::clock::Clock;
use super::own_records::OwnRecords;
use super::ownership::Ownership;
use super::suspend;
use crate::cluster::{Cluster, ShardKey};
use crate::runtime::{Tasks, lock};
use crate::types::{Error, ErrorKind, Result, impl_debug};

/// The session that owns a client's ephemeral records on one shard, from
/// [`Client::session`](crate::Client::session).
///
/// The client renews it until it closes or the session is lost; this handle only observes. Loss is
/// announced by the client's own clock, before the server can give the records' keys away.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let server = oxeye_server::Server::in_memory().await?;
/// # let client = oxeye::Client::connect(server.address().to_string()).await?;
/// let session = client.session("/workers/1").await?;
/// client.put("/workers/1", "up").ephemeral_in(&session).await?;
/// assert!(!session.is_lost());
///
/// client.close().await;
/// println!("gone: {}", session.lost().await);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Session(pub(super) Arc<State>);

pub(super) struct State {
    cluster: Weak<Cluster>,
    pub(super) shard: ShardKey,
    id: i64,
    pub(super) clock: latest::Sender<Clock>,
    /// Asks for a heartbeat now.
    pub(super) hurry: Notify,
    /// Why the last heartbeat failed, if it did.
    pub(super) trouble: Mutex<Option<Error>>,
    pub(super) ownership: Mutex<Ownership>,
    pub(super) own_records: Mutex<OwnRecords>,
    /// Signalled when the session is found again after a restart, a move or a split.
    pub(super) recoveries: latest::Sender<()>,
    /// Why it has ended.
    cause: latest::Sender<Option<Error>>,
    tasks: Tasks,
}

impl Session {
    pub(super) fn new(cluster: &Arc<Cluster>, shard: ShardKey, id: i64, sent: Instant) -> Self {
        Self(Arc::new(State {
            cluster: Arc::downgrade(cluster),
            shard,
            id,
            clock: latest::Sender::new(Clock::new(cluster.config.session_timeout, sent)),
            hurry: Notify::new(),
            trouble: Mutex::default(),
            ownership: Mutex::default(),
            own_records: Mutex::default(),
            recoveries: latest::Sender::default(),
            cause: latest::Sender::default(),
            tasks: cluster.tasks.clone(),
        }))
    }

    /// The id, as in [`Version::session_id`](crate::Version::session_id). Ids repeat across shards.
    pub fn id(&self) -> i64 {
        self.0.id
    }

    /// The shard on which the session was started. After a split it lives on in the children.
    pub fn shard(&self) -> i64 {
        self.0.shard.id
    }

    /// Whether the session has ended, or may have. This reads the clock, so it is right even just
    /// after the process was paused or the machine suspended. Once true, it stays true.
    pub fn is_lost(&self) -> bool {
        if !self.is_known_lost() && suspend::now() >= self.0.clock.borrow().deadline() {
            let late = Error::new(ErrorKind::SessionLost, "the session was not renewed in time");
            let trouble = lock(&self.0.trouble).take();
            self.lose(trouble.into_iter().fold(late, Error::because));
        }
        self.is_known_lost()
    }

    /// Waits until the session has ended, or may have, and says why.
    pub async fn lost(&self) -> Error {
        let cause = self.0.cause.subscribe().find(Option::clone).await;
        cause.unwrap_or_else(|| self.0.tasks.closed_error())
    }

    /// Holds the session to the stricter rule that locks need, for as long as the lease lives.
    ///
    /// A leader that is cut off from its peers goes on answering heartbeats while its successor
    /// expires the session. Under a lease a heartbeat therefore counts only together with a write
    /// that commits, which costs one empty write per heartbeat.
    pub async fn lease(&self) -> Result<Lease> {
        self.0.clock.send_modify(|clock| clock.wanted += 1);
        let mut lease = Lease { session: self.clone(), granted: false, ended: false.into() };
        let mut renewals = self.0.clock.subscribe();
        while !self.is_lost() {
            lease.granted = self.0.clock.send_if_modified(|clock| {
                let grant = clock.can_grant(suspend::now());
                clock.granted += usize::from(grant);
                grant
            });
            if lease.granted {
                return Ok(lease);
            }
            self.0.hurry.notify_one();
            tokio::select! {
                biased;
                _ = self.lost() => {}
                _ = renewals.changed() => {}
            }
        }
        Err(self.lost().await)
    }

    /// How long it is alive for sure, without a further heartbeat.
    pub(crate) fn time_left(&self) -> Duration {
        let deadline = self.0.clock.borrow().deadline();
        if self.is_lost() { Duration::ZERO } else { deadline - suspend::now() }
    }

    pub(crate) fn lose(&self, cause: Error) {
        self.0.cause.set(cause.on_shard(self.shard()));
    }

    /// Whether a loss has been noticed. It wakes nobody, so it may be asked under a lock.
    pub(crate) fn is_known_lost(&self) -> bool {
        self.0.tasks.check_process().is_err() || self.0.cause.borrow().is_some()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Changes whenever the session has come through something in which a server can lose writes.
    pub(crate) fn recoveries(&self) -> latest::Receiver<()> {
        self.0.recoveries.subscribe()
    }

    /// Whether `shard` is the session's own or descends from it. Children have higher ids.
    pub(super) fn covers(&self, shard: ShardKey) -> bool {
        let own = self.0.shard;
        shard == own
            || (shard.id > own.id && own.hashes.intersection(shard.hashes) == Some(shard.hashes))
    }

    /// Whether a put of this client on `shard` may name the session.
    pub(crate) fn check_usable(&self, cluster: &Arc<Cluster>, shard: ShardKey) -> Result<()> {
        if self.is_lost() {
            return Err(Error::new(ErrorKind::SessionLost, "the session has ended"));
        }
        let overlaps = self.0.shard.hashes.intersection(shard.hashes).is_some();
        if self.0.cluster.as_ptr() != Arc::as_ptr(cluster) || !overlaps {
            return Err(Error::invalid("the session belongs to another shard or another client"));
        }
        // They are from before a split, or the namespace was set up anew. The keeper finds out.
        if !self.covers(shard) {
            return Err(Error::unavailable("the session's shard is not in the assignments"));
        }
        Ok(())
    }
}

impl_debug!(Session, it => id: it.id(), shard: it.shard());

/// While this lives, its session's loss is announced in time even if the leader is cut off from
/// its peers. See [`Session::lease`].
#[derive(Debug)]
#[must_use = "a lease ends when it is dropped"]
pub struct Lease {
    session: Session,
    granted: bool,
    ended: AtomicBool,
}

impl Lease {
    /// Ends the lease, as dropping it does. It may be called again.
    pub fn close(&self) {
        if !self.ended.swap(true, Relaxed) {
            // Ending the stricter rule must not hide a loss under it.
            self.session.is_lost();
            self.session.0.clock.send_modify(|clock| {
                clock.wanted -= 1;
                clock.granted -= usize::from(self.granted);
            });
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.close();
    }
}
