//! What the modules of this test program share.

use std::fmt::Debug;
use std::io;
use std::sync::{Arc, Mutex};

use oxeye::{Client, ClientBuilder, Error, ErrorKind, KeyOrder, Put, Result, Value};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::{GetResponse, ReadResponse, Status};
use oxeye_testkit::{Cluster, Method, Network, Proxy, TestServer};
use tracing::Level;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::{Stage, builder, listen_with};

pub(crate) const ORDERS: [KeyOrder; 2] = [KeyOrder::Hierarchical, KeyOrder::Natural];

pub(crate) async fn stage_in(network: &Network, shards: u32, order: KeyOrder) -> Stage {
    let order = match order {
        KeyOrder::Natural => oxeye_testkit::KeyOrder::Natural,
        _ => oxeye_testkit::KeyOrder::Hierarchical,
    };
    Stage::with(network, TestServer::builder().shards(shards).key_order(order)).await
}

/// Three scripted nodes, and the builder of a client that knows them all.
pub(crate) async fn cluster(network: &Network, shards: u32) -> (Cluster, ClientBuilder) {
    let cluster = TestServer::builder().network(network).shards(shards).start_cluster(3);
    let cluster = cluster.await.unwrap();
    let builder = builder(network, cluster.addresses().join(","));
    (cluster, builder)
}

/// Moves `shard` to another node, and returns that node.
pub(crate) fn move_on(cluster: &mut Cluster, shard: i64) -> usize {
    let next = (cluster.leader(shard).unwrap() + 1) % 3;
    cluster.move_shard(shard, next);
    next
}

/// Keeps new assignments from clients, so that only a hint can show them a new leader.
pub(crate) fn mute_assignments(cluster: &Cluster) {
    for node in cluster.nodes() {
        node.calls(Method::GetShardAssignments).mute();
    }
}

/// Keeps the embedded server from showing that it is not Oxia.
pub(crate) fn pose_as_oxia(proxy: &Proxy) {
    proxy.calls(Method::Read).rewrite(|mut reply: ReadResponse| {
        for get in reply.gets.iter_mut().filter(|get| get.value.as_deref() == Some(b"oxeye")) {
            *get = GetResponse { status: Status::KeyNotFound.into(), ..GetResponse::default() };
        }
        vec![reply]
    });
}

/// A put to the sequence `/q`.
pub(crate) fn append(client: &Client, value: impl Into<Value>) -> Put {
    client.put("/q", value).partition_key("q").sequence([1])
}

/// The value of `key`, or `-` if it has none.
pub(crate) async fn value(client: &Client, key: &str) -> String {
    client.get(key).await.unwrap().map_or("-".into(), |record| record.value.to_string())
}

/// The error in `result`, which must be of `kind` and mention `text`.
#[track_caller]
pub(crate) fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, text: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    error
}

/// Every event and span of every crate on this thread, as text.
pub(crate) struct Trace {
    text: Sink,
    _guard: DefaultGuard,
}

#[derive(Clone, Default)]
struct Sink(Arc<Mutex<Vec<u8>>>);

impl Trace {
    pub(crate) fn capture() -> Self {
        let text = Sink::default();
        let sink = text.clone();
        let format = tracing_subscriber::fmt().with_max_level(Level::TRACE);
        let format = format.with_span_events(FmtSpan::CLOSE).with_writer(move || sink.clone());
        Self { text, _guard: listen_with(format.finish()) }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.text.0.lock().unwrap()).into()
    }
}

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A server on loopback with threads of its own, for tests that block theirs or read its logs.
pub(crate) struct Remote {
    server: oxeye_server::Server,
    _runtime: tokio::runtime::Runtime,
}

impl Remote {
    pub(crate) fn start(server: oxeye_server::Builder) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        Self { server: runtime.block_on(server.start()).unwrap(), _runtime: runtime }
    }

    pub(crate) fn builder(&self) -> ClientBuilder {
        Client::builder(self.server.address())
    }
}

/// Runs `test` on this thread, in real time.
pub(crate) fn in_runtime<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test)
}
