//! Nodes whose assignments are stale, and deposed leaders that go on answering.

use oxeye::{Client, ErrorKind, KeyOrder};
use oxeye_testkit::{Cluster, Code, Cut, Method, Network, Proxy, Reason, Split, simulate};
use tokio::time::sleep;

use crate::common::{cluster, fails, value};
use crate::support::{Stage, builder, millis, seconds};

/// A client that asks these nodes for its assignments, in this order.
async fn client_of(cluster: &Cluster, nodes: &[usize]) -> Client {
    let addresses: Vec<_> = nodes.iter().map(|&node| cluster.node(node).address()).collect();
    builder(cluster.network(), addresses.join(","))
        .key_order(KeyOrder::Hierarchical)
        .connect()
        .await
        .unwrap()
}

/// Three nodes, of which node 0 leads the one shard. `/a` is `old`.
async fn three_nodes(network: &Network) -> Cluster {
    let (cluster, builder) = cluster(network, 1).await;
    builder.connect().await.unwrap().put("/a", "old").await.unwrap();
    cluster
}

/// Leaves node 0 as the only one that tells its assignments.
fn leave_only_the_stale_node(cluster: &Cluster) {
    for node in &cluster.nodes()[1..] {
        node.calls(Method::GetShardAssignments).cut(Cut::Reset);
    }
}

async fn expect_new_for_a_while(client: &Client) {
    for _ in 0..100 {
        assert_eq!(value(client, "/a").await, "new");
        assert_eq!(client.range_scan().prefix("/a").collect().await.unwrap()[0].value, "new");
        sleep(millis(150)).await;
    }
}

fn deny_internal_keys(cluster: &Cluster, denied: bool) {
    cluster.nodes().iter().filter(|_| denied).map(Proxy::deny_internal_keys).for_each(drop);
}

#[test]
fn reads_never_go_back_to_a_deposed_leader() {
    for [denied, knew_it, read_only] in (0..8).map(|case| [1, 2, 4].map(|bit| case & bit != 0)) {
        simulate(0, async |network| {
            let mut cluster = three_nodes(&network).await;
            deny_internal_keys(&cluster, denied);
            let early = client_of(&cluster, &[2, 0]).await;
            cluster.cut_off(0).unwrap();
            cluster.fail_over(0);
            let client = if knew_it { early } else { client_of(&cluster, &[2, 0]).await };
            sleep(millis(10)).await;
            client.put("/a", "new").await.unwrap();
            if read_only {
                cluster.node(0).calls(Method::WRITES).refuse(Code::PermissionDenied);
            }
            leave_only_the_stale_node(&cluster);
            let at_stale = cluster.node(0).new_calls(Method::GetShardAssignments);
            expect_new_for_a_while(&client).await;
            assert!(at_stale.count() > 0);

            // Nor does the successor's death make the old leader any better.
            cluster.kill(1);
            fails(client.get("/a").await, ErrorKind::Timeout, "cannot connect");
        });
    }
}

#[test]
fn reads_never_go_back_to_the_parent_of_a_split() {
    simulate(0, async |network| {
        let mut cluster = three_nodes(&network).await;
        let client = client_of(&cluster, &[2, 0]).await;
        cluster.cut_off(0).unwrap();
        cluster.fail_over(0);
        cluster.split(0, Split::Busy { replayed: 0 });
        sleep(millis(10)).await;
        client.put("/a", "new").await.unwrap();
        leave_only_the_stale_node(&cluster);
        expect_new_for_a_while(&client).await;
    });
}

#[test]
fn reads_follow_a_subscription_that_has_found_the_successor() {
    simulate(0, async |network| {
        let mut cluster = three_nodes(&network).await;
        cluster.cut_off(0).unwrap();
        cluster.fail_over(0);
        let writer = client_of(&cluster, &[1]).await;
        let mut events = writer.notifications().await.unwrap();
        writer.put("/a", "new").await.unwrap();
        events.try_next().await.unwrap();
        leave_only_the_stale_node(&cluster);

        let client = client_of(&cluster, &[0, 1]).await;
        let mut resumed = client.notifications().resume(events.cursor()).await.unwrap();
        writer.put("/b", "").await.unwrap();
        assert_eq!(resumed.try_next().await.unwrap().unwrap().key().unwrap(), "/b");
        expect_new_for_a_while(&client).await;
    });
}

#[test]
fn a_cut_off_leader_is_left_within_seconds_also_without_internal_keys() {
    for (denied, is_written) in [(false, true), (true, true), (true, false)] {
        simulate(0, async |network| {
            let mut cluster = three_nodes(&network).await;
            deny_internal_keys(&cluster, denied);
            let client = client_of(&cluster, &[0, 1, 2]).await;
            cluster.cut_off(0).unwrap();
            cluster.fail_over(0);
            if is_written {
                client_of(&cluster, &[1]).await.put("/b", "").await.unwrap();
            }
            sleep(seconds(6)).await;
            client.put("/a", "new").await.unwrap();
            expect_new_for_a_while(&client).await;
        });
    }
}

#[test]
fn a_muted_call_to_a_balancer_hides_no_new_leader() {
    for is_killed in [true, false] {
        simulate(0, async |network| {
            let mut cluster = three_nodes(&network).await;
            let balancer = Proxy::start_for(&network, cluster.node(2).address()).unwrap();
            let client = builder(&network, balancer.address()).connect().await.unwrap();
            balancer.open_calls(Method::GetShardAssignments).mute();
            if is_killed {
                cluster.kill(0)
            } else {
                cluster.cut_off(0).unwrap()
            }
            cluster.fail_over(0);
            sleep(seconds(12)).await;
            assert_eq!(client.shards()[0].leader.as_deref(), Some(cluster.node(1).address()));
        });
    }
}

#[test]
fn a_client_that_may_not_write_follows_a_crash_of_the_node_that_it_asked() {
    simulate(0, async |network| {
        let mut cluster = three_nodes(&network).await;
        let client = client_of(&cluster, &[0, 1]).await;
        cluster.node(1).calls(Method::WRITES).refuse(Code::PermissionDenied);
        cluster.kill(0);
        cluster.fail_over(0);
        assert_eq!(value(&client, "/a").await, "old");
    });
}

#[test]
fn a_namespace_is_missing_only_if_no_node_knows_it() {
    simulate(0, async |network| {
        let cluster = three_nodes(&network).await;
        let assignments = |node| cluster.node(node).calls(Method::GetShardAssignments);
        let forget = |node| {
            cluster.node(node).open_calls(Method::GetShardAssignments).cut(Code::Ok);
            assignments(node).refuse(Reason::NamespaceNotFound)
        };
        let stale = forget(1);
        let client = client_of(&cluster, &[1, 2, 0]).await;
        let mut events = client.notifications().await.unwrap();
        assert_eq!(stale.count(), 1);

        forget(2);
        let outage = assignments(0).cut(Code::Unavailable);
        sleep(seconds(20)).await;
        outage.lift();
        sleep(seconds(60)).await;
        client.put("/b", "").await.unwrap();
        assert_eq!(events.try_next().await.unwrap().unwrap().key().unwrap(), "/b");

        forget(0);
        fails(events.try_next().await, ErrorKind::NamespaceNotFound, "\"default\"");
    });
}

#[test]
fn a_node_that_is_down_does_not_hide_that_the_namespace_is_gone() {
    simulate(0, async |network| {
        let mut cluster = three_nodes(&network).await;
        let client = client_of(&cluster, &[0, 1]).await;
        let mut events = client.notifications().await.unwrap();
        cluster.kill(1);
        cluster.node(0).calls(Method::GetShardAssignments).refuse(Reason::NamespaceNotFound);
        cluster.node(0).open_calls(Method::GetShardAssignments).cut(Code::Ok);
        fails(events.try_next().await, ErrorKind::NamespaceNotFound, "\"default\"");
        let connect = builder(&network, cluster.addresses()[..2].join(",")).connect();
        fails(connect.await, ErrorKind::NamespaceNotFound, "\"default\"");
    });
}

#[test]
fn a_server_that_is_set_up_with_other_shards_is_not_taken_for_a_stale_one() {
    for (before, after) in [(3, 2), (4, 1), (2, 5)] {
        simulate(0, async |network| {
            let (old, new) =
                (Stage::start(&network, before).await, Stage::start(&network, after).await);
            let client = old.client().await;
            old.proxy.redirect(new.server.address());
            old.proxy.close_connections();
            sleep(seconds(1)).await;
            assert_eq!(client.shards().len(), after as usize);
        });
    }
}
