//! The memory for requests and replies.

use std::time::Duration;

use futures_util::future::join_all;
use oxeye_proto::frame;
use oxeye_proto::messages::*;
use oxeye_proto::method::{Method, UNPROCESSED_TRAILER};
use oxeye_server::Server;
use tokio::io::{AsyncReadExt, copy, duplex, split};
use tokio::time::sleep;
use tonic::Code;

use crate::support::*;
use crate::wire::{Call, Wire};

/// Of this, 3 MiB each are for large requests and large replies, and 1.75 for unread scans.
const BUDGET: usize = 16 << 20;
const LARGE: usize = 3 << 20;
const ITEMS_READ: &str = "oxeye_server_read_items_total";

async fn with_large_value() -> (Server, Wire) {
    let (server, wire) = start(Server::builder().request_memory(BUDGET)).await;
    wire.write(&puts([put("large", vec![7; LARGE]), put("small", vec![1; 100_000])]))
        .await
        .unwrap();
    (server, wire)
}

/// A connection on which each call takes only `window` bytes until it is read.
async fn connect_with_window(server: &Server, window: u32) -> Wire {
    let (ours, theirs) = duplex(1 << 16);
    server.serve_connection(theirs);
    Wire::with_window(ours, window).await.unwrap()
}

async fn start_get(wire: &Wire) -> Call {
    let gets = vec![get("large", KeyComparisonType::Equal)];
    wire.start(Method::Read, &ReadRequest { shard: Some(0), gets }).await.unwrap()
}

async fn assert_small_calls_go_on(wire: &Wire) {
    let start = tokio::time::Instant::now();
    let session = wire.create_session(0, 60_000).await.unwrap();
    assert!(wire.session(Method::KeepAlive, 0, session).await);
    assert_eq!(health(wire).await, ServingStatus::Serving);
    wire.put(put("other", vec![0; 100_000])).await;
    assert_eq!(wire.get(0, "small").await.value().len(), 100_000);
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn unread_replies_are_made_only_as_they_fit_and_all_come_once_they_are_read() {
    let (server, wire) = with_large_value().await;
    let mut calls = join_all((0..8).map(|_| start_get(&wire))).await;
    sleep(Duration::from_secs(1)).await;
    assert_eq!(metric(&server, ITEMS_READ), 1);
    assert_small_calls_go_on(&wire).await;
    wire.put(put("written", vec![0; LARGE])).await;
    for replies in join_all(calls.iter_mut().map(Call::rest::<ReadResponse>)).await {
        assert_eq!(replies.unwrap()[0].gets[0].value().len(), LARGE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_not_read_gives_way_only_when_another_needs_its_memory() {
    let (_server, wire) = with_large_value().await;
    let mut stalled = start_get(&wire).await;
    sleep(Duration::from_secs(3600)).await;
    assert!(stalled.rest::<ReadResponse>().await.is_ok());
    let mut stalled = start_get(&wire).await;
    sleep(Duration::from_secs(3600)).await;
    assert_eq!(wire.get(0, "large").await.value().len(), LARGE);
    assert!(stalled.rest::<ReadResponse>().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn large_requests_wait_their_turn_and_one_that_stalls_gives_way() {
    let (_server, wire) = with_large_value().await;
    let request = puts([put("written", vec![0; LARGE])]);
    let mut stalled = wire.open(Method::Write, &[]).await.unwrap();
    stalled.raw.send_bytes(frame::encode(&request).slice(..1000), false);
    sleep(Duration::from_secs(1)).await;
    let mut waiting = join_all((0..8).map(|_| wire.start(Method::Write, &request))).await;
    assert!(waiting[0].as_mut().unwrap().is_quiet().await);
    assert_small_calls_go_on(&wire).await;
    for call in waiting {
        assert!(call.unwrap().error().await.is_none());
    }
    assert_eq!(stalled.error().await.unwrap().code(), Code::ResourceExhausted);
}

#[tokio::test(start_paused = true)]
async fn waiting_for_memory_is_bounded_in_bytes_and_time() {
    let (_server, wire) = with_large_value().await;
    let mut calls = Vec::new();
    for _ in 0..20 {
        let mut call = wire.open(Method::Write, &[]).await.unwrap();
        let start = [&[0, 0, 0x30, 0, 0][..], &[0; 200_000]].concat();
        call.raw.send_bytes(start.into(), false);
        sleep(Duration::from_millis(1)).await;
        calls.push(call);
    }
    let start = tokio::time::Instant::now();
    for (index, seconds) in [(19, 0), (9, 29)] {
        let status = calls[index].error().await.unwrap();
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert!(status.metadata().contains_key(UNPROCESSED_TRAILER));
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn unread_small_replies_give_way_oldest_first_and_new_ones_go_on() {
    let (server, _) = with_large_value().await;
    let (narrow, wire) = (connect_with_window(&server, 100).await, connect(&server).await);
    wire.put(put("tiny", [0; 10_000])).await;
    let gets = vec![get("tiny", KeyComparisonType::Equal)];
    let (request, mut calls) = (ReadRequest { shard: Some(0), gets }, Vec::new());
    for _ in 0..200 {
        calls.push(narrow.start(Method::Read, &request).await.unwrap());
        sleep(Duration::from_millis(1)).await;
    }
    assert_small_calls_go_on(&wire).await;
    assert!(calls[0].error().await.is_some());
    assert!(calls[199].error().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn an_unread_read_holds_up_no_write_and_gives_up_the_memory_of_its_request() {
    let (server, wire) = with_large_value().await;
    wire.put(put("tiny", [0; 10_000])).await;
    // With this, the read's replies are too small for a charge.
    let _hog = start_get(&wire).await;
    let narrow = connect_with_window(&server, 100).await;
    let gets = |key| vec![get(key, KeyComparisonType::Equal); 20_000];
    let _stalled =
        narrow.start(Method::Read, &ReadRequest { shard: Some(0), gets: gets("tiny") }).await;
    sleep(Duration::from_secs(1)).await;
    let start = tokio::time::Instant::now();
    wire.write(&puts(vec![put("written", ""); 20_000])).await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert_eq!(wire.read(0, gets("none")).await.unwrap().len(), 20_000);
}

#[tokio::test]
async fn a_write_stream_goes_on_when_replies_that_came_while_it_waited_are_taken() {
    let directory = tempfile::tempdir().unwrap();
    let (server, _) = start(Server::builder().data_dir(directory.path())).await;
    let mut writes = connect_with_window(&server, 4000).await.write_stream(0).await.unwrap();
    // More than it reads ahead, so that it waits for room while replies are still to come.
    (0..100).for_each(|_| writes.send(&puts(vec![put("a", ""); 500])));
    for _ in 0..100 {
        let reply =
            tokio::time::timeout(Duration::from_secs(60), writes.message::<WriteResponse>());
        assert_eq!(reply.await.unwrap().puts.len(), 500);
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_does_not_read_its_socket_loses_its_connection_when_memory_is_needed() {
    let (server, wire) = with_large_value().await;
    let ((ours, near), (far, theirs)) = (duplex(1 << 16), duplex(1 << 16));
    server.serve_connection(theirs);
    let ((mut from_us, mut to_us), (mut from_server, mut to_server)) = (split(near), split(far));
    tokio::spawn(async move { copy(&mut from_us, &mut to_server).await });
    let stalled = Wire::over(ours).await.unwrap();
    let _call = start_get(&stalled).await;
    copy(&mut (&mut from_server).take(100_000), &mut to_us).await.unwrap();
    assert_eq!(wire.get(0, "large").await.value().len(), LARGE);
    assert_eq!(metric(&server, "oxeye_server_open_connections"), 1);
}

#[tokio::test(start_paused = true)]
async fn requests_of_many_tiny_operations_count_as_what_they_decode_to() {
    let (server, wire) = with_large_value().await;
    wire.put(put("", [0; 10_000])).await;
    let _hog = start_get(&wire).await;
    let narrow = connect_with_window(&server, 100).await;
    let request =
        ReadRequest { shard: Some(0), gets: vec![get("", KeyComparisonType::Equal); 200] };
    let _calls = join_all((0..100).map(|_| narrow.start(Method::Read, &request))).await;
    sleep(Duration::from_secs(1)).await;
    let served = metric(&server, ITEMS_READ);
    assert!((5..50).contains(&served), "{served}");
}

#[tokio::test(start_paused = true)]
async fn small_requests_are_bounded_too_and_tiny_ones_still_go_on() {
    let (_server, wire) = with_large_value().await;
    let request = puts([put("written", vec![0; 200_000])]);
    let mut stalled = Vec::new();
    for _ in 0..6 {
        let mut call = wire.open(Method::Write, &[]).await.unwrap();
        call.raw.send_bytes(frame::encode(&request).slice(..1000), false);
        stalled.push(call);
    }
    sleep(Duration::from_secs(1)).await;
    let mut waiting = wire.start(Method::Write, &request).await.unwrap();
    assert!(waiting.is_quiet().await);
    wire.put(put("tiny", "")).await;
    assert!(waiting.is_quiet().await);
    assert!(waiting.error().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn the_reply_to_a_large_write_gives_way_too() {
    let (_server, wire) = with_large_value().await;
    let echoed = PutRequest { client_identity: Some(vec![b'c'; LARGE].into()), ..put("a", "") };
    let _stalled = wire.start(Method::Write, &puts([echoed])).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    assert_eq!(wire.put(put("written", vec![0; LARGE])).await.modifications_count, 0);
}

#[tokio::test(start_paused = true)]
async fn a_scan_that_waits_for_its_first_message_holds_no_snapshot() {
    let (_server, wire) = with_large_value().await;
    let stalled = start_get(&wire).await;
    sleep(Duration::from_secs(1)).await;
    let mut scan = wire.start(Method::RangeScan, &range("", "m")).await.unwrap();
    assert!(scan.is_quiet().await);
    wire.put(put("added", "")).await;
    drop(stalled);
    let chunks = scan.rest::<RangeScanResponse>().await.unwrap();
    let keys: Vec<_> = chunks.iter().flat_map(|it| &it.records).map(GetResponse::key).collect();
    assert_eq!(keys, [b"added", b"large"]);
}

#[tokio::test]
async fn unread_scans_keep_only_so_many_old_changes_in_memory() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Server::builder().request_memory(BUDGET).cache_size(16 << 20);
    let (server, wire) = start(builder.data_dir(directory.path())).await;
    let checkpoint = async || {
        let done = || metric(&server, "oxeye_server_checkpoints_total");
        let before = done();
        wire.put(put("~", vec![0; 6 << 20])).await;
        until(async || done() > before).await;
    };
    let mut scans = Vec::new();
    // The scans of the first generation share their room, and leave too little for the second.
    for (value, count) in [(1, 3), (2, 1)] {
        wire.write(&puts((0..30).map(|key| put([key], vec![value; 100_000])))).await.unwrap();
        for _ in 0..count {
            let before = metric(&server, ITEMS_READ);
            scans.push(wire.start(Method::RangeScan, &range("", "~")).await.unwrap());
            until(async || metric(&server, ITEMS_READ) > before).await;
        }
        checkpoint().await;
    }
    while server.control().open_calls(Method::RangeScan) > 3 {
        assert!(metric(&server, "oxeye_server_checkpoints_total") < 20);
        checkpoint().await;
    }
    assert_eq!(scans.pop().unwrap().error().await.unwrap().code(), Code::Aborted);
    for mut scan in scans {
        let chunks = scan.rest::<RangeScanResponse>().await.unwrap();
        let values = chunks.iter().flat_map(|chunk| &chunk.records).map(|it| it.value()[0]);
        assert_eq!(values.collect::<Vec<_>>(), [1; 30]);
    }
}

#[tokio::test]
async fn a_scan_that_is_read_slowly_needs_room_for_its_old_changes_too() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Server::builder().request_memory(BUDGET).cache_size(16 << 20);
    let (server, wire) = start(builder.data_dir(directory.path())).await;
    let checkpoints = || metric(&server, "oxeye_server_checkpoints_total");
    let (narrow, mut scans) = (connect_with_window(&server, 100_000).await, Vec::new());
    for first in [40, 80] {
        wire.write(&puts((first..first + 40).map(|key| put([key], vec![0; 400_000]))))
            .await
            .unwrap();
    }
    until(async || checkpoints() == 2).await;
    let outcome = 'rounds: loop {
        assert!(checkpoints() < 12, "every scan keeps its changes");
        if scans.len() < 2 {
            wire.write(&puts((0..40).map(|key| put([key], vec![0; 100_000])))).await.unwrap();
            scans.push(narrow.start(Method::RangeScan, &range("", "~")).await.unwrap());
        }
        for scan in &mut scans {
            if let Err(status) = scan.next::<RangeScanResponse>().await {
                break 'rounds status;
            }
        }
        let before = checkpoints();
        wire.put(put("~", vec![0; 6 << 20])).await;
        until(async || checkpoints() > before).await;
    };
    assert_eq!(outcome.code(), Code::Aborted);
}

#[tokio::test]
async fn a_range_delete_takes_many_index_entries_as_a_whole_and_refuses_too_many_scattered_ones() {
    let (_server, wire) = start(Server::builder()).await;
    let session = wire.create_session(0, 300_000).await.unwrap();
    let with_entries = |key: &str, secondary: &dyn Fn(usize) -> String| {
        let put = if key == "a1" { ephemeral(key, session) } else { put(key, "") };
        (0..1000).fold(put, |put, number| indexed(put, "i", secondary(number)))
    };
    let remove = async |start, end| {
        let request = WriteRequest { delete_ranges: vec![delete_range(start, end)], ..puts([]) };
        wire.write(&request).await.unwrap().delete_ranges[0].status()
    };
    // Each entry of `b0` and `b1` lies between two of the other's, and takes over 100 kB.
    for key in ["b0", "b1"] {
        let long = |number| format!("b{number:03}{}", "-".repeat(65_000));
        wire.put(with_entries(key, &long)).await;
    }
    wire.put(indexed(put("b00", ""), "i", "b5")).await;
    for number in 0..70 {
        let key = format!("a{number}");
        wire.put(with_entries(&key, &|it| format!("{}{it}", ["a", "b5"][it / 999]))).await;
    }
    assert_eq!(remove("a", "b").await, Status::Ok);
    assert_eq!(wire.list(index_range("i", "", "c")).await.len(), 2001);
    let link = format!("__oxia/session/{session:016x}/a1");
    assert_eq!(wire.get(0, link).await.status(), Status::KeyNotFound);

    let long = |number| format!("b{number:03}{}", "+".repeat(65_000));
    wire.put(with_entries("b01", &long)).await;
    assert_eq!(remove("b0", "b1").await, Status::InvalidArgument);
    assert_eq!(wire.list(range("", "")).await, ["b0", "b00", "b01", "b1"]);
    assert_eq!(remove("b", "c").await, Status::Ok);
    assert_eq!(wire.list(index_range("i", "", "c")).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn many_scans_that_are_read_in_turn_all_advance() {
    let (_server, wire) = start(Server::builder().request_memory(BUDGET)).await;
    wire.write(&puts((0..300).map(|key| put(format!("{key:03}"), [0; 10_000])))).await.unwrap();
    let all = range("", "");
    let mut scans = join_all((0..30).map(|_| wire.start(Method::RangeScan, &all))).await;
    sleep(Duration::from_secs(1)).await;
    let start = tokio::time::Instant::now();
    for scan in scans.iter_mut().rev() {
        let chunks = scan.as_mut().unwrap().rest::<RangeScanResponse>().await.unwrap();
        assert_eq!(chunks.iter().map(|chunk| chunk.records.len()).sum::<usize>(), 300);
    }
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test]
async fn a_small_request_that_would_decode_to_a_huge_one_is_refused() {
    let (_server, wire) = start(Server::builder()).await;
    let secondary_indexes = vec![SecondaryIndex::default(); 1_100_000];
    let request = puts([PutRequest { secondary_indexes, ..put("a", "") }]);
    let status = wire.write(&request).await.unwrap_err();
    assert!(status.message().contains("decode to over 67108864 bytes"), "{status:?}");
}

#[tokio::test]
async fn the_end_of_a_session_with_many_long_keys_is_announced_in_several_batches() {
    let (_server, wire) = start(Server::builder()).await;
    let session = wire.create_session(0, 300_000).await.unwrap();
    let key = |number| format!("{number:03}").repeat(20_000);
    wire.write(&puts((0..300).map(|number| ephemeral(key(number), session)))).await.unwrap();
    assert!(wire.session(Method::CloseSession, 0, session).await);
    let batches = wire.stored_batches(0, 1).await;
    assert_eq!(batches.iter().map(|it| it.notifications.len()).collect::<Vec<_>>(), [280, 20]);
}

#[tokio::test(start_paused = true)]
async fn an_unread_reply_gives_its_memory_back_at_its_calls_deadline() {
    let (_server, wire) = with_large_value().await;
    let mut stalled = wire.open(Method::Read, &[("grpc-timeout", "2S")]).await.unwrap();
    stalled
        .send(&ReadRequest { shard: Some(0), gets: vec![get("large", KeyComparisonType::Equal)] });
    sleep(Duration::from_secs(3)).await;
    assert_eq!(wire.get(0, "large").await.value().len(), LARGE);
}

#[tokio::test(start_paused = true)]
async fn a_large_reply_behind_small_unread_ones_gives_way() {
    let (_server, wire) = with_large_value().await;
    let echoed = |bytes| {
        puts([PutRequest { client_identity: Some(vec![b'c'; bytes].into()), ..put("a", "") }])
    };
    let mut stalled = wire.write_stream(0).await.unwrap();
    for bytes in [100_000, 100_000, 100_000, LARGE] {
        stalled.send(&echoed(bytes));
    }
    sleep(Duration::from_secs(1)).await;
    assert_eq!(wire.put(put("written", vec![0; LARGE])).await.modifications_count, 0);
}
