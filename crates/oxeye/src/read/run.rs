//! Gets that were asked of one shard one after another, and travel as one job.
//!
//! With thousands outstanding, a get costs mostly the memory that it touches. So each caller writes
//! its get straight into the run's bytes, and only a run that cannot stay whole is taken apart.

use std::collections::VecDeque;
use std::task::Waker;

use oxeye_proto::fields::Outcome;
use oxeye_proto::frame::{bytes_field, bytes_field_len};
use oxeye_proto::internal;
use oxeye_proto::messages::KeyComparisonType;
use prost::encoding::encode_varint;
use tokio::sync::SemaphorePermit;

use crate::context::Context;
use crate::lane::{Dispatch, Job, Queue, Ticket};
use crate::metrics::Timer;
use crate::reply::{Answer, LINES, Line, Lines, Span, is_found};
use crate::{Error, Key, Result};

/// A get that would take a run past this starts a new one.
const RUN_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub(super) struct Query {
    pub(super) key: Key,
    pub(super) comparison: KeyComparisonType,
    pub(super) value: bool,
    pub(super) index: Option<Box<Key>>,
}

impl Query {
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

pub(crate) struct Run {
    ticket: Ticket,
    /// The gets that are unanswered, as they are sent.
    pub(super) encoded: Vec<u8>,
    members: Vec<Member>,
    pub(super) lines: Lines,
    /// Whether callers may still add to it.
    is_open: bool,
    /// It was in a batch that failed for good. Alone, it shows whether it was the cause (W3).
    pub(super) alone: bool,
    /// Whether its keys are the server's own. A gateway may refuse a batch for holding one.
    pub(super) internal: bool,
}

struct Member {
    hash: u32,
    /// Its share of the run's bytes.
    length: u32,
    timer: Timer,
}

/// Adds an admitted get to the run that is being filled for its shard.
#[inline]
pub(super) fn join(
    context: &std::sync::Arc<Context>,
    ticket: &Ticket,
    room: SemaphorePermit<'_>,
    query: &Query,
    timer: Timer,
) -> Result<Line> {
    let (config, internal) = (&context.config, internal::is_internal(&query.key));
    let fits = |run: &Run| {
        run.is_open
            && run.internal == internal
            && run.ticket.goes_with(ticket)
            && run.len() < LINES.min(config.batch_operations)
            && run.encoded.len() + query.size() <= RUN_BYTES.min(config.batch_bytes)
    };
    context.gets.join(context, ticket.hash(), |runs: &mut VecDeque<Run>| {
        // The run before the last may be the open one of the other kind.
        let open = (runs.len().saturating_sub(2)..runs.len()).rev().find(|&at| fits(&runs[at]));
        let at = open.unwrap_or_else(|| {
            runs.push_back(Run::open(ticket.fork(), internal));
            runs.len() - 1
        });
        let run = &mut runs[at];
        let start = run.encoded.len();
        query.encode(&mut run.encoded);
        let length = (run.encoded.len() - start) as u32;
        run.members.push(Member { hash: ticket.hash(), length, timer });
        context.gets.charge(&mut run.ticket, room);
        run.lines.add()
    })
}

impl Run {
    fn open(ticket: Ticket, internal: bool) -> Self {
        let (encoded, members) = (Vec::with_capacity(1000), Vec::with_capacity(LINES));
        Self {
            ticket,
            encoded,
            members,
            lines: Lines::new(),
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
        self.lines.answer(whole, spans, callers);
    }
}

impl Job for Run {
    #[inline]
    fn dispatch(context: &Context) -> &Dispatch<Self> {
        &context.gets
    }

    fn lane(queue: Queue<Self>) -> impl Future<Output = ()> + Send {
        super::lane::run(queue)
    }

    fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    fn ticket_mut(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    fn is_abandoned(&self) -> bool {
        self.lines.are_abandoned()
    }

    fn fail(&mut self, error: Error) {
        self.members.drain(..).for_each(|member| member.timer.finish(Some(&error)));
        self.lines.fail(&error);
    }

    fn take_apart(mut self, mut each: impl FnMut(Self)) {
        let (mut rest, count) = (&self.encoded[..], self.len());
        for (member, left) in self.members.into_iter().zip((1..=count).rev()) {
            let encoded = rest.split_off(..member.length as usize).expect("the lengths add up");
            each(Self {
                ticket: self.ticket.split_off(member.hash, left),
                encoded: encoded.into(),
                members: vec![member],
                lines: self.lines.split_first(),
                is_open: false,
                alone: self.alone,
                internal: self.internal,
            });
        }
    }
}
