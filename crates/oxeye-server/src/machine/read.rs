//! Read, List and RangeScan, a response message at a time.

use std::io;

use bytes::Bytes;
use oxeye_proto::messages::{GetRequest, GetResponse, KeyComparisonType as Comparison};
use oxeye_proto::messages::{RangeRequest, Status};
use oxeye_proto::{frame, internal};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};

use super::keys::successor;
use super::placed::{self, Placed};
use super::record::{NO_VERSION, Record};
use super::{Keyspace, View, index};
use crate::budget::Room;
use crate::store::{Direction, Span, Value};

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
    pub(crate) room: Room,
    frame: Vec<u8>,
    counted_bytes: usize,
    /// The number of keys or records in it.
    pub(crate) items: usize,
    /// Whether the response ends with it.
    pub(crate) is_last: bool,
}

impl Chunk {
    pub(crate) fn new(room: Room) -> Self {
        Self { room, frame: vec![0; frame::HEADER], counted_bytes: 0, items: 0, is_last: true }
    }

    /// The message as a gRPC frame, unless it is empty, and the memory that it holds.
    pub(crate) fn into_frame(self) -> (Option<Bytes>, Room) {
        ((self.frame.len() > frame::HEADER).then(|| frame::seal(self.frame)), self.room)
    }

    fn is_full(&self) -> bool {
        self.counted_bytes >= CHUNK_BYTES || self.frame.len() >= CHUNK_TOTAL_BYTES
    }

    /// Starts an item of `length` bytes, if there is room for it.
    fn begin_item(&mut self, length: usize) -> bool {
        let fits = self.room.admits(self.frame.len() + 1 + with_prefix(length), self.items > 0);
        if fits {
            self.frame.reserve(1 + with_prefix(length));
            self.begin_field(ITEMS_FIELD, length);
            self.items += 1;
        }
        fits
    }

    fn begin_field(&mut self, field: u32, length: usize) {
        encode_key(field, WireType::LengthDelimited, &mut self.frame);
        encode_varint(length as u64, &mut self.frame);
    }

    fn push_key(&mut self, key: &[u8]) -> Pushed {
        self.begin_item(key.len()).then(|| {
            self.frame.extend_from_slice(key);
            with_prefix(key.len())
        })
    }

    /// Adds `response`, completed from the `stored` record.
    fn push_record(
        &mut self,
        mut response: GetResponse,
        stored: Value<'_>,
        content: Content<'_>,
    ) -> io::Result<Pushed> {
        let mut bytes = stored.start()?;
        let parse =
            |bytes: &[u8]| Record::parse(bytes).map(|(it, rest)| (it, bytes.len() - rest.len()));
        let (record, start) = parse(&bytes).or_else(|_| parse(&stored.bytes()?))?;
        let (line, start) = match content {
            Content::Nothing => (Vec::new(), stored.len()),
            Content::Value => (Vec::new(), start),
            Content::Placed(key) => (placed::first_line(key, &record), start),
        };
        response.version = Some(record.into_version());
        let length = line.len() + stored.len() - start;
        if !self.begin_response(&response, length) {
            return Ok(None);
        }
        self.frame.extend_from_slice(&line);
        if start < stored.len() {
            if bytes.len() < stored.len() {
                bytes = stored.bytes()?;
            }
            self.frame.extend_from_slice(&bytes[start..]);
        }
        Ok(Some(length))
    }

    /// Adds all of a response but for the `length` bytes of its value, if there is room.
    fn begin_response(&mut self, response: &GetResponse, length: usize) -> bool {
        let value_field = if length == 0 { 0 } else { 1 + with_prefix(length) };
        let fits = self.begin_item(response.encoded_len() + value_field);
        if fits {
            response.encode(&mut self.frame).expect("a vector grows as needed");
            if length > 0 {
                self.begin_field(VALUE_FIELD, length);
            }
        }
        fits
    }
}

/// The length of the key or value that was added, or none if there was no room.
type Pushed = Option<usize>;

/// What a response's value is.
#[derive(Clone, Copy)]
enum Content<'a> {
    Nothing,
    Value,
    /// The value after a line with this key, the partition key and the index entries.
    Placed(&'a [u8]),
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

    pub(crate) fn fill(&mut self, view: View<'_>, chunk: &mut Chunk) -> io::Result<()> {
        while !chunk.is_full()
            && let Some(request) = self.0.as_slice().first()
        {
            let pushed = get(view, request, chunk)?.unwrap_or_else(|| {
                let status = Status::KeyNotFound.into();
                chunk
                    .begin_response(&GetResponse { status, ..GetResponse::default() }, 0)
                    .then_some(0)
            });
            let Some(value_length) = pushed else { break };
            chunk.counted_bytes += with_prefix(value_length);
            self.0.next();
        }
        chunk.is_last = self.0.len() == 0;
        Ok(())
    }
}

/// Adds the record that `request` finds to `chunk`, if it finds one.
fn get(view: View<'_>, request: &GetRequest, chunk: &mut Chunk) -> io::Result<Option<Pushed>> {
    let (keys, key, comparison) = (view.keys, &request.key, request.comparison_type());
    if comparison == Comparison::Equal
        && let Some(key) = placed::record_key(key)
    {
        let content = if request.include_value { Content::Placed(&key) } else { Content::Nothing };
        let push = |stored: Value<'_>| chunk.push_record(GetResponse::default(), stored, content);
        return view.store.get(&keys.stored(&key), push);
    }
    let content = if request.include_value { Content::Value } else { Content::Nothing };
    let mut push = |response, stored: Value<'_>| chunk.push_record(response, stored, content);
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
            return push(GetResponse::default(), stored[..].into()).map(Some);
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

/// What the stored keys of a range stand for.
enum Source {
    Themselves,
    /// The records that the entries of this index point to.
    Index(Bytes),
    Placed(Placed),
}

/// The part of a List or a RangeScan that is still to be sent.
pub(crate) struct RangeReader {
    span: Span,
    source: Source,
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
        let (source, span) = match (Placed::of(keys, &request), request.secondary_index_name) {
            (Some((placed, records)), _) => (Source::Placed(placed), records),
            (None, name) => (name.map_or(Source::Themselves, Source::Index), span),
        };
        Self { span, source, shape, end_inclusive: request.end_inclusive, has_answered: false }
    }

    pub(crate) fn fill(&mut self, view: View<'_>, chunk: &mut Chunk) -> io::Result<()> {
        chunk.is_last = true;
        let mut items = view.store.scan(&self.span, Direction::Up);
        while let Some(item) = items.next().transpose()? {
            if let Source::Placed(placed) = &self.source
                && let Some(start) = placed.leap(view.keys, item.key())
            {
                items = view.store.scan(&(start..self.span.end.clone()), Direction::Up);
                continue;
            }
            let key = match &self.source {
                Source::Themselves => Some(view.keys.original(item.key())),
                Source::Index(name) => index::parse(view, name, item.key()).map(|it| it.primary),
                Source::Placed(placed) => placed.key(view.keys, item.key()),
            };
            let Some(key) = key else { continue };
            let pushed = match (self.shape, &self.source) {
                (Shape::Keys, _) => chunk.push_key(&key),
                (Shape::Records, Source::Themselves) => {
                    chunk.push_record(with_key(key), item.value(), Content::Value)?
                }
                (Shape::Records, Source::Index(_)) => {
                    let stored_key = view.keys.stored(&key);
                    let push = |stored: Value<'_>| {
                        chunk.push_record(with_key(key), stored, Content::Value)
                    };
                    view.store.get(&stored_key, push)?.unwrap_or(Some(0))
                }
                (Shape::Records, Source::Placed(_)) => {
                    let content = Content::Placed(&view.keys.original(item.key()));
                    chunk.push_record(with_key(key), item.value(), content)?
                }
            };
            chunk.counted_bytes += pushed.unwrap_or(0);
            let has_most = self.shape == Shape::Records && chunk.items == CHUNK_RECORDS;
            if pushed.is_none() || chunk.is_full() || has_most {
                // Without an item, the next try may be on a later snapshot.
                if chunk.items > 0 {
                    self.span.start = pushed.map_or(item.key().to_vec(), |_| successor(item.key()));
                }
                chunk.is_last = false;
                break;
            }
        }
        if self.end_inclusive && (chunk.items > 0 || chunk.is_last && !self.has_answered) {
            prost::encoding::bool::encode(END_INCLUSIVE_FIELD, &true, &mut chunk.frame);
            self.has_answered = true;
        }
        Ok(())
    }
}
