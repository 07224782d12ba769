//! What `export` and `import` keep.

use std::time::Duration;

use oxeye::Client;
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::internal::notification_key;
use oxeye_testkit::internal::proto::messages::RangeRequest;
use oxeye_testkit::{Cut, Method, Proxy, Split, TestServer};

use crate::support::*;

async fn through_a_file(from: &Shell, to: &Shell, options: &str) -> Ended {
    to.feed(&format!("import {options}"), from.run("export").await.succeeded().stdout).await
}

/// A server that tells no partition keys.
async fn oxia(shards: u32) -> ((TestServer, Proxy), Shell) {
    let (server, _) = stage(shards).await;
    let (proxy, shell) = as_oxia(&server);
    ((server, proxy), shell)
}

/// Twenty records under the partition key `p`.
async fn fill_partition(client: &Client) {
    for n in 0..20 {
        client.put(format!("/placed/{n}"), "v").partition_key("p").await.unwrap();
    }
}

async fn found_in_partition(shell: &Shell) -> usize {
    let list = shell.client().await.list().prefix("/placed/").partition_key("p");
    list.collect().await.unwrap().len()
}

#[tokio::test]
async fn any_bytes_go_to_another_layout_unchanged() {
    let ((_a, from), (_b, to)) = (stage(2).await, stage(3).await);
    let (source, target) = (from.client().await, to.client().await);
    fill(&source, 10_000, "v").await;
    let odd: [&[u8]; 5] =
        [b"", b"\0\r\n\"\\", b"/\xfe\x80", "\u{feff}é\u{2028}".as_bytes(), b" a "];
    for bytes in odd {
        source.put(bytes, bytes).await.unwrap();
    }
    source.put("/large", vec![0xff; 9 << 20]).await.unwrap();
    let ended =
        through_a_file(&from, &to, "--by-key").await.succeeded().told("imported: 10006 records");
    assert!(!ended.stderr.contains("warning"), "{}", ended.stderr);
    assert!(contents(&source).await == contents(&target).await);
    for bytes in odd {
        assert_eq!(target.get(bytes).await.unwrap().unwrap().value, bytes);
    }
}

#[tokio::test]
async fn from_our_server_every_record_keeps_its_partition_key_in_any_layout() {
    let source = TestServer::builder().embedded().start().await.unwrap();
    let (from, (_target, to)) = (Shell::at(source.address()), stage(4).await);
    let (source, target) = (from.client().await, to.client().await);
    let odd: [&[u8]; 3] = [b"", b"a b%20\n", b"\xff\0"];
    fill_partition(&source).await;
    fill(&source, 20, "v").await;
    for bytes in odd {
        source.put([b"odd ", bytes].concat(), bytes).partition_key(bytes).await.unwrap();
    }
    assert_eq!(through_a_file(&from, &to, "").await.succeeded().stderr, "imported: 43 records\n");
    assert_eq!(found_in_partition(&to).await, 20);
    assert!(target.get("/fill/7").await.unwrap().is_some());
    for bytes in odd {
        let found = target.get([b"odd ", bytes].concat()).partition_key(bytes).await.unwrap();
        assert_eq!(found.unwrap().value, bytes);
    }
    for (prefix, partition_key) in [("/pl", json!("p")), ("/fill/", Json::Null)] {
        let lines = from.json(&format!("export --prefix {prefix}")).await;
        let told: Vec<_> =
            lines[1..lines.len() - 1].iter().map(|line| line.get("partition_key")).collect();
        assert_eq!(told, [Some(&partition_key); 20]);
    }
}

#[tokio::test]
async fn a_partition_key_that_cannot_have_placed_a_record_is_refused() {
    let ((_a, from), (_b, to)) = (oxia(2).await, stage(3).await);
    // These two hash to different halves.
    from.ok("put /a 1 -p foo").await;
    through_a_file(&from, &to, "-p bar")
        .await
        .failed(1, "line 2: ")
        .told("not written with the partition");
    assert_eq!(to.ok("list").await, "");
}

#[tokio::test]
async fn fencing_tokens_go_on_rising_in_another_layout() {
    async fn token(shell: &Shell, name: &str) -> u64 {
        let printed = shell.ok(&format!("lock {name} -- printenv OXEYE_FENCING_TOKEN")).await;
        printed.trim().parse().unwrap()
    }
    let ((_a, from), (_b, to)) = (oxia(1).await, stage(7).await);
    let mut before = Vec::new();
    for name in ["a", "b-1", "c/d"] {
        before.push((name, token(&from, name).await));
    }
    let ended = through_a_file(&from, &to, "").await.succeeded();
    assert!(ended.stderr.starts_with("imported: ") || ended.stderr.starts_with("note: skipped"));
    for (name, old) in before {
        assert!(token(&to, name).await > old, "{name}");
    }
}

#[tokio::test]
async fn index_entries_and_modification_counts_are_kept_also_when_the_import_runs_twice() {
    let ((server, direct), ((_b, to), (_c, to_oxia))) =
        (stage(2).await, (stage(2).await, oxia(2).await));
    let source = direct.client().await;
    for n in 0..60 {
        let put = source
            .put(format!("/user/{} %", n % 30), n.to_string())
            .partition_key((n % 3).to_string());
        put.index("i", format!("{}", n % 7)).index("i", format!("/deep/{n}")).await.unwrap();
    }
    source.put("other", "").index("i", b"\xfe").await.unwrap();
    source.put("/member", "up").ephemeral().await.unwrap();
    let (_proxy, from_oxia) = as_oxia(&server);
    for (from, to) in [(&direct, &to), (&from_oxia, &to_oxia)] {
        for _ in 0..2 {
            through_a_file(from, to, "")
                .await
                .succeeded()
                .told("skipped 1 record marked as ephemeral");
            assert_eq!(contents(&to.client().await).await, contents(&source).await);
        }
        let lines = from.json("export --prefix /user/1").await;
        assert!(lines.len() == 13 && lines[1]["indexes"].as_array().unwrap().len() == 2);
    }
    let next = to.client().await.put("/user/0 %", "").partition_key("0").await.unwrap().version;
    assert!(next.modifications == 2 && next.id > 1);
}

#[tokio::test]
async fn the_entry_of_an_ended_sessions_record_is_not_given_to_the_next_record() {
    let ((server, _proxy), from) = oxia(1).await;
    let owner = Client::connect(server.address()).await.unwrap();
    owner.put("/member", "up").index("i", "old").ephemeral().await.unwrap();
    owner.close().await;
    from.ok("put /member again").await;
    assert_eq!(from.json("export").await[1].get("indexes"), None);
}

#[tokio::test]
async fn where_internal_keys_are_kept_back_an_export_fails_unless_it_may_lack_the_indexes() {
    let (server, shell) = stage(2).await;
    fill_partition(&shell.client().await).await;
    for keep_back in [Proxy::deny_internal_keys, Proxy::hide_internal_keys] {
        let proxy = Proxy::start(&server).unwrap();
        keep_back(&proxy);
        let shell = Shell::at(proxy.address());
        assert_eq!(shell.run("export").await.failed(1, "--without-indexes").text(), "");
        let lines = shell.json("export --without-indexes").await;
        assert!(lines.len() == 22 && lines.iter().all(|line| line.get("partition_key").is_none()));
    }
}

#[tokio::test]
async fn records_with_an_unknown_partition_key_keep_their_shard_where_the_layout_allows() {
    let (_source, from) = oxia(4).await;
    fill_partition(&from.client().await).await;
    for shards in [4, 2] {
        let ((_a, to), (_b, to_oxia)) = (stage(shards).await, oxia(shards).await);
        through_a_file(&from, &to, "").await.succeeded();
        through_a_file(&from, &to_oxia, "").await.succeeded().told("kept the shard");
        assert_eq!([found_in_partition(&to).await, found_in_partition(&to_oxia).await], [20; 2]);
    }
}

#[tokio::test]
async fn where_it_does_not_nothing_is_written_also_after_a_stay_on_our_server() {
    let ours = TestServer::builder().embedded().start().await.unwrap();
    let ((_a, from), between, (_b, to)) =
        (oxia(1).await, Shell::at(ours.address()), stage(4).await);
    fill_partition(&from.client().await).await;
    through_a_file(&from, &between, "").await.succeeded();
    between.ok("put /known 1").await;
    for from in [&from, &between] {
        through_a_file(from, &to, "").await.failed(1, "--by-key").told("--partition-key");
    }
    to.feed("import", from.ok("range-scan --json").await).await.failed(1, "--by-key");
    through_a_file(&from, &to, "-p p --dry-run").await.succeeded().told("would import: 20");
    assert_eq!(to.ok("list").await, "");
    through_a_file(&between, &to, "-p p").await.succeeded();
    assert_eq!((found_in_partition(&to).await, &*to.ok("get /known").await), (20, "1\n"));

    from.ok("put /q x -p p -d 1").await;
    through_a_file(&from, &to, "--by-key")
        .await
        .succeeded()
        .told("warning: 1 record had a partition key");
    assert_eq!(to.ok("get /placed/7").await, "v\n");
}

#[tokio::test]
async fn one_key_from_two_shards_is_never_merged_without_a_word() {
    let ((_a, from), (_b, same), (_c, single)) = (stage(2).await, stage(2).await, stage(1).await);
    // These two hash to different halves.
    from.ok("put /twin 1 -p foo").await;
    from.ok("put /twin 2 -p bar").await;
    through_a_file(&from, &same, "").await.succeeded();
    assert_eq!(same.ok("get /twin -p foo").await + &same.ok("get /twin -p bar").await, "1\n2\n");
    through_a_file(&from, &single, "")
        .await
        .failed(1, "line 3: the key \"/twin\" is on two shards");
    assert_eq!(single.ok("list").await, "");
}

#[tokio::test]
async fn a_shard_is_exported_as_of_one_moment_on_every_level_although_its_scan_is_cut() {
    let (server, direct) = stage(1).await;
    let client = direct.client().await;
    let keys = ["/p/a", "/p/b", "/p/deeper/c"];
    let set_all = async |value| {
        for key in keys {
            client.put(key, value).index("i", value).await.unwrap();
        }
    };
    for (proxy, shell) in [as_oxia(&server), behind_a_proxy(&server)] {
        set_all("old").await;
        let cut = proxy.new_calls(Method::RangeScan).times(1).cut_after_rows(1, Cut::Reset);
        let delayed = proxy.new_calls(Method::RangeScan).delay_requests(Duration::from_millis(500));
        let write_between = async {
            cut.fired().await;
            let muted = proxy.calls(Method::RangeScan).mute();
            set_all("new").await;
            [muted, delayed].iter().for_each(|fault| fault.lift());
        };
        let (lines, ()) = tokio::join!(shell.json("export --prefix /p/"), write_between);
        let values: Vec<_> =
            lines[1..4].iter().flat_map(|it| [&it["value"], &it["indexes"][0]["key"]]).collect();
        assert_eq!(values, ["new"; 6]);
        proxy.new_calls(Method::RangeScan).cut_after_rows(1, Cut::Reset);
        assert_eq!(shell.run("export").await.failed(1, "nothing was exported").text(), "");
    }
}

#[tokio::test]
async fn a_shard_that_is_split_during_an_export_is_read_from_its_children() {
    let server = TestServer::builder().embedded().start().await.unwrap();
    let (proxy, shell) = behind_a_proxy(&server);
    fill(&shell.client().await, 100, "v").await;
    let muted = proxy.new_calls(Method::RangeScan).mute();
    let split = async {
        muted.fired().await;
        server.split(0, Split::Busy { replayed: 0 });
        muted.lift();
    };
    assert_eq!(tokio::join!(shell.json("export"), split).0.len(), 102);
}

#[tokio::test]
async fn an_export_from_oxia_scans_no_stored_notification() {
    for order in [oxeye_testkit::KeyOrder::Hierarchical, oxeye_testkit::KeyOrder::Natural] {
        let server = TestServer::builder().key_order(order).start().await.unwrap();
        let (proxy, shell) = as_oxia(&server);
        let client = shell.client().await;
        client.put("/a", "v").index("i", "k").await.unwrap();
        let scans = proxy.calls(Method::RangeScan).internal_keys(true).record::<RangeRequest>();
        assert_eq!(shell.json("export").await[1]["indexes"][0]["key"], "k");
        let (order, batch) = (client.key_order().await.unwrap(), notification_key(0));
        let covers = |RangeRequest { start_inclusive: start, end_exclusive: end, .. }| {
            order.compare(start, &batch).is_le()
                && (end.is_empty() || order.compare(&batch, end).is_lt())
        };
        assert!(scans.take().into_iter().map(covers).eq([false; 2]));
    }
}

#[tokio::test]
async fn a_record_gets_its_own_index_entries_whichever_scans_it_is_written_between() {
    let (server, direct) = stage(1).await;
    let client = direct.client().await;
    let set = async |value| drop(client.put("/a", value).index("i", value).await.unwrap());
    // The scans are of entries, of records, of entries and of records. A write follows those given.
    for (writes, expected) in [(&[0][..], "new"), (&[1], "old"), (&[2], "old"), (&[0, 1], "newer")]
    {
        set("old").await;
        let (proxy, shell) = as_oxia(&server);
        let scans = proxy.new_calls(Method::RangeScan);
        let next =
            |internal| proxy.new_calls(Method::RangeScan).internal_keys(internal).times(1).mute();
        let write_between = async {
            let (mut muted, mut values) = (next(false), ["new", "newer"].into_iter());
            for scan in 0..3 {
                muted.fired().await;
                if writes.contains(&scan) {
                    set(values.next().unwrap()).await;
                }
                std::mem::replace(&mut muted, next(scan % 2 == 0)).lift();
            }
            muted.lift();
        };
        let ((), lines) = tokio::join!(biased; write_between, shell.json("export"));
        assert_eq!(lines[1]["value"], expected);
        assert_eq!(lines[1]["indexes"], serde_json::json!([{"name": "i", "key": expected}]));
        assert_eq!(scans.count(), 4 * writes.len());
    }
}
