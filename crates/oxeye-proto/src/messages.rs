//! The messages of `io.oxia.proto.v1` and `grpc.health.v1`.
//!
//! They are declared in Rust, so a build needs no `protoc`. Fields that hold what users chose
//! (keys, index names, identities) are bytes here although the schema says `string`: Oxia does
//! not check them for UTF-8, and one odd key must not make a whole message undecodable.
//!
//! `key_sorting`, `op_index`, `end_inclusive`, a delete's `partition_key` and
//! `Status::InvalidArgument` come from servers after v0.17.1, which itself ignores them.

#![allow(missing_docs, reason = "the names are those of the wire schema")]

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Enumeration, Message};

#[derive(Clone, PartialEq, Message)]
pub struct ShardAssignmentsRequest {
    #[prost(string, tag = 1)]
    pub namespace: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ShardAssignments {
    #[prost(btree_map = "string, message", tag = 1)]
    pub namespaces: BTreeMap<String, NamespaceShardsAssignment>,
    #[prost(string, repeated, tag = 2)]
    pub allowed_authorities: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NamespaceShardsAssignment {
    #[prost(message, repeated, tag = 1)]
    pub assignments: Vec<ShardAssignment>,
    #[prost(enumeration = "ShardKeyRouter", tag = 2)]
    pub shard_key_router: i32,
    #[prost(enumeration = "KeySorting", tag = 3)]
    pub key_sorting: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct ShardAssignment {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(string, tag = 2)]
    pub leader: String,
    #[prost(message, optional, tag = 3)]
    pub int32_hash_range: Option<Int32HashRange>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Int32HashRange {
    #[prost(fixed32, tag = 1)]
    pub min_hash_inclusive: u32,
    #[prost(fixed32, tag = 2)]
    pub max_hash_inclusive: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct WriteRequest {
    #[prost(int64, optional, tag = 1)]
    pub shard: Option<i64>,
    #[prost(message, repeated, tag = 2)]
    pub puts: Vec<PutRequest>,
    #[prost(message, repeated, tag = 3)]
    pub deletes: Vec<DeleteRequest>,
    #[prost(message, repeated, tag = 4)]
    pub delete_ranges: Vec<DeleteRangeRequest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WriteResponse {
    #[prost(message, repeated, tag = 1)]
    pub puts: Vec<PutResponse>,
    #[prost(message, repeated, tag = 2)]
    pub deletes: Vec<DeleteResponse>,
    #[prost(message, repeated, tag = 3)]
    pub delete_ranges: Vec<DeleteRangeResponse>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PutRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub value: Bytes,
    #[prost(int64, optional, tag = 3)]
    pub expected_version_id: Option<i64>,
    #[prost(int64, optional, tag = 4)]
    pub session_id: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 5)]
    pub client_identity: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = 6)]
    pub partition_key: Option<Bytes>,
    #[prost(uint64, repeated, tag = 7)]
    pub sequence_key_delta: Vec<u64>,
    #[prost(message, repeated, tag = 8)]
    pub secondary_indexes: Vec<SecondaryIndex>,
    #[prost(int64, optional, tag = 9)]
    pub override_version_id: Option<i64>,
    #[prost(int64, optional, tag = 10)]
    pub override_modifications_count: Option<i64>,
    #[prost(uint32, tag = 11)]
    pub op_index: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct SecondaryIndex {
    #[prost(bytes = "bytes", tag = 1)]
    pub index_name: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub secondary_key: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct PutResponse {
    #[prost(enumeration = "Status", tag = 1)]
    pub status: i32,
    #[prost(message, optional, tag = 2)]
    pub version: Option<Version>,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub key: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeleteRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(int64, optional, tag = 2)]
    pub expected_version_id: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub partition_key: Option<Bytes>,
    #[prost(uint32, tag = 4)]
    pub op_index: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeleteResponse {
    #[prost(enumeration = "Status", tag = 1)]
    pub status: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeleteRangeRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub start_inclusive: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub end_exclusive: Bytes,
    #[prost(uint32, tag = 3)]
    pub op_index: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeleteRangeResponse {
    #[prost(enumeration = "Status", tag = 1)]
    pub status: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReadRequest {
    #[prost(int64, optional, tag = 1)]
    pub shard: Option<i64>,
    #[prost(message, repeated, tag = 2)]
    pub gets: Vec<GetRequest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReadResponse {
    #[prost(message, repeated, tag = 1)]
    pub gets: Vec<GetResponse>,
}

/// The client writes its users' gets by hand, in `Query::encode`, so a new field goes there too.
#[derive(Clone, PartialEq, Message)]
pub struct GetRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub key: Bytes,
    #[prost(bool, tag = 2)]
    pub include_value: bool,
    #[prost(enumeration = "KeyComparisonType", tag = 3)]
    pub comparison_type: i32,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub secondary_index_name: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetResponse {
    #[prost(enumeration = "Status", tag = 1)]
    pub status: i32,
    #[prost(message, optional, tag = 2)]
    pub version: Option<Version>,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub value: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub key: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = 5)]
    pub secondary_index_key: Option<Bytes>,
}

/// The request of both `List` and `RangeScan`.
#[derive(Clone, PartialEq, Message)]
pub struct RangeRequest {
    #[prost(int64, optional, tag = 1)]
    pub shard: Option<i64>,
    #[prost(bytes = "bytes", tag = 2)]
    pub start_inclusive: Bytes,
    #[prost(bytes = "bytes", tag = 3)]
    pub end_exclusive: Bytes,
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub secondary_index_name: Option<Bytes>,
    #[prost(bool, tag = 5)]
    pub include_internal_keys: bool,
    #[prost(bool, tag = 6)]
    pub end_inclusive: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListResponse {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    pub keys: Vec<Bytes>,
    #[prost(bool, tag = 2)]
    pub end_inclusive: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct RangeScanResponse {
    #[prost(message, repeated, tag = 1)]
    pub records: Vec<GetResponse>,
    #[prost(bool, tag = 2)]
    pub end_inclusive: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Version {
    #[prost(int64, tag = 1)]
    pub version_id: i64,
    #[prost(int64, tag = 2)]
    pub modifications_count: i64,
    #[prost(fixed64, tag = 3)]
    pub created_timestamp: u64,
    #[prost(fixed64, tag = 4)]
    pub modified_timestamp: u64,
    #[prost(int64, optional, tag = 5)]
    pub session_id: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 6)]
    pub client_identity: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetSequenceUpdatesRequest {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(bytes = "bytes", tag = 2)]
    pub key: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetSequenceUpdatesResponse {
    #[prost(bytes = "bytes", tag = 1)]
    pub highest_sequence_key: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct CreateSessionRequest {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(uint32, tag = 2)]
    pub session_timeout_ms: u32,
    #[prost(bytes = "bytes", tag = 3)]
    pub client_identity: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct CreateSessionResponse {
    #[prost(int64, tag = 1)]
    pub session_id: i64,
}

/// The request of both `KeepAlive` and `CloseSession`.
#[derive(Clone, PartialEq, Message)]
pub struct SessionRequest {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(int64, tag = 2)]
    pub session_id: i64,
}

/// The response of both `KeepAlive` and `CloseSession`.
#[derive(Clone, PartialEq, Message)]
pub struct Empty {}

#[derive(Clone, PartialEq, Message)]
pub struct NotificationsRequest {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(int64, optional, tag = 2)]
    pub start_offset_exclusive: Option<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NotificationBatch {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(int64, tag = 2)]
    pub offset: i64,
    #[prost(fixed64, tag = 3)]
    pub timestamp: u64,
    #[prost(message, repeated, tag = 4)]
    pub notifications: Vec<NotificationEntry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct NotificationEntry {
    #[prost(bytes = "bytes", optional, tag = 1)]
    pub key: Option<Bytes>,
    #[prost(message, optional, tag = 2)]
    pub value: Option<Notification>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Notification {
    #[prost(enumeration = "NotificationType", tag = 1)]
    pub r#type: i32,
    #[prost(int64, optional, tag = 2)]
    pub version_id: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = 3)]
    pub key_range_last: Option<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
pub struct HealthCheckRequest {
    #[prost(string, tag = 1)]
    pub service: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct HealthCheckResponse {
    #[prost(enumeration = "ServingStatus", tag = 1)]
    pub status: i32,
}

/// A status detail of servers up to v0.16.8.
#[derive(Clone, PartialEq, Message)]
pub struct LeaderHint {
    #[prost(int64, tag = 1)]
    pub shard: i64,
    #[prost(string, tag = 2)]
    pub leader_address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum ShardKeyRouter {
    Unknown = 0,
    Xxhash3 = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum KeySorting {
    Unknown = 0,
    Natural = 1,
    Hierarchical = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum KeyComparisonType {
    Equal = 0,
    Floor = 1,
    Ceiling = 2,
    Lower = 3,
    Higher = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Status {
    Ok = 0,
    KeyNotFound = 1,
    UnexpectedVersionId = 2,
    SessionDoesNotExist = 3,
    InvalidArgument = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum NotificationType {
    KeyCreated = 0,
    KeyModified = 1,
    KeyDeleted = 2,
    KeyRangeDeleted = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum ServingStatus {
    Unknown = 0,
    Serving = 1,
    NotServing = 2,
    ServiceUnknown = 3,
}
