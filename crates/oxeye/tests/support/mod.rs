//! What the client's test programs share.

#![allow(dead_code, reason = "each test program uses a part of it")]

use std::cell::Cell;
use std::fmt::{self, Write as _};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use oxeye::{Client, ClientBuilder};
use oxeye_testkit::{Network, Proxy, TestServer, TestServerBuilder};
use tracing::field::{Field, Visit};
use tracing::subscriber::{DefaultGuard, NoSubscriber};
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub(crate) const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A client of `address` on `network`. Each of a test's clients has a seed of its own.
pub(crate) fn builder(network: &Network, address: impl AsRef<str>) -> ClientBuilder {
    thread_local!(static CLIENTS: Cell<u64> = const { Cell::new(0) });
    let seed = CLIENTS.replace(CLIENTS.get() + 1);
    Client::builder(address).connector(network.connector()).random_seed(seed)
}

/// A server with a proxy in front of it.
pub(crate) struct Stage {
    pub(crate) network: Network,
    pub(crate) server: TestServer,
    pub(crate) proxy: Proxy,
}

impl Stage {
    pub(crate) async fn start(network: &Network, shards: u32) -> Self {
        Self::with(network, TestServer::builder().shards(shards)).await
    }

    pub(crate) async fn with(network: &Network, server: TestServerBuilder) -> Self {
        let server = server.network(network).start().await.unwrap();
        let proxy = Proxy::start(&server).unwrap();
        Self { network: network.clone(), server, proxy }
    }

    /// A client that goes through the proxy.
    pub(crate) fn builder(&self) -> ClientBuilder {
        builder(&self.network, self.proxy.address())
    }

    pub(crate) async fn client(&self) -> Client {
        self.builder().connect().await.unwrap()
    }

    /// A client that the proxy's faults and counts leave out.
    pub(crate) async fn direct(&self) -> Client {
        builder(&self.network, self.server.address()).connect().await.unwrap()
    }
}

/// A key that starts with `prefix` and that `shard` owns.
pub(crate) fn key_on(client: &Client, shard: i64, prefix: &str) -> String {
    let shard = client.shards().into_iter().find(|candidate| candidate.id == shard).unwrap();
    (0..).map(|n| format!("{prefix}{n}")).find(|key| shard.owns(key)).unwrap()
}

/// Makes `subscriber` this thread's.
pub(crate) fn listen_with(subscriber: impl Subscriber + Send + Sync) -> DefaultGuard {
    // While only one subscriber exists, a thread without any can switch a call site off for all.
    static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
    LazyLock::force(&SECOND);
    tracing::subscriber::set_default(subscriber)
}

/// Collects what the client logs on this thread, for as long as it lives.
pub(crate) struct Logs {
    lines: Lines,
    _guard: DefaultGuard,
}

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<(Level, String)>>>);

impl Logs {
    pub(crate) fn capture() -> Self {
        let lines = Lines::default();
        let subscriber = tracing_subscriber::registry().with(lines.clone());
        Self { lines, _guard: listen_with(subscriber) }
    }

    /// The lines of exactly this level.
    pub(crate) fn at(&self, level: Level) -> Vec<String> {
        let lines = self.lines.0.lock().unwrap();
        lines.iter().filter(|(own, _)| *own == level).map(|(_, line)| line.clone()).collect()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        [self.at(Level::WARN), self.at(Level::ERROR)].concat()
    }
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target().starts_with("oxeye::") {
            let mut line = Line::default();
            event.record(&mut line);
            self.0.lock().unwrap().push((*event.metadata().level(), line.0));
        }
    }
}

#[derive(Default)]
struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        write!(self.0, "{field}={value:?} ").unwrap();
    }
}
