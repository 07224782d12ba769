//! Read, List and RangeScan, a response message at a time.

use std::io;

use bytes::Bytes;
use oxeye_proto::messages::{GetRequest, GetResponse, KeyComparisonType as Comparison};
use oxeye_proto::messages::{RangeRequest, Status};
use oxeye_proto::{frame, internal};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};

use super::keys::successor;
use super::record::{NO_VERSION, Record};
use super::{Keyspace, View, index};
use crate::store::{Direction, Span};

/// A message is sent once it holds this much of values, or for List of keys.
const CHUNK_BYTES: usize = 2 << 20;
/// A RangeScan message holds no more records than this.
const CHUNK_RECORDS: usize = 1000;
/// Bounds a message whose bulk is in fields that Oxia does not count.
const CHUNK_TOTAL_BYTES: usize = 16 << 20;
const ITEMS_FIELD: u32 = 1;
const END_INCLUSIVE_FIELD: u32 = 2;
const VALUE_FIELD: u32 = 3;

/// A response message, encoded straight from the store.
pub(crate) struct Chunk {
    frame: Vec<u8>,
    counted_bytes: usize,
    /// The number of keys or records in it.
    pub(crate) items: usize,
    /// Whether the response ends with it.
    pub(crate) is_last: bool,
}

impl Chunk {
    fn new() -> Self {
        Self { frame: vec![0; frame::HEADER], counted_bytes: 0, items: 0, is_last: true }
    }

    /// The message as a gRPC frame, unless it is empty.
    pub(crate) fn into_frame(self) -> Option<Bytes> {
        (self.frame.len() > frame::HEADER).then(|| frame::seal(self.frame))
    }

    fn is_full(&self) -> bool {
        self.counted_bytes >= CHUNK_BYTES || self.frame.len() >= CHUNK_TOTAL_BYTES
    }

    fn begin_field(&mut self, field: u32, length: usize) {
        encode_key(field, WireType::LengthDelimited, &mut self.frame);
        encode_varint(length as u64, &mut self.frame);
    }

    fn push_key(&mut self, key: &[u8]) {
        self.begin_field(ITEMS_FIELD, key.len());
        self.frame.extend_from_slice(key);
        self.counted_bytes += with_prefix(key.len());
        self.items += 1;
    }

    /// Adds `response`, completed from the `stored` record. Returns the length of the value sent.
    fn push_record(
        &mut self,
        mut response: GetResponse,
        stored: &[u8],
        include_value: bool,
    ) -> io::Result<usize> {
        let (record, value) = Record::parse(stored)?;
        response.version = Some(record.into_version());
        let value = if include_value { value } else { &[] };
        self.push(&response, value);
        Ok(value.len())
    }

    fn push(&mut self, response: &GetResponse, value: &[u8]) {
        let value_field = if value.is_empty() { 0 } else { 1 + with_prefix(value.len()) };
        self.begin_field(ITEMS_FIELD, response.encoded_len() + value_field);
        response.encode(&mut self.frame).expect("a vector grows as needed");
        if !value.is_empty() {
            self.begin_field(VALUE_FIELD, value.len());
            self.frame.extend_from_slice(value);
        }
        self.items += 1;
    }
}

fn with_prefix(length: usize) -> usize {
    encoded_len_varint(length as u64) + length
}

fn with_key(key: Vec<u8>) -> GetResponse {
    GetResponse { key: Some(key.into()), ..GetResponse::default() }
}

/// The gets of a Read that are still to be answered.
pub(crate) struct Gets(std::vec::IntoIter<GetRequest>);

impl Gets {
    pub(crate) fn new(gets: Vec<GetRequest>) -> Result<Self, tonic::Status> {
        for get in &gets {
            Comparison::try_from(get.comparison_type).map_err(|_| {
                let kind = get.comparison_type;
                tonic::Status::invalid_argument(format!("{kind} is not a comparison type"))
            })?;
        }
        Ok(Self(gets.into_iter()))
    }

    pub(crate) fn next_chunk(&mut self, view: View<'_>) -> io::Result<Chunk> {
        let mut chunk = Chunk::new();
        while !chunk.is_full()
            && let Some(request) = self.0.next()
        {
            let value_length = get(view, &request, &mut chunk)?.unwrap_or_else(|| {
                let status = Status::KeyNotFound.into();
                chunk.push(&GetResponse { status, ..GetResponse::default() }, &[]);
                0
            });
            chunk.counted_bytes += with_prefix(value_length);
        }
        chunk.is_last = self.0.len() == 0;
        Ok(chunk)
    }
}

/// Adds the record that `request` finds to `chunk`, and returns the length of its value.
fn get(view: View<'_>, request: &GetRequest, chunk: &mut Chunk) -> io::Result<Option<usize>> {
    let (keys, key, comparison) = (view.keys, &request.key, request.comparison_type());
    let mut push =
        |response, stored: &[u8]| chunk.push_record(response, stored, request.include_value);
    if let Some(name) = &request.secondary_index_name {
        let Some(found) = index::find(view, name, key, comparison)? else { return Ok(None) };
        let stored_key = keys.stored(&found.primary);
        let secondary_index_key = Some(found.secondary.into());
        let response = GetResponse { secondary_index_key, ..with_key(found.primary) };
        return view.store.get(&stored_key, |stored| push(response, stored));
    }
    let (span, direction) = match comparison {
        Comparison::Equal if key == internal::OXEYE_SERVER => {
            let mut stored = Record::new(NO_VERSION, 0).encode_length_delimited_to_vec();
            stored.extend_from_slice(b"oxeye");
            return push(GetResponse::default(), &stored).map(Some);
        }
        Comparison::Equal => {
            return view.store.get(&keys.stored(key), |stored| {
                if key.starts_with(internal::NOTIFICATIONS.as_bytes()) {
                    return Err(io::Error::other("only a range scan reads a notification batch"));
                }
                push(GetResponse::default(), stored)
            });
        }
        Comparison::Floor => (keys.records().start..keys.after(key), Direction::Down),
        Comparison::Lower => (keys.records().start..keys.before(key), Direction::Down),
        Comparison::Ceiling => (keys.before(key)..keys.records().end, Direction::Up),
        Comparison::Higher => (keys.after(key)..keys.records().end, Direction::Up),
    };
    let found = view.first(&keys.records_in(span), direction)?;
    found.map(|item| push(with_key(keys.original(item.key())), item.value())).transpose()
}

/// What a range request returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Keys,
    Records,
}

/// The part of a List or a RangeScan that is still to be sent.
pub(crate) struct RangeReader {
    span: Span,
    index: Option<Bytes>,
    shape: Shape,
    end_inclusive: bool,
    has_answered: bool,
}

impl RangeReader {
    pub(crate) fn new(keys: Keyspace, request: RangeRequest, shape: Shape) -> Self {
        let (start, end) = (&request.start_inclusive, &request.end_exclusive);
        let span = if let Some(name) = &request.secondary_index_name {
            let bound = |secondary| keys.before(&internal::index_bound(name, secondary));
            if request.end_inclusive {
                let mut equal = internal::index_bound(name, end);
                equal.push(internal::INDEX_SEPARATOR);
                bound(start)..keys.children(&equal).end
            } else {
                bound(start)..bound(end)
            }
        } else {
            let end = match (request.end_inclusive, end.is_empty()) {
                (true, _) => keys.after(end),
                (false, true) => keys.visible().end,
                (false, false) => keys.before(end),
            };
            let span = keys.before(start)..end;
            if request.include_internal_keys { span } else { keys.records_in(span) }
        };
        let (index, end_inclusive) = (request.secondary_index_name, request.end_inclusive);
        Self { span, index, shape, end_inclusive, has_answered: false }
    }

    pub(crate) fn next_chunk(&mut self, view: View<'_>) -> io::Result<Chunk> {
        let mut chunk = Chunk::new();
        for item in view.store.scan(&self.span, Direction::Up) {
            let item = item?;
            let key = match &self.index {
                Some(name) => index::parse(view, name, item.key()).map(|found| found.primary),
                None => Some(view.keys.original(item.key())),
            };
            let Some(key) = key else { continue };
            let counted = match (self.shape, &self.index) {
                (Shape::Keys, _) => {
                    chunk.push_key(&key);
                    0
                }
                (Shape::Records, None) => chunk.push_record(with_key(key), item.value(), true)?,
                (Shape::Records, Some(_)) => {
                    let stored_key = view.keys.stored(&key);
                    let push = |stored: &[u8]| chunk.push_record(with_key(key), stored, true);
                    view.store.get(&stored_key, push)?.unwrap_or(0)
                }
            };
            chunk.counted_bytes += counted;
            if chunk.is_full() || (self.shape == Shape::Records && chunk.items == CHUNK_RECORDS) {
                self.span.start = successor(item.key());
                chunk.is_last = false;
                break;
            }
        }
        if self.end_inclusive && (chunk.items > 0 || !self.has_answered) {
            prost::encoding::bool::encode(END_INCLUSIVE_FIELD, &true, &mut chunk.frame);
        }
        self.has_answered = true;
        Ok(chunk)
    }
}
