//! `mirror` and `lock`.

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

fn locked(shell: &Shell, options: &str, script: &str) -> Running {
    locked_under("env", shell, options, script)
}

fn locked_under(wrapper: &str, shell: &Shell, options: &str, script: &str) -> Running {
    // The terminal of whoever runs the tests would deny the command a group of its own.
    let detach = if std::fs::File::open("/dev/tty").is_ok() { "setsid" } else { "env" };
    let mut command = shell.program(detach);
    command.args([wrapper, OXEYE]).args(words(&format!("lock jobs {options} -- sh -c")));
    Running::start(command.arg(script))
}

/// Prints its token, and leaves a second process that holds stdout open. So the output ends only
/// when both have been stopped.
const LONG_JOB: &str = "sleep 600 & echo $OXEYE_FENCING_TOKEN; wait";

#[tokio::test]
async fn r60_the_commands_status_is_passed_on_and_tokens_rise() {
    let (_server, shell) = stage(3).await;
    let mut tokens = Vec::new();
    for (end, status) in [("true", 0), ("exit 42", 42), ("kill -9 $$", 137)] {
        let script = format!("echo $OXEYE_FENCING_TOKEN; {end}");
        let ended = locked(&shell, "--timeout 0", &script).ended().await.quietly(status);
        tokens.push(ended.text().trim().parse::<u64>().unwrap());
    }
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    shell.run("lock jobs -- ./missing").await.failed(1, "cannot run ./missing");
    let ended = shell.feed("lock jobs --timeout 0 -- cat", "$HOME; passed on").await;
    assert_eq!(ended.quietly(0).text(), "$HOME; passed on");
}

#[tokio::test]
async fn r60_sigterm_stops_the_command_and_frees_the_lock_at_once() {
    let (_server, shell) = stage(1).await;
    let mut holder = locked(&shell, "--session-timeout 5m", LONG_JOB);
    holder.line().await;
    let refused = shell.run("lock jobs --timeout 200ms -- echo ran").await;
    assert_eq!(refused.failed(1, "cannot take the lock \"jobs\"").text(), "");

    let mut claims = shell.subscribe("watch").await;
    let mut impatient = locked(&shell, "--session-timeout 5m", "echo ran");
    while claims.json().await["type"] != "created" {}
    assert_eq!(impatient.stop(Signal::INT).await.quietly(130).text(), "");

    let mut next = locked(&shell, "", "echo ran");
    holder.stop(Signal::TERM).await.quietly(143);
    assert_eq!(next.ended().await.quietly(0).text(), "ran\n");
}

#[tokio::test]
async fn r60_a_lost_lock_stops_even_a_stubborn_command_with_status_75() {
    let server = TestServer::builder().embedded().start().await.unwrap();
    let shell = Shell::at(server.address());
    for script in [LONG_JOB.into(), format!("trap '' TERM; {LONG_JOB}")] {
        let mut holder = locked(&shell, "--kill-after 200ms -l error", &script);
        holder.line().await;
        assert_eq!(server.store().expire_sessions(), 1);
        holder.ended().await.failed(75, "the lock \"jobs\" was lost");
    }
}

#[tokio::test]
async fn sighup_and_sigquit_stop_the_command_and_sigtstp_suspends_nothing() {
    let (_server, shell) = stage(1).await;
    for signal in [Signal::HUP, Signal::QUIT] {
        // Under `nohup` or `&` the tests ignore it, and so would their children. They do not inherit a handler.
        let _handler = tokio::signal::unix::signal(signal.as_raw().into()).unwrap();
        let mut holder = locked(&shell, "--timeout 0", LONG_JOB);
        holder.line().await;
        holder.signal(Signal::TSTP);
        assert_eq!(holder.stop(signal).await.status, Some(143));
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn under_nohup_a_hangup_stops_nothing() {
    let (_server, shell) = stage(1).await;
    let mut holder = locked_under("nohup", &shell, "", "kill -HUP $PPID $$; echo on");
    assert_eq!(holder.ended().await.quietly(0).text(), "on\n");
}

#[tokio::test]
async fn the_commands_children_get_the_grace_too() {
    let (_server, shell) = stage(1).await;
    let child = "trap 'sleep 0.3; echo tidied; exit' TERM; echo up; while :; do sleep 0.1; done";
    let mut holder = locked(&shell, "--kill-after 1m", &format!("({child}) & wait"));
    holder.line().await;
    let ended = holder.stop(Signal::TERM).await;
    assert_eq!((ended.status, &*ended.text()), (Some(143), "tidied\n"));
}
