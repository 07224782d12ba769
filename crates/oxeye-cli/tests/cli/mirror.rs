//! `mirror`.

use std::collections::BTreeMap;

use oxeye_testkit::{Proxy, TestServer};

use crate::support::*;

#[tokio::test]
async fn a_mirror_prints_the_records_then_ready_then_the_changes() {
    let (_server, shell) = stage(1).await;
    shell.ok("put /m/a 1").await;
    shell.ok("put /other 1").await;
    let mut mirror = shell.start("mirror --prefix /m/ --json");
    assert_eq!(mirror.line().await, r#"{"type":"put","key":"/m/a","value":"1","version_id":0}"#);
    assert_eq!(mirror.line().await, r#"{"type":"ready"}"#);
    shell.feed("put /m/b/c -c", b"\xff").await.succeeded();
    assert_eq!(mirror.json().await["value_base64"], "/w==");
    shell.ok("delete-range -s /m/ -e /m//").await;
    assert_eq!(mirror.line().await, r#"{"type":"delete","key":"/m/a"}"#);
    mirror.close_pipe();
    mirror.ended().await.quietly(0);
    shell.run("mirror --max-size-mb 0").await.told("Error: ");
}

#[tokio::test]
async fn a_mirrors_lines_give_the_stores_state_after_an_outage_with_lost_history() {
    let server = TestServer::builder().embedded().start().await.unwrap();
    let (proxy, client) =
        (Proxy::start(&server).unwrap(), Shell::at(server.address()).client().await);
    let shell = Shell::at(proxy.address());
    let mut mirror = shell.subscribe("mirror -l error").await;
    client.put("/gone", "1").await.unwrap();
    let mut copy = BTreeMap::from([(mirror.json().await["key"].to_string(), json!("1"))]);

    proxy.refuse_connections();
    proxy.close_connections();
    assert_eq!(mirror.json().await["type"], "unhealthy");
    client.delete("/gone").await.unwrap();
    client.put("/new", "2").await.unwrap();
    server.store().trim_history(0);
    proxy.accept_connections().unwrap();
    let (store, mut healthy) = (BTreeMap::from([(json!("/new").to_string(), json!("2"))]), false);
    while copy != store || !healthy {
        let line = mirror.json().await;
        match line["type"].as_str().unwrap() {
            "put" => _ = copy.insert(line["key"].to_string(), line["value"].clone()),
            "delete" => _ = copy.remove(&line["key"].to_string()),
            kind => healthy = kind == "healthy",
        }
    }
    mirror.stop(Signal::TERM).await.quietly(0);
}

#[tokio::test]
async fn an_outage_that_begins_during_the_first_copy_is_reported() {
    let (server, direct) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    // More than a pipe holds, so the copy waits for its reader.
    fill(&direct.client().await, 100, &"v".repeat(10_000)).await;
    let mut mirror = shell.start("mirror --json -l error");
    mirror.line().await;
    let mut witness = shell.subscribe("mirror --prefix /none -l error").await;
    proxy.refuse_connections();
    proxy.close_connections();
    assert_eq!(witness.json().await["type"], "unhealthy");
    while mirror.json().await["type"] != "ready" {}
    assert_eq!(mirror.json().await["type"], "unhealthy");
}
