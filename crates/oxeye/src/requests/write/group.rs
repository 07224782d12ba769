//! Puts that need nothing done before they leave, as a [`Group`]. Each member is the fields of a
//! `PutRequest`, but for its place in the batch.

use std::sync::Arc;

use oxeye_proto::fields::{self, Field};
use oxeye_proto::frame::bytes_field;
use oxeye_proto::messages::PutRequest;
use prost::Message;
use tokio::sync::SemaphorePermit;

use super::job::{Operation, PutOptions, Replies, WriteJob};
use crate::requests::batching::{Dispatcher, Group};
use crate::requests::reply::{ReplySlot, ReplyWriter};
use crate::runtime::Timer;
use crate::types::{Key, Result};

/// A larger put is not worth the second copy.
const MEMBER_BYTES: usize = 1 << 10;

impl WriteJob {
    /// Whether it may [`join`] a group.
    #[inline]
    pub(super) fn is_simple(&self, size: usize) -> bool {
        let is_simple = |it: &PutOptions| it.expansion == 0 && !it.is_ephemeral();
        matches!(self.operation, Operation::Put { .. })
            && self.put_options().is_none_or(is_simple)
            && self.hazards.is_empty()
            && size <= MEMBER_BYTES
    }

    /// Appends the fields of a put, but for its place in the batch.
    #[inline]
    pub(super) fn encode_put(&self, value: &[u8], buffer: &mut Vec<u8>) {
        bytes_field(1, &self.key, buffer);
        bytes_field(2, value, buffer);
        self.put_options().inspect(|options| options.request.encode_raw(buffer));
    }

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

/// Adds an admitted put to the last job for its shard, or to a new group behind that.
#[inline]
pub(super) fn join(
    writes: &Arc<Dispatcher<WriteJob>>,
    (put, size): (&WriteJob, usize),
    room: SemaphorePermit<'_>,
    timer: Timer,
) -> Result<ReplySlot> {
    let fits = |last: &WriteJob| {
        last.group().is_some_and(|group| group.has_room(size, &writes.cluster.config))
            && last.flags == put.flags
            && last.ticket.goes_with(&put.ticket)
    };
    writes.join(put.ticket.hash(), |jobs| {
        if !jobs.back().is_some_and(fits) {
            let group = jobs.back().and_then(WriteJob::group);
            let replies = Replies::Own(ReplyWriter::with_capacity(group.map_or(1, Group::len)));
            let operation = Operation::Puts(group.map(Group::successor).unwrap_or_default());
            let (ticket, key, replies) = (put.ticket.fork(), Key::default(), Some(replies));
            jobs.push_back(WriteJob { ticket, key, operation, replies, ..*put });
        }
        let (
            Some(WriteJob {
                ticket,
                operation: Operation::Puts(group),
                replies: Some(Replies::Own(replies)),
                ..
            }),
            Operation::Put { value, .. },
        ) = (jobs.back_mut(), &put.operation)
        else {
            unreachable!("a put joins a group");
        };
        group.add(put.ticket.hash(), |buffer| put.encode_put(value, buffer));
        writes.charge(ticket, room);
        replies.add(timer)
    })
}
