//! `notifications` and `sequence-updates`.

use std::collections::BTreeSet;
use std::time::Duration;

use oxeye_testkit::{Method, Proxy, TestServer};
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[tokio::test]
async fn each_change_under_the_prefix_is_a_line() {
    let (_server, shell) = stage(1).await;
    let mut watch = shell.subscribe("notifications --prefix /p/").await;
    for command in
        ["put /p/a 1", "put /q 1", "put /p/a 2", "delete /p/a", "delete-range -s /p/ -e /p//"]
    {
        shell.ok(command).await;
    }
    for line in [
        r#"{"type":"created","key":"/p/a","version_id":0,"shard":0,"offset":0}"#,
        r#"{"type":"modified","key":"/p/a","version_id":2,"shard":0,"offset":2}"#,
        r#"{"type":"deleted","key":"/p/a","shard":0,"offset":3}"#,
        r#"{"type":"range_deleted","key":"/p/","end":"/p//","shard":0,"offset":4}"#,
    ] {
        assert_eq!(watch.line().await, line);
    }
    assert_eq!(watch.stop(Signal::TERM).await.quietly(0).text(), "");
}

#[tokio::test]
async fn a_signal_or_a_closed_pipe_ends_an_idle_subscription_and_its_calls() {
    let (server, _) = stage(3).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    for (command, method, calls) in [
        ("watch", Method::GetNotifications, 3),
        ("sequence-updates /q -p q", Method::GetSequenceUpdates, 1),
    ] {
        for signal in [Some(Signal::INT), Some(Signal::TERM), None] {
            let mut running = shell.subscribe(command).await;
            proxy.open_calls(method).wait_for(calls).await;
            match signal {
                Some(signal) => running.signal(signal),
                None => running.close_pipe(),
            }
            running.ended().await.quietly(0);
            proxy.open_calls(method).wait_for(0).await;
        }
    }
}

#[tokio::test]
async fn renewals_print_nothing_and_an_outage_prints_both_its_ends() {
    let (server, direct) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let mut watch = Shell::at(proxy.address()).subscribe("watch --subscription-max-age 3s").await;
    let calls = proxy.calls(Method::GetNotifications);
    while calls.count() < 2 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    direct.ok("put /before 1").await;
    assert_eq!(watch.json().await["key"], "/before");

    proxy.refuse_connections();
    proxy.close_connections();
    let line = watch.json().await;
    assert_eq!((&line["type"], &line["shard"]), (&json!("unhealthy"), &json!(0)));
    assert!(line["error"].as_str().unwrap().contains(proxy.address()), "{line}");
    direct.ok("put /during 1").await;
    proxy.accept_connections().unwrap();
    let lines = [watch.json().await, watch.json().await];
    assert!(lines.contains(&json!({"type": "healthy", "shard": 0})), "{lines:?}");
    assert!(lines.iter().any(|line| line["key"] == "/during"), "{lines:?}");
}

#[tokio::test]
async fn a_muted_call_is_noticed_at_the_liveness_interval() {
    let (server, direct) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let options = "--liveness-interval 100ms --subscription-max-age off";
    let mut watch = Shell::at(proxy.address()).subscribe(&format!("watch {options}")).await;
    proxy.open_calls(Method::GetNotifications).mute();
    direct.ok("put /a 1").await;
    assert_eq!(watch.json().await["key"], "/a");
}

#[tokio::test]
async fn history_that_was_trimmed_while_it_was_stopped_is_a_gap() {
    let server = TestServer::builder().embedded().start().await.unwrap();
    let shell = Shell::at(server.address());
    shell.subscribe("watch --cursor-file c").await.stop(Signal::KILL).await;
    shell.ok("put /lost 1").await;
    server.store().trim_history(0);
    let mut watch = shell.subscribe("watch --cursor-file c").await;
    let gap = watch.json().await;
    assert!(gap["type"] == "gap" && gap["shard"] == 0 && gap["reason"].is_string(), "{gap}");
    shell.ok("put /later 1").await;
    assert_eq!(watch.json().await["key"], "/later");
}

/// Stops and starts a watch under load. Returns how many events came more than once.
async fn repeats_across_restarts(signal: Signal) -> usize {
    let (_server, shell) = stage(3).await;
    let mut watch = shell.subscribe("watch --cursor-file c").await;
    let (client, enough) = (shell.client().await, CancellationToken::new());
    let writing = async {
        let mut written = BTreeSet::new();
        while !enough.is_cancelled() && written.len() < 100_000 {
            let keys: Vec<_> = (0..30).map(|n| format!("/{}", written.len() + n)).collect();
            let puts = keys.iter().map(|key| client.put(key, "v").into_future());
            futures_util::future::try_join_all(puts).await.unwrap();
            written.extend(keys);
        }
        written
    };
    let mut lines = Vec::new();
    let restarting = async {
        for _ in 0..5 {
            for _ in 0..100 {
                lines.push(watch.line().await);
            }
            let rest = watch.stop(signal).await.text();
            // A kill can cut the last line.
            lines.extend(rest.split_inclusive('\n').filter(|l| l.ends_with('\n')).map(Into::into));
            watch = shell.subscribe("watch --cursor-file c").await;
        }
        enough.cancel();
    };
    let (mut missing, ()) = tokio::join!(writing, restarting);
    let (mut lines, mut repeats) = (lines.into_iter(), 0);
    while !missing.is_empty() || lines.len() > 0 {
        let line = match lines.next() {
            Some(line) => line,
            None => watch.line().await,
        };
        let event: Json = serde_json::from_str(&line).unwrap();
        assert_eq!(event["type"], "created");
        repeats += usize::from(!missing.remove(event["key"].as_str().unwrap()));
    }
    repeats
}

#[tokio::test]
async fn stopped_and_started_under_load_it_misses_and_repeats_nothing() {
    assert_eq!(repeats_across_restarts(Signal::TERM).await, 0);
}

#[tokio::test]
async fn killed_and_started_under_load_it_misses_nothing() {
    repeats_across_restarts(Signal::KILL).await;
}

/// Leaves a cursor in `c` and then 50 events, of which most share a batch. Gives their keys.
async fn backlog(shell: &Shell) -> Vec<Json> {
    shell.subscribe("watch --cursor-file c").await.stop(Signal::TERM).await.quietly(0);
    let mut witness = shell.subscribe("watch").await;
    fill(&shell.client().await, 50, "").await;
    let mut keys = Vec::new();
    while keys.len() < 50 {
        keys.push(witness.json().await["key"].clone());
    }
    keys
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_reader_that_dies_loses_nothing_that_it_has_not_read() {
    let (_server, shell) = stage(1).await;
    let (keys, mut seen) = (backlog(&shell).await, Vec::new());
    for _ in 0..5 {
        let mut pipeline = shell.program("sh");
        pipeline.args(["-c", r#""$0" watch --json --cursor-file c | head -n 11"#, OXEYE]);
        let lines = finish(&mut pipeline, b"").await.quietly(0).json();
        seen.extend(lines[1..].iter().map(|line| line["key"].clone()));
    }
    assert_eq!(seen, keys);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn so_does_one_behind_a_socket() {
    use tokio::io::{AsyncBufReadExt, BufReader};

    let (_server, shell) = stage(1).await;
    let keys = backlog(&shell).await;
    let (ours, theirs) = tokio::net::UnixStream::pair().unwrap();
    let theirs = theirs.into_std().unwrap();
    theirs.set_nonblocking(false).unwrap();
    let mut watch = Running::start(
        shell.command("watch --cursor-file c").stdout(std::os::fd::OwnedFd::from(theirs)),
    );
    let mut lines = BufReader::new(ours).lines();
    for _ in 0..11 {
        soon(lines.next_line()).await.unwrap();
    }
    until(async || rustix::io::ioctl_fionread(lines.get_ref().get_ref()).unwrap() > 0).await;
    drop(lines);
    watch.ended().await.quietly(0);
    assert_eq!(shell.subscribe("watch --cursor-file c").await.json().await["key"], keys[10]);
}

#[tokio::test]
async fn a_command_handles_each_event_once_and_its_failure_ends_the_watch_before_that_event() {
    let (_server, shell) = stage(1).await;
    let keys = backlog(&shell).await;
    let handle = async |script: &str| {
        finish(shell.command("watch --json --cursor-file c -- sh -c").arg(script), b"").await
    };
    let until_line =
        |count, end| format!("touch done; [ $(wc -l < done) = {count} ] && {end}; cat >> done");
    assert_eq!(
        handle(&until_line(20, "exit 7")).await.quietly(7).json(),
        [json!({"type": "ready"})]
    );
    assert_eq!(handle(&until_line(30, "kill -9 $PPID $$")).await.status, None);
    shell.run("watch --cursor-file c -- ./missing").await.failed(127, "cannot run ./missing");
    shell.ok("put /last 1").await;
    handle(&until_line(50, "exit 1")).await.quietly(1);
    let done = std::fs::read_to_string(shell.path("done")).unwrap();
    let done: Vec<_> =
        done.lines().map(|it| serde_json::from_str::<Json>(it).unwrap()["key"].clone()).collect();
    assert_eq!(done, keys);
}

#[tokio::test]
async fn a_signal_stops_a_command_that_hangs_and_its_event_comes_again() {
    let (_server, shell) = stage(1).await;
    let keys = backlog(&shell).await;
    let mut watch = Running::start(
        shell.command("watch --cursor-file c -- sh -c").arg("echo up; sleep 600; true"),
    );
    assert_eq!([watch.line().await, watch.line().await], ["ready", "up"]);
    watch.stop(Signal::TERM).await.quietly(0);
    assert_eq!(shell.subscribe("watch --cursor-file c").await.json().await["key"], keys[0]);
}

#[tokio::test]
async fn a_cursor_file_serves_one_process_under_any_of_its_names_and_stays_the_same_file() {
    let (_server, shell) = stage(16).await;
    shell.save("mounted", "");
    std::fs::hard_link(shell.path("mounted"), shell.path("same")).unwrap();
    std::os::unix::fs::symlink("mounted", shell.path("link")).unwrap();
    let mut first = shell.subscribe("watch --cursor-file link").await;
    for name in ["mounted", "same", "link"] {
        shell
            .run(&format!("watch --cursor-file {name}"))
            .await
            .failed(1, "another process is using it");
    }
    for _ in 0..16 {
        assert_eq!(first.json().await["type"], "gap");
    }
    first.stop(Signal::TERM).await.succeeded().told("the cursor file is empty");
    shell.ok("put /a 1").await;
    assert_eq!(shell.subscribe("watch --cursor-file same").await.json().await["key"], "/a");
}

#[tokio::test]
async fn an_outage_of_many_shards_is_a_few_lines() {
    let (server, direct) = stage(32).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    let (mut people, mut script) = (shell.start("watch"), shell.subscribe("watch -l error").await);
    people.line().await;
    proxy.refuse_connections();
    proxy.close_connections();
    for _ in 0..32 {
        assert_eq!(script.json().await["type"], "unhealthy");
    }
    proxy.accept_connections().unwrap();
    direct.ok("put /after 1").await;
    let mut lines = 0;
    while !people.line().await.contains("/after") {
        lines += 1;
    }
    let ended = people.stop(Signal::TERM).await.succeeded();
    assert!(lines + ended.text().lines().count() + ended.stderr.lines().count() <= 14, "{ended:?}");
}

#[tokio::test]
async fn an_unusable_cursor_is_refused_by_name_and_left_as_it_is() {
    let (_server, shell) = stage(2).await;
    shell.subscribe("watch --cursor-file good").await.stop(Signal::TERM).await.quietly(0);
    let good = std::fs::read_to_string(shell.path("good")).unwrap();
    let body = good.rsplit_once(" #").unwrap().0.replace(" default ", " other ");
    let foreign = format!("{body} #{:08x}", oxeye::Shard::hash(&body));
    for (content, cause) in [
        (good[..good.len() / 2].to_owned(), "damaged"),
        (good.replace(":-1:", ":7:"), "damaged"),
        (good.replace("cursor 1", "cursor 2"), "format 2"),
        ("my notes".into(), "not an oxeye cursor"),
        (foreign, "namespace \"other\""),
    ] {
        shell.save("bad.cursor", &content);
        shell.run("watch --cursor-file bad.cursor").await.failed(1, "bad.cursor").told(cause);
        assert_eq!(std::fs::read_to_string(shell.path("bad.cursor")).unwrap(), content);
    }
    let ended = shell.run("watch --cursor-file no/such/directory").await.failed(1, "cannot use");
    assert_eq!(ended.text(), "");

    shell.ok("put /a 1").await;
    shell.save("edited", format!("\u{feff}{}\r\n\r\n", good.trim_end()));
    assert_eq!(shell.subscribe("watch --cursor-file edited").await.json().await["key"], "/a");
}

#[tokio::test]
async fn a_sequence_that_starts_again_says_so() {
    let (_server, shell) = stage(3).await;
    let mut updates = shell.subscribe("sequence-updates /q -p jobs").await;
    let first = json!({"type": "sequence", "key": "/q-00000000000000000001"});
    shell.ok("put /q x -p jobs -d 1").await;
    assert_eq!(updates.json().await, first);
    shell.ok("delete /q-00000000000000000001 -p jobs").await;
    shell.ok("put /q y -p jobs -d 1").await;
    assert_eq!([updates.json().await, updates.json().await], [json!({"type": "restarted"}), first]);
}
