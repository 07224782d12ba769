//! Programs that are pinned to a core, and what they cost.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::Result;
use crate::report::Report;

const CLIENT_CORE: &str = "0";
const SERVER_CORE: &str = "1";

/// A command line, with the name of its column.
#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) name: String,
    words: Vec<String>,
}

impl Program {
    pub(crate) fn new(name: &str, command: &str) -> Self {
        Self { name: name.into(), words: command.split_whitespace().map(String::from).collect() }
    }

    /// This program, with a subcommand.
    pub(crate) fn own(name: &str, part: &str) -> Result<Self> {
        let words = vec![std::env::current_exe()?.display().to_string(), part.into()];
        Ok(Self { name: name.into(), words })
    }

    fn on(&self, core: &str) -> Command {
        let mut command = Command::new("taskset");
        command.args(["-c", core]).args(&self.words).stdin(Stdio::null());
        command
    }

    fn load(
        &self,
        core: &str,
        server: &Server,
        workload: &str,
        outstanding: u64,
        seconds: u64,
    ) -> Command {
        let mut command = self.on(core);
        command.args([&server.address, workload, &outstanding.to_string(), &seconds.to_string()]);
        command
    }

    /// Runs a load program on the client's core.
    pub(crate) fn measure(
        &self,
        server: &Server,
        workload: &str,
        outstanding: u64,
        seconds: u64,
    ) -> Result<Report> {
        eprintln!("  {}: {workload}, {outstanding} outstanding", self.name);
        let output = self.load(CLIENT_CORE, server, workload, outstanding, seconds).output()?;
        let report =
            String::from_utf8_lossy(&output.stdout).lines().last().map(serde_json::from_str);
        let failure =
            || format!("{} failed: {}", self.name, String::from_utf8_lossy(&output.stderr));
        Ok(report.and_then(std::result::Result::ok).ok_or_else(failure)?)
    }

    /// Writes from the server's core until the result is dropped, or for ten minutes.
    pub(crate) fn write_meanwhile(&self, server: &Server) -> Result<Process> {
        Ok(Process(
            self.load(SERVER_CORE, server, "write", 10_000, 600).stdout(Stdio::null()).spawn()?,
        ))
    }

    /// Starts a server on its core, with its data in `directory`, and waits until it listens.
    pub(crate) fn serve(&self, shards: u32, directory: &Path) -> Result<Server> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut command = self.on(SERVER_CORE);
        command.args(["-p", &address, "-s", &shards.to_string()]).current_dir(directory);
        let started = Instant::now();
        let mut process = Process(command.stdout(Stdio::null()).spawn()?);
        while let Err(error) = TcpStream::connect(&address) {
            if process.0.try_wait()?.is_some() || started.elapsed() > Duration::from_mins(2) {
                return Err(format!("{} did not start: {error}", self.name).into());
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(Server { address, process })
    }
}

/// Dropping it kills it.
pub(crate) struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(crate) struct Server {
    pub(crate) address: String,
    process: Process,
}

impl Server {
    pub(crate) fn peak_mebibytes(&self) -> Result<f64> {
        peak_mebibytes(self.process.0.id())
    }
}

/// Moves this process off the server's core.
pub(crate) fn pin_to_client_core() -> Result<()> {
    let output = Command::new("taskset")
        .args(["-apc", CLIENT_CORE, &std::process::id().to_string()])
        .output();
    let output = output.map_err(|error| format!("cannot run taskset: {error}"))?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr)?.into()) }
}

/// A directory beside this program. The system's temporary one may be in memory, where a sync is free.
pub(crate) fn data_directory() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(
        std::env::current_exe()?.parent().ok_or("the program has no directory")?,
    )?)
}

/// A process's highest resident set size so far.
pub(crate) fn peak_mebibytes(process: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(peak.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
