//! The whole benchmark. Every round measures everything once, so rivals are interleaved.

mod client;
mod python;
mod server;
mod variants;

use std::path::PathBuf;

use self::client::{Clients, Runtime};
use self::variants::Variants;
use crate::Result;
use crate::process::Program;

const OURS: &str = "oxeye";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The real server, as in "/path/to/oxia standalone". Without it, clients run on oxeye's
    #[arg(long, value_name = "COMMAND")]
    real: Option<String>,
    /// Another client's load program. It may be given several times
    #[arg(long, value_name = "NAME=COMMAND", value_parser = peer)]
    peer: Vec<Program>,
    /// The same for one that has one thread unless THREADS is set. It is measured both ways
    #[arg(long, value_name = "NAME=COMMAND", value_parser = peer)]
    rust_peer: Vec<Program>,
    /// The `oxeye` program, to measure its `perf` too
    #[arg(long, value_name = "PATH")]
    cli: Option<String>,
    /// A Python interpreter that has oxeye installed, to measure the package
    #[arg(long, value_name = "PATH")]
    python: Option<String>,
    /// The load program of a Python client to compare it with
    #[arg(long, value_name = "NAME=COMMAND", value_parser = peer, requires = "python")]
    python_peer: Option<Program>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=99))]
    rounds: u32,
    /// How long each load is measured, after its warm-up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Runs only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// How many keys the servers are compared with
    #[arg(long, value_delimiter = ',', default_value = "200000,2000000")]
    #[arg(value_parser = clap::value_parser!(u32).range(1000..=100_000_000))]
    server_keys: Vec<u32>,
    /// Draws the clients' figures into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Throughput,
    Bulk,
    Latency,
    Events,
    Renewals,
    Scaling,
    Server,
    Python,
    PythonMemory,
}

impl Options {
    fn runs(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }

    fn real_server(&self) -> Option<Program> {
        self.real
            .as_ref()
            .map(|real| Program::new("oxia standalone", &format!("{real} -m 127.0.0.1:0")))
    }

    /// The server on which clients are measured.
    fn clients_server(&self) -> Result<Program> {
        self.real_server().map_or_else(|| Program::own(OURS, "serve"), Ok)
    }
}

fn peer(argument: &str) -> Result<Program> {
    let (name, command) = argument.split_once('=').ok_or("expected NAME=COMMAND")?;
    Ok(Program::new(name, command))
}

pub(crate) async fn run(options: Options) -> Result<()> {
    crate::process::pin_to_client_core()?;
    let mut clients = [Runtime::Default, Runtime::OneThread].map(|it| Clients::new(&options, it));
    let (mut variants, mut servers) = (Variants::new(&options), server::Servers::new(&options));
    let mut python = python::Python::new(&options);
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        clients.iter_mut().try_for_each(Clients::round)?;
        variants.round()?;
        servers.round().await?;
        python.round()?;
    }
    clients.into_iter().try_for_each(Clients::finish)?;
    variants.finish();
    servers.finish();
    python.finish();
    Ok(())
}
