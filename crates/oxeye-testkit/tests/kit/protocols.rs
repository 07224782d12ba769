use oxeye_testkit::internal::proto::messages::{KeySorting, RangeRequest};
use oxeye_testkit::internal::proto::messages::{ShardAssignments, ShardAssignmentsRequest};
use oxeye_testkit::{Method, Protocol, TestServer, run};

use crate::support::{connect, puts};

#[test]
fn a_server_and_a_cluster_answer_in_the_chosen_protocol_also_after_a_restart() {
    for (protocol, sorting, listed) in [
        (Protocol::V0_17_1, KeySorting::Unknown, 1),
        (Protocol::Newer, KeySorting::Hierarchical, 2),
    ] {
        run(async |network| {
            let builder = TestServer::builder().network(&network).protocol(protocol);
            let mut server = builder.clone().start().await.unwrap();
            let mut cluster = builder.start_cluster(1).await.unwrap();
            server.restart().await.unwrap();
            cluster.restart().await.unwrap();
            for address in [server.address(), cluster.address()] {
                let client = connect(&network, address).await;
                let request = ShardAssignmentsRequest { namespace: "default".into() };
                let call = client.call::<ShardAssignments>(Method::GetShardAssignments, &request);
                let assignments = call.await.unwrap().next().await.unwrap();
                assert_eq!(assignments.namespaces["default"].key_sorting(), sorting);
                client.write(&puts(0, ["a", "b"])).await.unwrap();
                let (shard, end_exclusive) = (Some(0), "b".into());
                let range = RangeRequest {
                    shard,
                    end_exclusive,
                    end_inclusive: true,
                    ..Default::default()
                };
                assert_eq!(client.list(&range).await.unwrap().len(), listed);
            }
        });
    }
}

#[test]
fn namespaces_outlast_a_restart_and_a_wipe() {
    run(async |network| {
        let builder = TestServer::builder().network(&network).namespaces(["default", "broker:2"]);
        assert!(builder.clone().start_cluster(1).await.is_err());
        let mut server = builder.start().await.unwrap();
        server.restart().await.unwrap();
        server.wipe().await.unwrap();
        let client = connect(&network, server.address()).await;
        let request = ShardAssignmentsRequest { namespace: "broker".into() };
        let call = client.call::<ShardAssignments>(Method::GetShardAssignments, &request);
        let assignments = call.await.unwrap().next().await.unwrap();
        let shards = assignments.namespaces["broker"].assignments.iter().map(|it| it.shard);
        assert_eq!(shards.collect::<Vec<_>>(), [1, 2]);
    });
}
