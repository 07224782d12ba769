//! A server in one line: oxeye's own, or the real Oxia.

mod embedded;
mod protocol;
mod standalone;
mod store;

use std::time::Duration;
use std::{fmt, io};

pub(crate) use embedded::Running;
pub use embedded::SIMULATED_EPOCH_MS;
pub use protocol::Protocol;
pub use store::{Backup, Split, Store};

use self::embedded::Embedded;
use self::standalone::Standalone;
use crate::network::Port;
use crate::{Network, process};

const ONLY_EMBEDDED: &str = "the real Oxia cannot be scripted: start the server with `.embedded()`";

/// The order in which a server keeps its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyOrder {
    /// Keys with fewer slashes come first. This is Oxia's default.
    #[default]
    Hierarchical,
    /// By bytes.
    Natural,
}

/// The settings of a [`TestServer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TestServerBuilder {
    network: Network,
    shards: u32,
    pub(crate) namespaces: Vec<String>,
    pub(crate) key_order: KeyOrder,
    retention: Duration,
    notifications: bool,
    embedded: bool,
    protocol: Option<Protocol>,
    confirms_resumed_calls: bool,
}

impl TestServerBuilder {
    /// The network to listen on, loopback by default. An in-process one gets the embedded server.
    pub fn network(self, network: &Network) -> Self {
        Self { network: network.clone(), ..self }
    }

    /// The number of shards, 1 by default. Their ids start at 0.
    pub fn shards(self, shards: u32) -> Self {
        Self { shards, ..self }
    }

    /// The namespaces, each as `NAME` or `NAME:SHARDS`; `["default"]` by default. Shard ids run on
    /// from one to the next. This starts oxeye's own server even when `OXIA_BIN` is set.
    pub fn namespaces(self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { namespaces: namespaces.into_iter().map(Into::into).collect(), ..self.embedded() }
    }

    /// The order of the keys.
    pub fn key_order(self, key_order: KeyOrder) -> Self {
        Self { key_order, ..self }
    }

    /// How long notifications are kept, an hour by default.
    pub fn notifications_retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Whether notifications are kept at all, as they are by default.
    pub fn notifications_enabled(self, notifications: bool) -> Self {
        Self { notifications, ..self }
    }

    /// Starts oxeye's own server even when `OXIA_BIN` is set.
    pub fn embedded(self) -> Self {
        Self { embedded: true, ..self }
    }

    /// The generation of Oxia that the server answers as. The default is what the environment
    /// variable `OXEYE_PROTOCOL` names, `v0.17.1` or `newer`, or else [`Protocol::V0_17_1`].
    ///
    /// [`Protocol::Newer`] starts oxeye's own server even when `OXIA_BIN` is set.
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Answers a resumed notification call at once with an empty batch at the offset that it gave,
    /// as a newer server may. This starts oxeye's own server even when `OXIA_BIN` is set.
    pub fn confirm_resumed_calls(self) -> Self {
        Self { confirms_resumed_calls: true, ..self.embedded() }
    }

    /// Starts the server and waits until it serves.
    pub async fn start(mut self) -> io::Result<TestServer> {
        let protocol = self.protocol.map_or_else(Protocol::from_environment, Ok)?;
        self.protocol = Some(protocol);
        self.embedded |= protocol == Protocol::Newer;
        let port = self.network.port("server")?;
        let engine = match process::oxia() {
            Some(binary) if !self.embedded && !self.network.is_in_process() => {
                let mut standalone = Standalone::new(binary, &self, &port)?;
                standalone.start(&port).await?;
                Engine::Real(standalone)
            }
            _ => Engine::Embedded(Embedded::new(&self, &port).await?),
        };
        Ok(TestServer { engine, port, protocol })
    }
}

/// A server whose data lasts until it is dropped.
///
/// It is oxeye's embedded server, or, on loopback, the real `oxia standalone` if the environment
/// variable `OXIA_BIN` names its binary. The real one needs a clock that is not paused.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let server = oxeye_testkit::TestServer::start().await?;
/// assert!(server.address().starts_with("127.0.0.1:"));
/// # Ok(())
/// # }
/// ```
pub struct TestServer {
    engine: Engine,
    port: Port,
    protocol: Protocol,
}

enum Engine {
    Embedded(Embedded),
    Real(Standalone),
}

impl TestServer {
    /// Starts a server with one shard on loopback.
    pub async fn start() -> io::Result<Self> {
        Self::builder().start().await
    }

    /// The default settings, to be changed.
    pub fn builder() -> TestServerBuilder {
        TestServerBuilder {
            network: Network::loopback(),
            shards: 1,
            namespaces: vec!["default".into()],
            key_order: KeyOrder::default(),
            retention: Duration::from_secs(3600),
            notifications: true,
            embedded: false,
            protocol: None,
            confirms_resumed_calls: false,
        }
    }

    /// The `host:port` that clients connect to. It stays the same across restarts.
    pub fn address(&self) -> &str {
        self.port.address()
    }

    /// The network that the server is on.
    pub fn network(&self) -> &Network {
        self.port.network()
    }

    /// The generation of Oxia that the server answers as.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Whether this is the real Oxia.
    pub fn is_real(&self) -> bool {
        matches!(self.engine, Engine::Real(_))
    }

    /// Shuts the server down cleanly and waits until it is gone. Its data stays.
    pub async fn stop(&mut self) -> io::Result<()> {
        match &mut self.engine {
            Engine::Embedded(server) => server.stop().await,
            Engine::Real(server) => server.stop().await?,
        }
        Ok(())
    }

    /// Crashes the server: its connections close without a word. Its data stays.
    pub fn kill(&mut self) {
        match &mut self.engine {
            Engine::Embedded(server) => server.running = None,
            Engine::Real(server) => server.kill(),
        }
    }

    /// Starts the server on its old data, after a clean stop if it is running.
    pub async fn restart(&mut self) -> io::Result<()> {
        self.stop().await?;
        match &mut self.engine {
            Engine::Embedded(server) => {
                server.start(&self.port, Some(&server.control.backup())).await
            }
            Engine::Real(server) => server.start(&self.port).await,
        }
    }

    /// Crashes the server and starts it without any data.
    pub async fn wipe(&mut self) -> io::Result<()> {
        self.kill();
        match &mut self.engine {
            Engine::Embedded(server) => server.start(&self.port, None).await,
            Engine::Real(server) => {
                server.wipe()?;
                server.start(&self.port).await
            }
        }
    }

    /// Freezes the server, as SIGSTOP does. Connections open, stay open and get no answer.
    pub fn freeze(&mut self) -> io::Result<()> {
        self.set_frozen(true)
    }

    /// Lets a frozen server go on.
    pub fn thaw(&mut self) -> io::Result<()> {
        self.set_frozen(false)
    }

    fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        match &mut self.engine {
            Engine::Embedded(server) => {
                server.running.iter().for_each(|it| it.links.freeze(frozen))
            }
            Engine::Real(server) => server.freeze(frozen)?,
        }
        Ok(())
    }
}

/// What only the embedded server can do. These methods panic on the real one, so start the server
/// with [`embedded`](TestServerBuilder::embedded) or under [`simulate`](crate::simulate).
impl TestServer {
    /// The server's data: trim its history, expire its sessions or back it up.
    pub fn store(&self) -> Store<'_> {
        match &self.engine {
            Engine::Embedded(server) => Store(&server.control),
            Engine::Real(_) => panic!("{ONLY_EMBEDDED}"),
        }
    }

    /// Replaces `shard` by two new ones with half of its hashes each, and gives their ids.
    pub fn split(&self, shard: i64, kind: Split) -> [i64; 2] {
        self.store().split(shard, kind)
    }

    /// Crashes the server and starts it on `backup`.
    pub async fn restore(&mut self, backup: &Backup) -> io::Result<()> {
        let Engine::Embedded(server) = &mut self.engine else { panic!("{ONLY_EMBEDDED}") };
        server.running = None;
        server.start(&self.port, Some(&backup.0)).await
    }
}

impl fmt::Debug for TestServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut server = f.debug_struct("TestServer");
        server.field("address", &self.address()).field("real", &self.is_real()).finish()
    }
}
