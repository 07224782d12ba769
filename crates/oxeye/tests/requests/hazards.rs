//! A write that some servers get wrong is refused there, and where the server cannot be told.

use futures_util::future::join_all;
use oxeye::{Client, ErrorKind, KeyOrder, Result};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::{ReadRequest, WriteRequest};
use oxeye_testkit::{Code, Method, Reason, Status, run, simulate};
use tokio::time::sleep;

use crate::common::{ORDERS, append, cluster, fails, pose_as_oxia, stage_in, value};
use crate::support::{Stage, builder, seconds};

const UNSUPPORTED: ErrorKind = ErrorKind::Unsupported;

async fn write_what_is_not_utf8(client: &Client) -> [Result<()>; 8] {
    let odd = b"k\xfe";
    [
        client.put(odd, "").await.map(drop),
        client.put("k", "").partition_key(odd).await.map(drop),
        client.put("k", "").index(odd, "s").await.map(drop),
        client.put("k", "").index("i", odd).await.map(drop),
        client.delete(odd).await.map(drop),
        client.delete("k").partition_key(odd).await.map(drop),
        client.delete_range(odd, "z").await,
        client.delete_range("k", b"k\xff").await,
    ]
}

#[test]
fn what_is_not_utf8_reaches_only_a_server_that_is_known_to_be_past_v0_16() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let writes = stage.proxy.calls(Method::WRITES).record::<WriteRequest>();
        let old = Status::from(Reason::SessionNotFound).legacy();
        for answer in [old, Code::NotFound.into(), Code::PermissionDenied.into()] {
            let fault = stage.proxy.calls(Method::KeepAlive).refuse(answer);
            let client = stage.client().await;
            for result in write_what_is_not_utf8(&client).await {
                fails(result, UNSUPPORTED, "not UTF-8");
            }
            assert!(writes.take().is_empty());

            let keys: [&[u8]; 3] = ["é".as_bytes(), b"\xe9", b"z"];
            let puts = join_all(keys.map(|key| client.put(key, b"\xff").into_future())).await;
            assert!(puts.iter().map(Result::is_ok).eq([true, false, true]), "{puts:?}");
            writes.take();
            fault.lift();
        }
        let client = stage.client().await;
        write_what_is_not_utf8(&client).await.into_iter().for_each(Result::unwrap);
    });
}

#[test]
fn an_old_follower_is_spared_what_is_not_utf8_too() {
    simulate(0, async |network| {
        let (cluster, client) = cluster(&network, 1).await;
        let follower = cluster.node((cluster.leader(0).unwrap() + 1) % 3);
        follower.calls(Method::KeepAlive).refuse(Status::from(Reason::NotLeader).legacy());
        fails(client.connect().await.unwrap().put(b"\xfe", "").await, UNSUPPORTED, "not UTF-8");
    });
}

#[test]
fn a_server_that_is_replaced_is_asked_again() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put(b"\xfe", "").await.unwrap();
        stage.proxy.calls(Method::KeepAlive).refuse(Status::from(Reason::SessionNotFound).legacy());
        stage.proxy.close_connections();
        client.put("reconnected", "").repeatable().await.unwrap();
        fails(client.put(b"\xfe", "").await, UNSUPPORTED, "not UTF-8");
    });
}

#[test]
fn ordinary_writes_ask_the_server_nothing() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let reads = stage.proxy.calls(Method::Read).record::<ReadRequest>();
        client.put("é", b"\xff").index("i", "a/b").await.unwrap();
        client.put("/worker", "").partition_key("p").ephemeral().await.unwrap();
        client.delete_range("a", "é").await.unwrap();
        assert_eq!(stage.proxy.calls([Method::List, Method::KeepAlive, Method::Write]).count(), 0);
        let mut gets = reads.take().into_iter().flat_map(|read| read.gets);
        assert!(
            gets.all(|get| get.key.starts_with(b"__oxia/session/") || get.key == "__oxia/term")
        );
    });
}

#[test]
fn an_ephemeral_record_goes_with_a_client_that_crashes_or_is_refused() {
    run(async |network| {
        for order in ORDERS {
            let stage = stage_in(&network, 1, order).await;
            let client = stage.builder().session_timeout(seconds(2)).connect().await.unwrap();
            let mut stored = 0;
            for first in (0..=0x7F).map(char::from).chain(['é']) {
                match client.put(format!("{first}orker-1"), "").ephemeral().await {
                    Ok(_) => stored += 1,
                    refused => drop(fails(refused, UNSUPPORTED, "natural key order")),
                }
            }
            let refusals = [0, if order == KeyOrder::Natural { 26 + 26 + 10 + 5 } else { 0 }];
            assert!(refusals.contains(&(129 - stored)), "{stored}");

            let observer = stage.direct().await;
            let mut events = observer.notifications().await.unwrap();
            stage.proxy.freeze();
            events.try_next().await.unwrap();
            assert_eq!(observer.list().collect().await.unwrap(), [""; 0]);
        }
    });
}

#[test]
fn an_ephemeral_record_that_oxia_would_keep_is_refused() {
    simulate(0, async |network| {
        let stage = stage_in(&network, 1, KeyOrder::Natural).await;
        let ours = builder(&network, stage.server.address()).connect().await.unwrap();
        ours.put("worker-1", "").ephemeral().await.unwrap();

        pose_as_oxia(&stage.proxy);
        let client = stage.client().await;
        fails(client.put("worker-2", "").ephemeral().await, UNSUPPORTED, "start it with `/`");
        let session = client.session("").await.unwrap();
        fails(client.put("_2", "").ephemeral_in(&session).await, UNSUPPORTED, "natural key order");
        let numbered = client.put("q", "").partition_key("q").sequence([1]).ephemeral();
        fails(numbered.await, UNSUPPORTED, "natural key order");
        client.put("/worker-2", "").ephemeral().await.unwrap();
        client.put("worker-2", "").await.unwrap();
    });
}

#[test]
fn where_the_key_order_is_unknown_an_ephemeral_record_at_risk_is_refused() {
    simulate(0, async |network| {
        let stage = stage_in(&network, 1, KeyOrder::Natural).await;
        let hidden = stage.proxy.hide_internal_keys();
        let client = stage.client().await;
        let put = || client.put("worker-1", "").ephemeral();
        fails(put().await, UNSUPPORTED, "natural key order");
        let asked = stage.proxy.calls(Method::READS).count();
        fails(put().await, UNSUPPORTED, "natural key order");
        assert_eq!(stage.proxy.calls(Method::READS).count(), asked);
        hidden.lift();
        sleep(seconds(5)).await;
        put().await.unwrap();

        let stage = stage_in(&network, 1, KeyOrder::Hierarchical).await;
        stage.proxy.deny_internal_keys();
        let told = stage.builder().key_order(KeyOrder::Hierarchical).connect().await.unwrap();
        told.put("worker-1", "").ephemeral().await.unwrap();
    });
}

#[test]
fn an_ephemeral_record_is_indexed_only_where_its_entries_go_or_can_be_stamped() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        append(&stage.direct().await, "").index("i", "s").ephemeral().await.unwrap();
        pose_as_oxia(&stage.proxy);
        let client = stage.client().await;
        fails(append(&client, "").index("i", "s").ephemeral().await, UNSUPPORTED, "sequence put");
        // This server takes no stamp, and the write beside the refused one does not suffer.
        let indexed = client.put("/a", "").index("i", "s").ephemeral();
        let (indexed, plain) = tokio::join!(indexed, client.put("/b", ""));
        fails(indexed, UNSUPPORTED, "index entries of an ephemeral record");
        plain.unwrap();
    });
}

#[test]
fn a_key_with_0xff_reads_back_as_it_was_written_or_is_refused() {
    run(async |network| {
        for order in ORDERS {
            let stage = stage_in(&network, 1, order).await;
            pose_as_oxia(&stage.proxy);
            let client = stage.client().await;
            client.put(b"a\xff", "").await.unwrap();
            let puts =
                [client.put(b"b/\xff", "").await, client.put("c", "").index("i", b"\xff").await];
            let keys = client.list().collect().await.unwrap();
            if order == KeyOrder::Natural {
                assert_eq!(keys, [&b"a\xff"[..], b"b/\xff", b"c"]);
                assert_eq!(client.get(b"\xff").index("i").await.unwrap().unwrap().key, "c");
            } else {
                puts.into_iter().for_each(|put| drop(fails(put, UNSUPPORTED, "0xFF")));
                assert_eq!(keys, [b"a\xff"]);
            }
        }
    });
}

#[test]
fn writes_keep_their_order_behind_one_that_waits_for_an_answer_about_the_server() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let held = stage.proxy.calls(Method::KeepAlive).hold_replies();
        let first = client.put("k", "1").index("i", b"\xfe").send().await.unwrap();
        let second = client.put("k", "2").send().await.unwrap();
        sleep(seconds(1)).await;
        held.lift();
        tokio::try_join!(first, second).unwrap();
        assert_eq!(value(&client, "k").await, "2");
    });
}

#[test]
fn stored_notifications_are_scanned_only_on_oxeyes_server() {
    simulate(0, async |network| {
        for (order, shards) in ORDERS.into_iter().flat_map(|order| [(order, 1), (order, 3)]) {
            let stage = stage_in(&network, shards, order).await;
            let client = stage.client().await;
            client.put("/a", "v").index("i", "s").await.unwrap();
            let scan = || client.range_scan().include_internal_keys();
            let batches = || scan().prefix("__oxia/notifications/");
            assert_eq!(batches().collect().await.unwrap().len(), 1);

            pose_as_oxia(&stage.proxy);
            let scans = stage.proxy.new_calls(Method::RangeScan);
            for scan in [scan(), batches(), scan().prefix("__oxia/"), scan().range("/", "")] {
                fails(scan.collect().await, ErrorKind::InvalidArgument, "can crash Oxia");
            }
            assert_eq!(scans.count(), 0);
            assert_eq!(scan().prefix("__oxia/idx").collect().await.unwrap().len(), 1);
            let list = client.list().include_internal_keys().prefix("__oxia/notifications/");
            assert_eq!(list.collect().await.unwrap().len(), 1);
        }
    });
}
