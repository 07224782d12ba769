//! Checks that the node which answers a round's reads is not behind the subscription.

use std::time::Duration;

use oxeye_proto::internal;
use tokio::time::timeout;

use crate::cluster::{ShardKey, Target, direct};
use crate::recipes::Recipes;
use crate::recipes::retry::may_pass;
use crate::requests::request;
use crate::types::{Error, Health, Record, Result};

/// How long a committed write may take to be applied.
const APPLY_TIME: Duration = Duration::from_secs(2);

/// Reads a shard's offset, and fails if it is below the subscription's or cannot be found. Gets and
/// scans find their node separately, so each kind is checked by its like.
pub(super) struct Fence<'a> {
    recipes: &'a Recipes,
    shard: i64,
    /// There is none before the subscription has reached the shard. It then starts with a gap.
    least: Option<i64>,
    has_internal_keys: bool,
}

impl<'a> Fence<'a> {
    pub(super) fn new(recipes: &'a Recipes, shard: i64, subscription: &Health) -> Self {
        let has_internal_keys = !subscription.unchecked;
        Self { recipes, shard, least: subscription.offset, has_internal_keys }
    }

    pub(super) async fn by_get(&self) -> Result<Option<i64>> {
        let get = request::Get::new(internal::COMMIT_OFFSET);
        let get = request::Get { target: Target::Shard(self.shard), ..get };
        self.check(async { self.recipes.requests.get(get).await }).await
    }

    pub(super) async fn by_scan(&self) -> Result<Option<i64>> {
        let (key, target) = (internal::COMMIT_OFFSET, Target::Shard(self.shard));
        let (start, end) = (key.into(), [key, b"\0"].concat().into());
        let scan = request::Scan { start, end, target, internal_keys: true, ..Default::default() };
        self.check(async { Ok(self.recipes.requests.collect(scan).await?.pop()) }).await
    }

    async fn check(
        &self,
        read: impl Future<Output = Result<Option<Record>>>,
    ) -> Result<Option<i64>> {
        let Some(least) = self.least else { return Ok(None) };
        let stored = match if self.has_internal_keys { read.await } else { Ok(None) } {
            Err(error) if may_pass(&error) => return Err(error),
            record => record.ok().flatten().and_then(|record| internal::number(&record.value)),
        };
        let offset = match stored {
            Some(offset) => offset,
            // No node can be behind a shard without entries.
            None if least < 0 => return Ok(None),
            // The key is missing, hidden or refused. A new call's first batch tells the same.
            None => match self.first_batch(None).await? {
                // After an unclean restart Oxia tells too low an offset, and has the batch.
                told if told < least => self.replayed(least).await?.unwrap_or(told),
                told => told,
            },
        };
        if offset < least {
            let why = "the node that answers reads is behind the notifications";
            return Err(Error::unavailable(why).on_shard(self.shard));
        }
        Ok(Some(offset))
    }

    /// A subscription that cannot read its shard's position starts after writes that reads may not
    /// see yet. They have been applied once a later write has, and this one is empty.
    pub(super) async fn await_applied(&self) -> Result<()> {
        let (cluster, shard) = (&*self.recipes.cluster, self.shard_key().await?);
        match (direct::write_nothing(cluster, shard).await, self.least) {
            (Err(error), _) if may_pass(&error) => Err(error),
            // For a token that may not write: a batch is sent once it is applied, if there is one.
            (Err(_), Some(least @ 0..)) => self.replayed(least).await.map(drop),
            _ => Ok(()),
        }
    }

    /// The offset of the first stored batch from `offset` on, if one comes.
    async fn replayed(&self, offset: i64) -> Result<Option<i64>> {
        timeout(APPLY_TIME, self.first_batch(Some(offset - 1))).await.ok().transpose()
    }

    async fn shard_key(&self) -> Result<ShardKey> {
        self.recipes.cluster.shard_map().await?.by_id(self.shard)
    }

    /// The offset of the first batch on a notification call.
    async fn first_batch(&self, after: Option<i64>) -> Result<i64> {
        let (cluster, shard) = (&*self.recipes.cluster, self.shard_key().await?);
        let first =
            |node| async move { direct::first_batch(&cluster.pool, &node, shard.id, after).await };
        cluster.ask(shard, first).await
    }
}
