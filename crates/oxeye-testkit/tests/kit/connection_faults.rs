use oxeye_testkit::{Code, End, Method, Proxy, TestServer};
use tokio::time::Instant;

use crate::support::{code, connect, is_silent, subscribe, with_proxy};

#[test]
fn a_forgotten_or_muted_connection_is_silent_and_a_new_one_works() {
    with_proxy(async |bench| {
        bench.client.get(0, "a").await.unwrap();
        bench.proxy.forget_connections();
        assert!(is_silent(bench.client.get(0, "a")).await);
        assert_eq!(bench.proxy.calls(Method::Read).count(), 1);

        let second = bench.reconnect().await;
        second.get(0, "a").await.unwrap();
        let fault = bench.proxy.mute_connections();
        assert!(is_silent(second.get(0, "a")).await);
        fault.fired().await;
        bench.reconnect().await.get(0, "a").await.unwrap();
    });
}

#[test]
fn closing_or_dismissing_a_connection_ends_its_calls() {
    with_proxy(async |bench| {
        let mut call = subscribe(&bench.client, 0).await;
        bench.proxy.close_connections();
        assert_eq!(call.next().await, Err(End::Reset));
        bench.proxy.open_calls(Method::ALL).wait_for(0).await;
        assert_eq!(bench.proxy.calls(Method::ALL).log()[0].end, Some(End::Disconnected));

        let second = bench.reconnect().await;
        let mut call = subscribe(&second, 0).await;
        bench.proxy.go_away_abruptly();
        assert_eq!(call.next().await, Err(End::Reset));
        bench.proxy.wait_for_connections(0).await;
    });
}

#[test]
fn after_goaway_open_calls_go_on_and_new_ones_need_a_new_connection() {
    with_proxy(async |bench| {
        let mut call = subscribe(&bench.client, 0).await;
        bench.proxy.go_away();
        bench.direct.put(0, "a", "").await.unwrap();
        assert_eq!(call.next().await.unwrap().offset, 0);
        assert_eq!(bench.client.get(0, "a").await, Err(End::Disconnected));
        drop(call);
        bench.proxy.wait_for_connections(0).await;
    });
}

#[test]
fn a_stream_limit_queues_further_calls() {
    with_proxy(async |bench| {
        bench.proxy.limit_streams(1);
        let client = bench.reconnect().await;
        let call = subscribe(&client, 0).await;
        assert!(is_silent(client.get(0, "a")).await);
        drop(call);
        client.get(0, "a").await.unwrap();
    });
}

#[test]
fn connections_can_be_refused_and_accepted_again() {
    with_proxy(async |bench| {
        bench.client.get(0, "a").await.unwrap();
        bench.proxy.refuse_connections();
        let error = bench.proxy.network().connect(bench.proxy.address()).await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
        bench.client.get(0, "a").await.unwrap();
        bench.proxy.accept_connections().unwrap();
        bench.reconnect().await.get(0, "a").await.unwrap();
    });
}

#[test]
fn a_frozen_proxy_answers_after_the_thaw() {
    with_proxy(async |bench| {
        bench.proxy.freeze();
        let client = bench.reconnect().await;
        let mut get = std::pin::pin!(client.get(0, "a"));
        assert!(is_silent(&mut get).await);
        bench.proxy.thaw();
        assert_eq!(get.await, Ok(None));
    });
}

#[test]
fn the_proxy_outlives_its_server() {
    with_proxy(async |mut bench| {
        let mut call = subscribe(&bench.client, 0).await;
        bench.server.kill();
        assert_eq!(call.next().await, Err(End::Reset));
        assert_eq!(code(bench.client.get(0, "a").await), Some(Code::Unavailable));
        bench.server.restart().await.unwrap();
        assert_eq!(bench.client.get(0, "a").await, Ok(None));
    });
}

#[test]
fn a_limit_on_bandwidth_slows_both_directions_until_it_is_lifted() {
    oxeye_testkit::simulate(0, async |network| {
        let server = TestServer::builder().network(&network).start().await.unwrap();
        let proxy = Proxy::start(&server).unwrap();
        let (client, value) = (connect(&network, proxy.address()).await, "v".repeat(500_000));
        for (limit, tenths) in [(Some(100_000), 49..=51), (None, 0..=0)] {
            proxy.limit_bandwidth(limit);
            let start = Instant::now();
            client.put(0, "a", &value).await.unwrap();
            let sent = Instant::now();
            client.get(0, "a").await.unwrap().unwrap();
            for took in [sent - start, sent.elapsed()] {
                assert!(tenths.contains(&(took.as_millis() / 100)), "{took:?} at {limit:?}");
            }
        }
    });
}
