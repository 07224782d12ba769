//! Starting, stopping, and being watched.

use std::net::TcpListener;
use std::time::Duration;

use oxeye_proto::messages::*;
use oxeye_proto::method::Method;
use oxeye_proto::refusal::Reason;
use oxeye_server::{ErrorKind, Server};
use tokio::runtime::Handle;
use tokio::time::Instant;
use tonic::Code;

use crate::support::*;
use crate::wire::Wire;

#[tokio::test]
async fn shutdown_ends_each_call_as_oxia_does_and_frees_the_port() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::builder().data_dir(directory.path()).start().await.unwrap();
    let (address, wire) = (server.address(), Wire::dial(&server.address()).await.unwrap());
    assert!(server.local_addr().unwrap().ip().is_loopback());
    let _silent = tokio::net::TcpStream::connect(&address).await.unwrap();
    let (mut events, mut sequence) =
        (wire.subscribe(0, Some(-1)).await, wire.follow_sequence("q").await);
    let mut assignments = wire.start(Method::GetShardAssignments, &Empty {}).await.unwrap();
    let mut health = wire.start(Method::HealthWatch, &Empty {}).await.unwrap();
    let mut writes = wire.write_stream(0).await.unwrap();
    writes.send(&puts([]));
    writes.message::<WriteResponse>().await;

    server.shutdown().await;
    assert_eq!(reason(&events.error().await.unwrap()), Some(Reason::ResourceUnavailable));
    assert_eq!(writes.error().await.unwrap().code(), Code::Cancelled);
    assert!(sequence.error().await.is_none() && assignments.error().await.is_none());
    let reports = health.rest::<HealthCheckResponse>().await.unwrap();
    let reports: Vec<_> = reports.iter().map(HealthCheckResponse::status).collect();
    assert_eq!(reports, [ServingStatus::Serving, ServingStatus::NotServing]);
    Server::builder().bind(address).data_dir(directory.path()).start().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_has_stopped_reading_delays_shutdown_only_by_the_grace() {
    let server = Server::builder().without_listener().start().await.unwrap();
    let (ours, theirs) = tokio::io::duplex(4096);
    server.serve_connection(theirs);
    let _never_driven = h2::client::handshake(ours).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let start = Instant::now();
    server.shutdown().await;
    assert_eq!(start.elapsed(), Duration::from_millis(500));
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_server_ends_its_calls_and_tasks() {
    let (server, wire) = start(Server::builder()).await;
    let mut events = wire.subscribe(0, None).await;
    events.batch().await;
    drop(server);
    assert_eq!(events.error().await.unwrap().code(), Code::Unavailable);
    until(async || Handle::current().metrics().num_alive_tasks() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_never_speaks_is_closed() {
    let server = Server::builder().without_listener().start().await.unwrap();
    let (_ours, theirs) = tokio::io::duplex(4096);
    server.serve_connection(theirs);
    until(async || metric(&server, "oxeye_server_open_connections") == 1).await;
    until(async || metric(&server, "oxeye_server_open_connections") == 0).await;
}

#[tokio::test]
async fn a_listener_that_is_already_bound_is_served() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = Server::builder().listener(listener).start().await.unwrap();
    assert_eq!(server.address(), address);
    let wire = Wire::dial(&address).await.unwrap();
    wire.put(put("a", "1")).await;
    assert_eq!(wire.get(0, "a").await.value.unwrap(), "1");
}

#[tokio::test]
async fn an_option_that_cannot_work_is_named() {
    let (taken, new) = (Server::in_memory().await.unwrap(), Server::builder);
    for (builder, kind, cause) in [
        (new().shards(0), ErrorKind::InvalidOption, "shards must be 1 to 1024, not 0"),
        (new().shards(1025), ErrorKind::InvalidOption, "shards must be 1 to 1024, not 1025"),
        (new().notifications_retention(Duration::ZERO), ErrorKind::InvalidOption, "retention"),
        (new().cache_size(100), ErrorKind::InvalidOption, "cache size"),
        (new().data_dir(""), ErrorKind::InvalidOption, "path is empty"),
        (new().auth_token(""), ErrorKind::InvalidOption, "token"),
        (new().auth_token("secret\n"), ErrorKind::InvalidOption, "token"),
        (new().bind("127.0.0.1"), ErrorKind::Listen, "cannot listen on 127.0.0.1: "),
        (new().bind(taken.address()), ErrorKind::Listen, &taken.address()),
    ] {
        let error = builder.start().await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_count_calls_by_method_and_outcome() {
    let (server, wire) = start(Server::builder().shards(3)).await;
    let labels =
        |method| format!(r#"grpc_method="{method}",grpc_service="io.oxia.proto.v1.OxiaClient""#);
    let handled = |code, method| {
        format!(r#"grpc_server_handled_total{{grpc_code="{code}",{}}}"#, labels(method))
    };
    let open = format!("oxeye_server_open_calls{{{}}}", labels("GetNotifications"));
    wire.write(&puts([put("a", ""), put("b", "")])).await.unwrap();
    wire.write(&WriteRequest::default()).await.unwrap_err();
    wire.create_session(1, 60_000).await.unwrap();
    let mut events = wire.subscribe(0, None).await;
    events.batch().await;
    assert_eq!(metric(&server, &open), 1);
    drop(events);
    until(async || metric(&server, &open) == 0).await;
    for (sample, value) in [
        (&*format!("grpc_server_started_total{{{}}}", labels("Write")), 2),
        (&handled("OK", "Write"), 1),
        (&handled("InvalidArgument", "Write"), 1),
        (&handled("Canceled", "GetNotifications"), 1),
        ("oxeye_server_writes_total", 1),
        ("oxeye_server_write_operations_total", 2),
        ("oxeye_server_sessions", 1),
        ("oxeye_server_shards", 3),
    ] {
        assert_eq!(metric(&server, sample), value, "{sample}");
    }
}

#[tokio::test]
async fn an_empty_host_is_served_over_ipv4_and_ipv6() {
    let server = Server::builder().bind(":0").auth_token("unused").start().await.unwrap();
    let port = server.local_addr().unwrap().port();
    // A machine can lack IPv6.
    for host in
        ["127.0.0.1", "[::1]"].iter().filter(|it| TcpListener::bind(format!("{it}:0")).is_ok())
    {
        let wire = Wire::dial(&format!("{host}:{port}")).await.unwrap();
        assert_eq!(wire.write(&puts([])).await.unwrap_err().code(), Code::Unauthenticated);
    }
}

#[tokio::test]
async fn a_host_header_stands_in_for_the_authority() {
    let server = Server::builder().without_listener().start().await.unwrap();
    let (ours, theirs) = tokio::io::duplex(4096);
    server.serve_connection(theirs);
    let (mut sender, connection) = h2::client::handshake(ours).await.unwrap();
    tokio::spawn(connection);
    for (host, is_served) in [("proxy.test:443", true), ("proxy.test", false)] {
        // A request of HTTP/1.1 gets no :authority.
        let request = http::Request::post(Method::GetShardAssignments.path());
        let request = request.version(http::Version::HTTP_11).header("host", host).body(());
        let (response, mut body) = sender.send_request(request.unwrap(), false).unwrap();
        body.send_data(oxeye_proto::frame::encode(&Empty {}), true).unwrap();
        let first = response.await.unwrap().into_body().data().await.and_then(Result::ok);
        let names_host =
            first.is_some_and(|it| it.windows(host.len()).any(|it| it == host.as_bytes()));
        assert_eq!(names_host, is_served);
    }
}
