//! Checks that the node which answers a round's reads is not behind the subscription.

use std::time::Duration;

use oxeye_proto::messages::{NotificationBatch, NotificationsRequest};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, internal};
use tokio::time::timeout;

use crate::recipes::retry::may_pass;
use crate::routing::{ShardKey, retry};
use crate::transport::decode;
use crate::{Client, Error, Health, Record, Result};

/// How long a committed write may take to be applied.
const APPLY_TIME: Duration = Duration::from_secs(2);

/// Reads a shard's offset, and fails if it is below the subscription's or cannot be found. Gets and
/// scans find their node separately, so each kind is checked by its like.
pub(super) struct Fence<'a> {
    client: &'a Client,
    shard: i64,
    /// There is none before the subscription has reached the shard. It then starts with a gap.
    least: Option<i64>,
    has_internal_keys: bool,
}

impl<'a> Fence<'a> {
    pub(super) fn new(client: &'a Client, shard: i64, subscription: &Health) -> Self {
        let has_internal_keys = !subscription.unchecked;
        Self { client, shard, least: subscription.offset, has_internal_keys }
    }

    pub(super) async fn by_get(&self) -> Result<Option<i64>> {
        self.check(async { self.client.get(internal::COMMIT_OFFSET).shard(self.shard).await }).await
    }

    pub(super) async fn by_scan(&self) -> Result<Option<i64>> {
        let key = internal::COMMIT_OFFSET;
        let scan = self.client.range_scan().include_internal_keys().shard(self.shard);
        self.check(async { Ok(scan.range(key, [key, b"\0"].concat()).collect().await?.pop()) })
            .await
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
            None => self.first_batch(None).await?,
        };
        if offset < least {
            let why = "the node that answers reads is behind the notifications";
            return Err(Error::unavailable(why).on_shard(self.shard));
        }
        Ok(Some(offset))
    }

    /// A subscription that cannot read its shard's position starts after writes that reads may not
    /// see yet. They have been applied once a later write has, and this one can change nothing.
    pub(super) async fn await_applied(&self) -> Result<()> {
        let barrier = self.client.delete("/oxeye/barrier").shard(self.shard).if_version(-1);
        match (barrier.repeatable().await, self.least) {
            (Err(error), _) if may_pass(&error) => Err(error),
            // For a token that may not write: a batch is sent once it is applied, if there is one.
            (Err(error), Some(least @ 0..)) if error.is_rejection() => {
                let batch = timeout(APPLY_TIME, self.first_batch(Some(least - 1))).await;
                batch.map_or(Ok(()), |batch| batch.map(drop))
            }
            _ => Ok(()),
        }
    }

    /// The offset of the first batch on a notification call.
    async fn first_batch(&self, start_offset_exclusive: Option<i64>) -> Result<i64> {
        let context = self.client.context();
        let map = context.shard_map().await?;
        let shard: Option<ShardKey> = map.keys().find(|shard| shard.id == self.shard);
        let shard = shard.ok_or_else(|| Error::shard_not_found(self.shard))?;
        let request = &NotificationsRequest { shard: shard.id, start_offset_exclusive };
        let ask = |address| async move {
            let open =
                context.pool.call(&address, Method::GetNotifications, frame::encode(request));
            let message = open.await?.message().await?;
            let message = message.ok_or_else(|| Error::unavailable("the server ended the call"))?;
            Ok(decode::<NotificationBatch>(message)?.offset)
        };
        retry(context, shard, context.config.request_timeout, ask).await
    }
}
