//! What is deleted leaves the disk.

use std::time::Duration;

use oxeye_proto::messages::*;
use oxeye_server::{Builder, Server};

use crate::files::{size, tables};
use crate::support::*;

fn builder() -> Builder {
    Server::builder().cache_size(1 << 20).notifications_retention(Duration::from_millis(500))
}

fn key(number: usize) -> String {
    format!("/data/{number:06}")
}

async fn assert_shrinks(value_bytes: usize, batch: usize, removal: fn(usize) -> WriteRequest) {
    const BATCHES: usize = 24;
    let directory = tempfile::tempdir().unwrap();
    let (_server, wire) = start(builder().data_dir(directory.path())).await;
    wire.put(put("/kept", "1")).await;
    for first in (0..BATCHES * batch).step_by(batch) {
        wire.write(&puts((first..first + batch).map(|n| put(key(n), vec![1; value_bytes]))))
            .await
            .unwrap();
    }
    let written = (BATCHES * batch * value_bytes) as u64;
    assert!(size(directory.path()) > written);
    wire.write(&removal(BATCHES * batch)).await.unwrap();
    until(async || {
        assert_eq!(wire.get(0, "/kept").await.value(), b"1");
        size(directory.path()) < written / 4
    })
    .await;
}

#[tokio::test]
async fn the_directory_shrinks_however_the_data_goes() {
    tokio::join!(
        assert_shrinks(1000, 500, |count| {
            WriteRequest { delete_ranges: vec![delete_range(key(0), key(count))], ..puts([]) }
        }),
        assert_shrinks(1000, 500, |count| {
            WriteRequest { deletes: (0..count).map(key).map(delete).collect(), ..puts([]) }
        }),
        assert_shrinks(500_000, 1, |count| puts((0..count).map(|n| put(key(n), "")))),
    );
}

/// Scans would have to step over each of them.
#[tokio::test]
async fn many_small_deleted_records_go_even_beside_much_live_data() {
    let directory = tempfile::tempdir().unwrap();
    let (_server, wire) =
        start(builder().notifications_enabled(false).data_dir(directory.path())).await;
    let large = (0..4).map(|n| put([n], vec![0; 1 << 20]));
    wire.write(&puts(large.chain((0..2000).map(|n| put(key(n), ""))))).await.unwrap();
    until(async || tables(directory.path()) == ["table-1-2"]).await;
    let deletes = (0..2000).map(key).map(delete).collect();
    wire.write(&WriteRequest { deletes, ..puts([]) }).await.unwrap();
    until(async || tables(directory.path()) == ["table-1-3"]).await;
    let table = std::fs::read(directory.path().join("table-1-3")).unwrap();
    assert!(!table.windows(4).any(|bytes| bytes == b"data"));
}

#[tokio::test]
async fn a_queue_that_is_filled_and_drained_keeps_a_flat_size() {
    let directory = tempfile::tempdir().unwrap();
    let (_server, wire) =
        start(builder().notifications_enabled(false).data_dir(directory.path())).await;
    for round in 0..60 {
        let keys = || (round * 100..(round + 1) * 100).map(key);
        wire.write(&puts(keys().map(|key| put(key, [0; 5000])))).await.unwrap();
        wire.write(&WriteRequest { deletes: keys().map(delete).collect(), ..puts([]) })
            .await
            .unwrap();
        assert!(size(directory.path()) < 12 << 20, "round {round}");
    }
}
