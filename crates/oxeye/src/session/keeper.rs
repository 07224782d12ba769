//! The task that renews one session, announces its loss, and ends it on the server.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use oxeye_proto::messages::{Empty, SessionRequest};
use oxeye_proto::method::Method;
use tokio::time::{Instant, sleep, sleep_until};

use super::closing::close;
use super::ownership::SessionAt;
use super::{Session, SessionLoss, Sessions, passing, suspend};
use crate::cluster::{Cluster, ShardKey, on_leader};
use crate::runtime::lock;
use crate::transport::Address;
use crate::types::{Error, ErrorKind, Result};

/// Of this many heartbeat intervals, one pays for a check of the session's id: a proxy can hide
/// every sign of a restart. The heartbeats are spread evenly over the rest.
const INTERVALS_PER_CHECK: u32 = 20;
/// Timers stand still during a suspend, so none is set for longer than this.
const LONGEST_NAP: Duration = Duration::from_millis(500);

/// Announces the loss when the task is dropped, as by a runtime that shuts down.
pub(super) struct Keeper {
    pub(super) sessions: Arc<Sessions>,
    pub(super) session: Session,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.session.lose(self.sessions.tasks.closed_error());
    }
}

pub(super) async fn run(keeper: Keeper) {
    let Keeper { sessions, session } = &keeper;
    let (cluster, stop) = (&*sessions.cluster, &sessions.tasks.stop);
    tokio::select! {
        biased;
        () = stop.cancelled() => session.lose(cluster.tasks.closed_error()),
        _ = session.lost() => {}
        () = watch_clock(session) => {}
        error = renew(cluster, session) => session.lose(error),
        error = check_routinely(cluster, session) => session.lose(error),
    }
    let cause = session.lost().await;
    let lost = cause.kind() != ErrorKind::Closed;
    cluster.metrics.session_ended(session.shard(), !cluster.is_closing());
    if !cluster.is_closing() {
        tracing::warn!(shard = session.shard(), session = session.id(), %cause, "lost a session");
        if let Some(losses) = sessions.losses.get() {
            let _ = losses.send(SessionLoss {
                shard: session.shard(),
                session_id: session.id(),
                cause,
            });
        }
    }
    // A new leader gives a stored session a whole new timeout, so even a lost one is closed.
    let closed = async {
        stop.cancelled().await;
        sleep(cluster.close_grace()).await;
    };
    tokio::select! {
        biased;
        () = close(sessions, session, lost) => {}
        () = closed => {}
    }
}

async fn watch_clock(session: &Session) {
    let mut clock = session.0.clock.subscribe();
    while !session.is_lost() {
        let left = clock.borrow_and_update().deadline() - suspend::now();
        tokio::select! {
            biased;
            () = sleep(left.min(LONGEST_NAP)) => {}
            _ = clock.changed() => {}
        }
    }
}

/// Sends heartbeats until the server shows that the session is gone.
async fn renew(cluster: &Cluster, session: &Session) -> Error {
    let interval =
        cluster.config.heartbeat_interval() * INTERVALS_PER_CHECK / (INTERVALS_PER_CHECK - 1);
    let age = suspend::now() - session.0.clock.borrow().answered;
    let mut next = Instant::now() + interval.saturating_sub(age);
    loop {
        tokio::select! {
            biased;
            () = sleep_until(next) => {}
            () = session.0.hurry.notified() => {}
        }
        if session.is_lost() {
            return session.lost().await;
        }
        next = Instant::now() + interval;
        let prove = session.0.clock.borrow().wanted > 0;
        match beat_everywhere(cluster, session, prove).await {
            Ok(sent) => {
                session.0.clock.send_modify(|clock| clock.renew(sent, prove, suspend::now()))
            }
            Err(error) if error.kind() == ErrorKind::SessionLost => return error,
            Err(error) if error.kind() == ErrorKind::ShardNotFound => next = Instant::now(),
            Err(error) => tracing::debug!(session = session.id(), %error, "a heartbeat failed"),
        }
    }
}

/// Checks the id now and then, until it is no longer the session's.
async fn check_routinely(cluster: &Cluster, session: &Session) -> Error {
    let interval = cluster.config.heartbeat_interval() * INTERVALS_PER_CHECK;
    loop {
        sleep(interval).await;
        let checks = shards(cluster, session).await.unwrap_or_default().into_iter().map(|shard| {
            on_leader(cluster, shard, interval, move |address| async move {
                SessionAt { cluster, address: &address, shard, session }.confirm().await
            })
        });
        let mut errors = join_all(checks).await.into_iter().filter_map(Result::err);
        if let Some(loss) = errors.find(|error| error.kind() == ErrorKind::SessionLost) {
            return loss;
        }
    }
}

/// The session's shard, or its descendants.
async fn shards(cluster: &Cluster, session: &Session) -> Result<Vec<ShardKey>> {
    let time_limit = cluster.config.session_timeout;
    let shards = cluster.router.owners(session.0.shard.hashes, time_limit).await?;
    if shards.iter().any(|shard| shard.id < session.shard()) {
        return Err(Error::unavailable("the assignments are from before the shard's split"));
    }
    if !shards.iter().all(|&shard| session.covers(shard)) {
        return Err(Error::new(ErrorKind::SessionLost, "the namespace was set up anew"));
    }
    Ok(shards)
}

/// After a split each child expires its copy alone, so the oldest of their heartbeats counts.
async fn beat_everywhere(cluster: &Cluster, session: &Session, prove: bool) -> Result<Instant> {
    let beats = shards(cluster, session).await?.into_iter().map(|shard| {
        let beat = move |address: Address| async move {
            let site = SessionAt { cluster, address: &address, shard, session };
            site.beat(prove).await.inspect_err(|error| {
                site.disturb();
                *lock(&session.0.trouble) = Some(error.clone());
            })
        };
        on_leader(cluster, shard, cluster.config.session_timeout, beat)
    });
    let sent = try_join_all(beats).await?.into_iter().min().expect("every hash has an owner");
    *lock(&session.0.trouble) = None;
    Ok(sent)
}

impl SessionAt<'_> {
    /// Returns when the heartbeat was sent.
    async fn beat(self, prove: bool) -> Result<Instant> {
        let Self { cluster, address, shard, .. } = self;
        if self.is_disturbed() {
            self.confirm().await?;
        }
        let sent = suspend::now();
        match self.call(Method::KeepAlive).await {
            // A node in an election or a split denies sessions that are alive. Reads do check
            // leadership, so the session counts as gone only if its proof is.
            Err(denial) if denial.kind() == ErrorKind::SessionLost => {
                self.disturb();
                self.confirm().await?;
                return Err(passing(&denial));
            }
            result => result?,
        }
        if prove {
            cluster.in_time(cluster.pool.write_nothing(address, shard.id)).await?;
        }
        Ok(sent)
    }

    pub(super) async fn call(self, method: Method) -> Result<()> {
        let Self { cluster, address, shard, session } = self;
        let request = SessionRequest { shard: shard.id, session_id: session.id() };
        cluster.in_time(cluster.pool.unary::<Empty>(address, method, &request)).await?;
        Ok(())
    }
}
