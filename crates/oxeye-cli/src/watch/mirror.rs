//! `mirror`.

use anyhow::{Result, bail};
use clap::Args;
use oxeye::{Change, Client, Key, Record};

use super::health::HealthLines;
use super::line::Line;
use crate::logs::hushed;
use crate::options::values::key;
use crate::output::Output;
use crate::output::json::Field;

/// Print records, then `ready`, then their changes, with values
///
/// Applying the lines in order gives the store's state. Versions in between can be skipped.
#[derive(Args)]
#[command(after_help = "Example:\n  oxeye mirror --prefix /config/ --json")]
pub(crate) struct Mirror {
    /// Only the keys that start with this, at any depth
    #[arg(long, value_parser = key())]
    prefix: Option<Key>,
    /// Fail if the records take more memory than this
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    max_size_mb: u32,
}

impl Mirror {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let limit = (self.max_size_mb as usize).saturating_mul(1 << 20);
        let mirror =
            hushed(client.mirror(self.prefix.unwrap_or_default()).max_bytes(limit)).await?;
        let mut health = HealthLines::new(mirror.watch_status());
        let (snapshot, mut changes) = mirror.changes()?;
        for record in &snapshot {
            put(record).print(out)?;
            tokio::task::consume_budget().await;
        }
        drop(snapshot);
        Line::new("ready").print(out)?;
        loop {
            let next = async {
                tokio::select! {
                    biased;
                    () = health.changed() => None,
                    change = changes.try_next() => Some(change),
                }
            };
            match out.flush_while(next).await?.transpose()? {
                None => health.print(out)?,
                Some(Some(Change::Put(record))) => put(&record).print(out)?,
                Some(Some(Change::Delete(record))) => {
                    Line::of_key("delete", &record.key).print(out)?
                }
                Some(Some(other)) => bail!("this program is too old to print the change {other:?}"),
                Some(None) => return Ok(()),
            }
            tokio::task::consume_budget().await;
        }
    }
}

fn put(record: &Record) -> Line<'_> {
    let (value, version_id) = (Some(Field("value", &record.value)), Some(record.version.id));
    Line { value, version_id, ..Line::of_key("put", &record.key) }
}
