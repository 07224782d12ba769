//! Measures oxeye beside Oxia's own clients and server. It needs Linux, two cores and `taskset`.
//! `docs/performance.md` has the method and the figures.
//!
//! Each measurement runs in a process of its own, which is this program again with a subcommand,
//! or a peer's load program.

mod chart;
mod load;
mod process;
mod report;
mod suite;
mod table;

use clap::{Parser, Subcommand};
use tokio::runtime::Builder;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
#[command(about, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(flatten)]
    suite: suite::Options,
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Subcommand)]
enum Part {
    /// One load through oxeye's client
    Load(load::Options),
    /// The same through bare tonic calls
    Tonic(load::Options),
    /// oxeye's server, with its data in the working directory
    Serve {
        #[arg(short = 'p')]
        address: String,
        #[arg(short)]
        shards: u32,
    },
}

fn main() -> Result<()> {
    let Arguments { suite, part } = Arguments::parse();
    let mut runtime = Builder::new_multi_thread();
    match (&part, std::env::var(process::THREADS)) {
        (Some(Part::Serve { .. }), _) => {}
        (Some(_), Ok(threads)) => _ = runtime.worker_threads(threads.parse()?),
        _ => runtime = Builder::new_current_thread(),
    }
    runtime.enable_all().build()?.block_on(async {
        match part {
            None => suite::run(suite).await,
            Some(Part::Load(options)) => load::client::run(options).await,
            Some(Part::Tonic(options)) => load::tonic::run(options).await,
            Some(Part::Serve { address, shards }) => {
                let server = oxeye_server::Server::builder().bind(address).shards(shards);
                let _server = server.data_dir("data").start().await?;
                std::future::pending().await
            }
        }
    })
}
