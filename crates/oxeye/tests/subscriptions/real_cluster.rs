//! A real cluster of three Oxia nodes, with the client's defaults.

use oxeye::{Client, Notifications, SequenceUpdate};
use oxeye_testkit::internal::{RealCluster, RealClusterBuilder};
use tokio::time::sleep;

use crate::load::{Load, expect_seamless, expect_split, write_keys};
use crate::support::seconds;
use crate::waits::{expect_nothing, round_trip, until_trimmed, within};

/// The cluster, a writer, and a subscriber that takes its assignments from the leader of shard 0.
async fn start(settings: RealClusterBuilder) -> (RealCluster, Client, Client, Notifications) {
    let mut cluster = settings.start().await.unwrap();
    let (leader, mut addresses) = (cluster.leader(0).await.unwrap(), cluster.addresses());
    let writer = Client::connect(addresses.join(",")).await.unwrap();
    addresses.rotate_left(leader);
    let client = Client::connect(addresses.join(",")).await.unwrap();
    let events = client.notifications().await.unwrap();
    (cluster, writer, client, events)
}

async fn outlives(what: &str, limit: u64, fault: impl AsyncFnOnce(&mut RealCluster, usize)) {
    let settings = RealCluster::builder();
    let (mut cluster, writer, client, mut events) = start(settings).await;
    // This partition key is on shard 0.
    let mut keys = client.sequence_updates("/queue", "foo").await.unwrap();
    let mut load = Load::start(&writer, "/load/");
    load.advance(100).await;
    let leader = cluster.leader(0).await.unwrap();
    let recovery = async {
        fault(&mut cluster, leader).await;
        assert_ne!(cluster.leader(0).await.unwrap(), leader);
        let mut marker =
            client.notifications().prefix("/marker").partition_key("foo").await.unwrap();
        writer.put("/marker", "").partition_key("foo").await.unwrap();
        crate::waits::expect_key(&mut marker, "/marker").await;
    };
    within(seconds(limit), what, recovery).await;
    load.advance(100).await;
    expect_seamless(&mut events, &load.finish().await).await;
    expect_nothing(&mut events, seconds(6)).await;
    let put = writer.put("/queue", "").partition_key("foo").sequence([1]).await.unwrap();
    assert_eq!(keys.try_next().await.unwrap(), Some(SequenceUpdate::Key(put.key)));
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_leader_that_is_stopped_costs_no_event_and_no_gap() {
    outlives("leader stopped", 20, async |cluster, node| cluster.stop(node).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_leader_that_is_killed_costs_no_event_and_no_gap() {
    outlives("leader killed", 20, async |cluster, node| cluster.kill(node)).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_leader_that_is_frozen_costs_no_event_and_no_gap() {
    outlives("leader frozen", 40, async |cluster, node| cluster.pause(node).unwrap()).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn checksum_entries_are_no_gap_with_or_without_stored_history() {
    let settings = RealCluster::builder();
    let settings = settings
        .shards(1)
        .server_config("scheduler: {checksum: {interval: 1s}}")
        // Longer than a check interval, in which the client learns that its batch was the last.
        .server_args(["--notifications-retention-time=7s"]);
    let (_cluster, writer, client, mut events) = start(settings).await;
    let offset = |events: &Notifications| events.status().shards[&0].offset.unwrap();
    round_trip(&writer, &mut events, "/a").await;
    let first = offset(&events);
    until_trimmed(&writer).await;
    expect_nothing(&mut events, seconds(6)).await;
    let cursor = events.cursor();
    sleep(seconds(3)).await;
    let mut resumed = client.notifications().resume(cursor).await.unwrap();
    for key in ["/b", "/c", "/d"] {
        sleep(seconds(2)).await;
        round_trip(&writer, &mut events, key).await;
        crate::waits::expect_key(&mut resumed, key).await;
    }
    assert!(offset(&events) > first + 6, "the server wrote no checksum entries");
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn an_idle_split_is_a_gap_and_then_every_write_to_either_child_comes() {
    let settings = RealCluster::builder();
    let (mut cluster, writer, _, mut events) = start(settings.shards(1)).await;
    for n in 0..30 {
        round_trip(&writer, &mut events, &format!("/before/{n}")).await;
    }
    let children = cluster.split(0).await.unwrap().into();
    within(seconds(60), "idle split", expect_split(&writer, &mut events, children)).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_busy_split_is_a_gap_and_then_every_write_to_either_child_comes() {
    let settings = RealCluster::builder();
    let (mut cluster, writer, _, mut events) = start(settings.shards(1)).await;
    write_keys(&writer, "/before/", 1000).await;
    let mut load = Load::start(&writer, "/load/");
    load.advance(50).await;
    let children = cluster.split(0).await.unwrap().into();
    within(seconds(60), "busy split", expect_split(&writer, &mut events, children)).await;
    load.finish().await;
}
