//! When all batches have been trimmed, delivery goes on without a gap only on some other proof.

use oxeye::{Client, Notifications};
use oxeye_testkit::{Cluster, Cut, Method, Network, Split, TestServer, run, simulate};
use tokio::time::sleep;

use crate::scene::{MAX_AGE, unwatched};
use crate::support::{Stage, builder, millis, seconds};
use crate::waits::{expect_key, next, round_trip, shut_out, told, until_trimmed};

async fn write(writer: &Client, keys: &[&str]) {
    for key in keys {
        writer.put(*key, "").await.unwrap();
    }
}

#[test]
fn a_cursor_goes_on_at_the_next_offset_on_its_own_server_and_not_on_a_wiped_one() {
    for wipe in [false, true] {
        run(async |network| {
            let server = TestServer::builder().notifications_retention(seconds(2));
            let mut stage = Stage::with(&network, server).await;
            let mut events = stage.client().await.notifications().await.unwrap();
            for key in ["/0", "/1", "/2"] {
                round_trip(&stage.direct().await, &mut events, key).await;
            }
            let cursor = events.cursor().to_string();
            drop(events);
            if wipe {
                sleep(millis(5)).await;
                stage.server.wipe().await.unwrap();
                write(&stage.direct().await, &["/a", "/b", "/c"]).await;
            }
            let writer = stage.direct().await;
            until_trimmed(&writer).await;
            write(&writer, &["/next"]).await;
            let mut events = writer.notifications().resume(cursor.parse().unwrap()).await.unwrap();
            if wipe {
                assert_eq!(next(&mut events).await.key(), None);
            } else {
                expect_key(&mut events, "/next").await;
            }
        });
    }
}

/// One shard, led by node 0 of three, whose subscriber has been idle for longer than the retention.
async fn idle(network: &Network, deny: bool) -> (Cluster, Client, Notifications) {
    let cluster = TestServer::builder().network(network).start_cluster(3).await.unwrap();
    for node in cluster.nodes().iter().filter(|_| deny) {
        node.deny_internal_keys();
    }
    let writer = unwatched(builder(network, cluster.store_address())).connect().await.unwrap();
    let client = builder(network, cluster.addresses().join(",")).connect().await.unwrap();
    let mut events = client.notifications().await.unwrap();
    round_trip(&writer, &mut events, "/first").await;
    sleep(seconds(60)).await;
    cluster.store().trim_history(0);
    sleep(seconds(700)).await;
    (cluster, writer, events)
}

#[test]
fn a_write_that_comes_with_a_new_leader_is_no_gap() {
    let changes: [fn(&mut Cluster); 3] = [
        |cluster| cluster.move_shard(0, 1),
        |cluster| cluster.move_shard(0, 0),
        |cluster| {
            cluster.kill(0);
            cluster.fail_over(0);
        },
    ];
    for (change, deny) in changes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        simulate(0, async |network| {
            let (mut cluster, writer, mut events) = idle(&network, deny).await;
            change(&mut cluster);
            write(&writer, &["/next"]).await;
            assert_eq!(told(&mut events).await, ["/next"]);
        });
    }
}

#[test]
fn a_restored_cluster_with_a_new_leader_and_our_very_offset_is_a_gap() {
    for deny in [false, true] {
        simulate(0, async |network| {
            let (mut cluster, writer, mut events) = idle(&network, deny).await;
            let backup = cluster.store().backup();
            round_trip(&writer, &mut events, "/undone").await;
            sleep(seconds(10)).await;
            cluster.nodes().iter().for_each(|node| node.refuse_connections());
            cluster.restore(&backup).await.unwrap();
            cluster.move_shard(0, 1);
            let writer = builder(&network, cluster.store_address()).connect().await.unwrap();
            write(&writer, &["/instead"]).await;
            cluster.store().trim_history(0);
            write(&writer, &["/next"]).await;
            cluster.nodes().iter().for_each(|node| node.accept_connections().unwrap());
            assert_eq!(told(&mut events).await, ["trimmed", "/next"]);
            assert_eq!(events.status().shards[&0].assumptions, 1);
        });
    }
}

#[test]
fn a_jump_on_a_renewed_call_is_a_hole_only_if_the_call_had_reached_the_server() {
    for is_held in [false, true] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let writer = stage.direct().await;
            let client = stage.builder().subscription_max_age(MAX_AGE * 4).connect().await.unwrap();
            let mut events = client.notifications().await.unwrap();
            round_trip(&writer, &mut events, "/first").await;
            sleep(seconds(6)).await;
            stage.server.store().append_control_entry(0);
            sleep(seconds(6)).await;
            let renewed = stage.proxy.new_calls(Method::GetNotifications);
            let held = is_held.then(|| renewed.mute());
            renewed.wait_for(1).await;
            sleep(millis(100)).await;
            match held {
                Some(_) => assert!(writer.delete("/first").await.unwrap()),
                None => drop(stage.server.store().append_control_entry(0)),
            }
            stage.server.store().trim_history(0);
            write(&writer, &["/next"]).await;
            stage.proxy.lift_all();
            let expected = if is_held { &["trimmed", "/next"][..] } else { &["/next"] };
            assert_eq!(told(&mut events).await, expected);
        });
    }
}

#[test]
fn a_trimmed_batch_in_the_millisecond_of_the_last_one_is_told_from_a_control_entry() {
    for is_lost in [false, true] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (writer, client) = (stage.direct().await, stage.client().await);
            let mut events = client.notifications().await.unwrap();
            write(&writer, &["/first"]).await;
            expect_key(&mut events, "/first").await;
            if is_lost {
                stage.proxy.open_calls(Method::GetNotifications).mute();
                writer.delete("/first").await.unwrap();
            }
            sleep(millis(10)).await;
            stage.server.store().append_control_entry(0);
            stage.server.store().trim_history(0);
            assert_eq!(told(&mut events).await, ["trimmed"][..usize::from(is_lost)]);
        });
    }
}

#[test]
fn a_cursor_that_was_confirmed_passes_control_entries_without_a_stored_batch() {
    simulate(0, async |network| {
        let (cluster, writer, events) = idle(&network, false).await;
        let cursor = events.cursor().to_string();
        drop(events);
        cluster.store().append_control_entry(0);
        let mut events = writer.notifications().resume(cursor.parse().unwrap()).await.unwrap();
        assert_eq!(told(&mut events).await, [""; 0]);
    });
}

#[test]
fn a_subscriber_that_started_in_a_child_learns_that_it_has_written_up_to_its_offset() {
    for kind in [Split::Idle, Split::Busy { replayed: 0 }] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let writer = stage.direct().await;
            write(&writer, &["/before"]).await;
            sleep(seconds(1)).await;
            stage.server.split(0, kind);
            sleep(seconds(1)).await;
            let mut events = stage.client().await.notifications().partition_key("p").await.unwrap();
            let put = async |key| writer.put(key, "").partition_key("p").await.unwrap();
            let (&shard, _) = events.status().shards.first_key_value().unwrap();
            if kind == Split::Idle {
                put("/unseen").await;
            }
            stage.server.store().trim_history(shard);
            put("/next").await;
            assert_eq!(
                told(&mut events).await,
                ["trimmed", "/next"][usize::from(kind != Split::Idle)..]
            );
        });
    }
}

#[test]
fn a_restart_after_idle_hours_is_no_gap() {
    simulate(0, async |network| {
        let (mut cluster, writer, mut events) = idle(&network, false).await;
        cluster.restart().await.unwrap();
        assert_eq!(told(&mut events).await, [""; 0]);
        let refusals = shut_out(cluster.node(0), Method::GetNotifications);
        cluster.node(0).open_calls(Method::GetShardAssignments).cut(Cut::Reset);
        write(&writer, &["/next"]).await;
        refusals.lift();
        assert_eq!(told(&mut events).await, ["/next"]);
    });
}

#[test]
fn a_session_is_no_gap_in_an_idle_shard_that_may_be_a_child() {
    for has_entries in [false, true] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let writer = stage.direct().await;
            write(&writer, &["/before"]).await;
            sleep(seconds(1)).await;
            stage.server.split(0, Split::Busy { replayed: 0 });
            sleep(seconds(1)).await;
            let shard = writer.shards().into_iter().find(|shard| shard.owns("p")).unwrap().id;
            if has_entries {
                stage.server.store().append_control_entry(shard);
            }
            let mut events = stage.client().await.notifications().partition_key("p").await.unwrap();
            stage.server.store().trim_history(shard);
            sleep(seconds(10)).await;
            // Neither batch shows the version id that it starts from.
            let put = || writer.put("/a", "").partition_key("p");
            match has_entries {
                true => drop(tokio::try_join!(put().into_future(), put().into_future()).unwrap()),
                false => drop(put().ephemeral().await.unwrap()),
            }
            let told = told(&mut events).await;
            assert!(!told.is_empty() && told.iter().all(|key| key == "/a"), "{told:?}");
        });
    }
}

#[test]
fn a_childs_first_write_is_found_under_a_control_entry_at_its_parents_offset() {
    for deny in [false, true] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            deny.then(|| stage.proxy.deny_internal_keys());
            let writer = stage.direct().await;
            write(&writer, &["p", "p"]).await;
            let mut events = stage.client().await.notifications().partition_key("p").await.unwrap();
            sleep(seconds(1)).await;
            stage.server.split(0, Split::Idle);
            let shard = next(&mut events).await.shard();
            sleep(seconds(10)).await;
            writer.put("/unseen", "").partition_key("p").await.unwrap();
            stage.server.store().append_control_entry(shard);
            writer.put("/next", "").partition_key("p").await.unwrap();
            let told = told(&mut events).await;
            assert_eq!(told, ["rewound", "/unseen", "/next"][..if deny { 1 } else { 3 }]);
        });
    }
}

#[test]
fn a_cursor_from_between_a_gap_and_its_batch_needs_no_second_gap_after_a_restart() {
    simulate(0, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let start = client.notifications().await.unwrap().cursor();
        write(&client, &["/lost"]).await;
        stage.server.store().trim_history(0);
        write(&client, &["/kept"]).await;
        let mut events = client.notifications().resume(start).await.unwrap();
        assert!(next(&mut events).await.key().is_none());
        let between = events.cursor();
        sleep(seconds(1)).await;
        stage.server.restart().await.unwrap();
        let mut events = stage.client().await.notifications().resume(between).await.unwrap();
        assert_eq!(told(&mut events).await, ["/kept"]);
    });
}

#[test]
fn a_resumed_call_that_has_passed_a_control_entry_can_vouch_for_the_next() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        round_trip(&client, &mut events, "/a").await;
        sleep(seconds(10)).await;
        let cursor = events.cursor();
        drop(events);
        stage.server.store().trim_history(0);
        stage.server.store().append_control_entry(0);
        let mut events = client.notifications().resume(cursor).await.unwrap();
        sleep(seconds(1)).await;
        stage.server.store().append_control_entry(0);
        round_trip(&client, &mut events, "/b").await;
    });
}
