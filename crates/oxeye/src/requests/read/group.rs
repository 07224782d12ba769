//! Gets that were asked of one shard one after another, and travel as one job.
//!
//! With thousands outstanding, a get costs mostly the memory that it touches. So each caller writes
//! its get straight into the group's bytes, and only a group that cannot stay whole is taken apart.

use std::collections::VecDeque;
use std::task::Waker;

use oxeye_proto::fields::Outcome;
use oxeye_proto::frame::{bytes_field, bytes_field_len};
use oxeye_proto::internal;
use oxeye_proto::messages::KeyComparisonType;
use prost::encoding::encode_varint;
use tokio::sync::SemaphorePermit;

use crate::cluster::Target;
use crate::requests::batching::{Dispatcher, Job, Queue, Ticket};
use crate::requests::reply::{Answer, ReplySlot, ReplyWriter, SLOTS, Span};
use crate::requests::request;
use crate::runtime::Timer;
use crate::transport::is_found;
use crate::types::{Error, Key, Result};

/// A get that would take a group past this starts a new one.
const GROUP_BYTES: usize = 4096;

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
    pub(super) encoded: Vec<u8>,
    members: Vec<Member>,
    pub(super) replies: ReplyWriter,
    /// Whether callers may still add to it.
    is_open: bool,
    /// It was in a batch that failed for good. Alone, it shows whether it was the cause.
    pub(super) alone: bool,
    /// Whether its keys are the server's own. A gateway may refuse a batch for holding one.
    pub(super) internal: bool,
}

struct Member {
    hash: u32,
    /// Its share of the group's bytes.
    length: u32,
    timer: Timer,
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
            && group.len() < SLOTS.min(config.batch_operations)
            && group.encoded.len() + query.size() <= GROUP_BYTES.min(config.batch_bytes)
    };
    gets.join(ticket.hash(), |groups: &mut VecDeque<GetGroup>| {
        // The group before the last may be the open one of the other kind.
        let open =
            (groups.len().saturating_sub(2)..groups.len()).rev().find(|&at| fits(&groups[at]));
        let at = open.unwrap_or_else(|| {
            groups.push_back(GetGroup::open(ticket.fork(), internal));
            groups.len() - 1
        });
        let group = &mut groups[at];
        let start = group.encoded.len();
        query.encode(&mut group.encoded);
        let length = (group.encoded.len() - start) as u32;
        group.members.push(Member { hash: ticket.hash(), length, timer });
        gets.charge(&mut group.ticket, room);
        group.replies.add()
    })
}

impl GetGroup {
    fn open(ticket: Ticket, internal: bool) -> Self {
        let (encoded, members) = (Vec::with_capacity(1000), Vec::with_capacity(SLOTS));
        Self {
            ticket,
            encoded,
            members,
            replies: ReplyWriter::new(),
            is_open: true,
            alone: false,
            internal,
        }
    }

    /// How many gets are unanswered.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    /// Answers the first gets with these parts of `whole`, and collects their callers.
    pub(super) fn answer(&mut self, whole: &Answer, spans: &[Span], callers: &mut Vec<Waker>) {
        let mut bytes = 0;
        for (member, span) in self.members.drain(..spans.len()).zip(spans) {
            bytes += member.length as usize;
            member.timer.finish_with(|| {
                let part = &whole.message[span.start as usize..span.end as usize];
                Outcome::of_get(part)
                    .map_err(Error::protocol)
                    .and_then(|it| is_found(it.status))
                    .err()
            });
        }
        self.encoded.drain(..bytes);
        self.replies.answer(whole, spans, callers);
    }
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
        self.replies.are_abandoned()
    }

    fn fail(&mut self, error: Error) {
        self.members.drain(..).for_each(|member| member.timer.finish(Some(&error)));
        self.replies.fail(&error);
    }

    fn take_apart(mut self, mut each: impl FnMut(Self)) {
        let (mut rest, count) = (&self.encoded[..], self.len());
        for (member, left) in self.members.into_iter().zip((1..=count).rev()) {
            let encoded = rest.split_off(..member.length as usize).expect("the lengths add up");
            each(Self {
                ticket: self.ticket.split_off(member.hash, left),
                encoded: encoded.into(),
                members: vec![member],
                replies: self.replies.split_first(),
                is_open: false,
                alone: self.alone,
                internal: self.internal,
            });
        }
    }
}
