//! What people build on subscriptions and sessions: mirrors, live values, locks, elections,
//! registrations, updates and work queues.
//!
//! They send the same requests as users do, and go to the lower layers for what users cannot ask.
//! Their tasks run in the client's task group, so closing it stops them and waits for them.

mod cleanup;
mod counter;
mod election;
mod hints;
mod jobs;
mod live;
mod lock;
mod mirror;
mod monitor;
mod prefix;
mod queue;
mod registration;
mod replication;
mod retry;
mod turns;
mod update;

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::{Cluster, Target};
use crate::requests::Requests;
use crate::runtime::KeepAlive;
use crate::session::Sessions;
use crate::types::{Key, Result};
use crate::watch::{Notifications, Subscribe, Watches};

pub use counter::Counter;
pub use election::{Election, Leader, Leaders, Leadership};
pub use jobs::{DeadLetter, Job, JobId, MAX_JOB_BYTES, Queue, QueueCounts};
pub use live::{LiveEvent, LiveMap, LiveValue};
pub use lock::LockGuard;
pub use mirror::{Change, Changes, Mirror, Records, Snapshot};
pub use queue::Fence;
pub use registration::{Registration, RegistrationEvent};
pub(crate) use update::UpdateRequest;

/// How often a record that stands in the way is checked for having outlived its session. No event
/// tells that.
const ORPHAN_CHECK: Duration = Duration::from_secs(5);

/// Version ids that lie far above any shard's counter, and still fit a JSON number.
const UNIQUE_VERSIONS: std::ops::Range<i64> = 1 << 52..1 << 53;

/// What the recipes of one client use and share. Each adds the method that starts it.
pub(crate) struct Recipes {
    cluster: Arc<Cluster>,
    sessions: Arc<Sessions>,
    watches: Arc<Watches>,
    requests: Requests,
    attempts: queue::Attempts,
    watchers: queue::LockWatchers,
    registered: registration::Slots,
    workers: jobs::Workers,
    turns: turns::Turns<()>,
    replicating: replication::Replicating,
}

impl Recipes {
    pub(crate) fn new(
        cluster: &Arc<Cluster>,
        sessions: &Arc<Sessions>,
        watches: &Arc<Watches>,
        requests: &Requests,
    ) -> Arc<Self> {
        Arc::new(Self {
            cluster: cluster.clone(),
            sessions: sessions.clone(),
            watches: watches.clone(),
            requests: requests.clone(),
            attempts: Default::default(),
            watchers: Default::default(),
            registered: Default::default(),
            workers: Default::default(),
            turns: Default::default(),
            replicating: Default::default(),
        })
    }

    /// A version id that no other record has. A shard's counter goes back in a restore, and a busy
    /// split assigns its ids anew and so loses the writes that named them. It keeps these.
    fn unique_version(&self) -> i64 {
        self.cluster.pool.randomness.fork().i64(UNIQUE_VERSIONS)
    }

    /// Subscribes to the keys that start with `prefix` on the shard of that partition key.
    async fn follow(&self, prefix: &Key) -> Result<Notifications> {
        let target = Target::PartitionKey(prefix.clone());
        let request = Subscribe { prefix: prefix.clone(), target, ..Subscribe::default() };
        self.watches.clone().notifications(request, KeepAlive::default()).await
    }
}
