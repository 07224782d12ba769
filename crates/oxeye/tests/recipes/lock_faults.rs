//! Locks through lost sessions, lost replies, cut-off leaders and splits.

use oxeye::{Client, ErrorKind, LockGuard};
use oxeye_proto::messages::{SessionRequest, WriteRequest};
use oxeye_testkit::internal::{CallsExt, RawClient};
use oxeye_testkit::{Code, Cut, KeyOrder, Method, Proxy, Reason, Split, TestServer, run, simulate};
use tokio::time::{sleep, timeout};

use crate::shared::{acquired, await_claims, claims, queue_of, soon, wait_in_line};
use crate::support::{Stage, builder, millis, seconds};

/// A store that refuses a token below the highest that it has seen.
async fn write_fenced(client: &Client, guard: &LockGuard) -> bool {
    let seen = client.get("/fenced").await.unwrap().map(|held| held.value.to_string());
    let is_current = seen.is_none_or(|seen| guard.token() >= seen.parse().unwrap());
    is_current && client.put("/fenced", guard.token().to_string()).await.is_ok()
}

#[test]
fn a_waiter_whose_session_expired_queues_again() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (a, b) = (stage.client().await, stage.client().await);
        let held = a.lock("l").await.unwrap();
        let waiter = wait_in_line(&b, "l", 2).await;
        let dead = b.session(queue_of("l")).await.unwrap().id();
        assert!(stage.server.store().expire_session(0, dead));
        drop(held);

        let guard = acquired(waiter).await;
        let [claim] = &claims(&a).await[..] else { panic!("not one claim") };
        assert!(claim.key.ends_with(format!("0{}", guard.token()).as_bytes()));
        assert_ne!(claim.version.session_id, Some(dead));
        assert!(a.try_lock("l").await.unwrap().is_none());
    });
}

#[test]
fn a_paused_holder_knows_first_is_fenced_off_and_leaves_its_successor_alone() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (a, b) = (stage.client().await, stage.direct().await);
        let old = a.lock("l").await.unwrap();
        assert!(write_fenced(&a, &old).await);
        let waiter = wait_in_line(&b, "l", 2).await;
        stage.proxy.freeze();
        assert_eq!(soon(old.lost()).await.kind(), ErrorKind::SessionLost);
        assert!(old.is_lost() && !waiter.is_finished());
        let new = acquired(waiter).await;
        assert!(write_fenced(&b, &new).await);

        stage.proxy.thaw();
        assert!(!write_fenced(&a, &old).await);
        assert_eq!(old.unlock().await.unwrap_err().kind(), ErrorKind::SessionLost);
        sleep(seconds(60)).await;
        assert!(!new.is_lost() && a.try_lock("l").await.unwrap().is_none());
    });
}

#[test]
fn an_entry_whose_reply_was_lost_is_adopted() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let fault = stage.proxy.new_calls(Method::WriteStream).times(1).drop_reply();
        let guard = client.try_lock("l").await.unwrap().unwrap();
        assert_eq!((fault.count(), guard.token(), claims(&client).await.len()), (1, 1, 1));
    });
}

#[test]
fn the_entry_of_a_dropped_wait_is_removed_whatever_becomes_of_its_reply() {
    for loses_reply in [false, true] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, rival) = (stage.client().await, stage.direct().await);
            let session = client.session(queue_of("l")).await.unwrap();
            let held = stage.proxy.new_calls(Method::WriteStream).times(1).hold_replies();
            let waiter = tokio::spawn(client.lock("l").into_future());
            await_claims(&rival, 1).await;
            waiter.abort();
            sleep(seconds(1)).await;
            if loses_reply {
                stage.proxy.open_calls(Method::WriteStream).cut(Cut::Reset);
            }
            held.lift();
            drop(soon(rival.lock("l")).await.unwrap());
            assert!(!session.is_lost());
        });
    }
}

#[test]
fn an_entry_that_appears_after_its_attempt_gave_up_is_removed() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, rival) = (stage.client().await, stage.direct().await);
        let (keep, kept) = std::sync::mpsc::channel();
        stage.proxy.new_calls(Method::WriteStream).times(1).screen(move |request: WriteRequest| {
            keep.send(request).unwrap();
            Some(Code::Unavailable.into())
        });
        assert_eq!(client.try_lock("l").await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        let session = client.session(queue_of("l")).await.unwrap();

        sleep(seconds(100)).await;
        let late = WriteRequest { shard: Some(0), ..kept.try_recv().unwrap() };
        let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
        raw.write(&late).await.unwrap();
        assert_eq!(claims(&rival).await.len(), 1);
        drop(soon(rival.lock("l")).await.unwrap());
        assert!(!session.is_lost());
    });
}

#[test]
fn a_unary_call_that_ends_well_without_its_reply_is_repeated() {
    for method in [Method::CreateSession, Method::Write] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            stage.server.split(0, Split::Idle);
            let client = stage.client().await;
            let cut = stage.proxy.new_calls(method).times(1).cut_after_messages(0, Code::Ok);
            assert!(client.try_lock("l").await.unwrap().is_some());
            assert_eq!(cut.count(), 1);
        });
    }
}

#[test]
fn a_released_claim_that_the_server_brings_back_is_released_again() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let (client, rival) = (stage.client().await, stage.direct().await);
        let (kept, guard) = (client.lock("kept").await.unwrap(), client.lock("l").await.unwrap());
        let backup = stage.server.store().backup();
        guard.unlock().await.unwrap();
        stage.server.restore(&backup).await.unwrap();
        assert_eq!(claims(&rival).await.len(), 2);
        drop(soon(rival.lock("l")).await.unwrap());
        kept.unlock().await.unwrap();
    });
}

#[test]
fn a_stray_claim_goes_with_its_session_although_a_rival_has_been_given_that_id() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        // A rival that can read internal keys sees the clash, and takes another id.
        let gateway = Proxy::start(&stage.server).unwrap();
        gateway.hide_internal_keys();
        let rival = builder(&network, gateway.address()).connect().await.unwrap();
        let client = stage.client().await;
        let guard = client.lock("l").await.unwrap();
        let session = client.session(queue_of("l")).await.unwrap();
        let backup = stage.server.store().backup();
        guard.unlock().await.unwrap();
        stage.proxy.calls(Method::KeepAlive).mute();
        stage.server.restore(&backup).await.unwrap();
        stage.server.split(0, Split::Idle);
        assert_eq!(rival.session(queue_of("l")).await.unwrap().id(), session.id());
        drop(soon(rival.lock("l")).await.unwrap());
        assert!(session.is_lost());
    });
}

#[test]
fn a_holder_behind_a_cut_off_leader_learns_of_its_loss_before_a_rival_acquires() {
    simulate(1, async |network| {
        let mut cluster = TestServer::builder().network(&network).start_cluster(3).await.unwrap();
        let old = cluster.leader(0).unwrap();
        // This client reaches only the old leader.
        let mut alone = builder(&network, cluster.node(old).address());
        for address in cluster.addresses() {
            alone = alone.map_leader(address, cluster.node(old).address());
        }
        let guard = alone.connect().await.unwrap().lock("l").await.unwrap();
        cluster.cut_off(old).unwrap();
        cluster.fail_over(old);
        let rival =
            builder(&network, cluster.node((old + 1) % 3).address()).connect().await.unwrap();
        let next = soon(rival.lock("l")).await.unwrap();
        assert!(guard.is_lost() && next.token() > guard.token());
    });
}

#[test]
fn a_holder_and_its_waiters_keep_their_places_through_moves_and_splits() {
    for kind in [Split::Idle, Split::Busy { replayed: 6 }] {
        simulate(1, async |network| {
            let mut cluster =
                TestServer::builder().network(&network).start_cluster(3).await.unwrap();
            let connect = async || builder(&network, cluster.address()).connect().await.unwrap();
            let (a, b) = (connect().await, connect().await);
            a.put("/earlier", "").await.unwrap();
            let guard = a.lock("l").await.unwrap();
            let waiter = wait_in_line(&b, "l", 2).await;
            cluster.move_shard(0, (cluster.leader(0).unwrap() + 1) % 3);
            sleep(seconds(1)).await;
            cluster.split(0, kind);
            sleep(seconds(60)).await;
            assert!(!waiter.is_finished());
            let first = guard.token();
            guard.unlock().await.unwrap();
            let second = acquired(waiter).await.token();
            assert_eq!([first, second, soon(a.lock("l")).await.unwrap().token()], [1, 3, 5]);
        });
    }
}

#[test]
fn a_holder_learns_that_its_entry_was_deleted_even_in_a_gap() {
    for hidden in [false, true] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, operator) = (stage.client().await, stage.direct().await);
            let guard = client.lock("l").await.unwrap();
            operator.delete_range("a", "b").await.unwrap();
            assert!(timeout(seconds(20), guard.lost()).await.is_err());
            if hidden {
                stage.proxy.open_calls(Method::GetNotifications).mute();
            }
            operator.delete(&claims(&operator).await[0].key).await.unwrap();
            if hidden {
                stage.server.store().trim_history(0);
            }
            assert_eq!(soon(guard.lost()).await.kind(), ErrorKind::LockLost);
        });
    }
}

#[test]
fn after_a_wipe_an_old_guard_leaves_the_new_holder_of_its_key_alone() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let old = stage.client().await.lock("l").await.unwrap();
        stage.proxy.freeze();
        stage.server.wipe().await.unwrap();
        sleep(millis(10)).await;
        let new = stage.direct().await.lock("l").await.unwrap();
        assert_eq!(old.token(), new.token());
        stage.proxy.thaw();
        assert_eq!(soon(old.lost()).await.kind(), ErrorKind::LockLost);
        let client = stage.client().await;
        assert!(client.try_lock("l").await.unwrap().is_none() && !new.is_lost());
    });
}

#[test]
fn after_a_restore_a_late_release_leaves_the_new_claim_with_its_key_alone() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let (client, rival) = (stage.client().await, stage.direct().await);
        for client in [&client, &rival] {
            client.session(queue_of("l")).await.unwrap();
        }
        let backup = stage.server.store().backup();
        let old = client.lock("l").await.unwrap();
        let outage = stage.proxy.new_calls(Method::ALL).refuse(Code::Unavailable);
        stage.server.restore(&backup).await.unwrap();
        sleep(millis(10)).await;
        let new = rival.lock("l").await.unwrap();
        assert_eq!(old.token(), new.token());
        drop(old);
        outage.lift();
        sleep(seconds(60)).await;
        assert!(!new.is_lost() && client.try_lock("l").await.unwrap().is_none());
    });
}

#[test]
fn a_holder_learns_that_a_restore_took_a_claim_whose_event_had_not_come() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let _keeps_the_call = client.notifications().await.unwrap();
        let session = client.session(queue_of("l")).await.unwrap();
        let backup = stage.server.store().backup();
        sleep(millis(100)).await;
        stage.proxy.open_calls(Method::GetNotifications).hold_replies();
        let guard = client.lock("l").await.unwrap();
        stage.server.restore(&backup).await.unwrap();
        stage.proxy.close_connections();
        assert_eq!(soon(guard.lost()).await.kind(), ErrorKind::LockLost);
        assert!(!session.is_lost());
    });
}

#[test]
fn a_holder_without_notifications_learns_that_its_entry_was_deleted() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, operator) = (stage.client().await, stage.direct().await);
        let guard = client.lock("l").await.unwrap();
        stage.proxy.new_calls(Method::GetNotifications).refuse(Code::Unavailable);
        stage.proxy.open_calls(Method::GetNotifications).cut(Code::Unavailable);
        operator.delete(&claims(&operator).await[0].key).await.unwrap();
        assert_eq!(timeout(seconds(6), guard.lost()).await.unwrap().kind(), ErrorKind::LockLost);
    });
}

#[test]
fn a_rival_clears_a_claim_whose_session_the_server_forgot_in_a_restart_and_no_other() {
    for (forgets, waits) in [(true, true), (true, false), (false, true)] {
        simulate(1, async |network| {
            let natural = TestServer::builder().key_order(KeyOrder::Natural);
            let mut stage = Stage::with(&network, natural).await;
            let (holder, client) = (stage.direct().await, stage.client().await);
            let guard = holder.lock("l").await.unwrap();
            let id = holder.session(queue_of("l")).await.unwrap().id();
            sleep(seconds(1)).await;
            stage.server.restart().await.unwrap();
            // The embedded server forgets nothing, so the proxy denies the session instead.
            let (keep, beats) = std::sync::mpsc::channel();
            stage.proxy.new_calls(Method::KeepAlive).screen(move |beat: SessionRequest| {
                let is_holders = beat.session_id == id && keep.send(()).is_ok();
                (is_holders && forgets).then(|| Reason::SessionNotFound.into())
            });
            let rival = tokio::spawn(async move {
                while !waits && client.try_lock("l").await.unwrap().is_none() {
                    sleep(seconds(3)).await;
                }
                client.lock("l").await.unwrap()
            });
            sleep(seconds(44)).await;
            assert!(!rival.is_finished());
            sleep(seconds(200)).await;
            assert_eq!((rival.is_finished(), guard.is_lost()), (forgets, forgets));
            assert_eq!(beats.try_iter().count(), 1);
        });
    }
}

/// On v0.17.1, which forgets both sessions, as on a server that expires one and keeps the other.
#[test]
fn a_restart_under_the_natural_order_leaves_no_lock_stuck_and_no_record_behind() {
    run(async |network| {
        let natural = TestServer::builder().key_order(KeyOrder::Natural);
        let mut stage = Stage::with(&network, natural).await;
        let dead = stage.builder().session_timeout(seconds(2)).connect().await.unwrap();
        let alive = builder(&network, stage.server.address()).session_timeout(seconds(2));
        let alive = alive.connect().await.unwrap();
        let _held = dead.lock("l").await.unwrap();
        alive.put("/alive", "").ephemeral().await.unwrap();
        sleep(millis(5)).await;
        stage.proxy.freeze();
        stage.server.restart().await.unwrap();

        let rival = stage.direct().await;
        drop(soon(rival.lock("l")).await.unwrap());
        alive.close().await;
        assert_eq!(rival.get("/alive").await.unwrap(), None);
    });
}
