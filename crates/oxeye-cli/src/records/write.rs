//! `put`, `delete` and `delete-range`.

use anyhow::{Error, Result};
use clap::Args;
use jiff::tz::TimeZone;
use oxeye::{Client, ErrorKind, Key, MAX_WRITE_BYTES};

use super::print::version_line;
use crate::options::Given;
use crate::options::values::{Maybe, Partition, key, pair};
use crate::output::Output;
use crate::output::json::RecordLine;

/// Create or overwrite a record, and print its version
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye put /config/limit 10
  oxeye put /config/limit 20 --expected-version 0
  oxeye put /config/logo --std-in < logo.png
  oxeye put /users/7 Ada --if-absent --index email=ada@example.com
  oxeye put /jobs resize --partition-key jobs --sequence-keys-deltas 1")]
pub(crate) struct Put {
    /// The key; with deltas, the prefix of the key
    #[arg(value_parser = key())]
    key: Key,
    #[command(flatten)]
    pub(super) value: Given,
    #[command(flatten)]
    condition: Condition,
    /// Fail if the record exists
    #[arg(long, conflicts_with = "expected_version")]
    if_absent: bool,
    /// Append numbers to the key: those of the sequence's highest key, plus these
    #[arg(short = 'd', long, value_name = "N,...", value_delimiter = ',')]
    sequence_keys_deltas: Vec<u64>,
    /// Enter the record into an index (repeatable)
    #[arg(long, value_name = "NAME=KEY", value_parser = pair)]
    index: Vec<(String, String)>,
    #[command(flatten)]
    partition: Partition,
}

#[derive(Args)]
struct Condition {
    /// Fail unless the record has this version id; -1 sets no condition
    #[arg(short, long, value_name = "ID", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    expected_version: Option<i64>,
}

impl Condition {
    fn version(&self) -> Option<i64> {
        self.expected_version.filter(|&id| id >= 0)
    }
}

impl Put {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let value = self.value.read(MAX_WRITE_BYTES).await?;
        let deltas = Some(self.sequence_keys_deltas).filter(|deltas| !deltas.is_empty());
        let put = (client.put(self.key, value))
            .maybe(self.condition.version(), oxeye::Put::if_version)
            .maybe(self.if_absent.then_some(()), |put, ()| put.if_absent())
            .maybe(self.partition.key(), oxeye::Put::partition_key)
            .maybe(deltas, oxeye::Put::sequence);
        let put = self.index.into_iter().fold(put, |put, (name, key)| put.index(name, key));
        let done = put.await.map_err(as_oxia_words_it)?;
        if out.wants_json {
            return out.json(&RecordLine::without_value(&done.key, &done.version, done.shard));
        }
        out.json_text(&version_line(&done.key, &done.version, &TimeZone::system()))
    }
}

/// Scripts look for Oxia's words for a conflict.
fn as_oxia_words_it(error: oxeye::Error) -> Error {
    match error.kind() {
        ErrorKind::Conflict => Error::new(error).context("unexpected version id"),
        _ => error.into(),
    }
}

/// Delete a record; fail if there is none
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye delete /config/limit
  oxeye delete /config/limit --expected-version 7")]
pub(crate) struct Delete {
    /// The key
    #[arg(value_parser = key())]
    key: Key,
    #[command(flatten)]
    condition: Condition,
    #[command(flatten)]
    partition: Partition,
}

impl Delete {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let delete = (client.delete(&self.key))
            .maybe(self.condition.version(), oxeye::Delete::if_version)
            .maybe(self.partition.key(), oxeye::Delete::partition_key);
        let existed = delete.await.map_err(as_oxia_words_it)?;
        if existed { Ok(()) } else { Err(super::not_found(&self.key)) }
    }
}

/// Delete the records in a range of keys
#[derive(Args)]
#[command(after_help = "\
Example, for the direct children of /jobs in the default key order:
  oxeye delete-range --key-min /jobs/ --key-max /jobs//")]
pub(crate) struct DeleteRange {
    /// The first key
    #[arg(short = 's', long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    key_min: Key,
    /// The key just past the last
    #[arg(short = 'e', long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    key_max: Key,
    #[command(flatten)]
    partition: Partition,
}

impl DeleteRange {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let delete = client.delete_range(self.key_min, self.key_max);
        Ok(delete.maybe(self.partition.key(), oxeye::DeleteRange::partition_key).await?)
    }
}
