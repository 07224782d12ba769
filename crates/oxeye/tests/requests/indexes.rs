//! An index agrees with the live records, also where Oxia keeps the entries of ended sessions.

use futures_util::future::try_join_all;
use oxeye::{Client, ErrorKind, Get, Key};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::{GetResponse, ReadResponse, Status};
use oxeye_testkit::{Method, Proxy, run, simulate};

use crate::common::{ORDERS, fails, stage_in};
use crate::support::Stage;

/// The primary key that a get through the index `i` finds, or `-`.
async fn found(get: Get) -> String {
    get.index("i").await.unwrap().map_or("-".into(), |record| record.key.to_string())
}

async fn listed(client: &Client) -> Vec<Key> {
    let keys = client.list().index("i").collect().await.unwrap();
    let records = client.range_scan().index("i").collect().await.unwrap();
    assert!(records.iter().map(|record| &record.key).eq(&keys));
    keys
}

fn rewrite_gets(proxy: &Proxy, change: impl Fn(&mut GetResponse) + Send + Sync + 'static) {
    proxy.calls(Method::Read).rewrite(move |mut reply: ReadResponse| {
        reply.gets.iter_mut().for_each(&change);
        vec![reply]
    });
}

/// Between `/first` and `/last` under `a` and `z` there is only `/5-live` under `m`.
async fn assert_only_live_records_show(client: &Client) {
    assert_eq!(listed(client).await, ["/first", "/5-live", "/last"]);
    for (get, expected) in [
        (client.get("m"), "/5-live"),
        (client.get("m").floor(), "/5-live"),
        (client.get("b").ceiling(), "/5-live"),
        (client.get("a").higher(), "/5-live"),
        (client.get("z").lower(), "/5-live"),
        (client.get("m").higher(), "/last"),
        (client.get("m").lower(), "/first"),
        (client.get("c"), "-"),
        (client.get("c").floor(), "/first"),
    ] {
        let asked = format!("{get:?}");
        assert_eq!(found(get).await, expected, "{asked}");
    }
}

async fn put_live_records(client: &Client) {
    for (key, secondary) in [("/first", "a"), ("/5-live", "m"), ("/last", "z")] {
        client.put(key, "").index("i", secondary).await.unwrap();
    }
}

/// Keys and secondary keys on every side of the live records.
fn doomed(each: usize) -> impl Iterator<Item = (String, String)> {
    let letters = (b'b'..=b'y').map(|letter| char::from(letter).to_string());
    letters.flat_map(move |it| (0..each).map(move |n| (format!("/{n}-{it}"), it.clone())))
}

#[test]
fn the_entries_of_an_ended_session_neither_hide_records_nor_show_later_ones() {
    run(async |network| {
        for (order, shards) in ORDERS.into_iter().zip([1, 3]) {
            let stage = stage_in(&network, shards, order).await;
            let (client, owner) = (stage.direct().await, stage.direct().await);
            put_live_records(&client).await;
            let puts = doomed(8).map(|(key, it)| owner.put(key, "").index("i", it).ephemeral());
            try_join_all(puts.map(IntoFuture::into_future)).await.unwrap();
            // A put that fails leaves the record that is there in its index.
            let rival = owner.put("/5-live", "").index("i", "m").ephemeral().if_absent();
            fails(rival.await, ErrorKind::Conflict, "exists");
            assert_eq!(listed(&client).await.len(), 3 + 24 * 8);
            assert_eq!(found(client.get("c")).await, "/0-c");
            owner.close().await;
            assert_only_live_records_show(&client).await;

            client.put("/0-c", "").await.unwrap();
            client.put("/0-m", "").index("other", "m").await.unwrap();
            client.put("/7-m", "").ephemeral().await.unwrap();
            assert_only_live_records_show(&client).await;

            client.put("/0-c", "").index("i", "c").await.unwrap();
            client.put("/1-c", "").index("i", "c").ephemeral().await.unwrap();
            let again = client.list().index("i").secondary_key("c").collect().await.unwrap();
            assert_eq!(again, ["/0-c", "/1-c"]);
        }
    });
}

#[test]
fn entries_without_a_record_are_passed_over() {
    const GONE: i64 = 1 << 40;
    simulate(0, async |network| {
        for (order, each) in ORDERS.into_iter().zip([8, 400]) {
            let stage = stage_in(&network, 1, order).await;
            let client = stage.client().await;
            put_live_records(&client).await;
            let puts = doomed(each).map(|(key, it)| client.put(key, "").index("i", it));
            try_join_all(puts.map(|put| put.override_version(GONE, 0).into_future()))
                .await
                .unwrap();
            rewrite_gets(&stage.proxy, |get| {
                if get.version.take_if(|version| version.version_id == GONE).is_some() {
                    get.status = Status::KeyNotFound.into();
                }
            });
            assert_only_live_records_show(&client).await;
        }
    });
}

#[test]
fn a_record_that_is_newer_than_the_stamp_on_an_entry_does_not_have_that_entry() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/b-owner", "v").index("i", "s").await.unwrap();
        let stamp = client.put("/stamp", "v").await.unwrap().version;
        client.put("/a-later", "v").index("i", "s").await.unwrap();
        // Only an entry is found with neither a value nor a version of its own.
        rewrite_gets(&stage.proxy, move |get| {
            if let Some(version) = get.version.as_mut().filter(|it| it.modified_timestamp == 0) {
                (version.version_id, version.modified_timestamp) = (stamp.id, stamp.modified_ms);
                get.value = Some("1".into());
            }
        });
        assert_eq!(listed(&client).await, ["/b-owner"]);
        for get in [client.get("s"), client.get("a").higher(), client.get("z").lower()] {
            assert_eq!(found(get).await, "/b-owner");
        }
    });
}

#[test]
fn a_lead_that_the_server_misses_is_no_answer() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        for key in ["a", "a/x", "/a", "/b/c"] {
            client.put(key, "").index("i", key).await.unwrap();
        }
        // Oxia's nearest get gives up at the end of a level.
        rewrite_gets(&stage.proxy, |get| {
            if get.secondary_index_key.is_some() {
                *get = GetResponse { status: Status::KeyNotFound.into(), ..Default::default() };
            }
        });
        assert_eq!(found(client.get("a").higher()).await, "a/x");
        assert_eq!(found(client.get("/b/c").lower()).await, "/a");
        assert_eq!(found(client.get("/a")).await, "/a");
    });
}

#[test]
fn all_records_with_one_secondary_key_can_be_selected() {
    run(async |network| {
        for order in ORDERS {
            let stage = stage_in(&network, 3, order).await;
            let client = stage.direct().await;
            let owners = ["bob", "bo", "bob\0x", "bob", "bobby", "bob/x", "bob"];
            for (n, owner) in owners.into_iter().enumerate() {
                client.put(format!("/{n}"), owner).index("i", owner).await.unwrap();
            }
            let list = || client.list().index("i");
            for bobs in [list().secondary_key("bob"), list().range("bob", "bob\0")] {
                assert_eq!(bobs.collect().await.unwrap(), ["/0", "/3", "/6"]);
            }
            assert_eq!(list().secondary_key("bob").prefix("c").collect().await.unwrap(), [""; 0]);
            fails(client.list().secondary_key("bob").await, ErrorKind::InvalidArgument, "index");
        }
    });
}

#[test]
fn exact_index_gets_share_batches() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let keys = || (0..500).map(|n| format!("k{n}"));
        let puts = keys().map(|key| client.put(&key, "").index("i", &key).into_future());
        try_join_all(puts).await.unwrap();
        let gets = try_join_all(keys().map(|key| client.get(key).index("i").into_future())).await;
        assert!(gets.unwrap().into_iter().map(|record| record.unwrap().key).eq(keys()));
        let reads = stage.proxy.calls(Method::READS).count();
        assert!(reads < 50, "{reads}");
    });
}
