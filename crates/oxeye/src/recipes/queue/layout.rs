//! Version 1 of the records of a lock or an election. `docs/formats.md` describes it for other
//! clients.

use oxeye_proto::sequence;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::types::{Key, Record, Value};

/// What every key starts with.
pub(in crate::recipes) const ROOT: &str = "/oxeye/";
/// A range that holds the entries of every queue, in either key order.
pub(super) const ALL_ENTRIES: (&str, &str) = ("/oxeye/election/a/a/a", "/oxeye/lock/z/a/a");
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A longer name is replaced by its hash, so that no name is too long for a key.
const LONGEST_NAME: usize = 1024;
const ID_DIGITS: usize = 32;

/// The keys of one queue. They are one sequence, whose prefix is also their partition key.
#[derive(Clone, Debug)]
pub(in crate::recipes) struct Layout {
    pub(in crate::recipes) prefix: Key,
}

impl Layout {
    /// An escaped name has no slash, so one name's keys never lie among another's.
    pub(in crate::recipes) fn new(kind: &str, name: &[u8]) -> Self {
        let name = match name.len() {
            ..=LONGEST_NAME => percent_encode(name, ESCAPED).to_string(),
            _ => format!("#{:032x}", xxhash_rust::xxh3::xxh3_128(name)),
        };
        Self { prefix: format!("{ROOT}{kind}/v1/{name}/entry").into() }
    }

    /// The queue that has an entry with this key.
    pub(super) fn of(key: &[u8]) -> Option<Self> {
        Some(Self { prefix: key[..key.iter().rposition(|&byte| byte == b'-')?].into() })
    }

    pub(in crate::recipes) fn key(&self, number: u64) -> Key {
        sequence::key(&self.prefix, number).into()
    }

    pub(in crate::recipes) fn number(&self, key: &[u8]) -> Option<u64> {
        let digits = key.strip_prefix(&*self.prefix)?.strip_prefix(b"-")?;
        str::from_utf8(digits).ok()?.parse().ok()
    }
}

/// What tells one attempt's entry from all others, also when its put was never answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AttemptId(pub(super) u128);

impl AttemptId {
    pub(super) fn of(record: &Record) -> Option<Self> {
        let digits = str::from_utf8(record.value.get(..ID_DIGITS)?).ok()?;
        u128::from_str_radix(digits, 16).ok().map(Self)
    }

    /// A version id that no other record has. A shard's counter goes back in a restore and in a
    /// split, so its ids would not tell this claim from a later one with the same key. These lie far
    /// above the counter, and still fit a JSON number.
    pub(super) fn version_id(self) -> i64 {
        (1 << 52) | (self.0 as i64 & ((1 << 52) - 1))
    }

    pub(super) fn entry_value(self, payload: &[u8]) -> Value {
        [format!("{:032x}", self.0).as_bytes(), payload].concat().into()
    }
}

/// Whether somebody holds or waits by this entry. The others are floors and released claims.
pub(super) fn is_claim(record: &Record) -> bool {
    record.version.is_ephemeral() && !record.value.is_empty()
}

/// What a candidate has put behind its attempt's id.
pub(in crate::recipes) fn payload(record: &Record) -> Value {
    record.value.get(ID_DIGITS..).unwrap_or_default().into()
}

/// The value of `claim`, with another payload.
pub(super) fn with_payload(claim: &Record, payload: &[u8]) -> Value {
    [&claim.value[..ID_DIGITS], payload].concat().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other clients rely on these bytes, so they never change.
    #[test]
    fn version_1_has_these_keys_and_values() {
        let layout = Layout::new("lock", "/a b-é".as_bytes());
        assert_eq!(layout.key(7), "/oxeye/lock/v1/%2Fa%20b-%C3%A9/entry-00000000000000000007");
        assert_eq!(layout.number(&layout.key(7)), Some(7));
        assert_eq!(AttemptId(0xab).entry_value(b"me"), "000000000000000000000000000000abme");
        assert_eq!(
            Layout::new("lock", &[b'x'; 1025]).prefix,
            "/oxeye/lock/v1/#ae69e0b3ccd9c7399cd2e05a61b8a761/entry"
        );
    }
}
