//! Finding the server, and the errors of a client that cannot.

use oxeye::{Client, ClientBuilder, ErrorKind};
use oxeye_testkit::{Method, Reason, run, simulate};
use tokio::time::{Instant, sleep};

use crate::common::{cluster, fails, value};
use crate::support::{Stage, builder, millis, seconds};

#[test]
fn a_wrong_option_is_named_before_anything_is_dialled() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        type Set = fn(ClientBuilder) -> ClientBuilder;
        let cases: [(Set, _); 13] = [
            (|b| b.namespace("a b"), "not a namespace"),
            (|b| b.identity(""), "identity"),
            (|b| b.address("a:b"), "not an address"),
            (|b| b.request_timeout(seconds(0)), "request timeout"),
            (|b| b.session_timeout(seconds(1)), "session timeout"),
            (|b| b.heartbeat_interval(seconds(6)), "heartbeat interval"),
            (|b| b.retry_backoff(seconds(2), seconds(1)), "retry backoff"),
            (|b| b.max_batch_operations(0), "operations in a batch"),
            (|b| b.max_batch_bytes(64 << 20), "size of a batch"),
            (|b| b.write_batches_in_flight(2000), "write batches"),
            (|b| b.max_pending_bytes(0), "pending bytes"),
            (|b| b.keepalive(seconds(1), seconds(1)), "keepalive interval"),
            (|b| b.connections_per_node(0), "connections per node"),
        ];
        for (set, name) in cases {
            fails(set(stage.builder()).connect().await, ErrorKind::InvalidConfig, name);
        }
        let misplaced = stage.builder().share().unwrap().client().connect_timeout(seconds(1));
        fails(misplaced.connect().await, ErrorKind::InvalidConfig, "`connect_timeout`");
        assert_eq!(stage.proxy.accepted_connections(), 0);
    });
}

#[test]
fn connecting_fails_with_its_cause_unless_one_address_works() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let unknown = stage.builder().namespace("other").connect().await;
        fails(unknown, ErrorKind::NamespaceNotFound, "\"other\"");

        stage.proxy.refuse_connections();
        let error =
            fails(stage.builder().connect().await, ErrorKind::Unavailable, "cannot connect");
        assert_eq!(error.address(), Some(stage.proxy.address()));
        let client = stage.builder().address(stage.server.address()).connect().await.unwrap();
        client.put("/a", "1").await.unwrap();
    });
}

#[test]
fn a_lazy_client_keeps_its_operations_for_a_server_that_starts_late() {
    run(async |network| {
        let stage = Stage::start(&network, 3).await;
        stage.proxy.refuse_connections();
        let client = stage.builder().lazy().connect().await.unwrap();
        assert_eq!(client.shards(), []);
        let first = client.put("/a", "1").send().await.unwrap();
        let wipe = client.delete_range("/", "//").send().await.unwrap();
        let last = client.put("/b", "2").ephemeral().send().await.unwrap();
        let start = async {
            sleep(millis(300)).await;
            stage.proxy.accept_connections().unwrap();
            Ok(())
        };
        let (get, list) = (client.get("/z").into_future(), client.list().prefix("/z").collect());
        tokio::try_join!(first, wipe, last, get, list, start).unwrap();
        assert_eq!(client.list().collect().await.unwrap(), ["/b"]);
    });
}

#[test]
fn a_timeout_says_why_where_and_that_nothing_was_applied() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.refuse_connections();
        stage.proxy.close_connections();
        let lazy = stage.builder().lazy().connect().await.unwrap();
        sleep(millis(1)).await;
        for client in [client, lazy] {
            let start = Instant::now();
            let (put, ephemeral, get, list) = tokio::join!(
                client.put("/a", ""),
                client.put("/a", "").ephemeral(),
                client.get("/a"),
                client.list()
            );
            assert!((seconds(30)..seconds(31)).contains(&start.elapsed()));
            for result in [put.map(drop), ephemeral.map(drop), get.map(drop), list.map(drop)] {
                let error = fails(result, ErrorKind::Timeout, "30s: cannot connect");
                assert_eq!(error.address(), Some(stage.proxy.address()));
                assert!(!error.may_have_applied());
            }
        }
    });
}

#[test]
fn an_ephemeral_put_that_gets_no_session_says_why() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.client().await;
        stage.proxy.calls(Method::CreateSession).refuse(Reason::NotInitialized);
        fails(client.put("/a", "").ephemeral().await, ErrorKind::Timeout, "30s: injected fault");
    });
}

#[test]
fn a_short_request_timeout_is_not_slept_away_in_a_backoff() {
    simulate(0, async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().request_timeout(millis(200)).connect().await.unwrap();
        let refusal = stage.proxy.calls(Method::WRITES).refuse(Reason::NotInitialized);
        while refusal.count() < 10 {
            fails(client.put("/a", "1").await, ErrorKind::Timeout, "injected fault");
        }
        refusal.lift();
        client.put("/a", "2").await.unwrap();
    });
}

#[test]
fn the_authority_and_the_leaders_addresses_can_be_replaced() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let client = stage.builder().authority("oxia.test:6648").connect().await.unwrap();
        client.put("/a", "1").await.unwrap();
        assert_eq!(stage.proxy.calls(Method::WRITES).log()[0].authority(), "oxia.test:6648");
    });
    simulate(0, async |network| {
        let (cluster, _) = cluster(&network, 1).await;
        let leader = &cluster.addresses()[cluster.leader(0).unwrap()];
        let forward = oxeye_testkit::Proxy::start_for(&network, leader).unwrap();
        let client = builder(&network, cluster.address()).map_leader(leader, forward.address());
        let client: Client = client.connect().await.unwrap();
        assert_eq!(value(&client, "/a").await, "-");
        assert_eq!(forward.calls(Method::Read).log()[0].authority(), leader);
    });
}

#[test]
fn a_pasted_address_works_and_its_namespace_is_honoured() {
    run(async |network| {
        let stage = Stage::start(&network, 1).await;
        let at = |form: &str| builder(&network, form.replace('*', stage.proxy.address()));
        for form in ["dns:///*", "oxia://*", "oxia://*/default", "oxia://*,*/default"] {
            at(form).namespace("default").connect().await.unwrap().put("/a", "").await.unwrap();
        }
        let pulsar = at("oxia://*/broker");
        fails(pulsar.clone().connect().await, ErrorKind::NamespaceNotFound, "\"broker\"");
        let shared = pulsar.clone().share().unwrap();
        assert_eq!(shared.client().lazy().connect().await.unwrap().namespace(), "broker");
        for builder in [pulsar, shared.client()] {
            let contradicted = builder.namespace("default").connect().await;
            fails(contradicted, ErrorKind::InvalidConfig, "names the namespace \"broker\"");
        }
    });
}
