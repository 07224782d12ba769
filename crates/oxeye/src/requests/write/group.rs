//! Puts that need nothing done before they leave, as a [`Group`]. Each member is the fields of a
//! `PutRequest`, but for its place in the batch.

use std::sync::Arc;

use oxeye_proto::fields::{self, Field};
use oxeye_proto::frame::bytes_field;
use oxeye_proto::messages::PutRequest;
use prost::Message;

use super::hazard::Hazards;
use super::job::{Flags, Operation, PutOptions, Replies, WriteJob};
use super::validate;
use crate::cluster::Target;
use crate::requests::batching::{Dispatcher, Group};
use crate::requests::reply::{ReplySlot, ReplyWriter};
use crate::requests::request::{self, Ephemeral};
use crate::types::{Key, Result};

/// A larger put is not worth the second copy.
const MEMBER_BYTES: usize = 1 << 10;

impl request::Put {
    /// Its size, if it is valid and every server takes it as it is.
    #[inline]
    fn size_as_member(&self) -> Option<usize> {
        let partition_key: &[u8] =
            if let Target::PartitionKey(key) = &self.target { key } else { b"" };
        let size = self.key.len() + self.value.len() + partition_key.len();
        let is_simple = matches!(self.ephemeral, Ephemeral::No)
            && self.sequence.is_none()
            && self.indexes.is_empty()
            && size <= MEMBER_BYTES
            && [&self.key, partition_key].into_iter().all(Hazards::spare)
            && validate::put(&self.key, &self.value, None).is_ok();
        is_simple.then_some(size)
    }

    /// Adds it to the last job for its shard, or to a new group behind that. It does nothing if the
    /// put needs a job of its own, or has to wait for room.
    #[inline]
    pub(super) fn join(
        &self,
        writes: &Arc<Dispatcher<WriteJob>>,
        withdrawable: bool,
    ) -> Option<Result<ReplySlot>> {
        let (size, cluster) = (self.size_as_member()?, &writes.cluster);
        let mut ticket = self.ticket();
        let room = writes.try_admit_in_order(&mut ticket, size)?;
        let (timer, flags) =
            (cluster.metrics.operation("put"), Flags { withdrawable, ..self.flags() });
        let fits = |last: &WriteJob| {
            last.group().is_some_and(|group| group.has_room(size, &cluster.config))
                && last.flags == flags
                && last.ticket.goes_with(&ticket)
        };
        Some(writes.join(ticket.hash(), |jobs| {
            if !jobs.back().is_some_and(fits) {
                let last = jobs.back().and_then(WriteJob::group);
                let replies = ReplyWriter::with_capacity(last.map_or(1, Group::len));
                let group = Operation::Puts(last.map(Group::successor).unwrap_or_default());
                let job = WriteJob::new(ticket.fork(), Key::default(), group, flags);
                jobs.push_back(WriteJob { replies: Some(Replies::Own(replies)), ..job });
            }
            let Some(WriteJob {
                ticket: shared,
                operation: Operation::Puts(group),
                replies: Some(Replies::Own(replies)),
                ..
            }) = jobs.back_mut()
            else {
                unreachable!("the last job is a group");
            };
            writes.charge(shared, room);
            group.add(ticket.hash(), |buffer| {
                bytes_field(1, &self.key, buffer);
                bytes_field(2, &self.value, buffer);
                if self.has_options() {
                    self.wire_options().encode_raw(buffer);
                }
            });
            replies.add(timer)
        }))
    }
}

impl WriteJob {
    /// Its key, or those of its members.
    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let members = self.group().into_iter().flat_map(Group::iter).map(|(_, put)| key_of(put));
        members.chain(self.group().is_none().then_some(&*self.key))
    }

    /// Gives `each` the members as the jobs that they would have been.
    pub(super) fn ungroup(mut self, mut each: impl FnMut(Self)) {
        let Operation::Puts(group) = &self.operation else { return each(self) };
        for ((hash, put), left) in group.iter().zip((1..=group.len()).rev()) {
            let mut request = PutRequest::decode(put).expect("it was encoded here");
            let (key, value) =
                (std::mem::take(&mut request.key), std::mem::take(&mut request.value));
            let options = Some(Box::new(PutOptions { request, ..PutOptions::default() }));
            each(Self {
                ticket: self.ticket.split_off(hash, left),
                key: key.into(),
                operation: Operation::Put { value: value.into(), options },
                replies: match &mut self.replies {
                    Some(Replies::Own(replies)) => Some(Replies::Own(replies.split_off(1))),
                    _ => None,
                },
                ..self
            });
        }
    }
}

fn key_of(put: &[u8]) -> &[u8] {
    let mut key = &[][..];
    let _ = fields::each(put, |number, field| {
        if let (1, Field::Bytes(bytes)) = (number, field) {
            key = bytes;
        }
        Ok(())
    });
    key
}
