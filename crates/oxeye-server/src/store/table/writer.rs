//! Writing a table. It gets its name only once it is whole and durable.

use std::io;
use std::sync::Arc;

use prost::Message;
use tokio_util::sync::CancellationToken;

use super::frames::{Content, Extent, Frames, PIECE_BYTES};
use super::names::UNFINISHED;
use super::{Index, Table, TableName};
use crate::store::bloom::{BloomFilterBuilder, Fingerprint};
use crate::store::directory::Directory;
use crate::store::entry::{Kind, Parts};
use crate::store::erased::Erased;
use crate::store::file::Files;
use crate::store::scan::{Direction, Location, Scan, Value, everything};
use crate::store::snapshot::Layer;

/// A lookup reads and verifies one block.
const BLOCK_BYTES: usize = 1 << 10;
/// A block is also this many times as long as its last key, which stays in memory.
const KEYS_PER_BLOCK: usize = 32;
/// A longer value is stored apart, so that only those who want it read it.
const LONGEST_IN_BLOCK: usize = 4 << 10;
/// One huge sync at the end would hold up those of the log.
const SYNC_BYTES: u64 = 16 << 20;

/// Writes what `layers` and `tables` hold, from the newest to the oldest. What deletes is left
/// out where it can hide nothing of the tables `below`.
pub(in crate::store) fn write_table(
    directory: &Directory,
    name: TableName,
    (layers, tables): (&[&Layer], &[Arc<Table>]),
    below: &[Arc<Table>],
    stopping: &CancellationToken,
) -> io::Result<Table> {
    let in_layers = layers.iter().map(|layer| layer.entries.len());
    let entries = in_layers.chain(tables.iter().map(|table| table.entries() as usize)).sum();
    let mut writer = TableWriter::new(directory, name, entries)?;
    let mut scan = Scan::new(layers, tables, &everything(), Direction::Up);
    let mut checked = 0;
    while let Some(item) = scan.next_entry()? {
        if !item.is_deletion() {
            writer.push(item.key(), Some(item.value()))?;
        } else if below.iter().any(|table| table.filter.may_hold(Fingerprint::of(item.key()))) {
            writer.push(item.key(), None)?;
        }
        if std::mem::replace(&mut checked, writer.written) != checked && stopping.is_cancelled() {
            return Err(io::Error::other("the server is stopping"));
        }
    }
    let erased = layers.iter().map(|it| &it.erased).chain(tables.iter().map(|it| &it.erased));
    writer.finish(erased.filter(|_| !below.is_empty()).flat_map(Erased::spans).cloned().collect())
}

pub(in crate::store) struct TableWriter<'a> {
    name: TableName,
    file: Frames,
    unfinished: Unfinished<'a>,
    index: Index,
    filter: BloomFilterBuilder,
    block: Vec<u8>,
    /// Where in `block` its last entry starts.
    last_entry: usize,
    /// Frames that go after the `written` bytes.
    buffer: Vec<u8>,
    written: u64,
    synced: u64,
}

/// Removes the file, if it still has this name.
struct Unfinished<'a>(&'a Files, Option<String>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        // What stays is removed by the next start.
        let _ = self.1.as_ref().map(|name| self.0.remove(name));
    }
}

impl<'a> TableWriter<'a> {
    pub(in crate::store) fn new(
        directory: &'a Directory,
        name: TableName,
        most_entries: usize,
    ) -> io::Result<Self> {
        let temporary = format!("{name}{UNFINISHED}");
        let file = directory.files.create(&temporary)?;
        Ok(Self {
            name,
            file: Frames { file, seed: name.seed(directory.identity.salt) },
            unfinished: Unfinished(&directory.files, Some(temporary)),
            index: Index::default(),
            filter: BloomFilterBuilder::new(most_entries),
            block: Vec::new(),
            last_entry: 0,
            buffer: Vec::new(),
            written: 0,
            synced: 0,
        })
    }

    /// Adds a value or a deletion. Keys must rise.
    pub(in crate::store) fn push(
        &mut self,
        key: &[u8],
        value: Option<Value<'_>>,
    ) -> io::Result<()> {
        let pointer;
        let (kind, value) = match value {
            None => (Kind::Deletion, &[][..]),
            Some(Value(Location::Memory(bytes))) if bytes.len() <= LONGEST_IN_BLOCK => {
                (Kind::Put, bytes)
            }
            Some(value) => {
                pointer = self.write_apart(value)?.to_bytes();
                (Kind::Apart, &pointer[..])
            }
        };
        self.last_entry = self.block.len();
        Parts { kind, key, value }.store_in(&mut self.block);
        self.filter.add(Fingerprint::of(key));
        self.index.entries += 1;
        self.index.deletions += u64::from(kind == Kind::Deletion);
        if self.block.len() >= BLOCK_BYTES.max(KEYS_PER_BLOCK * key.len()) {
            self.end_block()?;
        }
        Ok(())
    }

    pub(in crate::store) fn finish(mut self, erased: Erased) -> io::Result<Table> {
        self.end_block()?;
        let filter = std::mem::replace(&mut self.filter, BloomFilterBuilder::new(0)).finish();
        self.index.filter = Arc::unwrap_or_clone(filter.0);
        self.index.erased =
            erased.spans().iter().flat_map(|span| [span.start.clone(), span.end.clone()]).collect();
        let index = self.write_apart(self.index.encode_to_vec()[..].into())?;
        self.write_frame(Content::Piece, &index.to_bytes())?;
        self.flush()?;
        let Self { name, mut file, mut unfinished, index, written, .. } = self;
        file.file.sync()?;
        unfinished.0.rename(&file.file.name, &name.to_string())?;
        (file.file.name, unfinished.1) = (name.to_string(), Some(name.to_string()));
        unfinished.0.sync()?;
        unfinished.1 = None;
        Ok(Table::new(name, file, written, index))
    }

    fn end_block(&mut self) -> io::Result<()> {
        let mut block = std::mem::take(&mut self.block);
        let Some(last) = block.get(self.last_entry..).and_then(|mut it| Parts::take_from(&mut it))
        else {
            return Ok(());
        };
        self.index.add_block(self.offset(), block.len(), last.key);
        self.write_frame(Content::Block, &block)?;
        block.clear();
        self.block = block;
        Ok(())
    }

    fn write_apart(&mut self, value: Value<'_>) -> io::Result<Extent> {
        let extent = Extent { offset: self.offset(), length: value.len() as u64 };
        match value.0 {
            Location::Memory(bytes) => {
                bytes.chunks(PIECE_BYTES).try_for_each(|it| self.write_frame(Content::Piece, it))?
            }
            Location::Table(table, from) => (table.file.pieces(from))
                .try_for_each(|piece| self.write_frame(Content::Piece, piece?.payload()))?,
        }
        Ok(extent)
    }

    fn offset(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    fn write_frame(&mut self, content: Content, payload: &[u8]) -> io::Result<()> {
        self.buffer.extend_from_slice(&self.file.header(self.offset(), content, payload));
        self.buffer.extend_from_slice(payload);
        if self.buffer.len() >= PIECE_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.file.write(self.written, &self.buffer)?;
        self.written = self.offset();
        self.buffer.clear();
        if self.written - self.synced >= SYNC_BYTES {
            self.file.file.sync()?;
            self.synced = self.written;
        }
        Ok(())
    }
}
