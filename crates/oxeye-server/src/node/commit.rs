//! The path of every change: wait for room, apply, make durable, publish, answer.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use oxeye_proto::messages::{PutRequest, WriteRequest};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;
use tonic::Status;

use super::durable::Input;
use super::{Node, Shard, closing, not_leader};
use crate::budget::Charge;
use crate::machine::{Applied, Command, Effect, expansion};
use crate::store::Transaction;
use crate::{limits, lock};

/// Roughly the memory that a decoded operation takes besides its keys and value.
const OPERATION_BYTES: usize = size_of::<PutRequest>();

/// A group ends when its changes are this many times what may be queued, as range deletes can be.
const GROUP_GROWTH: usize = 8;

/// Who commits.
pub(crate) enum Writer {
    /// In memory each caller does, while it holds this lock.
    Caller(Mutex<()>),
    /// On disk one thread does.
    Thread(Sender<Input>),
}

/// Links the requests of one write stream, so that none applies after one has failed.
#[derive(Clone, Default)]
pub(crate) struct Chain(Arc<AtomicBool>);

/// A command that waits for its turn.
pub(crate) struct Job {
    command: Command,
    caller: Caller,
    _room: OwnedSemaphorePermit,
}

/// A response as a gRPC frame, with the memory that it holds.
type Reply = Result<(Bytes, Charge), Status>;

struct Caller {
    shard: Arc<Shard>,
    now: u64,
    chain: Option<Chain>,
    /// The memory of its request.
    charge: Charge,
    reply: oneshot::Sender<Reply>,
}

impl Caller {
    fn break_chain(&self) {
        if let Some(Chain(broken)) = &self.chain {
            broken.store(true, Ordering::Relaxed);
        }
    }

    fn refusal(&self) -> Option<Status> {
        if self.chain.as_ref().is_some_and(|Chain(broken)| broken.load(Ordering::Relaxed)) {
            return Some(Status::aborted("an earlier write on this stream failed"));
        }
        self.shard.closed.is_cancelled().then(|| not_leader(self.shard.id()))
    }

    fn answer(self, reply: Result<Bytes, Status>) {
        // A reply is large only where its request was, and then takes over that memory.
        let reply = reply.map(|frame| match frame.len() > limits::SMALL_MESSAGE_BYTES {
            true => (frame, self.charge),
            false => (frame, Charge::default()),
        });
        // A caller that has gone away does not withdraw its write.
        let _ = self.reply.send(reply);
    }
}

/// The promise of a command's response.
pub(crate) struct Receipt(oneshot::Receiver<Reply>);

impl Receipt {
    pub(crate) async fn reply(self, node: &Node) -> Reply {
        self.0.await.unwrap_or_else(|_| match node.stopping.is_cancelled() {
            true => Err(closing()),
            false => Err(Status::internal("the server's thread that commits has panicked")),
        })
    }
}

impl Node {
    /// Runs a command, and returns its response as a gRPC frame.
    pub(crate) async fn execute(
        &self,
        shard: &Arc<Shard>,
        command: Command,
    ) -> Result<Bytes, Status> {
        Ok(self.submit(shard, command, Charge::default(), None).await.reply(self).await?.0)
    }

    /// Waits for room, and fixes the command's place in the order.
    pub(crate) async fn submit(
        &self,
        shard: &Arc<Shard>,
        command: Command,
        charge: Charge,
        chain: Option<Chain>,
    ) -> Receipt {
        let bytes = OPERATION_BYTES
            + match &command {
                Command::Write(request) => {
                    request.encoded_len()
                        + operations(request) * OPERATION_BYTES
                        + expansion(request)
                }
                Command::CreateSession(request) => request.encoded_len(),
                _ => 0,
            };
        let share = bytes.min(limits::QUEUED_WRITE_BYTES) as u32;
        let room = self.write_room.clone().acquire_many_owned(share).await;
        let (reply, receipt) = oneshot::channel();
        let (shard, now) = (shard.clone(), self.settings.clock.now());
        let caller = Caller { shard, now, chain, charge, reply };
        let job = Job { command, caller, _room: room.expect("it is never closed") };
        match &self.writer {
            Writer::Caller(turn) => {
                let _turn = lock(turn);
                self.commit([job], |_| Ok(()));
            }
            // If the thread has ended, the job is dropped, and its receipt says so.
            Writer::Thread(inputs) => drop(inputs.send(Input::Job(job))),
        }
        Receipt(receipt)
    }

    /// Applies `jobs`, or the first of them if those are large, as one transaction. Nobody sees any
    /// of it unless `persist` succeeds.
    pub(super) fn commit(
        &self,
        jobs: impl IntoIterator<Item = Job>,
        persist: impl FnOnce(&Transaction) -> io::Result<()>,
    ) {
        let mut transaction = Transaction::new((*self.snapshot()).clone());
        let (mut callers, mut results, mut health) = (Vec::new(), Vec::new(), Ok(()));
        for Job { command, caller, _room } in jobs {
            if let Some(status) = caller.refusal().or_else(|| self.health.refusal()) {
                caller.answer(Err(status));
                continue;
            }
            if health.is_ok() {
                health = self.apply(&mut transaction, command, &caller).map(|it| results.push(it));
            }
            callers.push(caller);
            if transaction.bytes() > limits::QUEUED_WRITE_BYTES * GROUP_GROWTH {
                break;
            }
        }
        if callers.is_empty() {
            return;
        }
        if let Err(error) = health.and_then(|()| persist(&transaction)) {
            self.counters.storage_errors.add(1);
            let status = self.failed("the write failed on disk", &error);
            for caller in callers {
                caller.break_chain();
                caller.answer(Err(status.clone()));
            }
            return;
        }
        self.publish(transaction, callers.iter().map(|caller| &*caller.shard).zip(&mut results));
        for (caller, applied) in callers.into_iter().zip(results) {
            caller.answer(applied.reply);
        }
    }

    fn apply(
        &self,
        transaction: &mut Transaction,
        command: Command,
        caller: &Caller,
    ) -> io::Result<Applied> {
        if let Command::Write(request) = &command {
            self.counters.writes.add(1);
            self.counters.write_operations.add(operations(request));
        }
        let applied = self.editor(transaction, caller.shard.keys, caller.now)?.apply(command)?;
        if applied.reply.is_err() {
            caller.break_chain();
        }
        Ok(applied)
    }

    /// Makes a transaction the current state, and tells those who wait for its effects.
    pub(crate) fn publish<'a>(
        &self,
        transaction: Transaction,
        results: impl IntoIterator<Item = (&'a Shard, &'a mut Applied)>,
    ) {
        let mut live = self.live();
        let previous = std::mem::replace(&mut live.store, Arc::new(transaction.into_state()));
        for (shard, applied) in results {
            for effect in applied.effects.drain(..) {
                match effect {
                    Effect::SequenceAdvanced { prefix, key } => {
                        shard.announce_sequence(&prefix, key)
                    }
                    Effect::SessionBegan { id, timeout_ms } => {
                        live.leases.grant((shard.id(), id), timeout_ms, Instant::now());
                        self.lease_granted.notify_one();
                    }
                    Effect::SessionEnded { id } => live.leases.revoke((shard.id(), id)),
                }
            }
            shard.committed.notify_waiters();
        }
        // Freeing the previous state takes time, which readers should not wait for.
        drop(live);
        drop(previous);
    }
}

fn operations(request: &WriteRequest) -> usize {
    request.puts.len() + request.deletes.len() + request.delete_ranges.len()
}
