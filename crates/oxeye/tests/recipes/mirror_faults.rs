//! A mirror through lost history, cut reads, outages and splits.

use oxeye::{ErrorKind, State, Status};
use oxeye_proto::messages::{DeleteRangeRequest, PutRequest, WriteRequest};
use oxeye_testkit::internal::RawClient;
use oxeye_testkit::{Code, Cut, Method, Protocol, Split, TestServer, run, simulate};
use tokio::time::{sleep, timeout};

use crate::shared::{assert_converges, fill, keys, next_change, soon};
use crate::support::{Stage, builder, key_on, seconds};

#[test]
fn after_trimmed_history_only_that_shard_is_read_and_the_difference_is_reported() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 3).await;
        let (client, writer) = (stage.client().await, stage.direct().await);
        let [gone, changed, new] = ["/m/a", "/m/b", "/m/c"].map(|key| key_on(&client, 1, key));
        fill(&writer, "/m/", 50, b"v").await;
        writer.put(&gone, "1").await.unwrap();
        writer.put(&changed, "1").await.unwrap();
        let mirror = client.mirror("/m/").await.unwrap();
        let (_, mut changes) = mirror.changes().unwrap();

        let scans = stage.proxy.new_calls(Method::RangeScan).internal_keys(false);
        let (muted, held) =
            (stage.proxy.calls(Method::GetNotifications).mute(), scans.hold_replies());
        writer.delete(&gone).await.unwrap();
        writer.put(&changed, "2").await.unwrap();
        writer.put(&new, "3").await.unwrap();
        stage.server.store().trim_history(1);
        held.fired().await;
        assert_eq!(mirror.snapshot().unwrap().len(), 52);
        assert_eq!(mirror.status().shards[&1].state, State::Recovering);

        [muted, held].iter().for_each(|fault| fault.lift());
        for expected in [format!("-{gone}"), format!("{changed}=2"), format!("{new}=3")] {
            assert_eq!(next_change(&mut changes).await, expected);
        }
        assert!(timeout(seconds(60), changes.try_next()).await.is_err());
        assert!(scans.log().iter().all(|scan| scan.shard == Some(1)));
    });
}

#[test]
fn a_frozen_server_shows_in_the_status_while_reads_go_on() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        client.put("/m/a", "1").await.unwrap();
        let mirror = client.mirror("/m/").await.unwrap();
        let mut status = mirror.watch_status();
        assert!(mirror.status().is_live());

        stage.server.freeze().unwrap();
        let frozen = tokio::time::Instant::now().into_std();
        let is_down = |status: &Status| status.shards.values().all(|h| h.state == State::Unhealthy);
        for health in soon(status.wait_for(is_down)).await.unwrap().shards.values() {
            assert!(health.troubled_since.unwrap() >= frozen && health.last_error.is_some());
        }
        assert!(mirror.confirmed_at().unwrap() <= frozen);
        assert_eq!(mirror.get("/m/a").unwrap().unwrap().value, "1");

        stage.server.thaw().unwrap();
        soon(status.wait_for(Status::is_live)).await.unwrap();
        assert!(mirror.confirmed_at().unwrap() > frozen);
    });
}

#[test]
fn a_shard_whose_values_cannot_be_read_is_unhealthy_and_delays_no_other() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 2).await;
        let (client, writer) = (stage.client().await, stage.direct().await);
        let mirror = client.mirror("/m/").await.unwrap();
        let reads = stage.proxy.new_calls(Method::Read).internal_keys(false).shard(0);
        let refused = reads.refuse(Code::Unavailable);
        writer.put(key_on(&client, 0, "/m/"), "late").await.unwrap();
        writer.put(key_on(&client, 1, "/m/"), "prompt").await.unwrap();
        sleep(seconds(20)).await;
        assert_eq!(keys(&mirror.snapshot().unwrap()), [key_on(&client, 1, "/m/")]);
        let age = tokio::time::Instant::now().into_std() - mirror.confirmed_at().unwrap();
        assert!(age >= seconds(19), "{age:?}");

        let status = soon(mirror.watch_status().wait_for(|s| !s.is_healthy())).await.unwrap();
        assert_eq!(status.shards[&1].state, State::Live);
        refused.lift();
        assert_converges(&mirror, &writer, "/m/").await;
        soon(mirror.watch_status().wait_for(Status::is_live)).await.unwrap();
    });
}

#[test]
fn a_cut_list_or_scan_never_deletes_the_rest() {
    for cut in [Cut::NoStatus, Cut::from(Code::DataLoss)] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, writer) = (stage.client().await, stage.direct().await);
            fill(&writer, "/m/", 1000, b"v").await;
            let mirror = client.mirror("/m/").await.unwrap();
            let (_, mut changes) = mirror.changes().unwrap();
            for method in [Method::List, Method::RangeScan] {
                let reads = stage.proxy.new_calls(method).internal_keys(false).times(1);
                let fault = reads.cut_after_rows(400, cut.clone());
                if method == Method::List {
                    writer.delete_range("/m/0000", "/m/0001").await.unwrap();
                    assert_eq!(next_change(&mut changes).await, "-/m/0000");
                } else {
                    mirror.reload().await.unwrap();
                }
                assert_eq!(fault.count(), 1);
                assert!(timeout(seconds(60), changes.try_next()).await.is_err());
            }
            assert_eq!(mirror.snapshot().unwrap().len(), 999);
        });
    }
}

#[test]
fn a_mirror_whose_first_copy_cannot_be_read_is_never_handed_out() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 2).await;
        let client = stage.client().await;
        fill(&client, "/m/", 20, b"v").await;
        stage.proxy.new_calls(Method::RangeScan).shard(1).mute();
        assert_eq!(client.mirror("/m/").await.unwrap_err().kind(), ErrorKind::Timeout);
        stage.proxy.open_calls(Method::GetNotifications).wait_for(0).await;
    });
}

#[test]
fn a_late_answer_does_not_bring_a_deleted_key_back() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        let (client, writer) = (stage.client().await, stage.direct().await);
        let mirror = client.mirror("/m/").await.unwrap();
        let (_, mut changes) = mirror.changes().unwrap();
        let reads = || stage.proxy.new_calls(Method::Read).internal_keys(false);
        let held = reads().times(1).hold_replies();
        writer.put("/m/k", "1").await.unwrap();
        held.fired().await;
        sleep(seconds(1)).await;
        reads().delay(seconds(1));
        writer.put("/m/k", "2").await.unwrap();
        writer.delete("/m/k").await.unwrap();
        sleep(seconds(2)).await;
        held.lift();
        assert!(timeout(seconds(60), changes.try_next()).await.is_err());
        assert_eq!(mirror.get("/m/k").unwrap(), None);
    });
}

#[test]
fn a_range_delete_that_hides_a_wider_one_or_a_put_leaves_the_mirror_exact() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        for key in ["b", "k", "y", "zz"] {
            client.put(key, "v").await.unwrap();
        }
        let (whole, narrow) = (client.mirror("").await.unwrap(), client.mirror("k").await.unwrap());
        let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
        let range = |&(start, end): &(&'static str, &'static str)| DeleteRangeRequest {
            start_inclusive: start.into(),
            end_exclusive: end.into(),
            ..Default::default()
        };
        let batches =
            [("m", &[("a", "z"), ("a", "c")][..], &["zz"][..]), ("q", &[("q", "q")], &["q", "zz"])];
        for (put, ranges, left) in batches {
            let request = WriteRequest {
                shard: Some(0),
                puts: vec![PutRequest { key: put.into(), ..Default::default() }],
                delete_ranges: ranges.iter().map(range).collect(),
                ..Default::default()
            };
            raw.write(&request).await.unwrap();
            assert_converges(&whole, &client, "").await;
            assert_converges(&narrow, &client, "k").await;
            assert_eq!(keys(&whole.snapshot().unwrap()), left);
        }
    });
}

#[test]
fn a_split_changes_only_what_the_server_changed_and_never_shows_half_a_copy() {
    for kind in [Split::Idle, Split::Busy { replayed: 20 }] {
        simulate(1, async |network| {
            let stage = Stage::start(&network, 1).await;
            let (client, writer) = (stage.client().await, stage.direct().await);
            for n in 0..40 {
                writer.put(format!("/m/{n}"), "v").partition_key(format!("p{n}")).await.unwrap();
            }
            let mirror = client.mirror("/m/").await.unwrap();
            let (before, mut changes) = mirror.changes().unwrap();
            let held = stage.proxy.new_calls(Method::RangeScan).shard(2).hold_replies();
            stage.server.split(0, kind);
            held.fired().await;
            sleep(seconds(5)).await;
            assert_eq!(keys(&mirror.snapshot().unwrap()), keys(&before));
            held.lift();
            assert_converges(&mirror, &writer, "/m/").await;

            let after = mirror.snapshot().unwrap();
            let renumbered = after.iter().zip(&before).filter(|(a, b)| a.version != b.version);
            let renumbered: Vec<_> = renumbered.map(|(record, _)| &record.key).collect();
            assert_eq!(renumbered.is_empty(), kind == Split::Idle);
            for key in renumbered {
                assert_eq!(next_change(&mut changes).await, format!("{key}=v"));
            }
            for n in 0..40 {
                writer.delete(format!("/m/{n}")).partition_key(format!("p{n}")).await.unwrap();
                assert_eq!(next_change(&mut changes).await, format!("-/m/{n}"));
            }
        });
    }
}

#[test]
fn a_mirror_follows_unseen_deletes_before_a_split_and_a_wipe_after_it() {
    simulate(1, async |network| {
        let server = TestServer::builder().network(&network).shards(2);
        let mut cluster = server.start_cluster(3).await.unwrap();
        let client = builder(&network, cluster.address()).connect().await.unwrap();
        fill(&client, "/m/", 40, b"v").await;
        let mirror = client.mirror("/m/").await.unwrap();
        for node in cluster.nodes() {
            node.open_calls(Method::GetNotifications).mute();
        }
        client.delete_range("/m/0010", "/m/0030").await.unwrap();
        let [left, _] = cluster.split(0, Split::Busy { replayed: 0 });
        cluster.split(left, Split::Busy { replayed: 0 });
        assert_converges(&mirror, &client, "/m/").await;

        cluster.wipe().await.unwrap();
        soon(mirror.wait_until(|now| now.is_empty())).await.unwrap();
        fill(&client, "/m/new", 10, b"v").await;
        assert_converges(&mirror, &client, "/m/").await;
    });
}

#[test]
fn a_mirror_that_cannot_read_its_position_completes_a_write_before_it_scans() {
    simulate(1, async |network| {
        let stage = Stage::start(&network, 1).await;
        stage.proxy.deny_internal_keys();
        let client =
            stage.builder().key_order(oxeye::KeyOrder::Hierarchical).connect().await.unwrap();
        let held = stage.proxy.new_calls(Method::WRITES).hold_replies();
        let opening = tokio::spawn(client.mirror("/m/").into_future());
        held.fired().await;
        sleep(seconds(1)).await;
        assert_eq!(stage.proxy.calls(Method::RangeScan).count(), 0);
        held.lift();
        let mirror = opening.await.unwrap().unwrap();
        assert!(mirror.status().shards[&0].unchecked);
        client.put("/m/a", "1").await.unwrap();
        assert_converges(&mirror, &client, "/m/").await;
    });
}

#[test]
fn a_write_that_was_read_but_never_announced_goes_when_the_server_loses_it() {
    simulate(1, async |network| {
        let mut stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        client.put("/m/kept", "").await.unwrap();
        let (mirror, backup) = (client.mirror("/m/").await.unwrap(), stage.server.store().backup());
        stage.proxy.open_calls(Method::GetNotifications).hold_replies();
        mirror.wait_for(&client.put("/m/lost", "").await.unwrap()).await.unwrap();
        stage.server.restore(&backup).await.unwrap();
        stage.proxy.close_connections();
        assert_converges(&mirror, &client, "/m/").await;
    });
}

#[test]
fn a_prefix_that_is_cleared_and_refilled_in_one_batch_is_mirrored_under_either_order() {
    for (protocol, end, left) in [
        (Protocol::V0_17_1, "/m/z", &["/m/a"][..]),
        (Protocol::Newer, "/m/z", &["/m/a", "/m/b", "/m/d"]),
        (Protocol::Newer, "", &["/m/a", "/m/b", "/m/d"]),
    ] {
        simulate(1, async |network| {
            let stage = Stage::with(&network, TestServer::builder().protocol(protocol)).await;
            let client = stage.client().await;
            for key in ["/m/a", "/m/b", "/m/c"] {
                client.put(key, "old").await.unwrap();
            }
            let mirror = client.mirror("/m/").await.unwrap();
            let put = |key: &'static str| PutRequest {
                key: key.into(),
                op_index: 1,
                ..Default::default()
            };
            let (start_inclusive, end_exclusive) = ("/m/b".into(), end.into());
            let range = DeleteRangeRequest { start_inclusive, end_exclusive, op_index: 0 };
            let (puts, delete_ranges) = (vec![put("/m/b"), put("/m/d")], vec![range]);
            let request =
                WriteRequest { shard: Some(0), puts, delete_ranges, ..Default::default() };
            let raw = RawClient::connect(&network, stage.server.address()).await.unwrap();
            raw.write(&request).await.unwrap();
            assert_converges(&mirror, &client, "/m/").await;
            assert_eq!(keys(&mirror.snapshot().unwrap()), left);
        });
    }
}
