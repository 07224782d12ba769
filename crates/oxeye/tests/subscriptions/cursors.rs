//! A position can be saved and resumed elsewhere.

use oxeye::{Cursor, ErrorKind, GapReason, Notifications};
use oxeye_testkit::internal::RawClient;
use oxeye_testkit::internal::proto::messages::{PutRequest, WriteRequest};
use oxeye_testkit::{TestServer, run, simulate};
use tokio::time::sleep;

use crate::load::{Load, assert_seamless, expect_seamless, read_until_all, write_keys};
use crate::support::{Stage, builder, millis, seconds};
use crate::waits::{
    a_while, expect_gap, expect_key, expect_nothing, next, round_trip, until_trimmed,
};

/// Resumes on a new client from the cursor's text, as another process would.
async fn resume(stage: &Stage, cursor: &Cursor) -> Notifications {
    let cursor = cursor.to_string().parse().unwrap();
    stage.client().await.notifications().resume(cursor).await.unwrap()
}

#[test]
fn stopping_and_starting_under_load_misses_and_repeats_nothing() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let mut events = stage.client().await.notifications().await.unwrap();
        let (mut load, mut seen) = (Load::start(&stage.direct().await, "/load/"), Vec::new());
        for _ in 0..5 {
            load.advance(15).await;
            for _ in 0..20 {
                seen.extend(events.next_batch().await.unwrap().unwrap());
            }
            events.close().await;
            load.advance(10).await;
            events = resume(&stage, &events.cursor()).await;
        }
        let mut keys = load.finish().await;
        keys.retain(|key| !seen.iter().any(|event| event.key().is_some_and(|own| own == &**key)));
        seen.extend(read_until_all(&mut events, &keys).await);
        assert_seamless(&seen);
    });
}

#[test]
fn after_a_kill_only_what_followed_the_saved_cursor_is_repeated() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let writer = stage.direct().await;
        let mut events = stage.client().await.notifications().await.unwrap();
        round_trip(&writer, &mut events, "/saved").await;
        let saved = events.cursor();
        round_trip(&writer, &mut events, "/unsaved").await;
        let mut events = resume(&stage, &saved).await;
        expect_key(&mut events, "/unsaved").await;
        round_trip(&writer, &mut events, "/new").await;
    });
}

#[test]
fn a_cursor_never_passes_a_batch_that_is_half_read() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let mut events = stage.client().await.notifications().await.unwrap();
        let keys: Vec<_> = (100..200).map(|n| format!("/key/{n}")).collect();
        let put = |key: &String| PutRequest { key: key.clone().into(), ..Default::default() };
        let puts = keys.iter().map(put).collect();
        let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
        raw.write(&WriteRequest { shard: Some(0), puts, ..Default::default() }).await.unwrap();
        read_until_all(&mut events, &keys[..40]).await;
        // Checks confirm the call's position meanwhile, which is not the consumer's.
        sleep(seconds(6)).await;
        let mut events = resume(&stage, &events.cursor()).await;
        expect_seamless(&mut events, &keys).await;
        expect_nothing(&mut resume(&stage, &events.cursor()).await, a_while(&network)).await;
    });
}

#[test]
fn a_cursor_follows_what_a_filter_leaves_out_so_that_its_trimming_is_no_gap() {
    run(async |network| {
        let server = TestServer::builder().shards(3).notifications_retention(seconds(2));
        let stage = Stage::with(&network, server).await;
        let client = stage.client().await;
        let events = client.notifications().prefix("/wanted/").await.unwrap();
        write_keys(&client, "/other/", 30).await;
        until_trimmed(&client).await;
        round_trip(&client, &mut resume(&stage, &events.cursor()).await, "/wanted/a").await;
    });
}

#[test]
fn a_cursor_older_than_the_history_gives_a_gap_until_that_is_read() {
    run(async |network| {
        let server = TestServer::builder().notifications_retention(seconds(1));
        let stage = Stage::with(&network, server).await;
        let client = stage.client().await;
        let cursor = client.notifications().await.unwrap().cursor();
        client.put("/lost", "").await.unwrap();
        until_trimmed(&client).await;
        let unread = resume(&stage, &cursor).await;
        let mut events = resume(&stage, &unread.cursor()).await;
        expect_gap(&mut events, GapReason::Trimmed).await;
        round_trip(&client, &mut resume(&stage, &events.cursor()).await, "/after").await;
    });
}

#[test]
fn a_cursor_from_before_a_wipe_gives_a_gap() {
    run(async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let mut events = stage.client().await.notifications().await.unwrap();
        round_trip(&stage.direct().await, &mut events, "/old").await;
        events.close().await;
        sleep(millis(5)).await;
        stage.server.wipe().await.unwrap();
        let writer = stage.direct().await;
        for key in ["/a", "/b", "/c"] {
            writer.put(key, "").await.unwrap();
        }
        expect_gap(&mut resume(&stage, &events.cursor()).await, GapReason::Rewound).await;
    });
}

#[test]
fn a_cursor_resumes_at_a_new_leader() {
    simulate(0, async |network| {
        let mut cluster = TestServer::builder().network(&network).start_cluster(2).await.unwrap();
        let client = builder(&network, cluster.address()).connect().await.unwrap();
        let cursor = client.notifications().await.unwrap().cursor();
        cluster.move_shard(0, 1);
        client.put("/a", "").await.unwrap();
        expect_key(&mut client.notifications().resume(cursor).await.unwrap(), "/a").await;
    });
}

#[test]
fn a_cursor_that_lacks_some_shards_gives_a_gap_for_each_of_them() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let client = stage.client().await;
        let cursor = client.notifications().partition_key("foo").await.unwrap().cursor();
        assert_eq!(cursor.offsets().collect::<Vec<_>>(), [(0, -1)]);
        let mut events = resume(&stage, &cursor).await;
        let mut shards = [next(&mut events).await, next(&mut events).await].map(|gap| gap.shard());
        shards.sort();
        assert_eq!((shards, events.cursor().offsets().count()), ([1, 2], 3));
    });
}

#[test]
fn a_cursor_from_another_namespace_is_refused_by_name() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let cursor = stage.client().await.notifications().await.unwrap().cursor();
        let other = stage.builder().namespace("other").lazy().connect().await.unwrap();
        let error = other.notifications().resume(cursor).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidCursor);
        assert!(error.to_string().contains("\"default\", not from \"other\""), "{error}");
    });
}
