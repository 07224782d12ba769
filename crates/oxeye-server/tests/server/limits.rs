//! What is refused for its size, and what a caller that does not read can cost.

use bytes::Bytes;
use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_server::Server;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn the_largest_value_and_key_survive_a_checkpoint_and_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let (key, value) = (vec![b'%'; 64 << 10], Bytes::from(vec![7; 60 << 20]));
    let (server, wire) = start(Server::builder().data_dir(directory.path())).await;
    wire.put(indexed(PutRequest { value: value.clone(), ..put(&key, "") }, "i", &key)).await;
    until(async || metric(&server, "oxeye_server_checkpoints_total") == 1).await;
    server.shutdown().await;
    let (_server, wire) = start(Server::builder().data_dir(directory.path())).await;
    assert!(wire.get(0, &key).await.value == Some(value));
    assert!(wire.list(index_range("i", "", "z")).await == [key]);
}

#[tokio::test]
async fn a_message_past_the_limit_is_refused_from_its_header() {
    let (_server, wire) = start(Server::builder()).await;
    for (header, code, cause) in [
        ([0, 4, 0, 0, 1], Code::ResourceExhausted, "67108865 bytes; the limit is 67108864"),
        ([1, 0, 0, 0, 9], Code::Unimplemented, "compressed"),
    ] {
        let mut call = wire.open(Method::Write, &[]).await.unwrap();
        call.raw.send_bytes(bytes(header), false);
        let status = call.error().await.unwrap();
        assert!(status.code() == code && status.message().contains(cause), "{status:?}");
    }
}

#[tokio::test]
async fn a_write_past_a_limit_is_refused_whole() {
    let (_server, wire) = start(Server::builder()).await;
    let long = vec![b'k'; (64 << 10) + 1];
    let many_deltas = PutRequest { sequence_key_delta: vec![1; 1025], ..sequential("q", 1) };
    for (bad, cause) in [
        (vec![put(&long, "")], "65537 bytes in a key; the limit is 65536"),
        (vec![indexed(put("a", ""), "i", &long)], "bytes in a secondary key"),
        (vec![(0..1025).fold(put("a", ""), |put, _| indexed(put, "i", "k"))], "1025 index entries"),
        (vec![many_deltas], "1025 deltas"),
        (vec![PutRequest::default(); 250_000], "over 250000 operations"),
    ] {
        let status = wire.write(&puts([put("good", "")].into_iter().chain(bad))).await.unwrap_err();
        assert!(status.message().contains(cause), "{status:?}");
    }
    assert_eq!(wire.get(0, "__oxia/commit-offset").await.status(), Status::KeyNotFound);
}

#[tokio::test]
async fn a_small_write_that_expands_past_the_limit_is_refused_whole() {
    let (_server, wire) = start(Server::builder()).await;
    let entries = |put, count| (0..count).fold(put, |put, n| indexed(put, "i", format!("{n:04}")));
    let escaped = || put([b'%'; 64 << 10], "");
    let numbered = PutRequest { sequence_key_delta: vec![1; 1024], ..sequential("q", 1) };
    for bad in [
        vec![entries(escaped(), 1024)],
        vec![entries(escaped(), 171); 2],
        vec![entries(numbered, 1024); 4],
    ] {
        let status = wire.write(&puts([put("good", "")].into_iter().chain(bad))).await.unwrap_err();
        let cause = "sequence numbers in a request; the limit is 67108864";
        assert!(status.code() == Code::InvalidArgument, "{status:?}");
        assert!(status.message().contains(cause), "{status:?}");
    }
    assert_eq!(wire.get(0, "__oxia/commit-offset").await.status(), Status::KeyNotFound);
    wire.write(&puts((0..1000).map(|n| entries(put(format!("/users/{n}"), ""), 4)))).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_call_past_the_limit_of_a_connection_is_refused_at_once() {
    let (server, wire) = start(Server::builder()).await;
    let mut calls = Vec::new();
    for _ in 0..4096 {
        calls.push(wire.subscribe(0, Some(-1)).await);
    }
    assert_eq!(wire.write(&puts([])).await.unwrap_err().code(), Code::ResourceExhausted);
    drop(calls);
    until(async || server.control().open_calls(Method::GetNotifications) == 0).await;
    wire.put(put("a", "")).await;
}

#[tokio::test(start_paused = true)]
async fn an_unread_scan_is_not_read_ahead_blocks_no_writer_and_keeps_its_snapshot() {
    let (server, wire) = start(Server::builder()).await;
    let records = |value| puts((0..40).map(|key| put(format!("{key:02}"), vec![value; 1 << 20])));
    wire.write(&records(1)).await.unwrap();
    let mut scan = wire.start(Method::RangeScan, &range("", "")).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(metric(&server, "oxeye_server_read_items_total"), 2);
    wire.write(&records(2)).await.unwrap();
    let chunks = scan.rest::<RangeScanResponse>().await.unwrap();
    let values = chunks.iter().flat_map(|chunk| &chunk.records).map(|it| it.value()[0]);
    assert_eq!(values.collect::<Vec<_>>(), [1; 40]);
}

#[tokio::test]
async fn an_unread_scan_is_ended_before_its_snapshot_can_fill_the_disk() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire) =
        start(Server::builder().data_dir(directory.path()).cache_size(TINY_CACHE)).await;
    wire.write(&puts((0..4).map(|key| put([key], vec![0; 2 << 20])))).await.unwrap();
    let mut scan = wire.start(Method::RangeScan, &range("", "")).await.unwrap();
    until(async || metric(&server, "oxeye_server_read_items_total") == 1).await;
    until(async || {
        wire.put(put("filler", [0; TINY_CACHE / 4])).await;
        server.control().open_calls(Method::RangeScan) == 0
    })
    .await;
    assert!(metric(&server, "oxeye_server_checkpoints_total") >= 64);
    assert_eq!(scan.error().await.unwrap().code(), Code::Aborted);
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_never_reads_has_nothing_queued_for_it_and_blocks_nobody() {
    let (server, wire) = start(Server::builder()).await;
    let (mut idle, mut active) =
        (wire.subscribe(0, Some(-1)).await, wire.subscribe(0, Some(-1)).await);
    for offset in 0..200 {
        wire.put(put([b'k'; 50_000], "")).await;
        assert_eq!(active.batch().await.offset, offset);
    }
    // Trimming takes away whatever the server has not yet handed to the connection.
    server.control().trim_notifications(0, Some(198));
    let mut held = 0;
    while idle.batch().await.offset < 199 {
        held += 50_000;
    }
    assert!(held < 2 << 20, "{held} bytes were held");
}

#[tokio::test(start_paused = true)]
async fn a_write_stream_whose_replies_are_not_read_stops_being_read() {
    let (server, wire) = start(Server::builder()).await;
    let mut writes = wire.write_stream(0).await.unwrap();
    let echoed = PutRequest { client_identity: Some(bytes([b'c'; 10_000])), ..put("a", "") };
    (0..1500).for_each(|_| writes.send(&puts([echoed.clone()])));
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert!((100..200).contains(&metric(&server, "oxeye_server_writes_total")));
    writes.raw.send_bytes(Bytes::new(), true);
    assert_eq!(writes.rest::<WriteResponse>().await.unwrap().len(), 1500);
}
