//! Data directories that must be refused, and left as they are.

use std::fs;

use oxeye_server::{Builder, ErrorKind, KeyOrder, Server};
use tempfile::TempDir;

use crate::files::{read_files, tables};
use crate::support::*;

async fn assert_refused(builder: Builder, directory: &TempDir, kind: ErrorKind, cause: &str) {
    let before = read_files(directory.path());
    let error = builder.data_dir(directory.path()).start().await.unwrap_err();
    let place = directory.path().display();
    assert_eq!(error.to_string(), format!("cannot use the data directory {place}: {cause}"));
    assert_eq!(error.kind(), kind);
    assert!(read_files(directory.path()) == before, "the directory was changed");
}

async fn used(builder: Builder, writes: usize) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire) = start(builder.data_dir(directory.path())).await;
    for key in 0..writes {
        wire.put(put(key.to_string(), [b'v'; 2000])).await;
    }
    server.shutdown().await;
    directory
}

fn edit(directory: &TempDir, name: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    let path = directory.path().join(name);
    fs::write(&path, edit(fs::read(&path).unwrap())).unwrap();
}

#[tokio::test]
async fn a_directory_in_use_is_refused_until_its_server_is_dropped() {
    let directory = tempfile::tempdir().unwrap();
    let (first, wire) = start(Server::builder().data_dir(directory.path())).await;
    wire.put(put("a", "")).await;
    assert_refused(
        Server::builder(),
        &directory,
        ErrorKind::DirectoryInUse,
        "another server has it open",
    )
    .await;
    drop(first);
    let (_second, wire) = start(Server::builder().data_dir(directory.path())).await;
    assert_eq!(wire.list(range("", "")).await, ["a"]);
}

#[tokio::test]
async fn another_shard_count_key_order_or_format_is_refused() {
    let (directory, kind) = (used(Server::builder(), 1).await, ErrorKind::IncompatibleDirectory);
    assert_refused(
        Server::builder().shards(3),
        &directory,
        kind,
        "its shard count is 1, not 3, in the namespace default",
    )
    .await;
    let cause = r#"its key order is "hierarchical", not "natural""#;
    assert_refused(Server::builder().key_order(KeyOrder::Natural), &directory, kind, cause).await;
    edit(&directory, "oxeye-format", |_| b"version 3\n".into());
    assert_refused(
        Server::builder(),
        &directory,
        kind,
        "oxeye-format names format 3, and this server reads 1 to 2",
    )
    .await;
}

#[tokio::test]
async fn someone_elses_files_are_refused_but_a_fresh_volume_is_not() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["lost+found", "wal"] {
        fs::create_dir(directory.path().join(name)).unwrap();
    }
    let cause = r#"it holds "wal", and is not oxeye's"#;
    assert_refused(Server::builder(), &directory, ErrorKind::IncompatibleDirectory, cause).await;
    fs::remove_dir(directory.path().join("wal")).unwrap();
    Server::builder().data_dir(directory.path()).start().await.unwrap();
}

#[tokio::test]
async fn missing_parents_are_created_and_an_interrupted_creation_is_finished() {
    let directory = tempfile::tempdir().unwrap();
    Server::builder()
        .data_dir(directory.path().join("a/b"))
        .start()
        .await
        .unwrap()
        .shutdown()
        .await;
    fs::remove_dir_all(directory.path().join("a")).unwrap();
    for name in ["oxeye-format", "log-0"] {
        fs::write(directory.path().join(name), "").unwrap();
    }
    Server::builder().data_dir(directory.path()).start().await.unwrap();
}

#[tokio::test]
async fn damage_is_reported_and_not_taken_for_the_end_of_the_log() {
    let directory = used(Server::builder(), 3).await;
    edit(&directory, "log-0", |log| [&log[..40], &[!log[40]], &log[41..]].concat());
    let cause = "it is damaged: the acknowledged transactions 1 to 1 are in no table, and not whole in log-0 or log-1";
    assert_refused(Server::builder(), &directory, ErrorKind::Storage, cause).await;
    edit(&directory, "oxeye-format", |_| Vec::new());
    assert_refused(
        Server::builder(),
        &directory,
        ErrorKind::Storage,
        "it is damaged: oxeye-format is empty",
    )
    .await;
}

#[tokio::test]
async fn a_missing_file_is_not_taken_for_an_empty_one() {
    for name in ["table", "log-0", "log-1", "progress", "oxeye-format"] {
        let directory = used(Server::builder().cache_size(TINY_CACHE), 30).await;
        let file = if name == "table" {
            tables(directory.path()).into_iter().find(|it| it.starts_with("table-1-")).unwrap()
        } else {
            name.into()
        };
        fs::remove_file(directory.path().join(file)).unwrap();
        let error = Server::builder().data_dir(directory.path()).start().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Storage);
        assert!(error.to_string().contains(name), "{error}");
    }
}
