//! A slow consumer hurts nobody, and memory stays bounded.
//!
//! Allocations are counted by thread, so the server and the writer run on another one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allocation_counter::measure;
use oxeye::{Client, Event, GapReason, Notifications, State};
use oxeye_testkit::{Method, Network, TestServer, run, simulate};
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

use crate::load::{expect_seamless, read_until_all, write_keys};
use crate::support::{Stage, builder, millis, seconds};
use crate::waits::{expect_key, full_size, next, round_trip, until, until_state};

const BUFFER: usize = 256 << 10;

/// The runtime of the server and the writer, and the one that runs on the counted thread.
fn runtimes() -> (Runtime, Runtime) {
    let outside = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    (outside.unwrap(), Builder::new_current_thread().enable_all().build().unwrap())
}

/// Reads events from `events` until `count` have come, with no gap and with rising offsets.
async fn read(events: &mut Notifications, count: usize) {
    let (mut left, mut offsets) = (count, std::collections::BTreeMap::new());
    while left > 0 {
        let batch = events.next_batch().await.unwrap().unwrap();
        assert!(batch.iter().all(|event| event.key().is_some()), "{batch:?}");
        assert!(offsets.insert(batch[0].shard(), batch[0].offset()).flatten() < batch[0].offset());
        left -= batch.len();
    }
}

#[test]
fn many_subscribers_share_calls_and_one_that_is_never_polled_costs_flat_memory() {
    // A round has one key for each subscriber. Every hundredth subscriber takes all keys.
    let (subscribers, rounds) = if full_size() { (1000, 100) } else { (200, 4) };
    let greedy = subscribers / 100 - 1;
    let (outside, counted) = runtimes();
    let stage = outside.block_on(Stage::start(&Network::loopback(), 3));
    let writer = outside.block_on(stage.direct());
    let (received, prefix) = (Arc::new(AtomicUsize::new(0)), |n| format!("/{n:04}/"));
    let (mut idle, _listeners) = counted.block_on(async {
        let buffer = if full_size() { 4 << 20 } else { BUFFER };
        let client = stage.builder().subscription_buffer_bytes(buffer).connect().await.unwrap();
        let mut listeners = Vec::new();
        for n in 1..subscribers {
            let events =
                client.notifications().prefix(if n % 100 == 0 { "".into() } else { prefix(n) });
            let received = received.clone();
            listeners.push(events.await.unwrap().listen(move |events| {
                received.fetch_add(events.iter().filter_map(Event::key).count(), Relaxed);
                async {}
            }));
        }
        (client.notifications().await.unwrap(), listeners)
    });
    let (mut held, mut peaks) = (0, Vec::new());
    for tenth in 0..10 {
        let writer = writer.clone();
        let writes = outside.spawn(async move {
            for round in tenth * rounds..(tenth + 1) * rounds {
                let mut replies = Vec::new();
                for n in 0..subscribers {
                    replies.push(
                        writer.put(format!("{}{round}", prefix(n)), "").send().await.unwrap(),
                    );
                }
                futures_util::future::try_join_all(replies).await.unwrap();
            }
        });
        let expected = (tenth + 1) * rounds * (greedy * subscribers + subscribers - 1 - greedy);
        let used = measure(|| {
            counted.block_on(async {
                writes.await.unwrap();
                until("all have come", || received.load(Relaxed) == expected).await;
            });
        });
        peaks.push((held + used.bytes_max as i64) >> 10);
        held += used.bytes_current;
    }
    println!("{} events; KiB at the peak of each tenth: {peaks:?}", 10 * rounds * subscribers);
    // Had the unread events been kept, the last third alone would have added this much.
    let unread = (3 * rounds * subscribers * size_of::<Event>()) as i64 >> 10;
    assert!(peaks[9] - peaks[..7].iter().max().unwrap() < unread / 2, "{peaks:?}");
    assert!(idle.status().shards.values().all(|health| health.state == State::Paused));
    counted.block_on(async {
        let calls = stage.proxy.open_calls(Method::GetNotifications);
        calls.wait_for(3).await;
        read(&mut idle, 10 * rounds * subscribers).await;
        calls.wait_for(3).await;
    });
}

#[test]
fn a_long_history_with_holes_is_resumed_in_bounded_memory_and_with_no_gap() {
    let batches = if full_size() { 1_000_000 } else { 2000 };
    let (outside, counted) = runtimes();
    let stage =
        outside.block_on(Stage::with(&Network::loopback(), TestServer::builder().embedded()));
    let cursor = outside.block_on(async {
        let writer = builder(&stage.network, stage.server.address()).max_batch_operations(1);
        let writer = writer.write_batches_in_flight(256).connect().await.unwrap();
        let cursor = writer.notifications().await.unwrap().cursor();
        for _ in 0..batches / 500 {
            write_keys(&writer, "/key/", 500).await;
            stage.server.store().append_control_entry(0);
        }
        cursor
    });
    let mut events = None;
    let used = measure(|| {
        counted.block_on(async {
            let client = stage.builder().subscription_buffer_bytes(BUFFER).connect().await.unwrap();
            read(events.insert(client.notifications().resume(cursor).await.unwrap()), batches)
                .await;
        });
    });
    println!("{batches} batches; {} KiB at the peak", used.bytes_max >> 10);
    assert!(used.bytes_max < 32 << 20, "{used:?}");
    counted.block_on(async {
        let mut events = events.unwrap();
        let end = Some((batches + batches / 500 - 1) as i64);
        until("the last hole is passed", || events.status().shards[&0].offset == end).await;
        stage.server.store().trim_history(0);
        let calls = stage.proxy.new_calls(Method::ALL);
        sleep(seconds(1)).await;
        assert!(calls.count() <= 2, "{:#?}", calls.log());
        round_trip(&stage.direct().await, &mut events, "/after").await;
    });
}

/// A subscriber with a small buffer that has been filled, and the keys that were written.
async fn paused(stage: &Stage) -> (Client, Notifications, Vec<String>) {
    let client = stage.builder().subscription_buffer_bytes(4096).connect().await.unwrap();
    let slow = client.notifications().await.unwrap();
    let mut keys = Vec::new();
    for round in 0..5 {
        keys.extend(write_keys(&client, &format!("/{round}/"), 100).await);
    }
    until_state(&mut slow.watch_status(), State::Paused).await;
    (client, slow, keys)
}

#[test]
fn a_slow_consumer_has_its_calls_cancelled_and_later_gets_everything() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, mut slow, mut keys) = paused(&stage).await;
        let calls = stage.proxy.open_calls(Method::GetNotifications);
        calls.wait_for(0).await;
        assert!(slow.status().is_healthy());
        let mut quick = client.notifications().await.unwrap();
        client.put("/held", "").ephemeral().await.unwrap();
        expect_key(&mut quick, "/held").await;
        keys.push("/held".into());
        expect_seamless(&mut slow, &keys).await;
        until_state(&mut slow.watch_status(), State::Live).await;
        calls.wait_for(3).await;
    });
}

#[test]
fn a_slow_consumer_that_trimming_overtakes_gets_a_gap() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, mut slow, _) = paused(&stage).await;
        stage.server.store().trim_history(0);
        while !matches!(next(&mut slow).await, Event::Gap { reason: GapReason::Trimmed, .. }) {}
        round_trip(&client, &mut slow, "/after").await;
    });
}

#[test]
fn subscribers_that_open_together_or_under_load_end_up_on_one_call_per_shard() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let open = || (0..50).map(|_| client.notifications().into_future());
        let calls = stage.proxy.open_calls(Method::GetNotifications);
        let mut early = futures_util::future::try_join_all(open()).await.unwrap();
        calls.wait_for(3).await;
        let mut load = crate::load::Load::start(&stage.direct().await, "/load/");
        load.advance(20).await;
        let mut late = futures_util::future::try_join_all(open()).await.unwrap();
        sleep(millis(100)).await;
        calls.wait_for(3).await;
        let mut keys = load.finish().await;
        let last = write_keys(&client, "/last/", 10).await;
        keys.extend(last.clone());
        for (early, late) in early.iter_mut().zip(&mut late) {
            expect_seamless(early, &keys).await;
            crate::load::assert_seamless(&read_until_all(late, &last).await);
        }
    });
}
