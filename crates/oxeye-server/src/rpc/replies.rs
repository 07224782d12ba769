//! What a caller gets back.

use std::future::poll_fn;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::SendStream;
use h2::server::SendResponse;
use http::{HeaderMap, HeaderValue, Response, header};
use oxeye_proto::frame;
use prost::Message;
use tokio::time::timeout;
use tonic::Status;

use crate::budget::{Charge, Outbox};
use crate::{limits, lock};

pub(super) fn cancelled() -> Status {
    Status::cancelled("the call was cancelled")
}

/// The messages and the status that a caller gets. It is shared within one task only.
pub(super) struct Replies {
    outgoing: Mutex<Outgoing>,
    pub(super) outbox: Outbox,
}

struct Outgoing {
    response: SendResponse<Bytes>,
    /// Present once the headers are sent.
    body: Option<SendStream<Bytes>>,
}

/// The peer has stopped reading its socket, so only closing that frees the replies.
pub(super) struct Stuck;

impl Replies {
    pub(super) fn new(response: SendResponse<Bytes>, outbox: Outbox) -> Self {
        Self { outgoing: Mutex::new(Outgoing { response, body: None }), outbox }
    }

    /// Sends a message, once the caller has taken most of the earlier ones.
    pub(super) async fn send(&self, message: &impl Message) -> Result<(), Status> {
        self.room().await?;
        self.push(frame::encode(message), Charge::default())
    }

    /// Queues whole gRPC frames, which keep `charge` until they have left.
    pub(super) fn push(&self, frames: Bytes, charge: Charge) -> Result<(), Status> {
        let (frames, outgoing) = (self.outbox.add(frames, charge), &mut *lock(&self.outgoing));
        let body = match &mut outgoing.body {
            Some(body) => body,
            absent => {
                let body = outgoing.response.send_response(response(HeaderMap::new()), false);
                absent.insert(body.map_err(|_| cancelled())?)
            }
        };
        body.send_data(frames, false).map_err(|_| cancelled())?;
        // Sending has used up the reservation by which `room` is woken.
        body.reserve_capacity(1);
        Ok(())
    }

    /// Waits until the caller has taken most of what is queued.
    pub(super) async fn room(&self) -> Result<(), Status> {
        poll_fn(|cx| self.poll_room(cx)).await
    }

    /// Completes when the queued replies had to give way, and the call was reset for that.
    pub(super) async fn evicted(&self) -> Status {
        self.outbox.evicted().await;
        // A status would wait behind the frames. gRPC reads this as RESOURCE_EXHAUSTED.
        let body = &mut lock(&self.outgoing).body;
        body.iter_mut().for_each(|body| body.send_reset(h2::Reason::ENHANCE_YOUR_CALM));
        Status::resource_exhausted("the replies were not read, and other calls need their memory")
    }

    /// Waits until the replies of a call that has ended have left, or have given way.
    pub(super) async fn linger(&self) -> Result<(), Stuck> {
        tokio::select! {
            biased;
            () = self.outbox.emptied() => return Ok(()),
            _ = self.evicted() => {}
        }
        // A reset does not drop the reply that is being written to the socket.
        timeout(limits::STUCK_SOCKET, self.outbox.emptied()).await.map_err(|_| Stuck)
    }

    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        if let Some(body) = &mut lock(&self.outgoing).body {
            body.reserve_capacity(1);
            while body.capacity() == 0 {
                ready!(body.poll_capacity(cx)).and_then(Result::ok).ok_or_else(cancelled)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Completes when the caller cancels or its connection ends.
    pub(super) async fn abandoned(&self) {
        let reset = poll_fn(|cx| match &mut *lock(&self.outgoing) {
            Outgoing { body: Some(body), .. } => body.poll_reset(cx),
            Outgoing { response, .. } => response.poll_reset(cx),
        });
        let _ = reset.await;
    }

    /// Sends the status. If the caller has gone, there is nobody to tell.
    pub(super) fn finish(&self, status: &Status) {
        let mut trailers = HeaderMap::new();
        let _ = status.add_header(&mut trailers);
        let _ = match &mut *lock(&self.outgoing) {
            Outgoing { body: Some(body), .. } => body.send_trailers(trailers),
            Outgoing { response: sender, .. } => {
                sender.send_response(response(trailers), true).map(drop)
            }
        };
    }
}

fn response(mut headers: HeaderMap) -> Response<()> {
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut response = Response::new(());
    *response.headers_mut() = headers;
    response
}
