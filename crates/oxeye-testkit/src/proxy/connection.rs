//! One client connection, and the connection to the server that serves it.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use bytes::Bytes;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http::request::Parts;
use tokio::sync::{Mutex, mpsc};

use super::{Proxy, Shared, relay};
use crate::link::Link;
use crate::{Connection, lock, wire};

/// The two kinds of GOAWAY.
#[derive(Clone, Copy)]
pub(super) enum Farewell {
    Graceful,
    Abrupt,
}

/// What the calls of one client connection have in common.
pub(super) struct Client {
    pub(super) shared: Arc<Shared>,
    pub(super) number: usize,
    /// The server's address and the connection to it, dialled by the first call that needs it.
    server: Mutex<Option<(String, SendRequest<Bytes>)>>,
}

impl Proxy {
    /// Slows each client connection, open or later, to this many bytes a second in each direction,
    /// pings included. `None` lifts the limit. Nothing is lost.
    ///
    /// # Panics
    /// If the limit is zero, which is what [`freeze`](Self::freeze) is for.
    pub fn limit_bandwidth(&self, bytes_per_second: impl Into<Option<u32>>) {
        let above_zero = |rate| NonZeroU32::new(rate).expect("a bandwidth must be above zero");
        self.shared.links.throttle(bytes_per_second.into().map(above_zero));
    }
}

pub(super) fn accept(shared: &Arc<Shared>, connection: Connection) {
    let link = shared.links.add(connection);
    let (sender, farewells) = mpsc::channel(4);
    let number = shared.registry.add_connection(sender);
    let client = Arc::new(Client { shared: shared.clone(), number, server: Mutex::default() });
    shared.spawner.spawn(async move {
        // However the connection ends, its calls notice and log it.
        let _ = serve(&client, link, farewells).await;
        client.shared.registry.remove_connection(number);
    });
}

async fn serve(
    client: &Arc<Client>,
    link: Link,
    mut farewells: mpsc::Receiver<Farewell>,
) -> Result<(), h2::Error> {
    let mut builder = h2::server::Builder::new();
    builder
        .initial_window_size(wire::STREAM_WINDOW)
        .initial_connection_window_size(wire::CONNECTION_WINDOW)
        .max_pending_accept_reset_streams(wire::RESET_STREAMS)
        .max_concurrent_reset_streams(wire::RESET_STREAMS)
        .reset_stream_duration(wire::RESET_MEMORY)
        .max_local_error_reset_streams(None);
    if let Some(limit) = lock(&client.shared.settings).stream_limit {
        builder.max_concurrent_streams(limit);
    }
    let mut connection = builder.handshake(link).await?;
    loop {
        tokio::select! {
            biased;
            Some(farewell) = farewells.recv() => match farewell {
                Farewell::Graceful => connection.graceful_shutdown(),
                Farewell::Abrupt => connection.abrupt_shutdown(h2::Reason::ENHANCE_YOUR_CALM),
            },
            call = connection.accept() => {
                let Some((request, respond)) = call.transpose()? else { return Ok(()) };
                client.shared.spawner.spawn(relay::run(client.clone(), request, respond));
            }
        }
    }
}

impl Client {
    /// Starts a call with these headers on the server.
    pub(super) async fn open(
        self: Arc<Self>,
        head: Arc<Parts>,
    ) -> io::Result<(ResponseFuture, SendStream<Bytes>)> {
        let start = async |sender: &SendRequest<Bytes>| {
            let request = http::Request::from_parts(Parts::clone(&head), ());
            sender.clone().ready().await?.send_request(request, false)
        };
        let mut server = self.server.lock().await;
        let address = lock(&self.shared.settings).server.clone();
        if let Some((_, sender)) = server.as_ref().filter(|(dialled, _)| *dialled == address)
            && let Ok(call) = start(sender).await
        {
            return Ok(call);
        }
        let sender = wire::dial(&self.shared.network, &address, &self.shared.spawner).await?;
        start(&server.insert((address, sender)).1).await.map_err(io::Error::other)
    }
}
