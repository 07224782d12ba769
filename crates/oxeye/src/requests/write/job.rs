//! A write on its way, and how it is answered.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use oxeye_proto::fields::Outcome;
use oxeye_proto::messages::{PutRequest, Status};
use prost::Message;

use super::hazard::Hazards;
use crate::requests::batching::{Group, Job, Queue, Ticket};
use crate::requests::reply::{Delivery, ReplySlot, ReplyWriter};
use crate::runtime::{Timer, lock};
use crate::session::{Session, Sessions};
use crate::transport::{Address, unknown_status};
use crate::types::{Error, ErrorKind, Key, Result, Value};

pub(crate) struct WriteJob {
    pub(super) ticket: Ticket,
    /// The key, a sequence's prefix, or a range's start. A group has none.
    pub(super) key: Key,
    pub(super) operation: Operation,
    /// There are none before it is submitted, and once it has failed.
    pub(super) replies: Option<Replies>,
    pub(super) hazards: Hazards,
    pub(super) flags: Flags,
}

/// What the members of a group have in common.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Flags {
    pub(super) repeatable: bool,
    /// Whether it is dropped, if it has not left yet, when its caller goes.
    pub(super) withdrawable: bool,
    /// Whether it is a put that may make a new key.
    pub(super) may_create: bool,
    /// Whether an earlier attempt may have been applied.
    pub(super) maybe_applied: bool,
}

pub(super) enum Operation {
    Put { value: Value, options: Option<Box<PutOptions>> },
    Puts(Group),
    Delete { expected: Option<i64>, partition_key: Option<Box<Bytes>> },
    DeleteRange { end: Key },
}

pub(super) enum Replies {
    Own(ReplyWriter),
    Shared(Arc<FanOutReply>),
}

/// What a plain put does not have.
#[derive(Debug, Default)]
pub(super) struct PutOptions {
    /// The fields besides key and value.
    pub(super) request: PutRequest,
    pub(super) sequence: bool,
    pub(super) owner: SessionChoice,
    /// The bytes that the server makes of it besides the record.
    pub(super) expansion: usize,
    /// Whether a [stamp](super::stamp) for each index entry follows it.
    pub(super) stamped: bool,
}

/// The session of an ephemeral record.
#[derive(Debug, Default)]
pub(super) enum SessionChoice {
    #[default]
    Nobody,
    /// Whichever is alive when the put leaves.
    Current(Option<Session>),
    Given(Session),
}

impl PutOptions {
    pub(super) fn deltas(&self) -> &[u64] {
        &self.request.sequence_key_delta
    }

    /// The bytes that they add to a put, with what the server makes of them.
    pub(super) fn size(&self) -> usize {
        self.request.encoded_len() + self.expansion
    }

    pub(super) fn is_ephemeral(&self) -> bool {
        !matches!(self.owner, SessionChoice::Nobody)
    }

    fn session(&self) -> Option<&Session> {
        match &self.owner {
            SessionChoice::Nobody => None,
            SessionChoice::Current(session) => session.as_ref(),
            SessionChoice::Given(session) => Some(session),
        }
    }
}

impl WriteJob {
    pub(super) fn new(ticket: Ticket, key: Key, operation: Operation, flags: Flags) -> Self {
        let hazards = Hazards::of(&key, &operation);
        Self { ticket, key, operation, replies: None, hazards, flags }
    }

    /// Gives it a reply of its own.
    pub(super) fn open_reply(&mut self, timer: Timer) -> ReplySlot {
        let mut reply = ReplyWriter::with_capacity(1);
        let slot = reply.add(timer);
        self.replies = Some(match self.operation {
            Operation::DeleteRange { .. } => Replies::Shared(Arc::new(FanOutReply::new(reply))),
            _ => Replies::Own(reply),
        });
        slot
    }

    #[inline]
    pub(super) fn group(&self) -> Option<&Group> {
        if let Operation::Puts(group) = &self.operation { Some(group) } else { None }
    }

    /// How many writes it stands for.
    pub(super) fn len(&self) -> usize {
        self.group().map_or(1, Group::len)
    }

    /// About how many bytes it adds to a batch, with what the server makes of them.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.key.len()
            + match &self.operation {
                Operation::Put { value, options, .. } => {
                    value.len() + options.as_ref().map_or(0, |it| it.size())
                }
                Operation::Delete { partition_key, .. } => {
                    partition_key.as_ref().map_or(0, |k| k.len())
                }
                Operation::DeleteRange { end } => end.len(),
                Operation::Puts(group) => group.encoded.len(),
            }
    }

    #[inline]
    pub(super) fn put_options(&self) -> Option<&PutOptions> {
        match &self.operation {
            Operation::Put { options, .. } => options.as_deref(),
            _ => None,
        }
    }

    /// How many stamps follow it in its batch.
    #[inline]
    pub(super) fn stamps(&self) -> usize {
        let stamped = self.put_options().filter(|options| options.stamped);
        stamped.map_or(0, |options| options.request.secondary_indexes.len())
    }

    #[inline]
    pub(super) fn is_sequence(&self) -> bool {
        self.put_options().is_some_and(|options| options.sequence)
    }

    /// How many of its writes are withdrawn because their callers have gone.
    pub(super) fn withdrawn(&self) -> usize {
        match self.replies.as_ref().filter(|_| self.flags.withdrawable) {
            Some(Replies::Own(replies)) => replies.abandoned(),
            Some(Replies::Shared(joint)) => lock(&joint.0).reply.abandoned(),
            None => 0,
        }
    }

    /// Passes the server's answers on, or the error that a status means. No member of a group may
    /// have been refused.
    pub(super) fn answer(mut self, parts: &[&[u8]], delivery: &mut Delivery, address: &Address) {
        let status = Outcome::of_write(parts[0]).unwrap_or_default().status;
        let is_delete = matches!(self.operation, Operation::Delete { .. });
        if status != Status::Ok as i32 && !(is_delete && status == Status::KeyNotFound as i32) {
            let error = self.refusal(status);
            return self.fail(error.on_shard(delivery.answer.shard).at(&address.target));
        }
        match &mut self.replies {
            Some(Replies::Own(replies)) => replies.answer(delivery, parts),
            Some(Replies::Shared(joint)) => joint.record(Ok(())),
            None => {}
        }
    }

    fn refusal(&self, status: i32) -> Error {
        let options = self.put_options();
        match Status::try_from(status) {
            Ok(Status::UnexpectedVersionId) => {
                let absent = options.is_some_and(|o| o.request.expected_version_id == Some(-1));
                let why = if absent {
                    "the record exists"
                } else {
                    "the record's version is not the expected one"
                };
                Error::new(ErrorKind::Conflict, why)
            }
            Ok(Status::SessionDoesNotExist) => {
                let error = Error::new(ErrorKind::SessionLost, "the server has ended the session");
                options
                    .and_then(PutOptions::session)
                    .inspect(|session| session.lose(error.clone()));
                error
            }
            Ok(Status::InvalidArgument) => {
                Error::invalid("the server refused the write as malformed")
            }
            _ => Error::outcome_unknown(unknown_status(status)),
        }
    }
}

impl Job for WriteJob {
    type Needs = Arc<Sessions>;

    fn batcher(queue: Queue<Self>) -> impl Future<Output = ()> + Send {
        super::batcher::run(queue)
    }

    #[inline]
    fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    #[inline]
    fn ticket_mut(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    #[inline]
    fn is_abandoned(&self) -> bool {
        self.withdrawn() == self.len()
    }

    fn fail(&mut self, mut error: Error) {
        // A repeat can fail, with a conflict too, because the first attempt succeeded.
        if self.flags.maybe_applied && !error.may_have_applied() {
            error = Error::outcome_unknown(error);
        }
        match self.replies.take() {
            Some(Replies::Own(mut replies)) => replies.fail(&error),
            Some(Replies::Shared(joint)) => joint.record(Err(error)),
            None => {}
        }
    }

    fn fork(&self) -> Option<Self> {
        let (Operation::DeleteRange { end }, Some(Replies::Shared(joint))) =
            (&self.operation, &self.replies)
        else {
            return None;
        };
        lock(&joint.0).unanswered += 1;
        Some(Self {
            ticket: self.ticket.fork(),
            key: self.key.clone(),
            operation: Operation::DeleteRange { end: end.clone() },
            replies: Some(Replies::Shared(joint.clone())),
            ..*self
        })
    }

    fn take_apart(self, each: impl FnMut(Self)) {
        self.ungroup(each);
    }
}

/// The one reply to a write that goes to several shards.
pub(super) struct FanOutReply(Mutex<Tally>);

struct Tally {
    reply: ReplyWriter,
    unanswered: usize,
    applied: bool,
    error: Option<Error>,
}

impl FanOutReply {
    fn new(reply: ReplyWriter) -> Self {
        Self(Mutex::new(Tally { reply, unanswered: 1, applied: false, error: None }))
    }

    fn record(&self, result: Result<()>) {
        let mut tally = lock(&self.0);
        tally.applied |= result.as_ref().err().is_none_or(Error::may_have_applied);
        tally.error = tally.error.take().or(result.err());
        tally.unanswered -= 1;
        if tally.unanswered == 0 {
            let (mut reply, applied, error) =
                (tally.reply.split_off(1), tally.applied, tally.error.take());
            // The caller's waker may run any code, so that happens after the lock.
            drop(tally);
            match error {
                None => {
                    let empty = Bytes::new();
                    reply.answer(&mut Delivery::new(empty.clone(), 0), &[&empty]);
                }
                Some(error) if applied && !error.may_have_applied() => {
                    reply.fail(&Error::outcome_unknown(error))
                }
                Some(error) => reply.fail(&error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Wake, Waker};

    use futures_util::FutureExt;

    use super::*;
    use crate::requests::Reply;

    #[test]
    fn the_caller_of_a_write_to_many_shards_is_woken_outside_the_lock() {
        struct Probe(Arc<FanOutReply>, Mutex<Option<bool>>);
        impl Wake for Probe {
            fn wake(self: Arc<Self>) {
                *lock(&self.1) = Some(self.0.0.try_lock().is_ok());
            }
        }
        let mut writer = ReplyWriter::with_capacity(1);
        let mut reply = Reply::<()>::queued(Key::default(), writer.add(Timer::default()));
        let probe = Arc::new(Probe(Arc::new(FanOutReply::new(writer)), Mutex::default()));
        assert!(
            reply.poll_unpin(&mut Context::from_waker(&Waker::from(probe.clone()))).is_pending()
        );
        probe.0.record(Ok(()));
        assert_eq!(*lock(&probe.1), Some(true));
    }
}
