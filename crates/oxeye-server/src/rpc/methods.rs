//! The methods for writes, sessions and health.

use oxeye_proto::messages::{CreateSessionRequest, Empty, HealthCheckRequest, HealthCheckResponse};
use oxeye_proto::messages::{ServingStatus, SessionRequest, WriteRequest};
use oxeye_proto::method::Method;
use oxeye_proto::refusal::{Reason, Refusal};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;
use tonic::Status;

use super::admission;
use super::call::{Call, while_open};
use super::requests::{Request, Requests};
use crate::budget::Charge;
use crate::limits;
use crate::machine::{Command, validate};
use crate::node::{Chain, Receipt};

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

pub(super) async fn write(call: &Call<'_>, request: Request<WriteRequest>) -> Result<(), Status> {
    let Request { message, charge, .. } = request;
    let shard = call.shard(message.shard)?;
    validate(&message)?;
    answer(call, call.node.submit(&shard, Command::Write(message), charge, None).await).await
}

async fn answer(call: &Call<'_>, receipt: Receipt) -> Result<(), Status> {
    let (frame, charge) = receipt.reply(call.node).await?;
    call.replies.push(frame, charge)
}

/// Reads ahead while earlier writes wait for their sync, so that they can share the next.
pub(super) async fn write_stream(call: &Call<'_>, requests: Requests) -> Result<(), Status> {
    let shard = call.node.shard(admission::stream_shard(&call.head.headers)?)?;
    call.replies.outbox.holds_requests();
    let unanswered_bytes = Semaphore::new(limits::UNANSWERED_BYTES);
    let (unanswered, mut receipts) = mpsc::channel(limits::UNANSWERED_WRITES);
    let reading = async {
        let (mut requests, unanswered, chain) = (requests, unanswered, Chain::default());
        let mut has_warned = false;
        while let Ok(slot) = requests.during(unanswered.reserve()).await? {
            requests.during(call.replies.room()).await??;
            let Some(Request { message: request, charge, weight }) = requests.next().await? else {
                break;
            };
            // The newer protocol can refuse the one operation, but has no room for the cause.
            if !call.node.settings.features.newer_fields {
                validate(&request)?;
            } else if !has_warned && let Err(status) = validate(&request) {
                tracing::warn!(shard = shard.id(), "refused an operation: {}", status.message());
                has_warned = true;
            }
            let submit = async {
                let weight = weight.min(limits::UNANSWERED_BYTES) as u32;
                let (weight, chain) = (unanswered_bytes.acquire_many(weight).await, chain.clone());
                let command = Command::Write(request);
                (call.node.submit(&shard, command, charge, Some(chain)).await, weight)
            };
            slot.send(requests.during(submit).await?);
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

pub(super) async fn create_session(
    call: &Call<'_>,
    Request { message: request, charge, .. }: Request<CreateSessionRequest>,
) -> Result<(), Status> {
    let shard = call.node.shard(request.shard)?;
    if !limits::SESSION_TIMEOUT_MS.contains(&request.session_timeout_ms) {
        let (least, most) = limits::SESSION_TIMEOUT_MS.into_inner();
        let message = format!("a session's timeout must be {least} to {most} ms");
        return Err(Refusal::from(Reason::InvalidSessionTimeout).into_status(message));
    }
    let command = Command::CreateSession(request);
    answer(call, call.node.submit(&shard, command, charge, None).await).await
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
    call.replies
        .push(call.node.execute(&shard, Command::EndSessions(ids)).await?, Charge::default())
}
