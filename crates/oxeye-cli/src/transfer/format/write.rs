//! The lines that `export` writes.

use serde::Serialize;

use super::VERSION;
use crate::output::json::{Field, RecordLine, timestamp};
use crate::transfer::item::Item;

/// The first or the last line.
#[derive(Serialize)]
pub(in crate::transfer) struct Bound {
    export: &'static str,
    format: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    records: Option<u64>,
}

impl Bound {
    pub(in crate::transfer) const BEGIN: Self =
        Self { export: "begin", format: VERSION, records: None };

    pub(in crate::transfer) fn end(records: u64) -> Self {
        Self { export: "end", format: VERSION, records: Some(records) }
    }
}

#[derive(Serialize)]
pub(in crate::transfer) struct Exported<'a> {
    #[serde(flatten)]
    record: RecordLine<'a>,
    #[serde(flatten)]
    partition_key: Option<Field<'a>>,
    /// Null for a record that is known to have none.
    #[serde(rename = "partition_key", skip_serializing_if = "Option::is_none")]
    no_partition_key: Option<()>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    indexes: Vec<Entry<'a>>,
    shard_hashes: Option<[u32; 2]>,
    format: u64,
}

#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    name: Field<'a>,
    #[serde(flatten)]
    key: Field<'a>,
}

impl<'a> Exported<'a> {
    pub(in crate::transfer) fn new(item: &'a Item) -> Self {
        let indexes = item.indexes.iter();
        Self {
            record: RecordLine {
                key: Field("key", &item.key),
                value: Some(Field("value", &item.value)),
                version_id: item.history.version_id,
                created_timestamp: timestamp(item.history.created_ms),
                modified_timestamp: timestamp(item.history.modified_ms),
                modifications_count: item.modifications.unwrap_or_default(),
                ephemeral: item.is_ephemeral,
                session_id: item.history.session_id,
                client_identity: item.history.client_identity.as_deref(),
                index_key: None,
                shard: item.shard,
            },
            partition_key: item.partition_key.as_ref().map(|key| Field("partition_key", key)),
            no_partition_key: (item.is_placed && item.partition_key.is_none()).then_some(()),
            indexes: indexes
                .map(|it| Entry { name: Field("name", &it.name), key: Field("key", &it.key) })
                .collect(),
            shard_hashes: item.hashes.map(|hashes| [hashes.min, hashes.max]),
            format: VERSION,
        }
    }
}
