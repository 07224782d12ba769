//! The messages that a caller sends.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use h2::RecvStream;
use oxeye_proto::fields::{self, Field};
use oxeye_proto::frame;
use oxeye_proto::messages::{GetRequest, PutRequest, SecondaryIndex};
use prost::Message;
use tonic::Status;

use super::replies::cancelled;
use crate::budget::{Budget, Charge, Use};
use crate::limits;

pub(super) struct Requests {
    body: RecvStream,
    unread: Bytes,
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
        let (unread, early, early_bytes) = Default::default();
        Self { body, unread, early, early_bytes, budget, purpose, limit: limits::MESSAGE_BYTES }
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
        if !self.fill().await? {
            return Ok(None);
        }
        let mut header = self.take(frame::HEADER).await?;
        if header.get_u8() != 0 {
            return Err(Status::unimplemented("compressed messages are not supported"));
        }
        let (length, limit) = (header.get_u32() as usize, self.limit);
        if length > limit {
            let message = format!("the request has {length} bytes; the limit is {limit}");
            return Err(Status::resource_exhausted(message));
        }
        let (budget, purpose) = (self.budget.clone(), self.purpose);
        let charge = self.during(budget.receive(purpose, length)).await??;
        let message = tokio::select! {
            biased;
            message = self.take(length) => message?,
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

    /// Waits for unread bytes. Returns false at the end of the stream.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            if let Some((data, _)) = self.early.pop_front() {
                self.early_bytes -= data.len();
                self.unread = data;
            } else {
                let Some(data) = self.body.data().await else { return Ok(false) };
                self.unread = data.map_err(|_| cancelled())?;
            }
            let released = self.body.flow_control().release_capacity(self.unread.len());
            released.map_err(|_| cancelled())?;
        }
        Ok(true)
    }

    async fn take(&mut self, length: usize) -> Result<Bytes, Status> {
        if self.unread.len() >= length {
            return Ok(self.unread.split_to(length));
        }
        let mut taken = BytesMut::with_capacity(length);
        while taken.len() < length {
            if !self.fill().await? {
                return Err(Status::internal("the request ends within a message"));
            }
            let part = self.unread.len().min(length - taken.len());
            taken.extend_from_slice(&self.unread.split_to(part));
        }
        Ok(taken.freeze())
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
