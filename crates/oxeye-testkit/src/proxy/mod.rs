//! A gRPC proxy that counts calls and injects faults.

mod buffer;
mod call;
mod calls;
mod connection;
mod effects;
mod fault;
mod gateway;
mod registry;
mod relay;
mod rule;

use std::sync::{Arc, Mutex};
use std::{fmt, io};

pub use call::Call;
pub use calls::Calls;
pub use fault::{Cut, Fault};
pub(crate) use rule::{Action, Request};

use self::calls::Scope;
use self::connection::Farewell;
use self::registry::Registry;
use crate::link::Links;
use crate::network::{Listener, Port};
use crate::tasks::{Spawner, Tasks};
use crate::{Code, Method, Network, Status, TestServer, lock};

/// A gRPC proxy in front of one server. It stops when it is dropped.
///
/// Pick calls with [`open_calls`](Self::open_calls), [`new_calls`](Self::new_calls) or
/// [`calls`](Self::calls); then count them, read their log or give them a fault. Faults of whole
/// connections are methods of the proxy itself.
///
/// Like Envoy, the proxy answers pings itself and outlives its server: calls that lose the server
/// are reset, and those that cannot reach it end as `Unavailable`. It passes `:authority` on, so a
/// standalone server names the proxy as every shard's leader.
pub struct Proxy {
    shared: Arc<Shared>,
    port: Port,
    listener: Mutex<Option<Listener>>,
    tasks: Tasks,
}

/// What the proxy's tasks and handles have in common.
struct Shared {
    network: Network,
    registry: Registry,
    links: Links,
    spawner: Spawner,
    settings: Mutex<Settings>,
}

struct Settings {
    server: String,
    stream_limit: Option<u32>,
}

impl Proxy {
    /// Starts a proxy in front of `server`, on the same network.
    pub fn start(server: &TestServer) -> io::Result<Self> {
        Self::start_for(server.network(), server.address())
    }

    /// Starts a proxy in front of whatever speaks gRPC without TLS at `address`.
    pub fn start_for(network: &Network, address: &str) -> io::Result<Self> {
        Self::on(network.port("proxy")?, address)
    }

    pub(crate) fn on(port: Port, server: &str) -> io::Result<Self> {
        let tasks = Tasks::default();
        let shared = Arc::new(Shared {
            network: port.network().clone(),
            registry: Registry::default(),
            links: Links::default(),
            spawner: tasks.clone(),
            settings: Mutex::new(Settings { server: server.to_owned(), stream_limit: None }),
        });
        let proxy = Self { shared, port, listener: Mutex::default(), tasks };
        proxy.accept_connections()?;
        Ok(proxy)
    }

    /// The `host:port` that clients connect to.
    pub fn address(&self) -> &str {
        self.port.address()
    }

    /// The network that the proxy is on.
    pub fn network(&self) -> &Network {
        self.port.network()
    }

    /// All calls of `methods`: past, open and future ones.
    pub fn calls(&self, methods: impl AsRef<[Method]>) -> Calls {
        Calls::new(&self.shared, methods.as_ref(), Scope::All)
    }

    /// The calls of `methods` that are open when they are counted or given a fault.
    pub fn open_calls(&self, methods: impl AsRef<[Method]>) -> Calls {
        Calls::new(&self.shared, methods.as_ref(), Scope::Open)
    }

    /// The calls of `methods` that start from now on.
    pub fn new_calls(&self, methods: impl AsRef<[Method]>) -> Calls {
        Calls::new(&self.shared, methods.as_ref(), Scope::New(self.shared.registry.mark()))
    }

    /// Lifts every [`Fault`].
    pub fn lift_all(&self) {
        self.shared.registry.lift_all();
    }

    /// Answers like a server that has no health service.
    pub fn hide_health_service(&self) -> Fault {
        self.new_calls(Method::HEALTH).refuse(Status::new(Code::Unimplemented, "unknown service"))
    }

    /// How many connections are open.
    pub fn open_connections(&self) -> usize {
        self.shared.registry.open_connections()
    }

    /// How many connections have been accepted.
    pub fn accepted_connections(&self) -> usize {
        self.shared.registry.accepted_connections()
    }

    /// Waits until exactly `count` connections are open. It gives up as [`Calls::wait_for`] does.
    pub async fn wait_for_connections(&self, count: usize) {
        let describe = || format!("{count} open connections, not {}", self.open_connections());
        self.shared.wait(|| self.open_connections() == count, describe).await;
    }

    /// Mutes all calls, open and future, on the connections that are open now. Pings are still
    /// answered, and new connections work.
    pub fn mute_connections(&self) -> Fault {
        let accepted = self.accepted_connections();
        self.calls(Method::ALL).filter(move |call| call.connection < accepted).mute()
    }

    /// Drops every byte of the connections that are open now and leaves them open, as a NAT or a
    /// firewall does. Pings go unanswered. New connections work.
    pub fn forget_connections(&self) {
        self.shared.links.forget();
    }

    /// Closes the open connections without a word.
    pub fn close_connections(&self) {
        self.shared.links.close();
    }

    /// Sends GOAWAY on the open connections. Their calls go on, and each closes after its last.
    pub fn go_away(&self) {
        self.shared.registry.dismiss(Farewell::Graceful);
    }

    /// Sends GOAWAY with ENHANCE_YOUR_CALM on the open connections and closes them.
    pub fn go_away_abruptly(&self) {
        self.shared.registry.dismiss(Farewell::Abrupt);
    }

    /// Allows each later connection `limit` calls at a time, or any number with `None`.
    pub fn limit_streams(&self, limit: impl Into<Option<u32>>) {
        lock(&self.shared.settings).stream_limit = limit.into();
    }

    /// Stops listening. Open connections go on.
    pub fn refuse_connections(&self) {
        *lock(&self.listener) = None;
    }

    /// Listens again, on the same address.
    pub fn accept_connections(&self) -> io::Result<()> {
        let mut listener = lock(&self.listener);
        if listener.is_none() {
            let shared = self.shared.clone();
            *listener = Some(self.port.listen(move |io| connection::accept(&shared, io))?);
        }
        Ok(())
    }

    /// Holds back every byte, pings included, on open and new connections.
    pub fn freeze(&self) {
        self.shared.links.freeze(true);
    }

    /// Ends a [`freeze`](Self::freeze). Nothing was lost.
    pub fn thaw(&self) {
        self.shared.links.freeze(false);
    }

    /// Sends later calls to the server at `address`. Open calls stay where they are.
    pub fn redirect(&self, address: &str) {
        address.clone_into(&mut lock(&self.shared.settings).server);
    }

    /// Stops the proxy and waits until its tasks are gone.
    pub async fn shutdown(self) {
        self.refuse_connections();
        self.tasks.stop().await;
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("address", &self.address()).finish_non_exhaustive()
    }
}

impl Shared {
    /// Waits until `done` holds. It is asked again after each change in the registry.
    async fn wait(&self, mut done: impl FnMut() -> bool, describe: impl FnOnce() -> String) {
        let wait = async {
            loop {
                let changed = self.registry.changed();
                if done() {
                    return;
                }
                changed.await;
            }
        };
        self.network.wait_or_panic(wait, describe).await;
    }
}
