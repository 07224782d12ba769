//! A shard as its subscribers see it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use bytes::Bytes;
use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::lock;
use crate::machine::Keyspace;
use crate::store::catalog::Placement;

pub(crate) struct Shard {
    pub(crate) keys: Keyspace,
    pub(crate) placement: Placement,
    /// Cancelled when the shard is no longer served.
    pub(crate) closed: CancellationToken,
    /// Signalled after each commit.
    pub(crate) committed: Notify,
    /// The latest key of each sequence that has a subscriber.
    sequences: Mutex<BTreeMap<Bytes, latest::Sender<Bytes>>>,
}

/// One subscriber's place in [`Shard::sequences`].
pub(crate) struct SequenceWatch<'a> {
    shard: &'a Shard,
    prefix: Bytes,
    latest: Option<latest::Receiver<Bytes>>,
}

impl Shard {
    pub(super) fn new(keys: Keyspace, placement: Placement, closed: CancellationToken) -> Self {
        Self { keys, placement, closed, committed: Notify::new(), sequences: Mutex::default() }
    }

    pub(crate) fn id(&self) -> i64 {
        self.keys.shard.into()
    }

    pub(crate) fn watch_sequence(&self, prefix: Bytes) -> SequenceWatch<'_> {
        let latest = lock(&self.sequences).entry(prefix.clone()).or_default().subscribe();
        SequenceWatch { shard: self, prefix, latest: Some(latest) }
    }

    pub(super) fn announce_sequence(&self, prefix: &[u8], key: Bytes) {
        if let Some(latest) = lock(&self.sequences).get(prefix) {
            latest.send_replace(key);
        }
    }
}

impl SequenceWatch<'_> {
    /// Waits for a new key. Of several, only the latest is returned.
    pub(crate) async fn next(&mut self) -> Bytes {
        let latest = self.latest.as_mut().expect("it is taken only on drop");
        latest.changed().await.expect("the sender stays while it has a receiver");
        latest.borrow_and_update().clone()
    }
}

impl Drop for SequenceWatch<'_> {
    fn drop(&mut self) {
        let mut sequences = lock(&self.shard.sequences);
        self.latest = None;
        if sequences.get(&self.prefix).is_some_and(|latest| !latest.has_receivers()) {
            sequences.remove(&self.prefix);
        }
    }
}
