//! Accepting connections, and the calls on them.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use h2::server::Connection;
use oxeye_proto::method::Method;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::call;
use super::replies::{Replies, Stuck};
use super::requests::Requests;
use super::sockets::Listener;
use crate::budget::Use;
use crate::limits;
use crate::node::Node;

/// What a call can have unread while it waits.
const STREAM_WINDOW: u32 = limits::SMALL_MESSAGE_BYTES as u32;
/// A call with this much of its replies unsent makes no more.
const SEND_BUFFER: usize = 16 << 10;

/// A connection's byte stream.
pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Io for T {}

/// The way in to a node.
pub(crate) struct Acceptor {
    pub(crate) node: Arc<Node>,
    pub(crate) token: Option<String>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<Arc<crate::tls::Tls>>,
}

impl Acceptor {
    /// An acceptor that lets everyone in.
    #[cfg(feature = "control")]
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            token: None,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub(crate) async fn listen(self: Arc<Self>, listener: TcpListener) {
        let mut listener = Listener::new(listener);
        loop {
            self.node.tasks.spawn(self.clone().serve(listener.next().await));
        }
    }

    pub(crate) async fn serve(self: Arc<Self>, io: impl Io) {
        let counters = &self.node.counters;
        if counters.open_connections() >= limits::CONNECTIONS {
            return tracing::warn!("refused a connection: {} are open", limits::CONNECTIONS);
        }
        counters.connections_opened.add(1);
        if let Err(error) = self.converse(Box::new(io)).await {
            tracing::debug!("a connection failed: {error}");
        }
        counters.connections_closed.add(1);
    }

    async fn converse(self: &Arc<Self>, io: Box<dyn Io>) -> io::Result<()> {
        let term = self.node.live().term.clone();
        let handshake = term.run_until_cancelled(timeout(limits::HANDSHAKE, self.handshake(io)));
        let Some(connection) = handshake.await else { return Ok(()) };
        let mut connection = connection??;
        tokio::select! {
            biased;
            () = term.cancelled() => {}
            ended = self.accept_calls(&mut connection, &term) => return ended,
        }
        connection.graceful_shutdown();
        timeout(limits::GRACE, self.accept_calls(&mut connection, &term)).await?
    }

    async fn handshake(&self, io: Box<dyn Io>) -> io::Result<Connection<Box<dyn Io>, Bytes>> {
        #[cfg(feature = "tls")]
        let io: Box<dyn Io> = match &self.tls {
            Some(tls) => Box::new(tls.acceptor().accept(io).await?),
            None => io,
        };
        // Above what the budget lets waiting calls have unread, so that they hold up no other.
        let window = (self.node.settings.request_memory / 4).clamp(64 << 20, 1 << 30);
        let handshake = h2::server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(window as u32)
            .max_send_buffer_size(SEND_BUFFER)
            // Above our own limit, so that a call past that is refused and not queued unseen.
            .max_concurrent_streams(2 * limits::CALLS_PER_CONNECTION as u32)
            .max_pending_accept_reset_streams(2 * limits::CALLS_PER_CONNECTION)
            .max_header_list_size(64 << 10)
            .handshake(io);
        handshake.await.map_err(io::Error::other)
    }

    async fn accept_calls(
        self: &Arc<Self>,
        connection: &mut Connection<Box<dyn Io>, Bytes>,
        term: &CancellationToken,
    ) -> io::Result<()> {
        let places = Arc::new(Semaphore::new(limits::CALLS_PER_CONNECTION));
        let stuck = CancellationToken::new();
        while let Some(Some(accepted)) = stuck.run_until_cancelled(connection.accept()).await {
            let (request, response) = accepted.map_err(io::Error::other)?;
            let (head, body) = request.into_parts();
            let method = Method::from_path(head.uri.path());
            let purpose = method.map_or(Use::Read, call::purpose);
            let replies = Replies::new(response, self.node.budget.outbox(purpose));
            let Ok(place) = places.clone().try_acquire_owned() else {
                let limit = limits::CALLS_PER_CONNECTION;
                let message = format!("the connection already has {limit} open calls");
                replies.finish(&Status::resource_exhausted(message));
                continue;
            };
            let (acceptor, term, stuck) = (self.clone(), term.clone(), stuck.clone());
            self.node.tasks.spawn(async move {
                let requests = Requests::new(body, acceptor.node.budget.clone(), purpose);
                if let Err(Stuck) =
                    call::serve(&acceptor, &term, (method, head), requests, replies).await
                {
                    stuck.cancel();
                }
                drop(place);
            });
        }
        Ok(())
    }
}
