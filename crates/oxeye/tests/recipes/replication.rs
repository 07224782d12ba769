//! Queues, updates and locks in the child of an idle split, whose first offsets Oxia does not replicate.

use std::pin::pin;
use std::time::Duration;

use oxeye::{Client, ErrorKind, Value};
use oxeye_proto::messages::NotificationBatch;
use oxeye_testkit::internal::{CallsExt, RealCluster};
use oxeye_testkit::{Code, Method, Network, Proxy, Split, simulate};

use crate::queues::drain;
use crate::shared::{queue_of, soon};
use crate::support::{Stage, builder};

/// More than one round of empty writes.
const INHERITED: i64 = 5000;

/// Two shards, whose parent had used this many offsets.
async fn children(network: &Network, offsets: i64) -> Stage {
    let stage = Stage::start(network, 1).await;
    split_after(&stage, offsets);
    stage
}

/// Uses this many more offsets of the one shard, and splits it while it is idle.
fn split_after(stage: &Stage, offsets: i64) {
    for _ in 0..offsets {
        stage.server.store().append_control_entry(0);
    }
    stage.server.split(0, Split::Idle);
}

/// The offset of the last write to the one shard that has records.
async fn last_offset(client: &Client) -> i64 {
    let shard = client.range_scan().prefix("/").collect().await.unwrap()[0].shard;
    let record = client.get("__oxia/commit-offset").shard(shard).await.unwrap().unwrap();
    record.value.to_string().parse().unwrap()
}

#[test]
fn a_push_and_an_update_each_land_past_the_parents_last_offset() {
    for is_push in [true, false] {
        simulate(1, async |network| {
            let stage = children(&network, INHERITED).await;
            let client = stage.client().await;
            match is_push {
                true => drop(client.queue("q").push("job").await.unwrap()),
                false => drop(client.counter("/n").add(1).await.unwrap()),
            }
            let offset = last_offset(&client).await;
            assert!((INHERITED..INHERITED + 20).contains(&offset), "{offset}");
        });
    }
}

#[test]
fn a_job_from_before_the_split_is_held_only_past_the_parents_last_offset() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.queue("q").push("job").await.unwrap();
        split_after(&stage, INHERITED);
        let _job = soon(client.queue("q").take()).await.unwrap();
        assert!(last_offset(&client).await > INHERITED);
    });
}

#[test]
fn a_child_that_is_over_a_million_offsets_behind_is_refused() {
    simulate(1, async |network| {
        let stage = children(&network, 0).await;
        let stuck = |batch| vec![NotificationBatch { offset: 1_000_001, ..batch }];
        stage.proxy.new_calls(Method::GetNotifications).rewrite(stuck);
        let client = stage.client().await;
        for error in [
            client.queue("q").push("job").await.unwrap_err(),
            client.counter("/n").add(1).await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(!error.may_have_applied() && error.to_string().contains("oxeye copy"));
        }
        assert!(client.list().prefix("/").collect().await.unwrap().is_empty());
    });
}

#[test]
fn a_dead_letter_is_discarded_only_past_the_parents_last_offset() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let queue = stage.client().await.queue("q").max_attempts(1);
        for job in ["first", "second"] {
            queue.push(job).await.unwrap();
            soon(queue.take()).await.unwrap().give_back(Duration::ZERO).await.unwrap();
        }
        let letters = queue.dead_letters(2).await.unwrap();
        split_after(&stage, INHERITED);
        let client = stage.client().await;
        assert!(client.queue("q").discard(&letters[0]).await.unwrap());
        assert!(last_offset(&client).await > INHERITED);
    });
}

#[test]
fn a_push_that_is_no_longer_polled_holds_up_no_other() {
    simulate(1, async |network| {
        let stage = children(&network, INHERITED).await;
        let client = stage.client().await;
        let queue = client.queue("q");
        let mut parked = pin!(queue.push("parked"));
        assert!(futures_util::poll!(&mut parked).is_pending());
        soon(queue.push("job")).await.unwrap();
        assert!(last_offset(&client).await >= INHERITED);
    });
}

#[test]
fn a_notification_call_that_was_denied_is_made_again_a_minute_later() {
    simulate(1, async |network| {
        let stage = children(&network, INHERITED).await;
        let client = stage.client().await;
        let denial = stage.proxy.new_calls(Method::GetNotifications).refuse(Code::PermissionDenied);
        client.counter("/n").add(1).await.unwrap();
        assert!(last_offset(&client).await < INHERITED);
        denial.lift();
        tokio::time::sleep(Duration::from_secs(60)).await;
        client.counter("/n").add(1).await.unwrap();
        assert!(last_offset(&client).await >= INHERITED);
    });
}

#[test]
fn a_fenced_write_is_refused_if_its_lock_goes_while_it_waits() {
    simulate(1, async |network| {
        let stage = children(&network, INHERITED).await;
        let client = stage.client().await;
        let guard = client.lock("l").await.unwrap();
        let slow = stage.proxy.new_calls(Method::GetNotifications).delay(Duration::from_secs(1));
        let release = async {
            slow.fired().await;
            guard.close().await.unwrap();
        };
        let (late, ()) = tokio::join!(guard.put("/late", ""), release);
        assert_eq!(late.unwrap_err().kind(), ErrorKind::LockLost);
        assert_eq!(client.get("/late").await.unwrap(), None);
    });
}

#[test]
fn a_rival_is_not_given_a_dead_holders_session_id() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let _dead = stage.client().await.lock("l").await.unwrap();
        stage.proxy.freeze();
        stage.server.split(0, Split::Idle);
        // Without internal keys it cannot see that an id is in use, and would keep the claim alive.
        let gateway = Proxy::start(&stage.server).unwrap();
        gateway.hide_internal_keys();
        let rival = builder(&network, gateway.address()).connect().await.unwrap();
        drop(soon(rival.lock("l")).await.unwrap());
    });
}

#[test]
fn a_restore_that_undoes_the_empty_writes_is_noticed_with_the_next_session() {
    simulate(1, async |network| {
        let mut stage = children(&network, 100).await;
        let (backup, client) = (stage.server.store().backup(), stage.client().await);
        let guard = client.lock("l").await.unwrap();
        let session = client.session(queue_of("l")).await.unwrap();
        stage.server.restore(&backup).await.unwrap();
        soon(session.lost()).await;
        drop(guard);
        let _guard = soon(client.lock("l")).await.unwrap();
        assert!(client.session(queue_of("l")).await.unwrap().id() >= 100);
    });
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn pushes_adds_and_tokens_after_an_idle_split_survive_a_killed_leader() {
    let mut cluster = RealCluster::builder().shards(1).start().await.unwrap();
    let client = Client::connect(cluster.addresses().join(",")).await.unwrap();
    for _ in 0..200 {
        client.put("/filler", "").await.unwrap();
    }
    cluster.split(client.shards()[0].id).await.unwrap();

    let guard = soon(client.lock("l")).await.unwrap();
    let jobs: Vec<_> = (0..10).map(|number| Value::from(number.to_string())).collect();
    for job in &jobs {
        soon(client.queue("q").push(job.clone())).await.unwrap();
        soon(client.counter("/n").add(1)).await.unwrap();
    }
    for shard in client.shards() {
        let leader = cluster.leader(shard.id).await.unwrap();
        cluster.kill(leader);
        soon(client.get("/filler").shard(shard.id)).await.unwrap();
        cluster.restart(leader).await.unwrap();
    }
    assert_eq!(drain(&client.queue("q")).await, jobs);
    assert_eq!(soon(client.counter("/n").get()).await.unwrap(), 10);
    let token = guard.token();
    drop(guard);
    assert!(soon(client.lock("l")).await.unwrap().token() > token);
}
