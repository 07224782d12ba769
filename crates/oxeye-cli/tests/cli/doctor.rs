//! `doctor`, on staged faults.

use oxeye_testkit::internal::RealCluster;
use oxeye_testkit::{Code, Method, Network, Proxy, Reason, Status, TestServer};

use crate::security::certify;
use crate::support::*;

/// Checks that `doctor` fails at `check` and nowhere else, with `words` in its finding.
async fn finds(shell: &Shell, options: &str, check: &str, words: &str) -> Vec<Json> {
    let findings = shell.run(&format!("doctor --json {options}")).await.failed(1, "failed").json();
    let failures: Vec<_> = findings.into_iter().filter(|f| f["status"] == "failed").collect();
    for failure in &failures {
        let text = format!("{} {}", failure["detail"], failure["fix"].as_str().unwrap());
        assert!(failure["check"] == check && text.contains(words), "{options}: {failure}");
    }
    failures
}

async fn behind_proxy(shards: u32) -> (TestServer, Proxy, Shell) {
    let (server, _) = stage(shards).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    (server, proxy, shell)
}

#[tokio::test]
async fn a_sound_server_passes_every_check_and_nothing_is_written() {
    let (_server, proxy, shell) = behind_proxy(2).await;
    let findings = shell.json("doctor").await;
    let checks: Vec<_> =
        findings.iter().map(|finding| finding["check"].as_str().unwrap()).collect();
    let expected = "name connection tls token authority assignments";
    assert_eq!(checks.join(" "), format!("{expected} leader subscription leader subscription"));
    assert_eq!(proxy.calls(Method::GetNotifications).count(), 2);
    assert_eq!(proxy.calls(Method::WRITES).count() + proxy.calls(Method::CreateSession).count(), 0);
    assert!(shell.ok("doctor").await.contains("\nok    shard 1 subscription: it opens"));
}

#[tokio::test]
async fn it_names_an_unknown_host_a_closed_port_and_a_silent_one() {
    let shell = Shell::without_server();
    // With an empty label, the resolver refuses the name without asking anybody.
    finds(&shell, "-a no..host", "name", "cannot be found").await;
    finds(&shell, "", "connection", "nothing listens").await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let options = format!("-a {} --request-timeout 2s", silent.local_addr().unwrap());
    finds(&shell, &options, "connection", "says nothing").await;
}

#[tokio::test]
async fn it_names_each_way_in_which_tls_goes_wrong() {
    let (_plain, mut shell) = stage(1).await;
    certify(&shell, "server");
    certify(&shell, "client");
    finds(&shell, "--tls-ca server.pem", "tls", "does not speak TLS").await;

    let serve = "serve --in-memory --tls-cert server.pem --tls-key server.key --tls-ca client.pem";
    let _server = shell.serve(serve).await;
    finds(&shell, "", "tls", "put tls:// before").await;
    finds(&shell, "--tls-ca client.pem", "tls", "not trusted").await;
    finds(&shell, "--tls-ca server.pem --tls-server-name other", "tls", "another name").await;
    finds(&shell, "--tls-ca server.pem", "tls", "wants a client certificate").await;
    shell.ok("doctor --tls-ca server.pem --tls-cert client.pem --tls-key client.key").await;
}

#[tokio::test]
async fn it_names_a_missing_token_a_wrong_one_and_an_unknown_namespace() {
    let mut shell = Shell::without_server();
    let _server = shell.serve("serve --in-memory --auth-token secret").await;
    finds(&shell, "", "token", "wants a token").await;
    finds(&shell, "--auth-token guess", "token", "refuses the token").await;
    finds(&shell, "--auth-token secret -n nope", "assignments", "no namespace").await;
}

#[tokio::test]
async fn it_names_an_authority_that_the_cluster_refuses() {
    let (_server, proxy, shell) = behind_proxy(1).await;
    let refusal = Status::new(Code::PermissionDenied, "oxia: unexpected authority");
    proxy.new_calls(Method::GetShardAssignments).refuse(refusal);
    let fix = format!("add \"{}\" to allowExtraAuthorities", proxy.address());
    finds(&shell, "", "authority", &fix).await;
    proxy.lift_all();
    let refusal = Status::new(Code::InvalidArgument, "oxia: invalid authority: missing port");
    proxy.new_calls(Method::GetShardAssignments).refuse(refusal);
    assert_eq!(finds(&shell, "", "authority", "with its port").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn it_names_a_proxy_that_is_missing_from_a_real_clusters_authorities() {
    let builder = RealCluster::builder();
    let cluster = builder.start().await.unwrap();
    let proxy = Proxy::start_for(&Network::loopback(), cluster.address()).unwrap();
    let fix = format!("add \"{}\" to allowExtraAuthorities", proxy.address());
    finds(&Shell::at(proxy.address()), "", "authority", &fix).await;
    Shell::at(cluster.address()).ok("doctor --request-timeout 30s").await;
}

#[tokio::test]
async fn it_names_a_node_without_assignments_and_a_port_that_is_not_for_clients() {
    let (_server, proxy, shell) = behind_proxy(1).await;
    proxy.new_calls(Method::GetShardAssignments).refuse(Reason::NotInitialized);
    finds(&shell, "--request-timeout 2s", "assignments", "coordinator").await;
    proxy.lift_all();
    proxy.new_calls(Method::GetShardAssignments).refuse(Code::Unimplemented);
    finds(&shell, "--request-timeout 2s", "assignments", "client port").await;
}

#[tokio::test]
async fn it_names_the_shard_whose_leader_is_down_or_missing() {
    let mut cluster = TestServer::builder().shards(2).start_cluster(2).await.unwrap();
    cluster.move_shard(0, 0);
    cluster.move_shard(1, 1);
    cluster.kill(1);
    let shell = Shell::at(cluster.node(0).address());
    let fix = format!("--map-leader {}=", cluster.node(1).address());
    let failures = finds(&shell, "--request-timeout 3s", "leader", &fix).await;
    assert!(failures.len() == 1 && failures[0]["shard"] == 1, "{failures:?}");
    cluster.clear_leader(1);
    finds(&shell, "", "leader", "no leader").await;
}

#[tokio::test]
async fn it_names_subscriptions_that_are_muted_unchecked_or_turned_off() {
    let (_server, proxy, shell) = behind_proxy(2).await;
    proxy.new_calls(Method::GetNotifications).shard(1).mute();
    let failures = finds(&shell, "--request-timeout 3s", "subscription", "buffering").await;
    assert!(failures.len() == 1 && failures[0]["shard"] == 1, "{failures:?}");
    proxy.lift_all();
    proxy.deny_internal_keys();
    assert!(shell.ok("doctor").await.contains("warn  shard 0 subscription"));

    let off = TestServer::builder().notifications_enabled(false).start().await.unwrap();
    finds(&Shell::at(off.address()), "", "subscription", "notificationsEnabled").await;
}
