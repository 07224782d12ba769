//! The protocol of servers after Oxia v0.17.1.

use std::collections::BTreeSet;

use bytes::Bytes;
use fastrand::Rng;
use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_proto::order;
use oxeye_server::control::Features;
use oxeye_server::{KeyOrder, Server};

use crate::support::*;
use crate::wire::Wire;

fn ranges(ranges: impl IntoIterator<Item = DeleteRangeRequest>) -> WriteRequest {
    WriteRequest { delete_ranges: ranges.into_iter().collect(), ..puts([]) }
}

async fn list_through(wire: &Wire, range: RangeRequest) -> Vec<ListResponse> {
    let request = RangeRequest { end_inclusive: true, ..range };
    wire.start(Method::List, &request).await.unwrap().rest().await.unwrap()
}

#[tokio::test]
async fn the_key_order_is_announced() {
    for (builder, expected) in [
        (Server::builder(), KeySorting::Hierarchical),
        (Server::builder().key_order(KeyOrder::Natural), KeySorting::Natural),
        (Server::builder().features(V0_17_1), KeySorting::Unknown),
    ] {
        let (_server, wire) = start(builder).await;
        let request = ShardAssignmentsRequest::default();
        let mut call = wire.start(Method::GetShardAssignments, &request).await.unwrap();
        let assignments: ShardAssignments = call.message().await;
        assert_eq!(assignments.namespaces["default"].key_sorting(), expected);
    }
}

#[tokio::test]
async fn operations_apply_by_their_index_and_equal_ones_in_the_old_order() {
    let cases = [(Features::default(), 1, 2), (Features::default(), 0, 0), (V0_17_1, 1, 0)];
    for (features, op_index, left) in cases {
        let (_server, wire) = start(Server::builder().features(features)).await;
        let request = WriteRequest {
            deletes: vec![delete("x")],
            delete_ranges: vec![delete_range("a", "c")],
            ..puts(["b", "x"].map(|key| PutRequest { op_index, ..put(key, "") }))
        };
        wire.write(&request).await.unwrap();
        assert_eq!(wire.list(range("", "")).await.len(), left);
    }
}

/// A consumer that reads each key of an event again, and each range, misses no change.
#[tokio::test]
async fn the_events_of_ordered_operations_cover_every_change_with_one_entry_for_a_key() {
    const KEYS: [&str; 9] = ["", "a", "a\0", "b", "c", "a/", "a//", "b/x", "a//\0"];
    let orders = ORDERS.into_iter().zip([order::KeyOrder::Hierarchical, order::KeyOrder::Natural]);
    for (key_order, order) in orders {
        let (_server, wire) = start(Server::builder().key_order(key_order)).await;
        let covers = |start: &[u8], end: &[u8], key: &[u8]| {
            order.compare(start, key).is_le() && (end.is_empty() || order.compare(key, end).is_lt())
        };
        let mut random = Rng::with_seed(1);
        for round in 0..300 {
            wire.write(&puts(KEYS.map(|key| put(key, "")))).await.unwrap();
            let (mut request, mut expected) = (puts([]), BTreeSet::from(KEYS));
            for op_index in 0..random.u32(1..7) {
                let [key, end] = [(); 2].map(|()| random.choice(KEYS).unwrap());
                if random.bool() {
                    request.puts.push(PutRequest { op_index, ..put(key, "") });
                    expected.insert(key);
                } else {
                    let range = DeleteRangeRequest { op_index, ..delete_range(key, end) };
                    request.delete_ranges.push(range);
                    expected.retain(|it| !covers(key.as_bytes(), end.as_bytes(), it.as_bytes()));
                }
            }
            wire.write(&request).await.unwrap();
            let left: BTreeSet<_> = wire.list(range("", "")).await.into_iter().collect();
            assert_eq!(left, expected.iter().map(bytes).collect(), "{request:?}");
            let batch = wire.stored_batches(0, 2 * round).await.remove(0);
            assert!(keys_of(&batch).is_sorted_by(|a, b| a < b), "{batch:?}");
            let written = |key: &&str| request.puts.iter().any(|put| put.key == key);
            for key in KEYS.into_iter().filter(|key| written(key) || !expected.contains(key)) {
                let is_announced = batch.notifications.iter().any(|entry| {
                    match &entry.value.as_ref().unwrap().key_range_last {
                        Some(end) => covers(entry.key(), end, key.as_bytes()),
                        None => entry.key() == key.as_bytes(),
                    }
                });
                assert!(is_announced, "{key:?} in {batch:?} after {request:?}");
            }
        }
    }
}

#[tokio::test]
async fn an_included_end_is_confirmed_in_at_least_one_response() {
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        let records = [("", "j"), ("a", "k"), ("b", "k"), ("b\0", "k!")];
        wire.write(&puts(records.map(|(key, by)| indexed(put(key, ""), "i", by)))).await.unwrap();
        for (range, expected) in [
            (range("a", "b"), &["a", "b"][..]),
            (range("", ""), &[""]),
            (range("x", "y"), &[]),
            (index_range("i", "k", "k"), &["a", "b"]),
        ] {
            let keys: Vec<Bytes> = expected.iter().map(bytes).collect();
            let request = RangeRequest { end_inclusive: true, ..range.clone() };
            let mut call = wire.start(Method::RangeScan, &request).await.unwrap();
            let scanned: RangeScanResponse = call.message().await;
            assert!(scanned.end_inclusive && scanned.records.len() == keys.len());
            assert_eq!(
                list_through(&wire, range).await,
                [ListResponse { keys, end_inclusive: true }]
            );
        }
    }
    let (_server, wire) = start(Server::builder().features(V0_17_1)).await;
    wire.write(&puts([put("a", ""), put("b", "")])).await.unwrap();
    let excluded = ListResponse { keys: vec![bytes("a")], end_inclusive: false };
    assert_eq!(list_through(&wire, range("a", "b")).await, [excluded]);
}

#[tokio::test]
async fn a_range_delete_without_an_end_takes_the_records_and_one_into_internal_keys_is_invalid() {
    for order in ORDERS {
        let (_server, wire) = start(Server::builder().key_order(order)).await;
        wire.write(&puts(["a", "b", "c/d"].map(|key| put(key, "")))).await.unwrap();
        let request = ranges([delete_range("", "__oxia/z"), delete_range("b", "")]);
        let response = wire.write(&request).await.unwrap();
        let statuses: Vec<_> = response.delete_ranges.iter().map(|it| it.status()).collect();
        assert_eq!(statuses, [Status::InvalidArgument, Status::Ok]);
        assert_eq!(wire.list(range("", "")).await, ["a"]);
        let batch = wire.stored_batches(0, 0).await.remove(0);
        assert_eq!(keys_of(&batch), ["b"]);
        assert_eq!(batch.notifications[0].value.as_ref().unwrap().key_range_last, Some(bytes("")));
    }
}

#[tokio::test]
async fn on_a_write_stream_an_operation_past_a_limit_fails_alone() {
    let (_server, wire) = start(Server::builder()).await;
    let entries = |put, count| (0..count).fold(put, |put, n| indexed(put, "i", format!("{n}")));
    let mut writes = wire.write_stream(0).await.unwrap();
    for bad in [
        entries(put("many", ""), 1025),
        entries(put([b'%'; 64 << 10], ""), 1024),
        put([b'k'; (64 << 10) + 1], ""),
        put("__oxia/term", ""),
    ] {
        let request = puts([bad, put("with", "")]);
        writes.send(&WriteRequest { deletes: vec![delete("__oxia/term")], ..request });
        let response: WriteResponse = writes.message().await;
        let statuses = [response.puts[0].status(), response.puts[1].status()];
        assert_eq!(statuses, [Status::InvalidArgument, Status::Ok]);
        assert_eq!(response.deletes[0].status(), Status::InvalidArgument);
    }
    assert_eq!(wire.list(range("", "")).await, ["with"]);
    assert_eq!(wire.get(0, "__oxia/term").await.value(), b"0");
}

#[tokio::test]
async fn missing_deltas_can_count_as_zero_and_a_resumed_call_can_be_confirmed() {
    let features = Features { newer_fields: true, pads_deltas: true, confirms_resumed_calls: true };
    let (_server, wire) = start(Server::builder().features(features)).await;
    let first = PutRequest { sequence_key_delta: vec![1, 5], ..sequential("q", 1) };
    let response = wire.write(&puts([first, sequential("q", 1)])).await.unwrap();
    assert_eq!(response.puts[1].key(), b"q-00000000000000000002-00000000000000000005");
    let mut call = wire.subscribe(0, Some(-1)).await;
    assert_eq!(call.batch().await, NotificationBatch { offset: -1, ..Default::default() });
    assert_eq!(call.batch().await.offset, 0);
}
