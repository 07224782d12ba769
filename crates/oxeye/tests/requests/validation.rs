//! One caller's bad request fails no other, and nothing that harms v0.17.1 is sent.

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use oxeye::{Client, ErrorKind, MAX_KEY_BYTES, MAX_WRITE_BYTES, Put};
use oxeye_testkit::internal::proto::messages::{PutRequest, ReadRequest, WriteRequest};
use oxeye_testkit::internal::{CallsExt, RawClient};
use oxeye_testkit::{Code, Method, run, simulate};

use crate::common::{ORDERS, append, fails, stage_in, value};
use crate::support::Stage;

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

/// A crash is the harder start for v0.17.1: it replays its log, and exits at a rejected batch.
async fn assert_well_after_a_crash(stage: &mut Stage) {
    stage.server.kill();
    stage.server.restart().await.unwrap();
    let client = stage.direct().await;
    client.put("/well", "yes").await.unwrap();
    assert_eq!(value(&client, "/well").await, "yes");
}

fn harmful_puts(client: &Client) -> Vec<(Put, ErrorKind, &'static str)> {
    let put = || client.put("/k", "v");
    let sequence = || put().partition_key("p");
    let long = "x".repeat(MAX_KEY_BYTES + 1);
    vec![
        (client.put("/k", vec![0; 64 << 20]), ErrorKind::TooLarge, "the limit is"),
        (client.put("/".repeat(32_768), ""), ErrorKind::TooLarge, "the key has"),
        (put().partition_key(&long), ErrorKind::TooLarge, "partition key"),
        (put().index("i", "/".repeat(32_768)), ErrorKind::TooLarge, "secondary key"),
        (client.put("__oxia/term", "9"), INVALID, "belong to the server"),
        (client.put(b"\xff\xffoxia/term", "9"), INVALID, "belong to the server"),
        (put().sequence([1]), INVALID, "needs a partition key"),
        (sequence().sequence([]), INVALID, "at least one delta"),
        (sequence().sequence([0, 1]), INVALID, "first delta"),
        (sequence().sequence([1; 33]), INVALID, "at most 32"),
        (sequence().sequence([1]).if_absent(), INVALID, "cannot expect a version"),
        (put().index("", "s"), INVALID, "index name"),
        (put().index("a/b", "s"), INVALID, "index name"),
        (put().index("i", ""), INVALID, "must not be empty"),
        (put().index("i", "a\x01b"), INVALID, "0x01"),
        (client.put("", "v").index("i", "s"), INVALID, "needs a key"),
        (client.put("", "v").ephemeral(), INVALID, "needs a key"),
    ]
}

#[test]
fn input_that_would_harm_the_server_is_refused_before_it_is_sent() {
    run(async |network| {
        for order in ORDERS {
            let mut stage = stage_in(&network, 1, order).await;
            let client = stage.client().await;
            for (put, kind, cause) in harmful_puts(&client) {
                assert!(fails(put.await, kind, cause).key().is_some());
            }
            fails(client.put("__oxia/a", "").send().await, INVALID, "belong to the server");
            fails(client.delete("__oxia/term").await, INVALID, "belong to the server");
            for (start, end, cause) in [
                (&b"a"[..], &b""[..], "needs an end"),
                (b"a", b"__oxia/z", "belong to the server"),
                (b"__oxia/", b"z", "belong to the server"),
                (b"a", b"\xff\xff\xff", "past the server's own keys"),
                (b"a", "/".repeat(32_780).as_bytes(), "slashes"),
            ] {
                fails(client.delete_range(start, end).await, INVALID, cause);
            }
            let stored = client.get("__oxia/notifications/0000000000000000");
            fails(stored.await, INVALID, "can be listed");
            fails(client.get("s").index("").await, INVALID, "index name");
            fails(client.list().index("a/b").await, INVALID, "index name");

            let requests = [Method::WRITES, Method::READS, Method::SESSIONS].concat();
            assert_eq!(stage.proxy.calls(requests).count(), 0);
            assert_well_after_a_crash(&mut stage).await;
        }
    });
}

#[test]
fn a_sequence_put_that_the_stored_keys_make_malformed_fails_alone() {
    run(async |network| {
        for order in ORDERS {
            let mut stage = stage_in(&network, 1, order).await;
            let client = stage.client().await;
            let sequence = |prefix, deltas: usize| {
                client.put(prefix, "v").partition_key("p").sequence(vec![1; deltas]).into_future()
            };
            let plain = |key| client.put(key, "v").partition_key("p").into_future();
            // All of these are queued together, and each bad one is made so by the one before it.
            let (puts, refusals): (Vec<_>, Vec<_>) = [
                (sequence("/a", 1), None),
                (sequence("/a", 2), None),
                (sequence("/a", 1), Some("has 2 numbers")),
                (sequence("/b", 1), None),
                (plain("/b-1-2"), None),
                (sequence("/b", 1), Some("has 2 numbers")),
                (plain("/c-!"), None),
                (sequence("/c", 1), Some("no number")),
                (plain("/last"), None),
            ]
            .into_iter()
            .unzip();
            for (result, refusal) in join_all(puts).await.into_iter().zip(refusals) {
                match refusal {
                    Some(cause) => drop(fails(result, INVALID, cause)),
                    None => drop(result.unwrap()),
                }
            }
            assert_well_after_a_crash(&mut stage).await;
        }
    });
}

#[test]
fn a_sequence_is_checked_with_one_read() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        for _ in 0..20 {
            let key = append(&client, "v").await.unwrap().key;
            client.delete(key).await.unwrap();
        }
        assert_eq!(stage.proxy.calls(Method::READS).count(), 1);
    });
}

#[test]
fn an_index_scan_survives_entries_at_which_the_servers_own_would_panic() {
    run(async |network| {
        for order in ORDERS {
            let mut stage = stage_in(&network, 1, order).await;
            let client = stage.client().await;
            client.put("/a", "v").index("i", "s").ephemeral().await.unwrap();
            let mut put = PutRequest { key: "/b".into(), ..PutRequest::default() };
            put.secondary_indexes.push(Default::default());
            put.secondary_indexes[0].index_name = "i".into();
            let write = WriteRequest { shard: Some(0), puts: vec![put], ..WriteRequest::default() };
            let other = RawClient::connect(&network, stage.server.address()).await.unwrap();
            other.write(&write).await.unwrap();

            // Under the hierarchical order these bounds take in the session's entry too.
            let scan = client.list().index("i").range("", "z/z/z");
            assert_eq!(scan.collect().await.unwrap(), ["/b", "/a"]);
            assert_well_after_a_crash(&mut stage).await;
        }
    });
}

#[test]
fn a_get_that_fails_its_batch_fails_alone() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::Read).screen(|request: ReadRequest| {
            request.gets.iter().any(|get| get.key == "/7").then(|| Code::Unknown.into())
        });
        let results = join_all((0..20).map(|n| client.get(format!("/{n}")).into_future())).await;
        let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        assert!(matches!(&errors[..], [e] if e.key().unwrap() == "/7"), "{errors:?}");
    });
}

#[test]
fn large_values_large_read_batches_and_large_event_batches_work() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().max_batch_bytes(8 << 20).connect().await.unwrap();
        let large = Bytes::from(vec![7; 8 << 20]);
        client.put("/large", large.clone()).await.unwrap();
        assert!(client.get("/large").await.unwrap().unwrap().value == large);

        client.put("/medium", large.slice(..100 << 10)).await.unwrap();
        let gets = try_join_all((0..100).map(|_| client.get("/medium").into_future())).await;
        assert!(gets.unwrap().iter().all(|r| r.as_ref().unwrap().value.len() == 100 << 10));

        let mut events = client.notifications().await.unwrap();
        let puts = (0..180).map(|n| client.put(format!("{n:03}").repeat(10_000), "").into_future());
        try_join_all(puts).await.unwrap();
        assert_eq!(events.next_batch().await.unwrap().unwrap().len(), 180);
    });
}

#[test]
fn a_reply_past_the_limit_is_named_and_not_asked_for_again() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::Read).announce_message(257 << 20);
        fails(client.get("/a").await, ErrorKind::TooLarge, "256 MiB");
        assert_eq!(stage.proxy.calls(Method::Read).count(), 1);
    });
}

#[test]
fn the_largest_write_works_and_one_byte_more_is_named() {
    run(async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let client = stage.direct().await;
        let largest = Bytes::from(vec![0; MAX_WRITE_BYTES - 2]);
        fails(client.put("/ab", largest.clone()).await, ErrorKind::TooLarge, "62914560");
        client.put("/a", largest).await.unwrap();
        assert_well_after_a_crash(&mut stage).await;
    });
}

#[test]
fn a_put_past_a_limit_of_our_server_fails_alone() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().max_batch_bytes(32 << 20).connect().await.unwrap();
        let indexed = |key: &str, entries| {
            (0..entries).fold(client.put(key, ""), |put, n: u32| put.index("i", n.to_string()))
        };
        // Each entry repeats the key, with three bytes for each of these.
        let long = "%".repeat(MAX_KEY_BYTES);
        let (before, many, wide, most, after) = tokio::join!(
            client.put("/before", ""),
            indexed("/many", 1100),
            indexed(&long, 1000),
            indexed("/most", 1024),
            client.put("/after", ""),
        );
        fails(many, ErrorKind::TooLarge, "1100 index entries; the limit is 1024");
        fails(wide, ErrorKind::TooLarge, "the limit is 62914560");
        [before, most, after].into_iter().for_each(|put| drop(put.unwrap()));
    });
}

#[test]
fn the_index_entries_of_a_put_count_towards_the_size_of_its_batch() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let writes = stage.proxy.calls(Method::WriteStream).record::<WriteRequest>();
        let put = || {
            (0..30).fold(client.put("%".repeat(1000), ""), |put, n| {
                put.index("i", [b'A' + n].as_ref())
            })
        };
        try_join_all((0..4).map(|_| put().into_future())).await.unwrap();
        assert_eq!(writes.take().len(), 4);
    });
}

#[test]
fn a_sequence_put_fails_alone_after_a_delete_has_uncovered_a_look_alike() {
    run(async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        for by_range in [false, true] {
            let first = append(&client, "v").await.unwrap().key;
            client.put("/q-!", "").await.unwrap();
            let second = append(&client, "v").await.unwrap().key;
            if by_range {
                client.delete_range(first, "/r").await.unwrap();
            } else {
                client.delete(first).await.unwrap();
                let third = append(&client, "v").await.unwrap().key;
                try_join_all([second, third].map(|key| client.delete(key).into_future()))
                    .await
                    .unwrap();
            }
            let (appended, other) = tokio::join!(append(&client, "v"), client.put("/other", ""));
            fails(appended, INVALID, "no number");
            other.unwrap();
            client.delete("/q-!").await.unwrap();
        }
        assert_well_after_a_crash(&mut stage).await;
    });
}

#[test]
fn a_queue_whose_older_keys_are_deleted_is_checked_once_more() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let mut last = append(&stage.direct().await, "v").await.unwrap().key;
        let client = stage.client().await;
        for _ in 0..20 {
            let next = append(&client, "v").await.unwrap().key;
            client.delete(std::mem::replace(&mut last, next)).await.unwrap();
        }
        assert_eq!(stage.proxy.calls(Method::READS).count(), 2);
    });
}
