//! Connections are checked and replaced, and one call never holds up another.

use oxeye::{Client, ErrorKind, Notifications, Session};
use oxeye_testkit::{Cut, Method, run};
use tokio::time::sleep;

use crate::load::{Load, expect_seamless, write_keys};
use crate::scene::{Scene, each_case};
use crate::support::{Logs, Stage, seconds};
use crate::waits::{full_size, round_trip, round_trip_on_each_shard, slack, within};

/// Only the connection's own checks can find silence.
fn by_connection(builder: oxeye::ClientBuilder) -> oxeye::ClientBuilder {
    builder.disable_liveness_checks().disable_subscription_max_age()
}

#[test]
fn a_connection_that_answers_pings_and_swallows_calls_is_replaced() {
    each_case(async |network, case| {
        let options = |builder| by_connection(builder).health_check_interval(seconds(1));
        let mut scene = Scene::start(&network, case, options).await;
        scene.stage.proxy.mute_connections();
        within(seconds(5) + slack(&network), "replaced", scene.round_trip()).await;
        assert_eq!(scene.stage.proxy.accepted_connections(), 2);
        scene.stage.proxy.wait_for_connections(1).await;
    });
}

#[test]
fn a_connection_that_answers_no_ping_is_replaced() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = by_connection(stage.builder()).health_check_interval(seconds(3600)).connect();
        let mut events = client.await.unwrap().notifications().await.unwrap();
        stage.proxy.forget_connections();
        let writer = stage.direct().await;
        within(seconds(16) + slack(&network), "replaced", round_trip(&writer, &mut events, "/a"))
            .await;
    });
}

#[test]
fn a_server_without_a_health_service_or_with_two_misses_is_not_dead() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().health_check_interval(seconds(1)).connect().await.unwrap();
        let events = client.notifications().await.unwrap();
        for _ in 0..2 {
            let checks = stage.proxy.new_calls(Method::HealthCheck);
            checks.clone().times(2).mute();
            checks.wait_for(4).await;
        }
        stage.proxy.hide_health_service().wait_for(5).await;
        assert_eq!(stage.proxy.accepted_connections(), 1);
        assert_eq!(events.status().shards[&0].failures, 0);
    });
}

#[test]
fn pings_stay_above_the_servers_floor() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let direct = crate::support::builder(&network, stage.server.address());
        let error = direct.clone().keepalive(seconds(1), seconds(5)).connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        // Replies would forgive early pings, so there must be none.
        let quiet = by_connection(direct).health_check_interval(seconds(3600));
        let fastest = quiet.clone().keepalive(seconds(5), seconds(5));
        let clients = [quiet.connect().await.unwrap(), fastest.connect().await.unwrap()];
        sleep(seconds(32)).await;
        assert!(clients.iter().all(|client| client.assignments_health().failures == 0));
    });
}

#[test]
fn a_peer_that_allows_eight_calls_gets_more_connections() {
    run(async |network| {
        let stage = Stage::start(&network, 16).await;
        stage.proxy.limit_streams(8);
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        assert_eq!(stage.proxy.open_calls(Method::GetNotifications).count(), 16);
        assert!(client.get("/a").await.unwrap().is_none());
        round_trip_on_each_shard(&client, &mut events).await;
        assert!(events.status().is_live() && stage.proxy.accepted_connections() >= 3);
    });
}

/// A session with a short timeout, and a subscription that starts after its record.
async fn session_and_events(stage: &Stage) -> (Client, Session, Notifications) {
    let client = stage.builder().session_timeout(seconds(5)).connect().await.unwrap();
    client.put("/held", "").ephemeral().await.unwrap();
    let (session, events) = (client.session("/held").await, client.notifications().await);
    (client, session.unwrap(), events.unwrap())
}

#[test]
fn scans_that_nobody_reads_hold_up_no_heartbeat_write_or_event() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let writer = stage.direct().await;
        for n in 0..if full_size() { 50 } else { 16 } {
            writer.put(format!("/large/{n}"), vec![7; 1 << 20]).await.unwrap();
        }
        let (client, session, mut events) = session_and_events(&stage).await;
        let mut scans = Vec::new();
        for _ in 0..4 {
            let mut rows = client.range_scan().prefix("/large/").await.unwrap();
            rows.try_next().await.unwrap();
            scans.push(rows);
        }
        for second in 0..8 {
            sleep(seconds(1)).await;
            round_trip(&client, &mut events, &format!("/small/{second}")).await;
        }
        assert_eq!(stage.proxy.open_calls(Method::RangeScan).internal_keys(false).count(), 4);
        assert!(!session.is_lost() && stage.proxy.accepted_connections() == 1);
    });
}

#[test]
fn a_list_that_ends_without_a_status_is_never_passed_off_as_whole() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        write_keys(&client, "/key/", 1000).await;
        let lists = stage.proxy.new_calls(Method::List).internal_keys(false).times(1);
        let cut = lists.cut_after_rows(400, Cut::NoStatus);
        let keys = client.list().collect().await.unwrap();
        assert!(keys.len() == 1000 && keys.is_sorted_by(|a, b| a < b) && cut.count() == 1);
    });
}

#[test]
fn gets_and_subscriptions_outlive_a_goaway_and_a_restart() {
    run(async |network| {
        let mut stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        let (mut load, reader) = (Load::start(&client, "/load/"), client.clone());
        let gets = tokio::spawn(async move {
            loop {
                if let Err(error) = reader.get("/load/0").await {
                    return error.kind();
                }
                sleep(crate::support::millis(5)).await;
            }
        });
        load.advance(30).await;
        stage.proxy.go_away();
        load.advance(30).await;
        stage.server.restart().await.unwrap();
        load.advance(30).await;
        expect_seamless(&mut events, &load.finish().await).await;

        let logs = Logs::capture();
        client.close().await;
        assert_eq!(gets.await.unwrap(), ErrorKind::Closed);
        stage.proxy.wait_for_connections(0).await;
        let attempts = stage.proxy.new_calls(Method::ALL);
        sleep(crate::waits::a_while(&network)).await;
        assert_eq!((attempts.count(), logs.warnings()), (0, vec![]));
    });
}

#[test]
fn thousands_of_dropped_scans_cost_no_session_and_no_event() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        write_keys(&stage.direct().await, "/key/", 10).await;
        let (client, session, mut events) = session_and_events(&stage).await;
        let load = Load::start(&stage.direct().await, "/load/");
        let rounds = if full_size() { 100 } else { 30 };
        for round in 0..rounds {
            let scans = (0..50).map(|_| async {
                let mut rows = client.range_scan().prefix("/key/").await.unwrap();
                // Some go before their reply, and some after.
                let _ = tokio::time::timeout(seconds(round % 2), rows.try_next()).await;
            });
            futures_util::future::join_all(scans).await;
            if round == rounds / 2 {
                stage.proxy.go_away_abruptly();
            }
        }
        sleep(seconds(6)).await;
        expect_seamless(&mut events, &load.finish().await).await;
        stage.proxy.open_calls(Method::RangeScan).wait_for(0).await;
        assert!(!session.is_lost() && client.get("/held").await.unwrap().is_some());
        assert!(stage.proxy.accepted_connections() >= 2);
    });
}
