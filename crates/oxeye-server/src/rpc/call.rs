//! The life of one call.

use std::future::pending;
use std::sync::Arc;

use http::request::Parts;
use oxeye_proto::method::Method;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::replies::{Replies, Stuck, cancelled};
use super::requests::Requests;
use super::{Acceptor, admission, methods, reads, subscriptions};
use crate::budget::Use;
use crate::limits;
use crate::machine::Shape;
use crate::node::{Node, Shard, closing};

/// What a method works with.
pub(super) struct Call<'a> {
    pub(super) node: &'a Node,
    pub(super) head: &'a Parts,
    pub(super) replies: &'a Replies,
    /// Cancelled when the server stops.
    pub(super) term: &'a CancellationToken,
}

impl Call<'_> {
    /// The shard that a request's optional field names.
    pub(super) fn shard(&self, id: Option<i64>) -> Result<Arc<Shard>, Status> {
        self.node.shard(id.ok_or_else(|| Status::invalid_argument("the request names no shard"))?)
    }
}

pub(super) fn purpose(method: Method) -> Use {
    use Method::{CloseSession, CreateSession, KeepAlive, Write, WriteStream};
    match method {
        Write | WriteStream | CreateSession | KeepAlive | CloseSession => Use::Write,
        _ => Use::Read,
    }
}

/// Serves a call until it ends, is cancelled, runs out of time, or the server stops.
pub(super) async fn serve(
    acceptor: &Acceptor,
    term: &CancellationToken,
    (method, head): (Option<Method>, Parts),
    requests: Requests,
    replies: Replies,
) -> Result<(), Stuck> {
    let Some(method) = method else {
        replies.finish(&Status::unimplemented("there is no such method"));
        return Ok(());
    };
    let node = &*acceptor.node;
    node.counters.call_started(method);
    let call = Call { node, head: &head, replies: &replies, term };
    let deadline = async {
        match admission::timeout(&head.headers) {
            Some(timeout) => tokio::time::sleep(timeout).await,
            None => pending().await,
        }
    };
    let work = async {
        admission::admit(&head, method, acceptor.token.as_deref())?;
        dispatch(&call, method, requests).await
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        () = call.term.cancelled() => closed(method),
        () = replies.abandoned() => Err(cancelled()),
        status = replies.evicted() => Err(status),
        () = deadline => Err(Status::deadline_exceeded("the call's deadline has passed")),
    };
    let status = outcome.err().unwrap_or_else(|| Status::new(Code::Ok, ""));
    node.counters.call_ended(method, status.code());
    replies.finish(&status);
    term.run_until_cancelled(replies.linger()).await.unwrap_or(Ok(()))
}

async fn dispatch(call: &Call<'_>, method: Method, mut requests: Requests) -> Result<(), Status> {
    use Method::{CreateSession, List, RangeScan, Read, Write, WriteStream};
    // Only these keep a request's charge for as long as they keep the request.
    if !matches!(method, Write | WriteStream | Read | List | RangeScan | CreateSession) {
        requests.limit = limits::SMALL_MESSAGE_BYTES;
    }
    match method {
        Method::GetShardAssignments => {
            subscriptions::assignments(call, requests.message().await?).await
        }
        Method::GetNotifications => {
            subscriptions::notifications(call, requests.message().await?).await
        }
        Method::GetSequenceUpdates => {
            subscriptions::sequence(call, requests.message().await?).await
        }
        Method::HealthWatch => subscriptions::health(call, requests.message().await?).await,
        Method::HealthCheck => methods::health(call, requests.message().await?).await,
        Write => methods::write(call, requests.only().await?).await,
        WriteStream => methods::write_stream(call, requests).await,
        Read => reads::read(call, requests.only().await?).await,
        List => reads::range(call, requests.only().await?, Shape::Keys).await,
        RangeScan => reads::range(call, requests.only().await?, Shape::Records).await,
        CreateSession => methods::create_session(call, requests.only().await?).await,
        Method::KeepAlive => methods::keep_alive(call, requests.message().await?).await,
        Method::CloseSession => methods::close_session(call, requests.message().await?).await,
    }
}

/// Runs a long call's `work` until its shard closes.
pub(super) async fn while_open(
    shard: &Shard,
    method: Method,
    work: impl Future<Output = Result<(), Status>>,
) -> Result<(), Status> {
    tokio::select! {
        biased;
        () = shard.closed.cancelled() => closed(method),
        outcome = work => outcome,
    }
}

/// How Oxia ends a call when it stops or closes the shard.
fn closed(method: Method) -> Result<(), Status> {
    match method {
        Method::GetShardAssignments | Method::GetSequenceUpdates | Method::HealthWatch => Ok(()),
        Method::WriteStream => Err(Status::cancelled("the shard is closing")),
        _ => Err(closing()),
    }
}
