//! A batch with range deletes is delivered in an order that gives the shard's state.

use oxeye::{Event, Notifications};
use oxeye_testkit::internal::proto::messages::{
    DeleteRangeRequest, Notification, NotificationBatch, NotificationType, PutRequest, WriteRequest,
};
use oxeye_testkit::internal::{CallsExt, RawClient};
use oxeye_testkit::{Code, Method, Network, Protocol, TestServer, run, simulate};
use tokio::time::sleep;

use crate::support::{Stage, millis};

/// Writes one batch as another client might. An operation is a key to put, or `start..end`.
async fn write(stage: &Stage, operations: &[&'static str]) {
    let mut batch = WriteRequest { shard: Some(0), ..Default::default() };
    for (op_index, operation) in (0..).zip(operations) {
        match operation.split_once("..") {
            None => {
                let key = (*operation).into();
                batch.puts.push(PutRequest { key, op_index, ..Default::default() })
            }
            Some((start, end)) => batch.delete_ranges.push(DeleteRangeRequest {
                start_inclusive: start.into(),
                end_exclusive: end.into(),
                op_index,
            }),
        }
    }
    let raw = RawClient::connect(&stage.network, stage.server.address()).await.unwrap();
    raw.write(&batch).await.unwrap();
}

async fn next_batch(events: &mut Notifications) -> Vec<String> {
    let text = |event: &Event| match event {
        Event::RangeDeleted { start, end, .. } => format!("{start}..{end}"),
        Event::Gap { reason, .. } => reason.to_string(),
        event => event.key().unwrap().to_string(),
    };
    events.next_batch().await.unwrap().unwrap().iter().map(text).collect()
}

async fn start(network: &Network, protocol: Protocol) -> (Stage, Notifications) {
    let stage = Stage::with(network, TestServer::builder().protocol(protocol)).await;
    let events = stage.client().await.notifications().await.unwrap();
    (stage, events)
}

#[test]
fn a_put_comes_after_a_range_delete_only_if_it_has_outlived_it() {
    for (protocol, expected) in [
        (Protocol::V0_17_1, ["/p/after", "/p/before", "z", "/p/../p//"]),
        (Protocol::Newer, ["/p/before", "z", "/p/../p//", "/p/after"]),
    ] {
        run(async |network| {
            let (stage, mut events) = start(&network, protocol).await;
            let mut filtered = stage.client().await.notifications().prefix("/p/b").await.unwrap();
            write(&stage, &["/p/before", "/p/../p//", "/p/after", "z"]).await;
            assert_eq!(next_batch(&mut events).await, expected);
            assert_eq!(next_batch(&mut filtered).await, ["/p/before", "/p/../p//"]);
        });
    }
}

#[test]
fn a_put_that_was_overwritten_since_has_outlived_the_range_all_the_same() {
    simulate(0, async |network| {
        let (stage, events) = start(&network, Protocol::Newer).await;
        let cursor = events.cursor();
        write(&stage, &["c", "a..d", "b"]).await;
        sleep(millis(5)).await;
        write(&stage, &["b", "c"]).await;
        let mut events = stage.client().await.notifications().resume(cursor).await.unwrap();
        assert_eq!(next_batch(&mut events).await, ["c", "a..d", "b"]);
    });
}

#[test]
fn a_range_without_an_end_is_told_only_where_it_deletes() {
    for (protocol, expected) in
        [(Protocol::V0_17_1, &["n"][..]), (Protocol::Newer, &["b..", "n"][..])]
    {
        run(async |network| {
            let (stage, mut events) = start(&network, protocol).await;
            write(&stage, &["a", "m"]).await;
            assert_eq!(next_batch(&mut events).await, ["a", "m"]);
            write(&stage, &["b..", "n"]).await;
            assert_eq!(next_batch(&mut events).await, expected);
        });
    }
}

#[test]
fn a_put_that_an_empty_range_hides_is_told() {
    run(async |network| {
        let (stage, mut events) = start(&network, Protocol::V0_17_1).await;
        // The embedded server tells the put. This is what Oxia sends.
        stage.proxy.calls(Method::GetNotifications).rewrite(|mut batch: NotificationBatch| {
            let (r#type, key_range_last) =
                (NotificationType::KeyRangeDeleted.into(), Some("a".into()));
            for entry in &mut batch.notifications {
                entry.value = Some(Notification {
                    r#type,
                    version_id: None,
                    key_range_last: key_range_last.clone(),
                });
            }
            vec![batch]
        });
        write(&stage, &["k", "k..a"]).await;
        assert_eq!(next_batch(&mut events).await, ["k..a", "k"]);
    });
}

#[test]
fn a_batch_whose_order_cannot_be_found_out_ends_in_a_gap() {
    simulate(0, async |network| {
        let (stage, mut events) = start(&network, Protocol::Newer).await;
        let gets = stage.proxy.new_calls(Method::Read).internal_keys(false);
        gets.refuse(Code::PermissionDenied);
        write(&stage, &["a..c", "x"]).await;
        assert_eq!(
            (next_batch(&mut events).await, gets.count()),
            (vec!["x".into(), "a..c".into()], 0)
        );
        write(&stage, &["a..c", "b"]).await;
        assert_eq!(next_batch(&mut events).await, ["b", "a..c", "unproved"]);
    });
}
