//! Splits are followed, on a server that leaves the marks of Oxia v0.17.1.

use oxeye::{Client, GapReason, Notifications, SequenceUpdate};
use oxeye_testkit::{Cluster, End, Method, Network, Split, TestServer, simulate};
use tokio::time::sleep;

use crate::load::{Load, assert_seamless, expect_seamless, expect_split, read_until_all};
use crate::support::{builder, key_on, millis, seconds};
use crate::waits::{expect_gap, round_trip};

const KINDS: [Split; 2] = [Split::Idle, Split::Busy { replayed: 5 }];

/// One shard on three nodes, and a subscriber that has had its twenty batches.
async fn start(network: &Network) -> (Cluster, Client, Notifications) {
    let cluster = TestServer::builder().network(network).start_cluster(3).await.unwrap();
    let client = builder(network, cluster.address()).connect().await.unwrap();
    let mut events = client.notifications().await.unwrap();
    for n in 0..20 {
        round_trip(&client, &mut events, &format!("/before/{n}")).await;
        sleep(millis(2)).await;
    }
    (cluster, client, events)
}

#[test]
fn a_split_is_a_gap_and_then_every_write_to_either_child_comes() {
    for kind in KINDS {
        for own_writes in [true, false] {
            simulate(0, async |network| {
                let (mut cluster, client, mut events) = start(&network).await;
                let other = builder(&network, cluster.address()).connect().await.unwrap();
                let children = cluster.split(0, kind);
                expect_split(if own_writes { &client } else { &other }, &mut events, children)
                    .await;
                assert_eq!(events.status().shards.into_keys().collect::<Vec<_>>(), children);
                assert_eq!(events.cursor().offsets().count(), 2);
            });
        }
    }
}

#[test]
fn a_rewound_child_that_passes_its_parent_between_two_checks_loses_nothing() {
    simulate(0, async |network| {
        let (mut cluster, client, mut events) = start(&network).await;
        let [left, _] = cluster.split(0, Split::Idle);
        expect_gap(&mut events, GapReason::Split).await;
        expect_gap(&mut events, GapReason::Split).await;
        sleep(millis(10)).await;
        let writer = builder(&network, cluster.address()).connect().await.unwrap();
        let keys: Vec<_> = (0..30).map(|n| key_on(&client, left, &format!("/{n}/"))).collect();
        for key in &keys {
            writer.put(&**key, "").await.unwrap();
        }
        assert_eq!(expect_gap(&mut events, GapReason::Rewound).await, left);
        expect_seamless(&mut events, &keys).await;
    });
}

#[test]
fn a_new_leader_of_a_rewound_child_is_a_gap() {
    simulate(0, async |network| {
        let (mut cluster, client, mut events) = start(&network).await;
        let children = cluster.split(0, Split::Idle);
        expect_split(&client, &mut events, children).await;
        cluster.move_shard(children[0], 2);
        assert_eq!(expect_gap(&mut events, GapReason::Rewound).await, children[0]);
    });
}

#[test]
fn a_cursor_from_before_a_split_and_a_paused_subscriber_follow_it_too() {
    for kind in KINDS {
        simulate(0, async |network| {
            let (mut cluster, client, events) = start(&network).await;
            events.close().await;
            let slow = builder(&network, cluster.address()).subscription_buffer_bytes(1).connect();
            let mut paused = slow.await.unwrap().notifications().await.unwrap();
            client.put("/fills", "").await.unwrap();
            sleep(millis(10)).await;
            let children = cluster.split(0, kind);
            sleep(seconds(10)).await;
            let mut resumed = client.notifications().resume(events.cursor()).await.unwrap();
            tokio::join!(
                expect_split(&client, &mut resumed, children),
                expect_split(&client, &mut paused, children),
            );
        });
    }
}

#[test]
fn a_sequence_and_a_partition_follow_their_key_into_its_child() {
    for kind in KINDS {
        simulate(0, async |network| {
            let (mut cluster, client, _) = start(&network).await;
            let mut keys = client.sequence_updates("/queue", "queue").await.unwrap();
            let mut events = client.notifications().partition_key("queue").await.unwrap();
            let mut push = async || {
                let put = client.put("/queue", "").partition_key("queue").sequence([1]).await;
                let key = put.unwrap().key;
                assert_eq!(keys.try_next().await.unwrap(), Some(SequenceUpdate::Key(key.clone())));
                read_until_all(&mut events, &[key.to_string()]).await
            };
            push().await;
            cluster.split(0, kind);
            sleep(seconds(1)).await;
            let child = cluster.shard_of("queue").unwrap();
            assert!(push().await.iter().all(|event| event.shard() == child));
            assert_eq!(keys.status().shards.into_keys().collect::<Vec<_>>(), [child]);
        });
    }
}

#[test]
fn a_move_under_load_is_seamless_and_a_split_after_it_is_announced() {
    simulate(0, async |network| {
        let (mut cluster, client, mut events) = start(&network).await;
        let mut load = Load::start(&client, "/load/");
        load.advance(20).await;
        cluster.move_shard(0, 1);
        load.advance(20).await;
        let old = cluster.node(0).calls(Method::GetNotifications).log();
        assert!(old.iter().all(|call| call.end == Some(End::Cancelled)));
        cluster.split(0, Split::Busy { replayed: 5 });
        load.advance(20).await;
        let seen = read_until_all(&mut events, &load.finish().await).await;
        let (parent, children): (Vec<_>, Vec<_>) = seen.into_iter().partition(|e| e.shard() == 0);
        assert_seamless(&parent);
        assert!(parent.len() >= 39);
        assert_eq!(children.iter().filter(|event| event.key().is_none()).count(), 2);
    });
}

/// Such a scan can crash Oxia.
#[test]
fn no_check_scans_stored_batches() {
    for kind in KINDS {
        simulate(0, async |network| {
            let (mut cluster, client, mut events) = start(&network).await;
            cluster.move_shard(0, 1);
            round_trip(&client, &mut events, "/moved").await;
            let children = cluster.split(0, kind);
            expect_split(&client, &mut events, children).await;
            sleep(seconds(10)).await;
            assert!(cluster.nodes().iter().all(|node| node.calls(Method::RangeScan).count() == 0));
        });
    }
}

#[test]
fn a_rewound_child_that_replays_nothing_above_its_last_write_raises_no_gap() {
    simulate(0, async |network| {
        let (mut cluster, client, mut events) = start(&network).await;
        let [left, _] = cluster.split(0, Split::Idle);
        expect_gap(&mut events, GapReason::Split).await;
        expect_gap(&mut events, GapReason::Split).await;
        sleep(millis(10)).await;
        let key = key_on(&client, left, "/last/");
        client.put(&*key, "").await.unwrap();
        expect_gap(&mut events, GapReason::Rewound).await;
        expect_seamless(&mut events, std::slice::from_ref(&key)).await;
        let written = events.status().shards[&left].offset;
        let node = cluster.node(cluster.leader(left).unwrap());
        let calls = node.new_calls(Method::GetNotifications).shard(left);
        let silence = calls.filter(move |call| call.resume_offset >= written).mute();
        cluster.store().append_control_entry(left);
        sleep(seconds(8)).await;
        // Some of these leave an inherited batch in place.
        let hole = (0..6).map(|_| cluster.store().append_control_entry(left)).max();
        sleep(seconds(8)).await;
        let health = &events.status().shards[&left];
        assert_eq!((health.offset, health.unchecked, health.failures), (hole, false, 0));
        silence.lift();
        round_trip(&client, &mut events, &key).await;
    });
}
