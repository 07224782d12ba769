//! Copies of a running server.

use std::cell::Cell;

use oxeye_proto::messages::*;
use oxeye_server::{ErrorKind, Server, backup, salvage, verify};

use crate::files::{read_files, write_files};
use crate::support::*;

/// Write `n` goes to shard `n % 2` once the one before is acknowledged, and holds `n` twenty times.
#[tokio::test]
async fn a_backup_under_load_is_one_state_of_all_shards_with_every_acknowledged_write() {
    let builder = || Server::builder().shards(2).cache_size(TINY_CACHE);
    let directory = tempfile::tempdir().unwrap();
    let (server, wire) = start(builder().data_dir(directory.path())).await;
    let acknowledged = Cell::new(0_u64);
    let writing = async {
        for n in 1_u64.. {
            let request = puts((0..20).map(|key| put([key], n.to_be_bytes().repeat(20))));
            wire.write(&WriteRequest { shard: Some(n as i64 % 2), ..request }).await.unwrap();
            acknowledged.set(n);
        }
    };
    let copying = async {
        for round in 1..=20 {
            until(async || acknowledged.get() >= 10 * round).await;
            let (copy, least) = (tempfile::tempdir().unwrap(), acknowledged.get());
            let (from, to) = (directory.path().to_owned(), copy.path().to_owned());
            match round % 4 {
                0 => server.backup(to).await.unwrap(),
                _ => tokio::task::spawn_blocking(|| backup(from, to)).await.unwrap().unwrap(),
            }
            let (_restored, wire) = start(builder().data_dir(copy.path())).await;
            let mut latest = [0; 2];
            for (shard, latest) in (0..).zip(&mut latest) {
                let records = wire.scan(RangeRequest { shard: Some(shard), ..range("", "") }).await;
                assert!(
                    records.len() == 20 && records.iter().all(|it| it.value == records[0].value)
                );
                *latest = u64::from_be_bytes(*records[0].value().first_chunk().unwrap());
            }
            assert!(latest[0].abs_diff(latest[1]) == 1 && latest[0].max(latest[1]) >= least);
        }
    };
    tokio::select! {
        () = writing => unreachable!(),
        () = copying => assert!(metric(&server, "oxeye_server_merges_total") > 0),
    }
}

#[tokio::test]
async fn a_server_in_memory_is_backed_up_with_its_namespaces_and_nothing_is_overwritten() {
    let (server, wire) = start(Server::builder().namespaces(["a:2", "b"])).await;
    wire.write(&WriteRequest { shard: Some(2), ..puts([put("k", "v")]) }).await.unwrap();
    let copy = tempfile::tempdir().unwrap();
    server.backup(copy.path()).await.unwrap();
    let (report, files) = (verify(copy.path()).unwrap(), read_files(copy.path()));
    assert_eq!((report.records, report.namespaces), (Some(1), vec!["a:2".into(), "b:1".into()]));
    for error in [
        server.backup(copy.path()).await.unwrap_err(),
        backup(copy.path(), copy.path()).unwrap_err(),
        salvage(copy.path(), copy.path()).unwrap_err(),
    ] {
        assert!(error.to_string().ends_with("it is not empty"), "{error}");
    }
    assert!(read_files(copy.path()) == files);
    let (_restored, wire) = start(Server::builder().namespaces(["b"]).data_dir(copy.path())).await;
    assert_eq!(wire.get(2, "k").await.value(), b"v");
    assert_eq!(verify(copy.path()).unwrap_err().kind(), ErrorKind::DirectoryInUse);
}

#[tokio::test]
async fn a_backup_of_damaged_data_fails_and_no_server_starts_on_what_it_leaves() {
    let (server, wire) = start(Server::builder()).await;
    wire.put(put("large", vec![7; 100_000])).await;
    let [whole, copy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    server.backup(whole.path()).await.unwrap();
    let mut files = read_files(whole.path());
    files.get_mut("table-1-1").unwrap()[50_000] ^= 1;
    let error = backup(write_files(&files).path(), copy.path()).unwrap_err();
    assert!(error.to_string().contains("table-1-1 has a bad checksum"), "{error}");
    let error = Server::builder().data_dir(copy.path()).start().await.unwrap_err();
    assert!(error.to_string().ends_with("it is a copy that was not finished"), "{error}");
}
