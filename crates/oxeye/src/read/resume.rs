//! Where a scan goes on after its call was cut.
//!
//! That is its last key, unless Oxia garbled it. Under the hierarchical order, a byte 0xFF in a key
//! with a slash comes back as another slash. Such a key looks deeper than it is, and going on from
//! there would skip the rest of its level.

use bytes::Bytes;
use oxeye_proto::internal;
use oxeye_proto::order::slashes;

use super::direct::{self, exact, is_ok};
use super::plan::Span;
use crate::context::Context;
use crate::routing::ShardKey;
use crate::{Error, KeyOrder, Result};

/// The most levels on which a key is looked for.
const LEVELS: usize = 256;

/// A bound in the place of `last`, which a scan of `span` has returned.
pub(super) async fn place_of(
    context: &Context,
    shard: ShardKey,
    span: &Span,
    last: &Bytes,
) -> Result<Bytes> {
    let is_escaped = internal::is_internal(last) && !last.starts_with(internal::INDEXES.as_bytes());
    if slashes(last) < 2 || last.contains(&0xFF) || is_escaped {
        return Ok(last.clone());
    }
    let order = context.key_order().await.ok();
    if order == Some(KeyOrder::Natural) {
        return Ok(last.clone());
    }
    let compare = |a: &Bytes, b: &Bytes| KeyOrder::Hierarchical.compare(a, b);
    let is_inside = |key: &Bytes| {
        order.is_none()
            || (compare(key, &span.start).is_ge()
                && (span.end.is_empty() || compare(key, &span.end).is_lt()))
    };
    let mut places: Vec<_> = spellings(last).filter(is_inside).take(LEVELS + 1).collect();
    places.dedup_by(|a, b| compare(a, b).is_eq());
    if (2..=LEVELS).contains(&places.len()) {
        let gets = places.iter().map(|key| exact(key.clone(), false)).collect();
        let mut replies = direct::read(context, shard, gets).await?.into_iter();
        places.retain(|_| replies.next().as_ref().is_some_and(is_ok));
    }
    match &places[..] {
        [place] => Ok(place.clone()),
        _ if direct::is_oxeye(context, shard).await.unwrap_or(false) => Ok(last.clone()),
        _ => Err(Error::unavailable("the scan was cut, and its last key no longer shows where")),
    }
}

/// `key`, and then a key for each lower level that reads back as `key`. All such keys of one level
/// are the same to the server.
fn spellings(key: &Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::successors(Some(key.clone()), |key| {
        let mut lower = key.to_vec();
        *lower.iter_mut().rfind(|byte| **byte == b'/')? = 0xFF;
        lower.contains(&b'/').then(|| lower.into())
    })
}

/// Whether `key`, at the start of a resumed scan, was returned before the cut. On oxeye's server,
/// keys that differ only in 0xFF and `/` can share a place, in the order of their bytes.
pub(super) fn is_repeat(key: &[u8], last: &[u8]) -> bool {
    key <= last && KeyOrder::Hierarchical.compare(key, last).is_eq()
}
