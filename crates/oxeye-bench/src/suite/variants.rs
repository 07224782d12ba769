//! The client against itself under other conditions, on the default runtime.

use super::client::OUTSTANDING;
use super::{OURS, Options, Part};
use crate::Result;
use crate::load::SHARDS;
use crate::process::{Program, Server, data_directory};
use crate::table::Table;

const MANY_SHARDS: u32 = 64;
const USUAL: &str = "as usual";
const CHANGED: &str = "changed";

pub(super) struct Variants<'a> {
    options: &'a Options,
    table: Table,
}

impl<'a> Variants<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        Self { options, table: Table::default() }
    }

    pub(super) fn round(&mut self) -> Result<()> {
        type Measure<'a> = fn(&mut Variants<'a>, &Program, &Server) -> Result<()>;
        let parts: [(Part, Measure<'a>); 2] =
            [(Part::Renewals, Self::renewals), (Part::Scaling, Self::scaling)];
        for (_, measure) in parts.into_iter().filter(|(part, _)| self.options.runs(*part)) {
            let (directory, ours) = (data_directory()?, Program::own(OURS, "load")?);
            let server = self.options.clients_server()?.serve(SHARDS, directory.path())?;
            measure(self, &ours.on_two_threads(), &server)?;
        }
        Ok(())
    }

    fn renewals(&mut self, ours: &Program, server: &Server) -> Result<()> {
        let row = "From a write's reply to its event at the 99th percentile, µs; with renewals every 1–2 s";
        for (workload, column) in [("lag", USUAL), ("lag-renewing", CHANGED)] {
            let report = ours.measure(server, workload, 1, self.options.seconds)?;
            self.table.add(row, column, report.p99_us);
        }
        Ok(())
    }

    fn scaling(&mut self, ours: &Program, few: &Server) -> Result<()> {
        let (directory, seconds) = (data_directory()?, self.options.seconds);
        let many = self.options.clients_server()?.serve(MANY_SHARDS, directory.path())?;
        // A quiet shard is probed every 3 to 5 s, so a short time would miss some.
        let idle = ours.measure(&many, "idle", 1, seconds.max(12))?;
        let row = "An idle client with subscriptions on 64 shards, % of a core";
        self.table.add(row, USUAL, idle.cpu_seconds / idle.seconds * 100.0);
        for workload in ["read", "write"] {
            let cost = |server, outstanding| -> Result<f64> {
                let report = ours.measure(server, workload, outstanding, seconds)?;
                Ok(1e6 / report.thousands_per_cpu_second())
            };
            let usual = cost(few, OUTSTANDING)?;
            let changes = [
                ("64 shards", cost(&many, OUTSTANDING)?),
                ("100,000 outstanding", cost(few, 100_000)?),
            ];
            for (change, changed) in changes {
                let row = format!("CPU time of a {workload}, ns; with {change}");
                self.table.add(&row, USUAL, usual);
                self.table.add(&row, CHANGED, changed);
            }
        }
        Ok(())
    }

    pub(super) fn finish(mut self) {
        self.table.compare_all(CHANGED, USUAL);
        print!("{}", self.table);
    }
}
