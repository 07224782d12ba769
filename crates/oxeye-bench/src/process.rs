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
const BOTH_CORES: &str = "0,1";
/// It asks a load program for tokio's multi-thread runtime, with this many workers.
pub(crate) const THREADS: &str = "THREADS";

/// A command line, with the name of its column.
#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) name: String,
    words: Vec<String>,
    has_two_threads: bool,
}

impl Program {
    pub(crate) fn new(name: &str, command: &str) -> Self {
        let words = command.split_whitespace().map(String::from).collect();
        Self { name: name.into(), words, has_two_threads: false }
    }

    /// This program, with a subcommand.
    pub(crate) fn own(name: &str, part: &str) -> Result<Self> {
        let words = vec![std::env::current_exe()?.display().to_string(), part.into()];
        Ok(Self { name: name.into(), words, has_two_threads: false })
    }

    /// The same with two workers, which may run side by side as under `#[tokio::main]`.
    pub(crate) fn on_two_threads(&self) -> Self {
        Self { has_two_threads: true, ..self.clone() }
    }

    fn on(&self, core: &str) -> Command {
        let mut command = Command::new("taskset");
        match self.has_two_threads {
            true => command.env(THREADS, "2").args(["-c", BOTH_CORES]),
            false => command.env_remove(THREADS).args(["-c", core]),
        };
        command.args(&self.words).stdin(Stdio::null());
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

    /// Runs `oxeye perf` with the keys and values of the loads. It gives the thousands of operations
    /// per CPU second of the whole process.
    pub(crate) fn perf(
        &self,
        server: &Server,
        read_percent: u8,
        outstanding: u64,
        seconds: u64,
    ) -> Result<f64> {
        eprintln!("  {}: {read_percent}% reads, {outstanding} outstanding", self.name);
        let arguments = format!(
            "perf -a {} --rate 0 --keys-cardinality 10000 --value-size 64 -p {read_percent} \
             --outstanding {outstanding} --duration {seconds}s",
            server.address
        );
        let before = cpu_seconds_of_children()?;
        let output =
            self.on(CLIENT_CORE).args(arguments.split(' ')).stderr(Stdio::inherit()).output()?;
        let total = String::from_utf8(output.stdout)?;
        let total: serde_json::Value = serde_json::from_str(total.lines().last().unwrap_or(""))?;
        let operations = total["ops"].as_f64().filter(|_| total["failed"] == 0);
        Ok(operations.ok_or("oxeye perf failed")? / (cpu_seconds_of_children()? - before) / 1e3)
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

/// The user and system time of the children that have ended.
fn cpu_seconds_of_children() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(13).take(2);
    let ticks: u64 = ticks.map(str::parse::<u64>).sum::<std::result::Result<_, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// A process's highest resident set size so far.
pub(crate) fn peak_mebibytes(process: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(peak.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
