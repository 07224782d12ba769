//! A write is sent again only if it is known not to have been applied.

use oxeye::ErrorKind;
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::WriteResponse;
use oxeye_testkit::{Code, End, Method, Reason, Status, run, simulate};
use tokio::time::{Instant, sleep};

use crate::common::{append, cluster, fails, move_on, value};
use crate::support::{Stage, key_on, millis, seconds};

const UNKNOWN: ErrorKind = ErrorKind::OutcomeUnknown;

#[test]
fn the_first_write_does_not_wait_for_headers_and_later_ones_share_its_stream() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/a", "1").await.unwrap();
        client.put("/a", "2").await.unwrap();
        let streams = stage.proxy.calls(Method::WRITES).log();
        assert!(matches!(&streams[..], [stream] if stream.requests == 2), "{streams:?}");
    });
}

#[test]
fn a_stream_that_timed_out_is_torn_down_before_the_next() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().request_timeout(seconds(1)).connect().await.unwrap();
        let held = stage.proxy.calls(Method::WriteStream).hold_replies();
        for _ in 0..100 {
            let error = fails(client.put("/a", "v").await, UNKNOWN, "no answer within 1s");
            assert!(error.cause().unwrap().cause().is_none(), "{error}");
        }
        held.lift();
        client.put("/a", "v").await.unwrap();
        let streams = stage.proxy.calls(Method::WriteStream).log();
        assert_eq!(streams.len(), 101);
        for pair in streams.windows(2) {
            assert!(pair[0].end == Some(End::Cancelled) && pair[0].ended <= Some(pair[1].started));
        }
    });
}

#[test]
fn a_lost_reply_makes_no_false_conflict_and_no_second_key() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        for put in [client.put("/a", "v").if_absent(), append(&client, "v")] {
            stage.proxy.calls(Method::WriteStream).drop_reply();
            let error = fails(put.await, UNKNOWN, "may or may not");
            assert_eq!((error.shard(), error.address()), (Some(0), Some(stage.proxy.address())));
            assert_eq!(error.cause().unwrap().kind(), ErrorKind::Unavailable);
        }
        assert_eq!(client.list().collect().await.unwrap(), ["/a", "/q-00000000000000000001"]);
    });
}

#[test]
fn a_repeatable_write_is_sent_again_but_never_conflicts_with_itself() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::WriteStream).drop_reply();
        assert_eq!(client.put("/a", "v").repeatable().await.unwrap().version.modifications, 1);
        stage.proxy.calls(Method::WriteStream).drop_reply();
        fails(client.put("/b", "v").if_absent().repeatable().await, UNKNOWN, "the record exists");
    });
}

#[test]
fn only_a_status_that_proves_a_write_unapplied_has_it_sent_again() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        let writes = || stage.proxy.calls(Method::WriteStream).times(1);
        for reason in [Reason::NotInitialized, Reason::NotLeader] {
            let refusal = writes().refuse(reason);
            append(&client, "v").await.unwrap();
            assert_eq!(refusal.count(), 1);
        }
        for status in
            [Status::from(Reason::ResourceUnavailable), Code::Unknown.into(), Code::Ok.into()]
        {
            writes().refuse(status);
            fails(append(&client, "v").await, UNKNOWN, "");
        }
        writes().refuse(Code::PermissionDenied);
        fails(append(&client, "v").await, ErrorKind::PermissionDenied, "\"/q\"");
        assert_eq!(client.list().collect().await.unwrap().len(), 2);
    });
}

#[test]
fn a_refusal_with_two_batches_unanswered_proves_nothing_about_either() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().max_batch_operations(1).connect().await.unwrap();
        append(&client, "0").await.unwrap();
        let stream = stage.proxy.open_calls(Method::WriteStream);
        stream.hold_replies();
        let first = append(&client, "1").send().await.unwrap();
        let second = append(&client, "2").send().await.unwrap();
        sleep(millis(10)).await;
        stream.cut(Reason::NotLeader);
        fails(first.await, UNKNOWN, "");
        fails(second.await, UNKNOWN, "");
        assert_eq!(client.list().collect().await.unwrap().len(), 3);
    });
}

#[test]
fn a_late_reply_goes_to_nobody_else() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().request_timeout(seconds(3)).connect().await.unwrap();
        client.put("/warm", "").await.unwrap();
        let held = stage.proxy.open_calls(Method::WriteStream).hold_replies();
        let error = fails(client.put("/late", "").await, UNKNOWN, "no answer within 3s");
        assert_eq!(error.cause().unwrap().kind(), ErrorKind::Timeout);
        let next = client.put("/next", "").send().await.unwrap();
        held.lift();
        let version = next.await.unwrap().version;
        assert_eq!(client.get("/next").await.unwrap().unwrap().version, version);
        assert_eq!(stage.proxy.calls(Method::WriteStream).count(), 2);
    });
}

#[test]
fn a_write_that_leaves_just_before_its_deadline_takes_no_other_down() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let builder = stage.builder().write_batches_in_flight(2).max_batch_operations(1);
        let client = builder.request_timeout(seconds(10)).connect().await.unwrap();
        client.put("/warm", "").await.unwrap();
        stage.proxy.calls(Method::WriteStream).delay(seconds(4));
        let mut early = Vec::new();
        for _ in 0..5 {
            early.push(client.put("/early", "").send().await.unwrap());
        }
        sleep(seconds(7)).await;
        let late = client.put("/late", "").send().await.unwrap();
        let start = Instant::now();
        fails(early.pop().unwrap().await, UNKNOWN, "no answer within 10s");
        assert!(start.elapsed() < millis(3200));
        late.await.unwrap();
    });
}

#[test]
fn a_reply_that_does_not_fit_its_batch_is_not_believed() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::WriteStream).rewrite(|mut reply: WriteResponse| {
            reply.puts[0].key = Some("/another-00000000000000000001".into());
            vec![reply]
        });
        fails(client.put("/a", "").await, UNKNOWN, "does not match");
        fails(append(&client, "").await, UNKNOWN, "does not match");
    });
}

#[test]
fn a_range_delete_that_only_some_shards_apply_is_no_plain_failure() {
    run(async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        let key = key_on(&client, 0, "/k");
        client.put(&key, "v").await.unwrap();
        stage.proxy.calls(Method::WriteStream).shard(1).refuse(Code::PermissionDenied);
        assert_eq!(fails(client.delete_range("/a", "/z").await, UNKNOWN, "").shard(), Some(1));
        assert_eq!(value(&client, &key).await, "-");
    });
}

#[test]
fn a_write_that_hangs_on_a_deposed_leader_is_given_up_soon_after_the_move() {
    simulate(0, async |network| {
        let (mut cluster, builder) = cluster(&network, 1).await;
        let client = builder.connect().await.unwrap();
        let silence = cluster.node(cluster.leader(0).unwrap()).calls(Method::WRITES).mute();
        let hanging = client.put("/a", "1").send().await.unwrap();
        silence.fired().await;
        move_on(&mut cluster, 0);
        let start = Instant::now();
        client.put("/a", "2").await.unwrap();
        assert!(start.elapsed() < seconds(2));
        fails(hanging.await, UNKNOWN, "the shard moved");
    });
}
