//! What people see, as opposed to scripts.

use crate::support::*;

#[tokio::test]
async fn a_terminal_gets_colour_and_no_control_character_from_the_store() {
    let ((_server, shell), mut terminal) = (stage(1).await, Terminal::new());
    let _coloured = Running::start(shell.command("watch").stdout(terminal.device()));
    assert_eq!(terminal.line().await, "\x1b[36mready\x1b[0m");
    let mut piped = shell.start("watch");
    assert_eq!(piped.line().await, "ready");

    shell.client().await.put("/\x1b[2J", "a\tb\n\u{9b}c").await.unwrap();
    assert!(terminal.line().await.starts_with("\x1b[32mcreated\x1b[0m /\\u{1b}[2J (version"));
    assert!(piped.line().await.starts_with("created /\x1b[2J (version"));

    for (command, end, shown) in [
        ("list", "\r\n", "/\\u{1b}[2J\r\n"),
        ("range-scan", "c\r\n", "a\tb\r\n\\u{9b}c\r\n"),
        ("range-scan --json", "\r\n", r#"{"key":"/\u001b[2J","value":"a\tb\n\u009bc","#),
    ] {
        finish(shell.command(command).stdout(terminal.device()), b"").await.quietly(0);
        let screen = terminal.read_through(end).await;
        assert!(screen.starts_with(shown), "{screen:?}");
    }
    let _plain =
        Running::start(shell.command("watch").env("NO_COLOR", "1").stdout(terminal.device()));
    assert_eq!(terminal.line().await, "ready");
}

#[tokio::test]
async fn progress_is_drawn_only_on_a_terminal() {
    let ((_server, shell), mut terminal) = (stage(1).await, Terminal::new());
    shell.save("one.jsonl", r#"{"key":"/a","value":"1"}"#);
    assert_eq!(shell.run("import one.jsonl").await.stderr, "imported: 1 record\n");
    for (command, progress) in [("import one.jsonl", "of 24 B"), ("export", "1 records in")] {
        let mut child = shell.command(command).stderr(terminal.device()).spawn().unwrap();
        let screen = terminal.read_through("ported: 1 record").await;
        assert!(screen.contains(progress), "{screen:?}");
        assert!(soon(child.wait()).await.unwrap().success());
    }
}
