//! Finding the keys that Oxia garbles in a scan or a nearest get.
//!
//! Under the hierarchical order, a byte 0xFF in a key with a slash comes back as another slash. Such
//! a key looks deeper than it is, so it shows as a step to a new level, and only those steps need a
//! look. Otherwise the scan would name a key that does not exist, and after a cut it would go on
//! from there and skip the rest of the true level.

use bytes::Bytes;
use oxeye_proto::internal;
use oxeye_proto::order::{level, slashes};

use crate::cluster::{Cluster, ShardKey, direct};
use crate::transport::exact;
use crate::types::{Error, ErrorKind, Key, KeyOrder, Result};

/// How many bytes of keys one read asks for, beyond its first key.
const BYTES_PER_READ: usize = 1 << 20;

/// Follows the keys of one range.
pub(super) struct Levels {
    /// The level that the range is known to have reached.
    reached: u16,
}

impl Levels {
    pub(super) fn from(start: &[u8]) -> Self {
        Self { reached: level(start) }
    }

    /// Whether `key` needs a [`check`](Self::check).
    #[inline]
    pub(super) fn doubts(&self, key: &[u8]) -> bool {
        let is_escaped =
            || internal::is_internal(key) && !key.starts_with(internal::INDEXES.as_bytes());
        level(key) > self.reached && slashes(key) >= 2 && !key.contains(&0xFF) && !is_escaped()
    }

    /// If a record that reads back as `key` is on a lower level, the error that says so.
    pub(super) async fn check(
        &mut self,
        cluster: &Cluster,
        shard: ShardKey,
        key: &Bytes,
    ) -> Result<Option<Error>> {
        let (reached, per_read) = (self.reached, 1 + BYTES_PER_READ / key.len());
        let mut lower = lower_spellings(key).take_while(|it| level(it) >= reached);
        loop {
            let keys: Vec<_> = lower.by_ref().take(per_read).collect();
            if keys.is_empty() {
                break;
            }
            let gets = keys.iter().map(|key| exact(key.clone(), false)).collect();
            let replies = direct::read(cluster, shard, gets).await?;
            if let Some((stored, _)) =
                keys.iter().zip(replies).find(|(_, reply)| direct::is_ok(reply))
            {
                if garbles(cluster, shard).await {
                    return Ok(Some(left_out(key, stored).on_shard(shard.id)));
                }
                break;
            }
            // A very deep key has a gigabyte of spellings. It is enough that it exists itself.
            if keys.len() == per_read && direct::exists(cluster, shard, key.clone()).await? {
                break;
            }
        }
        self.reached = level(key);
        Ok(None)
    }
}

/// For each lower level, a key that reads back as `key`. All such keys of one level are the same to
/// Oxia.
fn lower_spellings(key: &Bytes) -> impl Iterator<Item = Bytes> {
    let lower = |key: &Bytes| {
        let mut lower = key.to_vec();
        *lower.iter_mut().rfind(|byte| **byte == b'/')? = 0xFF;
        lower.contains(&b'/').then(|| Bytes::from(lower))
    };
    // A final `//` counts once, so the first of them can be on the key's own level.
    std::iter::successors(lower(key), lower).filter(|it| level(it) < level(key))
}

/// It does unless it is shown not to.
async fn garbles(cluster: &Cluster, shard: ShardKey) -> bool {
    cluster.key_order().await.ok() != Some(KeyOrder::Natural)
        && !direct::is_oxeye(cluster, shard).await.unwrap_or(false)
}

fn left_out(shown: &Bytes, stored: &Bytes) -> Error {
    let stored = Key::from(stored);
    let why = format_args!(
        "a record was left out, since Oxia returns the byte 0xFF in its key as `/`; on its shard, \
         the key {stored:?} reaches it"
    );
    Error::new(ErrorKind::Server, why).for_key(&shown.into())
}

/// Whether `key`, at the start of a resumed scan, was returned before the cut. On oxeye's server,
/// keys that differ only in 0xFF and `/` can share a place, in the order of their bytes.
pub(super) fn is_repeat(key: &[u8], last: &[u8]) -> bool {
    key <= last && KeyOrder::Hierarchical.compare(key, last).is_eq()
}
