//! Runs a workload over many seeds, and says how to replay those that fail.

use std::io::Write;
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::faults::Fault;
use crate::world::{Report, World};

/// Runs `workload` under `faults` for the seeds in `SEEDS` (`7`, or `0..20000`), or else for the
/// first `count`, or a twentieth of them in a build that is not optimized.
/// A single seed prints its trace. Panics if any seed does.
pub(crate) fn explore(count: u64, faults: &[Fault], workload: impl AsyncFn(&World) + Sync) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    let count = if cfg!(debug_assertions) { count.div_ceil(20) } else { count };
    let seeds = std::env::var("SEEDS").map_or(0..count, |seeds| parse(&seeds));
    let (total, verbose) = (seeds.end - seeds.start, seeds.end - seeds.start == 1);
    let (seeds, failed) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let summary = Mutex::new(Report::default());
    let work = || {
        while let Some(seed) = { seeds.lock().unwrap().next() } {
            let _watchdog = watchdog(seed);
            match catch_unwind(AssertUnwindSafe(|| World::run(seed, faults, verbose, &workload))) {
                Ok(report) => summary.lock().unwrap().add(report),
                Err(_) => {
                    eprintln!(
                        "replay with: SEEDS={seed} cargo test -p oxeye --test simulation {test}"
                    );
                    failed.lock().unwrap().push(seed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(work);
        }
    });
    println!("{test}, {total} seeds: {}", summary.lock().unwrap());
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{} of {total} seeds failed: {failed:?}", failed.len());
}

/// Ends the process unless it is dropped in time. A run that spins never advances its own clock.
fn watchdog(seed: u64) -> mpsc::Sender<()> {
    let (running, ended) = mpsc::channel();
    thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(120)) == Err(RecvTimeoutError::Timeout) {
            let _ = writeln!(std::io::stderr(), "seed {seed} does not end");
            std::process::exit(1);
        }
    });
    running
}

fn parse(seeds: &str) -> Range<u64> {
    let number = |text: &str| text.trim().parse().expect("SEEDS is a number or a range: 7, 0..100");
    match seeds.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(seeds)..number(seeds) + 1,
    }
}
