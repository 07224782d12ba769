//! `export`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::ProgressBar;
use oxeye::{Client, Key, Record};

use super::format::Exported;
use super::stored::Stored;
use super::{progress, records};
use crate::args::values::key;
use crate::output::{Output, tell};

/// Where Oxia keeps the entries of secondary indexes.
const INDEX_ENTRIES: &str = "__oxia/idx/";

/// Write records to stdout as JSON Lines
///
/// Keys and values are exact. From oxeye's server a record has its partition key, and from Oxia only
/// its shard. Secondary indexes are left out. Shards are read at slightly different times.
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye export > backup.jsonl
  oxeye export --prefix /config/ | oxeye import -a oxia.example:6648")]
pub(crate) struct Export {
    /// Only the keys that start with this, at any depth
    #[arg(long, value_parser = key())]
    prefix: Option<Key>,
}

impl Export {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let bar = match out.is_terminal {
            true => ProgressBar::hidden(),
            false => progress(None, "{spinner} {human_pos} records in {elapsed}"),
        };
        let (mut count, mut ephemeral) = (0, 0);
        let mut layout = Layout::default();
        layout.learn(client);
        let mut rows = Stored::scan(client, self.prefix).await?;
        let mut next = rows.next().await?;
        while let Some((record, partition_key)) = next {
            // A line is marked as the last only once the scan is known to be whole.
            next = out.flush_while(rows.next()).await?.context("the export is incomplete")?;
            out.json(&Exported::new(
                &record,
                &partition_key,
                layout.hashes(&record, client)?,
                count == 0,
                next.is_none(),
            ))?;
            count += 1;
            ephemeral += u64::from(record.version.is_ephemeral());
            bar.inc(1);
        }
        out.flush()?;
        drop(bar);
        tell("exported", records(count));
        if ephemeral > 0 {
            tell("note", format_args!("`import` will skip the ephemeral ones ({ephemeral})"));
        }
        tell_of_indexes(client).await;
        Ok(())
    }
}

/// The hashes of every shard that was seen, so a split in mid-scan forgets none.
#[derive(Default)]
struct Layout(HashMap<i64, [u32; 2]>);

impl Layout {
    fn learn(&mut self, client: &Client) {
        let shards = client.shards().into_iter();
        self.0.extend(shards.map(|shard| (shard.id, shard.hashes.into_inner().into())));
    }

    fn hashes(&mut self, record: &Record, client: &Client) -> Result<[u32; 2]> {
        if !self.0.contains_key(&record.shard) {
            self.learn(client);
        }
        self.0
            .get(&record.shard)
            .copied()
            .context("the shards changed during the export; try again")
    }
}

async fn tell_of_indexes(client: &Client) {
    const LOST: &str = "an export holds no secondary indexes";
    let entries = client.list().include_internal_keys().prefix(INDEX_ENTRIES);
    match async { entries.await?.try_next().await }.await {
        Ok(None) => {}
        Ok(Some(entry)) => {
            let name = entry[INDEX_ENTRIES.len()..].split(|&byte| byte == b'/').next();
            let name = Key::from(name.unwrap_or_default());
            tell("warning", format_args!("{LOST}, and this namespace has some, such as {name:?}"));
        }
        Err(error) => tell("note", format_args!("{LOST}; could not look for any: {error}")),
    }
}
