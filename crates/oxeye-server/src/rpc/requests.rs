//! The messages that a caller sends.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use h2::RecvStream;
use oxeye_proto::fields::{self, Field};
use oxeye_proto::frame;
use oxeye_proto::messages::{PutRequest, SecondaryIndex};
use prost::Message;
use tonic::Status;

use super::replies::cancelled;
use crate::budget::{Budget, Charge};
use crate::limits;

/// A shorter message is decoded without a look at what that takes.
const UNCOUNTED_BYTES: usize = 4 << 10;

pub(super) struct Requests {
    body: RecvStream,
    unread: Bytes,
    budget: Arc<Budget>,
    /// The longest message that this call takes.
    pub(super) limit: usize,
    /// For the last message, until it is taken from here or the call ends.
    pub(super) charge: Charge,
    /// About how much memory that message takes.
    pub(super) weight: usize,
}

impl Requests {
    pub(super) fn new(body: RecvStream, budget: Arc<Budget>) -> Self {
        let (unread, charge, weight) = Default::default();
        Self { body, unread, budget, limit: limits::MESSAGE_BYTES, charge, weight }
    }

    /// The message of a call that has only one.
    pub(super) async fn only<M: Message + Default>(&mut self) -> Result<M, Status> {
        self.next().await?.ok_or_else(|| Status::internal("the call has no request message"))
    }

    pub(super) async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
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
        let budget = self.budget.clone();
        let mut charge = budget.receive(length).await?;
        let message = match charge.is_empty() {
            true => self.take(length).await?,
            false => tokio::select! {
                biased;
                message = self.take(length) => message?,
                status = budget.eviction(length) => return Err(status),
            },
        };
        let has_operations = length > UNCOUNTED_BYTES && limit == limits::MESSAGE_BYTES;
        let decoded = if has_operations { decoded_bytes(&message)? } else { 0 };
        budget.decode(&mut charge, decoded).await?;
        (self.charge, self.weight) = (charge, length + decoded);
        M::decode(message).map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    /// Waits for unread bytes. Returns false at the end of the stream.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            let Some(data) = self.body.data().await else { return Ok(false) };
            self.unread = data.map_err(|_| cancelled())?;
            self.body
                .flow_control()
                .release_capacity(self.unread.len())
                .map_err(|_| cancelled())?;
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

/// Counts before decoding, since an operation of two bytes decodes into a hundred times that.
fn decoded_bytes(message: &[u8]) -> Result<usize, Status> {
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
    Ok(operations * size_of::<PutRequest>() + nested)
}
