//! Shards that move or go, and nodes whose assignments are stale.

use oxeye::{Client, ClientBuilder, Notifications, SequenceUpdate, SequenceUpdates, State};
use oxeye_testkit::{Cluster, Code, End, Method, Network, TestServer, simulate};
use tokio::time::sleep;

use crate::load::{Load, expect_seamless};
use crate::scene::by_age;
use crate::support::{builder, millis, seconds};
use crate::waits::{expect_key, expect_nothing, round_trip, until_state, within};

const DATA_CALLS: [Method; 2] = [Method::GetNotifications, Method::GetSequenceUpdates];

/// One shard on three nodes, with both kinds of subscription. Node 0 leads it.
struct Watched {
    cluster: Cluster,
    client: Client,
    writer: Client,
    events: Notifications,
    keys: SequenceUpdates,
}

impl Watched {
    async fn start(network: &Network, options: fn(ClientBuilder) -> ClientBuilder) -> Self {
        let cluster = TestServer::builder().network(network).start_cluster(3).await.unwrap();
        let client =
            options(builder(network, cluster.addresses().join(","))).connect().await.unwrap();
        let writer = builder(network, cluster.store_address()).connect().await.unwrap();
        let events = client.notifications().await.unwrap();
        let keys = client.sequence_updates("/queue", "queue").await.unwrap();
        Self { cluster, client, writer, events, keys }
    }

    async fn round_trip(&mut self) {
        let put = self.writer.put("/queue", "").partition_key("queue").sequence([1]).await.unwrap();
        expect_key(&mut self.events, put.key.as_str().unwrap()).await;
        assert_eq!(self.keys.try_next().await.unwrap(), Some(SequenceUpdate::Key(put.key)));
    }

    async fn expect_cancelled_at(&self, node: usize) {
        let node = self.cluster.node(node);
        within(millis(20), "cancelled", node.open_calls(DATA_CALLS).wait_for(0)).await;
        let calls = node.calls(DATA_CALLS).log();
        assert!(calls.iter().all(|call| call.end == Some(End::Cancelled)), "{calls:#?}");
    }
}

#[test]
fn a_moved_shard_has_its_calls_cancelled_and_resumes_from_its_final_offset() {
    simulate(0, async |network| {
        let mut watched = Watched::start(&network, by_age).await;
        for _ in 0..3 {
            watched.round_trip().await;
        }
        sleep(seconds(2)).await;
        watched.cluster.move_shard(0, 1);
        watched.expect_cancelled_at(0).await;
        within(millis(20), "at the new leader", watched.round_trip()).await;
        let calls = watched.cluster.node(1).calls(Method::GetNotifications).log();
        // The second call replays the batch that the first one's must follow.
        let calls = calls.iter().map(|call| (call.resume_offset, call.end.is_none()));
        assert_eq!(calls.collect::<Vec<_>>(), [(Some(2), true), (Some(1), false)]);
        expect_nothing(&mut watched.events, seconds(10)).await;
        assert_eq!(watched.events.status().shards[&0].failures, 0);
    });
}

#[test]
fn a_removed_shard_has_its_calls_cancelled_and_shows_as_unhealthy() {
    simulate(0, async |network| {
        let mut watched = Watched::start(&network, by_age).await;
        sleep(seconds(2)).await;
        watched.cluster.remove_shard(0);
        watched.expect_cancelled_at(0).await;
        let attempts = watched.cluster.node(0).new_calls(DATA_CALLS);
        until_state(&mut watched.events.watch_status(), State::Unhealthy).await;
        until_state(&mut watched.keys.watch_status(), State::Unhealthy).await;
        assert_eq!((attempts.count(), watched.client.shards()), (0, vec![]));
    });
}

#[test]
fn an_election_is_waited_out() {
    simulate(0, async |network| {
        let mut watched = Watched::start(&network, |builder| builder).await;
        watched.cluster.clear_leader(0);
        watched.expect_cancelled_at(0).await;
        sleep(seconds(40)).await;
        watched.cluster.move_shard(0, 2);
        within(millis(20), "after the election", watched.round_trip()).await;
    });
}

#[test]
fn all_kinds_catch_up_after_ending_with_status_ok_and_a_move() {
    simulate(0, async |network| {
        let mut watched = Watched::start(&network, |builder| builder).await;
        watched.cluster.node(0).open_calls(Method::SUBSCRIPTIONS).cut(Code::Ok);
        watched.cluster.move_shard(0, 2);
        within(millis(200), "caught up", watched.round_trip()).await;
    });
}

#[test]
fn a_muted_assignments_call_is_renewed_when_a_node_denies_leading() {
    simulate(0, async |network| {
        let mut cluster = TestServer::builder().network(&network).start_cluster(2).await.unwrap();
        let client = builder(&network, cluster.address()).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        cluster.send_hints(false);
        cluster.node(0).open_calls(Method::GetShardAssignments).mute();
        cluster.move_shard(0, 1);
        let writer = builder(&network, cluster.store_address()).connect().await.unwrap();
        within(seconds(10), "found", round_trip(&writer, &mut events, "/a")).await;
    });
}

#[test]
fn a_node_with_stale_assignments_is_left_for_a_current_one() {
    for seed in 0..2 {
        simulate(seed, async |network| {
            let mut watched = Watched::start(&network, |builder| builder).await;
            watched.cluster.send_hints(false);
            watched.cluster.keep_stale_view(0);
            watched.cluster.move_shard(0, 1);
            within(seconds(10), "found", watched.round_trip()).await;
        });
    }
}

#[test]
fn a_leader_that_is_cut_off_and_looks_healthy_is_left_and_not_returned_to() {
    for seed in 0..2 {
        simulate(seed, async |network| {
            let mut watched = Watched::start(&network, |builder| builder).await;
            watched.round_trip().await;
            watched.cluster.cut_off(0).unwrap();
            sleep(seconds(12)).await;
            watched.cluster.fail_over(0);
            within(seconds(10), "found", watched.round_trip()).await;
            let returns = watched.cluster.node(0).new_calls(DATA_CALLS);
            expect_nothing(&mut watched.events, seconds(10)).await;
            assert_eq!(returns.count(), 0);
        });
    }
}

#[test]
fn a_failed_assignments_call_does_not_lead_back_to_a_deposed_leader() {
    simulate(0, async |network| {
        let mut watched = Watched::start(&network, |builder| builder).await;
        watched.cluster.cut_off(0).unwrap();
        watched.cluster.fail_over(0);
        for _ in 0..4 {
            watched.round_trip().await;
            for node in &watched.cluster.nodes()[1..] {
                node.open_calls(Method::GetShardAssignments).cut(Code::Unavailable);
            }
            // The deposed leader's older position would pass for a restored backup.
            expect_nothing(&mut watched.events, seconds(20)).await;
        }
    });
}

#[test]
fn moves_and_crashes_under_load_lose_and_repeat_nothing() {
    simulate(0, async |network| {
        let mut watched = Watched::start(&network, |builder| builder).await;
        let mut load = Load::start(&watched.client, "/load/");
        for _ in 0..3 {
            load.advance(20).await;
            let leader = watched.cluster.leader(0).unwrap();
            watched.cluster.kill(leader);
            sleep(millis(200)).await;
            watched.cluster.fail_over(leader);
            load.advance(20).await;
            watched.cluster.recover(leader).unwrap();
        }
        expect_seamless(&mut watched.events, &load.finish().await).await;
    });
}
