//! Registrations.

use oxeye::{ErrorKind, Event, Registration, RegistrationEvent};
use oxeye_testkit::{KeyOrder, Method, TestServer, run, simulate};
use tokio::time::{sleep, timeout};

use crate::shared::{next_change, soon};
use crate::support::{Stage, seconds};

/// The kind of the next loss, or `None` for a restoration.
async fn next(registration: &Registration) -> Option<ErrorKind> {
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
        let registration = stage.client().await.register("/s/1", "up").await.unwrap();
        assert_eq!(next_change(&mut services).await, "/s/1=up");

        stage.proxy.freeze();
        assert_eq!(next(&registration).await, Some(ErrorKind::SessionLost));
        assert!(!registration.is_registered());
        assert_eq!(next_change(&mut services).await, "-/s/1");
        stage.proxy.thaw();
        assert_eq!(next(&registration).await, None);
        assert!(registration.is_registered());
        assert_eq!(next_change(&mut services).await, "/s/1=up");

        for _ in 0..3 {
            stage.server.store().expire_sessions();
            sleep(seconds(10)).await;
        }
        assert!(next(&registration).await.is_some() && next(&registration).await.is_none());
        assert!(timeout(seconds(60), registration.try_next()).await.is_err());
    });
}

#[test]
fn two_owners_of_one_key_do_not_fight_and_neither_deletes_the_others_record() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (a, b) = (stage.client().await, stage.client().await);
        let older = a.register("/s/1", "a").await.unwrap();
        let newer = b.register("/s/1", "b").await.unwrap();
        assert_eq!(next(&older).await, Some(ErrorKind::Conflict));
        assert!(timeout(seconds(1), older.try_next()).await.is_err() && newer.is_registered());

        drop(newer);
        assert_eq!(next(&older).await, None);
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
        let registration = client.register("/service", "").await.unwrap();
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
            let older = a.register("/s", "up").await.unwrap();
            let newer = b.register("/s", "up").await.unwrap();
            assert_eq!(next(&older).await, Some(ErrorKind::Conflict));
            assert!(timeout(seconds(60), older.try_next()).await.is_err() && newer.is_registered());
            drop(newer);
            assert_eq!(next(&older).await, None);

            let newer = b.register("/s", "up").await.unwrap();
            older.deregister().await.unwrap();
            assert!(timeout(seconds(60), newer.try_next()).await.is_err());
            assert_eq!(b.get("/s").await.unwrap().unwrap().version.modifications, 1);
        });
    }
}

#[test]
fn an_update_changes_the_value_without_a_loss_and_is_what_comes_back() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        let registration = client.register("/s", "0").await.unwrap();
        for value in 1..=20 {
            registration.update(value.to_string()).await.unwrap();
        }
        let too_large = registration.update(vec![0; 61 << 20]).await.unwrap_err();
        assert_eq!(too_large.kind(), ErrorKind::TooLarge);
        assert!(tokio::time::timeout(seconds(1), registration.try_next()).await.is_err());

        other.delete("/s").await.unwrap();
        assert!(next(&registration).await.is_some() && next(&registration).await.is_none());
        assert_eq!(other.get("/s").await.unwrap().unwrap().value, "20");

        other.put("/s", "another's").await.unwrap();
        assert_eq!(registration.update("21").await.unwrap_err().kind(), ErrorKind::Conflict);
        other.delete("/s").await.unwrap();
        registration.close().await.unwrap();
        assert_eq!(registration.update("22").await.unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(other.get("/s").await.unwrap(), None);
    });
}

#[test]
fn only_one_registers_if_absent_also_when_its_reply_is_lost() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        let fault = stage.proxy.calls(Method::WriteStream).drop_reply();
        let first = client.register_if_absent("/s", "up").await.unwrap();
        assert_eq!(fault.count(), 1);
        for rival in [&client, &other] {
            let refused = rival.register_if_absent("/s", "up").await.unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::Conflict);
        }
        tokio::time::sleep(seconds(60)).await;
        assert!(first.is_registered() && other.get("/s").await.unwrap().is_some());
        first.deregister().await.unwrap();
        drop(other.register_if_absent("/s", "up").await.unwrap());
    });
}

#[test]
fn deregistering_returns_promptly_in_an_outage_and_goes_on() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        let registration = client.register("/s", "up").await.unwrap();
        let session = client.session("/s").await.unwrap();
        stage.proxy.freeze();
        let outcome = tokio::time::timeout(seconds(3), registration.deregister()).await;
        assert_eq!(outcome.unwrap().unwrap_err().kind(), ErrorKind::Timeout);
        stage.proxy.thaw();
        soon(other.mirror("/s").await.unwrap().wait_until(|now| now.is_empty())).await.unwrap();
        assert!(!session.is_lost());
    });
}

#[test]
fn a_reader_that_is_no_longer_polled_holds_up_no_other() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let registration = stage.client().await.register("/s/1", "up").await.unwrap();
        let mut idle = std::pin::pin!(registration.try_next());
        assert!(timeout(seconds(1), &mut idle).await.is_err());
        stage.server.store().expire_sessions();
        assert!(next(&registration).await.is_some());
    });
}
