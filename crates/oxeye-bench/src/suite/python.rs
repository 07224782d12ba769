//! The Python package beside another Python client, and its memory over a long run.

use super::{OURS, Options, Part};
use crate::Result;
use crate::load::SHARDS;
use crate::process::{Program, Server, data_directory};
use crate::table::Table;

const LOAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../python/benches/load.py");
const TASKS: [u64; 2] = [1_000, 10_000];
/// A peer whose calls block needs a thread for each. The best of these counts.
const THREADS: [u64; 2] = [1, 16];

const RATES: [(&str, &str); 2] =
    [("read", "Thousand gets per CPU second"), ("write", "Thousand puts per CPU second")];
const LONE: &str = "Median of a lone blocking get, µs";
const SHORT: (&str, u64) = ("100,000", 100_000);
const LONG: (&str, u64) = ("1,100,000", 1_100_000);

pub(super) struct Python<'a> {
    options: &'a Options,
    rivals: Table,
    memory: Table,
}

impl<'a> Python<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        Self { options, rivals: Table::default(), memory: Table::default() }
    }

    /// It does nothing without an interpreter.
    pub(super) fn round(&mut self) -> Result<()> {
        let Some(python) = &self.options.python else { return Ok(()) };
        let face = |face| Program::new(OURS, &format!("{python} {LOAD} {face}"));
        for part in [Part::Python, Part::PythonMemory] {
            if !self.options.runs(part) {
                continue;
            }
            let directory = data_directory()?;
            let server = self.options.clients_server()?.serve(SHARDS, directory.path())?;
            if part == Part::Python {
                self.rates(&server, &face("asyncio"), &face("blocking"))?;
                continue;
            }
            self.memory(&server, &face("asyncio"), "operations")?;
            let _writer = Program::own("writer", "tonic")?.write_meanwhile(&server)?;
            self.memory(&server, &face("asyncio"), "events")?;
        }
        Ok(())
    }

    fn rates(&mut self, server: &Server, asyncio: &Program, blocking: &Program) -> Result<()> {
        let seconds = self.options.seconds;
        self.rivals.add(LONE, OURS, blocking.measure(server, "read", 1, seconds)?.p50_us);
        for (workload, row) in RATES {
            let rows = TASKS.map(|tasks| format!("{row}, from {tasks} tasks"));
            for (row, tasks) in rows.iter().zip(TASKS) {
                let report = asyncio.measure(server, workload, tasks, seconds)?;
                self.rivals.add(row, OURS, report.thousands_per_cpu_second());
            }
            let Some(peer) = &self.options.python_peer else { continue };
            let mut best = 0.0_f64;
            for threads in THREADS {
                let report = peer.measure(server, workload, threads, seconds)?;
                best = best.max(report.thousands_per_cpu_second());
                if (workload, threads) == ("read", 1) {
                    self.rivals.add(LONE, &peer.name, report.p50_us);
                }
            }
            rows.iter().for_each(|row| self.rivals.add(row, &peer.name, best));
        }
        Ok(())
    }

    fn memory(&mut self, server: &Server, load: &Program, what: &str) -> Result<()> {
        for (column, total) in [SHORT, LONG] {
            let report = load.measure(server, &format!("total-{what}"), total, 0)?;
            self.memory.add(&format!("Peak MiB after this many {what}"), column, report.rss_mb);
        }
        Ok(())
    }

    pub(super) fn finish(mut self) {
        if let Some(peer) = &self.options.python_peer {
            self.rivals.compare_all(OURS, &peer.name);
        }
        self.memory.compare_all(LONG.0, SHORT.0);
        print!("{}{}", self.rivals, self.memory);
    }
}
