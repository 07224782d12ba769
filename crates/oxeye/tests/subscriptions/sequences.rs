//! Sequence keys rise, and a sequence that starts again says so.

use oxeye::{Client, Key, SequenceUpdate, SequenceUpdates};
use oxeye_testkit::internal::RawClient;
use oxeye_testkit::internal::proto::messages::{PutRequest, WriteRequest};
use oxeye_testkit::{Method, Network, run, simulate};
use tokio::time::{sleep, timeout};

use crate::scene::{Case, Kind, Scene, by_age};
use crate::support::{Stage, millis, seconds};
use crate::waits::{a_while, within};

fn key(number: u64) -> Key {
    format!("/queue-{number:020}").into()
}

async fn push(writer: &Client, count: usize) {
    for _ in 0..count {
        writer.put("/queue", "").partition_key("queue").sequence([1]).await.unwrap();
    }
}

async fn drain(writer: &Client, from: u64) {
    writer.delete_range(key(from), key(u64::MAX)).partition_key("queue").await.unwrap();
}

async fn next(updates: &mut SequenceUpdates) -> SequenceUpdate {
    timeout(seconds(120), updates.try_next()).await.unwrap().unwrap().unwrap()
}

async fn expect_nothing(updates: &mut SequenceUpdates, network: &Network) {
    let update = timeout(a_while(network), updates.try_next()).await;
    assert!(update.is_err(), "{update:?}");
}

/// A sequence of three keys, and a subscriber that has had the third.
async fn start(network: &Network, shards: u32) -> (Stage, Client, SequenceUpdates) {
    let stage = Stage::start(network, shards).await;
    let writer = stage.direct().await;
    push(&writer, 3).await;
    let mut updates = stage.client().await.sequence_updates("/queue", "queue").await.unwrap();
    assert_eq!(next(&mut updates).await, SequenceUpdate::Key(key(3)));
    (stage, writer, updates)
}

#[test]
fn keys_rise_strictly_over_five_renewals_that_replay_equal_and_older_ones() {
    for callback in [false, true] {
        run(async |network| {
            let mut scene =
                Scene::start(&network, Case { kind: Kind::Sequence, callback }, by_age).await;
            for _ in 0..3 {
                scene.round_trip().await;
            }
            let replays = scene.new_calls().inject_sequence_keys([key(3), key(1), key(2)]);
            scene.renewed(5).await;
            replays.wait_for(5).await;
            scene.round_trip().await;
            scene.expect_nothing(seconds(3)).await;
        });
    }
}

#[test]
fn a_queue_that_is_drained_and_refilled_is_announced_as_restarted() {
    run(async |network| {
        let (_stage, writer, mut updates) = start(&network, 3).await;
        // From the start, then with the number that was delivered last, twice.
        for first in [1, 2, 3] {
            drain(&writer, first).await;
            push(&writer, 1).await;
            let restarted = within(seconds(2), "drained and refilled", next(&mut updates)).await;
            assert_eq!(restarted, SequenceUpdate::Restarted);
            assert_eq!(next(&mut updates).await, SequenceUpdate::Key(key(first)));
            push(&writer, 1).await;
            assert_eq!(next(&mut updates).await, SequenceUpdate::Key(key(first + 1)));
        }
    });
}

#[test]
fn a_restart_behind_a_muted_call_is_announced_also_when_the_old_number_is_passed() {
    for refilled in [2, 3, 5] {
        simulate(0, async |network| {
            let (stage, writer, mut updates) = start(&network, 3).await;
            stage.proxy.open_calls(Method::GetSequenceUpdates).mute();
            drain(&writer, 1).await;
            push(&writer, refilled).await;
            assert_eq!(next(&mut updates).await, SequenceUpdate::Restarted);
            assert_eq!(next(&mut updates).await, SequenceUpdate::Key(key(refilled as u64)));
            expect_nothing(&mut updates, &network).await;
        });
    }
}

#[test]
fn deleting_or_overwriting_keys_delivers_nothing() {
    run(async |network| {
        let (stage, writer, mut updates) = start(&network, 3).await;
        writer.put(key(3), "taken").partition_key("queue").await.unwrap();
        stage.proxy.close_connections();
        expect_nothing(&mut updates, &network).await;
        drain(&writer, 3).await;
        stage.proxy.close_connections();
        expect_nothing(&mut updates, &network).await;
    });
}

#[test]
fn keys_that_are_announced_but_never_stored_are_not_delivered() {
    run(async |network| {
        let (stage, writer, mut updates) = start(&network, 1).await;
        let put = PutRequest {
            key: "/queue".into(),
            partition_key: Some("queue".into()),
            sequence_key_delta: vec![5],
            ..Default::default()
        };
        // Oxia announces the key of the first, which has no session, and an empty one for the second.
        let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
        let conditional = PutRequest { expected_version_id: Some(-1), ..put.clone() };
        for put in [PutRequest { session_id: Some(999), ..put }, conditional] {
            let request = WriteRequest { shard: Some(0), puts: vec![put], ..Default::default() };
            assert_ne!(raw.write(&request).await.unwrap().puts[0].status, 0);
        }
        stage
            .proxy
            .open_calls(Method::GetSequenceUpdates)
            .inject_sequence_keys([Key::default(), key(9)]);
        expect_nothing(&mut updates, &network).await;
        push(&writer, 1).await;
        assert_eq!(next(&mut updates).await, SequenceUpdate::Key(key(4)));
    });
}

#[test]
fn a_key_that_is_announced_before_it_is_stored_comes_soon_after() {
    simulate(0, async |network| {
        let (stage, writer, mut updates) = start(&network, 1).await;
        stage.proxy.open_calls(Method::GetSequenceUpdates).inject_sequence_keys([key(4)]);
        sleep(millis(10)).await;
        stage.proxy.open_calls(Method::GetSequenceUpdates).mute();
        push(&writer, 1).await;
        assert_eq!(
            within(millis(50), "stored", next(&mut updates)).await,
            SequenceUpdate::Key(key(4))
        );
    });
}

#[test]
fn a_reader_far_behind_skips_to_the_newest_key_and_still_learns_of_a_restart() {
    simulate(0, async |network| {
        let (_stage, writer, mut updates) = start(&network, 1).await;
        drain(&writer, 1).await;
        for _ in 0..1100 {
            push(&writer, 1).await;
            sleep(millis(1)).await;
        }
        assert_eq!(next(&mut updates).await, SequenceUpdate::Restarted);
        let mut waiting = 1;
        while next(&mut updates).await != SequenceUpdate::Key(key(1100)) {
            waiting += 1;
        }
        assert!(waiting < 100, "{waiting}");
    });
}
