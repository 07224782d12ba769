//! Sessions, which own ephemeral records: one for each shard on which the client has any.
//!
//! A `keeper` task sends a session's heartbeats, and its `clock` says until when it is certainly
//! alive. `ownership` proves that its id is still this client's; `foreign` judges other clients'.

mod clock;
mod closing;
mod foreign;
mod handle;
mod keeper;
mod own_records;
mod ownership;
mod stored;
pub(crate) mod suspend;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use oxeye_proto::messages::{CreateSessionRequest, CreateSessionResponse};
use oxeye_proto::method::Method;
use tokio::sync::broadcast;

use tracing::Instrument;

pub(crate) use foreign::ForeignSession;
pub use handle::{Lease, Session};
use ownership::SessionAt;

use crate::cluster::{Cluster, ShardKey, on_leader};
use crate::runtime::{KeepAlive, Tasks, lock};
use crate::stream::Updates;
use crate::types::{Error, Result};

pub(crate) use stored::Links;

/// How many announcements of loss wait for a reader before the oldest is dropped.
const LOSSES_KEPT: usize = 4096;

/// A session that has ended although its client is still open.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionLoss {
    /// The shard on which the session was started.
    pub shard: i64,
    /// The session's id.
    pub session_id: i64,
    /// What happened.
    pub cause: Error,
}

/// The stream from [`Client::session_losses`](crate::Client::session_losses). A reader that falls
/// behind finds the last 4,096.
pub type SessionLosses = Updates<SessionLoss>;

/// A client's sessions: at most one that is alive for each shard.
pub(crate) struct Sessions {
    cluster: Arc<Cluster>,
    tasks: Tasks,
    live: Mutex<Vec<Session>>,
    /// One lock per shard, held while a session is started there.
    starting: Mutex<BTreeMap<ShardKey, Arc<tokio::sync::Mutex<()>>>>,
    losses: std::sync::OnceLock<broadcast::Sender<SessionLoss>>,
    foreign: foreign::ForeignSessions,
}

impl Sessions {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            tasks: cluster.tasks.sibling(),
            cluster,
            live: Mutex::default(),
            starting: Mutex::default(),
            losses: Default::default(),
            foreign: Default::default(),
        }
    }

    /// Ends every session on the server.
    pub(crate) async fn shut_down(&self) {
        self.tasks.shut_down().await;
    }

    /// Only the holder may start a session on `shard`.
    async fn turn(&self, shard: ShardKey) -> tokio::sync::OwnedMutexGuard<()> {
        let starting = lock(&self.starting).entry(shard).or_default().clone();
        starting.lock_owned().await
    }

    /// After a split, the parent's session serves both children.
    pub(crate) fn find(&self, shard: ShardKey) -> Option<Session> {
        let mut live = lock(&self.live);
        live.retain(|session| !session.is_known_lost());
        let found: Vec<_> = live.iter().filter(|session| session.covers(shard)).cloned().collect();
        drop(live);
        found.into_iter().find(|session| !session.is_lost())
    }

    /// The session of the shard of a partition key, started if there is none.
    pub(crate) async fn for_key(self: &Arc<Self>, key: &[u8]) -> Result<Session> {
        self.cluster.while_open(self.cluster.on_owner(key, |shard| self.for_shard(shard))).await
    }

    /// The shard's session, started if there is none.
    pub(crate) async fn for_shard(self: &Arc<Self>, shard: ShardKey) -> Result<Session> {
        let cluster @ Cluster { config, pool, .. } = &*self.cluster;
        let _turn = self.turn(shard).await;
        if let Some(session) = self.find(shard) {
            return Ok(session);
        }
        let request = &CreateSessionRequest {
            shard: shard.id,
            session_timeout_ms: config.session_timeout.as_millis() as u32,
            client_identity: cluster.identity.clone(),
        };
        // Repeating this is safe: a session whose id never arrived owns nothing, and expires.
        let create = |address| async move {
            let sent = suspend::now();
            let create = pool.unary(&address, Method::CreateSession, request);
            let CreateSessionResponse { session_id } = cluster.in_time(create).await?;
            let session = Session::new(&self.cluster, shard, session_id, sent);
            SessionAt { cluster, address: &address, shard, session: &session }.establish().await?;
            Ok(session)
        };
        let session = on_leader(cluster, shard, config.request_timeout, create).await?;
        let id = session.id();
        let span = tracing::debug_span!(parent: None, "session", shard = shard.id, id);
        tracing::debug!(parent: &span, "started a session");
        cluster.metrics.session_started(shard.id);
        lock(&self.live).push(session.clone());
        let keeper = keeper::Keeper { sessions: self.clone(), session: session.clone() };
        self.tasks.spawn(keeper::run(keeper).instrument(span));
        Ok(session)
    }

    pub(crate) fn losses(&self, keep_alive: KeepAlive) -> SessionLosses {
        let mut losses =
            self.losses.get_or_init(|| broadcast::Sender::new(LOSSES_KEPT)).subscribe();
        Updates::spawn(&self.cluster.tasks, keep_alive, |queue| async move {
            loop {
                match losses.recv().await {
                    Ok(loss) => queue.push(|waiting| {
                        waiting.drain(..waiting.len().saturating_sub(LOSSES_KEPT - 1));
                        waiting.push_back(loss);
                    }),
                    Err(broadcast::error::RecvError::Lagged(_)) => {}
                    Err(broadcast::error::RecvError::Closed) => return Error::closed(),
                }
            }
        })
    }
}

/// A denial of a session that is still stored, as trouble to wait out.
fn passing(denial: &Error) -> Error {
    Error::unavailable(denial.message()).with_refusal(denial.refusal().cloned())
}
