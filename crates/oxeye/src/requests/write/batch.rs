//! One write request: what may share it, and its bytes.

use std::collections::HashSet;

use bytes::Bytes;
use oxeye_proto::frame::{self, bytes_field, bytes_field_len, encode_varint};
use oxeye_proto::messages::{DeleteRangeRequest, DeleteRequest};
use prost::Message;
use prost::encoding::{encoded_len_varint, message};

use super::job::{Operation, WriteJob};
use super::stamp;
use crate::types::Key;

/// The most that tags and lengths add to a plain put.
const FRAMING: usize = 20;

#[derive(Default)]
pub(super) struct Batch {
    pub(super) jobs: Vec<WriteJob>,
    /// How many writes they stand for.
    pub(super) writes: usize,
    bytes: usize,
    deleted: HashSet<Key>,
    has_range: bool,
}

impl Batch {
    /// Whether `job` can be added with no effect on the outcome.
    ///
    /// The server applies all puts, then all deletes, then all range deletes. So nothing may join
    /// that this would move ahead of an operation it could depend on.
    #[inline]
    pub(super) fn accepts(&self, job: &WriteJob, (most, max_bytes): (usize, usize)) -> bool {
        let keeps_order = match &job.operation {
            // A range shares its event with its start key, and only the last of the two is told.
            Operation::DeleteRange { .. } => {
                self.jobs.iter().flat_map(WriteJob::keys).all(|key| job.key != key)
            }
            _ if self.has_range => false,
            Operation::Delete { .. } => true,
            _ if self.deleted.is_empty() => true,
            _ => !job.is_sequence() && !job.keys().any(|key| self.deleted.contains(key)),
        };
        let fits = self.writes + job.len() <= most && self.bytes + job.size() <= max_bytes;
        self.jobs.is_empty() || (keeps_order && fits)
    }

    #[inline]
    pub(super) fn push(&mut self, job: WriteJob) {
        match &job.operation {
            Operation::Put { .. } | Operation::Puts(_) => {}
            Operation::Delete { .. } => drop(self.deleted.insert(job.key.clone())),
            Operation::DeleteRange { .. } => self.has_range = true,
        }
        (self.writes, self.bytes) = (self.writes + job.len(), self.bytes + job.size());
        self.jobs.push(job);
    }

    /// The framed `WriteRequest`. Fields may come in any order, so each is written as it stands.
    pub(super) fn encode(&self, shard: i64) -> Bytes {
        frame::build(self.bytes + FRAMING * (self.writes + 1), |buffer| {
            prost::encoding::int64::encode(1, &shard, buffer);
            let mut op_index = 0;
            for job in &self.jobs {
                encode_job(job, op_index, buffer);
                op_index += job.len() as u32;
            }
        })
    }
}

/// Frames the fields of a put, which take `length` bytes.
#[inline]
fn put(length: usize, op_index: u32, buffer: &mut Vec<u8>, fields: impl FnOnce(&mut Vec<u8>)) {
    buffer.push(2 << 3 | 2);
    encode_varint((length + 1 + encoded_len_varint(op_index.into())) as u64, buffer);
    fields(buffer);
    buffer.push(11 << 3);
    encode_varint(op_index.into(), buffer);
}

fn encode_job(job: &WriteJob, op_index: u32, buffer: &mut Vec<u8>) {
    match &job.operation {
        Operation::Puts(group) => {
            for ((_, fields), op_index) in group.iter().zip(op_index..) {
                put(fields.len(), op_index, buffer, |buffer| buffer.extend_from_slice(fields));
            }
        }
        Operation::Put { value, options } => {
            let options = options.as_ref().map(|options| &options.request);
            let length = bytes_field_len(&job.key)
                + bytes_field_len(value)
                + options.map_or(0, Message::encoded_len);
            put(length, op_index, buffer, |buffer| {
                bytes_field(1, &job.key, buffer);
                bytes_field(2, value, buffer);
                options.inspect(|options| options.encode_raw(buffer));
            });
            if let Some(put) = options.filter(|_| job.stamps() > 0) {
                stamp::puts(&job.key, put, op_index).for_each(|it| message::encode(2, &it, buffer));
            }
        }
        Operation::Delete { expected, partition_key } => {
            let (key, partition_key) = (job.key.clone().into(), partition_key.as_deref().cloned());
            let delete =
                DeleteRequest { key, expected_version_id: *expected, partition_key, op_index };
            message::encode(3, &delete, buffer);
        }
        Operation::DeleteRange { end } => {
            let (start_inclusive, end_exclusive) = (job.key.clone().into(), end.clone().into());
            message::encode(
                4,
                &DeleteRangeRequest { start_inclusive, end_exclusive, op_index },
                buffer,
            );
        }
    }
}
