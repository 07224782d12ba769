//! Short ways to say what the tests send and expect.

use std::time::Duration;

use bytes::Bytes;
use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_proto::refusal::{Reason, Refusal};
use oxeye_server::control::Features;
use oxeye_server::{Builder, KeyOrder, Server};
use prost::Message;
use tonic::Status;

use crate::wire::{Call, Wire};

pub(crate) const ORDERS: [KeyOrder; 2] = [KeyOrder::Hierarchical, KeyOrder::Natural];
/// With the smallest cache, a few writes are enough for a checkpoint.
pub(crate) const TINY_CACHE: usize = 64 << 10;

/// The server answers as Oxia v0.17.1 does.
pub(crate) const V0_17_1: Features =
    Features { newer_fields: false, pads_deltas: false, confirms_resumed_calls: false };

/// A number from the environment, for longer runs than CI's.
pub(crate) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

pub(crate) async fn start(builder: Builder) -> (Server, Wire) {
    let server = builder.without_listener().start().await.unwrap();
    let wire = connect(&server).await;
    (server, wire)
}

pub(crate) async fn connect(server: &Server) -> Wire {
    let (ours, theirs) = tokio::io::duplex(256 << 10);
    server.serve_connection(theirs);
    Wire::over(ours).await.unwrap()
}

/// The value of the metric whose name and labels are `sample`.
pub(crate) fn metric(server: &Server, sample: &str) -> u64 {
    let text = server.metrics().to_string();
    let value = text.lines().find_map(|line| line.strip_prefix(sample)?.strip_prefix(' '));
    value.expect(sample).parse().unwrap()
}

/// Waits for something that signals nothing.
pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), waiting).await.expect("it never happened");
}

pub(crate) async fn health(wire: &Wire) -> ServingStatus {
    wire.unary::<HealthCheckResponse>(Method::HealthCheck, &Empty {}).await.unwrap().status()
}

pub(crate) fn reason(status: &Status) -> Option<Reason> {
    Refusal::from_status(status, &Default::default()).map(|refusal| refusal.reason)
}

pub(crate) fn bytes(text: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(text.as_ref())
}

pub(crate) fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> PutRequest {
    PutRequest { key: bytes(key), value: bytes(value), ..Default::default() }
}

pub(crate) fn ephemeral(key: impl AsRef<[u8]>, session: i64) -> PutRequest {
    PutRequest { session_id: Some(session), ..put(key, "") }
}

pub(crate) fn sequential(prefix: &str, delta: u64) -> PutRequest {
    PutRequest {
        partition_key: Some(bytes("p")),
        sequence_key_delta: vec![delta],
        ..put(prefix, "")
    }
}

pub(crate) fn indexed(mut put: PutRequest, name: &str, secondary: impl AsRef<[u8]>) -> PutRequest {
    put.secondary_indexes
        .push(SecondaryIndex { index_name: bytes(name), secondary_key: bytes(secondary) });
    put
}

pub(crate) fn delete(key: impl AsRef<[u8]>) -> DeleteRequest {
    DeleteRequest { key: bytes(key), ..Default::default() }
}

pub(crate) fn delete_range(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> DeleteRangeRequest {
    DeleteRangeRequest { start_inclusive: bytes(start), end_exclusive: bytes(end), op_index: 0 }
}

/// A write to shard 0.
pub(crate) fn puts(puts: impl IntoIterator<Item = PutRequest>) -> WriteRequest {
    WriteRequest { shard: Some(0), puts: puts.into_iter().collect(), ..Default::default() }
}

pub(crate) fn get(key: impl AsRef<[u8]>, comparison: KeyComparisonType) -> GetRequest {
    let (key, comparison_type) = (bytes(key), comparison.into());
    GetRequest { key, include_value: true, comparison_type, secondary_index_name: None }
}

/// A range of shard 0.
pub(crate) fn range(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> RangeRequest {
    let (start_inclusive, end_exclusive) = (bytes(start), bytes(end));
    RangeRequest { shard: Some(0), start_inclusive, end_exclusive, ..Default::default() }
}

pub(crate) fn internal_range(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> RangeRequest {
    RangeRequest { include_internal_keys: true, ..range(start, end) }
}

pub(crate) fn index_range(
    name: &str,
    start: impl AsRef<[u8]>,
    end: impl AsRef<[u8]>,
) -> RangeRequest {
    RangeRequest { secondary_index_name: Some(bytes(name)), ..range(start, end) }
}

pub(crate) fn keys_of(batch: &NotificationBatch) -> Vec<Bytes> {
    batch.notifications.iter().map(|entry| entry.key.clone().unwrap()).collect()
}

impl Wire {
    pub(crate) async fn write_stream(&self, shard: i64) -> Result<Call, Status> {
        let headers = [("shard-id", &*shard.to_string()), ("namespace", "default")];
        self.open(Method::WriteStream, &headers).await
    }

    pub(crate) async fn read(
        &self,
        shard: i64,
        gets: Vec<GetRequest>,
    ) -> Result<Vec<GetResponse>, Status> {
        let mut call = self.start(Method::Read, &ReadRequest { shard: Some(shard), gets }).await?;
        Ok(call.rest::<ReadResponse>().await?.into_iter().flat_map(|chunk| chunk.gets).collect())
    }

    pub(crate) async fn unary<M: Message + Default>(
        &self,
        method: Method,
        request: &impl Message,
    ) -> Result<M, Status> {
        let mut replies = self.start(method, request).await?.rest().await?;
        assert_eq!(replies.len(), 1);
        Ok(replies.remove(0))
    }

    pub(crate) async fn write(&self, request: &WriteRequest) -> Result<WriteResponse, Status> {
        self.unary(Method::Write, request).await
    }

    /// Stores one record on shard 0.
    pub(crate) async fn put(&self, put: PutRequest) -> Version {
        self.write(&puts([put])).await.unwrap().puts.remove(0).version.expect("the put failed")
    }

    pub(crate) async fn get(&self, shard: i64, key: impl AsRef<[u8]>) -> GetResponse {
        self.read(shard, vec![get(key, KeyComparisonType::Equal)]).await.unwrap().remove(0)
    }

    pub(crate) async fn list(&self, request: RangeRequest) -> Vec<Bytes> {
        let chunks = self.start(Method::List, &request).await.unwrap().rest::<ListResponse>().await;
        chunks.unwrap().into_iter().flat_map(|chunk| chunk.keys).collect()
    }

    pub(crate) async fn scan(&self, request: RangeRequest) -> Vec<GetResponse> {
        let mut call = self.start(Method::RangeScan, &request).await.unwrap();
        let chunks = call.rest::<RangeScanResponse>().await.unwrap();
        chunks.into_iter().flat_map(|chunk| chunk.records).collect()
    }

    /// The stored batches above `offset`.
    pub(crate) async fn stored_batches(&self, shard: i64, offset: i64) -> Vec<NotificationBatch> {
        let [start, end] = [offset + 1, i64::MAX].map(oxeye_proto::internal::notification_key);
        let records =
            self.scan(RangeRequest { shard: Some(shard), ..internal_range(start, end) }).await;
        records.into_iter().map(|record| Message::decode(record.value.unwrap()).unwrap()).collect()
    }

    pub(crate) async fn subscribe(&self, shard: i64, start_offset_exclusive: Option<i64>) -> Call {
        let request = NotificationsRequest { shard, start_offset_exclusive };
        self.start(Method::GetNotifications, &request).await.unwrap()
    }

    pub(crate) async fn follow_sequence(&self, prefix: &str) -> Call {
        let request = GetSequenceUpdatesRequest { shard: 0, key: bytes(prefix) };
        self.start(Method::GetSequenceUpdates, &request).await.unwrap()
    }

    pub(crate) async fn create_session(
        &self,
        shard: i64,
        session_timeout_ms: u32,
    ) -> Result<i64, Status> {
        let request = CreateSessionRequest { shard, session_timeout_ms, ..Default::default() };
        Ok(self.unary::<CreateSessionResponse>(Method::CreateSession, &request).await?.session_id)
    }

    /// Sends a `KeepAlive` or a `CloseSession`, and says whether the session was found.
    pub(crate) async fn session(&self, method: Method, shard: i64, session_id: i64) -> bool {
        let reply = self.unary::<Empty>(method, &SessionRequest { shard, session_id }).await;
        reply
            .inspect_err(|status| assert_eq!(reason(status), Some(Reason::SessionNotFound)))
            .is_ok()
    }
}

impl Call {
    /// Every message up to the end of the call.
    pub(crate) async fn rest<M: Message + Default>(&mut self) -> Result<Vec<M>, Status> {
        let mut messages = Vec::new();
        while let Some(message) = self.next().await? {
            messages.push(message);
        }
        Ok(messages)
    }

    pub(crate) async fn message<M: Message + Default>(&mut self) -> M {
        self.next().await.unwrap().expect("the call has ended")
    }

    pub(crate) async fn batch(&mut self) -> NotificationBatch {
        self.message().await
    }

    /// Skips the remaining messages, and returns the error that the call ends with, if any.
    pub(crate) async fn error(&mut self) -> Option<Status> {
        self.rest::<Empty>().await.err()
    }

    /// Whether nothing comes for a second. On a paused clock that also shows an idle server.
    pub(crate) async fn is_quiet(&mut self) -> bool {
        tokio::time::timeout(Duration::from_secs(1), self.next::<Empty>()).await.is_err()
    }
}
