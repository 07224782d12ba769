//! Read, List and RangeScan.

use std::io;
use std::sync::Arc;

use oxeye_proto::messages::{RangeRequest, ReadRequest};
use tonic::Status;

use super::call::Call;
use super::requests::Request;
use crate::budget::{Generation, Room};
use crate::limits;
use crate::machine::{Chunk, Gets, Keyspace, RangeReader, Shape, View};
use crate::node::Node;
use crate::store::Snapshot;

/// After this many checkpoints have begun, a snapshot's changes are in memory for its sake alone.
const OWN_CHECKPOINTS: u64 = 2;

pub(super) async fn read(call: &Call<'_>, request: Request<ReadRequest>) -> Result<(), Status> {
    if !request.charge.is_empty() {
        call.replies.outbox.holds_requests();
    }
    let keys = call.shard(request.message.shard)?.keys;
    send_chunks(call, keys, Gets::new(request.message.gets)?, Gets::fill).await
}

pub(super) async fn range(
    call: &Call<'_>,
    Request { message: mut request, charge, .. }: Request<RangeRequest>,
    shape: Shape,
) -> Result<(), Status> {
    if !charge.is_empty() {
        call.replies.outbox.holds_requests();
    }
    request.end_inclusive &= call.node.settings.features.newer_fields;
    let keys = call.shard(request.shard)?.keys;
    send_chunks(call, keys, RangeReader::new(keys, request, shape), RangeReader::fill).await
}

/// Sends what `reader` finds in one snapshot, at the pace at which the caller takes it.
async fn send_chunks<R: Send + 'static>(
    call: &Call<'_>,
    keys: Keyspace,
    mut reader: R,
    fill: fn(&mut R, View<'_>, &mut Chunk) -> io::Result<()>,
) -> Result<(), Status> {
    let (mut held, budget) = (Held::current(call.node), &call.node.budget);
    let (mut chunk, mut has_sent) = (Chunk::new(Room::new(budget.clone())), false);
    loop {
        let step =
            move |view: View<'_>| fill(&mut reader, view, &mut chunk).map(|()| (chunk, reader));
        (chunk, reader) = call.node.read(held.store.clone(), keys, step).await?;
        if chunk.room.is_short() {
            if has_sent {
                held.during(chunk.room.wait()).await?;
            } else {
                drop(held);
                chunk.room.wait().await?;
                held = Held::current(call.node);
            }
            continue;
        }
        call.node.counters.items_read.add(chunk.items);
        let is_last = chunk.is_last;
        let (Some(frame), room) = chunk.into_frame() else { return Ok(()) };
        call.replies.push(frame, room.into_charge())?;
        if is_last {
            return Ok(());
        }
        held.during(call.replies.room()).await?;
        (chunk, has_sent) = (Chunk::new(Room::new(budget.clone())), true);
    }
}

/// A snapshot that a call reads from, with the room that it needs once it is old.
struct Held<'a> {
    node: &'a Node,
    store: Arc<Snapshot>,
    room: Option<Generation>,
}

impl<'a> Held<'a> {
    fn current(node: &'a Node) -> Self {
        Self { node, store: node.snapshot(), room: None }
    }

    /// Waits for `step`, unless the snapshot comes to keep too much in memory or on the disk.
    async fn during(
        &mut self,
        step: impl Future<Output = Result<(), Status>>,
    ) -> Result<(), Status> {
        tokio::select! {
            biased;
            outcome = step => outcome,
            () = self.outdated() => {
                Err(Status::aborted("too much was written while the results were not being read"))
            }
        }
    }

    async fn outdated(&mut self) {
        let (node, generation) = (self.node, self.store.generation());
        for _ in 0..limits::STALLED_CHECKPOINTS {
            let checkpointed = node.checkpointed.notified();
            if self.room.is_none() && node.snapshot().generation() >= generation + OWN_CHECKPOINTS {
                self.room = node.budget.hold(generation, self.store.changed_bytes());
                if self.room.is_none() {
                    return;
                }
            }
            checkpointed.await;
        }
    }
}
