//! Tells subscriptions that this client has written, so that they can miss its event sooner.

use std::collections::BTreeMap;
use std::sync::Mutex;

use oxeye_proto::latest;

use crate::runtime::lock;

/// The last batch that a shard acknowledged.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Written {
    /// The last version id in it, if it has a put.
    pub(crate) version_id: Option<i64>,
    /// How many batches so far had a sequence put.
    pub(crate) sequences: u64,
}

#[derive(Default)]
pub(crate) struct OwnWrites(Mutex<BTreeMap<i64, latest::Sender<Written>>>);

impl OwnWrites {
    pub(crate) fn of(&self, shard: i64) -> latest::Sender<Written> {
        lock(&self.0).entry(shard).or_default().clone()
    }
}
