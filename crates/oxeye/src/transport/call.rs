//! One gRPC call. Dropping it cancels it on the server, in whatever state it is.

use std::collections::VecDeque;
use std::pin::Pin;

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::header::{DATE, SERVER, VIA};
use http::{HeaderValue, Response, StatusCode};
use oxeye_proto::frame::{Deframer, Unreadable};
use oxeye_proto::method::MAX_MESSAGE_BYTES;
use prost::Message;
use tokio::time::Instant;

use tracing::Span;

use super::connection::Slot;
use super::{failure, token};
use crate::types::{Error, ErrorKind, Result};

/// What nginx lets one call send by default, in all its messages together.
const PROXY_BODY_BYTES: usize = 1 << 20;
/// A smaller request holds up no ping for long, so it is not counted as an upload.
const UPLOAD_BYTES: usize = 16 << 10;

pub(crate) struct Call {
    response: Stage,
    request: SendStream<Bytes>,
    slot: Slot,
    authorization: Option<HeaderValue>,
    span: Span,
    sent: usize,
    /// The bytes of each request without an answer, from the oldest large one on. A small one has 0.
    uploads: VecDeque<usize>,
    /// How many small ones are before that.
    small_before: usize,
    /// Whether the response came straight from a gRPC server. It is `None` until there is one.
    direct: Option<bool>,
    /// The bytes of the response so far.
    received: u64,
}

enum Stage {
    /// Oxia sends no headers before its first message, which may be hours away.
    Headers(ResponseFuture),
    Messages(RecvStream, Deframer),
    Ended,
}

impl Call {
    pub(super) fn new(
        response: ResponseFuture,
        request: SendStream<Bytes>,
        slot: Slot,
        authorization: Option<HeaderValue>,
    ) -> Self {
        Self {
            response: Stage::Headers(response),
            request,
            slot,
            authorization,
            span: Span::none(),
            sent: 0,
            uploads: VecDeque::new(),
            small_before: 0,
            direct: None,
            received: 0,
        }
    }

    /// Keeps `span` open for as long as the call lives.
    pub(super) fn in_span(mut self, span: Span) -> Self {
        self.span = span;
        self
    }

    /// Queues a framed message. If the call has failed, the response says why.
    pub(crate) fn send(&mut self, frame: Bytes, last: bool) {
        self.sent = self.sent.saturating_add(frame.len());
        if frame.len() >= UPLOAD_BYTES {
            self.uploads.push_back(frame.len());
            self.slot.traffic().upload_began(frame.len());
        } else if self.uploads.is_empty() {
            self.small_before += 1;
        } else {
            self.uploads.push_back(0);
        }
        let _ = self.request.send_data(frame, last);
    }

    /// Whether a frame of `bytes` should be sent on this call, and not on a new one. A proxy may cut
    /// a call that sends too much, or whose connection it has asked to end, with requests in doubt.
    pub(crate) fn has_room(&self, bytes: usize) -> bool {
        let fits = self.direct == Some(true) || self.sent + bytes <= PROXY_BODY_BYTES;
        self.sent == 0 || (fits && !self.slot.is_draining())
    }

    /// Whether a gRPC response has begun.
    pub(crate) fn has_response(&self) -> bool {
        self.direct.is_some()
    }

    /// When the call's connection was established.
    pub(crate) fn connected_at(&self) -> Instant {
        self.slot.established()
    }

    /// How many bytes of the response have come, whole messages or not. It rises only while
    /// [`message`](Self::message) is polled.
    pub(crate) fn progress(&self) -> u64 {
        self.received
    }

    /// The next message, or `None` after status OK. It is safe to cancel.
    pub(crate) async fn message(&mut self) -> Result<Option<Bytes>> {
        let result = std::future::poll_fn(|cx| self.poll_message(cx)).await;
        if self.small_before > 0 {
            self.small_before -= 1;
        } else if let Some(bytes @ 1..) = self.uploads.pop_front() {
            self.slot.traffic().upload_ended(bytes);
        }
        result.map_err(|error| {
            self.response = Stage::Ended;
            self.authorization.iter().fold(self.slot.explain(error), token::redact)
        })
    }

    /// The one message of a unary call, once its status is known too.
    pub(crate) async fn only<M: Message + Default>(mut self) -> Result<M> {
        let cut = || Error::unavailable("the server ended the call without a reply");
        let message = self.message().await?.ok_or_else(cut)?;
        while self.message().await?.is_some() {}
        decode(message)
    }

    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        loop {
            match &mut self.response {
                Stage::Ended => return Poll::Ready(Ok(None)),
                Stage::Headers(future) => {
                    let response = ready!(Pin::new(future).poll(cx));
                    self.response = Stage::Ended;
                    self.on_headers(response.map_err(|e| failure::before_response(&e))?)?;
                }
                Stage::Messages(body, deframer) => {
                    if let Some(message) = deframer.next(MAX_MESSAGE_BYTES).map_err(unreadable)? {
                        return Poll::Ready(Ok(Some(message)));
                    }
                    if let Some(data) = ready!(body.poll_data(cx)) {
                        let data = data.map_err(|error| failure::from_h2(&error))?;
                        let _ = body.flow_control().release_capacity(data.len());
                        self.received += data.len() as u64;
                        deframer.push(data);
                        continue;
                    }
                    let trailers = ready!(body.poll_trailers(cx));
                    let trailers = trailers.map_err(|error| failure::from_h2(&error))?;
                    // A stream that is cut without a status must not pass for a whole one.
                    failure::from_trailers(&trailers.unwrap_or_default()).ok_or_else(|| {
                        Error::unavailable("the call ended without a gRPC status")
                    })??;
                    if !deframer.is_between_messages() {
                        return Poll::Ready(Err(Error::protocol("it ends within a message")));
                    }
                    self.response = Stage::Ended;
                }
            }
        }
    }

    fn on_headers(&mut self, response: Response<RecvStream>) -> Result<()> {
        if let Some(outcome) = failure::from_trailers(response.headers()) {
            return outcome;
        }
        if response.status() != StatusCode::OK {
            return Err(failure::from_http(response.status()));
        }
        // Proxies add these headers, and Oxia sends none of them.
        self.direct =
            Some(![SERVER, DATE, VIA].iter().any(|it| response.headers().contains_key(it)));
        self.response = Stage::Messages(response.into_body(), Deframer::default());
        Ok(())
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let bytes @ 1.. = self.uploads.iter().sum() {
            self.slot.traffic().upload_ended(bytes);
        }
    }
}

pub(crate) fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(Error::protocol)
}

fn unreadable(why: Unreadable) -> Error {
    match why {
        Unreadable::TooLong(_) => Error::new(ErrorKind::TooLarge, "a reply is larger than 256 MiB"),
        Unreadable::Compressed => Error::protocol("it is compressed"),
    }
}
