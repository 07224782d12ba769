//! `get`, `list` and `range-scan`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use oxeye::{Client, Key, Scan};

use super::print::Style;
use crate::exit::wrong_usage;
use crate::options::values::{Maybe, Partition, key, non_empty};
use crate::output::Output;
use crate::output::json::Field;

/// Print a record's value; fail if there is none
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye get /config/limit --include-version
  oxeye get /config/logo --raw > logo.png
  oxeye get /users/9 --comparison-type floor --json
  oxeye get ada@example.com --index email")]
pub(crate) struct Get {
    /// The key; with an index, the secondary key
    #[arg(value_parser = key())]
    key: Key,
    /// Which record to read, relative to the key
    #[arg(short = 't', long, value_name = "TYPE", default_value = "equal", ignore_case = true)]
    comparison_type: Comparison,
    /// Look the key up in this index
    #[arg(long, value_name = "NAME", value_parser = key())]
    index: Option<Key>,
    #[command(flatten)]
    style: Style,
    /// Print the value's bytes and nothing else
    #[arg(long, conflicts_with_all = ["hex", "include_version"])]
    raw: bool,
    #[command(flatten)]
    partition: Partition,
}

#[derive(Clone, Copy, ValueEnum)]
enum Comparison {
    Equal,
    Floor,
    Ceiling,
    Lower,
    Higher,
}

impl Get {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        if self.raw && out.wants_json {
            return Err(wrong_usage("give --raw or --json, not both"));
        }
        let get = (client.get(&self.key))
            .maybe(non_empty(&self.index), oxeye::Get::index)
            .maybe(self.partition.key(), oxeye::Get::partition_key);
        let get = match self.comparison_type {
            Comparison::Equal => get,
            Comparison::Floor => get.floor(),
            Comparison::Ceiling => get.ceiling(),
            Comparison::Lower => get.lower(),
            Comparison::Higher => get.higher(),
        };
        let record = get.await?.ok_or_else(|| super::not_found(&self.key))?;
        if self.raw { out.bytes(&record.value) } else { self.style.print(&record, out) }
    }
}

#[derive(Args)]
struct Selection {
    /// The first key
    #[arg(short = 's', long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    key_min: Option<Key>,
    /// The key just past the last
    #[arg(short = 'e', long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true)]
    key_max: Option<Key>,
    /// Only the keys that start with this, at any depth
    #[arg(long, value_parser = key())]
    prefix: Option<Key>,
    /// Select and order by the secondary keys of this index
    #[arg(long, value_name = "NAME", value_parser = key())]
    index: Option<Key>,
    /// Only the records with this very secondary key in the index
    #[arg(long, value_name = "KEY", value_parser = key(), allow_hyphen_values = true, requires = "index")]
    secondary_key: Option<Key>,
    /// Include the server's own keys
    #[arg(long)]
    internal_keys: bool,
    #[command(flatten)]
    partition: Partition,
}

/// Narrows a list or a scan. The trait that their rows share has no public name.
macro_rules! select {
    ($scan:expr, $selection:expr) => {{
        let Selection { key_min, key_max, prefix, index, secondary_key, internal_keys, partition } =
            $selection;
        $scan
            .range(key_min.unwrap_or_default(), key_max.unwrap_or_default())
            .maybe(prefix, Scan::prefix)
            .maybe(non_empty(&index), Scan::index)
            .maybe(secondary_key, Scan::secondary_key)
            .maybe(partition.key(), Scan::partition_key)
            .maybe(internal_keys.then_some(()), |scan, ()| scan.include_internal_keys())
    }};
}

/// Print keys, in the namespace's key order
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye list
  oxeye list --prefix /config/
  oxeye list --index owner --secondary-key bob
  oxeye list --key-min /users/1 --key-max /users/5 --json")]
pub(crate) struct List {
    #[command(flatten)]
    selection: Selection,
}

impl List {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let mut keys = select!(client.list(), self.selection).await?;
        while let Some(key) = out.flush_while(keys.try_next()).await?? {
            if out.wants_json {
                out.json(&Field("key", &key))?;
            } else {
                out.inline(&key)?;
                out.line("")?;
            }
        }
        Ok(())
    }
}

/// Print records, in the namespace's key order
#[derive(Args)]
#[command(after_help = "\
Examples:
  oxeye range-scan --prefix /config/ --json
  oxeye range-scan --key-min /users/1 --key-max /users/5 --include-version")]
pub(crate) struct RangeScan {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    style: Style,
}

impl RangeScan {
    pub(crate) async fn run(self, client: &Client, out: &mut Output) -> Result<()> {
        let mut records = select!(client.range_scan(), self.selection).await?;
        let mut is_first = true;
        while let Some(record) = out.flush_while(records.try_next()).await?? {
            if !std::mem::take(&mut is_first) && !out.wants_json {
                out.line(format_args!("{:-<79}", ""))?;
            }
            self.style.print(&record, out)?;
        }
        Ok(())
    }
}
