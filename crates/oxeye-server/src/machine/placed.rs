//! The records again, each with its partition key, as a range of internal keys that is not stored.
//!
//! A key there is [`RECORDS`] and the record's place in the order, in hexadecimal. Its value is
//! the record's key and, after a space, its partition key if it has one, both percent-escaped;
//! then a line feed and the record's value. Only a range that starts among these keys sees them.

use bytes::Bytes;
use oxeye_proto::internal::{RECORDS, escape};
use oxeye_proto::messages::RangeRequest;

use super::Keyspace;
use super::record::Record;
use crate::store::Span;

const DIGITS: &[u8; 16] = b"0123456789abcdef";

/// The range of such keys that is asked for.
pub(super) struct Placed {
    start: Bytes,
    end: Bytes,
    end_inclusive: bool,
}

impl Placed {
    /// Also returns the records that can be in the range.
    pub(super) fn of(keys: Keyspace, request: &RangeRequest) -> Option<(Self, Span)> {
        let digits = request.start_inclusive.strip_prefix(RECORDS.as_bytes())?;
        let digit = |byte| DIGITS.iter().position(|&digit| digit == byte);
        let place = digits.as_chunks().0.iter();
        let mut span = keys.records();
        span.start
            .extend(place.map_while(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8)));
        let (start, end) = (request.start_inclusive.clone(), request.end_exclusive.clone());
        let placed = Self { start, end, end_inclusive: request.end_inclusive };
        (request.include_internal_keys && request.secondary_index_name.is_none())
            .then_some((placed, span))
    }

    /// The key that shows the record at `stored`, if that is in the range.
    pub(super) fn key(&self, keys: Keyspace, stored: &[u8]) -> Option<Vec<u8>> {
        let place = stored[keys.records().start.len()..].iter();
        let digits =
            place.flat_map(|byte| [byte >> 4, byte & 15].map(|it| DIGITS[usize::from(it)]));
        let key: Vec<_> = RECORDS.bytes().chain(digits).collect();
        let to_end = keys.order.compare(&key, &self.end);
        let is_within =
            if self.end_inclusive { to_end.is_le() } else { self.end.is_empty() || to_end.is_lt() };
        (is_within && keys.order.compare(&key, &self.start).is_ge()).then_some(key)
    }
}

/// What comes before the record's value.
pub(super) fn first_line(key: &[u8], record: &Record) -> Vec<u8> {
    let mut line: Vec<_> = escape(key).collect();
    if let Some(partition_key) = &record.partition_key {
        line.push(b' ');
        line.extend(escape(partition_key));
    }
    line.push(b'\n');
    line
}
