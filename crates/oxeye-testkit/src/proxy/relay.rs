//! The task that carries one call between client and server.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use h2::client::ResponseFuture;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use tokio::time::Instant;

use super::buffer::StreamBuffer;
use super::connection::Client;
use super::effects::Effects;
use super::rule::{Action, Request};
use super::{Call, Cut};
use crate::End;
use crate::wire::{Item, Reader, Writer};
use crate::{Code, Method, Status};

/// h2 discards unsent data at a reset, so the last reply gets this long to leave.
const RESET_GRACE: Duration = Duration::from_millis(1);

pub(super) async fn run(
    client: Arc<Client>,
    request: http::Request<RecvStream>,
    respond: SendResponse<Bytes>,
) {
    let (head, body) = request.into_parts();
    let mut requests = StreamBuffer::default();
    requests.reader = Some(Reader::new(body));
    // Only a write stream names its shard in the headers. The others do in their one message.
    if !matches!(Method::from_path(head.uri.path()), Method::WriteStream | Method::Other) {
        let first = poll_fn(|cx| requests.read(cx).map_or(Poll::Pending, Poll::Ready)).await;
        requests.push(first);
    }
    let call = Call::new(head, message(requests.front()), client.number);
    let id = client.shared.registry.start_call(call.clone());
    let mut relay = Relay {
        client,
        id,
        call,
        effects: Effects::default(),
        requests,
        replies: StreamBuffer::default(),
        server: Server::Unaware,
        respond,
        writer: None,
        forwarded: 0,
        passed: 0,
        last_reply: None,
        refusal: None,
        ending: None,
    };
    let registry = &relay.client.clone().shared.registry;
    let end = poll_fn(|cx| {
        let end = relay.poll(cx);
        registry.count_messages(id, relay.requests.messages, relay.passed);
        end
    })
    .await;
    relay.hang_up();
    registry.end_call(id, end);
}

fn message(item: Option<&Item>) -> Option<&Bytes> {
    if let Item::Message(message) = item? { Some(message) } else { None }
}

struct Relay {
    client: Arc<Client>,
    id: u64,
    call: Call,
    effects: Effects,
    requests: StreamBuffer,
    replies: StreamBuffer,
    server: Server,
    respond: SendResponse<Bytes>,
    /// The way to the client, once it has been sent headers.
    writer: Option<Writer>,
    forwarded: usize,
    passed: usize,
    last_reply: Option<Instant>,
    /// Ends the call when the requests ahead of the refused one have their replies.
    refusal: Option<Status>,
    /// The last thing that the client is sent.
    ending: Option<Item>,
}

/// The call's side towards the server.
enum Server {
    Unaware,
    Opening(BoxFuture<'static, io::Result<(ResponseFuture, SendStream<Bytes>)>>),
    Open {
        writer: Writer,
        response: Option<ResponseFuture>,
        /// When the response headers came.
        answered: Option<Instant>,
    },
    Gone,
}

impl Relay {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        let reset = match &mut self.writer {
            Some(writer) => writer.stream.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        };
        if let Poll::Ready(reset) = reset {
            self.requests.fill(cx);
            return Poll::Ready(if reset.is_ok() { End::Cancelled } else { End::Disconnected });
        }
        self.take_rules(cx);
        while self.ending.is_none() {
            self.requests.fill(cx);
            if self.effects.is_muted() {
                return Poll::Pending;
            }
            let forwarded = self.forward_request(cx);
            self.read_replies(cx);
            if self.pass_reply(cx).is_pending() && forwarded.is_pending() {
                return Poll::Pending;
            }
        }
        self.hang_up();
        self.finish(cx)
    }

    fn take_rules(&mut self, cx: &Context<'_>) {
        for rule in self.client.shared.registry.new_rules(self.id, cx.waker()) {
            match &rule.action {
                Action::Cut(cut) => self.cut(cut.clone()),
                Action::Inject(messages) => {
                    messages
                        .iter()
                        .for_each(|reply| self.replies.push(Item::Message(reply.clone())));
                }
                _ => self.effects.add(rule),
            }
        }
        self.effects.forget_lifted();
        if self.ending.is_none()
            && let Some(cut) = self.effects.due_cut()
        {
            self.cut(cut);
        }
    }

    fn cut(&mut self, cut: Cut) {
        let ending = self.last_item(cut);
        self.ending.get_or_insert(ending);
    }

    fn last_item(&self, cut: Cut) -> Item {
        match cut {
            Cut::Reset => Item::Reset(h2::Reason::INTERNAL_ERROR),
            Cut::NoStatus => Item::End(None),
            Cut::Status(status) => {
                Item::End(Some(status.to_trailers(self.call.shard.unwrap_or(0))))
            }
        }
    }

    /// Takes one step towards the server.
    fn forward_request(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (delay, _) = self.effects.delays();
        let is_stream = self.call.method == Method::WriteStream;
        match &mut self.server {
            Server::Unaware => {
                ready!(self.requests.poll_until(self.call.started + delay, cx));
                let message = message(self.requests.front()).filter(|_| !is_stream);
                match self.effects.screen(&Request { call: &self.call, message, opens_call: true })
                {
                    Some(status) => self.fail(status),
                    None => {
                        let head = self.call.head.0.clone();
                        self.server = Server::Opening(self.client.clone().open(head).boxed());
                    }
                }
            }
            Server::Opening(opening) => match ready!(opening.poll_unpin(cx)) {
                Ok((response, stream)) => {
                    let writer = Writer::new(stream);
                    self.server = Server::Open { writer, response: Some(response), answered: None };
                }
                Err(error) => {
                    self.fail(Status::new(Code::Unavailable, format!("no server: {error}")))
                }
            },
            Server::Open { writer, .. } => {
                ready!(writer.poll_ready(cx));
                if let Some(status) = self.refusal.take_if(|_| self.passed >= self.forwarded) {
                    self.fail(status);
                    return Poll::Ready(());
                }
                if self.refusal.is_some() {
                    return Poll::Pending;
                }
                match ready!(self.requests.poll_pop(delay, cx)) {
                    Item::Message(next) => {
                        let request =
                            Request { call: &self.call, message: Some(&next), opens_call: false };
                        self.refusal = is_stream.then(|| self.effects.screen(&request)).flatten();
                        if self.refusal.is_none() {
                            self.forwarded += 1;
                            writer.start(self.effects.rewrite_request(self.call.method, next));
                        }
                    }
                    Item::End(_) => writer.finish(),
                    Item::Reset(reason) => writer.stream.send_reset(reason),
                }
            }
            Server::Gone => return Poll::Pending,
        }
        Poll::Ready(())
    }

    /// Queues `status` as if the server had ended the call with it.
    fn fail(&mut self, status: Status) {
        self.hang_up();
        self.replies.push(self.last_item(status.into()));
    }

    /// Cancels the call on the server, if it is still open there.
    fn hang_up(&mut self) {
        if let Server::Open { writer, .. } = &mut self.server {
            writer.stream.send_reset(h2::Reason::CANCEL);
        }
        self.server = Server::Gone;
        self.replies.reader = None;
    }

    fn read_replies(&mut self, cx: &mut Context<'_>) {
        if let Server::Open { response, answered, .. } = &mut self.server
            && let Some(Poll::Ready(outcome)) = response.as_mut().map(|next| next.poll_unpin(cx))
        {
            *response = None;
            match outcome.map(Response::into_parts) {
                Ok((head, _)) if head.headers.contains_key("grpc-status") => {
                    self.replies.push(Item::End(Some(head.headers)));
                }
                Ok((_, body)) => {
                    *answered = Some(Instant::now());
                    self.replies.reader = Some(Reader::new(body));
                }
                Err(error) => self.replies.push(error.into()),
            }
        }
        while let Some(item) = self.replies.read(cx) {
            match item {
                Item::Message(reply) => (self.effects.rewrite(reply).into_iter())
                    .for_each(|reply| self.replies.push(Item::Message(reply))),
                end => self.replies.push(end),
            }
        }
    }

    /// Takes one step towards the client.
    fn pass_reply(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (_, delay) = self.effects.delays();
        if let Some(writer) = &mut self.writer {
            ready!(writer.poll_ready(cx));
        }
        let bare_headers = match self.server {
            Server::Open { answered, .. } if self.writer.is_none() => answered,
            _ => None,
        };
        let is_empty = self.replies.front().is_none();
        if (is_empty && bare_headers.is_none()) || self.effects.holds_reply() {
            return Poll::Pending;
        }
        if let Some(answered) = bare_headers.filter(|_| is_empty) {
            ready!(self.replies.poll_until(answered + delay, cx));
            self.send_headers();
            return Poll::Ready(());
        }
        match ready!(self.replies.poll_pop(delay, cx)) {
            Item::Message(reply) => {
                let verdict = self.effects.judge(reply);
                if let Some(reply) = verdict.pass
                    && let Some(writer) = self.send_headers()
                {
                    writer.start(reply);
                    self.passed += 1;
                    self.last_reply = Some(Instant::now());
                }
                if let Some(cut) = verdict.then {
                    self.cut(cut);
                }
            }
            end => self.ending = Some(end),
        }
        Poll::Ready(())
    }

    /// Sends the response headers, unless they have been sent. Ends the call if the client is gone.
    fn send_headers(&mut self) -> Option<&mut Writer> {
        if self.writer.is_none() {
            match self.respond.send_response(response(HeaderMap::new()), false) {
                Ok(stream) => self.writer = Some(Writer::new(stream)),
                Err(error) => self.ending = Some(error.into()),
            }
        }
        self.writer.as_mut()
    }

    /// Sends the ending. If the client has just gone, there is nobody to tell, so errors are moot.
    fn finish(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        if let Some(writer) = &mut self.writer {
            ready!(writer.poll_ready(cx));
        }
        if let (Some(Item::Reset(_)), Some(last_reply)) = (&self.ending, self.last_reply) {
            ready!(self.replies.poll_until(last_reply + RESET_GRACE, cx));
        }
        let trailers = match self.ending.take() {
            Some(Item::Reset(reason)) => {
                self.respond.send_reset(reason);
                return Poll::Ready(End::Reset);
            }
            Some(Item::End(trailers)) => trailers,
            _ => None,
        };
        let end = End::of(trailers.as_ref());
        match (&mut self.writer, trailers) {
            (Some(writer), Some(trailers)) => drop(writer.stream.send_trailers(trailers)),
            (Some(writer), None) => writer.finish(),
            (None, trailers) => {
                drop(self.respond.send_response(response(trailers.unwrap_or_default()), true));
            }
        }
        Poll::Ready(end)
    }
}

fn response(mut headers: HeaderMap) -> Response<()> {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut response = Response::new(());
    *response.headers_mut() = headers;
    response
}
