//! Tests that need `ENVOY_BIN` or `OXIA_BIN`.

use std::time::Duration;

use oxeye_testkit::internal::{Envoy, Pooling, RealCluster};
use oxeye_testkit::{End, Network, TestServer};

use crate::support::{connect, is_silent, subscribe};

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn envoy_falls_silent_as_far_as_it_pools_a_forgotten_connection() {
    let builder = Envoy::builder();
    let (network, server) = (Network::loopback(), TestServer::start().await.unwrap());
    for (pooling, same_works, new_works) in [
        (Pooling::PerCall, true, true),
        (Pooling::PerConnection, false, true),
        (Pooling::Shared, false, false),
    ] {
        let envoy = builder.clone().pooling(pooling).start(server.address()).await.unwrap();
        let same = connect(&network, envoy.address()).await;
        let mut call = subscribe(&same, 0).await;
        envoy.forget_upstream();
        connect(&network, server.address()).await.put(0, "a", "").await.unwrap();
        assert!(is_silent(call.next()).await);
        let new = connect(&network, envoy.address()).await;
        for (client, works) in [(&same, same_works), (&new, new_works)] {
            let get = client.get(0, "a");
            assert!(if works { get.await.is_ok() } else { is_silent(get).await }, "{pooling:?}");
        }
        envoy.close_upstream();
        assert_eq!(call.next().await, Err(End::Reset));
    }
}

#[tokio::test]
#[ignore = "needs ENVOY_BIN"]
async fn envoy_cuts_a_call_at_its_route_timeout() {
    let builder = Envoy::builder();
    let server = TestServer::start().await.unwrap();
    let builder = builder.route_timeout(Duration::from_millis(300));
    let envoy = builder.start(server.address()).await.unwrap();
    let client = connect(server.network(), envoy.address()).await;
    let end = client.notifications(0, Some(-1)).await.unwrap().next().await.unwrap_err();
    assert_eq!(end.status().unwrap().message, "upstream request timeout");
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_real_cluster_splits_a_shard_and_replaces_a_killed_leader() {
    let builder = RealCluster::builder();
    let config = "scheduler: {checksum: {interval: 1s}}";
    let mut cluster = builder.server_config(config).start().await.unwrap();
    let (left, right) = cluster.split(1).await.unwrap();
    assert_eq!(cluster.shards().await.unwrap().into_keys().collect::<Vec<_>>(), [0, left, right]);

    let (network, addresses) = (Network::loopback(), cluster.addresses());
    let old = cluster.leader(0).await.unwrap();
    connect(&network, &addresses[old]).await.put(0, "a", "1").await.unwrap();
    cluster.kill(old);
    let new = cluster.leader(0).await.unwrap();
    assert_ne!(new, old);
    assert_eq!(connect(&network, &addresses[new]).await.get(0, "a").await.unwrap().unwrap(), "1");
}
