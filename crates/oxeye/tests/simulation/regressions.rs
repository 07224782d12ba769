//! Faults that the simulation has found, each staged by itself.

use std::time::Duration;

use oxeye::{Client, ErrorKind, Event, GapReason, Mirror, Notifications};
use oxeye_testkit::{Cluster, Code, Cut, Method, Reason, Split, Status, TestServer, simulate};
use tokio::time::{sleep, timeout};

/// One shard, led by node 0 of three, and a client that takes its assignments from node 2.
fn with_cluster(test: impl AsyncFnOnce(&mut Cluster, Client)) {
    simulate(0, async |network| {
        let mut cluster = TestServer::builder().network(&network).start_cluster(3).await.unwrap();
        let addresses = [2, 0, 1].map(|node| cluster.node(node).address()).join(",");
        let builder = Client::builder(addresses).connector(network.connector());
        test(&mut cluster, builder.connect().await.unwrap()).await;
    });
}

/// The keys and gaps that come before there is a quiet minute.
async fn told(events: &mut Notifications) -> Vec<String> {
    let mut told = Vec::new();
    while let Ok(event) = timeout(Duration::from_secs(60), events.try_next()).await {
        told.push(match event.unwrap().unwrap() {
            Event::Gap { reason, .. } => reason.to_string(),
            event => event.key().unwrap().to_string(),
        });
    }
    told
}

/// Makes the client turn to node 0 for its assignments.
fn cut_assignments(cluster: &Cluster) {
    cluster.node(2).open_calls(Method::GetShardAssignments).cut(Cut::Reset);
}

#[test]
fn the_old_state_of_a_deposed_leader_is_no_gap() {
    with_cluster(async |cluster, client| {
        let mut events = client.notifications().await.unwrap();
        cluster.cut_off(0).unwrap();
        cluster.fail_over(0);
        sleep(Duration::from_secs(1)).await;
        client.put("a", "").await.unwrap();
        assert_eq!(told(&mut events).await, ["a"]);

        let at_deposed = cluster.node(0).new_calls(Method::GetNotifications);
        cut_assignments(cluster);
        assert_eq!(told(&mut events).await, [""; 0]);
        assert_eq!(at_deposed.count(), 0);
        client.put("b", "").await.unwrap();
        assert_eq!(told(&mut events).await, ["b"]);
    });
}

#[test]
fn a_wipe_that_is_found_at_a_new_leader_is_one_gap() {
    with_cluster(async |cluster, client| {
        let mut events = client.notifications().await.unwrap();
        client.put("a", "").await.unwrap();
        assert_eq!(told(&mut events).await, ["a"]);
        cluster.move_shard(0, 1);
        cluster.wipe().await.unwrap();
        assert_eq!(told(&mut events).await, [GapReason::Rewound.to_string()]);
    });
}

#[test]
fn assignments_from_before_a_split_do_not_repeat_its_gaps() {
    with_cluster(async |cluster, client| {
        let mut events = client.notifications().await.unwrap();
        cluster.keep_stale_view(0);
        cluster.split(0, Split::Busy { replayed: 0 });
        assert_eq!(told(&mut events).await, ["split", "split"]);

        let to_stale_node = cluster.node(0).new_calls(Method::GetShardAssignments);
        cut_assignments(cluster);
        to_stale_node.wait_for(1).await;
        client.put("a", "").await.unwrap();
        assert_eq!(told(&mut events).await, ["a"]);
    });
}

#[test]
fn a_child_that_comes_back_after_a_wipe_gets_its_gap() {
    with_cluster(async |cluster, _| {
        let builder = Client::builder(cluster.address()).connector(cluster.network().connector());
        let client = builder.subscription_buffer_bytes(1).connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        for _ in 0..2 {
            cluster.split(0, Split::Busy { replayed: 0 });
            assert_eq!(told(&mut events).await, ["split", "split"]);
            // This pauses one child, so that its sibling is the first to find the parent back.
            client.put("a", "").await.unwrap();
            sleep(Duration::from_secs(1)).await;
            cluster.wipe().await.unwrap();
            sleep(Duration::from_secs(10)).await;
            assert_eq!(told(&mut events).await, ["a", "split"]);
        }
    });
}

#[test]
fn an_assignments_call_that_is_muted_during_an_election_is_renewed() {
    simulate(0, async |network| {
        let mut cluster = TestServer::builder().network(&network).start_cluster(1).await.unwrap();
        let builder = Client::builder(&cluster.addresses()[0]).connector(network.connector());
        let client = builder.connect().await.unwrap();
        cluster.clear_leader(0);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(client.shards()[0].leader, None);
        cluster.node(0).open_calls(Method::GetShardAssignments).mute();
        cluster.move_shard(0, 0);
        timeout(Duration::from_secs(10), client.put("a", "")).await.unwrap().unwrap();
    });
}

/// A client that asks `node` alone for its assignments.
async fn client_of(cluster: &Cluster, node: usize) -> Client {
    let builder = Client::builder(cluster.node(node).address());
    builder.connector(cluster.network().connector()).connect().await.unwrap()
}

async fn keys_in_a_minute(mirror: &Mirror) -> Vec<String> {
    sleep(Duration::from_secs(60)).await;
    mirror.snapshot().unwrap().iter().map(|record| record.key.to_string()).collect()
}

#[test]
fn a_batch_in_the_millisecond_of_the_last_one_is_not_taken_for_a_control_entry() {
    with_cluster(async |cluster, client| {
        let mut events = client.notifications().await.unwrap();
        let first = client.put("a", "").await.unwrap();
        events.try_next().await.unwrap();
        cluster.node(0).open_calls(Method::GetNotifications).mute();
        let second = client.put("b", "").await.unwrap();
        assert_eq!(first.version.modified_ms, second.version.modified_ms);
        sleep(Duration::from_millis(10)).await;
        cluster.store().append_control_entry(0);
        assert_eq!(told(&mut events).await, ["b"]);
    });
}

#[test]
fn a_cursor_learns_of_an_election_in_a_rewound_child_while_it_was_stopped() {
    with_cluster(async |cluster, client| {
        for _ in 0..3 {
            client.put("before", "").await.unwrap();
        }
        let subscribe = || client.notifications().partition_key("p");
        let mut events = subscribe().await.unwrap();
        cluster.split(0, Split::Idle);
        assert_eq!(told(&mut events).await, ["split"]);
        let child = client.put("a", "").partition_key("p").await.unwrap().shard;
        assert_eq!(told(&mut events).await, ["rewound", "a"]);
        let cursor = events.cursor().to_string();
        drop(events);

        let resume = || subscribe().resume(cursor.parse().unwrap());
        assert_eq!(told(&mut resume().await.unwrap()).await, [""; 0]);
        cluster.move_shard(child, (cluster.leader(child).unwrap() + 1) % 3);
        assert_eq!(told(&mut resume().await.unwrap()).await, ["rewound"]);
    });
}

#[test]
fn a_shard_that_was_wiped_and_never_split_has_no_gap_at_later_elections() {
    with_cluster(async |cluster, client| {
        let mut events = client.notifications().await.unwrap();
        client.put("a", "").await.unwrap();
        assert_eq!(told(&mut events).await, ["a"]);
        cluster.wipe().await.unwrap();
        assert_eq!(told(&mut events).await, ["rewound"]);
        cluster.move_shard(0, 1);
        assert_eq!(told(&mut events).await, [""; 0]);
    });
}

#[test]
fn a_cursor_that_resumes_under_assignments_from_before_a_split_does_not_repeat_its_gaps() {
    with_cluster(async |cluster, client| {
        let mut events = client.notifications().await.unwrap();
        cluster.keep_stale_view(1);
        cluster.split(0, Split::Busy { replayed: 0 });
        assert_eq!(told(&mut events).await, ["split", "split"]);

        let stale = client_of(cluster, 1).await;
        assert_eq!(stale.shards().len(), 1);
        let mut events = stale.notifications().resume(events.cursor()).await.unwrap();
        assert_eq!(told(&mut events).await, [""; 0]);
    });
}

#[test]
fn a_subscriber_that_is_still_opening_is_told_of_a_wipe_that_undoes_a_split() {
    with_cluster(async |cluster, _| {
        // One event pauses its shard, so the slow child's feed is left to find the parent.
        let builder = Client::builder(cluster.address()).connector(cluster.network().connector());
        let client = builder.subscription_buffer_bytes(1).connect().await.unwrap();
        let [slow, _] = cluster.split(0, Split::Busy { replayed: 0 });
        sleep(Duration::from_secs(1)).await;
        for node in cluster.nodes() {
            node.calls(Method::Read).shard(slow).mute();
        }
        let opening = tokio::spawn(client.notifications().into_future());
        sleep(Duration::from_secs(1)).await;
        let key = (0..).map(|n| n.to_string()).find(|key| cluster.shard_of(key) != Some(slow));
        client.put(key.as_ref().unwrap(), "").await.unwrap();
        sleep(Duration::from_secs(1)).await;
        cluster.wipe().await.unwrap();
        let mut events = opening.await.unwrap().unwrap();
        assert_eq!(told(&mut events).await, [&key.unwrap(), "split"]);
    });
}

#[test]
fn a_mirror_does_not_believe_a_deposed_leader_while_it_follows_the_successor() {
    with_cluster(async |cluster, client| {
        let mirror = client.mirror("").await.unwrap();
        cluster.cut_off(0).unwrap();
        cluster.fail_over(0);
        let writer = client_of(cluster, 1).await;
        writer.put("a", "").await.unwrap();
        assert_eq!(keys_in_a_minute(&mirror).await, ["a"]);

        let newer = [1, 2].map(|n| cluster.node(n).new_calls(Method::GetShardAssignments).mute());
        cut_assignments(cluster);
        sleep(Duration::from_secs(15)).await;
        assert_eq!(client.shards()[0].leader.as_deref(), Some(cluster.node(1).address()));
        writer.put("b", "").await.unwrap();
        sleep(Duration::from_secs(15)).await;
        newer.iter().for_each(|fault| fault.lift());
        assert_eq!(keys_in_a_minute(&mirror).await, ["a", "b"]);
    });
}

#[test]
fn a_mirror_reads_again_where_a_wipe_would_leave_no_trace() {
    with_cluster(async |cluster, client| {
        let mirror = client.mirror("").await.unwrap();
        client.put("erased", "").await.unwrap();
        assert_eq!(keys_in_a_minute(&mirror).await, ["erased"]);

        let leader = cluster.node(0);
        let faults = [Method::GetNotifications, Method::Read]
            .map(|it| leader.calls(it).refuse(Code::Unavailable));
        cluster.wipe().await.unwrap();
        let writer = client_of(cluster, 1).await;
        writer.put("trimmed", "").await.unwrap();
        cluster.store().trim_history(0);
        writer.put("next", "").await.unwrap();
        faults.iter().for_each(|fault| fault.lift());
        assert_eq!(keys_in_a_minute(&mirror).await, ["next", "trimmed"]);
        assert_eq!(mirror.status().shards[&0].assumptions, 1);
    });
}

#[test]
fn a_session_whose_shard_a_wipe_has_taken_is_not_the_callers_mistake() {
    with_cluster(async |cluster, client| {
        cluster.split(0, Split::Busy { replayed: 0 });
        sleep(Duration::from_secs(1)).await;
        let session = client.session("key").await.unwrap();
        cluster.wipe().await.unwrap();
        while client.shards().len() > 1 {
            sleep(Duration::from_millis(10)).await;
        }
        let error = client.put("key", "").ephemeral_in(&session).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        assert_eq!(session.lost().await.kind(), ErrorKind::SessionLost);
    });
}

#[test]
fn a_hint_that_comes_after_a_split_does_not_hold_writes_at_the_parent() {
    with_cluster(async |cluster, client| {
        let writes = cluster.node(0).calls(Method::WriteStream);
        let muted = writes.mute();
        let first = client.put("a", "").repeatable().send().await.unwrap();
        sleep(Duration::from_millis(100)).await;
        cluster.split(0, Split::Busy { replayed: 0 });
        sleep(Duration::from_millis(100)).await;
        let at_parent = cluster.node(1).new_calls(Method::WriteStream).shard(0);
        let hint = Status::from(Reason::NotLeader).with_leader(cluster.node(1).address());
        cluster.node(0).open_calls(Method::WriteStream).cut(hint);
        muted.lift();
        first.await.unwrap();
        assert_eq!(at_parent.count(), 0);
    });
}

#[test]
fn a_client_that_is_given_an_inherited_sessions_id_does_not_close_it() {
    with_cluster(async |cluster, client| {
        let guard = client.lock("l").await.unwrap();
        cluster.split(0, Split::Idle);
        let builder = Client::builder(cluster.address()).connector(cluster.network().connector());
        let other = builder.connect().await.unwrap();
        let claims = "/oxeye/lock/v1/l/entry";
        other.session(claims).await.unwrap();
        other.close().await;
        let left = client.range_scan().prefix(claims).collect().await.unwrap();
        assert!(left.iter().any(|record| record.version.session_id == Some(0)), "{left:?}");
        drop(guard);
    });
}
