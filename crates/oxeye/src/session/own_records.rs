//! A session's own records as its proof, for a token that may touch nothing else.

use std::collections::VecDeque;

use bytes::Bytes;
use oxeye_proto::messages::Version;

use super::Session;
use super::ownership::SessionAt;
use crate::runtime::lock;
use crate::transport::exact;
use crate::types::Result;

/// How many of its latest records a session remembers.
const KEPT: usize = 16;

/// Records that the client has put in a session and not touched since, with their creation times.
#[derive(Default)]
pub(super) struct OwnRecords(VecDeque<(Bytes, u64)>);

impl Session {
    /// Notes what a write of this client's has left at `key`.
    pub(crate) fn note_record(&self, key: &[u8], version: Option<Version>) {
        let OwnRecords(records) = &mut *lock(&self.0.own_records);
        records.retain(|(known, _)| known != key);
        if let Some(version) = version.filter(|it| it.session_id == Some(self.id())) {
            records.truncate(KEPT - 1);
            records.push_front((Bytes::copy_from_slice(key), version.created_timestamp));
        }
    }

    /// Notes a range delete of this client's.
    pub(crate) fn forget_records(&self) {
        lock(&self.0.own_records).0.clear();
    }
}

impl SessionAt<'_> {
    /// Whether one of the session's records is still stored. There is no answer if it has none.
    pub(super) async fn has_own_record(self) -> Result<Option<bool>> {
        let Self { cluster, shard, session, .. } = self;
        let records = lock(&session.0.own_records).0.clone();
        if records.is_empty() {
            return Ok(None);
        }
        let get = |(key, _): &(Bytes, u64)| exact(key.clone(), false);
        let gets: Vec<_> = records.iter().map(get).collect();
        // After a split they may all be on the other child.
        let owners = cluster.owners(session.0.shard.hashes);
        let others = owners.await?.into_iter().filter(|&other| other != shard);
        for place in std::iter::once(shard).chain(others) {
            let replies = self.read_on(place, gets.clone()).await?;
            let mut stored = replies.iter().zip(&records);
            if stored.any(|(reply, (_, created))| {
                reply.version.as_ref().is_some_and(|it| {
                    (it.session_id, it.created_timestamp) == (Some(session.id()), *created)
                        && it.client_identity.as_ref() == Some(&cluster.identity)
                })
            }) {
                return Ok(Some(true));
            }
        }
        // The client may have replaced them meanwhile.
        let left = &lock(&session.0.own_records).0;
        Ok((*left == records).then_some(false))
    }
}
