//! Recipes behind a gateway that refuses or hides internal keys, or revokes the token.

use oxeye::{Client, ErrorKind, KeyOrder, RegistrationEvent, State, Status};
use oxeye_proto::messages::{
    GetResponse, NotificationBatch, ReadRequest, ReadResponse, WriteRequest, WriteResponse,
};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::{Code, Method, Proxy, simulate};
use tokio::time::{sleep, timeout};

use crate::shared::{acquired, assert_converges, claims, soon, wait_in_line};
use crate::support::{Stage, builder, seconds};

const GATEWAYS: [fn(&Proxy); 3] = [
    |proxy| drop(proxy.deny_internal_keys()),
    |proxy| drop(proxy.hide_internal_keys()),
    hide_sessions,
];

/// Only the records of sessions read as missing. Their values have the timeout, 15 s, first.
fn hide_sessions(proxy: &Proxy) {
    proxy.new_calls(Method::Read).rewrite(|mut reply: ReadResponse| {
        for get in &mut reply.gets {
            if get.value.as_ref().is_some_and(|value| value.starts_with(b"\x08\x98\x75")) {
                *get = GetResponse { status: 1, ..Default::default() };
            }
        }
        vec![reply]
    });
}

async fn connect(stage: &Stage) -> Client {
    stage.builder().key_order(KeyOrder::Hierarchical).connect().await.unwrap()
}

#[test]
fn a_live_claim_or_registration_is_never_taken_for_an_orphan() {
    for gateway in GATEWAYS {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            gateway(&stage.proxy);
            let (holder, client) = (stage.direct().await, connect(&stage).await);
            let guard = holder.lock("l").await.unwrap();
            let leadership = holder.election("e").campaign("holder").await.unwrap();
            let older = client.register("/s", "older").await.unwrap();
            let newer = holder.register("/s", "newer").await.unwrap();

            assert!(client.try_lock("l").await.unwrap().is_none());
            let waiter = wait_in_line(&client, "l", 3).await;
            sleep(seconds(100)).await;
            assert!(!waiter.is_finished() && !guard.is_lost() && !leadership.is_lost());
            assert_eq!(client.election("e").leader().await.unwrap().unwrap().value, "holder");
            assert!(newer.is_registered() && !older.is_registered());
            assert_eq!(holder.get("/s").await.unwrap().unwrap().version.modifications, 1);
            assert_eq!(holder.get("/oxeye/probe").await.unwrap(), None);
            guard.unlock().await.unwrap();
            assert!(!acquired(waiter).await.is_lost());
        });
    }
}

#[test]
fn a_claim_that_outlives_its_session_is_cleared_and_leads_no_election() {
    for gateway in GATEWAYS {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            gateway(&stage.proxy);
            let (holder, client) = (stage.direct().await, connect(&stage).await);
            let _held =
                (holder.lock("l").await.unwrap(), holder.election("e").campaign("").await.unwrap());
            let waiter = wait_in_line(&client, "l", 3).await;
            let mut leaders = client.election("e").observe().await.unwrap();
            assert!(leaders.try_next().await.unwrap().unwrap().is_some());

            // The embedded server leaves no such record, so the proxy answers the probes instead.
            stage.proxy.new_calls(Method::Write).rewrite(|mut reply: WriteResponse| {
                reply.puts.iter_mut().for_each(|put| put.status = 3);
                vec![reply]
            });
            drop(acquired(waiter).await);
            assert_eq!(soon(leaders.try_next()).await.unwrap(), Some(None));
        });
    }
}

#[test]
fn a_token_that_may_not_probe_tells_an_orphan_only_where_it_can_see_sessions() {
    for hides_all in [false, true] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            stage.proxy.calls(Method::Write).screen(|write: WriteRequest| {
                let is_probe = write.puts.iter().any(|put| put.key.ends_with(b"probe"));
                is_probe.then(|| Code::PermissionDenied.into())
            });
            let holder = builder(&network, stage.server.address()).identity("holder");
            let holder = holder.connect().await.unwrap();
            let _guard = holder.lock("l").await.unwrap();
            stage.proxy.new_calls(Method::Read).rewrite(move |mut reply: ReadResponse| {
                let is_hidden = |value: &[u8]| {
                    value.starts_with(b"\x08\x98\x75") && (hides_all || value.ends_with(b"holder"))
                };
                for get in
                    reply.gets.iter_mut().filter(|it| it.value.as_deref().is_some_and(is_hidden))
                {
                    *get = GetResponse { status: 1, ..Default::default() };
                }
                vec![reply]
            });
            let taken = connect(&stage).await.try_lock("l").await.unwrap();
            assert_eq!(taken.is_none(), hides_all);
        });
    }
}

#[test]
fn a_mirror_follows_a_node_that_tells_too_low_an_offset_and_has_the_batch() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.deny_internal_keys();
        let (client, writer) = (connect(&stage).await, stage.direct().await);
        writer.put("/m/a", "1").await.unwrap();
        let mirror = client.mirror("/m/").await.unwrap();
        stage.proxy.new_calls(Method::GetNotifications).rewrite(|batch: NotificationBatch| {
            let offset = if batch.timestamp == 0 { 0 } else { batch.offset };
            vec![NotificationBatch { offset, ..batch }]
        });
        writer.put("/m/a", "2").await.unwrap();
        assert_converges(&mirror, &writer, "/m/").await;
    });
}

#[test]
fn an_own_claim_that_the_server_brings_back_is_found_without_internal_keys() {
    for gateway in GATEWAYS {
        simulate(1, async |network| {
            let mut stage = Stage::start(&network, 1).await;
            gateway(&stage.proxy);
            // Only the session's record can be read, where lists alone hide internal keys.
            stage.proxy.new_calls(Method::List).internal_keys(true).cut(Code::Ok);
            let (client, rival) = (connect(&stage).await, stage.direct().await);
            let held = (client.lock("").await.unwrap(), client.election("~").campaign("").await);
            let backup = stage.server.store().backup();
            drop(held);
            sleep(seconds(1)).await;
            stage.server.restore(&backup).await.unwrap();
            assert_eq!(claims(&rival).await.len(), 2);
            sleep(seconds(5)).await;
            assert_eq!(claims(&rival).await, []);
        });
    }
}

#[test]
fn a_mirror_takes_nothing_from_a_node_whose_offset_it_cannot_check() {
    let failures: [fn(&Proxy); 3] = [GATEWAYS[0], GATEWAYS[1], |proxy| {
        proxy.new_calls(Method::READS).internal_keys(true).refuse(Code::Unknown);
    }];
    for failure in failures {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, writer) = (connect(&stage).await, stage.direct().await);
            writer.put("/m/a", "1").await.unwrap();
            let mirror = client.mirror("/m/").await.unwrap();
            failure(&stage.proxy);
            // New calls say that the node is where a deposed leader would be.
            let calls = stage.proxy.new_calls(Method::GetNotifications);
            let behind = calls
                .rewrite(|batch: NotificationBatch| vec![NotificationBatch { offset: 0, ..batch }]);
            writer.put("/m/a", "2").await.unwrap();
            sleep(seconds(2)).await;
            assert_eq!(mirror.get("/m/a").unwrap().unwrap().value, "1");
            behind.lift();
            assert_converges(&mirror, &writer, "/m/").await;
        });
    }
}

#[test]
fn a_mirror_with_a_token_that_only_reads_records_follows_them() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let writer = stage.direct().await;
        writer.put("/m/a", "1").await.unwrap();
        stage.proxy.deny_internal_keys();
        stage.proxy.calls(Method::WRITES).refuse(Code::PermissionDenied);
        let mirror = connect(&stage).await.mirror("/m/").await.unwrap();
        writer.put("/m/b", "2").await.unwrap();
        assert_converges(&mirror, &writer, "/m/").await;
    });
}

/// A gateway checks a token when a call opens, so open calls may go on.
fn revoke(proxy: &Proxy, cuts_open_calls: bool) {
    let methods = [Method::READS, Method::WRITES, Method::SESSIONS].concat();
    proxy.new_calls(&methods[..]).refuse(Code::Unauthenticated);
    if cuts_open_calls {
        proxy.new_calls(Method::ALL).refuse(Code::Unauthenticated);
        proxy.close_connections();
    }
}

fn failure(status: Status) -> Option<ErrorKind> {
    status.failure.filter(|_| status.closed).map(|error| error.kind())
}

#[test]
fn a_revoked_token_ends_every_recipe_with_an_error() {
    const REFUSED: ErrorKind = ErrorKind::Unauthenticated;
    for cuts_open_calls in [false, true] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, other) = (stage.client().await, stage.direct().await);
            let _leads = other.election("e").campaign("").await.unwrap();
            let mut leaders = client.election("e").observe().await.unwrap();
            let registration = client.register("/s", "").await.unwrap();
            let mirror = client.mirror("/m/").await.unwrap();
            let guard = client.lock("l").await.unwrap();
            let waiter = wait_in_line(&client, "l", 3).await;
            assert!(leaders.try_next().await.unwrap().unwrap().is_some());
            assert!(leaders.status().is_live() && leaders.status().shards.len() == 1);
            assert!(registration.status().is_live() && registration.status().shards.len() == 1);

            revoke(&stage.proxy, cuts_open_calls);
            other.put("/m/a", "").await.unwrap();
            sleep(seconds(20)).await;
            assert!(!leaders.status().is_healthy() && !registration.status().is_healthy());
            assert!(guard.is_lost() && !registration.is_registered());
            assert_eq!(soon(waiter).await.unwrap().unwrap_err().kind(), REFUSED);
            assert_eq!(soon(leaders.try_next()).await.unwrap_err().kind(), REFUSED);
            assert_eq!(soon(mirror.wait_until(|_| false)).await.unwrap_err().kind(), REFUSED);
            let error = loop {
                match soon(registration.try_next()).await {
                    Ok(event) => assert!(matches!(event, Some(RegistrationEvent::Lost(_)))),
                    Err(error) => break error,
                }
            };
            assert_eq!(error.kind(), REFUSED);
            for status in [leaders.status(), registration.status(), mirror.status()] {
                assert_eq!(failure(status), Some(REFUSED));
            }

            drop((guard, registration));
            sleep(seconds(100)).await;
            let retries = stage.proxy.new_calls(&[Method::READS, Method::WRITES].concat()[..]);
            sleep(seconds(100)).await;
            assert_eq!(retries.count(), 0);
        });
    }
}

#[test]
fn a_token_that_is_refused_for_a_moment_shows_in_the_status_and_ends_nothing() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        let mut leaders = client.election("e").observe().await.unwrap();
        assert_eq!(leaders.try_next().await.unwrap(), Some(None));
        let refused = stage.proxy.new_calls(Method::RangeScan).refuse(Code::Unauthenticated);
        let _leads = other.election("e").campaign("").await.unwrap();
        let status = soon(leaders.watch_status().wait_for(|s| !s.is_healthy())).await.unwrap();
        let health = &status.shards[&0];
        assert_eq!(health.state, State::Unhealthy);
        assert_eq!(health.last_error.as_ref().unwrap().kind(), ErrorKind::Unauthenticated);
        refused.lift();
        assert!(soon(leaders.try_next()).await.unwrap().unwrap().is_some());
        assert!(leaders.status().is_live());
    });
}

#[test]
fn a_refused_release_is_reported_at_once_and_made_up_for() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, other) = (stage.client().await, stage.direct().await);
        let guard = client.lock("l").await.unwrap();
        let registration = client.register("/s", "").await.unwrap();
        let refused = stage.proxy.calls(Method::WriteStream).refuse(Code::PermissionDenied);
        let both = async { [guard.unlock().await, registration.deregister().await] };
        for result in timeout(seconds(5), both).await.unwrap() {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::PermissionDenied);
        }
        sleep(seconds(100)).await;
        refused.lift();
        sleep(seconds(5)).await;
        assert_eq!((claims(&other).await, other.get("/s").await.unwrap()), (vec![], None));
    });
}

#[test]
fn a_holder_that_cannot_read_its_claim_after_an_event_gives_the_lock_up() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, operator) = (stage.client().await, stage.direct().await);
        let guard = client.lock("l").await.unwrap();
        stage.proxy.new_calls(Method::Read).screen(|request: ReadRequest| {
            request.gets[0].key.starts_with(b"/oxeye/").then(|| Code::PermissionDenied.into())
        });
        operator.delete(&claims(&operator).await[0].key).await.unwrap();
        let cause = timeout(seconds(16), guard.lost()).await.unwrap();
        assert_eq!(cause.kind(), ErrorKind::LockLost);
        assert!(cause.to_string().contains("PermissionDenied"), "{cause}");
    });
}
