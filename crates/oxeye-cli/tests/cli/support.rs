//! Runs the binary, and reads what it prints.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use oxeye::{Client, Key, Record, Value};
use oxeye_testkit::internal::CallsExt;
use oxeye_testkit::internal::proto::messages::ReadResponse;
use oxeye_testkit::{Method, Proxy, TestServer};
pub(crate) use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
pub(crate) use serde_json::{Value as Json, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpSocket;
use tokio::process::{Child, ChildStdout, Command};

pub(crate) const OXEYE: &str = env!("CARGO_BIN_EXE_oxeye");

/// Fails a test that would otherwise hang.
pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(90), future).await.expect("it took too long")
}

/// A directory to work in, and the address that commands use unless they name another.
pub(crate) struct Shell {
    pub(crate) address: String,
    directory: TempDir,
    _refusing: Option<TcpSocket>,
}

/// A server with this many shards, and a shell for it.
pub(crate) async fn stage(shards: u32) -> (TestServer, Shell) {
    let server = TestServer::builder().shards(shards).start().await.unwrap();
    let shell = Shell::at(server.address());
    (server, shell)
}

impl Shell {
    pub(crate) fn at(address: &str) -> Self {
        Self { address: address.into(), directory: TempDir::new().unwrap(), _refusing: None }
    }

    /// Its address is a port that is ours, and on which nothing listens.
    pub(crate) fn without_server() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap().to_string();
        Self { _refusing: Some(socket), ..Self::at(&address) }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn save(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(crate) async fn client(&self) -> Client {
        Client::connect(&self.address).await.unwrap()
    }

    pub(crate) fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.directory).kill_on_drop(true);
        command.env("OXIA_ADDRESS", &self.address).env("TZ", "UTC").env("TERM", "xterm");
        command.env("XDG_STATE_HOME", self.directory.path());
        command.env_remove("OXIA_NAMESPACE").env_remove("NO_COLOR");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `arguments` are split at spaces, and `''` is an empty one.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(OXEYE);
        command.args(words(arguments));
        command
    }

    pub(crate) async fn run(&self, arguments: &str) -> Ended {
        self.feed(arguments, "").await
    }

    pub(crate) async fn feed(&self, arguments: &str, input: impl AsRef<[u8]>) -> Ended {
        finish(&mut self.command(arguments), input.as_ref()).await
    }

    /// The output of a command that must succeed.
    pub(crate) async fn ok(&self, arguments: &str) -> String {
        self.run(arguments).await.succeeded().text()
    }

    pub(crate) async fn json(&self, arguments: &str) -> Vec<Json> {
        self.run(&format!("--json {arguments}")).await.succeeded().json()
    }

    pub(crate) fn start(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(arguments))
    }

    /// Starts a subscription with `--json`, and waits for its `ready`.
    pub(crate) async fn subscribe(&self, arguments: &str) -> Running {
        let mut running = self.start(&format!("--json {arguments}"));
        assert_eq!(running.json().await, json!({"type": "ready"}));
        running
    }

    /// Starts `oxeye serve` on a free port, and makes it this shell's server.
    pub(crate) async fn serve(&mut self, arguments: &str) -> Running {
        let mut server = self.start(&format!("{arguments} -p 127.0.0.1:0"));
        self.address = server.line().await.strip_prefix("listening on ").unwrap().into();
        server
    }
}

pub(crate) fn words(arguments: &str) -> impl Iterator<Item = &str> {
    arguments.split_whitespace().map(|word| if word == "''" { "" } else { word })
}

pub(crate) async fn finish(command: &mut Command, input: &[u8]) -> Ended {
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command may fail before it has read everything.
    let feed = async move { stdin.write_all(input).await.ok() };
    let output = soon(async { tokio::join!(feed, child.wait_with_output()).1 }).await.unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into();
    Ended { status: output.status.code(), stdout: output.stdout, stderr }
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn quietly(self, status: i32) -> Self {
        assert_eq!((self.status, &*self.stderr), (Some(status), ""));
        self
    }

    /// Checks for the status, and for one line on stderr that names the cause.
    #[track_caller]
    pub(crate) fn failed(self, status: i32, cause: &str) -> Self {
        let Self { stderr, .. } = &self;
        assert_eq!((self.status, stderr.lines().count()), (Some(status), 1), "{stderr}");
        assert!(stderr.starts_with("Error: "), "{stderr}");
        self.told(cause)
    }

    #[track_caller]
    pub(crate) fn told(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "{words:?} is not in {:?}", self.stderr);
        self
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    pub(crate) fn json(&self) -> Vec<Json> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A command in the background. It is killed when this is dropped.
pub(crate) struct Running {
    pub(crate) child: Child,
    lines: Option<Lines<BufReader<ChildStdout>>>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let lines = child.stdout.take().map(|stdout| BufReader::new(stdout).lines());
        Self { child, lines }
    }

    pub(crate) async fn next_line(&mut self) -> Option<String> {
        soon(self.lines.as_mut().unwrap().next_line()).await.unwrap()
    }

    pub(crate) async fn line(&mut self) -> String {
        match self.next_line().await {
            Some(line) => line,
            None => panic!("the output ended early: {:?}", self.ended().await),
        }
    }

    pub(crate) async fn json(&mut self) -> Json {
        serde_json::from_str(&self.line().await).unwrap()
    }

    pub(crate) fn close_pipe(&mut self) {
        self.lines = None;
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub(crate) async fn stop(&mut self, signal: Signal) -> Ended {
        self.signal(signal);
        self.ended().await
    }

    /// Waits for the end, and returns the output that was not read yet.
    pub(crate) async fn ended(&mut self) -> Ended {
        let (mut stdout, mut stderr) = (Vec::new(), String::new());
        let mut errors = self.child.stderr.take().unwrap();
        let rest = async {
            if let Some(lines) = self.lines.take() {
                lines.into_inner().read_to_end(&mut stdout).await.unwrap();
            }
        };
        soon(async { tokio::join!(rest, errors.read_to_string(&mut stderr)).1 }).await.unwrap();
        Ended { status: soon(self.child.wait()).await.unwrap().code(), stdout, stderr }
    }
}

/// Writes `/fill/0` and onwards.
pub(crate) async fn fill(client: &Client, count: usize, value: &str) {
    let puts = (0..count).map(|n| client.put(format!("/fill/{n}"), value).into_future());
    futures_util::future::try_join_all(puts).await.unwrap();
}

/// Waits for something that signals nothing.
pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// All that a program can tell of a permanent record, in any layout of shards.
pub(crate) type Contents = BTreeMap<(Key, Value, i64), BTreeSet<Key>>;

/// Each record with its modification count, and its keys in the index `i`.
pub(crate) async fn contents(client: &Client) -> Contents {
    let of = |record: Record| (record.key, record.value, record.version.modifications);
    let mut all = Contents::new();
    for scan in [client.range_scan(), client.range_scan().index("i")] {
        for record in
            scan.collect().await.unwrap().into_iter().filter(|it| !it.version.is_ephemeral())
        {
            all.entry(of(record.clone())).or_default().extend(record.index_key);
        }
    }
    all
}

pub(crate) fn behind_a_proxy(server: &TestServer) -> (Proxy, Shell) {
    let proxy = Proxy::start(server).unwrap();
    let shell = Shell::at(proxy.address());
    (proxy, shell)
}

/// A proxy behind which any server passes for Oxia, which tells no partition keys.
pub(crate) fn as_oxia(server: &TestServer) -> (Proxy, Shell) {
    let (proxy, shell) = behind_a_proxy(server);
    proxy.calls(Method::Read).rewrite(|mut reply: ReadResponse| {
        reply.gets.iter_mut().for_each(|get| _ = get.value.take_if(|value| *value == "oxeye"));
        vec![reply]
    });
    (proxy, shell)
}

pub(crate) struct Terminal {
    screen: tokio::fs::File,
    device: File,
}

impl Terminal {
    pub(crate) fn new() -> Self {
        let screen = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        grantpt(&screen).and_then(|()| unlockpt(&screen)).unwrap();
        let path = ptsname(&screen, Vec::new()).unwrap().into_string().unwrap();
        let device = File::options().read(true).write(true).open(path).unwrap();
        Self { screen: File::from(screen).into(), device }
    }

    pub(crate) fn device(&self) -> File {
        self.device.try_clone().unwrap()
    }

    pub(crate) async fn read_through(&mut self, end: &str) -> String {
        let mut shown = Vec::new();
        while !shown.ends_with(end.as_bytes()) {
            shown.push(soon(self.screen.read_u8()).await.unwrap());
        }
        String::from_utf8(shown).unwrap()
    }

    pub(crate) async fn press(&mut self, keys: &str) {
        self.screen.write_all(keys.as_bytes()).await.unwrap();
        self.screen.flush().await.unwrap();
    }

    pub(crate) async fn line(&mut self) -> String {
        self.read_through("\r\n").await.trim_end().into()
    }
}
