//! The durable server beside `oxia standalone`, with each number of keys.

use std::path::Path;
use std::time::{Duration, Instant};

use tonic::transport::Channel;

use super::{OURS, Options, Part};
use crate::Result;
use crate::load::SHARDS;
use crate::load::batches::{Kind, Load, first_put};
use crate::process::{Program, Server};
use crate::table::Table;

pub(super) struct Servers<'a> {
    options: &'a Options,
    /// A table for each number of keys.
    sizes: Vec<(u32, Table)>,
}

impl<'a> Servers<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        let sizes = options.server_keys.iter().filter(|_| options.runs(Part::Server));
        Self { options, sizes: sizes.map(|&keys| (keys, Table::default())).collect() }
    }

    pub(super) async fn round(&mut self) -> Result<()> {
        let time = Duration::from_secs(self.options.seconds);
        for (keys, table) in &mut self.sizes {
            let ours = Program::own(OURS, "serve")?;
            for server in [ours].into_iter().chain(self.options.real_server()) {
                measure(&server, *keys, time, |row, sample| table.add(row, &server.name, sample))
                    .await?;
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) {
        for (keys, mut table) in self.sizes {
            if let Some(real) = self.options.real_server() {
                table.compare_all(OURS, &real.name);
            }
            print!("The server with {keys} keys:\n\n{table}");
        }
    }
}

/// Also returns the milliseconds until the server has acknowledged a put.
async fn start(program: &Program, directory: &Path) -> Result<(Server, Channel, f64)> {
    let started = Instant::now();
    let server = program.serve(SHARDS, directory)?;
    let channel = first_put(&server.address).await?;
    Ok((server, channel, started.elapsed().as_secs_f64() * 1e3))
}

async fn measure(
    program: &Program,
    keys: u32,
    time: Duration,
    mut add: impl FnMut(&str, f64),
) -> Result<()> {
    eprintln!("  {}: serving {keys} keys", program.name);
    let directory = crate::process::data_directory()?;
    let (server, channel, start_up) = start(program, directory.path()).await?;
    let load = Load::new(channel, keys);
    load.fill().await?;
    for (kind, name) in [(Kind::Write, "writes"), (Kind::Read, "reads")] {
        load.saturate(kind, time / 5).await?;
        let (operations, elapsed) = load.saturate(kind, time).await?;
        add(&format!("Thousand {name} a second"), operations as f64 / 1e3 / elapsed.as_secs_f64());
    }
    add("Peak memory, MiB", server.peak_mebibytes()?);
    add("Median of a lone put, µs", load.lone(Kind::Write).await?.as_secs_f64() * 1e6);
    add("Median of a lone get, µs", load.lone(Kind::Read).await?.as_secs_f64() * 1e6);
    add("From an empty directory to the first put, ms", start_up);
    // The kill comes in the middle of a write load.
    let _ = tokio::time::timeout(time / 5, load.saturate(Kind::Write, time)).await;
    drop(server);
    add("From a kill to the first put, ms", start(program, directory.path()).await?.2);
    Ok(())
}
