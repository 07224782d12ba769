//! oxeye's own server, behind connections that the kit controls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use oxeye_server::Server;
use oxeye_server::control::{Backup, Control, Features};
use tokio::time::{Instant, sleep};

use super::{KeyOrder, Protocol, TestServerBuilder};
use crate::link::Links;
use crate::network::{Listener, Port};

/// Where timestamps start on an in-process network, the same in every run: 2026-01-01.
pub const SIMULATED_EPOCH_MS: u64 = 1_767_225_600_000;
/// A restart takes time also on a paused clock, so that timestamps tell its two sides apart.
const DOWNTIME: Duration = Duration::from_millis(5);

pub(super) struct Embedded {
    settings: TestServerBuilder,
    created: Instant,
    pub(super) running: Option<Running>,
    /// The hooks of the latest server, which reach its data also after it has stopped.
    pub(super) control: Control,
}

/// A server that listens. Dropping it is a crash.
pub(crate) struct Running {
    server: Option<Arc<Server>>,
    listener: Option<Listener>,
    pub(super) links: Links,
}

impl Running {
    pub(crate) fn new(server: Server, port: &Port) -> io::Result<Self> {
        let (server, links) = (Arc::new(server), Links::default());
        let listener = port.listen({
            let (server, links) = (Arc::downgrade(&server), links.clone());
            move |connection| {
                if let Some(server) = server.upgrade() {
                    server.serve_connection(links.add(connection));
                }
            }
        })?;
        Ok(Self { server: Some(server), listener: Some(listener), links })
    }

    async fn stop(mut self) {
        self.listener = None;
        self.links.freeze(false);
        if let Some(server) = self.server.take().and_then(Arc::into_inner) {
            server.shutdown().await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.links.close();
    }
}

impl Embedded {
    pub(super) async fn new(settings: &TestServerBuilder, port: &Port) -> io::Result<Self> {
        let created = Instant::now();
        let server = build(settings, created).await?;
        let control = server.control();
        let running = Some(Running::new(server, port)?);
        Ok(Self { settings: settings.clone(), created, running, control })
    }

    /// Starts a server on `data`, or on none, in place of one that has stopped.
    pub(super) async fn start(&mut self, port: &Port, data: Option<&Backup>) -> io::Result<()> {
        sleep(DOWNTIME).await;
        let server = build(&self.settings, self.created).await?;
        self.control = server.control();
        if let Some(data) = data {
            self.control.restore(data);
        }
        self.running = Some(Running::new(server, port)?);
        Ok(())
    }

    pub(super) async fn stop(&mut self) {
        if let Some(running) = self.running.take() {
            running.stop().await;
        }
    }
}

async fn build(settings: &TestServerBuilder, created: Instant) -> io::Result<Server> {
    let is_newer = settings.protocol == Some(Protocol::Newer);
    let mut builder = Server::builder()
        .features(Features {
            newer_fields: is_newer,
            pads_deltas: is_newer,
            confirms_resumed_calls: settings.confirms_resumed_calls,
        })
        .without_listener()
        .shards(settings.shards)
        .namespaces(&settings.namespaces)
        .notifications_enabled(settings.notifications)
        .notifications_retention(settings.retention)
        .key_order(match settings.key_order {
            KeyOrder::Hierarchical => oxeye_server::KeyOrder::Hierarchical,
            KeyOrder::Natural => oxeye_server::KeyOrder::Natural,
        });
    if settings.network.is_in_process() {
        builder =
            builder.simulated_clock(SIMULATED_EPOCH_MS + created.elapsed().as_millis() as u64);
    }
    builder.start().await.map_err(io::Error::other)
}
