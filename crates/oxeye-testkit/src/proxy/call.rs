//! The record of one call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use oxeye_proto::internal::is_internal;
use oxeye_proto::messages::{NotificationsRequest, RangeRequest, ReadRequest};
use oxeye_proto::method::SHARD_HEADER;
use tokio::time::Instant;

use crate::wire::decode;
use crate::{End, Method};

/// One call that reached a proxy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The method.
    pub method: Method,
    /// The shard that it names, if its method has one.
    pub shard: Option<i64>,
    /// The offset after which a notification call resumes. A new one has none.
    pub resume_offset: Option<i64>,
    /// Whether it reads only keys under `__oxia/`, as a client's probes do.
    pub internal_keys: bool,
    /// Its `grpc-timeout`.
    pub timeout: Option<Duration>,
    /// Its connection. The proxy numbers them from 0.
    pub connection: usize,
    /// When it started, by tokio's clock.
    pub started: Instant,
    /// When it ended.
    pub ended: Option<Instant>,
    /// How it ended.
    pub end: Option<End>,
    /// How many messages the client has sent.
    pub requests: usize,
    /// How many messages have been passed to the client.
    pub responses: usize,
    pub(super) head: Head,
}

/// The request's headers. They stay out of `Debug`, since they may hold a token.
#[derive(Clone)]
pub(super) struct Head(pub(super) Arc<Parts>);

impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// What all requests to a shard have in common.
#[derive(prost::Message)]
struct ToShard {
    #[prost(int64, tag = 1)]
    shard: i64,
}

impl Call {
    /// The call with these headers and this first message.
    pub(super) fn new(head: Parts, first: Option<&Bytes>, connection: usize) -> Self {
        let mut call = Self {
            method: Method::from_path(head.uri.path()),
            shard: None,
            resume_offset: None,
            internal_keys: false,
            timeout: None,
            connection,
            started: Instant::now(),
            ended: None,
            end: None,
            requests: 0,
            responses: 0,
            head: Head(Arc::new(head)),
        };
        call.timeout = call.header("grpc-timeout").and_then(parse_timeout);
        call.shard = match call.method {
            Method::WriteStream => call.header(SHARD_HEADER).and_then(|id| id.parse().ok()),
            Method::GetShardAssignments | Method::HealthCheck | Method::HealthWatch => None,
            Method::Other => None,
            _ => first.and_then(decode::<ToShard>).map(|request| request.shard),
        };
        if let Some(first) = first {
            call.internal_keys = reads_internal_keys(call.method, first);
            if call.method == Method::GetNotifications {
                call.resume_offset = decode::<NotificationsRequest>(first)
                    .and_then(|request| request.start_offset_exclusive);
            }
        }
        call
    }

    /// The value of a request header, such as `authorization`.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.0.headers.get(name)?.to_str().ok()
    }

    /// The `:authority` that the client sent.
    pub fn authority(&self) -> &str {
        self.head.0.uri.authority().map_or("", |authority| authority.as_str())
    }

    /// How long the call lasted, if it has ended.
    pub fn duration(&self) -> Option<Duration> {
        Some(self.ended? - self.started)
    }
}

fn reads_internal_keys(method: Method, request: &Bytes) -> bool {
    match method {
        Method::Read => decode::<ReadRequest>(request)
            .is_some_and(|read| read.gets.iter().all(|get| is_internal(&get.key))),
        Method::List | Method::RangeScan => {
            decode::<RangeRequest>(request).is_some_and(|range| range.include_internal_keys)
        }
        _ => false,
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(number.parse().ok()?)
}
