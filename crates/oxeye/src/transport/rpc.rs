//! Oxia's calls with their messages, for all that is not a batch of users' operations.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use oxeye_proto::frame;
use oxeye_proto::messages::{
    GetRequest, GetResponse, NotificationsRequest, RangeRequest, ReadRequest, ReadResponse, Status,
    WriteRequest, WriteResponse,
};
use oxeye_proto::method::Method;
use prost::Message;

use super::{Address, Call, Pool, decode};
use crate::types::{Error, Result};

impl Pool {
    /// Starts a call that has one request.
    pub(crate) async fn call(
        self: &Arc<Self>,
        address: &Address,
        method: Method,
        request: Bytes,
    ) -> Result<Call> {
        let mut call = self.open(address, method, HeaderMap::new()).await?;
        call.send(request, true);
        Ok(call)
    }

    pub(crate) async fn unary<M: Message + Default>(
        self: &Arc<Self>,
        address: &Address,
        method: Method,
        request: &impl Message,
    ) -> Result<M> {
        self.call(address, method, frame::encode(request)).await?.only().await
    }

    /// Reads from one node, past the batches of users' gets. There is one reply for each get.
    pub(crate) async fn read(
        self: &Arc<Self>,
        address: &Address,
        shard: i64,
        gets: Vec<GetRequest>,
    ) -> Result<Vec<GetResponse>> {
        let request = ReadRequest { shard: Some(shard), gets };
        let mut call = self.call(address, Method::Read, frame::encode(&request)).await?;
        let mut replies = Vec::with_capacity(request.gets.len());
        while let Some(message) = call.message().await? {
            replies.extend(decode::<ReadResponse>(message)?.gets);
        }
        if replies.len() != request.gets.len() {
            return Err(Error::unavailable("a read ended early").at(&address.target));
        }
        Ok(replies)
    }

    pub(crate) async fn write(
        self: &Arc<Self>,
        address: &Address,
        request: &WriteRequest,
    ) -> Result<WriteResponse> {
        self.unary(address, Method::Write, request).await
    }

    /// Has the shard commit a batch that changes no record. Only its real leader can.
    pub(crate) async fn write_nothing(
        self: &Arc<Self>,
        address: &Address,
        shard: i64,
    ) -> Result<()> {
        let empty = WriteRequest { shard: Some(shard), ..WriteRequest::default() };
        self.write(address, &empty).await.map(drop)
    }

    /// Starts a notification call after an offset. Without one, its first message names the commit
    /// offset.
    pub(crate) async fn notifications(
        self: &Arc<Self>,
        address: &Address,
        shard: i64,
        start_offset_exclusive: Option<i64>,
    ) -> Result<Call> {
        let request = frame::encode(&NotificationsRequest { shard, start_offset_exclusive });
        self.call(address, Method::GetNotifications, request).await
    }

    /// Starts a `List` or a `RangeScan` of a range that may hold internal keys.
    pub(crate) async fn internal_range(
        self: &Arc<Self>,
        address: &Address,
        shard: i64,
        method: Method,
        (start, end): (impl Into<Bytes>, impl Into<Bytes>),
    ) -> Result<Call> {
        let request = frame::encode(&RangeRequest {
            shard: Some(shard),
            start_inclusive: start.into(),
            end_exclusive: end.into(),
            include_internal_keys: true,
            ..RangeRequest::default()
        });
        self.call(address, method, request).await
    }
}

/// The get of this very key.
pub(crate) fn exact(key: impl Into<Bytes>, include_value: bool) -> GetRequest {
    GetRequest { key: key.into(), include_value, ..GetRequest::default() }
}

/// Whether a get or a scanned row with this status has a record.
#[inline]
pub(crate) fn is_found(status: i32) -> Result<bool, Error> {
    match Status::try_from(status) {
        Ok(Status::Ok) => Ok(true),
        Ok(Status::KeyNotFound) => Ok(false),
        Ok(Status::InvalidArgument) => {
            Err(Error::invalid("the server refused the read as malformed"))
        }
        _ => Err(unknown_status(status)),
    }
}

#[cold]
pub(crate) fn unknown_status(status: i32) -> Error {
    Error::protocol(format_args!("status {status}"))
}
