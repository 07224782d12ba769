//! Sessions, which own ephemeral records.

mod clock;
mod closing;
mod foreign;
mod handle;
mod keeper;
mod ownership;
mod stored;
mod suspend;
mod witnesses;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use oxeye_proto::hash::HashRange;
use oxeye_proto::messages::{CreateSessionRequest, CreateSessionResponse};
use oxeye_proto::method::Method;
use tokio::sync::broadcast;
use tokio::time::timeout;
use tracing::Instrument;

pub(crate) use foreign::ForeignSession;
pub use handle::{Lease, Session};
use ownership::Site;
pub(crate) use stored::Links;

use crate::config::Config;
use crate::context::Context;
use crate::routing::{ShardKey, retry};
use crate::subscription::Updates;
use crate::sync::{Tasks, lock};
use crate::transport::Address;
use crate::{Client, Error, ErrorKind, Result};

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

/// The stream from [`Client::session_losses`]. A reader that falls behind finds the last 4,096.
pub type SessionLosses = Updates<SessionLoss>;

/// A client's sessions: at most one that is alive for each shard.
pub(crate) struct Sessions {
    tasks: Tasks,
    live: Mutex<Vec<Session>>,
    /// One lock per shard, held while a session is started there.
    starting: Mutex<BTreeMap<ShardKey, Arc<tokio::sync::Mutex<()>>>>,
    losses: std::sync::OnceLock<broadcast::Sender<SessionLoss>>,
    strangers: foreign::Strangers,
}

impl Sessions {
    pub(crate) fn new(tasks: Tasks) -> Self {
        Self {
            tasks,
            live: Mutex::default(),
            starting: Mutex::default(),
            losses: Default::default(),
            strangers: Default::default(),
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
    fn find(&self, shard: ShardKey) -> Option<Session> {
        let mut live = lock(&self.live);
        live.retain(|session| !session.is_known_lost());
        let found: Vec<_> = live.iter().filter(|session| session.covers(shard)).cloned().collect();
        drop(live);
        found.into_iter().find(|session| !session.is_lost())
    }
}

pub(crate) async fn for_hash(context: &Arc<Context>, hash: u32) -> Result<Session> {
    loop {
        let owners = context.router.owners(HashRange::point(hash), context.config.request_timeout);
        match for_shard(context, owners.await?[0]).await {
            Err(error) if error.kind() == ErrorKind::ShardNotFound => {}
            result => return result,
        }
    }
}

/// The shard's session, started if there is none.
pub(crate) async fn for_shard(context: &Arc<Context>, shard: ShardKey) -> Result<Session> {
    let Context { sessions, config, pool, .. } = &**context;
    let _turn = sessions.turn(shard).await;
    if let Some(session) = sessions.find(shard) {
        return Ok(session);
    }
    let request = &CreateSessionRequest {
        shard: shard.id,
        session_timeout_ms: config.session_timeout.as_millis() as u32,
        client_identity: context.identity.clone(),
    };
    // Repeating this is safe: a session whose id never arrived owns nothing, and expires.
    let create = |address| async move {
        let sent = suspend::now();
        let create = pool.unary::<CreateSessionResponse>(&address, Method::CreateSession, request);
        let session = Session::new(context, shard, in_time(config, create).await?.session_id, sent);
        Site { context, address: &address, shard, session: &session }.establish().await?;
        Ok(session)
    };
    let session = retry(context, shard, config.request_timeout, create).await?;
    let id = session.id();
    let span = tracing::debug_span!(parent: None, "session", shard = shard.id, id);
    tracing::debug!(parent: &span, "started a session");
    context.metrics.session_started(shard.id);
    lock(&sessions.live).push(session.clone());
    let keeper = keeper::Keeper { context: context.clone(), session: session.clone() };
    sessions.tasks.spawn(keeper::run(keeper).instrument(span));
    Ok(session)
}

/// Checks that the session's id is still its own at `address`, and announces the loss if not.
pub(crate) async fn confirm(
    context: &Context,
    session: &Session,
    shard: ShardKey,
    address: &Address,
) -> Result<()> {
    match (Site { context, address, shard, session }).confirm().await {
        Err(error) if error.kind() == ErrorKind::SessionLost => {
            session.lose(error.clone());
            Err(error)
        }
        result => result,
    }
}

/// Bounds one attempt, so that a call that hangs leaves time for another.
pub(crate) async fn in_time<T>(
    config: &Config,
    attempt: impl Future<Output = Result<T>>,
) -> Result<T> {
    let patience = config.session_timeout / 3;
    timeout(patience, attempt).await.unwrap_or_else(|_| Err(Error::timeout(patience, None)))
}

/// A denial of a session that is still stored, as trouble to wait out.
fn passing(denial: &Error) -> Error {
    Error::unavailable(denial.message()).with_refusal(denial.refusal().cloned())
}

pub(crate) fn losses(client: Client) -> SessionLosses {
    let losses = &client.context().sessions.losses;
    let mut losses = losses.get_or_init(|| broadcast::Sender::new(LOSSES_KEPT)).subscribe();
    Updates::spawn(client, |outbox| async move {
        loop {
            match losses.recv().await {
                Ok(loss) => outbox.push(|waiting| {
                    waiting.drain(..waiting.len().saturating_sub(LOSSES_KEPT - 1));
                    waiting.push_back(loss);
                }),
                Err(broadcast::error::RecvError::Lagged(_)) => {}
                Err(broadcast::error::RecvError::Closed) => return Error::closed(),
            }
        }
    })
}
