//! Ways to take events: with acknowledgements, through a callback that can fail, and by shard.

use std::error::Error as _;
use std::io;
use std::sync::{Arc, Mutex};

use oxeye::{ErrorKind, Event};
use oxeye_testkit::{Method, Split, simulate};
use tokio::time::sleep;

use crate::support::{Stage, key_on, seconds};

fn keys(events: Option<Vec<Event>>) -> Vec<String> {
    events.unwrap().iter().map(|event| event.key().unwrap().to_string()).collect()
}

#[test]
fn a_received_batch_stays_until_it_is_acknowledged() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        let start = events.cursor();
        for key in ["/a", "/b"] {
            client.put(key, "v").await.unwrap();
        }
        for _ in 0..2 {
            assert_eq!(keys(events.receive().await.unwrap()), ["/a"]);
            assert_eq!(events.cursor(), start);
        }
        events.acknowledge();
        events.acknowledge();
        assert!(events.cursor().offsets().eq([(0, 0)]));
        assert_eq!(keys(events.receive().await.unwrap()), ["/b"]);
    });
}

#[test]
fn a_control_reads_and_closes_a_subscription_that_is_being_waited_on() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        let (control, cursor) = (events.control(), events.cursor());
        let reader = tokio::spawn(async move { (events.try_next().await, events) });
        sleep(seconds(1)).await;
        assert_eq!(
            control.cursor().unwrap().offsets().collect::<Vec<_>>(),
            cursor.offsets().collect::<Vec<_>>()
        );
        assert_eq!(control.status().shards[&0].confirmed_ago(), Some(seconds(1)));
        assert_eq!(control.status().shards[&0].troubled_for(), None);
        control.clone().close().await;
        let (next, _events) = reader.await.unwrap();
        assert!(next.unwrap().is_none() && control.status().closed);
        sleep(seconds(1)).await;
        assert_eq!(stage.proxy.open_calls(Method::GetNotifications).count(), 0);
        assert_eq!(client.shard_updates().control().cursor(), None);
    });
}

#[test]
fn a_callback_that_fails_leaves_the_cursor_before_its_batch() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, saved) = (stage.client().await, Arc::new(Mutex::new(None)));
        let store = saved.clone();
        let listener = client.notifications().await.unwrap().try_listen(move |events, cursor| {
            let is_full = events[0].key().unwrap() == "/b";
            store.lock().unwrap().get_or_insert(cursor);
            async move { if is_full { Err(io::Error::other("disk full")) } else { Ok(()) } }
        });
        for key in ["/a", "/b", "/c"] {
            client.put(key, "v").await.unwrap();
        }
        let error = listener.closed().await.unwrap_err();
        assert_eq!(error.to_string(), "the callback failed: disk full");
        assert!(error.source().unwrap().is::<io::Error>());
        let saved = saved.lock().unwrap().take().unwrap();
        for cursor in [saved, listener.cursor()] {
            let mut events = client.notifications().resume(cursor).await.unwrap();
            assert_eq!(keys(events.next_batch().await.unwrap()), ["/b"]);
        }
    });
}

#[test]
fn one_shard_is_followed_by_its_id() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let mut events = client.notifications().shard(1).await.unwrap();
        assert!(events.status().shards.into_keys().eq([1]));
        for shard in 0..3 {
            client.put(key_on(&client, shard, "/"), "v").await.unwrap();
        }
        assert_eq!(keys(events.next_batch().await.unwrap()), [key_on(&client, 1, "/")]);
        let missing = client.notifications().shard(7).await.unwrap_err();
        assert_eq!(missing.kind(), ErrorKind::ShardNotFound);
    });
}

#[test]
fn a_callback_that_fails_during_the_close_is_heard() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let listener = client.notifications().await.unwrap().try_listen(|_, _| async {
            sleep(seconds(2)).await;
            Err("not committed")
        });
        client.put("/a", "v").await.unwrap();
        sleep(seconds(1)).await;
        listener.close().await;
        assert!(listener.closed().await.unwrap_err().message().ends_with("not committed"));
    });
}

#[test]
fn a_shard_is_resumed_by_its_id_after_its_split() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let (own, other) = (key_on(&client, 0, "/"), key_on(&client, 1, "/"));
        client.put(&own, "v").await.unwrap();
        let mut events = client.notifications().shard(0).await.unwrap();
        stage.server.split(0, Split::Busy { replayed: 1 });
        while events.cursor().offsets().any(|(shard, _)| shard == 0) {
            events.next_batch().await.unwrap();
        }
        let mut events = client.notifications().shard(0).resume(events.cursor()).await.unwrap();
        for key in [&other, &own] {
            client.put(key, "v").await.unwrap();
        }
        assert_eq!(keys(events.next_batch().await.unwrap()), [own]);
    });
}
