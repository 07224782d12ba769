//! The entries of an index: their order, and the live records behind them.
//!
//! They are read as the internal keys that they are. Unlike the server's own index scan, those tell
//! the secondary key, by which shards are merged, and a malformed entry cannot crash v0.17.1.

use std::cmp::Ordering;

use bytes::Bytes;
use oxeye_proto::internal::{self, INDEX_SEPARATOR};
use oxeye_proto::messages::GetResponse;
use oxeye_proto::order::slashes;

use crate::cluster::{Cluster, ShardKey, direct};
use crate::requests::write::stamp;
use crate::transport::exact;
use crate::types::{Key, KeyOrder, Record, Result};

/// The most entries whose records are fetched at once.
pub(super) const PER_READ: usize = 128;

/// Compares two secondary keys. They sort as keys do, but that every slash counts.
pub(super) fn compare(order: KeyOrder, a: &[u8], b: &[u8]) -> Ordering {
    compare_on_level(order, a, b, slashes(b))
}

/// Compares a secondary key with a range's bound, where `p//` ends the children of `p`.
pub(super) fn compare_with_bound(order: KeyOrder, secondary: &[u8], bound: &[u8]) -> Ordering {
    compare_on_level(order, secondary, bound, slashes(bound) - usize::from(bound.ends_with(b"//")))
}

fn compare_on_level(order: KeyOrder, a: &[u8], b: &[u8], level: usize) -> Ordering {
    let raise = |&byte: &u8| if byte == b'/' { u8::MAX } else { byte };
    match order {
        KeyOrder::Natural => a.cmp(b),
        KeyOrder::Hierarchical => {
            slashes(a).cmp(&level).then_with(|| a.iter().map(raise).cmp(b.iter().map(raise)))
        }
    }
}

/// The stored key that is `secondary` followed by `byte`. The entries of `secondary` lie between
/// those for 1 and for 2. Those between 0 and 1 are of greater keys, which go on with a zero byte.
pub(super) fn bound(name: &[u8], secondary: &[u8], byte: u8) -> Bytes {
    internal::index_bound(name, &[secondary, &[byte]].concat()).into()
}

/// A stored key above the entries of all secondary keys below `end`, which is stored as `place`.
///
/// It lies beyond `place` if `end` has a byte that is not above the separator: the entries of `bob`
/// come after `bob\0`.
pub(super) fn end_of(order: KeyOrder, name: &[u8], end: &[u8], place: Bytes) -> Bytes {
    let last_segment = end.iter().rposition(|&byte| byte == b'/').map_or(0, |at| at + 1);
    let past_stem = |from: usize| {
        let low = end[from..].iter().position(|&byte| byte <= INDEX_SEPARATOR)?;
        Some(bound(name, &end[..from + low], INDEX_SEPARATOR + 1))
    };
    let ends = [0, last_segment].into_iter().filter_map(past_stem);
    ends.fold(place, |a, b| std::cmp::max_by(a, b, |a, b| order.compare(a, b)))
}

/// The record of each entry, if it is live and still has the entry.
///
/// The entry is read again after its record, in case that has left the index meanwhile. Oxia also
/// keeps the entries of an ended session's records, whose keys may have been used again since.
pub(super) async fn records(
    cluster: &Cluster,
    shard: ShardKey,
    name: &Key,
    entries: &[Bytes],
    values: bool,
) -> Result<Vec<Option<Record>>> {
    if entries.is_empty() {
        return Ok(Vec::new());
    }
    let parse = |entry| internal::parse_index_entry(name, entry).unwrap_or_default();
    let parsed: Vec<_> = entries.iter().map(|entry| parse(entry)).collect();
    let gets = (entries.iter().zip(&parsed))
        .flat_map(|(entry, (_, key))| [exact(key.clone(), values), exact(entry.clone(), true)]);
    let gets = gets.chain([exact(internal::TERM, false)]).collect();
    let mut replies = direct::read(cluster, shard, gets).await?;
    if !replies.pop().as_ref().is_some_and(direct::is_ok) {
        return Err(direct::hidden().on_shard(shard.id));
    }
    let mut replies = replies.into_iter();
    let live = |(secondary, key): (&[u8], Vec<u8>)| {
        let (record, entry) = (replies.next()?, replies.next()?);
        let record =
            direct::is_ok(&record).then(|| Record::from_wire(record, key.into(), shard.id))?;
        let entry = from_wire(entry, shard)?;
        let record = Record { index_key: Some(secondary.into()), ..record };
        (!stamp::is_left_over(&entry, &record)).then_some(record)
    };
    Ok(parsed.into_iter().map(live).collect())
}

fn from_wire(entry: GetResponse, shard: ShardKey) -> Option<Record> {
    direct::is_ok(&entry).then(|| Record::from_wire(entry, Key::default(), shard.id))
}
