//! `serve`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn sigterm_stops_it_with_subscribers_attached_and_the_data_stays() {
    let mut shell = Shell::without_server();
    let mut server = shell.serve("serve -s 3").await;
    shell.ok("put /a 1").await;
    let _attached = (
        shell.subscribe("watch").await,
        shell.subscribe("sequence-updates /q -p q").await,
        TcpStream::connect(&shell.address).await.unwrap(),
    );
    shell.run("serve -s 3 -p 127.0.0.1:0").await.failed(1, "oxeye-data");
    server.stop(Signal::TERM).await.quietly(0);

    shell.run("serve -s 2 -p 127.0.0.1:0").await.failed(1, "shard count is 3");
    let mut server = shell.serve("serve -s 3 --cache-size-mb 1").await;
    shell.ok("put /b 2").await;
    server.stop(Signal::KILL).await;
    let _server = shell.serve("serve -s 3").await;
    assert_eq!(shell.ok("list").await, "/a\n/b\n");
}

#[tokio::test]
async fn in_memory_it_leaves_no_file_and_a_taken_port_is_named() {
    let mut shell = Shell::without_server();
    let mut server = shell.serve("serve --in-memory").await;
    shell.ok("put /a 1").await;
    let taken = &shell.address;
    shell.run(&format!("serve --in-memory -p {taken}")).await.failed(1, taken);
    shell.run(&format!("serve -p 127.0.0.1:0 -m {taken}")).await.failed(1, "metrics");
    server.stop(Signal::INT).await.quietly(0);
    assert_eq!(shell.path("").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn the_flags_of_oxia_standalone_work_or_say_that_they_do_nothing() {
    let mut shell = Shell::without_server();
    let flags = "--data-dir d/db --wal-dir d/wal --wal-sync-data=false --wal-retention-time 1h0m0s \
                 --db-cache-size-mb 10 --key-sorting natural --notifications-enabled=false \
                 --notifications-retention-time 1m --profile -l info -j";
    let mut server = shell.serve(&format!("standalone {flags}")).await;
    shell.ok("put b 1").await;
    shell.ok("put a/b 1").await;
    assert_eq!(shell.ok("list").await, "a/b\nb\n");
    shell.run("watch").await.failed(1, "notifications");
    let ended = server.stop(Signal::TERM).await.succeeded();
    (ended.told("--wal-dir has no effect").told("--wal-sync-data has no effect"))
        .told("--wal-retention-time has no effect")
        .told("--profile");
}

#[tokio::test]
async fn metrics_are_served_for_prometheus() {
    let mut shell = Shell::without_server();
    let mut server = shell.serve("serve --in-memory -m 127.0.0.1:0").await;
    let announced = server.line().await;
    let address = announced.split('/').nth(2).unwrap();
    let _silent = TcpStream::connect(address).await.unwrap();
    let _watch = shell.subscribe("watch").await;
    let fetch = async |path: &str| {
        let (mut socket, mut page) = (TcpStream::connect(address).await.unwrap(), String::new());
        socket
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: x\r\n\r\n").as_bytes())
            .await
            .unwrap();
        soon(socket.read_to_string(&mut page)).await.unwrap();
        page
    };
    let page = fetch("/metrics").await;
    assert!(page.starts_with("HTTP/1.1 200") && page.contains("text/plain; version=0.0.4"));
    let is_the_watch = |line: &str| line.contains("\"GetNotifications\"") && line.ends_with(" 1");
    assert!(page.lines().any(is_the_watch), "{page}");
    assert!(fetch("/").await.starts_with("HTTP/1.1 404"));
    server.stop(Signal::TERM).await.quietly(0);
}

#[tokio::test]
async fn each_namespace_has_its_own_records_and_shards() {
    let mut shell = Shell::without_server();
    let _server = shell.serve("serve -s 2 --namespaces default,broker:4,bookkeeper").await;
    for (namespace, shards) in [("default", 2), ("broker", 4), ("bookkeeper", 2)] {
        shell.ok(&format!("-n {namespace} put /{namespace} 1")).await;
        assert_eq!(shell.ok(&format!("-n {namespace} list")).await, format!("/{namespace}\n"));
        assert_eq!(shell.json(&format!("-n {namespace} shards")).await.len(), shards);
    }
    shell.run("serve --in-memory --namespaces a,b/c").await.failed(2, "cannot name a namespace");
}

#[tokio::test]
async fn idle_connections_leave_the_data_directory_its_descriptors() {
    let mut shell = Shell::without_server();
    let script = r#"ulimit -n 64; exec "$0" serve -p 127.0.0.1:0 --cache-size-mb 1"#;
    let mut server = Running::start(shell.program("sh").args(["-c", script, OXEYE]));
    shell.address = server.line().await.strip_prefix("listening on ").unwrap().into();
    let (client, mut idle) = (shell.client().await, Vec::new());
    client.put("/first", "").await.unwrap();
    for _ in 0..100 {
        idle.push(TcpStream::connect(&shell.address).await.unwrap());
    }
    assert_eq!(soon(idle[99].read(&mut [0])).await.unwrap(), 0);
    for key in 0..200 {
        client.put(format!("/{key}"), vec![0; 100_000]).await.unwrap();
    }
    server.stop(Signal::TERM).await.succeeded().told("turning connections away");
}

#[tokio::test]
async fn a_running_server_is_backed_up_and_damage_is_verified_and_salvaged() {
    let mut shell = Shell::without_server();
    let mut server = shell.serve("serve").await;
    shell.ok("put /small 1").await;
    shell.client().await.put("/large", vec![7; 100_000]).await.unwrap();
    shell.ok("backup oxeye-data copy").await;
    shell.run("backup oxeye-data copy").await.failed(1, "not empty");
    shell.run("verify oxeye-data").await.failed(1, "another server has it open");
    shell.run("verify nowhere").await.failed(1, "nowhere");
    server.stop(Signal::KILL).await;
    assert_eq!(shell.ok("verify oxeye-data").await, "read 2 records in default:1\n");
    assert_eq!(shell.json("verify copy").await[0]["records"], 2);

    let mut table = std::fs::read(shell.path("copy/table-1-1")).unwrap();
    table[50_000] ^= 1;
    shell.save("copy/table-1-1", table);
    for command in ["verify copy", "salvage copy saved"] {
        let ended = shell.run(command).await;
        assert_eq!(ended.status, Some(1));
        assert!(ended.text().contains("damaged: the value of \"/large\" on shard 0 is lost\n"));
    }
    let _server = shell.serve("serve --data-dir saved").await;
    assert_eq!(shell.ok("list").await, "/small\n");
}
