//! Batches follow the load, pending bytes are bounded, and futures are safe to drop.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use oxeye::ErrorKind;
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::{ReadRequest, WriteRequest};
use oxeye_testkit::{Code, Method, simulate};
use tokio::time::{Instant, sleep, timeout};

use crate::common::{append, fails, value};
use crate::support::{Stage, millis, seconds};

#[test]
fn a_lone_operation_waits_for_no_timer_and_batches_grow_under_load() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let start = Instant::now();
        client.put("/a", "v").await.unwrap();
        client.get("/a").await.unwrap();
        assert_eq!(start.elapsed(), seconds(0));

        let calls = stage.proxy.calls([Method::WriteStream, Method::Read]);
        calls.delay(millis(100));
        let writes = stage.proxy.calls(Method::WriteStream).record::<WriteRequest>();
        let reads = stage.proxy.calls(Method::Read).record::<ReadRequest>();
        let mut replies = Vec::new();
        for _ in 0..50 {
            replies.push((client.put("/a", "v").into_future(), client.get("/a").into_future()));
            sleep(millis(1)).await;
        }
        for (put, get) in replies {
            tokio::try_join!(put, get).unwrap();
        }
        let sizes: Vec<_> = writes.take().iter().map(|batch| batch.puts.len()).collect();
        assert_eq!(sizes, [1, 1, 1, 1, 46]);
        assert_eq!(reads.take().iter().map(|batch| batch.gets.len()).collect::<Vec<_>>(), sizes);
    });
}

#[test]
fn a_batch_keeps_to_its_limits_and_a_larger_write_travels_alone() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().max_batch_operations(3).max_batch_bytes(100);
        let client = client.connect().await.unwrap();
        let writes = stage.proxy.calls(Method::WriteStream).record::<WriteRequest>();
        let puts = [1, 1, 1, 1, 60, 60, 500, 1].map(|n| client.put("k", vec![0; n]).into_future());
        try_join_all(puts).await.unwrap();
        let sizes: Vec<_> = writes.take().iter().map(|batch| batch.puts.len()).collect();
        assert_eq!(sizes, [3, 2, 1, 1, 1]);
    });
}

#[test]
fn callers_wait_at_the_byte_limit_and_cancelled_ones_give_their_share_back() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let stall = stage.proxy.calls(Method::WriteStream).mute();
        let mebibyte = Bytes::from(vec![0; 1 << 20]);
        let put = |n: u32| client.put(format!("/{n}"), mebibyte.clone());
        let offered: Vec<_> = (0..2048).map(|n| put(n).into_future()).collect();
        assert!(timeout(seconds(1), put(5000).send()).await.is_err());

        drop(offered);
        let mut admitted = 0;
        while let Ok(reply) =
            timeout(seconds(1), client.put("/sent", vec![0; 16 << 20]).send()).await
        {
            drop(reply.unwrap());
            admitted += 1;
            assert!(admitted < 8, "the limit is 128 MiB");
        }
        assert_eq!(admitted, 7);

        // Only the one that had left before it was dropped is applied.
        stall.lift();
        client.delete("/sent").await.unwrap();
        assert_eq!(client.list().collect().await.unwrap(), ["/0"]);
    });
}

#[test]
fn a_sent_write_goes_ahead_without_its_caller_and_an_awaited_one_is_withdrawn() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().max_pending_bytes(1000).connect().await.unwrap();
        drop(client.put("/sent", "v").send().await.unwrap());
        drop(client.put("/awaited", "v").into_future());
        client.put("/larger-than-the-limit", vec![0; 2000]).await.unwrap();
        assert_eq!([value(&client, "/sent").await, value(&client, "/awaited").await], ["v", "-"]);
    });
}

#[test]
fn gets_that_are_dropped_at_random_disturb_no_other_and_leak_nothing() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 3).await;
        let builder = stage.builder().max_batch_operations(20).max_pending_bytes(100_000);
        let client = builder.connect().await.unwrap();
        let keys: Vec<_> = (0..2000).map(|n| format!("/{n}")).collect();
        try_join_all(keys.iter().map(|key| client.put(key, key).into_future())).await.unwrap();
        stage.proxy.calls(Method::Read).delay(millis(20));

        let gets = keys.iter().enumerate().map(async |(n, key)| {
            let patience = if n % 2 == 0 { millis(fastrand::u64(..200)) } else { seconds(60) };
            let answer = timeout(patience, value(&client, key)).await;
            answer.inspect(|value| assert_eq!(value, key)).is_ok()
        });
        let answered = join_all(gets).await.into_iter().filter(|answered| *answered).count();
        assert!((1000..1900).contains(&answered), "{answered}");
        // This one needs all the room there is.
        assert_eq!(client.get("k".repeat(100_000)).await.unwrap(), None);
        stage.proxy.open_calls(Method::Read).wait_for(0).await;
    });
}

#[test]
fn a_get_that_is_retried_behind_a_younger_one_keeps_its_deadline() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::Read).mute();
        let (start, old) = (Instant::now(), client.get("/old").into_future());
        sleep(seconds(20)).await;
        let _young = client.get("/young").into_future();
        sleep(seconds(1)).await;
        stage.proxy.open_calls(Method::Read).cut(Code::Unavailable);
        fails(old.await, ErrorKind::Timeout, "\"/old\"");
        assert!(start.elapsed() < seconds(31), "{:?}", start.elapsed());
    });
}

#[tokio::test(start_paused = true)]
async fn writes_that_a_server_has_no_memory_for_are_sent_again_in_order() {
    let server = oxeye_server::Server::builder().without_listener().shards(64);
    let server = Arc::new(server.request_memory(1 << 20).start().await.unwrap());
    let serving = server.clone();
    let connector = move |_| {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        serving.serve_connection(theirs);
        async { Ok(ours) }
    };
    let client =
        oxeye::Client::builder("server:6648").connector(connector).connect().await.unwrap();
    let (value, mut replies) = (Bytes::from(vec![0; 200_000]), Vec::new());
    for round in 0..3 {
        for key in 0..64 {
            replies.push((round, client.put(key.to_string(), value.clone()).send().await.unwrap()));
        }
    }
    for (round, reply) in replies {
        assert_eq!(reply.await.unwrap().version.modifications, round);
    }
    assert!(server.metrics().to_string().contains("ResourceExhausted"));
}

#[test]
fn puts_that_travel_together_are_refused_and_withdrawn_one_by_one() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/b", "old").await.unwrap();
        let writes = stage.proxy.calls(Method::WriteStream).record::<WriteRequest>();
        let create = |key| client.put(key, "new").if_absent().enqueue();

        let [a, b, c] = ["/a", "/b", "/c"].map(create);
        assert_eq!(fails(b.await, ErrorKind::Conflict, "exists").key().unwrap(), "/b");
        assert_eq!([a.await.unwrap().key, c.await.unwrap().key], ["/a", "/c"]);

        let [d, withdrawn, f] = ["/d", "/e", "/f"].map(create);
        drop(withdrawn);
        tokio::try_join!(d, f).unwrap();
        assert_eq!(client.list().collect().await.unwrap(), ["/a", "/b", "/c", "/d", "/f"]);
        let places = |batch: WriteRequest| Vec::from_iter(batch.puts.iter().map(|it| it.op_index));
        assert_eq!(
            Vec::from_iter(writes.take().into_iter().map(places)),
            [&[0, 1, 2][..], &[0, 1]]
        );
    });
}

#[test]
fn overwriting_a_key_of_a_sequence_costs_its_next_put_no_read() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let first = append(&client, "v").await.unwrap();
        let reads = stage.proxy.calls(Method::Read).record::<ReadRequest>();
        client.put(&first.key, "w").partition_key("q").if_version(first.version.id).await.unwrap();
        append(&client, "v").await.unwrap();
        assert_eq!(reads.take().len(), 0);

        // One among others that makes a key there does.
        client.put_many(["/a", "/q-00000000000000000009"].map(|key| (key, "v"))).await.unwrap();
        append(&client, "v").await.unwrap();
        assert_eq!(reads.take().len(), 1);
    });
}
