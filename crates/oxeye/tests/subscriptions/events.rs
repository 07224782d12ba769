//! What events say, in which order, and which of them a filter keeps.

use oxeye::{Event, Key, Notifications};
use oxeye_testkit::internal::RawClient;
use oxeye_testkit::internal::proto::messages::{DeleteRangeRequest, PutRequest, WriteRequest};
use oxeye_testkit::{KeyOrder, TestServer, run};

use crate::support::Stage;
use crate::waits::next;

/// Writes one batch as another client might: this one would cut it.
async fn write_batch(
    stage: &Stage,
    puts: &[&'static str],
    ranges: &[(&'static str, &'static str)],
) {
    let put = |&key: &&'static str| PutRequest { key: key.into(), ..Default::default() };
    let range = |&(start, end): &(&'static str, &'static str)| DeleteRangeRequest {
        start_inclusive: start.into(),
        end_exclusive: end.into(),
        ..Default::default()
    };
    let request = WriteRequest {
        shard: Some(0),
        puts: puts.iter().map(put).collect(),
        delete_ranges: ranges.iter().map(range).collect(),
        ..Default::default()
    };
    let raw = RawClient::connect(&stage.network, stage.server.address()).await.unwrap();
    raw.write(&request).await.unwrap();
}

async fn next_batch(events: &mut Notifications) -> Vec<String> {
    let text = |event: &Event| match event {
        Event::RangeDeleted { start, end, .. } => format!("{start}..{end}"),
        event => event.key().unwrap().to_string(),
    };
    events.next_batch().await.unwrap().unwrap().iter().map(text).collect()
}

#[test]
fn each_kind_of_change_has_its_event() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let mut events = client.notifications().await.unwrap();
        let created = client.put("a", "1").await.unwrap().version.id;
        let modified = client.put("a", "2").await.unwrap().version.id;
        client.put("a", "3").if_absent().await.unwrap_err();
        client.delete("a").await.unwrap();
        client.delete_range("a", "c").await.unwrap();
        let event = next(&mut events).await;
        assert!(
            matches!(event, Event::Created { version_id, offset: 0, .. } if version_id == created)
        );
        let event = next(&mut events).await;
        assert!(matches!(event, Event::Modified { version_id, .. } if version_id == modified));
        assert!(matches!(next(&mut events).await, Event::Deleted { offset: 3, shard: 0, .. }));
        assert_eq!(next_batch(&mut events).await, ["a..c"]);
    });
}

#[test]
fn range_deletes_come_last_and_pass_every_filter_that_they_might_reach() {
    for order in [KeyOrder::Hierarchical, KeyOrder::Natural] {
        run(async |network| {
            let stage = Stage::with(&network, TestServer::builder().key_order(order)).await;
            let client = stage.client().await;
            let mut all = client.notifications().await.unwrap();
            let mut prefixed = client.notifications().prefix("m").await.unwrap();
            let mut ranged = client.notifications().range("k", "n").await.unwrap();
            // Oxia reports this just as it would with a wider range from `a` that erases `m`.
            write_batch(&stage, &["b", "m", "z"], &[("a", "c")]).await;
            assert_eq!(next_batch(&mut all).await, ["b", "m", "z", "a..c"]);
            assert_eq!(next_batch(&mut prefixed).await, ["m", "a..c"]);
            assert_eq!(next_batch(&mut ranged).await, ["m", "a..c"]);
            write_batch(&stage, &["j", "k", "n"], &[("p", "q")]).await;
            assert_eq!(next_batch(&mut ranged).await, ["k"]);
        });
    }
}

#[test]
fn a_key_that_is_not_utf8_is_delivered_listed_and_scanned() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, key) = (stage.client().await, Key::from(b"/odd/\xC3\x28\xFE"));
        let mut events = client.notifications().prefix("/odd/").await.unwrap();
        let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
        raw.put(1, &key, "value").await.unwrap();
        assert_eq!(next(&mut events).await.key(), Some(&key));
        assert_eq!(client.range_scan().collect().await.unwrap()[0].key, key);
        assert_eq!(client.list().collect().await.unwrap(), [key]);
    });
}

#[test]
fn a_write_while_subscribing_is_either_read_or_delivered() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        for prefix in ["/a/", "/b/", "/c/", "/d/"] {
            let mut load = crate::load::Load::start(&stage.direct().await, prefix);
            load.advance(5).await;
            let mut events = client.notifications().prefix(prefix).await.unwrap();
            let stored = client.list().prefix(prefix).collect().await.unwrap();
            load.advance(5).await;
            let mut keys = load.finish().await;
            keys.retain(|key| !stored.iter().any(|own| own == &**key));
            crate::load::expect_seamless(&mut events, &keys).await;
        }
    });
}
