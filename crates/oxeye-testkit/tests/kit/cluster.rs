use oxeye_testkit::internal::proto::internal::TERM;
use oxeye_testkit::internal::proto::messages::{
    CreateSessionRequest, CreateSessionResponse, Empty, KeySorting, SessionRequest,
    ShardAssignments, ShardAssignmentsRequest,
};
use oxeye_testkit::internal::{RawCall, RawClient};
use oxeye_testkit::{Cluster, End, Method, Protocol, Reason, Split, TestServer, simulate};

use crate::support::{connect, is_silent, puts, subscribe};

/// Two shards on three nodes, with a connection to each node.
fn with_cluster(test: impl AsyncFnOnce(Cluster, Vec<RawClient>)) {
    simulate(0, async |network| {
        let builder = TestServer::builder().protocol(Protocol::V0_17_1).network(&network).shards(2);
        let cluster = builder.start_cluster(3).await.unwrap();
        let mut clients = Vec::new();
        for address in cluster.addresses() {
            clients.push(connect(&network, &address).await);
        }
        test(cluster, clients).await;
    });
}

async fn watch(client: &RawClient) -> RawCall<ShardAssignments> {
    client.call(Method::GetShardAssignments, &ShardAssignmentsRequest::default()).await.unwrap()
}

/// The next assignments, as `shard@host` for each shard.
async fn leaders(call: &mut RawCall<ShardAssignments>) -> String {
    let shards = call.next().await.unwrap().namespaces.remove("default").unwrap().assignments;
    let shards = shards.iter().map(|it| format!("{}@{}", it.shard, it.leader.replace(":6648", "")));
    shards.collect::<Vec<_>>().join(" ")
}

fn refusal<T>(outcome: Result<T, End>) -> (Reason, Option<String>) {
    let Err(End::Status(status)) = outcome else { panic!("no refusal") };
    (status.reason.unwrap(), status.leader)
}

async fn create_session(client: &RawClient) -> SessionRequest {
    let request = CreateSessionRequest { session_timeout_ms: 2000, ..Default::default() };
    let reply: CreateSessionResponse = client.unary(Method::CreateSession, &request).await.unwrap();
    SessionRequest { shard: 0, session_id: reply.session_id }
}

#[test]
fn a_node_refuses_the_shards_of_others_with_or_without_a_hint() {
    with_cluster(async |mut cluster, clients| {
        clients[1].put(1, "a", "").await.unwrap();
        let hint = Some(cluster.node(1).address().to_owned());
        assert_eq!(refusal(clients[0].get(1, "a").await), (Reason::NotLeader, hint));
        cluster.send_hints(false);
        assert_eq!(refusal(clients[0].get(1, "a").await), (Reason::NotLeader, None));
        cluster.uninitialize(1);
        assert_eq!(refusal(clients[1].assignments().await), (Reason::NotInitialized, None));
        cluster.recover(1).unwrap();
        clients[1].get(1, "a").await.unwrap();
    });
}

#[test]
fn a_move_raises_the_term_silences_subscriptions_and_ends_write_streams() {
    with_cluster(async |mut cluster, clients| {
        let term = async |node: usize| clients[node].get(0, TERM).await.unwrap().unwrap();
        let (before, mut fenced) = (term(0).await, subscribe(&clients[0], 0).await);
        let mut stream = clients[0].write_stream(0).await.unwrap();
        stream.send(&puts(0, ["a"])).await;
        stream.next().await.unwrap();
        fenced.next().await.unwrap();

        cluster.move_shard(0, 2);
        cluster.node(0).lift_all();
        assert!(term(2).await > before);
        stream.send(&puts(0, ["refused"])).await;
        assert_eq!(refusal(stream.next().await), (Reason::NotLeader, None));
        clients[2].put(0, "b", "").await.unwrap();
        assert!(is_silent(fenced.next()).await);
        cluster.move_shard(0, 0);
        assert_eq!(fenced.next().await.unwrap().offset, 1);
    });
}

#[test]
fn assignments_follow_the_script_except_at_a_stale_node() {
    with_cluster(async |mut cluster, clients| {
        let (mut fresh, mut stale) = (watch(&clients[0]).await, watch(&clients[1]).await);
        assert_eq!(leaders(&mut fresh).await, "0@node-1 1@node-2");
        assert_eq!(leaders(&mut stale).await, "0@node-1 1@node-2");
        cluster.keep_stale_view(1);
        cluster.clear_leader(1);
        assert_eq!(leaders(&mut fresh).await, "0@node-1 1@");
        cluster.move_shard(1, 2);
        assert_eq!(leaders(&mut fresh).await, "0@node-1 1@node-3");
        assert!(is_silent(stale.next()).await);
        assert_eq!(refusal(clients[1].get(1, "a").await).1.unwrap(), cluster.node(1).address());

        cluster.remove_shard(0);
        assert_eq!(leaders(&mut fresh).await, "1@node-3");
        cluster.recover(1).unwrap();
        assert_eq!(leaders(&mut stale).await, "1@node-3");
        cluster.announce_key_order();
        let sorting = fresh.next().await.unwrap().namespaces["default"].key_sorting();
        assert_eq!(sorting, KeySorting::Hierarchical);
    });
}

#[test]
fn a_leader_that_is_cut_off_answers_from_its_old_state_while_its_writes_hang() {
    with_cluster(async |mut cluster, clients| {
        let session = create_session(&clients[0]).await;
        clients[0].put(0, "a", "old").await.unwrap();
        let mut silent = subscribe(&clients[0], 0).await;
        cluster.cut_off(0).unwrap();
        cluster.fail_over(0);
        clients[1].put(0, "a", "new").await.unwrap();
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;

        assert_eq!(cluster.store().sessions(), []);
        clients[0].unary::<Empty>(Method::KeepAlive, &session).await.unwrap();
        assert_eq!(clients[0].get(0, "a").await.unwrap().unwrap(), "old");
        let mut hanging = std::pin::pin!(clients[0].put(0, "b", ""));
        assert!(is_silent(&mut hanging).await && is_silent(silent.next()).await);

        cluster.recover(0).unwrap();
        assert_eq!(refusal(hanging.await).0, Reason::ResourceUnavailable);
        assert_eq!(refusal(silent.next().await).0, Reason::ResourceUnavailable);
        assert_eq!(refusal(clients[0].get(0, "a").await).0, Reason::NotLeader);
        assert_eq!(clients[1].get(0, "b").await, Ok(None));
    });
}

#[test]
fn a_session_is_falsely_not_found_in_an_election_and_truly_after_it_expires() {
    with_cluster(async |mut cluster, clients| {
        let session = create_session(&clients[0]).await;
        let heartbeat = || clients[0].unary::<Empty>(Method::KeepAlive, &session);
        cluster.clear_leader(0);
        assert_eq!(refusal(heartbeat().await).0, Reason::SessionNotFound);
        cluster.move_shard(0, 0);
        heartbeat().await.unwrap();
        assert_eq!(cluster.store().expire_sessions(), 1);
        assert_eq!(refusal(heartbeat().await).0, Reason::SessionNotFound);
    });
}

#[test]
fn a_split_gives_two_children_and_a_restore_takes_it_back() {
    with_cluster(async |mut cluster, clients| {
        assert_eq!(cluster.shard_of("foo"), Some(0));
        clients[0].put(0, "foo", "1").await.unwrap();
        let (backup, mut parent) = (cluster.store().backup(), subscribe(&clients[0], 0).await);
        assert_eq!(cluster.split(0, Split::Busy { replayed: 0 }), [2, 3]);
        assert_eq!(refusal(parent.next().await).0, Reason::ResourceUnavailable);
        assert_eq!(leaders(&mut watch(&clients[2]).await).await, "1@node-2 2@node-1 3@node-2");
        assert_eq!(clients[0].get(2, "foo").await.unwrap().unwrap(), "1");

        cluster.restore(&backup).await.unwrap();
        let client = connect(cluster.network(), cluster.address()).await;
        assert_eq!(client.get(0, "foo").await.unwrap().unwrap(), "1");
        cluster.wipe().await.unwrap();
        let client = connect(cluster.network(), cluster.address()).await;
        assert_eq!((cluster.shards(), client.get(0, "foo").await), (vec![0, 1], Ok(None)));
    });
}

#[test]
fn trimming_and_control_entries_leave_holes_in_the_history() {
    with_cluster(async |cluster, clients| {
        clients[0].put(0, "a", "").await.unwrap();
        cluster.store().trim_history(0);
        assert_eq!(cluster.store().append_control_entry(0), 1);
        clients[0].put(0, "b", "").await.unwrap();
        let mut call = clients[0].notifications(0, Some(-1)).await.unwrap();
        assert_eq!(call.next().await.unwrap().offset, 2);
    });
}
