//! The keys under which a shard keeps its own state, some of which clients read.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

/// What every internal key starts with.
pub const PREFIX: &[u8] = b"__oxia/";
/// Holds the last applied offset in decimal. Absent on a new shard.
pub const COMMIT_OFFSET: &[u8] = b"__oxia/commit-offset";
/// Holds the last version id. Its timestamp is that of the newest notification batch.
pub const LAST_VERSION_ID: &[u8] = b"__oxia/last-version-id";
/// Holds the number of the leader's election in decimal.
pub const TERM: &[u8] = b"__oxia/term";
/// Holds the shard's settings. Its place among the keys reveals the key order.
pub const TERM_OPTIONS: &[u8] = b"__oxia/term-options";
/// Only oxeye's server has it, with the value `oxeye`. A get finds it, and no range does.
pub const OXEYE_SERVER: &[u8] = b"__oxia/oxeye-server";
/// What the keys start with under which oxeye's server shows its records with their partition
/// keys, to a range that starts here.
pub const RECORDS: &str = "__oxia/records/";
/// What the keys of stored notification batches start with.
pub const NOTIFICATIONS: &str = "__oxia/notifications/";
/// What the keys of sessions, and of their links to records, start with.
pub const SESSIONS: &str = "__oxia/session/";
/// What the keys of index entries start with.
pub const INDEXES: &str = "__oxia/idx/";
/// The byte between an index entry's secondary key and its primary key.
pub const INDEX_SEPARATOR: u8 = 0x01;

const ESCAPED: &AsciiSet = &{
    let (kept, mut set, mut index) = (b"-_.~$&+=:@", NON_ALPHANUMERIC.remove(b'-'), 0);
    while index < kept.len() {
        set = set.remove(kept[index]);
        index += 1;
    }
    set
};

/// Whether `key` is internal.
#[inline]
pub fn is_internal(key: &[u8]) -> bool {
    key.starts_with(PREFIX)
}

/// The key of the notification batch at `offset`.
pub fn notification_key(offset: i64) -> Vec<u8> {
    format!("{NOTIFICATIONS}{offset:016x}").into_bytes()
}

/// The offset in a notification batch's key.
pub fn notification_offset(key: &[u8]) -> Option<i64> {
    hex_after(NOTIFICATIONS, key)
}

/// The number in the value of a counter such as [`COMMIT_OFFSET`].
pub fn number(value: &[u8]) -> Option<i64> {
    str::from_utf8(value).ok()?.parse().ok()
}

/// The key of a session.
pub fn session_key(id: i64) -> Vec<u8> {
    format!("{SESSIONS}{id:016x}").into_bytes()
}

/// The id in a session's key.
pub fn session_id(key: &[u8]) -> Option<i64> {
    hex_after(SESSIONS, key)
}

fn hex_after(prefix: &str, key: &[u8]) -> Option<i64> {
    let digits = str::from_utf8(key.strip_prefix(prefix.as_bytes())?).ok()?;
    i64::from_str_radix(digits, 16).ok()
}

/// A primary key as it stands in index entries and session links.
pub fn escape(key: &[u8]) -> impl Iterator<Item = u8> {
    percent_encode(key, ESCAPED).flat_map(str::bytes)
}

/// The reverse of [`escape`].
pub fn unescape(escaped: &[u8]) -> Vec<u8> {
    percent_decode(escaped).collect()
}

/// The place of `secondary` in the index `name`. With an empty one, the index's own prefix.
pub fn index_bound(name: &[u8], secondary: &[u8]) -> Vec<u8> {
    [INDEXES.as_bytes(), name, b"/", secondary].concat()
}

/// The key of an index entry.
pub fn index_entry(name: &[u8], secondary: &[u8], primary: &[u8]) -> Vec<u8> {
    let mut key = index_bound(name, secondary);
    key.push(INDEX_SEPARATOR);
    key.extend(escape(primary));
    key
}

/// The secondary and the primary key of `entry`, if it is an entry of the index `name`.
pub fn parse_index_entry<'a>(name: &[u8], entry: &'a [u8]) -> Option<(&'a [u8], Vec<u8>)> {
    let rest = entry.strip_prefix(INDEXES.as_bytes())?.strip_prefix(name)?.strip_prefix(b"/")?;
    let separator = rest.iter().rposition(|&byte| byte == INDEX_SEPARATOR)?;
    Some((&rest[..separator], unescape(&rest[separator + 1..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_entry_escapes_its_primary_key_and_reads_back() {
        let entry = index_entry(b"i", b"k/1", "/a b-é@".as_bytes());
        assert_eq!(entry, b"__oxia/idx/i/k/1\x01%2Fa%20b-%C3%A9@");
        assert_eq!(parse_index_entry(b"i", &entry), Some((&b"k/1"[..], "/a b-é@".into())));
        assert_eq!(parse_index_entry(b"i2", &entry), None);
    }

    #[test]
    fn offsets_are_sixteen_hex_digits() {
        assert_eq!(notification_key(26), b"__oxia/notifications/000000000000001a");
        assert_eq!(notification_offset(&notification_key(26)), Some(26));
    }
}
