//! A read of several shards is whole or fails, and holds little in memory.

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use oxeye::{Client, ErrorKind, Key, KeyOrder};
use oxeye_testkit::internal::proto::messages::{
    ListResponse, PutRequest, ReadRequest, ReadResponse, WriteRequest,
};
use oxeye_testkit::internal::{CallsExt, RawClient};
use oxeye_testkit::{Code, Cut, End, Method, Protocol, Split, TestServer, run, simulate};
use tokio::time::{sleep, timeout};

use crate::common::{cluster, fails, move_on, pose_as_oxia};
use crate::support::{Stage, seconds};

/// Stores `count` records of `size` bytes, in the index `i` too, and returns their sorted keys.
async fn fill(client: &Client, count: usize, size: usize) -> Vec<Key> {
    let keys: Vec<_> = (0..count).map(|n| Key::from(format!("k{n:05}"))).collect();
    let puts = keys.iter().map(|key| client.put(key, vec![0; size]).index("i", key).into_future());
    try_join_all(puts).await.unwrap();
    keys
}

#[test]
fn failing_shards_give_one_error_and_the_others_are_cancelled() {
    run(async |network| {
        let stage = Stage::start(&network, 4).await;
        let client = stage.client().await;
        fill(&client, 40, 1).await;
        client.key_order().await.unwrap();
        let reads = |shard| stage.proxy.calls(Method::READS).shard(shard);
        for shard in [1, 3] {
            reads(shard).refuse(Code::DataLoss);
        }
        reads(2).mute();
        let floor = client.get("z").floor().await.map(drop);
        for result in [floor, client.range_scan().await.map(drop)] {
            let error = fails(result, ErrorKind::Server, "DataLoss");
            assert!(matches!(error.shard(), Some(1 | 3)) && error.address().is_some(), "{error}");
        }
        let open = stage.proxy.open_calls(Method::READS);
        timeout(seconds(15), open.wait_for(0)).await.expect("the calls are cancelled");
    });
}

#[test]
fn a_scan_that_is_cut_goes_on_with_each_row_once() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let keys = fill(&client, 1200, 1).await;
        client.key_order().await.unwrap();
        for (rows, cut) in [(0, Cut::Reset), (500, Cut::NoStatus), (500, Code::Unavailable.into())]
        {
            let cut = |method| {
                let calls = stage.proxy.new_calls(method).shard(1).times(1);
                calls.cut_after_rows(rows, cut.clone())
            };
            let faults = [cut(Method::RangeScan), cut(Method::List)];
            let records = client.range_scan().collect().await.unwrap();
            assert!(records.iter().map(|record| &record.key).eq(&keys));
            assert!(client.list().collect().await.unwrap() == keys);
            assert!(faults.iter().all(|fault| fault.count() == 1));
        }
        let fault = stage.proxy.new_calls(Method::List).times(2).cut_after_rows(300, Cut::Reset);
        assert!(client.list().index("i").collect().await.unwrap() == keys);
        assert_eq!(fault.count(), 2);
    });
}

#[test]
fn a_scan_that_cannot_go_on_ends_with_an_error() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let keys = fill(&client, 100, 1).await;
        client.key_order().await.unwrap();
        for (rows, cut, kind) in [
            (0, Cut::NoStatus, ErrorKind::Timeout),
            (1, Cut::NoStatus, ErrorKind::Unavailable),
            (20, Code::DataLoss.into(), ErrorKind::Server),
        ] {
            let fault = stage.proxy.new_calls(Method::List).shard(1).cut_after_rows(rows, cut);
            let mut seen = Vec::new();
            let scan = async {
                let mut rows = client.list().await?;
                while let Some(key) = rows.try_next().await? {
                    seen.push(key);
                }
                Ok(())
            };
            fails(scan.await, kind, "shard 1");
            assert!(keys.starts_with(&seen));
            fault.lift();
        }
    });
}

#[test]
fn an_unread_scan_holds_the_server_back_and_dropping_it_cancels_every_shard() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        fill(&stage.direct().await, 100, 512 << 10).await;
        let client = stage.client().await;
        let mut rows = client.range_scan().await.unwrap();
        for _ in 0..10 {
            rows.try_next().await.unwrap().unwrap();
        }
        sleep(seconds(1)).await;
        assert_eq!(stage.proxy.open_calls(Method::RangeScan).count(), 2);
        client.put("other", "requests flow").await.unwrap();

        drop(rows);
        stage.proxy.open_calls(Method::RangeScan).wait_for(0).await;
        for call in stage.proxy.calls(Method::RangeScan).log() {
            assert!(call.end == Some(End::Cancelled) && call.responses <= 7, "{call:?}");
        }
    });
}

#[test]
fn an_index_scan_fetches_few_large_records_at_a_time() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        fill(&stage.direct().await, 40, 512 << 10).await;
        let reads = stage.proxy.calls(Method::Read).record::<ReadRequest>();
        let client = stage.client().await;
        assert_eq!(client.range_scan().index("i").collect().await.unwrap().len(), 40);
        for read in reads.take() {
            let records = read.gets.iter().filter(|get| !get.key.starts_with(b"__oxia/"));
            assert!(records.count() <= 8);
        }
    });
}

#[test]
fn a_scan_follows_a_new_leader_and_reads_that_meet_a_split_start_again() {
    simulate(0, async |network| {
        let (mut cluster, builder) = cluster(&network, 1).await;
        let client = builder.key_order(KeyOrder::Hierarchical).connect().await.unwrap();
        let keys = fill(&client, 50, 1).await;
        for split in [false, true] {
            let silence = cluster.node(cluster.leader(0).unwrap()).calls(Method::READS).mute();
            let change = async {
                silence.wait_for(2).await;
                if split {
                    cluster.split(0, Split::Idle);
                    silence.lift();
                } else {
                    move_on(&mut cluster, 0);
                }
            };
            let (list, floor, ()) =
                tokio::join!(client.list().collect(), client.get("z").floor(), change);
            assert_eq!(list.unwrap(), keys);
            assert_eq!(floor.unwrap().unwrap().key, keys[49]);
        }
        fails(client.get("k").shard(0).await, ErrorKind::ShardNotFound, "shard 0");
    });
}

#[test]
fn where_the_order_cannot_be_probed_the_error_says_how_to_state_it() {
    run(async |network| {
        let natural = TestServer::builder().shards(3).key_order(oxeye_testkit::KeyOrder::Natural);
        let stage = Stage::with(&network, natural.protocol(Protocol::V0_17_1)).await;
        stage.proxy.deny_internal_keys();
        let client = stage.client().await;
        for key in ["b", "a/b/c", "a/z"] {
            client.put(key, "").await.unwrap();
        }
        fails(client.list().await, ErrorKind::PermissionDenied, "ClientBuilder::key_order");
        let told = stage.builder().key_order(KeyOrder::Natural).connect().await.unwrap();
        assert_eq!(told.list().collect().await.unwrap(), ["a/b/c", "a/z", "b"]);
    });
}

/// A server with these keys from another client, which reads 0xFF back as `/`, as Oxia does.
async fn garbling(network: &oxeye_testkit::Network, keys: &[&[u8]]) -> Stage {
    let stage = Stage::start(network, 1).await;
    let put = |key: &&[u8]| PutRequest { key: key.to_vec().into(), ..PutRequest::default() };
    let puts = keys.iter().map(put).collect();
    let other = RawClient::connect(network, stage.server.address()).await.unwrap();
    other.write(&WriteRequest { shard: Some(0), puts, ..WriteRequest::default() }).await.unwrap();
    fn garble(key: &mut bytes::Bytes) {
        *key = key.iter().map(|&byte| if byte == 0xFF { b'/' } else { byte }).collect();
    }
    stage.proxy.calls(Method::List).rewrite(|mut reply: ListResponse| {
        reply.keys.iter_mut().for_each(garble);
        vec![reply]
    });
    stage.proxy.calls(Method::Read).rewrite(|mut reply: ReadResponse| {
        reply.gets.iter_mut().flat_map(|get| &mut get.key).for_each(garble);
        vec![reply]
    });
    pose_as_oxia(&stage.proxy);
    stage
}

#[test]
fn a_key_that_oxia_garbles_is_reported_after_all_other_rows_even_if_the_scan_is_cut_there() {
    run(async |network| {
        let keys: [&[u8]; 7] = [b"a/a", b"a/b\xff", b"a/c", b"b/a", b"b/\xffb", b"b/a/a", b"c/a/a"];
        let stage = garbling(&network, &keys).await;
        let client = stage.client().await;
        client.key_order().await.unwrap();
        for (prefix, rows, whole) in [("", 2, 5), ("", 5, 5), ("", 6, 5), ("a/", 2, 2)] {
            let cut = stage.proxy.new_calls(Method::List).times(1).cut_after_rows(rows, Cut::Reset);
            let mut keys: Vec<_> = client.list().prefix(prefix).await.unwrap().collect().await;
            fails(keys.pop().unwrap(), ErrorKind::Server, r#"the key "a/b\xff" reaches it"#);
            let keys: Vec<_> = keys.into_iter().map(Result::unwrap).collect();
            assert_eq!(keys, ["a/a", "a/c", "b/a", "b/a/a", "c/a/a"][..whole]);
            assert_eq!(cut.count(), 1);
        }
        assert!(client.delete(b"a/b\xff").shard(0).await.unwrap());
        assert_eq!(client.list().prefix("a/").collect().await.unwrap(), ["a/a", "a/c"]);
    });
}

#[test]
fn a_nearest_get_that_finds_a_garbled_key_says_so() {
    run(async |network| {
        let stage = garbling(&network, &[b"a/a", b"a/b\xff", b"b/a/a"]).await;
        let client = stage.client().await;
        for get in [client.get("a/a").higher(), client.get("b/a/a").lower().shard(0)] {
            fails(get.await, ErrorKind::Server, r#"the key "a/b\xff" reaches it"#);
        }
        assert_eq!(client.get("c/a/a").floor().await.unwrap().unwrap().key, "b/a/a");
    });
}

#[test]
fn a_stated_key_order_is_checked_where_it_can_be_probed() {
    run(async |network| {
        let natural = TestServer::builder().key_order(oxeye_testkit::KeyOrder::Natural);
        let stage = Stage::with(&network, natural.protocol(Protocol::V0_17_1)).await;
        let misled = stage.builder().key_order(KeyOrder::Hierarchical).connect().await.unwrap();
        fails(misled.list().prefix("/").await, ErrorKind::InvalidConfig, "it is Natural");
    });
}

#[test]
fn keys_that_differ_only_in_0xff_and_slashes_all_come_from_our_server() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let keys: [&[u8]; 4] = [b"a/\xffb", b"a\xff/b", b"b/b", b"a//b"];
        try_join_all(keys.map(|key| client.put(key, "").into_future())).await.unwrap();
        for rows in 1..=3 {
            stage.proxy.new_calls(Method::List).times(1).cut_after_rows(rows, Cut::Reset);
            assert_eq!(client.list().collect().await.unwrap(), keys);
        }
    });
}

#[test]
fn a_garbled_key_makes_a_prefix_scan_skip_no_level() {
    run(async |network| {
        let deep_looking = [&b"a/a/"[..], &[0xFF; 20]].concat();
        let stage = garbling(&network, &[b"p/a", &deep_looking, b"p/a/b"]).await;
        let keys = stage.client().await.list().prefix("p/").collect().await.unwrap();
        assert_eq!(keys, ["p/a", "p/a/b"]);
    });
}

#[test]
fn an_atomic_scan_that_is_cut_fails_and_does_not_go_on_in_another_snapshot() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        for key in ["a", "b", "c"] {
            client.put(key, "").await.unwrap();
        }
        assert_eq!(client.list().atomic().collect().await.unwrap(), ["a", "b", "c"]);
        stage.proxy.new_calls(Method::List).times(1).cut_after_rows(1, Cut::Reset);
        let error = client.list().atomic().collect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        let error = client.list().prefix("a").atomic().collect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    });
}
