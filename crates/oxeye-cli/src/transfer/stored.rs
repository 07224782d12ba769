//! A namespace's records, with their partition keys where the server tells those.

use anyhow::{Context, Result};
use oxeye::{Client, ErrorKind, Key, Record, Rows, Scan};
use percent_encoding::percent_decode;

use crate::args::values::Maybe;

/// Only oxeye's server has this key.
const OXEYE_SERVER: &str = "__oxia/oxeye-server";
/// Where it shows its records with their partition keys, as `docs/server.md` describes.
const RECORDS: &str = "__oxia/records/";

/// What a record was written with.
pub(super) enum PartitionKey {
    Unknown,
    None,
    Some(Key),
}

pub(super) struct Stored {
    rows: Rows<Record>,
    has_partition_keys: bool,
}

impl Stored {
    pub(super) async fn scan(client: &Client, prefix: Option<Key>) -> Result<Self> {
        let has_partition_keys = match client.get(OXEYE_SERVER).await {
            Ok(marker) => marker.is_some_and(|marker| marker.value == "oxeye"),
            // A gateway can keep internal keys to itself.
            Err(error) if is_refusal(error.kind()) => false,
            Err(error) => return Err(error.into()),
        };
        let scan = if has_partition_keys {
            let digits: String =
                prefix.unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
            let [start, end] = ['-', '.'].map(|mark| format!("{RECORDS}{digits}{mark}"));
            client.range_scan().include_internal_keys().range(start, end)
        } else {
            client.range_scan().maybe(prefix, Scan::prefix)
        };
        Ok(Self { rows: scan.await?, has_partition_keys })
    }

    /// Cancelling it loses no record.
    pub(super) async fn next(&mut self) -> Result<Option<(Record, PartitionKey)>> {
        match self.rows.try_next().await? {
            Some(row) if self.has_partition_keys => unpack(row).map(Some),
            row => Ok(row.map(|record| (record, PartitionKey::Unknown))),
        }
    }
}

fn is_refusal(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::PermissionDenied | ErrorKind::InvalidArgument | ErrorKind::Unsupported
    )
}

/// A row's value starts with a line of the escaped key and partition key.
fn unpack(mut row: Record) -> Result<(Record, PartitionKey)> {
    let end = row.value.iter().position(|&byte| byte == b'\n');
    let end = end.context("the server sent a record without its key")?;
    let mut words = (row.value[..end].split(|&byte| byte == b' '))
        .map(|word| Key::from(percent_decode(word).collect::<Vec<_>>()));
    let (key, partition_key) = (words.next().unwrap_or_default(), words.next());
    (row.key, row.value) = (key, row.value[end + 1..].to_vec().into());
    Ok((row, partition_key.map_or(PartitionKey::None, PartitionKey::Some)))
}
