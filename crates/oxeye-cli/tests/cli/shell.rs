//! `shell`.

use oxeye_testkit::{Method, Proxy};

use crate::support::*;

#[tokio::test]
async fn a_script_runs_on_one_connection_past_its_failures() {
    let (server, _) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    let script = "\u{feff}put /a 'b c'\r\n\r\n# a comment\nget /none\nfrob\nput /b -c\nlist --json\nget /a\nexit\nlist";
    let ended = shell.feed("shell", script).await.told("key not found").told("frob");
    assert_eq!((ended.status, ended.stderr.lines().count()), (Some(1), 3));
    assert!(ended.text().ends_with("}\n{\"key\":\"/a\"}\nb c\n"), "{ended:?}");
    assert_eq!(proxy.accepted_connections(), 1);
    assert!(shell.feed("shell", "help get").await.quietly(0).text().contains("--comparison-type"));
    let ended =
        shell.feed("shell", "put /b '\x08\ndelete /a\n'\nget \\\n/b\nget /a\nget '/a").await;
    assert!(
        ended.failed(1, "a quote is not closed").text().ends_with("}\n\x08\ndelete /a\n\nb c\n")
    );
    assert!(!shell.path("oxeye/history").exists());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn at_a_terminal_it_completes_remembers_and_outlives_ctrl_c() {
    let (server, direct) = stage(1).await;
    let proxy = Proxy::start(&server).unwrap();
    let shell = Shell::at(proxy.address());
    direct.ok("put /config/limit ten").await;
    for keys in ["ge\t/c\t\t --incl\t\r", "\x1b[A\r"] {
        let (mut terminal, mut command) = (Terminal::new(), shell.program("setsid"));
        command.args(["--ctty", OXEYE, "shell"]).stdin(terminal.device()).stdout(terminal.device());
        let mut running = Running::start(&mut command);
        terminal.read_through("default> ").await;
        terminal.press(keys).await;
        terminal.read_through("ten\r\n---\r\n").await;
        terminal.read_through("default> ").await;
        let stalled = proxy.new_calls(Method::Read).times(1).mute();
        terminal.press(" get /stalled\r").await;
        stalled.fired().await;
        terminal.press("\x03").await;
        terminal.read_through("^C").await;
        terminal.read_through("default> ").await;
        terminal.press("\x04").await;
        running.ended().await.quietly(0);
    }
}
