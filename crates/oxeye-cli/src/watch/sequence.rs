//! `sequence-updates`.

use anyhow::{Result, bail};
use clap::Args;
use oxeye::{Client, Key, SequenceUpdate};

use super::health::HealthLines;
use super::line::Line;
use crate::logs::hushed;
use crate::options::values::key;
use crate::output::Output;

/// Print a sequence's highest key, now and as it rises
///
/// Keys can be skipped. `restarted` comes before a key whose number is used again.
#[derive(Args)]
#[command(after_help = "Example:\n  oxeye sequence-updates /jobs --partition-key jobs")]
pub(crate) struct SequenceUpdates {
    /// The prefix that the sequence's puts give as their key
    #[arg(value_parser = key())]
    key: Key,
    /// The partition key of those puts
    #[arg(short, long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    partition_key: Key,
}

impl SequenceUpdates {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let mut updates = hushed(client.sequence_updates(self.key, self.partition_key)).await?;
        let mut health = HealthLines::new(updates.watch_status());
        Line::new("ready").print(out)?;
        loop {
            out.flush()?;
            tokio::task::yield_now().await;
            tokio::select! {
                biased;
                () = health.changed() => health.print(out)?,
                update = updates.try_next() => match update? {
                    Some(SequenceUpdate::Key(key)) => Line::of_key("sequence", &key).print(out)?,
                    Some(SequenceUpdate::Restarted) => Line::new("restarted").print(out)?,
                    Some(other) => bail!("this program is too old to print the update {other:?}"),
                    None => return Ok(()),
                },
            }
        }
    }
}
