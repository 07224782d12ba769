//! Keeps a recipe's writes clear of the offsets at which Oxia does not replicate.
//!
//! On v0.17.1 the log of an idle split's child starts again at 0, while the offset that it counts as
//! committed stays its parent's last. Up to there it acknowledges writes that no follower has, and a
//! new leader lacks them. So empty writes use those offsets up first.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::{Shared, WeakShared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, timeout};

use super::{Fence, Recipes};
use crate::cluster::{Cluster, ShardKey, Target, direct, on_leader};
use crate::requests::request;
use crate::runtime::{BoxFuture, lock};
use crate::session::Session;
use crate::types::{Error, ErrorKind, PutResult, Result};

/// A shard that needs more empty writes than this is refused.
const MOST_WRITES: i64 = 1_000_000;
/// How many are sent before the next look, since other clients may be doing the same.
const PER_ROUND: i64 = 4096;
const IN_FLIGHT: usize = 256;
/// How soon a notification call that was refused is tried again.
const ASK_AGAIN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Replicating(Mutex<BTreeMap<ShardKey, Known>>);

#[derive(Clone)]
enum Known {
    Replicates,
    /// The notification call that would tell was refused at this time.
    Withheld(Instant),
    /// Whoever waits for the shard drives this, and it ends with the last of them.
    Passing(WeakShared<BoxFuture<Result<Known>>>),
}

impl Recipes {
    /// Writes `put` on a shard that replicates it, if the `fence` still holds by then.
    pub(super) async fn write_replicated(
        &self,
        put: &request::Put,
        fence: Option<&Fence>,
    ) -> Result<PutResult> {
        let key = if let Target::PartitionKey(key) = &put.target { key } else { &put.key };
        let write = |shard: ShardKey| async move {
            self.await_shard(shard).await.map_err(|error| error.for_key(&put.key))?;
            if let Some(fence) = fence {
                fence.check().await?;
            }
            self.requests.write(request::Put { only_on: Some(shard.id), ..put.clone() }).await
        };
        self.cluster.on_owner(key, write).await
    }

    /// Returns once the shard of a partition key replicates its writes.
    pub(super) async fn await_replication(&self, key: &[u8]) -> Result<()> {
        self.cluster.on_owner(key, |shard| self.await_shard(shard)).await
    }

    /// The session for a claim under a partition key. A session's id is an offset, so one that began
    /// earlier could get a dead holder's, and keep that one's claim alive.
    pub(super) async fn replicated_session(&self, key: &[u8]) -> Result<Session> {
        let start = |shard| async move {
            // What ended the last session can have been a restore to before the offsets were used up.
            if self.sessions.find(shard).is_none() {
                let mut known = lock(&self.replicating.0);
                if !matches!(known.get(&shard), Some(Known::Passing(_))) {
                    known.remove(&shard);
                }
            }
            self.await_shard(shard).await?;
            self.sessions.for_shard(shard).await
        };
        self.cluster.while_open(self.cluster.on_owner(key, start)).await
    }

    async fn await_shard(&self, shard: ShardKey) -> Result<()> {
        let cluster = &*self.cluster;
        let may_be_a_child = cluster.shard_map().await?.may_be_a_child(shard.id);
        let Some(passing) = may_be_a_child.then(|| self.passing(shard)).flatten() else {
            return Ok(());
        };
        let limit = cluster.config.request_timeout;
        let late = |_| {
            let why = format_args!("the shard was not shown to replicate writes within {limit:?}");
            Error::new(ErrorKind::Timeout, why).on_shard(shard.id)
        };
        let wait = async { timeout(limit, passing).await.map_err(late)? };
        let known = cluster.while_open(wait).await?;
        lock(&self.replicating.0).insert(shard, known);
        Ok(())
    }

    /// What has to end before the shard is written to, if anything.
    fn passing(&self, shard: ShardKey) -> Option<Shared<BoxFuture<Result<Known>>>> {
        let mut known = lock(&self.replicating.0);
        let running = match known.get(&shard) {
            Some(Known::Replicates) => return None,
            Some(Known::Withheld(at)) if at.elapsed() < ASK_AGAIN => return None,
            Some(Known::Passing(passing)) => passing.upgrade(),
            _ => None,
        };
        running.filter(|passing| !matches!(passing.peek(), Some(Err(_)))).or_else(|| {
            let cluster = self.cluster.clone();
            let passing = async move { pass_parent(&cluster, shard).await }.boxed().shared();
            known.extend(passing.downgrade().map(|weak| (shard, Known::Passing(weak))));
            Some(passing)
        })
    }
}

async fn pass_parent(cluster: &Cluster, shard: ShardKey) -> Result<Known> {
    use ErrorKind::{NotificationsDisabled, PermissionDenied, Unsupported};
    loop {
        let parents = match stuck_offset(cluster, shard).await {
            Ok(Some(offset)) => offset,
            Ok(None) => return Ok(Known::Replicates),
            Err(error) => match error.kind() {
                NotificationsDisabled | PermissionDenied | Unsupported => {
                    return Ok(Known::Withheld(Instant::now()));
                }
                _ => return Err(error),
            },
        };
        let own = direct::commit_offset(cluster, shard).await.ok().flatten();
        let left = (parents - own.unwrap_or(-1)).max(1);
        if left > MOST_WRITES {
            let why = format_args!(
                "the shard was split off while idle, and Oxia does not replicate up to {left} more \
                 of its writes; move the records to a new namespace, as `oxeye copy` does"
            );
            return Err(Error::new(ErrorKind::Unsupported, why).on_shard(shard.id));
        }
        tracing::info!(shard = shard.id, left, "using up offsets that Oxia does not replicate");
        let writes =
            stream::iter(0..left.min(PER_ROUND)).map(|_| direct::write_nothing(cluster, shard));
        writes.buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    }
}

/// The offset that the shard counts as committed, if a write does not move it. Only a notification
/// call tells that offset.
async fn stuck_offset(cluster: &Cluster, shard: ShardKey) -> Result<Option<i64>> {
    let look = |node| async move {
        let committed =
            || cluster.in_time(direct::first_batch(&cluster.pool, &node, shard.id, None));
        let before = committed().await?;
        cluster.in_time(cluster.pool.write_nothing(&node, shard.id)).await?;
        Ok((committed().await? == before).then_some(before))
    };
    on_leader(cluster, shard, cluster.config.request_timeout, look).await
}
