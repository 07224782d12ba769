//! One write request: what may share it, and its bytes.

use std::collections::HashSet;

use bytes::Bytes;
use oxeye_proto::frame::{self, bytes_field, bytes_field_len};
use oxeye_proto::messages::{DeleteRangeRequest, DeleteRequest};
use prost::Message;
use prost::encoding::encode_varint;

use super::job::{Operation, WriteJob};
use super::stamp;
use crate::types::Key;

/// The most that tags and lengths add to a plain put.
const FRAMING: usize = 20;

pub(super) struct Batch {
    pub(super) jobs: Vec<WriteJob>,
    bytes: usize,
    deleted: HashSet<Key>,
    has_range: bool,
}

impl Batch {
    pub(super) fn with_capacity(jobs: usize) -> Self {
        Self { jobs: Vec::with_capacity(jobs), bytes: 0, deleted: HashSet::new(), has_range: false }
    }

    /// Whether `job` can be added with no effect on the outcome.
    ///
    /// The server applies all puts, then all deletes, then all range deletes. So nothing may join
    /// that this would move ahead of an operation it could depend on.
    #[inline]
    pub(super) fn accepts(&self, job: &WriteJob, max_bytes: usize) -> bool {
        let keeps_order = match &job.operation {
            Operation::Put { .. } if self.deleted.is_empty() => !self.has_range,
            Operation::Put { .. } => {
                !self.has_range && !job.is_sequence() && !self.deleted.contains(&job.key)
            }
            Operation::Delete { .. } => !self.has_range,
            // A range shares its event with its start key, and only the last of the two is told.
            Operation::DeleteRange { .. } => self.jobs.iter().all(|other| other.key != job.key),
        };
        self.jobs.is_empty() || (keeps_order && self.bytes + job.size() <= max_bytes)
    }

    #[inline]
    pub(super) fn push(&mut self, job: WriteJob) {
        match &job.operation {
            Operation::Put { .. } => {}
            Operation::Delete { .. } => drop(self.deleted.insert(job.key.clone())),
            Operation::DeleteRange { .. } => self.has_range = true,
        }
        self.bytes += job.size();
        self.jobs.push(job);
    }

    /// The framed `WriteRequest`. Fields may come in any order, so each is written as it stands.
    pub(super) fn encode(&self, shard: i64) -> Bytes {
        frame::build(self.bytes + FRAMING * (self.jobs.len() + 1), |buffer| {
            prost::encoding::int64::encode(1, &shard, buffer);
            for (op_index, job) in (0..).zip(&self.jobs) {
                encode_job(job, op_index, buffer);
            }
        })
    }
}

#[inline]
fn encode_job(job: &WriteJob, op_index: u32, buffer: &mut Vec<u8>) {
    use prost::encoding::{message, uint32};
    match &job.operation {
        Operation::Put { value, options, .. } => {
            let options = options.as_ref().map(|options| &options.request);
            let length = bytes_field_len(&job.key)
                + bytes_field_len(value)
                + uint32::encoded_len(11, &op_index)
                + options.map_or(0, Message::encoded_len);
            buffer.push(2 << 3 | 2);
            encode_varint(length as u64, buffer);
            bytes_field(1, &job.key, buffer);
            bytes_field(2, value, buffer);
            options.inspect(|options| options.encode_raw(buffer));
            uint32::encode(11, &op_index, buffer);
            if let Some(put) = options.filter(|_| job.stamps() > 0) {
                stamp::puts(&job.key, put, op_index).for_each(|it| message::encode(2, &it, buffer));
            }
        }
        Operation::Delete { expected, partition_key, .. } => {
            let (key, partition_key) = (job.key.clone().into(), partition_key.as_deref().cloned());
            let delete =
                DeleteRequest { key, expected_version_id: *expected, partition_key, op_index };
            message::encode(3, &delete, buffer);
        }
        Operation::DeleteRange { end, .. } => {
            let (start_inclusive, end_exclusive) = (job.key.clone().into(), end.clone().into());
            message::encode(
                4,
                &DeleteRangeRequest { start_inclusive, end_exclusive, op_index },
                buffer,
            );
        }
    }
}
