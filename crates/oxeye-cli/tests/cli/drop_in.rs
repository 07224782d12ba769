//! Side by side with Oxia's own command line, which `OXIA_BIN` names.

use std::path::PathBuf;

use oxeye_testkit::TestServer;
use oxeye_testkit::internal::needs;

use crate::manual::without_timestamps;
use crate::support::*;

struct Oxia(PathBuf);

impl Oxia {
    fn find() -> Self {
        Self(needs("OXIA_BIN"))
    }

    fn command(&self, shell: &Shell, arguments: &str) -> tokio::process::Command {
        let mut command = shell.program(&self.0);
        command.args(["client", "-a", &shell.address]).args(words(arguments));
        command
    }

    async fn run(&self, shell: &Shell, arguments: &str) -> Ended {
        finish(&mut self.command(shell, arguments), STDIN).await
    }
}

const STDIN: &[u8] = b"from stdin, \xff\0 and longer than one row\n";

const SCRIPT: &str = "
    put /a 1
    put /a 2 -e 0
    put /a 3 --expected-version=77
    put /a 4 -e -1
    put /b ''
    put /c<é>& \"x\\y\"
    put /d --std-in
    put /e placed -p p
    put /f 1 -p ''
    put /q x -p p -d 1,2
    put /q y -p p -d 3 -d 4
    get /a
    get /a -v
    get /a --include-version=true --hex=false
    get /b --hex
    get /b -v
    get /d
    get /d --hex -v
    get /e -p p
    get /f
    get /missing
    get /bb -t floor -v
    get /bb -t ceiling -v
    get /b -t lower -v
    get /b --comparison-type higher -v
    get /a --index none
    list
    list -s /b -e /e
    list -p p
    list -s /z -e /zz
    range-scan
    range-scan -v --key-min /c
    range-scan --hex -e /e
    delete /a -e 99
    delete /a
    delete /a
    delete /e -p p
    delete-range -s /b -e /d
    delete-range -s /q -e /r -p p
    range-scan -v";

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn a_script_prints_the_same_with_either_program_on_either_server() {
    let oxia = Oxia::find();
    let embedded = || TestServer::builder().shards(3).embedded().start();
    let (first, second) = (embedded().await.unwrap(), embedded().await.unwrap());
    let ((_a, reference), (_b, ours_on_real)) = (stage(3).await, stage(3).await);
    let (ours_on_ours, theirs_on_ours) = (Shell::at(first.address()), Shell::at(second.address()));
    let shown = |ended: &Ended| {
        (ended.status, without_timestamps(&ended.stdout.escape_ascii().to_string()))
    };
    for line in SCRIPT.lines().skip(1) {
        let ours = format!("client {line}");
        let (expected, a, b, c) = tokio::join!(
            oxia.run(&reference, line),
            ours_on_real.feed(&ours, STDIN),
            ours_on_ours.feed(&ours, STDIN),
            oxia.run(&theirs_on_ours, line),
        );
        for ended in [a, b, c] {
            assert_eq!(shown(&ended), shown(&expected), "{line}: {}", ended.stderr);
            assert!(
                ended.stderr.starts_with(expected.stderr.trim_end()),
                "{line}: {}",
                ended.stderr
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn the_version_line_is_the_same_to_the_byte_in_any_time_zone() {
    let oxia = Oxia::find();
    let (_server, shell) = stage(1).await;
    let owner = shell.client().await;
    owner.put("/a", "1").await.unwrap();
    owner.put("/b\x08\x7f\u{2028}", "1").ephemeral().await.unwrap();
    for zone in ["UTC", "Asia/Kolkata", "America/St_Johns"] {
        let theirs = finish(oxia.command(&shell, "range-scan -v").env("TZ", zone), b"").await;
        let ours = finish(shell.command("range-scan -v").env("TZ", zone), b"").await;
        assert_eq!(ours.succeeded().text(), theirs.succeeded().text());
    }
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn every_flag_in_oxias_help_is_accepted() {
    let Oxia(oxia) = Oxia::find();
    let shell = Shell::without_server();
    let clients = "put get delete delete-range list range-scan notifications sequence-updates";
    let clients = clients.split(' ').map(|name| format!("client {name}"));
    for command in clients.chain(["perf".into(), "standalone".into()]) {
        let help =
            finish(shell.program(&oxia).args(words(&command)).arg("--help"), b"").await.text();
        let rows = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = rows.flat_map(|row| {
            row.split([' ', ','])
                .filter(|word| !word.is_empty())
                .take_while(|word| word.starts_with('-'))
        });
        let flags: Vec<_> = flags.collect();
        assert!(flags.len() > 8, "{help}");
        for flag in flags {
            // The unknown flag at the end keeps the command from running.
            let ended = shell.run(&format!("{command} {flag} --unknown --unknown")).await;
            assert!(
                !ended.stderr.contains(&format!("argument '{flag}' found")),
                "{command} {flag}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn each_program_finds_and_deletes_what_the_other_writes() {
    let oxia = Oxia::find();
    for builder in [TestServer::builder().shards(3).embedded(), TestServer::builder().shards(10)] {
        let server = builder.start().await.unwrap();
        let shell = Shell::at(server.address());
        for n in 0..9 {
            let routing = ["".into(), "-p ''".into(), format!("-p é{n}")][n % 3].clone();
            let (ours, theirs) = (format!("/ours/{n} {routing}"), format!("/theirs/{n} {routing}"));
            shell.ok(&format!("put {ours} {n}")).await;
            oxia.run(&shell, &format!("put {theirs} {n}")).await.succeeded();
            assert_eq!(oxia.run(&shell, &format!("get {ours}")).await.text(), format!("{n}\n"));
            assert_eq!(shell.ok(&format!("get {theirs}")).await, format!("{n}\n"));
            oxia.run(&shell, &format!("delete {ours}")).await.succeeded();
            shell.ok(&format!("delete {theirs}")).await;
        }
        assert_eq!(shell.ok("list").await, "");
    }
}

#[tokio::test]
#[ignore = "needs OXIA_BIN"]
async fn oxias_subscriptions_work_on_our_server() {
    let oxia = Oxia::find();
    let server = TestServer::builder().embedded().start().await.unwrap();
    let shell = Shell::at(server.address());
    for command in ["notifications", "sequence-updates /q -p p"] {
        let mut running = Running::start(&mut oxia.command(&shell, &format!("{command} -j")));
        // It does not say when it is ready, so the writes go on until it has seen one.
        let writing = async {
            loop {
                shell.ok("put /q x -p p -d 1").await;
            }
        };
        let seen = async { while !running.line().await.contains("\"key\":\"/q-0000") {} };
        tokio::select! {
            () = seen => {}
            () = writing => {}
        }
    }
}
