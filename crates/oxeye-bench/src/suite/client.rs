//! The client beside its peers and bare tonic, on one kind of runtime.

use super::{OURS, Options, Part};
use crate::load::SHARDS;
use crate::process::{Program, Server, data_directory};
use crate::table::Table;
use crate::{Result, chart};

const TONIC: &str = "bare tonic";
pub(super) const OUTSTANDING: u64 = 10_000;

/// Each with its share of reads, and its row.
const WORKLOADS: [(&str, u8, &str); 3] = [
    ("read", 100, "Thousand reads per CPU second"),
    ("write", 0, "Thousand writes per CPU second"),
    ("mixed", 80, "Thousand operations per CPU second, 80% reads"),
];
const BULK: [(&str, &str); 2] = [
    ("read", "Thousand reads per CPU second, in bulk"),
    ("write", "Thousand writes per CPU second, in bulk"),
];
const LONE: [(&str, &str); 2] =
    [("read", "Median of a lone get, µs"), ("write", "Median of a lone put, µs")];
const MEMORY: &str = "Peak memory under those loads, MiB";
const EVENTS: &str = "Thousand events per CPU second";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runtime {
    /// Two workers, on both cores.
    Default,
    OneThread,
}

pub(super) struct Clients<'a> {
    options: &'a Options,
    runtime: Runtime,
    peers: Vec<Program>,
    table: Table,
}

impl<'a> Clients<'a> {
    pub(super) fn new(options: &'a Options, runtime: Runtime) -> Self {
        let all = options.peer.iter().chain(&options.rust_peer);
        let peers = match runtime {
            Runtime::Default => all.map(Program::on_two_threads).collect(),
            Runtime::OneThread => options.rust_peer.clone(),
        };
        Self { options, runtime, peers, table: Table::default() }
    }

    /// Each part gets a new server, so that none inherits another's compactions.
    pub(super) fn round(&mut self) -> Result<()> {
        type Measure<'a> = fn(&mut Clients<'a>, &Server) -> Result<()>;
        let parts: [(Part, Measure<'a>); 4] = [
            (Part::Throughput, Self::throughput),
            (Part::Events, Self::events),
            (Part::Bulk, Self::bulk),
            (Part::Latency, Self::latency),
        ];
        for (_, measure) in parts.into_iter().filter(|(part, _)| self.options.runs(*part)) {
            let directory = data_directory()?;
            measure(self, &self.options.clients_server()?.serve(SHARDS, directory.path())?)?;
        }
        Ok(())
    }

    fn own(&self, name: &str, part: &str) -> Result<Program> {
        let program = Program::own(name, part)?;
        Ok(if self.runtime == Runtime::Default { program.on_two_threads() } else { program })
    }

    fn throughput(&mut self, server: &Server) -> Result<()> {
        let clients = [&[self.own(OURS, "load")?], &self.peers[..]].concat();
        let cli = self.options.cli.as_ref().filter(|_| self.runtime == Runtime::Default);
        let cli = cli.map(|path| Program::new("oxeye perf", path).on_two_threads());
        let (mut peaks, seconds) = (vec![0.0_f64; clients.len()], self.options.seconds);
        for (workload, read_percent, row) in WORKLOADS {
            let mut rates = Vec::new();
            for (client, peak) in clients.iter().zip(&mut peaks) {
                let report = client.measure(server, workload, OUTSTANDING, seconds)?;
                self.table.add(row, &client.name, report.thousands_per_cpu_second());
                rates.push(report.thousands_per_cpu_second());
                *peak = peak.max(report.rss_mb);
            }
            if let Some(cli) = &cli {
                // It has no warm-up of its own.
                rates[0] = cli.perf(server, read_percent, OUTSTANDING, seconds + 2)?;
                for (client, rate) in clients.iter().zip(rates) {
                    self.table.add(&by_perf(row), &client.name, rate);
                }
            }
        }
        clients.iter().zip(peaks).for_each(|(it, peak)| self.table.add(MEMORY, &it.name, peak));
        Ok(())
    }

    fn bulk(&mut self, server: &Server) -> Result<()> {
        for (workload, row) in BULK {
            let ours = (self.own(OURS, "load")?, format!("bulk-{workload}"));
            for (client, workload) in [ours, (self.own(TONIC, "tonic")?, workload.into())] {
                let report =
                    client.measure(server, &workload, OUTSTANDING, self.options.seconds)?;
                self.table.add(row, &client.name, report.thousands_per_cpu_second());
            }
        }
        Ok(())
    }

    fn latency(&mut self, server: &Server) -> Result<()> {
        for (workload, row) in LONE {
            for client in [self.own(OURS, "load")?, self.own(TONIC, "tonic")?] {
                let report = client.measure(server, workload, 1, self.options.seconds)?;
                self.table.add(row, &client.name, report.p50_us);
            }
        }
        Ok(())
    }

    fn events(&mut self, server: &Server) -> Result<()> {
        let _writer = Program::own(TONIC, "tonic")?.write_meanwhile(server)?;
        for client in [&self.own(OURS, "load")?].into_iter().chain(&self.peers) {
            let report = client.measure(server, "events", 1_000_000_000, self.options.seconds)?;
            self.table.add(EVENTS, &client.name, report.thousands_per_cpu_second());
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        let peers: Vec<_> = self.peers.iter().map(|peer| &*peer.name).collect();
        let rates = [WORKLOADS[0].2, WORKLOADS[1].2, WORKLOADS[2].2, EVENTS];
        for row in rates {
            self.table.compare(row, OURS, &peers);
            self.table.compare(&by_perf(row), OURS, &peers);
        }
        LONE.iter().chain(&BULK).for_each(|(_, row)| self.table.compare(row, OURS, &[TONIC]));
        let memory = |peer: &str| self.table.median(MEMORY, peer).unwrap_or_default();
        let smallest = peers.iter().copied().min_by(|a, b| memory(a).total_cmp(&memory(b)));
        self.table.compare(MEMORY, OURS, smallest.as_slice());
        if !self.table.columns.is_empty() {
            let is_default = self.runtime == Runtime::Default;
            print!("{}:\n\n{}", if is_default { "Two workers" } else { "One thread" }, self.table);
        }
        if let (Some(file), Runtime::Default) = (&self.options.chart, self.runtime) {
            let rows = [&rates[..], &[MEMORY]].concat();
            std::fs::write(file, chart::draw(&self.table, &rows, OURS))?;
        }
        Ok(())
    }
}

fn by_perf(row: &str) -> String {
    format!("{row}, by `oxeye perf`")
}
