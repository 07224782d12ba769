//! Reading a directory of format 1, and turning it into one of the current format.
//!
//! Format 1 has the same keys and values, but no catalog. Its one table is a redb file. Its log's
//! records bear the number of a generation: one file holds the generation after the table's, and
//! the other may hold the next. Their checksums are seeded with the first word alone.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::{fmt, io};

use redb::{BackendError, Database, ReadableDatabase, ReadableTable, ReadableTableMetadata};
use redb::{StorageBackend, TableDefinition};

use super::damage::damaged;
use super::directory::{Directory, FORMAT, Identity};
use super::entry::Entry;
use super::file::{DataFile, Files};
use super::log::{self, LOGS};
use super::progress::Progress;
use super::table::{Listing, TableName, TableWriter};
use crate::lock;
use crate::store::catalog::Catalog;

const TABLE: &str = "table.redb";
/// What a migration leaves to be removed.
pub(super) const OLD_FILES: [&str; 2] = [TABLE, "table.redb.new"];
const DATA: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("data");
/// One row: the last generation of the log that is in [`DATA`].
const GENERATION: TableDefinition<'_, (), u64> = TableDefinition::new("generation");

/// No old file changes before the last write, so the directory is whole in one format or the other
/// wherever this is cut short. The new salt makes the old logs empty ones.
pub(super) fn migrate(directory: &mut Directory, catalog: &Catalog) -> io::Result<()> {
    tracing::info!("migrating {} from format 1", directory.files.path.display());
    let old = Contents::open(&directory.files, directory.identity.salt)?;
    directory.identity = Identity::new(directory.identity.order);
    let mut table = TableWriter::new(directory, TableName::COPY, old.most_entries + 1)?;
    table.push(Catalog::KEY, Some(catalog.to_bytes()[..].into()))?;
    old.for_each(|key, value| table.push(key, Some(value.into())))?;
    table.finish(Default::default())?;
    directory.seal(TableName::COPY.last)
}

pub(super) struct Contents {
    table: Option<Database>,
    changes: BTreeSet<Entry>,
    most_entries: usize,
}

impl Contents {
    /// Verifies all of it, and changes nothing.
    pub(super) fn open(files: &Files, salt: u64) -> io::Result<Self> {
        // A migration that was cut short leaves no later transaction than its own.
        let in_log = Progress::read(files).map_or(0, |(number, _)| number);
        if in_log.max(Listing::of(files)?.last()) > TableName::COPY.last {
            return Err(damaged(format_args!("{FORMAT} is older than the other files")));
        }
        let (mut table, mut generation, mut rows) = (None, 0, 0);
        if files.path.join(TABLE).try_exists()? {
            let file = Overlay::new(files.open_to_read(TABLE)?)?;
            let opened = catch_unwind(AssertUnwindSafe(|| open_table(file)));
            let opened = opened.map_err(|_| unreadable("redb cannot parse it"))?;
            let database;
            (database, generation, rows) = opened.map_err(unreadable)?;
            table = Some(database);
        }
        let (older, newer) =
            (replay(files, salt, generation + 1)?, replay(files, salt, generation + 2)?);
        if older.is_empty() && !newer.is_empty() {
            return Err(damaged("a generation of the log is missing"));
        }
        let mut changes = BTreeSet::new();
        older.into_iter().chain(newer).for_each(|entry| drop(changes.replace(entry)));
        Ok(Self { table, most_entries: rows as usize + changes.len(), changes })
    }

    /// Visits the keys in order.
    fn for_each(self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut changes = self.changes.iter().peekable();
        if let Some(table) = &self.table {
            let rows =
                table.begin_read().map_err(unreadable)?.open_table(DATA).map_err(unreadable)?;
            for row in rows.iter().map_err(unreadable)? {
                let ((key, value), mut is_changed) = (row.map_err(unreadable)?, false);
                while let Some(change) = changes.next_if(|change| change.key() <= key.value()) {
                    change.value().map(|value| visit(change.key(), value)).transpose()?;
                    is_changed = change.key() == key.value();
                }
                if !is_changed {
                    visit(key.value(), value.value())?;
                }
            }
        }
        changes.try_for_each(|it| it.value().map_or(Ok(()), |value| visit(it.key(), value)))
    }
}

/// The database, its generation and its number of rows.
fn open_table(file: Overlay) -> Result<(Database, u64, u64), redb::Error> {
    let mut builder = Database::builder();
    builder.set_cache_size(16 << 20).set_check_integrity_on_open(true);
    let database = builder.create_with_backend(file)?;
    let transaction = database.begin_read()?;
    let generation = transaction.open_table(GENERATION)?.get(())?.map_or(0, |row| row.value());
    let rows = transaction.open_table(DATA)?.len()?;
    Ok((database, generation, rows))
}

fn unreadable(reason: impl fmt::Display) -> io::Error {
    damaged(format_args!("{TABLE}: {reason}"))
}

fn replay(files: &Files, salt: u64, generation: u64) -> io::Result<Vec<Entry>> {
    let name = LOGS[generation as usize % 2];
    let bytes = files.open_to_read(name)?.read_all()?;
    let (mut entries, mut next) = (Vec::new(), 0);
    let is_current = |mark: u64| (generation..1 << 56).contains(&mark.wrapping_sub(salt));
    for (mark, payload, end) in log::payloads(&bytes, 0, is_current) {
        if mark != salt.wrapping_add(generation) {
            return Err(damaged(format_args!("{TABLE} is missing, or older than {name}")));
        }
        if end - next != 24 + payload.len().next_multiple_of(8) {
            return Err(damaged(format_args!("{name} has a bad record at byte {next}")));
        }
        entries.extend(log::entries(payload));
        next = end;
    }
    Ok(entries)
}

/// A file with redb's changes to it in memory, since redb writes also when it only reads.
struct Overlay {
    file: DataFile,
    state: Mutex<Changes>,
}

struct Changes {
    length: u64,
    /// How much of the file still shows.
    shown: u64,
    pages: BTreeMap<u64, Vec<u8>>,
}

const PAGE: u64 = 4096;

impl Overlay {
    fn new(file: DataFile) -> io::Result<Self> {
        let length = file.len()?;
        Ok(Self {
            file,
            state: Mutex::new(Changes { length, shown: length, pages: BTreeMap::new() }),
        })
    }

    fn page(&self, changes: &Changes, number: u64) -> io::Result<Vec<u8>> {
        if let Some(page) = changes.pages.get(&number) {
            return Ok(page.clone());
        }
        let stored = changes.shown.saturating_sub(number * PAGE).min(PAGE);
        let mut page = self.file.read(number * PAGE, stored as usize)?;
        page.resize(PAGE as usize, 0);
        Ok(page)
    }
}

/// For each page that `length` bytes at `offset` touch: its number, their part of it, and where in
/// them that part starts.
fn pages(offset: u64, length: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>, usize)> {
    let end = offset + length as u64;
    (offset / PAGE..end.div_ceil(PAGE)).map(move |number| {
        let (start, first) = (number * PAGE, offset.max(number * PAGE));
        let part = (first - start) as usize..(end - start).min(PAGE) as usize;
        (number, part, (first - offset) as usize)
    })
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(lock(&self.state).length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = lock(&self.state);
        if offset.saturating_add(out.len() as u64) > changes.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        for (number, part, at) in pages(offset, out.len()) {
            out[at..][..part.len()].copy_from_slice(&self.page(&changes, number)?[part]);
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut changes = lock(&self.state);
        (changes.length, changes.shown) = (length, changes.shown.min(length));
        changes.pages.split_off(&length.div_ceil(PAGE));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut changes = lock(&self.state);
        for (number, part, at) in pages(offset, data.len()) {
            let mut page = self.page(&changes, number)?;
            page[part.clone()].copy_from_slice(&data[at..][..part.len()]);
            changes.pages.insert(number, page);
        }
        Ok(())
    }
}

impl fmt::Debug for Overlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(TABLE)
    }
}
