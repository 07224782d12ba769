//! Writes to one shard take effect in the order in which they were sent.

use std::collections::BTreeMap;

use futures_util::future::{join_all, try_join_all};
use oxeye::{Client, ErrorKind, Key, PutResult, Reply};
use oxeye_testkit::{Method, Reason, Split, run, simulate};
use tokio::time::sleep;

use crate::common::{append, cluster, move_on, mute_assignments, value};
use crate::support::{Stage, millis};

#[test]
fn a_put_after_a_delete_stays() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let put = |value| client.put("/k", value).into_future();
        tokio::try_join!(put("1"), client.delete("/k").into_future(), put("2")).unwrap();
        assert_eq!(value(&client, "/k").await, "2");
        let range = || client.delete_range("/a", "/z").into_future();
        tokio::try_join!(put("3"), range(), put("4")).unwrap();
        assert_eq!(value(&client, "/k").await, "4");
        assert!(!tokio::try_join!(range(), client.delete("/k").into_future()).unwrap().1);
    });
}

#[test]
fn a_range_delete_hides_no_event_of_an_earlier_write() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        let range = |end| client.delete_range("a", end).into_future();
        tokio::try_join!(range("z"), range("c")).unwrap();
        client.put("after", "").await.unwrap();
        for expected in ["z", "c"] {
            let event = events.try_next().await.unwrap().unwrap();
            assert!(matches!(event, oxeye::Event::RangeDeleted { end, .. } if end == expected));
        }
    });
}

#[test]
fn a_sequence_put_sees_the_delete_before_it() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let key = append(&client, "1").await.unwrap().key;
        let delete = client.delete(&key).partition_key("q").into_future();
        let (_, again) = tokio::try_join!(delete, append(&client, "2").into_future()).unwrap();
        assert_eq!(again.key, key);
    });
}

#[test]
fn unawaited_writes_answer_as_if_each_had_been_awaited() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let (mut rng, mut model) = (fastrand::Rng::with_seed(1), BTreeMap::new());
        let (mut puts, mut deletes, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for n in 0..1500 {
            let (key, value) = (format!("/{}", rng.u8(..10)), n.to_string());
            match rng.u8(..20) {
                0 => {
                    model.retain(|own, _| !(key.as_str().."/7").contains(&String::as_str(own)));
                    ranges.push(client.delete_range(key, "/7").send().await.unwrap());
                }
                1..7 => {
                    let reply = client.delete(&key).send().await.unwrap();
                    deletes.push((model.remove(&key).is_some(), reply));
                }
                choice => {
                    let mut put = client.put(&key, &value).if_absent();
                    if choice == 19 {
                        put = put.ephemeral();
                    }
                    puts.push((!model.contains_key(&key), put.send().await.unwrap()));
                    model.entry(key).or_insert(value);
                }
            }
        }
        for (absent, reply) in puts {
            assert_eq!(
                reply.await.err().map(|e| e.kind()),
                (!absent).then_some(ErrorKind::Conflict)
            );
        }
        for (present, reply) in deletes {
            assert_eq!(reply.await.unwrap(), present);
        }
        try_join_all(ranges).await.unwrap();
        let records = client.range_scan().collect().await.unwrap();
        let stored = records.iter().map(|r| (r.key.to_string(), r.value.to_string()));
        assert_eq!(stored.collect::<BTreeMap<_, _>>(), model);
    });
}

#[test]
fn no_write_overtakes_an_ephemeral_put_that_waits_for_its_session() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::CreateSession).delay(millis(200));
        let first = client.put("/k", "first").ephemeral().into_future();
        tokio::try_join!(first, client.put("/k", "second").into_future()).unwrap();
        assert_eq!(value(&client, "/k").await, "second");
    });
}

async fn append_all(client: &Client, values: std::ops::Range<u32>) -> Vec<Reply<PutResult>> {
    let mut replies = Vec::new();
    for n in values {
        replies.push(append(client, n.to_string()).send().await.unwrap());
    }
    replies
}

#[test]
fn pipelined_sequence_puts_rise_through_a_hinted_refusal() {
    simulate(0, async |network| {
        let (mut cluster, builder) = cluster(&network, 1).await;
        let client = builder.max_batch_operations(100).connect().await.unwrap();
        mute_assignments(&cluster);
        let old = cluster.leader(0).unwrap();
        move_on(&mut cluster, 0);

        let results = try_join_all(append_all(&client, 0..5000).await).await.unwrap();
        let expected = (1..=5000).map(|n| Key::from(format!("/q-{n:020}")));
        assert!(results.into_iter().map(|put| put.key).eq(expected));
        let refused = cluster.node(old).calls(Method::WRITES).log();
        let status = refused[0].end.as_ref().unwrap().status().unwrap();
        assert!(status.reason == Some(Reason::NotLeader) && status.leader.is_some());
    });
}

#[test]
fn writes_under_load_wait_follow_and_are_rerouted_in_their_order() {
    for seed in 0..4 {
        simulate(seed, async |network| {
            let (mut cluster, builder) = cluster(&network, 1).await;
            let client = builder.random_seed(seed).max_batch_operations(5).connect().await.unwrap();
            for node in cluster.nodes() {
                node.calls(Method::WRITES).delay(millis(1 + seed));
                node.calls(Method::GetShardAssignments).delay(millis(40 * seed));
            }
            let mut replies = Vec::new();
            for round in 0..150 {
                match round {
                    20 => cluster.clear_leader(0),
                    50 => cluster.move_shard(0, 1),
                    80 => cluster.move_shard(0, 2),
                    110 => drop(cluster.split(0, Split::Idle)),
                    _ => {}
                }
                replies.extend(append_all(&client, round * 8..round * 8 + 8).await);
                sleep(millis(5)).await;
            }
            let results = join_all(replies).await;
            let unknown = check_sequence(&client, &results).await;
            assert!(unknown <= 3 * 4 * 5, "{unknown} outcomes are unknown");
            assert!(results.iter().all(|r| r.as_ref().err().is_none_or(|e| e.may_have_applied())));
            assert_ne!(results.last().unwrap().as_ref().unwrap().shard, 0);
        });
    }
}

/// Checks `/q` against the results of appending 0, 1, 2 and so on: nothing is there twice, every
/// acknowledged put is there in its order, and no plain failure is. Counts the unknown outcomes.
pub(crate) async fn check_sequence(client: &Client, results: &[oxeye::Result<PutResult>]) -> usize {
    let mut stored = BTreeMap::new();
    for record in client.range_scan().partition_key("q").prefix("/q-").collect().await.unwrap() {
        let n: usize = record.value.as_str().unwrap().parse().unwrap();
        assert_eq!(stored.insert(n, record.key), None, "put {n} was applied twice");
    }
    for (n, result) in results.iter().enumerate() {
        match result {
            Ok(put) => assert_eq!(stored.get(&n), Some(&put.key), "put {n}"),
            Err(error) => assert!(error.may_have_applied() || !stored.contains_key(&n), "{error}"),
        }
    }
    assert!(results.iter().flatten().is_sorted_by(|a, b| a.key < b.key));
    results.iter().filter(|result| result.as_ref().is_err_and(|e| e.may_have_applied())).count()
}

#[test]
fn a_write_that_waits_for_room_is_not_overtaken_however_its_reply_is_polled() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().max_pending_bytes(2000).connect().await.unwrap();
        let held = stage.proxy.calls(Method::WriteStream).hold_replies();
        let _first = client.put("/fill", vec![0; 1000]).send().await.unwrap();
        let large = client.put("/k", vec![b'1'; 1500]).into_future();
        let withdrawn = client.put("/withdrawn", "").into_future();
        let small = client.put("/k", "2").into_future();
        sleep(millis(100)).await;
        drop(withdrawn);
        held.lift();
        let small = small.await.unwrap();
        assert!(large.await.unwrap().version.id < small.version.id);
        assert_eq!([value(&client, "/k").await, value(&client, "/withdrawn").await], ["2", "-"]);
    });
}

#[test]
fn a_write_that_gives_up_waiting_for_room_holds_up_no_other() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.builder().max_pending_bytes(2000).connect().await.unwrap();
        stage.proxy.calls(Method::WriteStream).shard(0).hold_replies();
        let stuck = client.put("/fill", vec![0; 1000]).shard(0).send().await.unwrap();
        let large = client.put("/large", vec![0; 1500]).shard(1).into_future();
        let small = client.put("/small", "").shard(1).into_future();
        sleep(millis(100)).await;
        drop(large);
        small.await.unwrap();
        assert!(futures_util::FutureExt::now_or_never(stuck).is_none());
    });
}

#[test]
fn a_write_that_waits_for_the_shards_to_be_known_is_not_overtaken() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().lazy().connect().await.unwrap();
        let named = client.put("/k", "1").shard(0).into_future();
        client.put("/k", "2").await.unwrap();
        named.await.unwrap();
        assert_eq!(value(&client, "/k").await, "2");
    });
}
