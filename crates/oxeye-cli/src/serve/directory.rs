//! `backup`, `verify` and `salvage`, which work on a server's data directory.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Subcommand;
use oxeye_server::Report;
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::output::Output;

#[derive(Subcommand)]
pub(crate) enum DirectoryCommand {
    /// Copy a server's data directory, also while it runs
    ///
    /// The copy is one state of all shards, with every write that was acknowledged before the
    /// command began. To restore it, serve it.
    #[command(after_help = "Example:\n  oxeye backup /var/lib/oxeye /backups/monday")]
    Backup {
        /// The data directory
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        /// Where the copy goes; it must be new or empty
        to: PathBuf,
    },
    /// Check a stopped server's data directory, and say what is damaged
    ///
    /// It changes nothing, and exits 1 if anything is damaged.
    #[command(after_help = "Example:\n  oxeye verify /var/lib/oxeye")]
    Verify {
        /// The data directory
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Save what is readable in a damaged data directory to a new one, and say what is not
    ///
    /// It leaves DIR as it is. If anything may be lost it exits 1, and the new directory has no
    /// sessions, ephemeral records or notifications.
    #[command(after_help = "Example:\n  oxeye salvage /var/lib/oxeye /var/lib/oxeye-saved")]
    Salvage {
        /// The damaged data directory
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        /// Where the saved data goes; it must be new or empty
        to: PathBuf,
    },
}

#[derive(Serialize)]
struct Line<'a> {
    damage: &'a [String],
    has_loss: bool,
    records: Option<u64>,
    namespaces: &'a [String],
}

impl DirectoryCommand {
    pub(crate) async fn run(self, out: &mut Output) -> Result<()> {
        match self {
            Self::Backup { directory, to } => {
                spawn_blocking(|| oxeye_server::backup(directory, to)).await??;
            }
            Self::Verify { directory } => {
                let report = spawn_blocking(|| oxeye_server::verify(directory)).await??;
                print(&report, "read", out)?;
                if !report.damage.is_empty() {
                    bail!("the directory is damaged; restore a backup, or see `oxeye salvage`");
                }
            }
            Self::Salvage { directory, to } => {
                let report = spawn_blocking(|| oxeye_server::salvage(directory, to)).await??;
                print(&report, "saved", out)?;
                if report.has_loss {
                    bail!("the new directory can be served, but may lack what is listed above");
                }
            }
        }
        Ok(())
    }
}

fn print(report: &Report, verb: &str, out: &mut Output) -> Result<()> {
    let Report { damage, has_loss, records, namespaces, .. } = report;
    if out.wants_json {
        return out.json(&Line { damage, has_loss: *has_loss, records: *records, namespaces });
    }
    damage.iter().try_for_each(|line| out.line(format_args!("damaged: {line}")))?;
    match records {
        Some(count) => out.line(format_args!(
            "{verb} {} in {}",
            crate::output::records(*count),
            namespaces.join(",")
        )),
        None => out.line("checked a directory of format 1"),
    }
}
