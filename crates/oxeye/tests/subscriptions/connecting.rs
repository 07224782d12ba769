//! The options that say where and how a client connects.

use std::io;
use std::sync::{Arc, Mutex};

use oxeye::{Client, ErrorKind};
use oxeye_testkit::{Method, Proxy, TestServer, run, simulate};
use tokio::time::sleep;

use crate::scene::by_age;
use crate::support::{Stage, builder, millis, seconds};
use crate::waits::{round_trip, round_trip_on_each_shard, slack, within};

#[test]
fn the_first_address_that_works_is_used_and_the_next_takes_over() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let [dead, spare] = [(); 2].map(|()| Proxy::start(&stage.server).unwrap());
        dead.refuse_connections();
        let list = format!("{}, {}", dead.address(), stage.proxy.address());
        let connect = builder(&network, list).address(spare.address()).connect();
        let client = within(slack(&network), "connected", connect).await.unwrap();
        let (mut events, writer) = (client.notifications().await.unwrap(), stage.direct().await);
        assert_eq!(stage.proxy.open_calls(Method::GetNotifications).count(), 3);
        stage.proxy.refuse_connections();
        stage.proxy.close_connections();
        let taken_over = round_trip_on_each_shard(&writer, &mut events);
        within(slack(&network), "taken over", taken_over).await;
    });
}

#[test]
fn connecting_fails_at_once_when_no_address_works() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let other = Proxy::start(&stage.server).unwrap();
        stage.proxy.refuse_connections();
        other.refuse_connections();
        let connect = stage.builder().address(other.address()).connect();
        let error = within(slack(&network), "refused", connect).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.address().is_some(), "{error}");
    });
}

#[test]
fn a_lazy_client_subscribes_once_its_server_starts() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        stage.proxy.refuse_connections();
        let client = stage.builder().lazy().connect().await.unwrap();
        assert!(client.shards().is_empty());
        let start_late = async {
            sleep(seconds(2)).await;
            stage.proxy.accept_connections().unwrap();
        };
        let (events, ()) = tokio::join!(client.notifications().into_future(), start_late);
        round_trip_on_each_shard(&client, &mut events.unwrap()).await;
    });
}

#[test]
fn any_of_several_addresses_is_found_within_seconds_after_a_long_outage() {
    for returning in 0..3 {
        simulate(0, async |network| {
            let server = TestServer::builder().network(&network).start().await.unwrap();
            let proxies = [(); 3].map(|()| Proxy::start(&server).unwrap());
            proxies.iter().for_each(Proxy::refuse_connections);
            let addresses = proxies.each_ref().map(Proxy::address).join(",");
            let client =
                builder(&network, addresses).random_seed(1).lazy().connect().await.unwrap();
            // No one backoff ends by chance within seconds of all three moments.
            sleep(seconds(300 + 12 * returning as u64)).await;
            proxies[returning].accept_connections().unwrap();
            within(millis(5100), "found", client.notifications()).await.unwrap().close().await;
        });
    }
}

#[test]
fn an_authority_is_sent_on_every_call_and_is_not_dialled() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        let (connect, proxy) = (network.connector(), stage.proxy.address().to_owned());
        let builder = stage.builder().authority("oxia.test:6648").connector(move |address| {
            assert_eq!(address, proxy);
            connect(address)
        });
        let client = builder.connect().await.unwrap();
        round_trip_on_each_shard(&client, &mut client.notifications().await.unwrap()).await;
        let calls = stage.proxy.calls(Method::ALL).log();
        assert!(calls.iter().all(|call| call.authority() == "oxia.test:6648"));
    });
}

#[test]
fn an_authority_that_names_one_node_of_a_cluster_does_not_hide_that_node() {
    simulate(0, async |network| {
        let cluster = TestServer::builder().network(&network).shards(3).start_cluster(3).await;
        let cluster = cluster.unwrap();
        let builder = builder(&network, cluster.node(1).address()).authority(cluster.address());
        let client = builder.connect().await.unwrap();
        round_trip_on_each_shard(&client, &mut client.notifications().await.unwrap()).await;
    });
}

#[test]
fn mapped_leaders_are_reached_at_their_forwarded_addresses() {
    simulate(0, async |network| {
        let cluster = TestServer::builder().network(&network).shards(3).start_cluster(3).await;
        let mut cluster = cluster.unwrap();
        let (connect, nodes) = (network.connector(), cluster.addresses());
        let mut builder = Client::builder("forwarded:1");
        for (port, node) in (1..).zip(&nodes) {
            builder = builder.map_leader(node, format!("forwarded:{port}"));
        }
        let builder = builder.connector(move |address| {
            let port = address.strip_prefix("forwarded:").map(|port| port.parse::<usize>());
            let connecting = port.map(|port| connect(nodes[port.unwrap() - 1].clone()));
            async { connecting.ok_or(io::ErrorKind::HostUnreachable)?.await }
        });
        let client = builder.connect().await.unwrap();
        let mut events = client.notifications().await.unwrap();
        cluster.move_shard(0, 2);
        sleep(millis(10)).await;
        round_trip_on_each_shard(&client, &mut events).await;
        let calls = cluster.node(2).open_calls(Method::GetNotifications).log();
        assert_eq!(calls.len(), 2);
        assert!(calls.iter().all(|call| call.authority() == cluster.node(2).address()));
    });
}

#[test]
fn each_dial_resolves_afresh_and_is_bounded_in_time() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let second = Proxy::start(&stage.server).unwrap();
        let resolved = Arc::new(Mutex::new(stage.proxy.address().to_owned()));
        let (connect, resolver) = (network.connector(), resolved.clone());
        let builder = Client::builder("oxia.test").connect_timeout(seconds(2));
        let builder = builder.connector(move |_| connect(resolver.lock().unwrap().clone()));
        let mut events = builder.connect().await.unwrap().notifications().await.unwrap();
        stage.proxy.close_connections();
        stage.proxy.freeze();
        crate::waits::until("it dials", || stage.proxy.accepted_connections() == 2).await;
        *resolved.lock().unwrap() = second.address().to_owned();
        let writer = stage.direct().await;
        within(seconds(3) + slack(&network), "redialled", round_trip(&writer, &mut events, "/a"))
            .await;
    });
}

#[test]
fn a_seed_replays_the_ages_and_clients_without_one_differ() {
    let ages = |seed: Option<u64>| {
        simulate(0, async |network| {
            let stage = Stage::start(&network, 1).await;
            let builder = seed.into_iter().fold(by_age(stage.builder()), |b, s| b.random_seed(s));
            let _events = builder.connect().await.unwrap().notifications().await.unwrap();
            sleep(seconds(10)).await;
            let calls = stage.proxy.calls(Method::SUBSCRIPTIONS).log();
            calls.iter().map(|call| call.timeout).collect::<Vec<_>>()
        })
    };
    assert_eq!(ages(Some(1)), ages(Some(1)));
    assert_ne!(ages(Some(1)), ages(Some(2)));
    assert_ne!(ages(None), ages(None));
}
