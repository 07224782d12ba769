//! The commands on records.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use oxeye_testkit::{Code, KeyOrder, Method, Proxy, TestServer};

use crate::support::*;

#[tokio::test]
async fn conditions_fail_with_status_1_and_change_nothing() {
    let (_server, shell) = stage(3).await;
    let version = &shell.json("put /a 1 --if-absent").await[0]["version_id"];
    for refused in ["put /a 2 --if-absent", "put /a 2 -e 99", "delete /a -e 99"] {
        shell.run(refused).await.failed(1, "Error: unexpected version id");
    }
    assert_eq!(shell.ok("get /a").await, "1\n");
    assert_eq!(shell.ok(&format!("delete /a -e {version}")).await, "");
    for missing in ["get /a", "delete /a"] {
        assert_eq!(shell.run(missing).await.failed(1, "Error: key not found").stdout, b"");
    }
}

#[tokio::test]
async fn scripts_get_the_exact_bytes_of_keys_and_values() {
    let (_server, shell) = stage(3).await;
    let (key, value) = (OsStr::from_bytes(b"/k\xfe\x1b"), b"\0\xff\x1b[2J\r\n");
    finish(shell.command("put -c").arg(key), value).await.quietly(0);
    assert_eq!(finish(shell.command("get --raw").arg(key), b"").await.stdout, value);
    assert_eq!(shell.run("list").await.stdout, b"/k\xfe\x1b\n");
    assert_eq!(shell.run("range-scan").await.stdout, [&value[..], b"\n"].concat());
    assert_eq!(shell.json("list").await, [json!({"key_base64": "L2v+Gw=="})]);
    assert_eq!(shell.json("range-scan").await[0]["value_base64"], "AP8bWzJKDQo=");
}

#[tokio::test]
async fn a_prefix_selects_every_depth_in_either_key_order() {
    for (order, expected) in [
        (KeyOrder::Hierarchical, "/a/b\n/a/z\n/a/b/c\n"),
        (KeyOrder::Natural, "/a/b\n/a/b/c\n/a/z\n"),
    ] {
        let server = TestServer::builder().shards(3).key_order(order).start().await.unwrap();
        let shell = Shell::at(server.address());
        for key in ["/a", "/a/z", "/a/b/c", "/a/b", "/ab/c", "/b/a"] {
            shell.ok(&format!("put {key} {key}")).await;
        }
        assert_eq!(shell.ok("list --prefix /a/").await, expected);
        for command in ["range-scan", "export"] {
            let records = shell.json(&format!("{command} --prefix /a/")).await;
            let values = records.iter().filter_map(|record| record["value"].as_str());
            assert!(values.eq(expected.lines()), "{records:?}");
        }
    }
}

#[tokio::test]
async fn an_index_is_written_and_read() {
    let (_server, shell) = stage(3).await;
    shell.ok("put /u/1 Zoe --index name=z --index mail=a=b").await;
    shell.ok("put /u/2 Ada --index name=a").await;
    assert_eq!(shell.ok("get a=b --index mail").await, "Zoe\n");
    assert_eq!(shell.ok("list --index name").await, "/u/2\n/u/1\n");
    assert_eq!(shell.json("get b --index name -t ceiling").await[0]["index_key"], "z");
    shell.ok("put /u/3 Abe --index name=a").await;
    shell.ok("put /u/4 Al --index name=al").await;
    assert_eq!(shell.ok("list --index name --secondary-key a").await, "/u/2\n/u/3\n");
    assert_eq!(shell.ok("range-scan --index name --secondary-key al").await, "Al\n");
    shell.run("list --secondary-key a").await.failed(2, "--index");
}

#[tokio::test]
async fn shards_are_listed_with_their_hashes() {
    let (server, shell) = stage(2).await;
    let leader = server.address();
    assert_eq!(
        shell.json("shards").await,
        [
            json!({"shard": 0, "min_hash": 0, "max_hash": i32::MAX, "leader": leader}),
            json!({"shard": 1, "min_hash": 1_u32 << 31, "max_hash": u32::MAX, "leader": leader}),
        ]
    );
}

#[tokio::test]
async fn a_scan_that_is_cut_does_not_pass_for_whole() {
    let (server, shell) = stage(1).await;
    fill(&shell.client().await, 50, "v").await;
    let proxy = Proxy::start(&server).unwrap();
    proxy.new_calls([Method::List, Method::RangeScan]).cut_after_rows(10, Code::Unknown);
    for command in ["list", "range-scan", "export"] {
        let ended = Shell::at(proxy.address()).run(command).await.failed(1, "Unknown");
        assert!(!ended.text().contains("\"last\""));
    }
}

#[tokio::test]
async fn a_long_scan_ends_quietly_when_its_reader_goes_or_stalls() {
    let (_server, shell) = stage(1).await;
    fill(&shell.client().await, 100, &"x".repeat(20_000)).await;
    let mut left = shell.start("range-scan");
    left.line().await;
    left.close_pipe();
    left.ended().await.quietly(0);

    let mut stalled = shell.start("export");
    stalled.line().await;
    stalled.signal(Signal::TERM);
    soon(stalled.child.wait()).await.unwrap();
    stalled.ended().await.quietly(143);
}
