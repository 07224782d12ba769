//! The request timeout applies only to calls that the server answers at once.

use oxeye::ErrorKind;
use oxeye_testkit::{End, Method, run};
use tokio::time::{Instant, sleep};

use crate::scene::{Case, Kind, Scene, by_age};
use crate::support::{Stage, millis, seconds};
use crate::waits::{a_while, slack, within};

#[test]
fn a_resumed_idle_call_is_not_timed_out() {
    for case in Case::all().filter(|case| case.kind != Kind::Assignments) {
        run(async |network| {
            let patience = millis(if network.is_in_process() { 200 } else { 900 });
            let options = |builder| by_age(builder).request_timeout(patience);
            let mut scene = Scene::start(&network, case, options).await;
            scene.renewed(1).await;
            let calls = scene.new_calls();
            sleep(seconds(if case.callback { 4 } else { 20 })).await;
            scene.open_calls().wait_for(case.width()).await;
            assert!(calls.log().iter().all(|call| call.responses == 0));
            assert_eq!(scene.failures(), 0);
            within(slack(&network), "a write after idling", scene.round_trip()).await;
        });
    }
}

#[test]
fn a_new_call_that_is_never_answered_times_out_and_is_cancelled() {
    for method in [Method::GetNotifications, Method::GetShardAssignments] {
        run(async |network| {
            let stage = Stage::start(&network, 3).await;
            stage.proxy.new_calls(method).mute();
            let start = Instant::now();
            let open = async {
                let client = stage.builder().request_timeout(seconds(1)).connect().await?;
                let outcome = client.notifications().await.map(drop);
                // The client lives on, so only a cancellation can end the calls.
                stage.proxy.open_calls(method).wait_for(0).await;
                outcome
            };
            let error = within(seconds(1) + slack(&network), "timed out", open).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Timeout && start.elapsed() >= seconds(1), "{error}");
            sleep(a_while(&network)).await;
            let calls = stage.proxy.calls(method).log();
            assert_eq!(calls.len(), if method == Method::GetNotifications { 3 } else { 1 });
            assert!(calls.iter().all(|call| call.end == Some(End::Cancelled)), "{calls:#?}");
        });
    }
}

#[test]
fn a_renewed_assignments_call_that_is_never_answered_times_out_and_is_made_again() {
    run(async |network| {
        let case = Case { kind: Kind::Assignments, callback: false };
        let scene = Scene::start(&network, case, |b| b.request_timeout(seconds(1))).await;
        let calls = scene.new_calls();
        calls.clone().times(1).mute();
        within(millis(1500) + slack(&network), "made again", scene.resume()).await;
        assert_eq!(scene.health()[0].last_error.as_ref().unwrap().kind(), ErrorKind::Timeout);
        assert_eq!(calls.log()[0].end, Some(End::Cancelled));
    });
}
