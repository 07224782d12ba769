//! Registrations.

use oxeye::{ErrorKind, Event, Registration, RegistrationEvent};
use oxeye_testkit::{KeyOrder, Method, TestServer, run, simulate};
use tokio::time::{sleep, timeout};

use crate::shared::{next_change, soon};
use crate::support::{Stage, seconds};

/// The kind of the next loss, or `None` for a restoration.
async fn next(registration: &mut Registration) -> Option<ErrorKind> {
    match soon(registration.try_next()).await.unwrap().unwrap() {
        RegistrationEvent::Lost(cause) => Some(cause.kind()),
        _ => None,
    }
}

#[test]
fn a_registration_comes_back_after_a_lost_session_and_says_so() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 2).await;
        let (_, mut services) =
            stage.direct().await.mirror("/s/").await.unwrap().changes().unwrap();
        let mut registration = stage.client().await.register("/s/1", "up").await.unwrap();
        assert_eq!(next_change(&mut services).await, "/s/1=up");

        stage.proxy.freeze();
        assert_eq!(next(&mut registration).await, Some(ErrorKind::SessionLost));
        assert!(!registration.is_registered());
        assert_eq!(next_change(&mut services).await, "-/s/1");
        stage.proxy.thaw();
        assert_eq!(next(&mut registration).await, None);
        assert!(registration.is_registered());
        assert_eq!(next_change(&mut services).await, "/s/1=up");

        for _ in 0..3 {
            stage.server.store().expire_sessions();
            sleep(seconds(10)).await;
        }
        assert!(next(&mut registration).await.is_some() && next(&mut registration).await.is_none());
        assert!(timeout(seconds(60), registration.try_next()).await.is_err());
    });
}

#[test]
fn two_owners_of_one_key_do_not_fight_and_neither_deletes_the_others_record() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (a, b) = (stage.client().await, stage.client().await);
        let mut older = a.register("/s/1", "a").await.unwrap();
        let newer = b.register("/s/1", "b").await.unwrap();
        assert_eq!(next(&mut older).await, Some(ErrorKind::Conflict));
        assert!(timeout(seconds(1), older.try_next()).await.is_err() && newer.is_registered());

        drop(newer);
        assert_eq!(next(&mut older).await, None);
        assert_eq!(b.get("/s/1").await.unwrap().unwrap().value, "a");
        let newer = b.register("/s/1", "b").await.unwrap();
        older.deregister().await.unwrap();
        assert_eq!(b.get("/s/1").await.unwrap().unwrap().version.modifications, 1);
        newer.deregister().await.unwrap();
        assert_eq!(b.get("/s/1").await.unwrap(), None);
    });
}

#[test]
fn a_registration_that_is_dropped_while_it_is_put_leaves_no_record() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.new_calls(Method::WriteStream).delay_requests(seconds(2));
        assert!(timeout(seconds(1), client.register("/s/1", "up")).await.is_err());
        sleep(seconds(20)).await;
        assert_eq!(client.get("/s/1").await.unwrap(), None);
    });
}

#[test]
fn under_the_natural_order_a_record_goes_with_its_client_or_is_refused() {
    run(async |network| {
        let stage = Stage::with(&network, TestServer::builder().key_order(KeyOrder::Natural)).await;
        let client = stage.client().await;
        let error = client.register("__oxia/term", "").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        let risky = client.register("service", "").await;
        assert!(risky.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Unsupported));
        let mut registration = client.register("/service", "").await.unwrap();
        client.close().await;
        assert!(registration.try_next().await.unwrap().is_none() && !registration.is_registered());
        assert_eq!(stage.direct().await.list().collect().await.unwrap(), [""; 0]);
    });
}

#[test]
fn a_registration_that_is_replaced_on_its_own_client_leaves_its_successors_record() {
    for same_value in [true, false] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let client = stage.client().await;
            let mut events = client.notifications().await.unwrap();
            let mut registration = client.register("/s", "up").await.unwrap();
            for n in 0..20 {
                let value = if same_value { "up".into() } else { n.to_string() };
                registration = client.register("/s", value).await.unwrap();
            }
            assert!(timeout(seconds(60), registration.try_next()).await.is_err());
            while let Ok(event) = timeout(seconds(1), events.try_next()).await {
                assert!(!matches!(event.unwrap(), Some(Event::Deleted { .. })));
            }
            registration.deregister().await.unwrap();
            assert_eq!(client.get("/s").await.unwrap(), None);
        });
    }
}

#[test]
fn two_registrations_that_look_alike_take_turns_as_any_two_do() {
    for same_client in [true, false] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let connect = async || stage.builder().identity("twin").connect().await.unwrap();
            let a = connect().await;
            let b = if same_client { a.clone() } else { connect().await };
            let mut older = a.register("/s", "up").await.unwrap();
            let newer = b.register("/s", "up").await.unwrap();
            assert_eq!(next(&mut older).await, Some(ErrorKind::Conflict));
            assert!(timeout(seconds(60), older.try_next()).await.is_err() && newer.is_registered());
            drop(newer);
            assert_eq!(next(&mut older).await, None);

            let mut newer = b.register("/s", "up").await.unwrap();
            older.deregister().await.unwrap();
            assert!(timeout(seconds(60), newer.try_next()).await.is_err());
            assert_eq!(b.get("/s").await.unwrap().unwrap().version.modifications, 1);
        });
    }
}
