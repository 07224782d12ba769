//! Calls have a maximum age, and their renewal is invisible.

use std::collections::BTreeSet;
use std::time::Duration;

use oxeye::{ErrorKind, State};
use oxeye_testkit::{Code, End, Method, run, simulate};
use tokio::time::sleep;
use tracing::Level;

use crate::load::{Load, expect_seamless};
use crate::scene::{Case, Kind, MAX_AGE, Scene, by_age, each_case, unwatched};
use crate::support::{Logs, Stage, millis, seconds};
use crate::waits::{a_while, expect_key, shut_out, slack, within};

#[test]
fn a_muted_call_is_replaced_within_the_maximum_age_and_nothing_is_lost_or_repeated() {
    each_case(async |network, case| {
        let mut scene = Scene::start(&network, case, by_age).await;
        scene.round_trip().await;
        scene.renewed(1).await;
        assert_eq!(scene.open_calls().mute().count(), case.width());
        within(MAX_AGE + slack(&network), "muted, found by age", scene.round_trip()).await;
        scene.expect_nothing(MAX_AGE * 2).await;
        // In real time the check of a call that has just opened may find the silence first.
        assert!(scene.failures() == 0 || !network.is_in_process());
    });
}

#[test]
fn ages_are_spread_below_the_maximum_and_expiry_logs_only_at_debug() {
    each_case(async |network, case| {
        let logs = Logs::capture();
        let scene = Scene::start(&network, case, by_age).await;
        let (calls, simulated) = (scene.new_calls(), network.is_in_process());
        scene.renewed(if simulated { 24 / case.width() as u64 } else { 6 }).await;
        let ended: Vec<_> = calls.log().into_iter().filter(|call| call.end.is_some()).collect();
        let mut tenths = BTreeSet::new();
        for call in &ended {
            // The server's own limit is a second above the age that was drawn.
            let drawn = call.timeout.unwrap() - seconds(1);
            assert!((MAX_AGE / 2..MAX_AGE).contains(&drawn), "{call:?}");
            assert!(call.duration().unwrap().abs_diff(drawn) <= slack(&network), "{call:?}");
            assert_eq!(call.end, Some(End::Cancelled));
            tenths.insert(drawn.as_millis() / 100);
        }
        let ages = ended.iter().filter_map(|call| call.duration());
        println!("ages: {:.2?} to {:.2?}", ages.clone().min().unwrap(), ages.max().unwrap());
        assert!(tenths.len() >= if simulated { 7 } else { 2 }, "{tenths:?}");
        assert_eq!([logs.warnings(), logs.at(Level::INFO)].concat(), [""; 0]);
        assert!(logs.at(Level::DEBUG).iter().any(|line| line.contains("Expired")));
        assert!(scene.health().iter().all(|health| health.state == State::Live));
    });
}

#[test]
fn with_the_maximum_age_disabled_a_call_lasts() {
    each_case(async |network, case| {
        let options = |builder| unwatched(by_age(builder)).disable_subscription_max_age();
        let scene = Scene::start(&network, case, options).await;
        sleep(if network.is_in_process() { seconds(700) } else { MAX_AGE * 2 }).await;
        let calls = scene.stage.proxy.calls(case.method()).log();
        assert_eq!(calls.len(), case.width());
        assert!(calls.iter().all(|call| call.end.is_none() && call.timeout.is_none()));
    });
}

#[test]
fn the_default_maximum_age_is_ten_minutes() {
    for case in Case::all().filter(|case| !case.callback) {
        simulate(0, async |network| {
            let options = |builder| unwatched(builder).disable_liveness_checks();
            let scene = Scene::start(&network, case, options).await;
            sleep(seconds(299)).await;
            assert!(scene.health().iter().all(|health| health.renewals == 0));
            sleep(seconds(301)).await;
            assert!(scene.health().iter().all(|health| health.renewals == 1));
        });
    }
}

#[test]
fn a_maximum_age_of_zero_is_refused() {
    simulate(0, async |network| {
        let builder = Stage::start(&network, 1).await.builder();
        let error = builder.subscription_max_age(Duration::ZERO).connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.to_string().contains("max age must be above zero"), "{error}");
    });
}

#[test]
fn the_age_runs_while_a_call_waits_for_headers() {
    each_case(async |network, case| {
        let mut scene = Scene::start(&network, case, by_age).await;
        let calls = scene.new_calls();
        calls.clone().times(case.width()).mute().wait_for(case.width()).await;
        // An unanswered assignments call counts as failed, and is followed by the shortest wait.
        let limit = MAX_AGE + millis(150) + slack(&network);
        within(limit, "never answered", scene.round_trip()).await;
        assert_eq!(calls.log()[0].responses, 0);
    });
}

#[test]
fn the_server_ends_a_call_whose_cancellation_is_lost() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = by_age(stage.builder()).connect().await.unwrap();
        let _events = client.notifications().await.unwrap();
        stage.proxy.forget_connections();
        let ended = stage.proxy.open_calls(Method::GetNotifications);
        within(MAX_AGE + seconds(1) + slack(&network), "ended", ended.wait_for(0)).await;
        let end = stage.proxy.calls(Method::GetNotifications).log().remove(0).end;
        assert_ne!(end, Some(End::Cancelled));
    });
}

#[test]
fn busy_calls_are_renewed_too_without_a_trace() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = by_age(stage.builder()).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        let mut load = Load::start(&stage.direct().await, "/load/");
        while events.status().shards.values().any(|health| health.renewals < 2) {
            load.advance(10).await;
        }
        expect_seamless(&mut events, &load.finish().await).await;
    });
}

#[test]
fn a_shard_that_was_never_written_resumes_from_minus_one() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let mut events = stage.client().await.notifications().await.unwrap();
        let resumed = stage.proxy.new_calls(Method::GetNotifications);
        let refusals = shut_out(&stage.proxy, Method::GetNotifications);
        refusals.fired().await;
        stage.direct().await.put("/first", "").await.unwrap();
        refusals.lift();
        expect_key(&mut events, "/first").await;
        assert!(resumed.log().iter().all(|call| call.resume_offset == Some(-1)));
    });
}

#[test]
fn the_old_assignments_route_while_their_call_is_renewed() {
    run(async |network| {
        let case = Case { kind: Kind::Assignments, callback: false };
        let mut scene = Scene::start(&network, case, by_age).await;
        scene.new_calls().mute().fired().await;
        assert_eq!(scene.client.shards().len(), 3);
        within(slack(&network), "a put", scene.client.put("/routed", "")).await.unwrap();
        scene.stage.proxy.lift_all();
        scene.expect_nothing(a_while(&network)).await;
    });
}

#[test]
fn a_call_that_ends_with_status_ok_is_reopened() {
    each_case(async |network, case| {
        let mut scene = Scene::start(&network, case, |builder| builder).await;
        scene.open_calls().cut(Code::Ok);
        within(millis(150) + slack(&network), "reopened", scene.round_trip()).await;
    });
}
