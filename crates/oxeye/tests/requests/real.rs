//! What only real Oxia can show.

use std::process::Command;

use futures_util::future::join_all;
use oxeye::Client;
use oxeye_testkit::TestServer;
use oxeye_testkit::internal::{RealCluster, needs};
use tokio::time::sleep;

use crate::common::append;
use crate::order::check_sequence;
use crate::support::seconds;

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn killed_leaders_neither_repeat_nor_lose_any_of_10_000_pipelined_sequence_puts() {
    let cluster = RealCluster::builder();
    let mut cluster = cluster.shards(1).start().await.unwrap();
    let client = Client::builder(cluster.addresses().join(",")).request_timeout(seconds(90));
    let client = client.max_batch_operations(20).connect().await.unwrap();
    let mut results = Vec::new();
    for round in 0..2 {
        let leader = cluster.leader(0).await.unwrap();
        let mut replies = Vec::new();
        for n in 0..5000 {
            replies.push(append(&client, (round * 5000 + n).to_string()).send().await.unwrap());
        }
        // The window is full when the leader dies, and thousands wait behind it.
        let rest = replies.split_off(1000);
        results.extend(join_all(replies).await);
        cluster.kill(leader);
        results.extend(join_all(rest).await);
        if round == 0 {
            cluster.restart(leader).await.unwrap();
        }
    }
    let unknown = check_sequence(&client, &results).await;
    let failed = results.iter().filter(|result| result.is_err()).count();
    println!("{unknown} outcomes are unknown");
    assert!(unknown == failed && (1..=500).contains(&unknown), "{unknown} of {failed}");
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn ephemeral_records_outlive_a_leader_move_and_a_split() {
    let cluster = RealCluster::builder();
    let mut cluster = cluster.shards(1).start().await.unwrap();
    let builder = Client::builder(cluster.addresses().join(",")).session_timeout(seconds(10));
    let (client, observer) =
        (builder.clone().connect().await.unwrap(), builder.connect().await.unwrap());
    let session = client.session("").await.unwrap();
    for n in 0..10 {
        client.put(format!("/{n}"), "").index("i", "s").ephemeral().await.unwrap();
    }
    let leader = cluster.leader(0).await.unwrap();
    cluster.kill(leader);
    assert_ne!(cluster.leader(0).await.unwrap(), leader);
    cluster.restart(leader).await.unwrap();
    let (left, right) = cluster.split(0).await.unwrap();
    sleep(seconds(12)).await;

    let records = observer.range_scan().collect().await.unwrap();
    assert!(records.len() == 10 && !session.is_lost(), "{records:?}");
    assert!(records.iter().all(|record| record.version.session_id == Some(session.id())));
    assert!([left, right].iter().all(|&child| records.iter().any(|record| record.shard == child)));
    assert_eq!(observer.list().index("i").collect().await.unwrap().len(), 10);
    client.close().await;
    assert_eq!(observer.list().collect().await.unwrap(), [""; 0]);

    // The stamps on the entries that are left behind have come through the split too.
    for record in records {
        observer.put(record.key, "").await.unwrap();
    }
    assert_eq!(observer.list().index("i").collect().await.unwrap(), [""; 0]);
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn the_go_client_finds_our_records_and_we_find_and_delete_its() {
    let oxia = needs("OXIA_BIN");
    let server = TestServer::builder().shards(10).start().await.unwrap();
    let client = Client::connect(server.address()).await.unwrap();
    for n in 0..8 {
        // Its command line takes an empty partition key for none.
        let (key, partition) =
            (format!("/é/{n}"), if n % 2 == 0 { format!("p{n}") } else { "".into() });
        let go = |arguments: &[&str]| {
            let mut command = Command::new(&oxia);
            command.args(["client", "-a", server.address()]).args(arguments);
            let output = command.args(["-p", &partition]).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        let route = if partition.is_empty() { &key } else { &partition };
        let put = client.put(&key, "ours");
        if partition.is_empty() { put } else { put.partition_key(route) }.await.unwrap();
        assert_eq!(go(&["get", &key]), "ours\n");
        go(&["put", &key, "theirs"]);
        assert_eq!(client.get(&key).partition_key(route).await.unwrap().unwrap().value, "theirs");
        assert!(client.delete(&key).partition_key(route).await.unwrap());
    }
    assert_eq!(client.list().collect().await.unwrap(), [""; 0]);
}
