//! One shard of Oxia at one moment, with its index entries.
//!
//! One call is one snapshot. But a call for records and entries together would pass over the stored
//! notifications, and v0.17.1 sends those from memory that it has freed, which can crash it. So the
//! entries are scanned just before the records and just after. Where the two differ, the record's
//! version says which belongs to it.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use oxeye::{Client, Error, ErrorKind, Key, KeyOrder, Record, Result, Rows, Version};

const LAST_VERSION_ID: &str = "__oxia/last-version-id";

pub(super) struct Moment {
    records: Rows<Record>,
    entries: Option<EntryScans>,
}

/// The scans around that of the records, in the order in which they were opened.
struct EntryScans {
    order: KeyOrder,
    /// The shard's, before any of them.
    last_version_id: i64,
    earlier: (Rows<Record>, Option<Record>),
    later: (Rows<Record>, Option<Record>),
    /// It is read only if some entries are `unconfirmed`.
    later_records: Rows<Record>,
    /// The records that may have been written after the earlier entries were read.
    recent: BTreeMap<Key, Version>,
    /// Those of them whose entries have changed. They get the later ones.
    unconfirmed: BTreeSet<Key>,
}

impl Moment {
    pub(super) async fn open(
        client: &Client,
        shard: i64,
        start: &Key,
        with_indexes: bool,
    ) -> Result<Self> {
        let scan = || client.range_scan().shard(shard).atomic();
        if !with_indexes {
            return Ok(Self { records: scan().range(start, "").await?, entries: None });
        }
        let order = client.key_order().await?;
        // Under the hierarchical order, entries have more slashes than notifications, and come after.
        let (first, end) = match order {
            KeyOrder::Natural => ("__oxia/idx/", "__oxia/idx0"),
            _ => ("__oxia/idx/\0/", ""),
        };
        let entries = async || {
            let mut rows = scan().include_internal_keys().range(first, end).await?;
            rows.try_next().await.map(|next| (rows, next))
        };
        let last = client.get(LAST_VERSION_ID).shard(shard).await?;
        let last_version_id = last.and_then(|it| it.value.as_str()?.parse().ok()).unwrap_or(-1);
        let (earlier, records) = (entries().await?, scan().range(start, "").await?);
        let (later, later_records) = (entries().await?, scan().range(start, "").await?);
        let (recent, unconfirmed) = Default::default();
        let entries = EntryScans {
            order,
            last_version_id,
            earlier,
            later,
            later_records,
            recent,
            unconfirmed,
        };
        Ok(Self { records, entries: Some(entries) })
    }

    pub(super) async fn next_record(&mut self) -> Result<Option<Record>> {
        let record = self.records.try_next().await?;
        if let Some((entries, record)) = self.entries.as_mut().zip(record.as_ref())
            && record.version.id > entries.last_version_id
            && !record.version.is_ephemeral()
        {
            entries.recent.insert(record.key.clone(), record.version.clone());
        }
        Ok(record)
    }

    /// The next entry, after the last record. `parse` gives its record's key, if that is wanted.
    pub(super) async fn next_entry<T>(
        &mut self,
        parse: impl Fn(&Record) -> Option<(Bytes, T)>,
    ) -> Result<Option<(Bytes, T)>> {
        let Some(EntryScans { order, earlier, later, recent, unconfirmed, .. }) = &mut self.entries
        else {
            return Ok(None);
        };
        loop {
            let (first, row) = match (&earlier.1, &later.1) {
                (None, None) => return Ok(None),
                (Some(a), Some(b)) if a.key == b.key => (Ordering::Equal, a),
                (Some(a), Some(b)) if order.compare(&a.key, &b.key).is_lt() => (Ordering::Less, a),
                (Some(a), None) => (Ordering::Less, a),
                (_, Some(b)) => (Ordering::Greater, b),
            };
            let entry = parse(row);
            if first.is_le() {
                earlier.1 = earlier.0.try_next().await?;
            }
            if first.is_ge() {
                later.1 = later.0.try_next().await?;
            }
            let Some(entry) = entry else { continue };
            let is_recent = recent.contains_key(&*entry.0);
            if is_recent && first.is_ne() {
                unconfirmed.insert(entry.0.clone().into());
            }
            if first.is_eq() || first.is_gt() == is_recent {
                return Ok(Some(entry));
            }
        }
    }

    /// Fails if a record got later entries although it was written again before those were read.
    pub(super) async fn confirm(self) -> Result<()> {
        let Some(EntryScans { mut later_records, recent, mut unconfirmed, .. }) = self.entries
        else {
            return Ok(());
        };
        while !unconfirmed.is_empty() {
            let why = "a record's index entries changed while the shard's snapshot was taken";
            let record = later_records.try_next().await?;
            let Record { key, version, .. } =
                record.ok_or(Error::new(ErrorKind::Unavailable, why))?;
            if recent.get(&key) == Some(&version) {
                unconfirmed.remove(&key);
            }
        }
        Ok(())
    }
}
