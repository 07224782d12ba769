//! gRPC messages on HTTP/2 streams.

use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use oxeye_proto::frame::{self, Deframer, HEADER};
use oxeye_proto::method::MAX_MESSAGE_BYTES;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::Network;
use crate::tasks::Spawner;

/// What a peer may send on one stream before it is read.
pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
/// So large that streams that are held back do not stall the others on their connection.
pub(crate) const CONNECTION_WINDOW: u32 = 1 << 30;
/// How many reset streams a connection tolerates and remembers.
pub(crate) const RESET_STREAMS: usize = 1 << 14;
/// h2 forgets a reset stream by the real clock. A long memory keeps that out of simulations.
pub(crate) const RESET_MEMORY: Duration = Duration::from_secs(600);

/// Opens an HTTP/2 connection, which lives as long as the handle or one of its calls.
pub(crate) async fn dial(
    network: &Network,
    address: &str,
    spawner: &Spawner,
) -> io::Result<SendRequest<Bytes>> {
    handshake(network.connect(address).await?, STREAM_WINDOW, spawner).await
}

/// The same over `io`, with this `window` for each stream.
pub(crate) async fn handshake(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    window: u32,
    spawner: &Spawner,
) -> io::Result<SendRequest<Bytes>> {
    let (sender, connection) = h2::client::Builder::new()
        .initial_window_size(window)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_reset_streams(RESET_STREAMS)
        .reset_stream_duration(RESET_MEMORY)
        .max_local_error_reset_streams(None)
        .handshake(io)
        .await
        .map_err(io::Error::other)?;
    spawner.spawn(connection);
    Ok(sender)
}

/// Decodes a message that still has its frame header.
pub(crate) fn decode<M: Message + Default>(frame: &Bytes) -> Option<M> {
    M::decode(frame.slice(HEADER..)).ok()
}

/// What comes next on a stream.
pub(crate) enum Item {
    /// A message, with its frame header.
    Message(Bytes),
    /// The orderly end, with trailers if there were any.
    End(Option<HeaderMap>),
    /// The stream was reset or its connection failed.
    Reset(h2::Reason),
}

impl From<h2::Error> for Item {
    fn from(error: h2::Error) -> Self {
        let reason = error.reason().filter(|_| error.is_reset());
        Self::Reset(reason.unwrap_or(h2::Reason::INTERNAL_ERROR))
    }
}

/// Cuts a body into messages. It buffers one message and one DATA frame at most.
pub(crate) struct Reader {
    body: RecvStream,
    deframer: Deframer,
}

impl Reader {
    pub(crate) fn new(body: RecvStream) -> Self {
        Self { body, deframer: Deframer::default() }
    }

    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        loop {
            match self.deframer.next(MAX_MESSAGE_BYTES) {
                Ok(None) => {}
                Ok(Some(message)) => {
                    let framed = frame::build(message.len(), |it| it.extend_from_slice(&message));
                    return Poll::Ready(Item::Message(framed));
                }
                Err(_) => return Poll::Ready(Item::Reset(h2::Reason::ENHANCE_YOUR_CALM)),
            }
            match ready!(self.body.poll_data(cx)) {
                Some(Ok(data)) => {
                    // This fails only on a closed stream, which the next poll reports.
                    let _ = self.body.flow_control().release_capacity(data.len());
                    self.deframer.push(data);
                }
                Some(Err(error)) => return Poll::Ready(error.into()),
                None => {
                    let trailers = ready!(self.body.poll_trailers(cx));
                    return Poll::Ready(trailers.map_or_else(Item::from, Item::End));
                }
            }
        }
    }
}

/// Sends one message at a time, no faster than the peer's window allows.
pub(crate) struct Writer {
    pub(crate) stream: SendStream<Bytes>,
    unsent: Bytes,
}

impl Writer {
    pub(crate) fn new(stream: SendStream<Bytes>) -> Self {
        Self { stream, unsent: Bytes::new() }
    }

    /// Takes the next message, once [`poll_ready`](Self::poll_ready) has allowed it.
    pub(crate) fn start(&mut self, message: Bytes) {
        self.unsent = message;
    }

    /// Sends what is left of the last message. On a closed stream that is dropped: the stream's
    /// other half tells why it closed.
    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.unsent.is_empty() {
            self.stream.reserve_capacity(self.unsent.len());
            let open = match self.stream.capacity().min(self.unsent.len()) {
                0 => matches!(ready!(self.stream.poll_capacity(cx)), Some(Ok(_))),
                room => self.stream.send_data(self.unsent.split_to(room), false).is_ok(),
            };
            if !open {
                self.unsent.clear();
            }
        }
        Poll::Ready(())
    }

    /// Ends the stream without trailers, unless it is closed already.
    pub(crate) fn finish(&mut self) {
        let _ = self.stream.send_data(Bytes::new(), true);
    }
}
