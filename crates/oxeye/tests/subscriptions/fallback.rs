//! Where internal keys are refused or hidden, silence and loss are found all the same.

use oxeye::{Client, GapReason, Notifications, State};
use oxeye_testkit::{Code, Cut, Method, Network, Proxy, Split, TestServer, run, simulate};
use tokio::time::sleep;

use crate::load::expect_seamless;
use crate::scene::unwatched;
use crate::support::{Stage, builder, millis, seconds};
use crate::waits::{
    a_while, expect_gap, expect_key, expect_nothing, round_trip, shut_out, told, until_state,
    until_trimmed, within,
};

fn refuse_checks(proxy: &Proxy, code: Code) {
    proxy.new_calls(Method::READS).internal_keys(true).refuse(code);
}

const GATEWAYS: [fn(&Proxy); 5] = [
    |proxy| drop(proxy.deny_internal_keys()),
    |proxy| drop(proxy.hide_internal_keys()),
    |proxy| refuse_checks(proxy, Code::Unimplemented),
    |proxy| refuse_checks(proxy, Code::Unknown),
    // Gets find internal keys, but lists and scans do not.
    |proxy| {
        drop(proxy.new_calls([Method::List, Method::RangeScan]).internal_keys(true).cut(Code::Ok))
    },
];

/// One shard behind a gateway, a writer past it, and a subscriber that has had one event.
async fn start(network: &Network, gateway: fn(&Proxy)) -> (Stage, Client, Notifications) {
    let stage = Stage::start(network, 1).await;
    gateway(&stage.proxy);
    let writer = unwatched(builder(network, stage.server.address())).connect().await.unwrap();
    let mut events = stage.client().await.notifications().await.unwrap();
    round_trip(&writer, &mut events, "/first").await;
    (stage, writer, events)
}

fn each_gateway(test: impl AsyncFn(Stage, Client, Notifications)) {
    for (number, gateway) in GATEWAYS.into_iter().enumerate() {
        println!("gateway {number}");
        simulate(0, async |network| {
            let (stage, writer, events) = start(&network, gateway).await;
            test(stage, writer, events).await
        });
    }
}

#[test]
fn a_muted_call_is_found_within_ten_seconds_and_there_is_no_gap() {
    for gateway in GATEWAYS {
        run(async |network| {
            let (stage, writer, mut events) = start(&network, gateway).await;
            for key in ["/a", "/b"] {
                stage.proxy.open_calls(Method::GetNotifications).mute();
                within(seconds(10), "muted", round_trip(&writer, &mut events, key)).await;
            }
            expect_nothing(&mut events, a_while(&network)).await;
            let health = &events.status().shards[&0];
            assert!(health.unchecked && health.state == State::Live, "{health:?}");

            stage.proxy.lift_all();
            stage.proxy.open_calls(Method::GetNotifications).cut(Cut::Reset);
            events.watch_status().wait_for(|status| !status.shards[&0].unchecked).await.unwrap();
            round_trip(&writer, &mut events, "/c").await;
        });
    }
}

#[test]
fn a_cursor_whose_events_were_trimmed_gets_a_gap_first() {
    for (gateway, write_first) in [(0, false), (0, true), (1, false), (1, true), (3, true)] {
        run(async |network| {
            let server = TestServer::builder().notifications_retention(seconds(2));
            let stage = Stage::with(&network, server).await;
            GATEWAYS[gateway](&stage.proxy);
            let (writer, client) = (stage.direct().await, stage.client().await);
            let cursor = client.notifications().await.unwrap().cursor();
            for number in 0..5 {
                writer.put(format!("/lost/{number}"), "").await.unwrap();
            }
            until_trimmed(&writer).await;
            if write_first {
                writer.put("/last", "").await.unwrap();
            }
            let mut events = client.notifications().resume(cursor).await.unwrap();
            expect_gap(&mut events, GapReason::Trimmed).await;
            if !write_first {
                writer.put("/last", "").await.unwrap();
            }
            expect_key(&mut events, "/last").await;
        });
    }
}

#[test]
fn a_cursor_resumes_without_a_gap_across_holes_while_its_batch_is_stored() {
    each_gateway(async |stage, writer, _| {
        let client = stage.client().await;
        let cursor = client.notifications().await.unwrap().cursor();
        for key in ["/a", "/b"] {
            stage.server.store().append_control_entry(0);
            writer.put(key, "").await.unwrap();
        }
        stage.server.store().append_control_entry(0);
        let mut events = client.notifications().resume(cursor).await.unwrap();
        assert_eq!(told(&mut events).await, ["/a", "/b"]);
    });
}

#[test]
fn history_trimmed_behind_a_muted_call_is_a_gap() {
    each_gateway(async |stage, writer, mut events| {
        sleep(seconds(6)).await;
        stage.proxy.open_calls(Method::GetNotifications).mute();
        writer.delete("/first").await.unwrap();
        stage.server.store().trim_history(0);
        within(seconds(10), "trimmed", expect_gap(&mut events, GapReason::Trimmed)).await;
        round_trip(&writer, &mut events, "/after").await;
    });
}

#[test]
fn a_wipe_is_a_gap_however_long_the_new_log_is_and_however_much_of_it_is_trimmed() {
    for (rewritten, trim) in [(0, false), (1, false), (1, true), (3, false), (3, true)] {
        each_gateway(async |mut stage, _, mut events| {
            sleep(millis(5)).await;
            stage.proxy.freeze();
            stage.server.wipe().await.unwrap();
            let writer = stage.direct().await;
            for _ in 0..rewritten {
                writer.put("/new", "").await.unwrap();
            }
            trim.then(|| stage.server.store().trim_history(0));
            stage.proxy.thaw();
            let told = told(&mut events).await;
            assert!(["rewound", "trimmed", "unproved"].contains(&&*told[0]), "{told:?}");
            round_trip(&writer, &mut events, "/after").await;
        });
    }
}

#[test]
fn idle_hours_with_renewals_and_control_entries_are_no_gap() {
    for gateway in &GATEWAYS[..2] {
        simulate(0, async |network| {
            let (stage, writer, mut events) = start(&network, *gateway).await;
            for round in 0..12 {
                sleep(seconds(150)).await;
                stage.server.store().trim_history(0);
                sleep(seconds(150)).await;
                (round >= 4).then(|| stage.server.store().append_control_entry(0));
            }
            assert!(events.status().shards[&0].renewals >= 5);
            round_trip(&writer, &mut events, "/after").await;
        });
    }
}

#[test]
fn a_token_that_may_not_write_gets_a_gap_for_a_hole_only_once_no_batch_is_stored() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
        let writes = stage.proxy.new_calls(Method::WRITES).refuse(Code::PermissionDenied);
        stage.server.store().append_control_entry(0);
        assert_eq!(told(&mut events).await, [""; 0]);
        assert_eq!(writes.count(), 1);
        stage.server.store().trim_history(0);
        assert_eq!(told(&mut events).await, ["trimmed"]);
        round_trip(&writer, &mut events, "/after").await;
    });
}

#[test]
fn a_quiet_call_costs_one_request_per_interval() {
    simulate(0, async |network| {
        let (stage, _writer, _events) = start(&network, GATEWAYS[0]).await;
        let methods = [Method::READS, Method::WRITES, &[Method::GetNotifications]].concat();
        let requests = stage.proxy.new_calls(methods);
        sleep(seconds(120)).await;
        assert!((24..=40).contains(&requests.count()), "{}", requests.count());
    });
}

#[test]
fn the_children_of_an_idle_split_are_followed() {
    for subscribes_later in [false, true] {
        simulate(0, async |network| {
            let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
            for _ in 0..20 {
                round_trip(&writer, &mut events, "/before").await;
            }
            sleep(seconds(1)).await;
            stage.server.split(0, Split::Idle);
            assert_eq!(told(&mut events).await, ["split", "split"]);
            if subscribes_later {
                events = stage.client().await.notifications().await.unwrap();
            }
            writer.put("/a", "").partition_key("p").await.unwrap();
            assert_eq!(told(&mut events).await, ["rewound", "/a"]);
            let keys: Vec<_> = (0..30).map(|number| format!("/later/{number}")).collect();
            for key in &keys {
                writer.put(key, "").partition_key("p").await.unwrap();
                sleep(millis(300)).await;
            }
            expect_seamless(&mut events, &keys).await;
        });
    }
}

#[test]
fn a_slow_consumer_gets_one_gap_where_nothing_can_be_proved() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
        let client = stage.builder().subscription_buffer_bytes(1).connect().await.unwrap();
        stage.server.store().trim_history(0);
        events = client.notifications().resume(events.cursor()).await.unwrap();
        assert_eq!(told(&mut events).await, ["trimmed"]);
        round_trip(&writer, &mut events, "/after").await;
    });
}

#[test]
fn a_path_that_answers_nothing_stays_unhealthy() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
        let mut status = events.watch_status();
        stage.proxy.lift_all();
        let muted = stage.proxy.calls(Method::ALL).mute();
        within(seconds(30), "unhealthy", until_state(&mut status, State::Unhealthy)).await;
        let changed = tokio::time::timeout(seconds(120), status.changed()).await;
        assert!(changed.is_err(), "{changed:?}");
        muted.lift();
        round_trip(&writer, &mut events, "/a").await;
    });
}

#[test]
fn passing_server_errors_do_not_let_a_loss_through() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, |_| {}).await;
        let refusals = shut_out(&stage.proxy, Method::GetNotifications);
        writer.put("/lost", "").await.unwrap();
        stage.server.store().trim_history(0);
        writer.put("/next", "").await.unwrap();
        stage.proxy.new_calls(Method::READS).times(1).refuse(Code::PermissionDenied);
        refusals.lift();
        assert_eq!(told(&mut events).await, ["trimmed", "/next"]);
    });
}

#[test]
fn cuts_on_a_trimmed_shard_cost_one_gap_and_checks_replay_nothing_twice() {
    for may_write in [true, false] {
        simulate(0, async |network| {
            let (stage, _writer, mut events) = start(&network, GATEWAYS[0]).await;
            if !may_write {
                stage.proxy.calls(Method::WRITES).refuse(Code::PermissionDenied);
            }
            stage.server.store().trim_history(0);
            let mut gaps = 0;
            for _ in 0..3 {
                stage.proxy.open_calls(Method::SUBSCRIPTIONS).cut(Cut::Reset);
                gaps += told(&mut events).await.len();
                let calls = stage.proxy.new_calls(Method::GetNotifications);
                sleep(seconds(20)).await;
                assert!(calls.count() <= 8, "{} calls", calls.count());
            }
            assert_eq!(gaps, if may_write { 1 } else { 3 });
        });
    }
}

#[test]
fn a_slow_consumer_in_a_child_gets_no_gap_for_its_pauses() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
        for _ in 0..10 {
            round_trip(&writer, &mut events, "p").await;
        }
        let client = stage.builder().subscription_buffer_bytes(1).connect().await.unwrap();
        let mut events = client.notifications().partition_key("p").await.unwrap();
        sleep(seconds(1)).await;
        stage.server.split(0, Split::Idle);
        assert_eq!(told(&mut events).await, ["split"]);
        for key in ["/a", "/b", "/c"] {
            writer.put(key, "").partition_key("p").await.unwrap();
        }
        assert_eq!(told(&mut events).await, ["rewound", "/a", "/b", "/c"]);
    });
}

#[test]
fn a_childs_first_writes_are_found_behind_a_control_entry_and_at_its_parents_offset() {
    for (earlier, control_entries) in [(20, 1), (0, 0)] {
        simulate(0, async |network| {
            let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
            for _ in 0..earlier {
                round_trip(&writer, &mut events, "p").await;
            }
            let mut events = stage.client().await.notifications().partition_key("p").await.unwrap();
            if earlier == 0 {
                stage.server.store().trim_history(0);
            }
            sleep(seconds(1)).await;
            stage.server.split(0, Split::Idle);
            let shard = expect_gap(&mut events, GapReason::Split).await;
            sleep(seconds(10)).await;
            for _ in 0..control_entries {
                stage.server.store().append_control_entry(shard);
            }
            for key in ["/a", "/b"] {
                writer.put(key, "").partition_key("p").await.unwrap();
            }
            let expected = if earlier == 0 {
                &["unproved", "/b"][..]
            } else {
                &["rewound", "trimmed", "/a", "/b"]
            };
            assert_eq!(told(&mut events).await, expected);
        });
    }
}

#[test]
fn a_subscription_opens_promptly_in_a_rewound_child_that_is_being_written_to() {
    simulate(0, async |network| {
        let (stage, writer, mut events) = start(&network, GATEWAYS[0]).await;
        for _ in 0..50 {
            round_trip(&writer, &mut events, "p").await;
        }
        stage.server.store().trim_history(0);
        stage.server.split(0, Split::Idle);
        let writes = async {
            loop {
                writer.put("p", "").await.unwrap();
                sleep(millis(200)).await;
            }
        };
        let client = stage.client().await;
        tokio::select! {
            () = writes => {}
            events = within(seconds(2), "opening", client.notifications().partition_key("p")) => {
                drop(events.unwrap());
            }
        }
    });
}

#[test]
fn a_subscriber_that_started_in_an_unwritten_child_finds_its_writes_once_keys_are_withheld() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let writer = stage.direct().await;
        for _ in 0..5 {
            writer.put("p", "").await.unwrap();
        }
        sleep(seconds(1)).await;
        stage.server.split(0, Split::Idle);
        sleep(seconds(1)).await;
        let mut events = stage.client().await.notifications().partition_key("p").await.unwrap();
        stage.proxy.hide_internal_keys();
        sleep(seconds(10)).await;
        writer.put("p", "").await.unwrap();
        assert_eq!(told(&mut events).await, ["rewound", "p"]);
    });
}

#[test]
fn a_link_that_stalls_during_a_replay_gives_no_position_with_an_earlier_batchs_time() {
    for stalls_after in (0..1000).step_by(20) {
        simulate(0, async |network| {
            let (stage, writer, _) = start(&network, GATEWAYS[0]).await;
            for number in 0..3 {
                sleep(millis(5)).await;
                writer.put(number.to_string().repeat(200), "").await.unwrap();
            }
            stage.server.store().append_control_entry(0);
            let client = stage.client().await;
            stage.proxy.limit_bandwidth(4000);
            let stall = async {
                sleep(millis(stalls_after)).await;
                stage.proxy.freeze();
                sleep(seconds(2)).await;
                stage.proxy.thaw();
            };
            let (events, ()) = tokio::join!(client.notifications(), stall);
            let cursor = events.unwrap().cursor();
            writer.put("/next", "").await.unwrap();
            let mut events = writer.notifications().resume(cursor).await.unwrap();
            // A replay that brought no batch at all leaves nothing to prove the history by.
            let told = told(&mut events).await;
            assert!(told == ["/next"] || told == ["unproved", "/next"], "{stalls_after}: {told:?}");
        });
    }
}
