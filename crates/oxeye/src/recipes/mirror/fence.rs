//! Checks that the node which answers a round's reads is not behind the subscription.

use std::time::Duration;

use oxeye_proto::messages::{NotificationBatch, NotificationsRequest, WriteRequest, WriteResponse};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, internal};
use tokio::time::timeout;

use crate::recipes::retry::may_pass;
use crate::routing::{ShardKey, retry};
use crate::session::in_time;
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
        let (context, shard) = (self.client.context(), self.shard_key().await?);
        let empty = &WriteRequest { shard: Some(shard.id), ..WriteRequest::default() };
        let write = |address| async move {
            let write = context.pool.unary::<WriteResponse>(&address, Method::Write, empty);
            in_time(&context.config, write).await
        };
        match (retry(context, shard, context.config.request_timeout, write).await, self.least) {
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
        self.client.context().shard_map().await?.by_id(self.shard)
    }

    /// The offset of the first batch on a notification call.
    async fn first_batch(&self, start_offset_exclusive: Option<i64>) -> Result<i64> {
        let (context, shard) = (self.client.context(), self.shard_key().await?);
        let request = &NotificationsRequest { shard: shard.id, start_offset_exclusive };
        let ask = |address| async move {
            let (method, request) = (Method::GetNotifications, frame::encode(request));
            let first = async {
                let mut call = context.pool.call(&address, method, request).await?;
                while let Some(message) = call.message().await? {
                    // Newer servers confirm a resumed call with a batch that has no timestamp.
                    let batch = decode::<NotificationBatch>(message)?;
                    if batch.timestamp != 0 || start_offset_exclusive.is_none() {
                        return Ok(batch.offset);
                    }
                }
                Err(Error::unavailable("the server ended the call"))
            };
            in_time(&context.config, first).await
        };
        retry(context, shard, context.config.request_timeout, ask).await
    }
}
