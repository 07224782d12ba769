//! Writes that hurt or mislead Oxia v0.17.1, and must not do so here.

use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_server::Server;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn no_write_changes_the_servers_own_keys() {
    for order in ORDERS {
        let (_server, wire) = start(
            Server::builder().features(V0_17_1).key_order(order).notifications_enabled(false),
        )
        .await;
        let session = wire.create_session(0, 60_000).await.unwrap();
        wire.write(&puts([put("a", ""), put("/".repeat(40_000), "")])).await.unwrap();
        let own_keys = async || wire.list(internal_range("__oxia/", "")).await;
        let before = own_keys().await;
        let deletion = WriteRequest { deletes: vec![delete("__oxia/term")], ..puts([]) };
        for request in [puts([put("__oxia/term", "")]), puts([sequential("__oxia/q", 1)]), deletion]
        {
            assert_eq!(wire.write(&request).await.unwrap_err().code(), Code::InvalidArgument);
        }
        for (end, left) in [("", 2), ("__oxia/z/z/z/z", 0)] {
            wire.write(&WriteRequest { delete_ranges: vec![delete_range("", end)], ..puts([]) })
                .await
                .unwrap();
            assert_eq!(wire.list(range("", "")).await.len(), left);
        }
        assert_eq!(own_keys().await, before);
        assert!(wire.session(Method::CloseSession, 0, session).await);
    }
}

#[tokio::test]
async fn nothing_applies_behind_a_failed_write_and_the_server_still_restarts() {
    let directory = tempfile::tempdir().unwrap();
    let (server, wire) =
        start(Server::builder().features(V0_17_1).data_dir(directory.path())).await;
    for (failing, code) in
        [(put("__oxia/x", ""), Code::InvalidArgument), (sequential("q", 0), Code::Unknown)]
    {
        let mut writes = wire.write_stream(0).await.unwrap();
        writes.send(&puts([put("before", "")]));
        writes.send(&puts([put("with", ""), failing]));
        writes.send(&puts([put("behind", "")]));
        writes.message::<WriteResponse>().await;
        assert_eq!(writes.next::<WriteResponse>().await.unwrap_err().code(), code);
    }
    server.shutdown().await;
    let (_server, wire) = start(Server::builder().data_dir(directory.path())).await;
    assert_eq!(wire.list(range("", "")).await, ["before"]);
}

#[tokio::test]
async fn a_range_hides_neither_a_wider_range_nor_a_put_that_it_leaves() {
    let (_server, wire) = start(Server::builder()).await;
    let ranges = [("a", "c"), ("a", "m"), ("a", "b"), ("x", "x")];
    let delete_ranges = ranges.map(|(start, end)| delete_range(start, end)).into();
    wire.write(&WriteRequest { delete_ranges, ..puts([put("x", "")]) }).await.unwrap();
    let batch = wire.stored_batches(0, -1).await.remove(0);
    assert_eq!(keys_of(&batch), ["a", "x"]);
    let [range, created] = [0, 1].map(|index| batch.notifications[index].value.clone().unwrap());
    assert_eq!(
        (range.key_range_last(), created.r#type()),
        (&b"m"[..], NotificationType::KeyCreated)
    );
}

#[tokio::test]
async fn extreme_overrides_and_broken_messages_do_no_harm() {
    let (_server, wire) = start(Server::builder()).await;
    let most = Some(i64::MAX);
    wire.put(PutRequest {
        override_version_id: most,
        override_modifications_count: most,
        ..put("a", "")
    })
    .await;
    for garbage in [&b"\0\0\0\0\x02\x12\x7F"[..], b"\0\0\0\0\x09cut", b"\0\0", b""] {
        let mut call = wire.open(Method::Write, &[]).await.unwrap();
        call.raw.send_bytes(bytes(garbage), true);
        assert_eq!(call.error().await.unwrap().code(), Code::Internal);
    }
    assert_eq!(wire.put(put("a", "")).await.version_id, 0);
}
