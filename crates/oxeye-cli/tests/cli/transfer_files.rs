//! The files that `import` reads.

use oxeye_testkit::{Code, Method, Proxy};

use crate::support::*;

fn lines(count: usize) -> String {
    (0..count).map(|n| format!("{{\"key\":\"/{n}\",\"value\":\"v\"}}\n")).collect()
}

/// Exports must be read for ever, so this text never changes.
const FORMAT_1: &str = r#"
{"key":"/bytes","value_base64":"/wA=","version_id":0,"created_timestamp":"2026-12-25T16:11:33.249Z","modified_timestamp":"2026-12-25T16:11:33.249Z","modifications_count":0,"ephemeral":false,"shard":0,"shard_hashes":[0,4294967295],"format":1,"first":true}
{"key":"/text","value":"héllo","version_id":1,"created_timestamp":"2026-12-25T16:11:33.268Z","modified_timestamp":"2026-12-25T16:11:33.268Z","modifications_count":0,"ephemeral":false,"shard":0,"shard_hashes":[0,4294967295],"format":1,"last":true}
"#;

const FORMAT_2: &str = r#"
{"export":"begin","format":2}
{"key":"/user","value":"Ada","version_id":7,"created_timestamp":"2026-12-30T06:11:33.249Z","modified_timestamp":"2026-12-30T06:11:34.249Z","modifications_count":3,"ephemeral":false,"shard":0,"partition_key":"p","indexes":[{"name":"i","key":"ada"}],"shard_hashes":[0,4294967295],"format":2}
{"export":"end","format":2,"records":1}
"#;

#[tokio::test]
async fn every_format_is_imported_whole() {
    let (_server, shell) = stage(1).await;
    shell.feed("import", [FORMAT_1, FORMAT_2].concat()).await.succeeded().told("3 records");
    let expected = [
        (("/bytes".into(), b"\xff\0".into(), 0), [].into()),
        (("/text".into(), "héllo".into(), 0), [].into()),
        (("/user".into(), "Ada".into(), 3), ["ada".into()].into()),
    ];
    assert_eq!(contents(&shell.client().await).await, expected.into());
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
async fn a_bad_line_is_reported_with_its_number_before_anything_is_written() {
    let (_server, shell) = stage(3).await;
    for (bad, cause) in [
        (r#"{"key":"/x"}"#, "no \"value\""),
        (r#"{"key":"__oxia/x","value":""}"#, "__oxia/"),
        (r#"{"key":"/x","value":"","indexes":[{"name":"a/b","key":"k"}]}"#, "an index name"),
        (r#"{"key":"app/limit","flags":0,"value":"MTA="}"#, "Consul"),
    ] {
        let file = format!("{}\n{bad}\n{}", lines(500), lines(1));
        shell.feed("import", file).await.failed(1, "nothing was written: line 502: ").told(cause);
    }
    assert_eq!(shell.ok("list").await, "");
}

#[tokio::test]
async fn an_export_that_was_cut_anywhere_is_refused_and_one_that_was_filtered_is_not() {
    let ((_a, from), (_b, to)) = (stage(1).await, stage(1).await);
    to.feed("import", from.ok("export").await).await.succeeded().told("imported: 0 records");
    fill(&from.client().await, 3, "v").await;
    let export = from.ok("export").await;
    let lines: Vec<_> = export.split_inclusive('\n').collect();
    let cut_format_1 = FORMAT_1.trim().lines().next().unwrap();
    let cuts = (1..lines.len()).map(|count| lines[..count].concat());
    for cut in cuts.chain([
        export[..export.len() - 9].into(),
        lines[..2].concat() + &export,
        lines[2..].concat(),
        cut_format_1.into(),
    ]) {
        to.save("cut", &cut);
        to.run("import cut").await.failed(1, "cut short");
        to.feed("import", &cut).await.failed(1, "nothing was written");
    }
    to.feed("import", "\r\n").await.failed(1, "the input is empty");
    assert_eq!(to.ok("list").await, "");

    for (options, kept, told) in [
        ("", &[1, 2][..], "imported: 2"),
        ("", &[0, 1, 4], "an export of 3 records has 1 here"),
        ("", &[0, 1, 2, 3, 4, 0, 1, 2, 3, 4], "imported: 6"),
        ("--allow-incomplete", &[0, 1], "imported: 1"),
    ] {
        let file: String = kept.iter().map(|&number| lines[number]).collect();
        to.feed(&format!("import {options}"), file).await.succeeded().told(told);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_long_line_takes_a_few_times_its_length_in_memory() {
    let (_server, shell) = stage(1).await;
    let zeros = format!("[{}0]", "0,".repeat(10 << 20));
    for (fields, status) in [
        (format!(r#""value":"v","more":{zeros}"#), 0),
        (format!(r#""value":{zeros}"#), 1),
        (format!(r#""value":"v","indexes":[{}{{}}]"#, "{},".repeat(7 << 20)), 1),
        (format!(r#""value":"v","ephemeral":"{zeros}""#), 1),
    ] {
        shell.save("long", format!(r#"{{"key":"k",{fields}}}"#));
        let mut capped = shell.program("sh");
        capped.args(["-c", r#"ulimit -d 100000; exec "$0" import long"#, OXEYE]);
        let ended = finish(&mut capped, b"").await;
        assert!(ended.status == Some(status) && ended.stderr.len() < 200, "{:.300}", ended.stderr);
    }
}

#[tokio::test]
async fn a_signal_stops_an_import_and_says_what_was_written() {
    let (server, _) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    shell.save("many", lines(20_000));
    let (held, mut import) =
        (proxy.calls(Method::WriteStream).hold_replies(), shell.start("import many"));
    held.fired().await;
    import.signal(Signal::INT);
    held.lift();
    let (ended, written) = (import.ended().await, shell.json("list").await.len());
    assert_eq!(ended.told(&format!("; {written} records written")).status, Some(130));
}
