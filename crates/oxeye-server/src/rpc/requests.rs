//! The messages that a caller sends.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use oxeye_proto::fields::{self, Field};
use oxeye_proto::frame::{Deframer, Unreadable};
use oxeye_proto::messages::{GetRequest, PutRequest, SecondaryIndex};
use prost::Message;
use tonic::Status;

use super::replies::cancelled;
use crate::budget::{Budget, Charge, Use};
use crate::limits;

pub(super) struct Requests {
    body: RecvStream,
    deframer: Deframer,
    /// What has come after that while the call waited, and its length. It keeps the window shut.
    early: VecDeque<(Bytes, Charge)>,
    early_bytes: usize,
    budget: Arc<Budget>,
    purpose: Use,
    /// The longest message that this call takes.
    pub(super) limit: usize,
}

pub(super) struct Request<M> {
    pub(super) message: M,
    pub(super) charge: Charge,
    /// About how much memory the message takes.
    pub(super) weight: usize,
}

impl Requests {
    pub(super) fn new(body: RecvStream, budget: Arc<Budget>, purpose: Use) -> Self {
        let (deframer, early, early_bytes) = Default::default();
        Self { body, deframer, early, early_bytes, budget, purpose, limit: limits::MESSAGE_BYTES }
    }

    /// The message of a call that has only one. Whatever follows it is dropped.
    pub(super) async fn only<M: Message + Default>(mut self) -> Result<Request<M>, Status> {
        self.next().await?.ok_or_else(|| Status::internal("the call has no request message"))
    }

    /// The same for a call that does not keep the message's memory for long.
    pub(super) async fn message<M: Message + Default>(self) -> Result<M, Status> {
        Ok(self.only().await?.message)
    }

    pub(super) async fn next<M: Message + Default>(
        &mut self,
    ) -> Result<Option<Request<M>>, Status> {
        let limit = self.limit;
        let length = loop {
            match self.deframer.length(limit) {
                Ok(Some(length)) => break length,
                Ok(None) if self.fill().await? => {}
                Ok(None) => return Ok(None),
                Err(Unreadable::Compressed) => {
                    return Err(Status::unimplemented("compressed messages are not supported"));
                }
                Err(Unreadable::TooLong(length)) => {
                    let message = format!("the request has {length} bytes; the limit is {limit}");
                    return Err(Status::resource_exhausted(message));
                }
            }
        };
        let (budget, purpose) = (self.budget.clone(), self.purpose);
        let charge = self.during(budget.receive(purpose, length)).await??;
        let message = tokio::select! {
            biased;
            message = self.take() => message?,
            status = budget.eviction(length), if !charge.is_empty() => return Err(status),
        };
        let decoded =
            if limit == limits::MESSAGE_BYTES { decoded_bytes(&message, purpose)? } else { 0 };
        let charge = self.during(budget.decode(purpose, charge, decoded)).await??;
        let message = M::decode(message).map_err(|error| Status::internal(error.to_string()))?;
        Ok(Some(Request { message, charge, weight: length + decoded }))
    }

    /// Waits for `step`, unless there is no memory for what arrives meanwhile.
    pub(super) async fn during<T>(&mut self, step: impl Future<Output = T>) -> Result<T, Status> {
        tokio::select! {
            biased;
            done = step => Ok(done),
            refusal = self.set_aside() => refusal.map(|never| match never {}),
        }
    }

    async fn set_aside(&mut self) -> Result<std::convert::Infallible, Status> {
        while let Some(data) = self.body.data().await {
            let data = data.map_err(|_| cancelled())?;
            self.early_bytes += data.len();
            let charge = self.budget.set_aside(data.len(), self.early_bytes)?;
            self.early.push_back((data, charge));
        }
        pending().await
    }

    /// Gives the deframer more bytes. Returns false at the end of the stream.
    async fn fill(&mut self) -> Result<bool, Status> {
        let early = self.early.pop_front().map(|(data, _)| data);
        self.early_bytes -= early.as_ref().map_or(0, Bytes::len);
        let data = match early {
            None => self.body.data().await.transpose().map_err(|_| cancelled())?,
            early => early,
        };
        let Some(data) = data else {
            let cut = || Status::internal("the request ends within a message");
            return self.deframer.is_between_messages().then_some(false).ok_or_else(cut);
        };
        self.body.flow_control().release_capacity(data.len()).map_err(|_| cancelled())?;
        self.deframer.push(data);
        Ok(true)
    }

    async fn take(&mut self) -> Result<Bytes, Status> {
        loop {
            match self.deframer.message() {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            };
        }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        // The connection's window would stay that much smaller until the call's last reply has left.
        let window = self.body.flow_control();
        let _ = window.release_capacity(window.used_capacity());
    }
}

/// Counts before decoding, since an operation of two bytes decodes into a hundred times that.
fn decoded_bytes(message: &[u8], purpose: Use) -> Result<usize, Status> {
    const SHARD: u64 = 1;
    const PUTS: u64 = 2;
    const DELTAS: u64 = 7;
    const INDEXES: u64 = 8;
    let (mut operations, mut nested) = (0, 0);
    let walked = fields::each(message, |number, field| {
        operations += usize::from(number != SHARD);
        let (PUTS, Field::Bytes(put)) = (number, field) else { return Ok(()) };
        // In other requests than a write, this field is no message.
        let _ = fields::each(put, |number, field| {
            nested += match (number, field) {
                (DELTAS, Field::Bytes(packed)) => packed.len() * size_of::<u64>(),
                (DELTAS, Field::Number(_)) => size_of::<u64>(),
                (INDEXES, _) => size_of::<SecondaryIndex>(),
                _ => 0,
            };
            Ok(())
        });
        Ok(())
    });
    walked.map_err(|malformed| Status::internal(format!("the request is {malformed}")))?;
    if operations > limits::OPERATIONS {
        let message = format!("the request has over {} operations", limits::OPERATIONS);
        return Err(Status::resource_exhausted(message));
    }
    if nested > limits::LIST_BYTES {
        let limit = limits::LIST_BYTES;
        let message =
            format!("the request's index entries and deltas decode to over {limit} bytes");
        return Err(Status::resource_exhausted(message));
    }
    Ok(match purpose {
        Use::Write => operations * size_of::<PutRequest>() + nested,
        Use::Read => operations * size_of::<GetRequest>(),
    })
}
