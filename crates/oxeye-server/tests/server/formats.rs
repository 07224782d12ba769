//! A data directory of each format version, which every later version must open.
//!
//! The files under `tests/formats` never change. Each directory was made by [`fill`] on a server
//! with two shards and the smallest cache, so that it has both a table and a log. `1-killed` then
//! took [`LAST_WRITES`] more writes on shard 1, and its process was killed within a checkpoint.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use oxeye_proto::messages::{GetResponse, PutRequest, RangeRequest, WriteRequest};
use oxeye_proto::method::Method;
use oxeye_server::{Builder, Server, salvage, verify};

use crate::files::{Files, read_files, write_files};
use crate::support::*;
use crate::wire::Wire;

const LAST_WRITES: usize = 14;

fn sample(name: &str) -> Files {
    read_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(name))
}

fn builder() -> Builder {
    Server::builder().shards(2).notifications_retention(Duration::from_hours(1_000_000))
}

/// Returns the id of its session.
async fn fill(wire: &Wire) -> i64 {
    let session = wire.create_session(0, 300_000).await.unwrap();
    for round in 0..15 {
        let key = |name: &str| format!("/{name}/{round}");
        let request = puts([
            put(key("plain"), [round; 1000]),
            put([b"/odd\0\xff".as_slice(), &[round]].concat(), ""),
            put("/overwritten", [round]),
            indexed(put(key("indexed"), "i"), "name", [b'z' - round]),
            ephemeral(key("ephemeral"), session),
            sequential("/queue", 2),
        ]);
        let deletes = vec![delete(format!("/plain/{}", round / 4))];
        wire.write(&WriteRequest { deletes, ..request }).await.unwrap();
    }
    let second = puts([PutRequest { partition_key: Some(bytes("p")), ..put("/second", "shard") }]);
    wire.write(&WriteRequest { shard: Some(1), ..second }).await.unwrap();
    session
}

/// All that a client can read, but for times.
async fn contents(wire: &Wire) -> impl PartialEq + std::fmt::Debug + use<> {
    let timeless = |mut record: GetResponse| {
        let version = record.version.as_mut().unwrap();
        (version.created_timestamp, version.modified_timestamp) = (0, 0);
        record
    };
    let records: Vec<_> = wire.scan(range("", "")).await.into_iter().map(timeless).collect();
    let batches = wire.stored_batches(0, -1).await.into_iter();
    let events: Vec<_> = batches.map(|batch| (batch.offset, batch.notifications)).collect();
    assert!(records.len() > 30 && events.len() > 15);
    let second = timeless(wire.get(1, "/second").await);
    (records, events, wire.list(index_range("name", "", "~")).await, second)
}

async fn assert_whole(directory: &Path, name: &str) {
    let ((server, opened), (_new, fresh)) =
        (start(builder().data_dir(directory)).await, start(builder()).await);
    let session = fill(&fresh).await;
    assert_eq!(contents(&opened).await, contents(&fresh).await);
    let last = opened.list(RangeRequest { shard: Some(1), ..range("/last/", "/last//") }).await;
    assert_eq!(last.len(), if name == "1-killed" { LAST_WRITES } else { 0 });

    for wire in [&opened, &fresh] {
        wire.put(sequential("/queue", 1)).await;
        assert!(wire.session(Method::CloseSession, 0, session).await);
    }
    assert_eq!(contents(&opened).await, contents(&fresh).await);
    server.shutdown().await;
    assert!(verify(directory).unwrap().damage.is_empty() && !directory.join("table.redb").exists());
}

#[tokio::test]
async fn each_format_opens_whole_and_goes_on_where_it_stopped() {
    for name in ["1", "1-killed", "2"] {
        let directory = write_files(&sample(name));
        assert!(verify(directory.path()).unwrap().damage.is_empty());
        assert_whole(directory.path(), name).await;
    }
}

#[tokio::test]
async fn a_migration_survives_a_kill_at_any_step() {
    for name in ["1", "1-killed"] {
        for steps in 0.. {
            let (directory, left) = (write_files(&sample(name)), AtomicI32::new(steps));
            let doomed = builder().data_dir(directory.path()).intercept_files(move |_, _| {
                if left.fetch_sub(1, SeqCst) > 0 { Ok(()) } else { Err(io::Error::other("killed")) }
            });
            let has_started = doomed.start().await.is_ok();
            assert_whole(directory.path(), name).await;
            if has_started {
                assert!(steps > 10);
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_migrated_directory_that_gets_its_old_format_file_back_is_refused_and_salvaged() {
    let directory = write_files(&sample("1"));
    builder().data_dir(directory.path()).start().await.unwrap().shutdown().await;
    let mut files = read_files(directory.path());
    files.insert("oxeye-format".into(), sample("1")["oxeye-format"].clone());
    let (directory, saved) = (write_files(&files), tempfile::tempdir().unwrap());
    let error = builder().data_dir(directory.path()).start().await.unwrap_err();
    assert!(error.to_string().ends_with("oxeye-format is older than the other files"), "{error}");
    assert!(!salvage(directory.path(), saved.path()).unwrap().has_loss);
    assert_whole(saved.path(), "1").await;
}

#[tokio::test]
async fn a_directory_of_format_1_that_is_refused_stays_as_it_is() {
    let mut random = fastrand::Rng::with_seed(1);
    let directory = write_files(&sample("1"));
    let error = builder().shards(3).data_dir(directory.path()).start().await.unwrap_err();
    assert!(error.to_string().contains("its shard count is 2, not 3"), "{error}");
    assert!(read_files(directory.path()) == sample("1"));
    let mut refused = 0;
    for name in
        ["1", "1-killed"].into_iter().cycle().take(setting("OXEYE_DAMAGES", 160) as usize / 4)
    {
        let mut files = sample(name);
        let table = files.get_mut("table.redb").unwrap();
        let used: Vec<_> = (0..table.len()).filter(|&at| table[at] != 0).collect();
        table[random.choice(used).unwrap()] ^= 1 << random.u8(..8);
        let directory = write_files(&files);
        match builder().data_dir(directory.path()).start().await.map(drop) {
            Ok(()) => assert_whole(directory.path(), name).await,
            Err(error) => {
                assert!(error.to_string().contains("it is damaged: table.redb"), "{error}");
                assert!(read_files(directory.path()) == files);
                assert!(verify(directory.path()).unwrap().has_loss);
                refused += 1;
            }
        }
    }
    assert!(refused > 0);
}
