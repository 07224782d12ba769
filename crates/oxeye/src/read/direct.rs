//! Small reads of one shard that travel by themselves, past the batches of users' gets.

use bytes::Bytes;
use oxeye_proto::messages::{GetRequest, GetResponse, ListResponse, RangeRequest, Status};
use oxeye_proto::method::Method;
use oxeye_proto::{frame, internal};

use crate::context::Context;
use crate::reply::is_found;
use crate::routing::{self, ShardKey, retry};
use crate::transport::{Address, decode};
use crate::{Error, ErrorKind, Result};

/// A reply for each get. Its status is either that it was found or that it was not.
pub(crate) async fn read(
    context: &Context,
    shard: ShardKey,
    gets: Vec<GetRequest>,
) -> Result<Vec<GetResponse>> {
    let replies = routing::read(context, shard, gets).await?;
    for reply in &replies {
        is_found(reply.status).map_err(|error| error.on_shard(shard.id))?;
    }
    Ok(replies)
}

pub(super) fn exact(key: impl Into<Bytes>, include_value: bool) -> GetRequest {
    GetRequest { key: key.into(), include_value, ..GetRequest::default() }
}

pub(super) fn is_ok(reply: &GetResponse) -> bool {
    reply.status == Status::Ok as i32
}

pub(super) async fn exists(context: &Context, shard: ShardKey, key: Bytes) -> Result<bool> {
    Ok(is_ok(&read(context, shard, vec![exact(key, false)]).await?[0]))
}

/// Whether the shard's leader shows itself to be oxeye's server, which lacks Oxia's faults.
pub(crate) async fn is_oxeye(context: &Context, shard: ShardKey) -> Result<bool> {
    let replies = read(context, shard, vec![exact(internal::OXEYE_SERVER, true)]).await?;
    Ok(replies[0].value.as_deref() == Some(b"oxeye"))
}

/// Whether a `List` or a `RangeScan` finds any of the internal keys from `start` up to `end`.
pub(super) async fn finds_internal_keys(
    context: &Context,
    (address, shard): (&Address, ShardKey),
    method: Method,
    (start, end): (&'static [u8], &'static [u8]),
) -> Result<bool> {
    let request = frame::encode(&RangeRequest {
        shard: Some(shard.id),
        start_inclusive: start.into(),
        end_exclusive: end.into(),
        include_internal_keys: true,
        ..RangeRequest::default()
    });
    let mut call = context.pool.call(address, method, request).await?;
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
pub(super) async fn require_internal_keys(
    context: &Context,
    shard: ShardKey,
    method: Method,
) -> Result<()> {
    let look = |address| async move {
        let term = (internal::TERM, &b"__oxia/term\0"[..]);
        let found = finds_internal_keys(context, (&address, shard), method, term).await?;
        if found { Ok(()) } else { Err(hidden().at(&address.target)) }
    };
    retry(context, shard, context.config.request_timeout, look).await
}

pub(super) fn hidden() -> Error {
    let why = "internal keys, which include the entries of indexes, are hidden from this client";
    Error::new(ErrorKind::Unsupported, why)
}
