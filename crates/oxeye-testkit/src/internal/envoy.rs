//! Real Envoy in front of a server, with a relay between them that can forget connections.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Network;
use crate::link::Links;
use crate::network::{Listener, Port};
use crate::process::{self, Process};
use crate::tasks::Tasks;

/// How Envoy shares its connections to the server, which decides what a forgotten one silences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    /// One for all, Envoy's default. Nothing gets through until that connection is closed.
    #[default]
    Shared,
    /// One for each client connection. A new client connection works.
    PerConnection,
    /// One for each call. Only the calls that were open fall silent.
    PerCall,
}

/// The settings of an [`Envoy`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EnvoyBuilder {
    binary: PathBuf,
    pooling: Pooling,
    route_timeout: Duration,
    stream_idle_timeout: Option<Duration>,
    upstream_keepalive: Option<(Duration, Duration)>,
}

/// Envoy on loopback. Dropping it kills it.
pub struct Envoy {
    _process: Process,
    port: Port,
    links: Links,
    _relay: (Listener, Port, Tasks),
    _directory: TempDir,
}

impl EnvoyBuilder {
    /// How connections to the server are shared.
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling, ..self }
    }

    /// The route's `timeout`, which cuts every call of that age. Off unless it is set here.
    pub fn route_timeout(self, route_timeout: Duration) -> Self {
        Self { route_timeout, ..self }
    }

    /// The `stream_idle_timeout`, 5 minutes by default.
    pub fn stream_idle_timeout(self, timeout: Duration) -> Self {
        Self { stream_idle_timeout: Some(timeout), ..self }
    }

    /// Pings the server at this `interval`, and closes a connection whose answer takes longer than
    /// `timeout`.
    pub fn upstream_keepalive(self, interval: Duration, timeout: Duration) -> Self {
        Self { upstream_keepalive: Some((interval, timeout)), ..self }
    }

    /// Starts Envoy in front of the server at `address`, which is on loopback.
    pub async fn start(self, address: &str) -> io::Result<Envoy> {
        let network = Network::loopback();
        let (port, relay) = (network.port("")?, network.port("")?);
        let (links, tasks) = (Links::default(), Tasks::default());
        let listener = relay.listen({
            let (links, spawner, address) = (links.clone(), tasks.clone(), address.to_owned());
            move |connection| {
                let (mut link, server) =
                    (links.add(connection), network.connector()(address.clone()));
                spawner.spawn(async move {
                    tokio::io::copy_bidirectional(&mut link, &mut server.await?).await
                });
            }
        })?;
        let config = self.config(port.address(), relay.address()).to_string();
        let arguments = ["--config-yaml", &config, "--concurrency", "1", "--disable-hot-restart"];
        let directory = TempDir::new()?;
        let mut process = Process::spawn("envoy", &self.binary, arguments, directory.path())?;
        process.until(|| process::listens(port.address())).await?;
        let relay = (listener, relay, tasks);
        Ok(Envoy { _process: process, port, links, _relay: relay, _directory: directory })
    }

    fn config(&self, listener: &str, server: &str) -> Value {
        let route = json!({
            "match": { "prefix": "/" },
            "route": { "cluster": "oxia", "timeout": seconds(self.route_timeout) },
        });
        let router = json!({ "@type": extension("filters.http.router.v3.Router") });
        let manager = json!({
            "@type": extension("filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "oxia",
            "stream_idle_timeout": self.stream_idle_timeout.map(seconds),
            "route_config": {
                "virtual_hosts": [{ "name": "oxia", "domains": ["*"], "routes": [route] }],
            },
            "http_filters": [{ "name": "router", "typed_config": router }],
        });
        let options = "upstreams.http.v3.HttpProtocolOptions";
        let calls_per_connection = (self.pooling == Pooling::PerCall).then_some(1);
        let keepalive = self.upstream_keepalive.map(|(interval, timeout)| {
            json!({ "interval": seconds(interval), "timeout": seconds(timeout) })
        });
        let cluster = json!({
            "name": "oxia",
            "connection_pool_per_downstream_connection": self.pooling == Pooling::PerConnection,
            "load_assignment": {
                "cluster_name": "oxia",
                "endpoints": [{ "lb_endpoints": [{ "endpoint": { "address": socket(server) } }] }],
            },
            "typed_extension_protocol_options": {
                format!("envoy.extensions.{options}"): {
                    "@type": extension(options),
                    "common_http_protocol_options": {
                        "max_requests_per_connection": calls_per_connection,
                    },
                    "explicit_http_config": {
                        "http2_protocol_options": { "connection_keepalive": keepalive },
                    },
                },
            },
        });
        let listener = json!({
            "address": socket(listener),
            "enable_reuse_port": false,
            "filter_chains": [{ "filters": [{ "name": "http", "typed_config": manager }] }],
        });
        json!({ "static_resources": { "listeners": [listener], "clusters": [cluster] } })
    }
}

impl Envoy {
    /// The default settings. Panics without `ENVOY_BIN`.
    pub fn builder() -> EnvoyBuilder {
        EnvoyBuilder {
            binary: super::needs("ENVOY_BIN"),
            pooling: Pooling::default(),
            route_timeout: Duration::ZERO,
            stream_idle_timeout: None,
            upstream_keepalive: None,
        }
    }

    /// The `host:port` that clients connect to.
    pub fn address(&self) -> &str {
        self.port.address()
    }

    /// Drops every byte of Envoy's present connections to the server and leaves them open.
    pub fn forget_upstream(&self) {
        self.links.forget();
    }

    /// Closes Envoy's present connections to the server.
    pub fn close_upstream(&self) {
        self.links.close();
    }
}

fn extension(name: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.{name}")
}

fn seconds(duration: Duration) -> String {
    format!("{:.3}s", duration.as_secs_f64())
}

fn socket(address: &str) -> Value {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    json!({ "socket_address": { "address": host, "port_value": port } })
}
