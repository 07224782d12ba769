//! The methods that answer requests.

use std::io;

use oxeye_proto::messages::{CreateSessionRequest, Empty, HealthCheckRequest, HealthCheckResponse};
use oxeye_proto::messages::{
    RangeRequest, ReadRequest, ServingStatus, SessionRequest, WriteRequest,
};
use oxeye_proto::method::Method;
use oxeye_proto::refusal::{Reason, Refusal};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;
use tonic::Status;

use super::admission;
use super::call::{Call, while_open};
use super::requests::Requests;
use crate::budget::Room;
use crate::limits;
use crate::machine::{Chunk, Command, Gets, Keyspace, RangeReader, Shape, View, validate};
use crate::node::{Chain, Receipt};
use crate::store::Snapshot;

/// After this many checkpoints, a snapshot's changes are in memory for its sake alone.
const OWN_CHECKPOINTS: usize = 2;

pub(super) fn is_known_service(request: &HealthCheckRequest) -> bool {
    matches!(&*request.service, "" | "oxia-readiness")
}

pub(super) async fn health(call: &Call<'_>, request: HealthCheckRequest) -> Result<(), Status> {
    if !is_known_service(&request) {
        return Err(Status::not_found("there is no such service"));
    }
    call.replies.send(&health_report(call.node.health.is_good())).await
}

pub(super) fn health_report(is_good: bool) -> HealthCheckResponse {
    let status = if is_good { ServingStatus::Serving } else { ServingStatus::NotServing };
    HealthCheckResponse { status: status.into() }
}

pub(super) async fn write(call: &Call<'_>, requests: &mut Requests) -> Result<(), Status> {
    let request: WriteRequest = requests.only().await?;
    let shard = call.shard(request.shard)?;
    validate(&request)?;
    let charge = std::mem::take(&mut requests.charge);
    let receipt = call.node.submit(&shard, Command::Write(request), charge, None).await;
    answer(call, receipt).await
}

async fn answer(call: &Call<'_>, receipt: Receipt) -> Result<(), Status> {
    let (frame, charge) = receipt.reply(call.node).await?;
    let is_charged = !charge.is_empty();
    tokio::select! {
        biased;
        sent = call.replies.send_charged(frame, charge, &call.node.budget) => sent,
        // The replies that wait behind a small one may hold memory.
        status = call.node.budget.eviction(0), if !is_charged => Err(status),
    }
}

/// Reads ahead while earlier writes wait for their sync, so that they can share the next.
pub(super) async fn write_stream(call: &Call<'_>, requests: &mut Requests) -> Result<(), Status> {
    let shard = call.node.shard(admission::stream_shard(&call.head.headers)?)?;
    let unanswered_bytes = Semaphore::new(limits::UNANSWERED_BYTES);
    let (unanswered, mut receipts) = mpsc::channel(limits::UNANSWERED_WRITES);
    let reading = async {
        let (unanswered, chain) = (unanswered, Chain::default());
        let mut has_warned = false;
        while let Ok(slot) = unanswered.reserve().await
            && let Some(request) = requests.next().await?
        {
            // The newer protocol can refuse the one operation, but has no room for the cause.
            if !call.node.settings.features.newer_fields {
                validate(&request)?;
            } else if !has_warned && let Err(status) = validate(&request) {
                tracing::warn!(shard = shard.id(), "refused an operation: {}", status.message());
                has_warned = true;
            }
            let (command, charge) = (Command::Write(request), std::mem::take(&mut requests.charge));
            let receipt = call.node.submit(&shard, command, charge, Some(chain.clone())).await;
            let weight = requests.weight.min(limits::UNANSWERED_BYTES) as u32;
            slot.send((receipt, unanswered_bytes.acquire_many(weight).await));
        }
        Ok(())
    };
    let answering = async {
        while let Some((receipt, _weight)) = receipts.recv().await {
            answer(call, receipt).await?;
        }
        Ok::<_, Status>(())
    };
    // An unreadable request ends the stream only after those before it have their answers.
    let both = async { tokio::try_join!(biased; async { Ok(reading.await) }, answering)?.0 };
    while_open(&shard, Method::WriteStream, both).await
}

pub(super) async fn read(call: &Call<'_>, request: ReadRequest) -> Result<(), Status> {
    let keys = call.shard(request.shard)?.keys;
    send_chunks(call, keys, Gets::new(request.gets)?, Gets::fill).await
}

pub(super) async fn range(
    call: &Call<'_>,
    mut request: RangeRequest,
    shape: Shape,
) -> Result<(), Status> {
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
    let (mut store, budget) = (call.node.snapshot(), &call.node.budget);
    let (mut chunk, mut has_sent) = (Chunk::new(Room::new(budget.clone())), false);
    loop {
        let step =
            move |view: View<'_>| fill(&mut reader, view, &mut chunk).map(|()| (chunk, reader));
        (chunk, reader) = call.node.read(store.clone(), keys, step).await?;
        if chunk.room.is_short() {
            if has_sent {
                holding(call, &store, chunk.room.wait()).await?;
            } else {
                drop(store);
                chunk.room.wait().await?;
                store = call.node.snapshot();
            }
            continue;
        }
        call.node.counters.items_read.add(chunk.items);
        let is_last = chunk.is_last;
        let (Some(frame), room) = chunk.into_frame() else { return Ok(()) };
        let sent = call.replies.send_charged(frame, room.into_charge(), budget);
        if is_last {
            drop(store);
            return sent.await;
        }
        holding(call, &store, sent).await?;
        (chunk, has_sent) = (Chunk::new(Room::new(budget.clone())), true);
    }
}

/// Waits for `step`, unless `store` comes to keep too much in memory or on the disk meanwhile.
async fn holding(
    call: &Call<'_>,
    store: &Snapshot,
    step: impl Future<Output = Result<(), Status>>,
) -> Result<(), Status> {
    let checkpoints = async |count| {
        for _ in 0..count {
            call.node.checkpointed.notified().await;
        }
    };
    let outdated = async {
        checkpoints(OWN_CHECKPOINTS).await;
        if let Some(_room) = call.node.budget.hold(store.generation(), store.changed_bytes()) {
            checkpoints(limits::STALLED_CHECKPOINTS - OWN_CHECKPOINTS).await;
        }
    };
    tokio::select! {
        biased;
        outcome = step => outcome,
        () = outdated => {
            Err(Status::aborted("too much was written while the results were not being read"))
        }
    }
}

pub(super) async fn create_session(
    call: &Call<'_>,
    request: CreateSessionRequest,
) -> Result<(), Status> {
    let shard = call.node.shard(request.shard)?;
    if !limits::SESSION_TIMEOUT_MS.contains(&request.session_timeout_ms) {
        let (least, most) = limits::SESSION_TIMEOUT_MS.into_inner();
        let message = format!("a session's timeout must be {least} to {most} ms");
        return Err(Refusal::from(Reason::InvalidSessionTimeout).into_status(message));
    }
    call.replies
        .send_frames(call.node.execute(&shard, Command::CreateSession(request)).await?)
        .await
}

pub(super) async fn keep_alive(call: &Call<'_>, request: SessionRequest) -> Result<(), Status> {
    call.node.shard(request.shard)?;
    if !call.node.live().leases.renew((request.shard, request.session_id), Instant::now()) {
        return Err(Refusal::from(Reason::SessionNotFound).into_status("no such session"));
    }
    call.replies.send(&Empty {}).await
}

pub(super) async fn close_session(call: &Call<'_>, request: SessionRequest) -> Result<(), Status> {
    let (shard, ids) = (call.node.shard(request.shard)?, vec![request.session_id]);
    call.replies.send_frames(call.node.execute(&shard, Command::EndSessions(ids)).await?).await
}
