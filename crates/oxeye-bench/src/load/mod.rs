//! Loads. Like a peer's load program, those for clients take `ADDRESS WORKLOAD OUTSTANDING SECONDS` and print one
//! [`Report`].

pub(crate) mod batches;
pub(crate) mod client;
pub(crate) mod tonic;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::time::{ClockId, clock_gettime};

use crate::Result;
use crate::report::Report;

pub(crate) const SHARDS: u32 = 3;
const BATCH: usize = 1000;
const VALUE: Bytes = Bytes::from_static(&[0; 64]);
const WARM_UP: Duration = Duration::from_secs(2);

static KEYS: LazyLock<Vec<String>> = LazyLock::new(|| (0..10_000).map(key).collect());
static OPERATIONS: AtomicU64 = AtomicU64::new(0);
static LATENCIES: Mutex<Vec<Duration>> = Mutex::new(Vec::new());

#[derive(clap::Args)]
pub(crate) struct Options {
    address: String,
    workload: Workload,
    outstanding: usize,
    seconds: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Workload {
    Read,
    Write,
    /// 80% reads
    Mixed,
    /// One call of `get_many`, which decides how many are outstanding
    BulkRead,
    /// The same with `put_many`
    BulkWrite,
    /// Only subscribes, while something else writes
    Events,
    /// Times the way from a write's reply to its event
    Lag,
    /// The same, with calls renewed every 1 to 2 s
    LagRenewing,
    /// Subscribes and does nothing
    Idle,
}

fn key(number: u32) -> String {
    format!("key-{number}")
}

#[inline]
fn count(operations: u64, latency: Option<Duration>) {
    OPERATIONS.fetch_add(operations, Relaxed);
    if let Some(latency) = latency {
        LATENCIES.lock().unwrap().push(latency);
    }
}

/// Ends the process on a failure, which a task's panic would not.
fn or_exit<T>(result: std::result::Result<T, impl std::fmt::Display>) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("{error}");
        std::process::exit(1)
    })
}

/// Prints what the running tasks do in `seconds`, and ends the process.
async fn measure(seconds: u64) -> Result<()> {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    tokio::time::sleep(WARM_UP).await;
    OPERATIONS.store(0, Relaxed);
    LATENCIES.lock().unwrap().clear();
    let (start, cpu_before) = (Instant::now(), cpu()?);
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    let (seconds, cpu_seconds) =
        (start.elapsed().as_secs_f64(), (cpu()? - cpu_before).as_secs_f64());
    let mut latencies = LATENCIES.lock().unwrap();
    latencies.sort_unstable();
    let percentile = |p: usize| {
        latencies.get(latencies.len() * p / 100).map_or(0.0, |at| at.as_secs_f64() * 1e6)
    };
    let report = Report {
        ops: OPERATIONS.load(Relaxed),
        seconds,
        cpu_seconds,
        p50_us: percentile(50),
        p99_us: percentile(99),
        rss_mb: crate::process::peak_mebibytes(std::process::id())?,
    };
    println!("{}", serde_json::to_string(&report)?);
    std::process::exit(0)
}
