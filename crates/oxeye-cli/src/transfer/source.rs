//! Reading records from a server, with their partition keys and index entries.
//!
//! oxeye's server shows both with each record, as `docs/server.md` describes. Oxia tells no
//! partition keys, and has the entries among its internal keys.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytes::Bytes;
use clap::Args;
use oxeye::{Client, ErrorKind, Key, Record, Shard};
use percent_encoding::percent_decode;

use super::item::{Index, Item};
use super::moment::Moment;
use crate::options::values::key;

const INTERNAL: &[u8] = b"__oxia/";
/// Only oxeye's server has this key.
const OXEYE_SERVER: &str = "__oxia/oxeye-server";
const RECORDS: &str = "__oxia/records/";
const INDEX_ENTRIES: &str = "__oxia/idx/";

/// Which records to read.
#[derive(Args)]
pub(super) struct Selection {
    /// Only the keys that start with this, at any depth
    #[arg(long, value_parser = key())]
    prefix: Option<Key>,
    /// Leave index entries out, as is needed where keys under __oxia/ cannot be read
    #[arg(long)]
    without_indexes: bool,
}

impl Selection {
    pub(super) fn prefix(&self) -> Key {
        self.prefix.clone().unwrap_or_default()
    }
}

pub(super) struct Source {
    pub(super) client: Client,
    pub(super) prefix: Key,
    is_oxeye: bool,
    with_indexes: bool,
}

/// What a shard's scan yields.
pub(super) enum Row {
    Item(Item),
    /// An index entry of the record with this key, if there is one.
    Entry(Bytes, Index),
}

/// The index entries of some keys on one shard.
pub(super) type Entries = BTreeMap<Bytes, Vec<Index>>;

fn is_internal(key: &[u8]) -> bool {
    key.starts_with(INTERNAL)
}

/// Whether the server shows itself to be oxeye's.
pub(super) async fn is_oxeye(client: &Client) -> oxeye::Result<bool> {
    match client.get(OXEYE_SERVER).await {
        Ok(marker) => Ok(marker.is_some_and(|marker| marker.value == "oxeye")),
        Err(error) if is_withheld(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

/// A gateway can keep internal keys to itself.
fn is_withheld(error: &oxeye::Error) -> bool {
    use ErrorKind::{InvalidArgument, PermissionDenied, Unsupported};
    matches!(error.kind(), PermissionDenied | InvalidArgument | Unsupported)
}

impl Source {
    pub(super) async fn new(client: &Client, selection: &Selection) -> Result<Self> {
        let (prefix, with_indexes) = (selection.prefix(), !selection.without_indexes);
        Ok(Self { client: client.clone(), prefix, is_oxeye: is_oxeye(client).await?, with_indexes })
    }

    /// Gives `each` the records and entries that `shard` had at one moment.
    pub(super) async fn scan(
        &self,
        shard: &Shard,
        mut each: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        if self.is_oxeye {
            let scan = self.client.range_scan().shard(shard.id).atomic();
            let [start, end] =
                ['-', '.'].map(|mark| format!("{RECORDS}{}{mark}", hex(&self.prefix)));
            let scan = scan.include_internal_keys().range(start, end);
            let mut rows = scan.await.map_err(|error| self.explain(error))?;
            while let Some(row) = rows.try_next().await.map_err(|error| self.explain(error))? {
                each(Row::Item(self.unpack(row, shard)?))?;
                tokio::task::consume_budget().await;
            }
            return Ok(());
        }
        let open = Moment::open(&self.client, shard.id, &self.prefix, self.with_indexes);
        let mut moment = open.await.map_err(|error| self.explain(error))?;
        while let Some(row) = moment.next_record().await? {
            if row.key.starts_with(&self.prefix) && !is_internal(&row.key) {
                each(Row::Item(Item::new(row, shard)))?;
            }
            tokio::task::consume_budget().await;
        }
        let parse =
            |row: &Record| entry(&row.key, &row.value).filter(|it| it.0.starts_with(&self.prefix));
        while let Some((key, index)) =
            moment.next_entry(parse).await.map_err(|error| self.explain(error))?
        {
            each(Row::Entry(key, index))?;
            tokio::task::consume_budget().await;
        }
        Ok(moment.confirm().await?)
    }

    /// What [`get`](Self::get) needs for the keys that are `wanted`. On Oxia it reads all entries
    /// of the shard, since nothing leads from a record to its own.
    pub(super) async fn entries(
        &self,
        shard: &Shard,
        wanted: impl Fn(&Bytes) -> bool,
    ) -> Result<Entries> {
        let mut entries = Entries::new();
        if self.with_indexes && !self.is_oxeye {
            let scan = self.client.range_scan().shard(shard.id).include_internal_keys();
            let mut rows = scan.prefix(INDEX_ENTRIES).await?;
            while let Some(row) = rows.try_next().await? {
                if let Some((key, index)) =
                    entry(&row.key, &row.value).filter(|(key, _)| wanted(key))
                {
                    entries.entry(key).or_default().push(index);
                }
            }
        }
        Ok(entries)
    }

    pub(super) async fn get(
        &self,
        shard: &Shard,
        key: &Bytes,
        entries: &Entries,
    ) -> Result<Option<Item>> {
        if self.is_oxeye {
            let row = self.client.get(format!("{RECORDS}{}", hex(key))).shard(shard.id).await?;
            return row.map(|row| self.unpack(row, shard)).transpose();
        }
        let record = self.client.get(key.clone()).shard(shard.id).await?;
        let mut indexes = entries.get(key).cloned().unwrap_or_default();
        indexes.sort();
        Ok(record.map(|record| Item { indexes, ..Item::new(record, shard) }))
    }

    fn explain(&self, error: oxeye::Error) -> anyhow::Error {
        if !(self.with_indexes && is_withheld(&error)) {
            return error.into();
        }
        anyhow::Error::new(error).context(
            "cannot read the index entries; let this client read under __oxia/, or give --without-indexes",
        )
    }

    fn unpack(&self, row: Record, shard: &Shard) -> Result<Item> {
        let mut item = Item::new(row, shard);
        let end = item.value.iter().position(|&byte| byte == b'\n');
        let line =
            item.value.split_to(end.context("the server sent a record without its key")? + 1);
        let mut parts = line[..line.len() - 1].split(|&byte| byte == b'\t').map(|part| {
            let mut words = part.split(|&byte| byte == b' ').map(unescape);
            (words.next().unwrap_or_default(), words.next())
        });
        let (key, partition_key) = parts.next().unwrap_or_default();
        item.key = key;
        item.set_partition_key(partition_key);
        if self.with_indexes {
            item.indexes
                .extend(parts.map(|(name, key)| Index { name, key: key.unwrap_or_default() }));
            item.indexes.sort();
            item.indexes.dedup();
        }
        Ok(item)
    }
}

/// The primary key and the entry that one of Oxia's internal keys stands for. One with a value is
/// an ephemeral record's, and outlives that.
fn entry(key: &[u8], value: &[u8]) -> Option<(Bytes, Index)> {
    let rest = key.strip_prefix(INDEX_ENTRIES.as_bytes()).filter(|_| value.is_empty())?;
    let (name, rest) = rest.split_at(rest.iter().position(|&byte| byte == b'/')?);
    let (key, primary) = rest.split_at(rest.iter().rposition(|&byte| byte == 1)?);
    let [name, key] = [name, &key[1..]].map(Bytes::copy_from_slice);
    Some((unescape(&primary[1..]), Index { name, key }))
}

fn unescape(escaped: &[u8]) -> Bytes {
    percent_decode(escaped).collect()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_names_its_record_unless_it_was_an_ephemeral_ones() {
        let (key, index) =
            (b"__oxia/idx/i/k/1\x01%2Fa%20b", Index { name: "i".into(), key: "k/1".into() });
        assert_eq!(entry(key, b""), Some(("/a b".into(), index)));
        assert_eq!(entry(key, b"1"), None);
    }
}
