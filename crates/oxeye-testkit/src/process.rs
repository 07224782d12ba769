//! Child processes: the real Oxia, and Envoy.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub(crate) use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tokio::time::{Instant, sleep};

/// How long a process may take to start, to stop or to reach a state.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(90);
/// How often a process's state is looked at.
pub(crate) const POLL: Duration = Duration::from_millis(20);
const LOG_LINES: usize = 10;

/// The real Oxia's binary, if `OXIA_BIN` names one.
pub(crate) fn oxia() -> Option<PathBuf> {
    binary("OXIA_BIN")
}

/// The program that the environment variable `name` names, in a form that works in any directory.
pub(crate) fn binary(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    Some(fs::canonicalize(&path).unwrap_or(path))
}

/// A running program. Dropping it kills it.
#[derive(Debug)]
pub(crate) struct Process {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Runs `binary` in `directory`, where its output goes to a log named after `name`.
    pub(crate) fn spawn(
        name: &str,
        binary: &Path,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        directory: &Path,
    ) -> io::Result<Self> {
        let log = directory.join(format!("{name}.log"));
        let output = File::create(&log)?;
        let child = Command::new(binary)
            .args(arguments)
            .current_dir(directory)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .map_err(|error| {
                io::Error::new(error.kind(), format!("cannot run {}: {error}", binary.display()))
            })?;
        Ok(Self { name: name.to_owned(), child, log })
    }

    /// Sends `signal`, unless the process has exited and its id may be another's.
    pub(crate) fn signal(&mut self, signal: Signal) -> io::Result<()> {
        if self.child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    /// Asks the process to exit, also if it is frozen, and waits until it has.
    pub(crate) async fn stop(mut self) -> io::Result<()> {
        self.signal(Signal::CONT)?;
        self.signal(Signal::TERM)?;
        self.exit().await.map(drop)
    }

    /// Waits until the process exits. Gives its output if it succeeded.
    pub(crate) async fn output(mut self) -> io::Result<String> {
        match self.exit().await?.success() {
            true => fs::read_to_string(&self.log),
            false => Err(self.failure("failed")),
        }
    }

    async fn exit(&mut self) -> io::Result<std::process::ExitStatus> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            sleep(POLL).await;
        }
        Err(self.failure("did not exit"))
    }

    /// Waits until `ready` holds. Fails with the end of the log if the process exits first.
    pub(crate) async fn until<F: Future<Output = bool>>(
        &mut self,
        ready: impl Fn() -> F,
    ) -> io::Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while !ready().await {
            self.check()?;
            if Instant::now() > deadline {
                return Err(self.failure("did not become ready"));
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Fails with the end of the log if the process has exited.
    pub(crate) fn check(&mut self) -> io::Result<()> {
        match self.child.try_wait()? {
            Some(status) => Err(self.failure(&format!("ended ({status})"))),
            None => Ok(()),
        }
    }

    /// An error that says `what` of this process and quotes the end of its log.
    pub(crate) fn failure(&self, what: &str) -> io::Error {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
        io::Error::other(format!("{} {what}; its log ends:\n{tail}", self.name))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

/// Whether something accepts connections at `address`.
pub(crate) async fn listens(address: &str) -> bool {
    tokio::net::TcpStream::connect(address).await.is_ok()
}
