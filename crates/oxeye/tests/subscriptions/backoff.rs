//! Expiry is routine, and real failures warn and back off.

use std::time::Duration;

use oxeye::{ErrorKind, Token};
use oxeye_testkit::{Call, Calls, Code, Cut, Method, Reason, TestServer, run, simulate};
use tokio::time::{Instant, sleep};

use crate::scene::{Case, Kind, MAX_AGE, Scene, Subscription, by_age, each_case, unwatched};
use crate::support::{Logs, Stage, builder, millis, seconds};
use crate::waits::{a_while, round_trip, shut_out, slack, until, within};

/// The waits between the calls to one shard.
fn pauses(calls: &Calls) -> Vec<Duration> {
    let mut log = calls.log();
    let shard = log.first().and_then(|call| call.shard);
    log.retain(|call| call.shard == shard);
    let pause = |pair: &[Call]| Some(pair[1].started.saturating_duration_since(pair[0].ended?));
    log.windows(2).filter_map(pause).collect()
}

fn each_kind(test: impl AsyncFn(oxeye_testkit::Network, Case)) {
    for case in Case::all().filter(|case| !case.callback) {
        simulate(0, async |network| test(network, case).await);
    }
}

#[test]
fn a_failure_warns_and_backs_off_and_an_expiry_reopens_at_once() {
    each_case(async |network, case| {
        let scene = Scene::start(&network, case, by_age).await;
        let (logs, calls) = (Logs::capture(), scene.new_calls());
        let refusals = calls.refuse(Code::Unavailable);
        until_each_shard_has(&scene, 3).await;
        refusals.lift();
        let warnings = logs.warnings().len();
        assert!(warnings >= case.width());
        let grown = pauses(&calls);
        assert!(grown[0] >= millis(100) && grown[1] >= millis(200), "{grown:?}");

        scene.confirmed().await;
        let (calls, warnings) = (scene.new_calls(), logs.warnings().len());
        until("a new call expires", || !pauses(&calls).is_empty()).await;
        let expiry = pauses(&calls)[0];
        assert!(expiry < slack(&network), "{expiry:?}");
        assert_eq!(logs.warnings().len(), warnings);

        let (calls, failures) = (scene.new_calls(), scene.health()[0].failures);
        calls.refuse(Code::Unavailable);
        until_each_shard_has(&scene, failures + 3).await;
        assert!(pauses(&calls)[0] < millis(150) + slack(&network));
    });
}

async fn until_each_shard_has(scene: &Scene, failures: u64) {
    until("it fails", || scene.health().iter().all(|h| h.failures >= failures)).await;
}

#[test]
fn a_callback_that_blocks_does_not_hold_up_renewals() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = by_age(stage.builder()).connect().await.unwrap();
        let (entered, mut inside) = tokio::sync::mpsc::unbounded_channel();
        let _listener = client.notifications().await.unwrap().listen(move |_| {
            entered.send(()).unwrap();
            std::future::pending()
        });
        client.put("/a", "").await.unwrap();
        inside.recv().await;
        let renewed = stage.proxy.new_calls(Method::GetNotifications);
        within(MAX_AGE * 2 + slack(&network), "two renewals", renewed.wait_for(2)).await;
    });
}

#[test]
fn waits_double_with_jitter_up_to_five_seconds_and_warnings_thin_out() {
    each_kind(async |network, case| {
        let scene = Scene::start(&network, case, unwatched).await;
        let (logs, calls) = (Logs::capture(), scene.new_calls());
        shut_out(&scene.stage.proxy, case.method()).wait_for(20 * case.width()).await;
        let pauses = pauses(&calls);
        assert!(pauses[..5].is_sorted() && pauses[0] < millis(310), "{pauses:?}");
        let longest = &pauses[10..];
        assert!(
            longest.iter().all(|wait| (seconds(3)..=millis(5005)).contains(wait)),
            "{pauses:?}"
        );
        assert_ne!(longest[0], longest[1]);
        assert!((4..=9).contains(&logs.warnings().len()), "{:#?}", logs.warnings());
    });
}

#[test]
fn one_outage_of_many_shards_is_a_few_warnings() {
    oxeye_testkit::simulate(0, async |network| {
        let mut stage = Stage::start(&network, 64).await;
        let client = stage.client().await;
        let _both = (client.notifications().await.unwrap(), client.mirror("/").await.unwrap());
        client.put("/a", "").await.unwrap();
        let logs = Logs::capture();
        stage.server.kill();
        tokio::time::sleep(seconds(10)).await;
        assert_eq!(logs.warnings().len(), 3, "{:#?}", logs.warnings());
    });
}

#[test]
fn the_backoff_does_not_grow_while_a_proxy_cuts_idle_calls() {
    each_kind(async |network, case| {
        let mut scene = Scene::start(&network, case, |builder| builder).await;
        let calls = scene.new_calls();
        let codes = [Code::Unavailable, Code::DeadlineExceeded, Code::Internal];
        for code in codes.into_iter().cycle().take(12) {
            sleep(millis(1500)).await;
            assert_eq!(scene.open_calls().cut(code).count(), case.width());
        }
        within(millis(170), "after twelve cuts", scene.round_trip()).await;
        assert!(pauses(&calls).iter().all(|wait| *wait < millis(155)), "{:?}", pauses(&calls));
    });
}

#[test]
fn a_health_check_that_passes_again_ends_the_wait() {
    each_kind(async |network, case| {
        let mut scene = Scene::start(&network, case, |builder| builder).await;
        for _ in 0..3 {
            scene.stage.proxy.refuse_connections();
            scene.stage.proxy.close_connections();
            sleep(seconds(300)).await;
            scene.stage.proxy.accept_connections().unwrap();
            within(millis(5100), "after an outage", scene.round_trip()).await;
        }
    });
}

#[test]
fn a_new_leader_ends_the_wait() {
    simulate(0, async |network| {
        let mut cluster = TestServer::builder().network(&network).start_cluster(2).await.unwrap();
        let client = builder(&network, cluster.address()).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        shut_out(cluster.node(0), Method::GetNotifications).wait_for(12).await;
        cluster.move_shard(0, 1);
        within(millis(100), "at the new leader", round_trip(&client, &mut events, "/a")).await;
    });
}

#[test]
fn a_server_that_is_starting_is_waited_for() {
    each_case(async |network, case| {
        let stage = Stage::start(&network, 3).await;
        let refusals = stage.proxy.new_calls(case.method()).times(3).refuse(Reason::NotInitialized);
        let client = by_age(stage.builder()).connect().await.unwrap();
        Scene::on(stage, client, case).await.round_trip().await;
        assert_eq!(refusals.count(), 3);
    });
}

#[test]
fn an_unknown_namespace_fails_at_once_and_leaves_no_call() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let connect = stage.builder().namespace("nowhere").connect();
        let error = within(slack(&network), "refused", connect).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NamespaceNotFound);
        assert!(error.to_string().contains("\"nowhere\""), "{error}");
        stage.proxy.wait_for_connections(0).await;

        let lazy = stage.builder().namespace("nowhere").lazy().connect().await.unwrap();
        for case in Case::all() {
            let error = Subscription::open(&lazy, case).await.err().unwrap();
            assert_eq!(error.kind(), ErrorKind::NamespaceNotFound);
        }
    });
}

#[test]
fn a_lasting_refusal_on_one_shard_leaves_no_call_on_the_others() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        stage.proxy.new_calls(Method::GetNotifications).shard(1).refuse(Code::PermissionDenied);
        let error = within(slack(&network), "refused", client.notifications()).await.unwrap_err();
        assert_eq!((error.kind(), error.shard()), (ErrorKind::PermissionDenied, Some(1)));
        sleep(a_while(&network)).await;
        assert_eq!(stage.proxy.open_calls(Method::GetNotifications).count(), 0);
    });
}

#[test]
fn a_sequence_whose_call_is_refused_does_not_open_although_reads_work() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.new_calls(Method::GetSequenceUpdates).refuse(Code::PermissionDenied);
        stage.proxy.new_calls(Method::Read).delay(millis(5));
        let error = stage.client().await.sequence_updates("/queue", "queue").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    });
}

#[test]
fn a_namespace_without_notifications_says_so() {
    run(async |network| {
        let server = TestServer::builder().shards(3).notifications_enabled(false);
        let stage = Stage::with(&network, server).await;
        let error = stage.client().await.notifications().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotificationsDisabled);
    });
}

#[test]
fn every_call_bears_the_token_of_its_moment() {
    each_case(async |network, case| {
        let start = Instant::now();
        let token = Token::provider(move || async move {
            Ok::<_, std::io::Error>(start.elapsed().as_millis().to_string())
        });
        let mut scene = Scene::start(&network, case, |builder| by_age(builder).token(token)).await;
        let expired = scene.stage.proxy.new_calls(Method::ALL).filter(move |call| {
            let token = call.header("authorization").and_then(|t| t.strip_prefix("Bearer "));
            token.is_none_or(|issued| {
                call.started - start > millis(issued.parse().unwrap()) + seconds(2)
            })
        });
        let refusals = expired.refuse(Code::Unauthenticated);
        sleep(seconds(5)).await;
        scene.renewed(1).await;
        scene.round_trip().await;
        assert_eq!((refusals.count(), scene.failures()), (0, 0));
    });
}

#[test]
fn a_passing_rejection_is_outlived_and_a_lasting_one_is_the_last_item() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().request_timeout(seconds(4)).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        let mut keys = client.sequence_updates("/queue", "queue").await.unwrap();
        let reject = |times| {
            let calls = stage.proxy.new_calls(Method::SUBSCRIPTIONS).times(times);
            let rejections = calls.refuse(Code::Unauthenticated);
            stage.proxy.open_calls(Method::SUBSCRIPTIONS).cut(Cut::Reset);
            rejections
        };
        reject(6).wait_for(6).await;
        round_trip(&client, &mut events, "/a").await;
        stage.proxy.open_calls(Method::SUBSCRIPTIONS).wait_for(3).await;

        reject(usize::MAX);
        assert_eq!(events.try_next().await.unwrap_err().kind(), ErrorKind::Unauthenticated);
        assert_eq!(keys.try_next().await.unwrap_err().kind(), ErrorKind::Unauthenticated);
        assert!(
            events.try_next().await.unwrap().is_none() && keys.try_next().await.unwrap().is_none()
        );
        assert!(events.status().closed && events.status().failure.is_some());
        let assignments = client.assignments_health().last_error.unwrap();
        assert_eq!(assignments.kind(), ErrorKind::Unauthenticated);
    });
}

#[test]
fn a_listener_tells_the_failure_that_ended_it() {
    simulate(0, async |network| {
        let case = Case { kind: Kind::Assignments, callback: false };
        let scene = Scene::start(&network, case, |builder| builder).await;
        let listener = scene.client.notifications().await.unwrap().listen(|_| async {});
        scene.new_calls().refuse(Reason::NamespaceNotFound);
        scene.open_calls().cut(Code::Ok);
        assert_eq!(listener.closed().await.unwrap_err().kind(), ErrorKind::NamespaceNotFound);
        scene.stage.proxy.open_calls(Method::GetNotifications).wait_for(0).await;
    });
}
