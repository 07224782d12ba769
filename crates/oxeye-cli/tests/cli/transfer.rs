//! `export` and `import`.

use oxeye::{Client, Key, Value};
use oxeye_testkit::{Code, Method, Proxy, TestServer};
use tokio::io::AsyncWriteExt;

use crate::support::*;

async fn contents(client: &Client) -> Vec<(Key, Value)> {
    let records = client.range_scan().collect().await.unwrap();
    records.into_iter().map(|record| (record.key, record.value)).collect()
}

async fn copy(from: &Shell, to: &Shell, options: &str) -> Ended {
    to.feed(&format!("import {options}"), from.run("export").await.succeeded().stdout).await
}

/// Oxia tells no partition keys.
async fn copy_as_from_oxia(from: &Shell, to: &Shell, options: &str) -> Ended {
    let without_partition_key = |mut line: Json| {
        line.as_object_mut().unwrap().remove("partition_key");
        format!("{line}\n")
    };
    let lines: String = from.json("export").await.into_iter().map(without_partition_key).collect();
    to.feed(&format!("import {options}"), lines).await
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

fn lines(count: usize) -> String {
    (0..count).map(|n| format!("{{\"key\":\"/{n}\",\"value\":\"v\"}}\n")).collect()
}

/// Exports must be read for ever, so this text never changes.
const FORMAT_1: &str = r#"
{"key":"/bytes","value_base64":"/wA=","version_id":0,"created_timestamp":"2026-12-25T16:11:33.249Z","modified_timestamp":"2026-12-25T16:11:33.249Z","modifications_count":0,"ephemeral":false,"shard":0,"shard_hashes":[0,4294967295],"format":1,"first":true}
{"key":"/text","value":"héllo","version_id":1,"created_timestamp":"2026-12-25T16:11:33.268Z","modified_timestamp":"2026-12-25T16:11:33.268Z","modifications_count":0,"ephemeral":false,"shard":0,"shard_hashes":[0,4294967295],"format":1,"last":true}
"#;

#[tokio::test]
async fn format_1_is_imported_whole() {
    let (_server, shell) = stage(1).await;
    shell.feed("import", FORMAT_1).await.succeeded().told("2 records");
    let expected = [("/bytes".into(), b"\xff\0".into()), ("/text".into(), "héllo".into())];
    assert_eq!(contents(&shell.client().await).await, expected);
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
    let ended = copy(&from, &to, "").await.succeeded().told("imported: 10006 records");
    assert!(!ended.stderr.contains("warning"), "{}", ended.stderr);
    assert!(contents(&source).await == contents(&target).await);
    for bytes in odd {
        assert_eq!(target.get(bytes).await.unwrap().unwrap().value, bytes);
    }
}

#[tokio::test]
async fn every_line_of_an_export_is_a_record_with_the_format_and_its_shard() {
    let (_server, shell) = stage(1).await;
    assert_eq!(shell.ok("export").await, "");
    fill(&shell.client().await, 3, "v").await;
    let lines = shell.json("export").await;
    let marks = |name| lines.iter().map(|line| line[name] == true).collect::<Vec<_>>();
    assert_eq!([marks("first"), marks("last")], [[true, false, false], [false, false, true]]);
    for line in lines {
        assert_eq!((&line["format"], &line["shard_hashes"]), (&json!(1), &json!([0, u32::MAX])));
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
    assert_eq!(copy(&from, &to, "").await.succeeded().stderr, "imported: 43 records\n");
    assert_eq!(found_in_partition(&to).await, 20);
    assert!(target.get("/fill/7").await.unwrap().is_some());
    for bytes in odd {
        let found = target.get([b"odd ", bytes].concat()).partition_key(bytes).await.unwrap();
        assert_eq!(found.unwrap().value, bytes);
    }
    for (prefix, partition_key) in [("/pl", json!("p")), ("/fill/", Json::Null)] {
        let lines = from.json(&format!("export --prefix {prefix}")).await;
        let told: Vec<_> = lines.iter().map(|line| line.get("partition_key")).collect();
        assert_eq!(told, [Some(&partition_key); 20]);
    }
}

#[tokio::test]
async fn where_internal_keys_are_kept_back_an_export_is_whole_and_claims_no_partition_key() {
    let (server, shell) = stage(1).await;
    fill_partition(&shell.client().await).await;
    for keep_back in [Proxy::deny_internal_keys, Proxy::hide_internal_keys] {
        let proxy = Proxy::start(&server).unwrap();
        keep_back(&proxy);
        let lines = Shell::at(proxy.address()).json("export").await;
        assert!(lines.len() == 20 && lines.iter().all(|line| line.get("partition_key").is_none()));
    }
}

#[tokio::test]
async fn records_placed_by_a_partition_key_keep_their_shard_where_the_layout_allows() {
    let (_source, from) = stage(4).await;
    fill_partition(&from.client().await).await;
    for shards in [4, 2] {
        let (_target, to) = stage(shards).await;
        let ended = copy_as_from_oxia(&from, &to, "").await.succeeded().told("kept the shard");
        assert!(!ended.stderr.contains("warning"));
        assert_eq!(found_in_partition(&to).await, 20);
    }
}

#[tokio::test]
async fn in_another_layout_they_get_a_warning_and_a_way_out() {
    let ((_a, from), (_b, to)) = (stage(3).await, stage(7).await);
    fill_partition(&from.client().await).await;
    let rehearsal =
        copy_as_from_oxia(&from, &to, "--dry-run").await.succeeded().told("would import: 20");
    rehearsal
        .told("warning: the shards differ")
        .told("the first is \"/placed/")
        .told("--partition-key");
    assert_eq!(to.ok("list").await, "");
    copy_as_from_oxia(&from, &to, "-p p")
        .await
        .succeeded()
        .told("note: 20 records went by --partition-key");
    assert_eq!(found_in_partition(&to).await, 20);
}

#[tokio::test]
async fn from_one_shard_where_nothing_shows_a_partition_key_it_says_so() {
    let ((_a, from), (_b, to)) = (stage(1).await, stage(3).await);
    fill_partition(&from.client().await).await;
    copy_as_from_oxia(&from, &to, "")
        .await
        .succeeded()
        .told("20 records went by key")
        .told("cannot tell");
    from.ok("put /q x -p p -d 1").await;
    copy_as_from_oxia(&from, &to, "")
        .await
        .succeeded()
        .told("warning:")
        .told("/q-00000000000000000001");
}

#[tokio::test]
async fn one_key_from_two_shards_is_never_merged_without_a_word() {
    let ((_a, from), (_b, same), (_c, single)) = (stage(2).await, stage(2).await, stage(1).await);
    // These two hash to different halves.
    from.ok("put /twin 1 -p foo").await;
    from.ok("put /twin 2 -p bar").await;
    copy_as_from_oxia(&from, &same, "").await.succeeded();
    assert_eq!(same.ok("get /twin -p foo").await + &same.ok("get /twin -p bar").await, "1\n2\n");
    copy_as_from_oxia(&from, &single, "").await.failed(1, "line 2: it would overwrite line 1");
}

#[tokio::test]
async fn ephemeral_records_and_indexes_are_named_as_not_kept() {
    let ((_a, from), (_b, to)) = (stage(2).await, stage(2).await);
    let owner = from.client().await;
    owner.put("/member", "up").ephemeral().await.unwrap();
    owner.put("/user", "Ada").index("mail", "ada").await.unwrap();
    from.run("export").await.succeeded().told("ephemeral").told("such as \"mail\"");
    copy(&from, &to, "").await.succeeded().told("skipped 1 record marked as ephemeral");
    assert_eq!(to.ok("list").await, "/user\n");

    let line = json!({"key": "/u", "value": "Bo", "partition_key": "p", "indexes": [{"name": "mail", "key": "bo"}]});
    to.feed("import -", line.to_string()).await.succeeded();
    assert_eq!(to.ok("get bo --index mail -p p").await, "Bo\n");
}

#[tokio::test]
async fn a_file_as_people_save_it_is_imported_like_a_clean_one() {
    let (_server, shell) = stage(1).await;
    shell.save("in.jsonl", format!("\u{feff}{}", lines(3).trim_end().replace('\n', "\r\n\r\n")));
    assert_eq!(shell.run("import in.jsonl").await.stderr, "imported: 3 records\n");
    assert_eq!(shell.ok("list").await, "/0\n/1\n/2\n");
    shell.run("import missing.jsonl").await.failed(1, "cannot read missing.jsonl");
}

#[tokio::test]
async fn a_bad_line_is_reported_with_its_number_and_what_was_written() {
    let (_server, shell) = stage(3).await;
    for (bad, cause) in
        [(r#"{"key":"/x"}"#, "no \"value\""), (r#"{"key":"__oxia/x","value":""}"#, "__oxia/")]
    {
        let file = format!("{}\n{bad}\n{{\"key\":\"/after\",\"value\":\"\"}}", lines(500));
        let ended = shell.feed("import", file).await.failed(1, "line 502: ").told(cause);
        ended.told("500 records written, all before that line");
        assert_eq!(shell.json("list").await.len(), 500);
    }
}

#[tokio::test]
async fn an_export_that_was_cut_short_is_noticed() {
    let (_server, shell) = stage(1).await;
    fill(&shell.client().await, 3, "v").await;
    let export = shell.ok("export").await;
    shell.feed("import", "").await.succeeded().told("warning: the input has no records");
    let two_lines: String = export.split_inclusive('\n').take(2).collect();
    shell.feed("import", two_lines).await.succeeded().told("warning: the export's last line");
    shell.feed("import", &export[..export.len() - 9]).await.failed(1, "line 3: ").told("cut short");
    assert_eq!(shell.feed("import", export.repeat(2)).await.stderr, "imported: 6 records\n");
}

#[tokio::test]
async fn a_lost_reply_is_mended_and_a_failed_write_names_its_line() {
    let (server, _) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    let lost = proxy.new_calls(Method::WRITES).times(1).drop_reply();
    shell.feed("import", lines(10)).await.succeeded().told("imported: 10 records");
    assert_eq!(lost.count(), 1);
    proxy.new_calls(Method::WRITES).refuse(Code::PermissionDenied);
    let ended = shell.feed("import --request-timeout 2s", format!("\n{}", lines(10))).await;
    assert_eq!(ended.told("Error: line 2: ").told("0 records written").status, Some(1));
}

#[tokio::test]
async fn a_signal_stops_an_import_that_waits_for_input() {
    let (_server, shell) = stage(1).await;
    let (mut watch, mut import) = (shell.subscribe("watch").await, shell.start("import"));
    import.child.stdin.as_mut().unwrap().write_all(lines(1).as_bytes()).await.unwrap();
    watch.line().await;
    let ended = import.stop(Signal::INT).await;
    assert_eq!(
        (ended.status, &*ended.stderr),
        (Some(130), "stopped: before line 2; 1 record written\n")
    );
}

#[tokio::test]
async fn a_partition_key_that_cannot_have_placed_a_record_is_refused() {
    let ((_a, from), (_b, to)) = (stage(2).await, stage(3).await);
    // These two hash to different halves.
    from.ok("put /a 1 -p foo").await;
    copy_as_from_oxia(&from, &to, "-p bar")
        .await
        .failed(1, "line 1: ")
        .told("not written with the partition");
    assert_eq!(to.ok("list").await, "");
}

#[tokio::test]
async fn fencing_tokens_go_on_rising_in_another_layout() {
    async fn token(shell: &Shell, name: &str) -> u64 {
        let printed = shell.ok(&format!("lock {name} -- printenv OXEYE_FENCING_TOKEN")).await;
        printed.trim().parse().unwrap()
    }
    let ((_a, from), (_b, to)) = (stage(1).await, stage(7).await);
    let mut before = Vec::new();
    for name in ["a", "b-1", "c/d"] {
        before.push((name, token(&from, name).await));
    }
    let ended = copy_as_from_oxia(&from, &to, "").await.succeeded();
    assert!(ended.stderr.starts_with("imported: ") || ended.stderr.starts_with("note: skipped"));
    for (name, old) in before {
        assert!(token(&to, name).await > old, "{name}");
    }
}

#[tokio::test]
async fn the_lines_of_a_scan_get_the_same_warnings_on_several_shards() {
    let ((_a, from), (_b, to)) = (stage(1).await, stage(3).await);
    from.ok("put /q x -p p -d 1").await;
    from.ok("put /plain x").await;
    let scan = from.ok("range-scan --json").await;
    let ended = to.feed("import", &scan).await.succeeded().told("1 record went by key");
    ended.told("warning:").told("/q-00000000000000000001");
    assert_eq!(from.feed("import", &scan).await.stderr, "imported: 2 records\n");
    assert_eq!(to.feed("import", lines(2)).await.stderr, "imported: 2 records\n");
}
