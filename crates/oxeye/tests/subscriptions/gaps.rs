//! Loss is never silent, and nothing else is called a loss.

use oxeye::{Client, GapReason, Notifications};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::NotificationBatch;
use oxeye_testkit::{Cut, Method, Network, TestServer, run, simulate};
use tokio::time::sleep;

use crate::load::expect_seamless;
use crate::scene::{by_age, unwatched};
use crate::support::{Stage, millis, seconds};
use crate::waits::{
    a_while, expect_gap, expect_key, expect_nothing, round_trip, shut_out, until_trimmed,
};

/// One shard, a writer, and a subscriber that has had one event.
async fn start(network: &Network, retention: u64) -> (Stage, Client, Notifications) {
    let server = TestServer::builder().notifications_retention(seconds(retention));
    let stage = Stage::with(network, server).await;
    let (writer, events) = (stage.direct().await, stage.client().await.notifications().await);
    let mut events = events.unwrap();
    round_trip(&writer, &mut events, "/first").await;
    (stage, writer, events)
}

async fn write_one_by_one(writer: &Client, prefix: &str, count: usize) -> Vec<String> {
    let keys: Vec<_> = (0..count).map(|n| format!("{prefix}{n}")).collect();
    for key in &keys {
        writer.put(&**key, "").await.unwrap();
    }
    keys
}

#[test]
fn idling_past_the_retention_is_no_gap() {
    for reopen in [false, true] {
        run(async |network| {
            let (stage, writer, mut events) = start(&network, 1).await;
            until_trimmed(&writer).await;
            if reopen {
                stage.proxy.open_calls(Method::GetNotifications).cut(Cut::Reset);
            }
            expect_nothing(&mut events, seconds(6)).await;
            round_trip(&writer, &mut events, "/second").await;
        });
    }
}

#[test]
fn a_long_idle_time_with_control_entries_is_no_gap_with_checks_on_or_off() {
    simulate(0, async |network| {
        let server = TestServer::builder().notifications_retention(seconds(60));
        let stage = Stage::with(&network, server).await;
        let builder = unwatched(stage.builder());
        let writer = builder.clone().connect().await.unwrap();
        let mut subscribers = Vec::new();
        let checked = builder.clone().liveness_interval(seconds(50));
        for builder in [checked, builder.disable_liveness_checks()] {
            subscribers.push(builder.connect().await.unwrap().notifications().await.unwrap());
        }
        for key in ["/a", "/b"] {
            for _ in 0..6 {
                sleep(seconds(300)).await;
                stage.server.store().append_control_entry(0);
            }
            writer.put(key, "").await.unwrap();
            for events in &mut subscribers {
                expect_key(events, key).await;
            }
        }
    });
}

#[test]
fn being_cut_off_past_the_retention_is_a_gap_and_delivery_goes_on() {
    for write_before_return in [false, true] {
        run(async |network| {
            let (stage, writer, mut events) = start(&network, 2).await;
            stage.proxy.refuse_connections();
            stage.proxy.close_connections();
            writer.delete("/first").await.unwrap();
            until_trimmed(&writer).await;
            // With a batch to send, the jump shows the loss. Without one, only a check can.
            let load = write_before_return.then(|| crate::load::Load::start(&writer, "/load/"));
            stage.proxy.accept_connections().unwrap();
            assert_eq!(expect_gap(&mut events, GapReason::Trimmed).await, 0);
            if let Some(load) = load {
                load.finish().await;
            }
            writer.put("/after", "").await.unwrap();
            expect_seamless(&mut events, &["/after".into()]).await;
            expect_nothing(&mut events, a_while(&network)).await;
        });
    }
}

#[test]
fn history_trimmed_behind_a_muted_call_is_a_gap() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, 3600).await;
        stage.proxy.open_calls(Method::GetNotifications).mute();
        writer.put("/lost", "").await.unwrap();
        stage.server.store().trim_history(0);
        expect_gap(&mut events, GapReason::Trimmed).await;
        round_trip(&writer, &mut events, "/after").await;
    });
}

#[test]
fn a_trim_is_a_gap_only_if_it_passes_the_position() {
    for lost in [0, 1] {
        simulate(0, async |network| {
            let (stage, writer, mut events) = start(&network, 3600).await;
            let refusals = shut_out(&stage.proxy, Method::GetNotifications);
            let keys = write_one_by_one(&writer, "/missed/", 3).await;
            stage.server.store().trim_history_through(0, lost);
            refusals.lift();
            if lost > 0 {
                expect_gap(&mut events, GapReason::Trimmed).await;
            }
            expect_seamless(&mut events, &keys[lost as usize..]).await;
        });
    }
}

#[test]
fn holes_that_are_crossed_while_catching_up_are_no_gap() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, 3600).await;
        let refusals = shut_out(&stage.proxy, Method::GetNotifications);
        let mut keys = Vec::new();
        for holes in 1..5 {
            (0..holes).for_each(|_| _ = stage.server.store().append_control_entry(0));
            keys.extend(write_one_by_one(&writer, &format!("/{holes}/"), 2).await);
        }
        stage.server.store().append_control_entry(0);
        refusals.lift();
        expect_seamless(&mut events, &keys).await;
        expect_nothing(&mut events, seconds(60)).await;
    });
}

#[test]
fn a_restart_is_no_gap() {
    run(async |network| {
        let (mut stage, writer, mut events) = start(&network, 3600).await;
        for (key, crash) in [("/stopped", false), ("/killed", true)] {
            if crash {
                stage.server.kill();
            }
            stage.server.restart().await.unwrap();
            // After a crash, Oxia confirms a new call with an offset that is too low.
            let mut fresh = stage.client().await.notifications().await.unwrap();
            writer.put(key, "").repeatable().await.unwrap();
            expect_key(&mut events, key).await;
            expect_key(&mut fresh, key).await;
        }
    });
}

#[test]
fn a_wipe_is_a_gap_whether_the_new_log_is_shorter_as_long_or_longer() {
    for rewritten in [0, 2, 4, 9] {
        run(async |network| {
            let (mut stage, writer, mut events) = start(&network, 3600).await;
            expect_seamless(&mut events, &write_one_by_one(&writer, "/old/", 3).await).await;
            sleep(millis(5)).await;
            stage.proxy.freeze();
            stage.server.wipe().await.unwrap();
            let writer = stage.direct().await;
            write_one_by_one(&writer, "/new/", rewritten).await;
            stage.proxy.thaw();
            expect_gap(&mut events, GapReason::Rewound).await;
            writer.put("/after", "").await.unwrap();
            expect_seamless(&mut events, &["/after".into()]).await;
            expect_nothing(&mut events, a_while(&network)).await;
        });
    }
}

#[test]
fn a_restored_backup_is_a_gap() {
    simulate(0, async |network| {
        let (mut stage, writer, mut events) = start(&network, 3600).await;
        let backup = stage.server.store().backup();
        round_trip(&writer, &mut events, "/undone").await;
        stage.server.restore(&backup).await.unwrap();
        expect_gap(&mut events, GapReason::Rewound).await;
        round_trip(&stage.direct().await, &mut events, "/after").await;
    });
}

#[test]
fn a_newer_servers_confirmation_of_a_resumed_call_neither_is_nor_hides_a_gap() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (writer, client) = (stage.direct().await, by_age(stage.builder()).connect().await);
        let mut events = client.unwrap().notifications().await.unwrap();
        round_trip(&writer, &mut events, "/first").await;
        let confirm_at = |offset| {
            let confirmation = NotificationBatch { offset, ..Default::default() };
            stage.proxy.new_calls(Method::GetNotifications).inject(&confirmation)
        };
        confirm_at(0).wait_for(3).await;
        round_trip(&writer, &mut events, "/second").await;

        for (key, trim) in [("/kept", false), ("/trimmed", true)] {
            shut_out(&stage.proxy, Method::GetNotifications);
            writer.put(key, "").await.unwrap();
            trim.then(|| stage.server.store().trim_history(0));
            stage.proxy.lift_all();
            let confirmed = confirm_at(events.status().shards[&0].offset.unwrap() + 1);
            if trim {
                expect_gap(&mut events, GapReason::Trimmed).await;
            } else {
                expect_key(&mut events, key).await;
            }
            assert!(confirmed.count() > 0);
        }
        expect_nothing(&mut events, seconds(10)).await;
    });
}
