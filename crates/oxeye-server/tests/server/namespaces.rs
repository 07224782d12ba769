//! Several namespaces on one server.

use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_proto::refusal::Reason;
use oxeye_server::{ErrorKind, Server};

use crate::files::read_files;
use crate::support::*;
use crate::wire::Wire;

/// The ids of a namespace's shards, which must cover every hash.
async fn shards(wire: &Wire, name: &str) -> Result<Vec<i64>, tonic::Status> {
    let request = ShardAssignmentsRequest { namespace: name.into() };
    let mut call = wire.start(Method::GetShardAssignments, &request).await?;
    let namespaces = call.next::<ShardAssignments>().await?.unwrap().namespaces;
    assert_eq!(namespaces.len(), 1);
    let (shards, mut next) = (&namespaces[name].assignments, 0);
    for range in shards.iter().map(|shard| shard.int32_hash_range.as_ref().unwrap()) {
        assert_eq!(u64::from(range.min_hash_inclusive), next);
        next = u64::from(range.max_hash_inclusive) + 1;
    }
    assert_eq!(next, 1 << 32);
    Ok(shards.iter().map(|shard| shard.shard).collect())
}

#[tokio::test]
async fn each_has_its_own_shards_and_a_split_stays_within_it() {
    let builder = Server::builder().shards(2).namespaces(["default", "broker:4", "bookkeeper"]);
    let (server, wire) = start(builder).await;
    assert_eq!(shards(&wire, "default").await.unwrap(), [0, 1]);
    assert_eq!(shards(&wire, "broker").await.unwrap(), [2, 3, 4, 5]);
    assert_eq!(shards(&wire, "bookkeeper").await.unwrap(), [6, 7]);
    let status = shards(&wire, "other").await.unwrap_err();
    assert_eq!(reason(&status), Some(Reason::NamespaceNotFound));
    assert!(status.message().ends_with("are default, broker, bookkeeper"));
    server.control().split(1, oxeye_server::control::Split::Idle);
    assert_eq!(shards(&wire, "default").await.unwrap(), [0, 8, 9]);
}

#[tokio::test]
async fn a_later_start_can_add_one_and_leaving_one_out_never_deletes_it() {
    let directory = tempfile::tempdir().unwrap();
    let builder = |names: &[&str]| {
        Server::builder()
            .namespaces(names.to_vec())
            .cache_size(TINY_CACHE)
            .data_dir(directory.path())
    };
    let (server, wire) = start(builder(&["a:2"])).await;
    wire.put(put("k", "in a")).await;
    server.shutdown().await;

    let (server, wire) = start(builder(&["b"])).await;
    assert_eq!(shards(&wire, "b").await.unwrap(), [2]);
    assert!(shards(&wire, "a").await.is_err() && wire.write(&puts([])).await.is_err());
    until(async || {
        wire.write(&WriteRequest { shard: Some(2), ..puts([put("k", [0; 9000])]) }).await.unwrap();
        metric(&server, "oxeye_server_merges_total") > 0
    })
    .await;
    server.shutdown().await;

    let before = read_files(directory.path());
    let error = builder(&["c", "a:3"]).start().await.unwrap_err();
    assert!(
        error.to_string().ends_with("its shard count is 2, not 3, in the namespace a"),
        "{error}"
    );
    assert!(read_files(directory.path()) == before);

    let (_server, wire) = start(builder(&["c", "b", "a:2"])).await;
    assert_eq!(shards(&wire, "c").await.unwrap(), [3]);
    assert_eq!(shards(&wire, "a").await.unwrap(), [0, 1]);
    assert_eq!(wire.get(0, "k").await.value(), b"in a");
}

#[tokio::test]
async fn a_list_that_cannot_work_is_named() {
    let many: Vec<_> = (0..17).map(|number| format!("n{number}:1024")).collect();
    for (names, cause) in [
        (vec![], "at least one namespace"),
        (vec![""], r#""" cannot name a namespace"#),
        (vec!["a/b"], r#""a/b" cannot name a namespace"#),
        (vec!["a..b"], "cannot name a namespace"),
        (vec!["a:x"], r#""a:x" is not NAME or NAME:SHARDS"#),
        (vec!["a:0"], "shards must be 1 to 1024, not 0"),
        (vec!["a", "a:2"], "the namespace a is given twice"),
        (many.iter().map(String::as_str).collect(), "over 16384 shards in all"),
    ] {
        let error = Server::builder().namespaces(names).start().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidOption && error.to_string().contains(cause),
            "{error}"
        );
    }
}
