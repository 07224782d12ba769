//! The commands that read and write records, with the flags and output of `oxia client`.

mod print;
mod read;
mod write;

use anyhow::Result;
use clap::Subcommand;
use oxeye::Client;

use crate::output::Output;

#[derive(Subcommand)]
pub(crate) enum Command {
    Put(write::Put),
    Get(read::Get),
    Delete(write::Delete),
    DeleteRange(write::DeleteRange),
    List(read::List),
    RangeScan(read::RangeScan),
}

impl Command {
    /// Needs no server, so it is asked before there is a connection.
    pub(crate) fn check(&self) -> Result<()> {
        if let Self::Put(put) = self { put.value.check() } else { Ok(()) }
    }

    pub(crate) fn reads_stdin(&self) -> bool {
        matches!(self, Self::Put(put) if put.value.std_in)
    }

    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        match self {
            Self::Put(put) => put.run(client, out).await,
            Self::Get(get) => get.run(client, out).await,
            Self::Delete(delete) => delete.run(client).await,
            Self::DeleteRange(delete) => delete.run(client).await,
            Self::List(list) => list.run(client, out).await,
            Self::RangeScan(scan) => scan.run(client, out).await,
        }
    }
}

/// Scripts match on the start of this message, which is Oxia's.
fn not_found(key: &oxeye::Key) -> anyhow::Error {
    anyhow::anyhow!("key not found (key {key:?})")
}
