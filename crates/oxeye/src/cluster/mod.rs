//! Which shard owns a key, which node leads that shard, and asking that node until it answers.
//!
//! The `assignments` subscription keeps the `router`'s map current, for all clients that share
//! `resources`. A `resolver` follows one shard's leader through that map and through hints.

mod assignments;
pub(crate) mod direct;
mod leadership;
mod map;
mod order;
mod own_writes;
mod resolver;
mod resources;
mod router;
mod succession;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use oxeye_proto::hash::{HashRange, key_hash};

use crate::runtime::{Config, Metrics, RetryPolicy, Tasks, within};
use crate::transport::{Address, Pool};
use crate::types::{ErrorKind, KeyOrder, Result, Shard};

pub use assignments::ShardUpdates;
pub(crate) use assignments::shard_updates;
pub(crate) use leadership::Rank;
pub use map::Target;
pub(crate) use map::{Place, ShardKey, ShardMap};
pub(crate) use own_writes::{OwnWrites, Written};
pub(crate) use resolver::{LeaderResolver, on_leader, successors};
pub(crate) use resources::Resources;
pub(crate) use router::{Router, Routing};

/// The longest that closing waits for unanswered writes, and then for sessions to end.
const CLOSE_GRACE: Duration = Duration::from_secs(5);

/// The cluster as one client sees it: under its name, with its settings, until it closes.
pub(crate) struct Cluster {
    pub(crate) config: Config,
    pub(crate) identity: Bytes,
    pub(crate) metrics: Metrics,
    pub(crate) pool: Arc<Pool>,
    pub(crate) router: Arc<Router>,
    /// Batchers, scans and subscriptions. Its `stop` is what "the client is closing" means.
    pub(crate) tasks: Tasks,
    pub(crate) own_writes: OwnWrites,
    /// Whether a stated key order has been found impossible to check.
    hides_key_order: AtomicBool,
}

impl Cluster {
    /// The caller has to [`leave`](Resources::leave) the resources afterwards.
    pub(crate) fn join(resources: &Resources, config: Config) -> Result<Arc<Self>> {
        let random = || format!("oxeye-{:032x}", resources.pool.randomness.fork().u128(..));
        Ok(Arc::new(Self {
            router: resources.join(&config.namespace)?,
            identity: config.identity.clone().unwrap_or_else(random).into(),
            metrics: Metrics::new(&config),
            pool: resources.pool.clone(),
            tasks: resources.clients.sibling(),
            own_writes: OwnWrites::default(),
            hides_key_order: AtomicBool::new(false),
            config,
        }))
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.tasks.check_process().is_err() || self.tasks.stop.is_cancelled()
    }

    pub(crate) fn close_grace(&self) -> Duration {
        CLOSE_GRACE.min(self.config.request_timeout)
    }

    pub(crate) fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy_within(self.config.request_timeout)
    }

    /// No wait between attempts takes more than a tenth of the time that they all have.
    fn retry_policy_within(&self, limit: Duration) -> RetryPolicy {
        let (min, max) = self.config.retry_backoff;
        RetryPolicy::new(
            (min.min(limit / 10), max.min(limit / 10)),
            limit,
            self.pool.randomness.fork(),
        )
    }

    /// Runs `work` unless the client closes first.
    pub(crate) fn while_open<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        self.tasks.enter(async {
            tokio::select! {
                biased;
                () = self.tasks.stop.cancelled() => Err(self.tasks.closed_error()),
                result = work => result,
            }
        })
    }

    /// Bounds one attempt, so that a call that hangs leaves time for another.
    pub(crate) async fn in_time<T>(&self, attempt: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.config.session_timeout / 3, attempt).await
    }

    /// Repeats a request that is answered at once on the shard's leader, for the request timeout.
    pub(crate) async fn ask<T, F: Future<Output = Result<T>>>(
        &self,
        shard: ShardKey,
        mut attempt: impl FnMut(Address) -> F,
    ) -> Result<T> {
        on_leader(self, shard, self.config.request_timeout, |it| self.in_time(attempt(it))).await
    }

    /// Runs `work` on the shard of a partition key, and on its child if it is split first.
    pub(crate) async fn on_owner<T, F: Future<Output = Result<T>>>(
        &self,
        key: &[u8],
        mut work: impl FnMut(ShardKey) -> F,
    ) -> Result<T> {
        loop {
            match work(self.while_open(self.owner(key)).await?).await {
                Err(error) if error.kind() == ErrorKind::ShardNotFound => {}
                result => return result,
            }
        }
    }

    /// The shards, once they are known.
    pub(crate) async fn shard_map(&self) -> Result<Arc<ShardMap>> {
        self.while_open(self.router.map(self.config.request_timeout)).await
    }

    /// The shards now, as users see them.
    pub(crate) fn shards(&self) -> Vec<Shard> {
        self.router.current().map(|map| map.to_public()).unwrap_or_default()
    }

    /// Waits until every one of `hashes` has a shard, and returns those shards.
    pub(crate) async fn owners(&self, hashes: HashRange) -> Result<Vec<ShardKey>> {
        self.router.owners(hashes, self.config.request_timeout).await
    }

    /// The shard of a partition key.
    pub(crate) async fn owner(&self, key: &[u8]) -> Result<ShardKey> {
        Ok(self.owners(HashRange::point(key_hash(key))).await?[0])
    }

    pub(crate) async fn key_order(&self) -> Result<KeyOrder> {
        self.while_open(order::find_order(self)).await
    }
}
