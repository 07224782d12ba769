//! A write on its way, and how it is answered.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use oxeye_proto::messages::{PutRequest, Status};
use prost::Message;

use super::hazard::Hazards;
use crate::requests::batching::{Job, Queue, Ticket};
use crate::requests::reply::{Answer, Responder};
use crate::runtime::lock;
use crate::session::{Session, Sessions};
use crate::transport::{Address, unknown_status};
use crate::types::{Error, ErrorKind, Key, Result, Value};

type Sender = Option<Responder>;

pub(crate) struct WriteJob {
    ticket: Ticket,
    /// The key, a sequence's prefix, or a range's start.
    pub(super) key: Key,
    pub(super) operation: Operation,
    pub(super) hazards: Hazards,
    pub(super) repeatable: bool,
    /// Whether it is dropped, if it has not left yet, when its caller goes.
    pub(super) withdrawable: bool,
    /// Whether an earlier attempt may have been applied.
    pub(super) maybe_applied: bool,
}

/// Each `reply` is taken when the job is answered.
pub(super) enum Operation {
    Put { value: Value, options: Option<Box<PutOptions>>, reply: Sender },
    Delete { expected: Option<i64>, partition_key: Option<Box<Bytes>>, reply: Sender },
    DeleteRange { end: Key, reply: Option<Arc<FanOutReply>> },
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
    #[inline]
    pub(super) fn new(ticket: Ticket, key: Key, operation: Operation, repeatable: bool) -> Self {
        let hazards = Hazards::of(&key, &operation);
        Self {
            ticket,
            key,
            operation,
            hazards,
            repeatable,
            withdrawable: true,
            maybe_applied: false,
        }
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
                Operation::DeleteRange { end, .. } => end.len(),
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

    #[inline]
    pub(super) fn responder(&self) -> Option<&Responder> {
        match &self.operation {
            Operation::Put { reply, .. } | Operation::Delete { reply, .. } => reply.as_ref(),
            Operation::DeleteRange { .. } => None,
        }
    }

    pub(super) fn is_answered(&self) -> bool {
        match &self.operation {
            Operation::Put { reply, .. } => reply.is_none(),
            Operation::Delete { reply, .. } => reply.is_none(),
            Operation::DeleteRange { reply, .. } => reply.is_none(),
        }
    }

    /// Passes the server's answer on, or the error that its status means.
    #[inline]
    pub(super) fn answer(mut self, status: i32, answer: Answer, address: &Address) {
        match (&mut self.operation, Status::try_from(status)) {
            (Operation::Put { reply, .. }, Ok(Status::Ok))
            | (Operation::Delete { reply, .. }, Ok(Status::Ok | Status::KeyNotFound)) => {
                send(reply, Ok(answer))
            }
            (Operation::DeleteRange { reply, .. }, Ok(Status::Ok)) => {
                reply.take().inspect(|joint| joint.record(Ok(())));
            }
            _ => {
                let error = self.refusal(status);
                self.fail(error.on_shard(answer.shard).at(&address.target));
            }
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
        self.withdrawable
            && match &self.operation {
                Operation::Put { reply, .. } => reply.as_ref().is_none_or(|r| r.is_closed()),
                Operation::Delete { reply, .. } => reply.as_ref().is_none_or(|r| r.is_closed()),
                Operation::DeleteRange { reply, .. } => {
                    reply.as_ref().is_none_or(|r| r.is_closed())
                }
            }
    }

    fn fail(&mut self, mut error: Error) {
        // A repeat can fail, with a conflict too, because the first attempt succeeded.
        if self.maybe_applied && !error.may_have_applied() {
            error = Error::outcome_unknown(error);
        }
        let error = error.for_key(&self.key);
        match &mut self.operation {
            Operation::Put { reply, .. } => send(reply, Err(error)),
            Operation::Delete { reply, .. } => send(reply, Err(error)),
            Operation::DeleteRange { reply, .. } => {
                reply.take().inspect(|joint| joint.record(Err(error)));
            }
        }
    }

    fn fork(&self) -> Option<Self> {
        let Operation::DeleteRange { end, reply } = &self.operation else { return None };
        reply.as_ref().inspect(|joint| lock(&joint.0).unanswered += 1);
        let operation = Operation::DeleteRange { end: end.clone(), reply: reply.clone() };
        Some(Self { ticket: self.ticket.fork(), key: self.key.clone(), operation, ..*self })
    }
}

#[inline]
fn send(reply: &mut Sender, result: Result<Answer>) {
    if let Some(reply) = reply.take() {
        reply.send(result);
    }
}

/// The one reply to a write that goes to several shards.
pub(super) struct FanOutReply(Mutex<Tally>);

struct Tally {
    reply: Sender,
    unanswered: usize,
    applied: bool,
    error: Option<Error>,
}

impl FanOutReply {
    pub(super) fn new(reply: Responder) -> Self {
        Self(Mutex::new(Tally { reply: Some(reply), unanswered: 1, applied: false, error: None }))
    }

    fn is_closed(&self) -> bool {
        lock(&self.0).reply.as_ref().is_none_or(|reply| reply.is_closed())
    }

    fn record(&self, result: Result<()>) {
        let mut tally = lock(&self.0);
        tally.applied |= result.as_ref().err().is_none_or(Error::may_have_applied);
        tally.error = tally.error.take().or(result.err());
        tally.unanswered -= 1;
        if tally.unanswered == 0 {
            let result = match tally.error.take() {
                None => Ok(Answer::default()),
                Some(error) if tally.applied && !error.may_have_applied() => {
                    Err(Error::outcome_unknown(error))
                }
                Some(error) => Err(error),
            };
            // The caller's waker may run any code, so that happens after the lock.
            let mut reply = tally.reply.take();
            drop(tally);
            send(&mut reply, result);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Wake, Waker};

    use super::*;
    use crate::runtime::Timer;

    #[test]
    fn the_caller_of_a_write_to_many_shards_is_woken_outside_the_lock() {
        struct Probe(Arc<FanOutReply>, Mutex<Option<bool>>);
        impl Wake for Probe {
            fn wake(self: Arc<Self>) {
                *lock(&self.1) = Some(self.0.0.try_lock().is_ok());
            }
        }
        let (responder, mut receiver) = Responder::new(Timer::default());
        let probe = Arc::new(Probe(Arc::new(FanOutReply::new(responder)), Mutex::default()));
        assert!(receiver.poll(&mut Context::from_waker(&Waker::from(probe.clone()))).is_pending());
        probe.0.record(Ok(()));
        assert_eq!(*lock(&probe.1), Some(true));
    }
}
