//! Keeps a recipe's writes clear of the offsets at which Oxia does not replicate.
//!
//! On v0.17.1 the log of an idle split's child starts again at 0, while the offset that it counts as
//! committed stays its parent's last. Up to there it acknowledges writes that no follower has, and a
//! new leader lacks them. So empty writes use those offsets up first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::Recipes;
use crate::cluster::{Cluster, ShardKey, Target, direct};
use crate::requests::request;
use crate::runtime::lock;
use crate::types::{Error, ErrorKind, PutResult, Result};

/// A shard that needs more empty writes than this is refused.
const MOST_WRITES: i64 = 1_000_000;
/// How many are sent before the next look, since other clients may be doing the same.
const PER_ROUND: i64 = 4096;
const IN_FLIGHT: usize = 256;

/// A shard's cell is set once it is known to replicate.
#[derive(Default)]
pub(super) struct Replicating(Mutex<BTreeMap<ShardKey, Arc<OnceCell<()>>>>);

impl Recipes {
    /// Writes `put` on a shard that replicates it.
    pub(super) async fn write_replicated(&self, put: request::Put) -> Result<PutResult> {
        let key = if let Target::PartitionKey(key) = &put.target { key } else { &put.key };
        let put = &put;
        let write = |shard: ShardKey| async move {
            self.await_replication(shard).await.map_err(|error| error.for_key(&put.key))?;
            self.requests.write(request::Put { only_on: Some(shard.id), ..put.clone() }).await
        };
        self.cluster.on_owner(key, write).await
    }

    /// Returns once the shard replicates its writes.
    pub(super) async fn await_replication(&self, shard: ShardKey) -> Result<()> {
        let cluster = &*self.cluster;
        if !cluster.shard_map().await?.may_be_a_child(shard.id) {
            return Ok(());
        }
        let known = lock(&self.replicating.0).entry(shard).or_default().clone();
        let limit = cluster.config.request_timeout;
        let late = |_| {
            let why = format_args!("the shard was not shown to replicate writes within {limit:?}");
            Error::new(ErrorKind::Timeout, why).on_shard(shard.id)
        };
        let passed = known.get_or_try_init(|| pass_parent(cluster, shard));
        let wait = async { timeout(limit, passed).await.map_err(late)?.map(drop) };
        if known.initialized() { Ok(()) } else { cluster.while_open(wait).await }
    }
}

async fn pass_parent(cluster: &Cluster, shard: ShardKey) -> Result<()> {
    while let Some(parents) = stuck_offset(cluster, shard).await? {
        let own = direct::commit_offset(cluster, shard).await.ok().flatten();
        let left = (parents - own.unwrap_or(-1)).max(1);
        if left > MOST_WRITES {
            let why = format_args!(
                "the shard was split off while idle, and Oxia does not replicate its next {left} \
                 writes; move the records to a new namespace, as `oxeye copy` does"
            );
            return Err(Error::new(ErrorKind::Unsupported, why).on_shard(shard.id));
        }
        tracing::info!(shard = shard.id, left, "using up offsets that Oxia does not replicate");
        let write = |node| async move { cluster.pool.write_nothing(&node, shard.id).await };
        let writes = stream::iter(0..left.min(PER_ROUND)).map(|_| cluster.ask(shard, write));
        writes.buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    }
    Ok(())
}

/// The offset that the shard counts as committed, if a write does not move it. Only a notification
/// call tells that offset, so there is none where those are off or refused.
async fn stuck_offset(cluster: &Cluster, shard: ShardKey) -> Result<Option<i64>> {
    let look = |node| async move {
        let committed = || direct::first_batch(&cluster.pool, &node, shard.id, None);
        let before = match committed().await {
            Err(error) if is_withheld(&error) => return Ok(None),
            offset => offset?,
        };
        cluster.pool.write_nothing(&node, shard.id).await?;
        Ok((committed().await? == before).then_some(before))
    };
    cluster.ask(shard, look).await
}

fn is_withheld(error: &Error) -> bool {
    use ErrorKind::{NotificationsDisabled, PermissionDenied, Unsupported};
    matches!(error.kind(), NotificationsDisabled | PermissionDenied | Unsupported)
}
