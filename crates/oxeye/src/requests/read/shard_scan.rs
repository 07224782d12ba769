//! The rows of one shard, in order, a message at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use oxeye_proto::internal;
use oxeye_proto::method::Method;

use super::entries;
use super::plan::Plan;
use super::reader::Reader;
use crate::cluster::{Cluster, ShardKey};
use crate::requests::request;
use crate::types::{Key, KeyOrder, Record, Result};

/// How many records of an index are fetched at first.
const FIRST_ENTRIES: usize = 8;
/// How much later ones should come to, judged by the largest of the read before.
const BYTES_PER_READ: usize = 2 << 20;

/// What a scan yields: a [`Key`] or a [`Record`].
pub trait Row: FromRecord + Send + Unpin + 'static {}

impl Row for Key {}

impl Row for Record {}

/// It is not exported, so nobody else can implement [`Row`].
pub trait FromRecord: Sized {
    const VALUES: bool;

    fn from_record(record: Record) -> Self;
}

impl FromRecord for Key {
    const VALUES: bool = false;

    fn from_record(record: Record) -> Self {
        record.key
    }
}

impl FromRecord for Record {
    const VALUES: bool = true;

    fn from_record(record: Record) -> Self {
        record
    }
}

pub(super) struct ShardScan<T> {
    reader: Reader,
    selection: Arc<request::Scan>,
    order: KeyOrder,
    /// Index entries whose records are still to be fetched.
    entries: VecDeque<Bytes>,
    entries_per_read: usize,
    /// Each row with the stored key by which it sorts.
    pub(super) rows: VecDeque<(Bytes, T)>,
}

impl<T: Row> ShardScan<T> {
    pub(super) fn new(
        cluster: Arc<Cluster>,
        shard: ShardKey,
        selection: Arc<request::Scan>,
        order: KeyOrder,
    ) -> Self {
        let is_index = selection.index.is_some();
        let method = if T::VALUES && !is_index { Method::RangeScan } else { Method::List };
        let (internal_keys, plan) =
            (selection.internal_keys || is_index, Plan::new(&selection, order));
        let mut reader = Reader::new(cluster, shard, method, internal_keys, plan);
        reader.resumes = !selection.atomic;
        Self {
            reader,
            selection,
            order,
            entries: VecDeque::new(),
            entries_per_read: if T::VALUES { FIRST_ENTRIES } else { entries::PER_READ },
            rows: VecDeque::new(),
        }
    }

    /// Reads on until there are rows. If there are none afterwards, the shard has no more.
    pub(super) async fn fill(&mut self) -> Result<()> {
        while self.rows.is_empty() {
            if !self.entries.is_empty() {
                self.fetch_records().await?;
            } else if !self.read().await? {
                return self.reader.confirm_end().await;
            }
        }
        Ok(())
    }

    /// Fails if the rows that have come were not all.
    pub(super) fn finish(self) -> Result<()> {
        self.reader.omission.map_or(Ok(()), Err)
    }

    async fn read(&mut self) -> Result<bool> {
        let Self { reader, selection, order, entries, rows, .. } = self;
        let shard = reader.shard.id;
        let take = |key: Bytes, response| match &selection.index {
            None if selection.keeps(&key) => {
                let record = Record::from_wire(response, Key::from_wire(&key), shard);
                rows.push_back((key, T::from_record(record)));
            }
            None => {}
            Some(name) => {
                let entry = internal::parse_index_entry(name, &key);
                if entry.is_some_and(|(secondary, _)| selection.keeps_entry(secondary, *order)) {
                    entries.push_back(key);
                }
            }
        };
        reader.read(take).await
    }

    async fn fetch_records(&mut self) -> Result<()> {
        let name = self.selection.index.clone().unwrap_or_default();
        let listed: Vec<_> =
            self.entries.drain(..self.entries.len().min(self.entries_per_read)).collect();
        let Reader { cluster, shard, .. } = &self.reader;
        let records = entries::records(cluster, *shard, &name, &listed, T::VALUES).await?;
        if let Some(largest) = records.iter().flatten().map(|record| record.value.len()).max() {
            self.entries_per_read = (BYTES_PER_READ / largest.max(1)).clamp(1, entries::PER_READ);
        }
        let live = |(entry, record): (_, Option<_>)| Some((entry, T::from_record(record?)));
        self.rows.extend(listed.into_iter().zip(records).filter_map(live));
        Ok(())
    }
}
