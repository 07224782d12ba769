//! What a caller gets back.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::SendStream;
use h2::server::SendResponse;
use http::{HeaderMap, HeaderValue, Response, header};
use oxeye_proto::frame;
use prost::Message;
use tokio::sync::oneshot;
use tonic::Status;

use crate::budget::{Budget, Charge};
use crate::lock;

pub(super) fn cancelled() -> Status {
    Status::cancelled("the call was cancelled")
}

/// The messages and the status that a caller gets. It is shared within one task only.
pub(super) struct Replies(Mutex<Outgoing>);

struct Outgoing {
    response: SendResponse<Bytes>,
    /// Present once the headers are sent.
    body: Option<SendStream<Bytes>>,
    /// The length of queued frames that hold memory of the budget, and word of their leaving.
    unsent: Option<(usize, oneshot::Receiver<()>)>,
}

impl Replies {
    pub(super) fn new(response: SendResponse<Bytes>) -> Self {
        Self(Mutex::new(Outgoing { response, body: None, unsent: None }))
    }

    pub(super) async fn send(&self, message: &impl Message) -> Result<(), Status> {
        self.send_frames(frame::encode(message)).await
    }

    /// Sends whole gRPC frames, once the caller has taken most of the earlier ones.
    pub(super) async fn send_frames(&self, frames: Bytes) -> Result<(), Status> {
        poll_fn(|cx| self.poll_room(cx)).await?;
        let outgoing = &mut *lock(&self.0);
        let body = match &mut outgoing.body {
            Some(body) => body,
            absent => {
                let body = outgoing.response.send_response(response(HeaderMap::new()), false);
                absent.insert(body.map_err(|_| cancelled())?)
            }
        };
        body.send_data(frames, false).map_err(|_| cancelled())
    }

    /// Sends frames that hold memory of the budget, and waits until they have left.
    pub(super) async fn send_charged(
        &self,
        frames: Bytes,
        charge: Charge,
        budget: &Budget,
    ) -> Result<(), Status> {
        if charge.is_empty() {
            return self.send_frames(frames).await;
        }
        let (length, (frames, released)) = (frames.len(), charge.attach(frames));
        let sent = async {
            self.send_frames(frames).await?;
            lock(&self.0).unsent = Some((length, released));
            self.left().await;
            Ok(())
        };
        tokio::select! {
            biased;
            sent = sent => sent,
            status = self.eviction(length, budget) => Err(status),
        }
    }

    /// Waits until the frames that the call's end has overtaken have left, or must give way.
    pub(super) async fn linger(&self, budget: &Budget) {
        let Some(length) = lock(&self.0).unsent.as_ref().map(|(length, _)| *length) else { return };
        tokio::select! {
            biased;
            () = self.left() => {}
            _ = self.eviction(length, budget) => {}
        }
    }

    async fn left(&self) {
        poll_fn(|cx| {
            let unsent = &mut lock(&self.0).unsent;
            if let Some((_, released)) = unsent {
                let _ = ready!(Pin::new(released).poll(cx));
            }
            *unsent = None;
            Poll::Ready(())
        })
        .await
    }

    async fn eviction(&self, length: usize, budget: &Budget) -> Status {
        let status = budget.eviction(length).await;
        // A status would wait behind the frames. gRPC reads this as RESOURCE_EXHAUSTED.
        let Outgoing { body, unsent, .. } = &mut *lock(&self.0);
        body.iter_mut().for_each(|body| body.send_reset(h2::Reason::ENHANCE_YOUR_CALM));
        *unsent = None;
        status
    }

    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        if let Some(body) = &mut lock(&self.0).body {
            body.reserve_capacity(1);
            while body.capacity() == 0 {
                ready!(body.poll_capacity(cx)).and_then(Result::ok).ok_or_else(cancelled)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Completes when the caller cancels or its connection ends.
    pub(super) async fn abandoned(&self) {
        let reset = poll_fn(|cx| match &mut *lock(&self.0) {
            Outgoing { body: Some(body), .. } => body.poll_reset(cx),
            Outgoing { response, .. } => response.poll_reset(cx),
        });
        let _ = reset.await;
    }

    /// Sends the status. If the caller has gone, there is nobody to tell.
    pub(super) fn finish(&self, status: &Status) {
        let mut trailers = HeaderMap::new();
        let _ = status.add_header(&mut trailers);
        let _ = match &mut *lock(&self.0) {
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
