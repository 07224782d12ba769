//! Notifications and sequence updates over time.

use std::time::Duration;

use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_proto::refusal::Reason;
use oxeye_proto::sequence;
use oxeye_server::Server;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn batches_are_trimmed_at_their_retention_time_the_newest_included() {
    let (_server, wire) =
        start(Server::builder().notifications_retention(Duration::from_secs(100))).await;
    wire.put(put("a", "")).await;
    sleep(Duration::from_secs(50)).await;
    let last = wire.put(put("b", "")).await;
    for (seconds, expected) in [(49, &[0, 1][..]), (12, &[1]), (38, &[1]), (12, &[])] {
        sleep(Duration::from_secs(seconds)).await;
        let offsets: Vec<_> = wire.stored_batches(0, -1).await.iter().map(|it| it.offset).collect();
        assert_eq!(offsets, expected);
    }
    let probe = wire.get(0, "__oxia/last-version-id").await.version.unwrap();
    assert_eq!(probe.modified_timestamp, last.modified_timestamp);
    let mut events = wire.subscribe(0, Some(-1)).await;
    assert!(events.is_quiet().await);
    wire.put(put("c", "")).await;
    assert_eq!(events.batch().await.offset, 2);
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_within_ten_seconds_however_long_the_retention_is() {
    let (_server, wire) = start(Server::builder()).await;
    for key in ["a", "b"] {
        sleep(Duration::from_secs(1)).await;
        wire.put(put(key, "")).await;
    }
    sleep(Duration::from_secs(3611)).await;
    assert_eq!(wire.stored_batches(0, -1).await, []);
}

#[tokio::test]
async fn trimming_reaches_batches_that_are_in_the_table() {
    let directory = tempfile::tempdir().unwrap();
    let builder = || Server::builder().data_dir(directory.path()).cache_size(TINY_CACHE);
    let (server, wire) = start(builder()).await;
    for _ in 0..60 {
        wire.put(put([b'k'; 1000], "")).await;
    }
    server.shutdown().await;
    let (server, wire) = start(builder().notifications_retention(Duration::from_millis(1))).await;
    until(async || wire.stored_batches(0, -1).await.is_empty()).await;
    server.shutdown().await;
    let (_server, wire) = start(builder()).await;
    assert_eq!(wire.stored_batches(0, -1).await, []);
    assert_eq!(wire.subscribe(0, None).await.batch().await.offset, 59);
}

#[tokio::test(start_paused = true)]
async fn a_long_history_with_holes_is_delivered_then_idles_and_is_trimmed() {
    let (server, wire) = start(Server::builder()).await;
    let (mut writes, mut expected) = (wire.write_stream(0).await.unwrap(), Vec::new());
    for first in (0..setting("OXEYE_BATCHES", 5000) as i64).step_by(101) {
        (0..100).for_each(|_| writes.send(&puts([put([b'k'; 100], "")])));
        for offset in first..first + 100 {
            writes.message::<WriteResponse>().await;
            expected.push(offset);
        }
        assert_eq!(server.control().append_control_entry(0), first + 100);
    }
    let mut events = wire.subscribe(0, Some(0)).await;
    for &offset in &expected[1..] {
        assert_eq!(events.batch().await.offset, offset);
    }
    assert!(events.is_quiet().await);
    sleep(Duration::from_mins(66)).await;
    assert_eq!(wire.stored_batches(0, -1).await, []);
}

#[tokio::test(start_paused = true)]
async fn offsets_far_outside_the_log_are_no_error() {
    let (_server, wire) = start(Server::builder().notifications_retention(Duration::MAX)).await;
    wire.put(put("a", "")).await;
    assert_eq!(wire.subscribe(0, Some(i64::MIN)).await.batch().await.offset, 0);
    assert!(wire.subscribe(0, Some(i64::MAX)).await.is_quiet().await);
}

#[tokio::test]
async fn with_notifications_off_none_are_stored_or_served_but_sequences_are() {
    let (_server, wire) = start(Server::builder().notifications_enabled(false)).await;
    wire.put(sequential("q", 1)).await;
    assert_eq!(wire.stored_batches(0, -1).await, []);
    for (shard, expected) in [(0, Reason::NotificationsNotEnabled), (1, Reason::NotLeader)] {
        assert_eq!(
            reason(&wire.subscribe(shard, None).await.error().await.unwrap()),
            Some(expected)
        );
    }
    let update: GetSequenceUpdatesResponse = wire.follow_sequence("q").await.message().await;
    assert_eq!(update.highest_sequence_key, sequence::key(b"q", 1));
}

#[tokio::test(start_paused = true)]
async fn only_sequence_keys_that_were_stored_are_announced() {
    let (_server, wire) = start(Server::builder()).await;
    let (mut updates, mut other) =
        (wire.follow_sequence("q").await, wire.follow_sequence("q").await);
    assert!(other.is_quiet().await);
    drop(other);
    wire.write(&puts([sequential("q", 1), sequential("q", 0)])).await.unwrap_err();
    wire.write(&puts([PutRequest { session_id: Some(9), ..sequential("q", 1) }])).await.unwrap();
    assert!(updates.is_quiet().await);
    wire.put(sequential("q", 5)).await;
    let update: GetSequenceUpdatesResponse = updates.message().await;
    assert_eq!(update.highest_sequence_key, sequence::key(b"q", 5));
}

#[tokio::test(start_paused = true)]
async fn a_call_ends_at_its_deadline_with_or_without_headers() {
    let (_server, wire) = start(Server::builder()).await;
    for start_offset_exclusive in [None, Some(-1)] {
        let mut call =
            wire.open(Method::GetNotifications, &[("grpc-timeout", "10M")]).await.unwrap();
        call.send(&NotificationsRequest { shard: 0, start_offset_exclusive });
        let start = Instant::now();
        assert_eq!(call.error().await.unwrap().code(), Code::DeadlineExceeded);
        assert_eq!(start.elapsed(), Duration::from_mins(10));
    }
}
