//! The state file: what a copy has written to its target, so that it deletes nothing else.
//!
//! Format 1 is a redb database. The table `about` has the version and the job. The table `copies`
//! has, for each key, a protobuf message [`Copies`].

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};

use crate::transfer::item::Hashes;
use crate::transfer::staging::CACHE_BYTES;

const VERSION: &str = "1";
const ABOUT: TableDefinition<&str, &str> = TableDefinition::new("about");
const COPIES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("copies");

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
    /// A digest of its value and modification count, and then that of the copy before, if any.
    #[prost(fixed64, repeated, tag = 4)]
    pub(super) contents: Vec<u64>,
    /// The version id of the record that it overwrites. While that is there, it is not written.
    #[prost(int64, optional, tag = 5)]
    pub(super) replaces: Option<i64>,
}

/// One key can be on several shards.
#[derive(Clone, PartialEq, Message)]
struct Copies {
    #[prost(message, repeated, tag = 1)]
    all: Vec<Copied>,
}

pub(super) struct Ledger(Database);

/// The ledger at one moment.
pub(super) struct View(ReadOnlyTable<&'static [u8], &'static [u8]>);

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
        transaction.commit()?;
        Ok(Self(database))
    }

    pub(super) fn view(&self) -> Result<View> {
        Ok(View(self.0.begin_read()?.open_table(COPIES)?))
    }

    /// Replaces the copies of these keys, durably.
    pub(super) fn set(&self, changes: Vec<(&Bytes, Vec<Copied>)>) -> Result<()> {
        let write = || -> Result<()> {
            let transaction = self.0.begin_write()?;
            let mut table = transaction.open_table(COPIES)?;
            for (key, all) in &changes {
                match all.is_empty() {
                    true => table.remove(&key[..])?,
                    false => {
                        table.insert(&key[..], &*Copies { all: all.clone() }.encode_to_vec())?
                    }
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        };
        if changes.is_empty() { Ok(()) } else { write().context("cannot write the state file") }
    }
}

impl View {
    pub(super) fn get(&self, key: &[u8]) -> Result<Vec<Copied>> {
        self.0.get(key)?.map_or(Ok(Vec::new()), |stored| Ok(Copies::decode(stored.value())?.all))
    }

    pub(super) fn keys(&self) -> Result<impl Iterator<Item = Result<Bytes>>> {
        Ok(self.0.iter()?.map(|row| Ok(Bytes::copy_from_slice(row?.0.value()))))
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
        let stored = b"\x0a\x23\x08\x01\x12\x0a\x0d\x02\0\0\0\x15\x03\0\0\0\
            \x19\x04\0\0\0\0\0\0\0\x22\x08\x05\0\0\0\0\0\0\0\x28\x06";
        let copies = TableDefinition::<&[u8], &[u8]>::new("copies");
        transaction.open_table(copies).unwrap().insert(&b"/k"[..], &stored[..]).unwrap();
        transaction.commit().unwrap();

        let hashes = Hashes { min: 2, max: 3 };
        let copy =
            Copied { source_shard: 1, hashes, hidden: 4, contents: vec![5], replaces: Some(6) };
        let ledger = Ledger::open(file.path(), "a to b").unwrap();
        assert_eq!(ledger.view().unwrap().get(b"/k").unwrap(), [copy]);
    }
}
