//! Gets as they are sent, in a [`Group`].

use std::collections::VecDeque;

use oxeye_proto::frame::{bytes_field, bytes_field_len, encode_varint};
use oxeye_proto::internal;
use oxeye_proto::messages::KeyComparisonType;
use tokio::sync::SemaphorePermit;

use crate::cluster::Target;
use crate::requests::batching::{Dispatcher, Group, Job, Queue, Ticket};
use crate::requests::reply::{ReplySlot, ReplyWriter};
use crate::requests::request;
use crate::runtime::Timer;
use crate::types::{Error, Key, Result};

pub(super) type Gets = std::sync::Arc<Dispatcher<GetGroup>>;

/// One get of one shard, as the server takes it.
#[derive(Clone, Debug)]
pub(super) struct Query {
    pub(super) key: Key,
    pub(super) comparison: KeyComparisonType,
    pub(super) value: bool,
    pub(super) index: Option<Box<Key>>,
}

impl Query {
    #[inline]
    pub(super) fn of(get: request::Get) -> (Self, Target) {
        let request::Get { key, target, comparison, index, without_value } = get;
        let comparison = match comparison {
            request::Comparison::Equal => KeyComparisonType::Equal,
            request::Comparison::Floor => KeyComparisonType::Floor,
            request::Comparison::Ceiling => KeyComparisonType::Ceiling,
            request::Comparison::Lower => KeyComparisonType::Lower,
            request::Comparison::Higher => KeyComparisonType::Higher,
        };
        (Self { key, comparison, value: !without_value, index: index.map(Box::new) }, target)
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.key.len() + self.index.as_ref().map_or(0, |name| name.len())
    }

    /// Appends it as a field of a `ReadRequest`.
    #[inline]
    fn encode(&self, buffer: &mut Vec<u8>) {
        let Self { key, comparison, value, index } = self;
        let is_exact = *comparison == KeyComparisonType::Equal;
        let length = bytes_field_len(key)
            + if is_exact { 2 } else { 4 }
            + index.as_ref().map_or(0, |name| bytes_field_len(name));
        buffer.push(2 << 3 | 2);
        encode_varint(length as u64, buffer);
        bytes_field(1, key, buffer);
        buffer.extend_from_slice(&[2 << 3, u8::from(*value)]);
        if !is_exact {
            buffer.extend_from_slice(&[3 << 3, *comparison as u8]);
        }
        index.as_ref().inspect(|name| bytes_field(4, name, buffer));
    }
}

pub(crate) struct GetGroup {
    ticket: Ticket,
    /// The gets that are unanswered, as they are sent.
    pub(super) gets: Group,
    pub(super) replies: ReplyWriter,
    /// Whether callers may still add to it.
    is_open: bool,
    /// It was in a batch that failed for good. Alone, it shows whether it was the cause.
    pub(super) alone: bool,
    /// Whether its keys are the server's own. A gateway may refuse a batch for holding one.
    pub(super) internal: bool,
}

/// Adds an admitted get to the group that is being filled for its shard.
#[inline]
pub(super) fn join(
    gets: &Gets,
    ticket: &Ticket,
    room: SemaphorePermit<'_>,
    query: &Query,
    timer: Timer,
) -> Result<ReplySlot> {
    let (config, internal) = (&gets.cluster.config, internal::is_internal(&query.key));
    let fits = |group: &GetGroup| {
        group.is_open
            && group.internal == internal
            && group.ticket.goes_with(ticket)
            && group.gets.has_room(query.size(), config)
    };
    gets.join(ticket.hash(), |groups: &mut VecDeque<GetGroup>| {
        // The group before the last may be the open one of the other kind.
        let open =
            (groups.len().saturating_sub(2)..groups.len()).rev().find(|&at| fits(&groups[at]));
        let at = open.unwrap_or_else(|| {
            let last = groups.back().map(|last| &last.gets);
            groups.push_back(GetGroup {
                ticket: ticket.fork(),
                gets: last.map(Group::successor).unwrap_or_default(),
                replies: ReplyWriter::with_capacity(last.map_or(1, Group::len)),
                is_open: true,
                alone: false,
                internal,
            });
            groups.len() - 1
        });
        let group = &mut groups[at];
        gets.charge(&mut group.ticket, room);
        group.gets.add(ticket.hash(), |buffer| query.encode(buffer));
        group.replies.add(timer)
    })
}

impl Job for GetGroup {
    type Needs = ();

    fn batcher(queue: Queue<Self>) -> impl Future<Output = ()> + Send {
        super::batcher::run(queue)
    }

    fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    fn ticket_mut(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    fn is_abandoned(&self) -> bool {
        self.replies.abandoned() == self.replies.len()
    }

    fn fail(&mut self, error: Error) {
        self.replies.fail(&error);
    }

    fn take_apart(mut self, mut each: impl FnMut(Self)) {
        for ((hash, get), left) in self.gets.iter().zip((1..=self.gets.len()).rev()) {
            let (ticket, mut gets) = (self.ticket.split_off(hash, left), Group::default());
            gets.add(hash, |buffer| buffer.extend_from_slice(get));
            each(Self { ticket, gets, replies: self.replies.split_off(1), is_open: false, ..self });
        }
    }
}
