//! Real Envoy in front of the server, in real time and with the client's defaults.

use oxeye::{Client, Notifications, SequenceUpdate, SequenceUpdates, State};
use oxeye_testkit::TestServer;
use oxeye_testkit::internal::{Envoy, EnvoyBuilder, Pooling};

use crate::load::{expect_seamless, write_keys};
use crate::support::seconds;
use crate::waits::{expect_nothing, until_state, within};

struct Mesh {
    envoy: Envoy,
    writer: Client,
    events: Notifications,
    keys: SequenceUpdates,
    _server: TestServer,
}

impl Mesh {
    async fn start(configure: impl FnOnce(EnvoyBuilder) -> EnvoyBuilder) -> Self {
        let envoy = configure(Envoy::builder());
        let server = TestServer::builder().shards(3).start().await.unwrap();
        let envoy = envoy.start(server.address()).await.unwrap();
        let client = Client::connect(envoy.address()).await.unwrap();
        let mut mesh = Self {
            envoy,
            writer: Client::connect(server.address()).await.unwrap(),
            events: client.notifications().prefix("/key/").await.unwrap(),
            keys: client.sequence_updates("/queue", "queue").await.unwrap(),
            _server: server,
        };
        mesh.round_trip("/key/first/").await;
        mesh
    }

    /// Writes to every shard and to the sequence, and reads all of it.
    async fn round_trip(&mut self, prefix: &str) {
        let put = self.writer.put("/queue", "").partition_key("queue").sequence([1]).await.unwrap();
        expect_seamless(&mut self.events, &write_keys(&self.writer, prefix, 30).await).await;
        assert_eq!(self.keys.try_next().await.unwrap(), Some(SequenceUpdate::Key(put.key)));
    }
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn calls_that_alone_lose_their_upstream_deliver_within_ten_seconds() {
    let mut mesh = Mesh::start(|envoy| envoy.pooling(Pooling::PerCall)).await;
    mesh.envoy.forget_upstream();
    within(seconds(10), "Envoy, calls forgotten", mesh.round_trip("/key/next/")).await;
    assert!(mesh.events.status().shards.values().all(|health| health.failures > 0));
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn a_connection_that_loses_its_upstream_delivers_within_thirty_seconds() {
    let mut mesh = Mesh::start(|e| e.pooling(Pooling::PerConnection)).await;
    mesh.envoy.forget_upstream();
    within(seconds(30), "Envoy, connection forgotten", mesh.round_trip("/key/next/")).await;
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn a_dead_pool_is_unhealthy_within_thirty_seconds_and_catches_up_once_it_is_closed() {
    let mut mesh = Mesh::start(|envoy| envoy.pooling(Pooling::Shared)).await;
    mesh.envoy.forget_upstream();
    let missed = write_keys(&mesh.writer, "/key/missed/", 30).await;
    let unhealthy = async {
        until_state(&mut mesh.events.watch_status(), State::Unhealthy).await;
        until_state(&mut mesh.keys.watch_status(), State::Unhealthy).await;
    };
    within(seconds(30), "Envoy, pool forgotten, unhealthy", unhealthy).await;
    mesh.envoy.close_upstream();
    within(seconds(10), "Envoy, pool closed", expect_seamless(&mut mesh.events, &missed)).await;
    mesh.round_trip("/key/next/").await;
    assert!(mesh.events.status().is_live());
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn upstream_pings_cure_a_dead_pool() {
    let pings = |envoy: EnvoyBuilder| envoy.upstream_keepalive(seconds(10), seconds(5));
    let mut mesh = Mesh::start(pings).await;
    mesh.envoy.forget_upstream();
    within(seconds(30), "Envoy, pool forgotten, with pings", mesh.round_trip("/key/next/")).await;
}

async fn outlives_cuts(what: &str, configure: impl FnOnce(EnvoyBuilder) -> EnvoyBuilder) {
    let mut mesh = Mesh::start(configure).await;
    // A backoff that grew with each cut would be over three seconds by the sixth.
    while mesh.events.status().shards.values().any(|health| health.failures < 7) {
        expect_nothing(&mut mesh.events, crate::support::millis(50)).await;
    }
    within(seconds(2), what, mesh.round_trip("/key/next/")).await;
    assert!(mesh.events.status().is_healthy() && mesh.keys.status().is_healthy());
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn a_route_timeout_that_cuts_healthy_calls_delays_no_event() {
    outlives_cuts("Envoy, route timeout", |envoy| envoy.route_timeout(seconds(2))).await;
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn an_idle_timeout_that_cuts_healthy_calls_delays_no_event() {
    outlives_cuts("Envoy, idle timeout", |envoy| envoy.stream_idle_timeout(seconds(2))).await;
}
