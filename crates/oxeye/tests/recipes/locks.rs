//! Locks on a healthy store.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use oxeye::{ErrorKind, LockGuard, Result};
use oxeye_testkit::{KeyOrder, Method, TestServer, run, simulate};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::shared::{acquired, await_claims, claims, fill, queue_of, soon, wait_in_line};
use crate::support::{Stage, millis, seconds};

#[test]
fn waiters_are_woken_by_event_in_order_and_one_at_a_time() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 2).await;
        let mut guard = stage.client().await.lock("l").await.unwrap();
        let mut waiters = Vec::new();
        for count in 2..10 {
            waiters.push(wait_in_line(&stage.client().await, "l", count).await);
        }
        sleep(millis(100)).await;
        for waiter in waiters {
            assert!(!waiter.is_finished());
            let scans = stage.proxy.new_calls(Method::RangeScan).internal_keys(false);
            let (token, released) = (guard.token(), Instant::now());
            drop(guard);
            guard = acquired(waiter).await;
            assert!(guard.token() > token && released.elapsed() < millis(50));
            sleep(millis(1)).await;
            assert_eq!(scans.count(), 1);
        }
    });
}

/// A guard, and sixty waiters with a client each.
async fn long_queue(stage: &Stage) -> (LockGuard, Vec<JoinHandle<Result<LockGuard>>>) {
    let guard = stage.client().await.lock("l").await.unwrap();
    let mut waiters = Vec::new();
    for count in 2..62 {
        waiters.push(wait_in_line(&stage.client().await, "l", count).await);
    }
    sleep(millis(100)).await;
    (guard, waiters)
}

async fn hand_on_promptly(mut guard: LockGuard, waiters: Vec<JoinHandle<Result<LockGuard>>>) {
    for waiter in waiters {
        assert!(!waiter.is_finished());
        let (token, released) = (guard.token(), Instant::now());
        drop(guard);
        guard = acquired(waiter).await;
        assert!(guard.token() > token && released.elapsed() < millis(50));
    }
}

#[test]
fn a_waiter_far_back_hears_few_events_and_is_served_as_promptly() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (mut guard, mut waiters) = long_queue(&stage).await;
        sleep(seconds(6)).await;
        let scans = stage.proxy.new_calls(Method::RangeScan).internal_keys(false);
        sleep(seconds(20)).await;
        assert!(scans.count() <= 4 * waiters.len());

        let calls = stage.proxy.calls(Method::GetNotifications);
        let heard = || calls.log().iter().map(|call| call.responses).sum::<usize>();
        let before = heard();
        for waiter in waiters.drain(..10) {
            drop(guard);
            guard = acquired(waiter).await;
            sleep(millis(20)).await;
        }
        // Each hand-over is two batches, which would go to at least fifty clients.
        assert!(heard() - before < 400, "{}", heard() - before);
        hand_on_promptly(guard, waiters).await;
    });
}

#[test]
fn a_waiter_far_back_keeps_its_place_through_a_restart_and_muted_calls() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let (guard, waiters) = long_queue(&stage).await;
        stage.server.restart().await.unwrap();
        sleep(seconds(1)).await;
        stage.proxy.open_calls(Method::GetNotifications).mute();
        sleep(seconds(2)).await;
        drop(guard);
        let mut token = 0;
        for waiter in waiters {
            let guard = acquired(waiter).await;
            assert!(std::mem::replace(&mut token, guard.token()) < token && token < 124);
        }
    });
}

#[test]
fn a_waiter_far_back_notices_when_one_write_clears_its_way() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (_guard, mut waiters) = long_queue(&stage).await;
        let client = stage.direct().await;
        let claims = claims(&client).await;
        client.delete_range(&claims[0].key, &claims[50].key).await.unwrap();
        let (cleared, mut waiters) = (Instant::now(), waiters.split_off(49));
        let guard = acquired(waiters.remove(0)).await;
        assert!(cleared.elapsed() < millis(5100));
        // It holds with a subscription.
        client.delete(&claims[50].key).partition_key(queue_of("l")).await.unwrap();
        let deleted = Instant::now();
        guard.lost().await;
        assert!(deleted.elapsed() < millis(50));
        let guard = acquired(waiters.remove(0)).await;
        sleep(seconds(5)).await;
        hand_on_promptly(guard, waiters).await;
    });
}

#[test]
fn a_client_that_waits_far_back_can_try_the_lock_and_gets_an_error_in_an_outage() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (_queue, client) = (long_queue(&stage).await, stage.client().await);
        let _waiter = wait_in_line(&client, "l", 62).await;
        sleep(seconds(1)).await;
        assert!(soon(client.try_lock("l")).await.unwrap().is_none());
        sleep(seconds(1)).await;
        stage.proxy.new_calls(Method::GetNotifications).refuse(oxeye_testkit::Code::Unavailable);
        assert_eq!(soon(client.try_lock("l")).await.unwrap_err().kind(), ErrorKind::Timeout);
    });
}

#[test]
fn fifty_tasks_of_one_client_hold_a_lock_one_at_a_time() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, tokens) = (stage.client().await, Arc::new(Mutex::new(Vec::new())));
        let tasks = (0..50).map(|_| {
            let (client, tokens) = (client.clone(), tokens.clone());
            tokio::spawn(async move {
                let guard = client.lock("l").await.unwrap();
                tokens.lock().unwrap().push(guard.token());
                sleep(millis(2)).await;
                assert_eq!(tokens.lock().unwrap().last(), Some(&guard.token()));
            })
        });
        soon(join_all(tasks)).await.into_iter().for_each(Result::unwrap);
        assert!(tokens.lock().unwrap().is_sorted_by(|a, b| a < b));
        stage.proxy.open_calls(Method::GetNotifications).wait_for(0).await;
    });
}

#[test]
fn a_waiter_looks_past_many_who_gave_up() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let guard = client.lock("l").await.unwrap();
        for _ in 0..20 {
            assert!(client.try_lock("l").await.unwrap().is_none());
        }
        let left = client.list().prefix("/oxeye/").collect().await.unwrap();
        assert!(left.len() <= 5, "{left:?}");
        guard.unlock().await.unwrap();
        assert!(client.try_lock("l").await.unwrap().is_some());
    });
}

#[test]
fn a_lock_can_be_tried_right_after_its_guard_is_dropped() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut last = 0;
        for _ in 0..20 {
            let token = client.try_lock("l").await.unwrap().unwrap().token();
            assert!(token > std::mem::replace(&mut last, token));
        }
    });
}

#[test]
fn a_timeout_gives_up_the_place_and_names_an_outage() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let (holder, client) = (stage.client().await, stage.client().await);
        let guard = holder.lock("l").await.unwrap();
        for limit in [seconds(0), seconds(100)] {
            let start = Instant::now();
            let error = client.lock("l").timeout(limit).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Timeout && error.cause().is_none(), "{error}");
            assert_eq!(start.elapsed().as_secs(), limit.as_secs());
            await_claims(&client, 1).await;
        }
        guard.unlock().await.unwrap();
        drop(client.lock("l").timeout(seconds(0)).await.unwrap());

        stage.server.kill();
        assert!(client.lock("l").timeout(seconds(100)).await.unwrap_err().cause().is_some());
        assert!(client.try_lock("l").await.is_err());
        let waiter = tokio::spawn(client.lock("l").into_future());
        sleep(seconds(100)).await;
        stage.server.restart().await.unwrap();
        assert!(!acquired(waiter).await.is_lost());
    });
}

#[test]
fn any_string_is_a_name_of_its_own_and_a_closed_client_leaves_no_claim() {
    let (long, longer) = ("é/".repeat(20_000), "é/".repeat(20_001));
    let names = [
        "",
        "a",
        "A",
        "a/",
        "a//",
        "/",
        "a/entry",
        "a-1",
        "a-1-2",
        "a-",
        "a!",
        "a%2F",
        "%",
        "\0",
        " ",
        "__oxia/term",
        "a/entry-00000000000000000001",
        "😀",
        &long,
        &longer,
    ];
    for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
        run(async |network| {
            let stage = Stage::with(&network, TestServer::builder().key_order(order)).await;
            let (client, rival) = (stage.client().await, stage.client().await);
            let mut guards = Vec::new();
            for name in names {
                guards.push(client.try_lock(name).await.unwrap().unwrap());
            }
            for name in names {
                assert!(rival.try_lock(name).await.unwrap().is_none());
            }
            assert!(guards.iter().all(|guard| guard.token() == 1));
            client.close().await;
            assert_eq!(guards[0].lost().await.kind(), ErrorKind::Closed);
            assert_eq!(claims(&rival).await, []);
        });
    }
}

#[test]
fn tokens_rise_when_everybody_has_left_and_across_a_restart() {
    run(async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let mut last = 0;
        for round in 0..4 {
            let client = stage.client().await;
            let guard = client.lock("l").await.unwrap();
            assert!(guard.token() > std::mem::replace(&mut last, guard.token()));
            client.close().await;
            if round == 1 {
                stage.server.stop().await.unwrap();
                stage.server.restart().await.unwrap();
            }
        }
    });
}

#[test]
fn a_guard_keeps_its_client_alive_and_closing_ends_a_wait() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let guard = stage.client().await.lock("l").await.unwrap();
        let rival = stage.client().await;
        let waiter = wait_in_line(&rival, "l", 2).await;
        rival.close().await;
        assert_eq!(waiter.await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
        assert!(!guard.is_lost());
        drop(guard);
        stage.proxy.wait_for_connections(0).await;
        assert_eq!(claims(&stage.direct().await).await, []);
    });
}

#[test]
fn a_client_that_follows_the_documented_layout_shares_the_lock() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, other) = (stage.client().await, stage.client().await);
        let append =
            |value: &str| other.put(queue_of("a%20b"), value).partition_key(queue_of("a%20b"));
        let claim = append(&"7".repeat(32)).sequence([1]).ephemeral().await.unwrap();
        append("").sequence([1]).await.unwrap();
        assert!(client.try_lock("a b").await.unwrap().is_none());
        let waiter = wait_in_line(&client, "a b", 2).await;
        other.put(claim.key, "").partition_key(queue_of("a%20b")).ephemeral().await.unwrap();
        assert_eq!(acquired(waiter).await.token(), 5);
    });
}

#[test]
fn scans_that_nobody_reads_do_not_cost_a_lock() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        fill(&client, "/large/", 50, &vec![7; 1 << 20]).await;
        let (guard, mirror) =
            (client.lock("l").await.unwrap(), client.mirror("/m/").await.unwrap());
        let scans = join_all((0..4).map(|_| client.range_scan().into_future())).await;
        sleep(seconds(60)).await;
        assert_eq!(stage.proxy.open_calls(Method::RangeScan).count(), 4);
        client.put("/m/a", "1").await.unwrap();
        soon(mirror.wait_until(|now| now.len() == 1)).await.unwrap();
        guard.unlock().await.unwrap();
        drop(scans);
    });
}

#[test]
fn a_lock_survives_thousands_of_dropped_scans_and_a_calming_goaway() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let (guard, mirror) =
            (client.lock("l").await.unwrap(), client.mirror("/m/").await.unwrap());
        for round in 0..50 {
            let mut scans: Vec<_> = (0..100).map(|_| client.range_scan().into_future()).collect();
            drop(futures_util::future::select_all(&mut scans).await);
            drop(scans);
            client.put(format!("/m/{round}"), "").repeatable().await.unwrap();
            if round % 10 == 0 {
                stage.proxy.go_away_abruptly();
            }
            sleep(seconds(1)).await;
        }
        soon(mirror.wait_until(|now| now.len() == 50)).await.unwrap();
        assert!(stage.proxy.accepted_connections() > 5);
        guard.unlock().await.unwrap();
    });
}

#[test]
fn the_time_left_runs_down_in_an_outage_to_the_moment_of_the_loss() {
    oxeye_testkit::simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let guard = stage.client().await.lock("l").await.unwrap();
        tokio::time::sleep(seconds(60)).await;
        stage.proxy.freeze();
        let (left, start) = (guard.time_left(), tokio::time::Instant::now());
        assert!((seconds(12)..seconds(15)).contains(&left), "{left:?}");
        guard.lost().await;
        assert_eq!((start.elapsed().as_secs(), guard.time_left()), (left.as_secs(), seconds(0)));
    });
}
