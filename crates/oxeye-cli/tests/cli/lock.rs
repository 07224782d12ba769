//! `lock`. A process that holds stdout open keeps the output from ending, so an output that ends
//! shows that all of them have.

use oxeye_testkit::{Proxy, TestServer};
use rustix::process::{Pid, kill_process, kill_process_group};

use crate::support::*;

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

/// Prints its token, and leaves a second process.
const LONG_JOB: &str = "sleep 600 & echo $OXEYE_FENCING_TOKEN; wait";
/// Prints its parent's id, ignores SIGTERM, and leaves an orphan in a session of its own.
const STUBBORN_JOB: &str = "trap '' TERM; (setsid sleep 600 &); echo $PPID; sleep 600";

#[tokio::test]
async fn the_commands_status_is_passed_on_and_tokens_rise() {
    let (_server, shell) = stage(3).await;
    let mut tokens = Vec::new();
    for (end, status) in [("true", 0), ("exit 42", 42), ("kill -9 $$", 137)] {
        let script = format!("echo $OXEYE_FENCING_TOKEN; {end}");
        let ended = locked(&shell, "--timeout 0", &script).ended().await.quietly(status);
        tokens.push(ended.text().trim().parse::<u64>().unwrap());
    }
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    shell.run("lock jobs -- ./missing").await.failed(127, "cannot run ./missing");
    shell.run("lock jobs -- /").await.failed(126, "cannot run /");
    let ended = shell.feed("lock jobs --timeout 0 -- cat", "$HOME; passed on").await;
    assert_eq!(ended.quietly(0).text(), "$HOME; passed on");
}

#[tokio::test]
async fn sigterm_stops_the_command_and_frees_the_lock_at_once() {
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
async fn a_lost_lock_stops_even_a_stubborn_command_with_status_75() {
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
async fn other_signals_are_passed_on_as_they_are_and_sigtstp_suspends_nothing() {
    let (_server, shell) = stage(1).await;
    let signals = [Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
    // Under `nohup` or `&` the tests ignore some, and so would their children. They do not inherit a handler.
    let _handlers = signals.map(|it| tokio::signal::unix::signal(it.as_raw().into()).unwrap());
    let traps = signals.map(|it| format!("trap 'echo {0}' {0}; ", it.as_raw())).concat();
    let mut holder = locked(
        &shell,
        "--kill-after 1ms",
        &format!("{traps} sleep 600 & echo up; while :; do wait; done"),
    );
    holder.line().await;
    holder.signal(Signal::TSTP);
    for signal in signals {
        holder.signal(signal);
        assert_eq!(holder.line().await, signal.as_raw().to_string());
    }
    let mut untrapped = Running::start(shell.command("lock other -- sh -c").arg(LONG_JOB));
    untrapped.line().await;
    assert_eq!(untrapped.stop(Signal::HUP).await.status, Some(129));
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

#[cfg(target_os = "linux")]
#[tokio::test]
async fn whoever_is_killed_or_stopped_nothing_runs_on_beside_the_next_holder() {
    let (_server, shell) = stage(1).await;
    type Hit = fn(Pid, Pid) -> rustix::io::Result<()>;
    let victims: [Hit; 5] = [
        |holder, _| kill_process(holder, Signal::KILL),
        |holder, _| kill_process_group(holder, Signal::KILL),
        |holder, _| kill_process(holder, Signal::STOP),
        |holder, _| kill_process_group(holder, Signal::STOP),
        |_, guard| kill_process(guard, Signal::KILL),
    ];
    let trial = async |(name, hit): (usize, Hit)| {
        // The file's lock lasts for as long as any of the job's processes does.
        let script = format!("exec 9>{name}; flock 9; {STUBBORN_JOB}");
        let mut command = shell.command(&format!("lock {name} --session-timeout 3s -- sh -c"));
        let mut holder = Running::start(command.arg(script).process_group(0));
        let guard = Pid::from_raw(holder.line().await.parse().unwrap()).unwrap();
        hit(holder.pid(), guard).unwrap();
        shell.ok(&format!("lock {name} -- flock --nonblock {name} true")).await;
    };
    futures_util::future::join_all(victims.into_iter().enumerate().map(trial)).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_command_dies_even_with_both_the_holder_and_its_guard() {
    let (_server, shell) = stage(1).await;
    let mut holder = locked(&shell, "", "echo $PPID; exec sleep 600");
    let guard = Pid::from_raw(holder.line().await.parse().unwrap()).unwrap();
    kill_process(guard, Signal::STOP).unwrap();
    holder.signal(Signal::KILL);
    kill_process(guard, Signal::KILL).unwrap();
    assert_eq!(holder.next_line().await, None);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn when_the_link_is_cut_the_command_is_asked_and_then_gone_before_the_next_holder_starts() {
    let (server, direct) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let script =
        "exec 9>held; flock 9; trap 'echo asked' TERM; echo up; while :; do sleep 0.05; done 2>&-";
    let mut command = direct.command(&format!(
        "lock jobs -a {} --session-timeout 3s -l error -- sh -c",
        proxy.address()
    ));
    let mut holder = Running::start(command.arg(script));
    holder.line().await;
    proxy.freeze();
    direct.ok("lock jobs -- flock --nonblock held true").await;
    assert_eq!(holder.ended().await.failed(75, "was lost").text(), "asked\n");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn what_the_command_leaves_behind_may_finish_briefly_and_is_then_stopped() {
    let (_server, shell) = stage(1).await;
    let script = "(setsid sleep 600 &); (sleep 0.1; echo late) & exit 3";
    assert_eq!(locked(&shell, "", script).ended().await.quietly(3).text(), "late\n");
}

/// Runs `script` under the lock, with `terminal` as the controlling one and no stdin.
#[cfg(target_os = "linux")]
fn on_terminal(shell: &Shell, terminal: &Terminal, script: &str) -> Running {
    let outer = r#"exec "$0" lock jobs --kill-after 100ms -l error -- sh -c "$1" </dev/null"#;
    let mut command = shell.program("setsid");
    command.args(["--ctty", "sh", "-c", outer, OXEYE, script]).stdin(terminal.device());
    Running::start(&mut command)
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn on_a_terminal_the_command_can_prompt_and_its_children_end_with_the_lock() {
    let server = TestServer::builder().embedded().start().await.unwrap();
    let shell = Shell::at(server.address());
    for status in [75, 137] {
        let mut terminal = Terminal::new();
        let mut holder = on_terminal(
            &shell,
            &terminal,
            &format!("trap '' HUP; read word </dev/tty; echo $word; {STUBBORN_JOB}"),
        );
        terminal.press("secret\n").await;
        assert_eq!(holder.line().await, "secret");
        holder.line().await;
        if status == 75 {
            assert_eq!(server.store().expire_sessions(), 1)
        } else {
            holder.signal(Signal::TERM)
        }
        assert_eq!(holder.ended().await.status, Some(status));
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_guard_catches_signals_from_the_commands_first_moment() {
    let (_server, shell) = stage(1).await;
    // A guard that sets its handlers after the start loses about one such race in twenty.
    for _ in 0..60 {
        let script = "trap 'exit 0' USR1; kill -USR1 $PPID; while :; do sleep 0.01; done";
        Running::start(shell.command("lock jobs -- sh -c").arg(script)).ended().await.quietly(0);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn ctrl_c_is_the_commands_own_business_and_a_sigint_from_elsewhere_stops_it() {
    let ((_server, shell), mut terminal) = (stage(1).await, Terminal::new());
    let _handler = tokio::signal::unix::signal(Signal::INT.as_raw().into()).unwrap();
    let script = "trap 'echo interrupted' INT; echo up; while :; do sleep 0.5 && echo alive; done";
    let mut holder = on_terminal(&shell, &terminal, script);
    holder.line().await;
    terminal.press("\x03").await;
    while holder.line().await != "interrupted" {}
    assert_eq!(holder.line().await, "alive");
    assert!(holder.stop(Signal::INT).await.quietly(137).text().contains("interrupted"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn ctrl_c_reaches_a_command_with_a_group_of_its_own_and_then_ends_the_program_itself() {
    let ((_server, shell), mut terminal) = (stage(1).await, Terminal::new());
    let _handler = tokio::signal::unix::signal(Signal::INT.as_raw().into()).unwrap();
    let mut holder = on_terminal(&shell, &terminal, "exec setsid sh -c 'echo up; exec sleep 600'");
    holder.line().await;
    terminal.press("\x03").await;
    assert_eq!(holder.ended().await.status, None);
    shell.ok("lock jobs --timeout 0 -- true").await;
}
