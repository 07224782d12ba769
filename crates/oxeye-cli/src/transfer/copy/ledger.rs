//! The state file: what a copy has written to its target, so that it deletes nothing else.
//!
//! Format 1 is a redb database. The table `about` has the version and the job. The table `copies`
//! has, for each key, a protobuf message [`Copies`]. The tables `deleted` and `deleted-earlier` have,
//! for the XXH3-128 of a key whose copy was deleted, when that copy was written.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;
use redb::{
    Database, ReadOnlyTable, ReadableDatabase, ReadableTable, ReadableTableMetadata,
    TableDefinition,
};
use xxhash_rust::xxh3::xxh3_128;

use crate::transfer::item::Hashes;
use crate::transfer::staging::CACHE_BYTES;

const VERSION: &str = "1";
const ABOUT: TableDefinition<&str, &str> = TableDefinition::new("about");
const COPIES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("copies");

const DELETED: [TableDefinition<u128, u64>; 2] =
    [TableDefinition::new("deleted"), TableDefinition::new("deleted-earlier")];
/// So many deletes are remembered at least, and twice as many at most.
const DELETES: u64 = 1_000_000;

/// A record on the target. It is noted before it is written, so a kill loses none.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Copied {
    /// The source's shard that has the original.
    #[prost(int64, tag = 1)]
    pub(super) source_shard: i64,
    /// Where it is on the target.
    #[prost(message, required, tag = 2)]
    pub(super) hashes: Hashes,
    /// A digest of its partition key and index entries, which a get does not show.
    #[prost(fixed64, tag = 3)]
    pub(super) hidden: u64,
    /// A digest of its value and modification count.
    #[prost(fixed64, tag = 4)]
    pub(super) content: u64,
    /// The target's timestamp of the last write that it has confirmed, or 0.
    #[prost(uint64, tag = 5)]
    pub(super) written_ms: u64,
    /// Whether a later write may be on its way. The digests are then that one's.
    #[prost(bool, tag = 6)]
    pub(super) is_pending: bool,
    /// The original's version id.
    #[prost(int64, tag = 7)]
    pub(super) source_version: i64,
}

/// One key can be on several shards.
#[derive(Clone, PartialEq, Message)]
struct Copies {
    #[prost(message, repeated, tag = 1)]
    all: Vec<Copied>,
}

pub(super) struct Ledger(Database);

/// The ledger at one moment.
pub(super) struct View {
    copies: ReadOnlyTable<&'static [u8], &'static [u8]>,
    deleted: [ReadOnlyTable<u128, u64>; 2],
}

impl Ledger {
    /// Opens or creates the file, and locks it. `job` says what is copied where.
    pub(super) fn open(path: &Path, job: &str) -> Result<Self> {
        let database = match Database::builder().set_cache_size(CACHE_BYTES).create(path) {
            Err(redb::DatabaseError::DatabaseAlreadyOpen) => {
                anyhow::bail!("another copy has it open")
            }
            database => database?,
        };
        let transaction = database.begin_write()?;
        let mut about = transaction.open_table(ABOUT)?;
        for (name, ours) in [("format", VERSION), ("job", job)] {
            let stored = about.insert(name, ours)?;
            let stored = stored.as_ref().map_or(ours, |stored| stored.value());
            ensure!(stored == ours, "its {name} is {stored}, not {ours}");
        }
        drop((about, transaction.open_table(COPIES)?));
        DELETED.into_iter().try_for_each(|table| transaction.open_table(table).map(drop))?;
        transaction.commit()?;
        Ok(Self(database))
    }

    pub(super) fn view(&self) -> Result<View> {
        let tables = self.0.begin_read()?;
        let deleted = [tables.open_table(DELETED[0])?, tables.open_table(DELETED[1])?];
        Ok(View { copies: tables.open_table(COPIES)?, deleted })
    }

    /// Replaces the copies of some keys, and notes when those that are `deleted` were written.
    pub(super) fn set<'a>(
        &self,
        changes: impl IntoIterator<Item = (&'a Bytes, Vec<Copied>)>,
        deleted: &[(&Bytes, u64)],
    ) -> Result<()> {
        let mut changes = changes.into_iter().peekable();
        if changes.peek().is_none() {
            return Ok(());
        }
        let write = || -> Result<()> {
            let transaction = self.0.begin_write()?;
            if transaction.open_table(DELETED[0])?.len()? >= DELETES {
                transaction.delete_table(DELETED[1])?;
                transaction.rename_table(DELETED[0], DELETED[1])?;
            }
            let (mut copies, mut gone) =
                (transaction.open_table(COPIES)?, transaction.open_table(DELETED[0])?);
            for (key, all) in changes {
                match all.is_empty() {
                    true => copies.remove(&key[..])?,
                    false => copies.insert(&key[..], &*Copies { all }.encode_to_vec())?,
                };
            }
            deleted
                .iter()
                .try_for_each(|(key, written)| gone.insert(xxh3_128(key), written).map(drop))?;
            drop((copies, gone));
            Ok(transaction.commit()?)
        };
        write().context("cannot write the state file")
    }
}

impl View {
    pub(super) fn get(&self, key: &[u8]) -> Result<Vec<Copied>> {
        self.copies
            .get(key)?
            .map_or(Ok(Vec::new()), |stored| Ok(Copies::decode(stored.value())?.all))
    }

    pub(super) fn keys(&self) -> Result<impl Iterator<Item = Result<Bytes>>> {
        Ok(self.copies.iter()?.map(|row| Ok(Bytes::copy_from_slice(row?.0.value()))))
    }

    /// When the last copy of `key` that has been deleted was written.
    pub(super) fn deleted(&self, key: &[u8]) -> Result<Option<u64>> {
        let [later, earlier] = self.deleted.each_ref().map(|table| table.get(xxh3_128(key)));
        Ok(later?.or(earlier?).map(|written| written.value()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// State files must be read for ever, so these names and bytes never change.
    #[test]
    fn format_1_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let transaction = Database::create(file.path()).unwrap().begin_write().unwrap();
        let about = TableDefinition::<&str, &str>::new("about");
        for (name, text) in [("format", "1"), ("job", "a to b")] {
            transaction.open_table(about).unwrap().insert(name, text).unwrap();
        }
        let stored = b"\x0a\x26\x08\x01\x12\x0a\x0d\x02\0\0\0\x15\x03\0\0\0\
            \x19\x04\0\0\0\0\0\0\0\x21\x05\0\0\0\0\0\0\0\x28\x06\x30\x01\x38\x07";
        let copies = TableDefinition::<&[u8], &[u8]>::new("copies");
        transaction.open_table(copies).unwrap().insert(&b"/k"[..], &stored[..]).unwrap();
        transaction.commit().unwrap();

        let hashes = Hashes { min: 2, max: 3 };
        let copy = Copied {
            source_shard: 1,
            hashes,
            hidden: 4,
            content: 5,
            written_ms: 6,
            is_pending: true,
            source_version: 7,
        };
        let ledger = Ledger::open(file.path(), "a to b").unwrap();
        assert_eq!(ledger.view().unwrap().get(b"/k").unwrap(), [copy]);
    }
}
