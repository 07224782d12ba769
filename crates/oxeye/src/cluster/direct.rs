//! Small requests to one shard that travel by themselves, past the batches of users' operations.

use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::internal;
use oxeye_proto::messages::{GetRequest, GetResponse, ListResponse, NotificationBatch, Status};
use oxeye_proto::method::Method;

use crate::cluster::{Cluster, ShardKey, on_leader};
use crate::stream::next_message;
use crate::transport::{Address, Pool, decode, exact, is_found};
use crate::types::{Error, ErrorKind, Result};

/// A reply for each get. Its status is either that it was found or that it was not.
pub(crate) async fn read(
    cluster: &Cluster,
    shard: ShardKey,
    gets: Vec<GetRequest>,
) -> Result<Vec<GetResponse>> {
    let attempt = |address| {
        let gets = gets.clone();
        async move { cluster.pool.read(&address, shard.id, gets).await }
    };
    let replies = on_leader(cluster, shard, cluster.config.request_timeout, attempt).await?;
    for reply in &replies {
        is_found(reply.status).map_err(|error| error.on_shard(shard.id))?;
    }
    Ok(replies)
}

pub(crate) fn is_ok(reply: &GetResponse) -> bool {
    reply.status == Status::Ok as i32
}

pub(crate) async fn exists(cluster: &Cluster, shard: ShardKey, key: Bytes) -> Result<bool> {
    Ok(is_ok(&read(cluster, shard, vec![exact(key, false)]).await?[0]))
}

/// The shard's last applied offset, unless it has none or its internal keys are hidden.
pub(crate) async fn commit_offset(cluster: &Cluster, shard: ShardKey) -> Result<Option<i64>> {
    let replies = read(cluster, shard, vec![exact(internal::COMMIT_OFFSET, true)]).await?;
    Ok(replies[0].value.as_deref().and_then(internal::number))
}

/// Whether the shard's leader shows itself to be oxeye's server, which lacks Oxia's faults.
pub(crate) async fn is_oxeye(cluster: &Cluster, shard: ShardKey) -> Result<bool> {
    let replies = read(cluster, shard, vec![exact(internal::OXEYE_SERVER, true)]).await?;
    Ok(replies[0].value.as_deref() == Some(b"oxeye"))
}

/// Has the shard's leader commit an empty write, which takes an offset.
pub(crate) async fn write_nothing(cluster: &Cluster, shard: ShardKey) -> Result<()> {
    let write = |node| async move { cluster.pool.write_nothing(&node, shard.id).await };
    cluster.ask(shard, write).await
}

/// The offset of the first batch `after` an offset, whenever that comes. Without one, it is the
/// shard's present offset.
pub(crate) async fn first_batch(
    pool: &Arc<Pool>,
    node: &Address,
    shard: i64,
    after: Option<i64>,
) -> Result<i64> {
    let mut call = pool.notifications(node, shard, after).await?;
    loop {
        // Newer servers confirm a resumed call with a batch that has no timestamp.
        let batch = decode::<NotificationBatch>(next_message(&mut call).await?)?;
        if batch.timestamp != 0 || after.is_none() {
            return Ok(batch.offset);
        }
    }
}

/// Whether a `List` or a `RangeScan` finds any of the internal keys from `start` up to `end`.
pub(crate) async fn finds_internal_keys(
    cluster: &Cluster,
    (address, shard): (&Address, ShardKey),
    method: Method,
    range: (&'static [u8], &'static [u8]),
) -> Result<bool> {
    let mut call = cluster.pool.internal_range(address, shard.id, method, range).await?;
    while let Some(message) = call.message().await? {
        // Both kinds of response have their rows in the same field.
        if !decode::<ListResponse>(message)?.keys.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fails unless `method` finds an internal key that every shard has. Only then does it mean
/// something that it found no others.
pub(crate) async fn require_internal_keys(
    cluster: &Cluster,
    shard: ShardKey,
    method: Method,
) -> Result<()> {
    let look = |address| async move {
        let term = (internal::TERM, &b"__oxia/term\0"[..]);
        let found = finds_internal_keys(cluster, (&address, shard), method, term).await?;
        if found { Ok(()) } else { Err(hidden().at(&address.target)) }
    };
    on_leader(cluster, shard, cluster.config.request_timeout, look).await
}

pub(crate) fn hidden() -> Error {
    let why = "internal keys, which include the entries of indexes, are hidden from this client";
    Error::new(ErrorKind::Unsupported, why)
}
