//! The records again, each with its partition key and index entries, as internal keys that are not
//! stored. `docs/server.md` has their format.

use bytes::Bytes;
use oxeye_proto::internal::{RECORDS, escape};
use oxeye_proto::messages::RangeRequest;

use super::Keyspace;
use super::record::Record;
use crate::store::{Direction, Span};

const DIGITS: &[u8; 16] = b"0123456789abcdef";

/// The range of such keys that is asked for.
pub(super) struct Placed {
    prefix: Vec<u8>,
    start: Bytes,
    end: Bytes,
    end_inclusive: bool,
}

impl Placed {
    /// Also returns the records that can be in the range.
    pub(super) fn of(keys: Keyspace, request: &RangeRequest) -> Option<(Self, Span)> {
        if !request.include_internal_keys || request.secondary_index_name.is_some() {
            return None;
        }
        let digits = request.start_inclusive.strip_prefix(RECORDS.as_bytes())?;
        let (prefix, mut span): (Vec<_>, _) = (from_hex(digits).collect(), keys.records());
        span.start.extend(from_hex(digits[2 * prefix.len()..].strip_prefix(b"-")?));
        span.start = span.start.max(keys.lowest_with(&prefix));
        let (start, end) = (request.start_inclusive.clone(), request.end_exclusive.clone());
        Some((Self { prefix, start, end, end_inclusive: request.end_inclusive }, span))
    }

    /// Where to go on, if the record at `stored` and those next to it lack the prefix.
    pub(super) fn leap(&self, keys: Keyspace, stored: &[u8]) -> Option<Vec<u8>> {
        if keys.is_among(&self.prefix, stored) {
            return None;
        }
        let next = keys.next_level(&self.prefix, stored, Direction::Up);
        Some(next.map_or(keys.records().end, |level| level.start))
    }

    /// The key that shows the record at `stored`, if that is in the range.
    pub(super) fn key(&self, keys: Keyspace, stored: &[u8]) -> Option<Vec<u8>> {
        let (prefix, place) = (to_hex(&self.prefix), to_hex(&stored[keys.records().start.len()..]));
        let key: Vec<_> = RECORDS.bytes().chain(prefix).chain([b'-']).chain(place).collect();
        let to_end = keys.order.compare(&key, &self.end);
        let is_below_end =
            if self.end_inclusive { to_end.is_le() } else { self.end.is_empty() || to_end.is_lt() };
        let is_within = is_below_end && keys.order.compare(&key, &self.start).is_ge();
        (is_within && keys.original(stored).starts_with(&self.prefix)).then_some(key)
    }
}

/// The key of the record that a get of `key` shows, if `key` is one of these.
pub(super) fn record_key(key: &[u8]) -> Option<Vec<u8>> {
    let digits = key.strip_prefix(RECORDS.as_bytes())?;
    Some(from_hex(digits).collect::<Vec<_>>()).filter(|key| 2 * key.len() == digits.len())
}

fn to_hex(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().flat_map(|byte| [byte >> 4, byte & 15].map(|it| DIGITS[usize::from(it)]))
}

/// Stops at the first pair that is not of digits.
fn from_hex(digits: &[u8]) -> impl Iterator<Item = u8> {
    let digit = |byte| DIGITS.iter().position(|&digit| digit == byte);
    let pairs = digits.as_chunks().0.iter();
    pairs.map_while(move |&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8))
}

/// What comes before the record's value.
pub(super) fn first_line(key: &[u8], record: &Record) -> Vec<u8> {
    let mut line: Vec<_> = escape(key).collect();
    if let Some(partition_key) = &record.partition_key {
        line.push(b' ');
        line.extend(escape(partition_key));
    }
    for index in &record.indexes {
        line.push(b'\t');
        line.extend(escape(&index.index_name).chain([b' ']).chain(escape(&index.secondary_key)));
    }
    line.push(b'\n');
    line
}
