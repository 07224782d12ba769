//! Following one shard's leader through assignments and hints.

use std::sync::Arc;
use std::time::Duration;

use oxeye_proto::hash::HashRange;
use oxeye_proto::refusal::Reason;
use tokio::time::{sleep, timeout};

use super::{Place, Router, ShardKey};
use crate::cluster::Cluster;
use crate::runtime::lock;
use crate::stream::{LEADERLESS_REPORT, Route, Signal};
use crate::transport::Address;
use crate::types::{Error, Result};

pub(crate) struct LeaderResolver {
    router: Arc<Router>,
    pub(crate) shard: ShardKey,
    /// What the assignments said when they were last looked at.
    assigned: Place,
    /// Overrides `assigned` until that changes or the hinted node fails.
    hint: Option<Address>,
}

impl LeaderResolver {
    pub(crate) fn new(router: Arc<Router>, shard: ShardKey) -> Self {
        Self { router, shard, assigned: Place::Unknown, hint: None }
    }

    /// Where to make the next attempt.
    pub(crate) fn place(&mut self) -> Place {
        let assigned = self.router.routing.borrow().place(self.shard);
        // A hint can come late, and a shard that is gone has no leader to ask.
        if !assigned.is_same(&self.assigned) || matches!(assigned, Place::Replaced) {
            self.hint = None;
            self.assigned = assigned.clone();
        }
        if let Some(hint) = &mut self.hint
            && let Some(latest) = lock(&self.router.hints).get(&self.shard)
        {
            // The node of an older hint may be cut off, and never say that it was deposed.
            hint.clone_from(latest);
        }
        self.hint.clone().map_or(assigned, Place::Leader)
    }

    /// Waits for a leader.
    pub(crate) async fn leader(&mut self) -> Result<Address> {
        loop {
            match self.place() {
                Place::Leader(address) => return Ok(address),
                Place::Unknown => self.moved().await,
                Place::Replaced => return Err(Error::shard_not_found(self.shard.id)),
                Place::Failed(error) => return Err(error),
            }
        }
    }

    /// Returns when the assignments point away from the last [`place`](Self::place).
    pub(crate) fn moved(&self) -> impl Future<Output = ()> + use<> {
        self.reassigned(self.hint.clone())
    }

    fn reassigned(&self, unless_to: Option<Address>) -> impl Future<Output = ()> + use<> {
        let mut changes = self.router.routing.subscribe();
        let (shard, mut seen) = (self.shard, self.assigned.clone());
        async move {
            let _ = changes
                .wait_for(|routing| {
                    let now = routing.place(shard);
                    if unless_to.is_some() && now.leader() == unless_to.as_ref() {
                        seen = now.clone();
                    }
                    !now.is_same(&seen)
                })
                .await;
        }
    }

    /// Learns from a failed attempt, and says whether the next one needs no wait.
    ///
    /// Only the first hint is followed at once: hints can be stale and point in a circle.
    pub(crate) fn failed(&mut self, at: &Address, error: &Error) -> bool {
        if error.refused_as() == Some(Reason::NotLeader) {
            self.router.maybe_stale.notify_one();
        }
        let hint = (error.refusal().and_then(|refusal| refusal.hint.as_ref()))
            .filter(|hint| hint.shard == self.shard.id)
            .and_then(|hint| self.router.pool.leader(&hint.leader_address, None).ok())
            .filter(|hinted| hinted != at);
        if let Some(hint) = &hint {
            lock(&self.router.hints).insert(self.shard, hint.clone());
        }
        std::mem::replace(&mut self.hint, hint).is_none() && self.hint.is_some()
    }

    /// Waits for `delay`, a new leader, or the recovery of the node that failed.
    pub(crate) fn pause(&self, at: Address, delay: Duration) -> impl Future<Output = ()> + use<> {
        let (pool, reassigned) = (self.router.pool.clone(), self.reassigned(None));
        async move {
            tokio::select! {
                biased;
                () = reassigned => {}
                () = sleep(delay) => {}
                () = pool.recovery(&at) => {}
            }
        }
    }
}

/// Repeats `attempt` on the shard's leader until it succeeds, fails for good, or `time_limit` ends.
pub(crate) async fn on_leader<T, Fut: Future<Output = Result<T>>>(
    cluster: &Cluster,
    shard: ShardKey,
    time_limit: Duration,
    mut attempt: impl FnMut(Address) -> Fut,
) -> Result<T> {
    let mut resolver = LeaderResolver::new(cluster.router.clone(), shard);
    let mut backoff = cluster.retry_policy_within(time_limit);
    let (mut asked, mut last_error) = (None, None);
    let attempts = async {
        loop {
            let address = resolver.leader().await?;
            asked = Some(address.target.clone());
            let error = tokio::select! {
                biased;
                result = attempt(address.clone()) => match result {
                    Err(error) if error.is_transient() => last_error.insert(error),
                    result => return result,
                },
                () = resolver.moved() => continue,
            };
            tracing::debug!(shard = shard.id, %error, "retrying a request");
            cluster.metrics.retry(shard.id, error);
            if !resolver.failed(&address, error) {
                resolver.pause(address, backoff.delay()).await;
            }
        }
    };
    let result = timeout(time_limit, attempts).await.unwrap_or_else(|_| {
        Err(match asked {
            Some(address) => Error::timeout(time_limit, last_error).at(&address),
            None => Error::timeout(time_limit, Some(cluster.router.no_leader())),
        })
    });
    result.map_err(|error| error.on_shard(shard.id))
}

impl Route for LeaderResolver {
    fn locate(&mut self) -> impl Future<Output = Result<Address>> + Send {
        self.leader()
    }

    fn no_node(&self) -> Error {
        self.router.no_leader()
    }

    fn moved(&mut self) -> impl Future<Output = ()> + Send {
        LeaderResolver::moved(self)
    }

    async fn back_off(&mut self, at: Address, error: &Error, delay: Duration) {
        if !self.failed(&at, error) {
            self.pause(at, delay).await;
        }
    }
}

/// Waits until every one of `hashes` has a shard again, however long that takes.
pub(crate) async fn successors(
    router: &Router,
    hashes: HashRange,
    mut report: impl FnMut(Signal),
) -> Result<Vec<ShardKey>> {
    loop {
        match router.owners(hashes, LEADERLESS_REPORT).await {
            Err(error) if error.is_transient() => report(Signal::Trouble(router.no_leader())),
            result => return result,
        }
    }
}
