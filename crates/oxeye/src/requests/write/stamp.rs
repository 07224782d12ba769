//! Stamps, which tell an index entry that Oxia left behind from one that a later record made.
//!
//! When a session ends, Oxia deletes its records but not their index entries. If a key is then used
//! again, the old entries lead to a record that never had them, and no read shows that.
//!
//! An entry is an internal key whose value Oxia never reads. So each entry of an ephemeral put is
//! given a value, in the same batch and right after that put. Any later put that has the entry, by
//! any client, empties it again. A record that is newer than its entry's stamp thus lacks the entry.

use oxeye_proto::internal;
use oxeye_proto::messages::PutRequest;

use crate::types::Record;

/// The version of this format.
const STAMP: &[u8] = b"1";
/// The most that a stamp adds to a request, besides its key and its partition key.
pub(super) const OVERHEAD: usize = 40;

/// The stamps for the entries that `put` gives the record `key`.
pub(super) fn puts(
    key: &[u8],
    put: &PutRequest,
    op_index: u32,
) -> impl Iterator<Item = PutRequest> {
    put.secondary_indexes.iter().map(move |index| PutRequest {
        key: internal::index_entry(&index.index_name, &index.secondary_key, key).into(),
        value: STAMP.into(),
        // An empty entry reads as version 0. After a put that failed, this makes no entry.
        expected_version_id: Some(0),
        // A split replays it on the child that gets the record.
        partition_key: Some(put.partition_key.clone().unwrap_or_else(|| key.to_vec().into())),
        // The stamp must not look older than its record.
        override_version_id: put.override_version_id,
        op_index,
        ..PutRequest::default()
    })
}

/// Whether `record` was written after its index `entry` got a stamp.
pub(crate) fn is_left_over(entry: &Record, record: &Record) -> bool {
    let written = |it: &Record| (it.version.modified_ms, it.version.id);
    entry.value == STAMP && written(record) > written(entry)
}

#[cfg(test)]
mod tests {
    use oxeye_proto::hash::HashRange;
    use oxeye_proto::messages::{
        PutResponse, SecondaryIndex, Version, WriteRequest, WriteResponse,
    };
    use prost::Message;

    use super::super::batch::Batch;
    use super::super::job::{Operation, PutOptions, WriteJob};
    use super::super::response::Response;
    use super::*;
    use crate::cluster::Target;
    use crate::requests::batching::Ticket;

    #[test]
    fn stamps_follow_their_put_and_their_outcomes_go_to_nobody() {
        let mut batch = Batch::default();
        for (key, stamped) in [("/plain", false), ("/e", true)] {
            let index = |key| SecondaryIndex { index_name: "i".into(), secondary_key: key };
            let mut options = Box::new(PutOptions { stamped, ..PutOptions::default() });
            options.request.secondary_indexes = vec![index("a".into()), index("b".into())];
            options.request.override_version_id = Some(1000);
            let put = Operation::Put { value: "v".into(), options: Some(options) };
            let ticket = Ticket::new(&Target::Auto, || HashRange::ALL);
            batch.push(WriteJob::new(ticket, key.into(), put, Default::default()));
        }
        let puts =
            WriteRequest::decode(&batch.encode(0)[oxeye_proto::frame::HEADER..]).unwrap().puts;
        let keys: Vec<_> = puts.iter().map(|put| &put.key).collect();
        assert_eq!(keys, ["/plain", "/e", "__oxia/idx/i/a\x01%2Fe", "__oxia/idx/i/b\x01%2Fe"]);
        assert_eq!((&puts[3].value[..], puts[3].expected_version_id), (STAMP, Some(0)));
        assert_eq!(puts[3].override_version_id, Some(1000));
        assert_eq!((puts[3].partition_key.as_ref(), puts[3].op_index), (Some(&puts[1].key), 1));

        let outcomes = |count| {
            let version = |version_id| Some(Version { version_id, ..Version::default() });
            let puts =
                (0..count).map(|id| PutResponse { version: version(id), ..Default::default() });
            WriteResponse { puts: puts.collect(), ..Default::default() }.encode_to_vec().into()
        };
        let mut written = crate::cluster::Written::default();
        Response::to(&batch.jobs, &outcomes(4)).unwrap().note(&mut written);
        assert_eq!(written.version_id, Some(1));
        assert!([2, 3, 5].map(outcomes).iter().all(|it| Response::to(&batch.jobs, it).is_err()));
    }
}
