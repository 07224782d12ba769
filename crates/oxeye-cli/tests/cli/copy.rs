//! `copy`.

use std::time::Duration;

use oxeye::Client;
use oxeye_testkit::internal::proto::messages::NotificationBatch;
use oxeye_testkit::internal::{CallsExt, RealCluster};
use oxeye_testkit::{Method, Split, TestServer};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::support::*;

async fn embedded(shards: u32) -> (TestServer, Client) {
    let server = TestServer::builder().shards(shards).embedded().start().await.unwrap();
    let client = Client::connect(server.address()).await.unwrap();
    (server, client)
}

async fn until_equal(source: &Client, target: &Client) {
    until(async || contents(source).await == contents(target).await).await;
}

/// Puts, deletes and range deletes over few keys, until it is told to stop.
async fn write_at_random(client: &Client, with_partition_keys: bool, enough: &CancellationToken) {
    let mut random = fastrand::Rng::with_seed(1);
    while !enough.is_cancelled() {
        let mut replies = Vec::new();
        for _ in 0..20 {
            let (number, value) = (random.u8(..), random.u32(..).to_string());
            let key = format!("/k/{number:03}");
            let partition_key =
                if with_partition_keys { (number % 9).to_string() } else { key.clone() };
            match random.u16(..1000) {
                0 => drop(client.delete_range(&key, "/k/200").await),
                1..250 => drop(client.delete(key).partition_key(partition_key).send().await),
                _ => replies.extend(
                    client
                        .put(key, &value)
                        .partition_key(partition_key)
                        .index("i", value)
                        .send()
                        .await,
                ),
            }
        }
        futures_util::future::join_all(replies).await;
        sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test]
async fn a_second_run_writes_only_what_has_changed_and_deletes_only_its_own_copies() {
    let ((server, source), (_b, to)) = (embedded(1).await, stage(4).await);
    let (from, target) = (Shell::at(server.address()), to.client().await);
    fill(&source, 5000, "v").await;
    for key in ["/fill/1", "/fill/2"] {
        source.put(key, "again").partition_key("p").index("i", "k").await.unwrap();
    }
    source.put("/elsewhere", "").await.unwrap();
    let copy = format!("copy --prefix /fill/ --to {}", to.address);
    from.run(&copy).await.succeeded().told("5000 copied");
    source.delete("/elsewhere").await.unwrap();
    assert!(contents(&source).await == contents(&target).await);
    assert_eq!(to.ok("get /fill/1 -p p").await, "again\n");

    for key in ["/fill/theirs", "/fill/4", "/outside"] {
        target.put(key, "v").override_modifications(0).await.unwrap();
    }
    source.delete_range("/fill/3", "/fill/30").await.unwrap();
    source.delete("/fill/4").await.unwrap();
    source
        .put("/fill/1", "again")
        .override_modifications(1)
        .partition_key("p")
        .index("i", "l")
        .await
        .unwrap();
    from.run(&copy).await.succeeded().told("1 copied, 1 deleted").told("also has 2 records");
    assert_eq!(
        to.ok("list --prefix /fill/theirs").await + &to.ok("get /fill/4").await,
        "/fill/theirs\nv\n"
    );
    from.run(&format!("{copy} --prune")).await.succeeded().told("0 copied, 2 deleted");
    to.ok("delete /outside").await;
    assert!(contents(&source).await == contents(&target).await);
}

#[tokio::test]
async fn it_refuses_what_it_cannot_do_rightly_and_then_writes_nothing() {
    let ((server, _), (_b, to)) = (stage(1).await, stage(4).await);
    let (_proxy, from) = as_oxia(&server);
    from.ok("put /a 1 -p p").await;
    from.run(&format!("copy --to {}", to.address)).await.failed(1, "--by-key");
    from.run(&format!("copy --to {}", server.address()))
        .await
        .failed(2, "the target is the source");
    assert_eq!(from.ok("list").await, "/a\n");
    from.run(&format!("copy --to {} --to-namespace none", to.address))
        .await
        .failed(1, "the target");
    from.save("notes", "mine");
    from.run(&format!("copy -p p --to {} --state-file notes", to.address))
        .await
        .failed(1, "state file notes");
    assert_eq!(
        (to.ok("list").await, std::fs::read(from.path("notes")).unwrap()),
        ("".into(), b"mine".into())
    );

    let copy = format!("copy -p p --to {} --state-file state", to.address);
    let mut first = from.subscribe(&format!("{copy} --follow")).await;
    from.run(&copy).await.failed(1, "another copy has it open");
    first.stop(Signal::TERM).await.succeeded();
    from.run(&format!("{copy} --prefix /other")).await.failed(1, "its job is");
}

#[tokio::test]
async fn the_target_has_a_namespace_and_credentials_of_its_own() {
    let (mut from, mut to) = (Shell::without_server(), Shell::without_server());
    let _a = from.serve("serve --in-memory --namespaces a --auth-token same").await;
    let _b = to.serve("serve --in-memory --namespaces a,b,c --auth-token same").await;
    from.ok("put /k 1 -n a --auth-token same").await;
    let copy = format!("copy -n a --auth-token same --to oxia://{}", to.address);
    from.run(&copy).await.failed(1, "a bearer token is required");
    for (rest, namespace) in [("", "a"), ("/b", "b"), (" --to-namespace c", "c")] {
        from.ok(&format!("{copy}{rest} --to-auth-token same")).await;
        to.ok(&format!("get /k -n {namespace} --auth-token same")).await;
    }
}

#[tokio::test]
async fn following_outlasts_kills_outages_gaps_splits_and_a_wiped_target() {
    for is_oxia in [false, true] {
        let ((source_server, source), (mut target_server, target)) =
            (embedded(2).await, embedded(3).await);
        let (proxy, from) =
            if is_oxia { as_oxia(&source_server) } else { behind_a_proxy(&source_server) };
        let (target_proxy, to) = behind_a_proxy(&target_server);
        let copy = format!("copy --follow --by-key --request-timeout 2s --to {}", to.address);
        let enough = CancellationToken::new();
        let faults = async {
            let pause = || sleep(Duration::from_millis(300));
            for _ in 0..2 {
                let mut running = from.subscribe(&copy).await;
                pause().await;
                running.stop(Signal::KILL).await;
                pause().await;
            }
            let running = from.subscribe(&copy).await;
            target_proxy.calls(Method::WriteStream).drop_reply().fired().await;
            for proxy in [&proxy, &target_proxy] {
                proxy.refuse_connections();
                proxy.close_connections();
                sleep(Duration::from_secs(3)).await;
                source_server.store().trim_history(0);
                proxy.accept_connections().unwrap();
                pause().await;
            }
            source_server.split(1, Split::Busy { replayed: 0 });
            target_server.split(0, Split::Busy { replayed: 0 });
            pause().await;
            enough.cancel();
            running
        };
        let (mut running, ()) = tokio::join!(faults, write_at_random(&source, !is_oxia, &enough));
        // A split parts records from their index entries, on the source too.
        for record in source.range_scan().collect().await.unwrap() {
            let number: u8 = record.key.as_str().unwrap()[3..].parse().unwrap();
            let put = source.put(&record.key, "last").index("i", "last");
            if is_oxia { put } else { put.partition_key((number % 9).to_string()) }.await.unwrap();
        }
        until_equal(&source, &target).await;
        target_server.wipe().await.unwrap();
        until_equal(&source, &Client::connect(target_server.address()).await.unwrap()).await;
        running.stop(Signal::TERM).await.succeeded().told("progress: ").told("lag");
    }
}

#[tokio::test]
async fn sigusr1_ends_it_only_once_the_last_write_has_arrived() {
    let ((server, source), (_b, to)) = (embedded(2).await, stage(3).await);
    let (proxy, from) = behind_a_proxy(&server);
    let mut copy = from.subscribe(&format!("copy --follow --to {}", to.address)).await;
    proxy.open_calls(Method::GetNotifications).delay(Duration::from_secs(1));
    fill(&source, 100, "v").await;
    copy.stop(Signal::USR1).await.succeeded().told("done: 100 read, 100 copied");
    assert_eq!(contents(&source).await, contents(&to.client().await).await);
}

#[tokio::test]
async fn a_cut_over_that_is_stopped_before_its_end_fails() {
    let ((server, source), (target, _)) = (embedded(1).await, stage(1).await);
    let (from, (target_proxy, to)) = (Shell::at(server.address()), behind_a_proxy(&target));
    let mut copy = from.subscribe(&format!("copy --follow --to {}", to.address)).await;
    let muted = target_proxy.calls(Method::WRITES).mute();
    source.put("/a", "").await.unwrap();
    muted.fired().await;
    copy.signal(Signal::USR1);
    // Two signals that are pending together can be seen in either order.
    sleep(Duration::from_secs(1)).await;
    let ended = copy.stop(Signal::TERM).await.told("before the target had every write");
    assert_eq!(ended.status, Some(1));
}

#[tokio::test]
async fn deletes_that_the_target_loses_are_made_again_and_a_range_delete_reads_only_its_keys() {
    let ((server, source), (mut target_server, _)) = (embedded(1).await, embedded(1).await);
    let (from, to) = (Shell::at(server.address()), Shell::at(target_server.address()));
    fill(&source, 10, "old").await;
    let mut copy = from.subscribe(&format!("copy --follow --to {}", to.address)).await;
    let backup = target_server.store().backup();
    source.put("/fill/1", "new").await.unwrap();
    until_equal(&source, &to.client().await).await;
    source.delete_range("/fill/1", "/fill/4").await.unwrap();
    until_equal(&source, &to.client().await).await;
    target_server.restore(&backup).await.unwrap();
    until_equal(&source, &to.client().await).await;
    copy.stop(Signal::USR1).await.succeeded().told("done: 18 read, 11 copied, 6 deleted");
}

#[tokio::test]
async fn a_wider_range_that_oxia_hides_behind_another_is_deleted_too() {
    let ((server, source), (_b, to)) = (embedded(1).await, stage(1).await);
    let (proxy, from) = behind_a_proxy(&server);
    proxy.calls(Method::GetNotifications).rewrite(|mut batch: NotificationBatch| {
        let ends = batch
            .notifications
            .iter_mut()
            .filter_map(|it| it.value.as_mut()?.key_range_last.as_mut());
        ends.for_each(|end| *end = "/fill/3".into());
        vec![batch]
    });
    fill(&source, 10, "v").await;
    let _copy = from.subscribe(&format!("copy --follow --to {}", to.address)).await;
    source.delete_range("/fill/1", "/fill/8").await.unwrap();
    until_equal(&source, &to.client().await).await;
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_cut_over_to_a_real_cluster_under_load_and_the_way_back() {
    let ((server, source), mut cluster) =
        (embedded(1).await, RealCluster::builder().shards(3).start().await.unwrap());
    let (from, to) = (Shell::at(server.address()), Shell::at(&cluster.addresses().join(",")));
    let (target, enough) = (to.client().await, CancellationToken::new());
    fill(&source, 20_000, "v").await;
    let moving = async {
        let running = from.subscribe(&format!("copy --follow --to {}", to.address)).await;
        let leader = cluster.leader(0).await.unwrap();
        cluster.kill(leader);
        sleep(Duration::from_secs(2)).await;
        cluster.restart(leader).await.unwrap();
        sleep(Duration::from_secs(5)).await;
        enough.cancel();
        running
    };
    let (mut running, ()) = tokio::join!(moving, write_at_random(&source, true, &enough));
    let stopped = Instant::now();
    let ended = running.stop(Signal::USR1).await.succeeded();
    println!("the cut-over took {:?}\n{}", stopped.elapsed(), ended.stderr);
    assert!(contents(&source).await == contents(&target).await);

    let ((server, back), enough) = (embedded(3).await, CancellationToken::new());
    let returning = async {
        let running = to.subscribe(&format!("copy --follow --to {}", server.address())).await;
        cluster.split(1).await.unwrap();
        sleep(Duration::from_secs(3)).await;
        enough.cancel();
        running
    };
    let (mut running, ()) = tokio::join!(returning, write_at_random(&target, true, &enough));
    running.stop(Signal::USR1).await.succeeded();
    assert!(contents(&target).await == contents(&back).await);
}
