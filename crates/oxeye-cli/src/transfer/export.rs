//! `export`.

use anyhow::{Context, Result};
use clap::Args;
use oxeye::Client;

use super::format::{Bound, Exported};
use super::progress;
use super::source::{Selection, Source};
use super::staging::Staging;
use crate::output::{Output, records, tell};

/// Write records to stdout as JSON Lines
///
/// Each comes with its index entries and its modification count, and from oxeye's server with its
/// partition key. A shard's records are those of one moment. They pass through a temporary file.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye export > backup.jsonl
  oxeye export --prefix /config/ | oxeye import -a oxia.example:6648")]
pub(crate) struct Export {
    #[command(flatten)]
    selection: Selection,
}

impl Export {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let bar = progress(None, "{spinner} {human_pos} records in {elapsed}");
        let source = Source::new(client, &self.selection).await?;
        let staging =
            Staging::read(&source, || bar.inc(1)).await.context("nothing was exported")?;
        drop(bar);
        let (mut count, mut ephemeral) = (0, 0);
        out.json(&Bound::BEGIN)?;
        for item in staging.items()? {
            let item = item?;
            out.json(&Exported::new(&item))?;
            count += 1;
            ephemeral += u64::from(item.is_ephemeral);
            tokio::task::consume_budget().await;
        }
        out.json(&Bound::end(count))?;
        out.flush()?;
        tell("exported", records(count));
        if ephemeral > 0 {
            tell("note", format_args!("`import` will skip the ephemeral ones ({ephemeral})"));
        }
        Ok(())
    }
}
