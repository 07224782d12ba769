//! Silence is found in seconds, at a small cost.

use oxeye_testkit::internal::RawClient;
use oxeye_testkit::internal::proto::messages::{PutRequest, WriteRequest};
use oxeye_testkit::{Cut, Method, run, simulate};
use tokio::time::sleep;

use crate::load::Load;
use crate::scene::{Case, Kind, Scene};
use crate::support::{Stage, millis, seconds};
use crate::waits::{expect_key, round_trip, within};

fn muted(limit: u64, own_write: bool) {
    for case in Case::all().filter(|case| case.kind != Kind::Assignments) {
        run(async |network| {
            let mut scene = Scene::start(&network, case, |builder| builder).await;
            if own_write {
                scene.writer = scene.client.clone();
            }
            let what = format!("{:?} muted, own write: {own_write}", case.kind);
            for round in 0..if network.is_in_process() { 8 } else { 3 } {
                sleep(millis(round * 700)).await;
                scene.open_calls().wait_for(case.width()).await;
                scene.open_calls().mute();
                within(seconds(limit), &what, scene.round_trip()).await;
                scene.resume().await;
            }
            scene.expect_nothing(seconds(6)).await;
        });
    }
}

#[test]
fn an_event_behind_a_muted_call_arrives_within_ten_seconds() {
    muted(10, false);
}

#[test]
fn the_event_of_ones_own_write_arrives_within_two_seconds() {
    muted(2, true);
}

#[test]
fn the_event_of_ones_own_delete_arrives_within_two_seconds() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        round_trip(&client, &mut events, "/a").await;
        stage.proxy.open_calls(Method::GetNotifications).mute();
        client.delete("/a").await.unwrap();
        within(seconds(2), "muted, own delete", expect_key(&mut events, "/a")).await;
    });
}

#[test]
fn a_silent_call_is_replaced_so_that_later_items_come_at_once() {
    for case in Case::all().filter(|case| case.kind != Kind::Assignments) {
        simulate(0, async |network| {
            let mut scene = Scene::start(&network, case, |builder| builder).await;
            scene.round_trip().await;
            let renewed = scene.new_calls();
            scene.open_calls().mute();
            scene.round_trip().await;
            within(seconds(1), "replaced", renewed.wait_for(1)).await;
            assert_eq!(scene.failures(), 1);
        });
    }
}

#[test]
fn a_quiet_call_costs_one_read_per_shard_and_interval_however_many_share_it() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let mut subscribers = Vec::new();
        for _ in 0..20 {
            subscribers.push(client.notifications().await.unwrap());
        }
        let reads = stage.proxy.new_calls(Method::READS);
        sleep(seconds(100)).await;
        for shard in 0..3 {
            let reads = reads.clone().shard(shard).log();
            assert!(reads.len() >= 20 && reads.iter().all(|call| call.method == Method::Read));
            let mut pauses = reads.windows(2).map(|pair| pair[1].started - pair[0].started);
            assert!(pauses.all(|pause| (seconds(3)..millis(5005)).contains(&pause)));
        }
    });
}

#[test]
fn a_position_that_has_moved_costs_at_most_one_more_request() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let writer = stage.direct().await;
        let mut events = stage.client().await.notifications().await.unwrap();
        round_trip(&writer, &mut events, "/a").await;
        sleep(millis(10)).await;
        let others = stage.proxy.new_calls([Method::List, Method::RangeScan]);
        let hole = stage.server.store().append_control_entry(0);
        sleep(seconds(60)).await;
        assert_eq!(events.status().shards[&0].offset, Some(hole));
        assert!(others.count() <= 1, "{:#?}", others.log());

        let others = stage.proxy.new_calls([Method::List, Method::RangeScan]);
        stage.proxy.open_calls(Method::GetNotifications).mute();
        writer.put("/b", "").await.unwrap();
        stage.proxy.open_calls(Method::GetNotifications).wait_for(0).await;
        assert_eq!(others.count(), 1);
    });
}

#[test]
fn a_busy_call_costs_no_check_whoever_writes() {
    for own_writes in [false, true] {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let client = stage.client().await;
            let _events = client.notifications().await.unwrap();
            let writer = if own_writes { client } else { stage.direct().await };
            let mut load = Load::start(&writer, "/load/");
            load.advance(5).await;
            let reads = stage.proxy.new_calls(Method::READS);
            sleep(seconds(6)).await;
            load.finish().await;
            for n in 0..20 {
                writer.put(format!("/slow/{n}"), "").await.unwrap();
                sleep(seconds(2)).await;
            }
            assert_eq!(reads.count(), 0);
        });
    }
}

#[test]
fn a_sequence_costs_one_read_per_announcement_or_quiet_interval() {
    simulate(0, async |network| {
        let case = Case { kind: Kind::Sequence, callback: false };
        let mut scene = Scene::start(&network, case, |builder| builder).await;
        scene.round_trip().await;
        let reads = scene.stage.proxy.new_calls(Method::READS);
        for _ in 0..20 {
            sleep(seconds(2)).await;
            scene.round_trip().await;
        }
        assert_eq!(reads.count(), 20);
        sleep(seconds(60)).await;
        assert!((32..=40).contains(&reads.count()), "{}", reads.count());
    });
}

#[test]
fn the_interval_can_be_set_and_turned_off() {
    for case in Case::all().filter(|case| case.kind != Kind::Assignments && !case.callback) {
        simulate(0, async |network| {
            let mut scene =
                Scene::start(&network, case, |b| b.liveness_interval(millis(100))).await;
            scene.open_calls().mute();
            within(seconds(1), "a short interval", scene.round_trip()).await;
            drop(scene);

            let scene = Scene::start(&network, case, |b| b.disable_liveness_checks()).await;
            let reads = scene.stage.proxy.new_calls(Method::READS);
            sleep(seconds(30)).await;
            assert_eq!(reads.count(), 0);
        });
    }
}

#[test]
fn a_slow_call_is_given_time_to_deliver() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        stage.proxy.calls(Method::GetNotifications).delay(seconds(3));
        within(seconds(15), "over a slow path", round_trip(&client, &mut events, "/a")).await;
    });
}

#[test]
fn a_large_batch_on_a_slow_link_is_not_taken_for_silence() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (writer, mut events) =
            (stage.direct().await, stage.client().await.notifications().await.unwrap());
        stage.proxy.limit_bandwidth(10_000);
        let put = |n| PutRequest { key: format!("/{n:01000}").into(), ..Default::default() };
        let puts = (0..500).map(put).collect();
        let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
        raw.write(&WriteRequest { shard: Some(0), puts, ..Default::default() }).await.unwrap();
        let batch = within(seconds(60), "500 kB", events.next_batch()).await;
        assert_eq!(batch.unwrap().unwrap().len(), 500);

        // The next call's first batch is compared with that one, which so travels once more.
        stage.proxy.open_calls(Method::GetNotifications).cut(Cut::Reset);
        within(seconds(60), "after it", round_trip(&writer, &mut events, "/next")).await;
    });
}

#[test]
fn a_muted_opening_is_replaced_within_ten_seconds() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.new_calls(Method::GetNotifications).times(1).mute();
        let mut events = within(seconds(10), "opened", client.notifications()).await.unwrap();
        round_trip(&client, &mut events, "/a").await;
    });
}
