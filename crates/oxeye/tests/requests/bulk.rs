//! Bulk calls give what single calls give, in order, and take only so much of their input.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use oxeye::ErrorKind;
use oxeye::blocking::Wait;
use oxeye_testkit::{Method, simulate};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use crate::common::{Remote, append, fails, value};
use crate::support::{Stage, millis, seconds};

#[test]
fn each_item_has_its_result_in_order_across_shards_and_windows() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, keys) = (stage.client().await, || (0..20_000).map(|n| format!("/{n}")));
        let puts = client.put_many(keys().map(|key| (key.clone(), key))).await.unwrap();
        assert!(puts.iter().map(|put| put.key.to_string()).eq(keys()));

        let deleted = client.delete_many(["/7", "/missing", "/7"]).await.unwrap();
        assert_eq!(deleted, [true, false, false]);
        let records = client.get_many(keys()).await.unwrap();
        let values = records.iter().map(|it| it.as_ref().map(|it| it.value.to_string()));
        assert!(values.eq(keys().map(|key| (key != "/7").then_some(key))));
        assert_eq!(client.get_many([""; 0]).await.unwrap(), []);
    });
}

#[test]
fn writes_apply_in_their_order_also_when_they_wait_for_room() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.builder().max_pending_bytes(2000).connect().await.unwrap();
        let puts = client.bulk((0..200).map(|_| append(&client, "v"))).await.unwrap();
        assert!(puts.len() == 200 && puts.is_sorted_by(|a, b| a.key < b.key));
    });
}

#[test]
fn a_bad_item_fails_alone_in_the_stream_and_stops_an_awaited_call() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let results = client.put_many([("/a", "1"), ("__oxia/x", "2"), ("/b", "3")]);
        let kinds: Vec<_> = results.map(|it| it.err().map(|it| it.kind())).collect().await;
        assert_eq!(kinds, [None, Some(ErrorKind::InvalidArgument), None]);

        let endless = ["/c", "/a", "/d"].into_iter().chain(std::iter::repeat("/b"));
        let puts = client.bulk(endless.map(|key| client.put(key, "new").if_absent()));
        assert_eq!(fails(puts.await, ErrorKind::Conflict, "exists").key().unwrap(), "/a");
        assert_eq!([value(&client, "/c").await, value(&client, "/d").await], ["new"; 2]);
    });
}

#[test]
fn only_a_window_of_the_input_is_taken_ahead() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, taken) = (stage.client().await, AtomicUsize::new(0));
        let keys = || std::iter::repeat("/a").inspect(|_| _ = taken.fetch_add(1, Relaxed));
        for (bytes, most) in [(0, 16_384), (1 << 20, 16)] {
            let value = Bytes::from(vec![0; bytes]);
            let mut puts = client.put_many(keys().map(|key| (key, value.clone())));
            puts.next().await.unwrap().unwrap();
            puts.stop();
            let taken = taken.swap(0, Relaxed);
            assert_eq!(puts.count().await + 1, taken);
            assert!((most / 2..=most).contains(&taken), "{taken}");
        }

        // The first gets go by a guess, and later ones by the size of what they find.
        client.put("/a", vec![0; 256 << 10]).await.unwrap();
        let mut gets = client.get_many(keys());
        for _ in 0..300 {
            gets.next().await.unwrap().unwrap();
        }
        assert!((332..=364).contains(&taken.load(Relaxed)), "{taken:?}");
    });
}

#[test]
fn an_item_of_a_slow_stream_waits_for_no_later_one() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, (sender, mut keys)) = (stage.client().await, mpsc::channel(1));
        let keys = stream::poll_fn(move |cx| keys.poll_recv(cx));
        let mut puts = client.bulk_stream(keys.map(|key: &str| client.put(key, "v")));
        for key in ["/a", "/b"] {
            assert!(puts.next().now_or_never().is_none());
            sender.send(key).await.unwrap();
            assert_eq!(puts.next().await.unwrap().unwrap().key, key);
        }
        drop(sender);
        assert!(puts.next().await.is_none());
    });
}

#[test]
fn gets_of_several_steps_run_side_by_side() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/a", "v").await.unwrap();
        stage.proxy.calls(Method::Read).delay(millis(100));
        let start = Instant::now();
        let found = client.bulk((0..50).map(|_| client.get("/b").floor())).await.unwrap();
        assert_eq!(found.iter().flatten().count(), 50);
        assert!(start.elapsed() < seconds(1));
    });
}

#[test]
fn dropping_withdraws_the_writes_that_have_not_left_and_closing_fails_the_rest() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut puts = client.put_many([("/a", "v")]);
        assert!(puts.next().now_or_never().is_none());
        drop(puts);
        sleep(seconds(1)).await;
        assert_eq!(value(&client, "/a").await, "-");

        client.close().await;
        fails(client.get_many(["/a"]).await, ErrorKind::Closed, "closed");
    });
}

#[test]
fn a_blocking_client_waits_for_all_or_iterates() {
    let server = Remote::start(oxeye_server::Server::builder());
    let client = server.builder().connect_blocking().unwrap();
    assert_eq!(client.put_many([("/a", "1"), ("/b", "2")]).wait().unwrap().len(), 2);
    let found = client.iter(client.get_many(["/b", "/c"])).map(|it| it.unwrap().is_some());
    assert_eq!(Vec::from_iter(found), [true, false]);
}
