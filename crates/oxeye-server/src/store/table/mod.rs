//! A sorted file of entries, which never changes.
//!
//! It is a series of [frames]: blocks of entries, each after the large values that it points to;
//! then the [`Index`]; then a footer that says where the index is.

mod frames;
mod names;
mod rescue;
mod writer;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use prost::Message;

pub(super) use self::frames::Extent;
use self::frames::{Content, Frame, Frames, HEADER};
pub(super) use self::names::{Listing, TableName};
pub(super) use self::writer::{TableWriter, write_table};
use super::bloom::BloomFilter;
use super::damage::damaged;
use super::entry::{Kind, Parts};
use super::erased::Erased;
use super::file::Files;
use super::scan::{Item, Location, Span, Value};

const FOOTER: u64 = (HEADER + Extent::BYTES) as u64;

/// What is kept in memory of a table.
#[derive(Clone, PartialEq, Message)]
struct Index {
    /// The last key of each block, one after the other, and where each ends.
    #[prost(bytes = "vec", tag = 1)]
    keys: Vec<u8>,
    #[prost(uint64, repeated, tag = 2)]
    key_ends: Vec<u64>,
    /// Where each block's frame is, and the length of its payload.
    #[prost(uint64, repeated, tag = 3)]
    offsets: Vec<u64>,
    #[prost(uint32, repeated, tag = 4)]
    lengths: Vec<u32>,
    #[prost(fixed64, repeated, tag = 5)]
    filter: Vec<u64>,
    /// The start and the end of each erased span.
    #[prost(bytes = "vec", repeated, tag = 6)]
    erased: Vec<Vec<u8>>,
    #[prost(uint64, tag = 7)]
    entries: u64,
    #[prost(uint64, tag = 8)]
    deletions: u64,
}

impl Index {
    fn add_block(&mut self, offset: u64, length: usize, last_key: &[u8]) {
        self.keys.extend_from_slice(last_key);
        self.key_ends.push(self.keys.len() as u64);
        self.offsets.push(offset);
        self.lengths.push(length as u32);
    }

    /// The first block whose last key is not below `key`, or the number of blocks.
    fn find(&self, key: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.key_ends.len());
        while low < high {
            let middle = low.midpoint(high);
            let start = middle.checked_sub(1).map_or(0, |before| self.key_ends[before]);
            if &self.keys[start as usize..self.key_ends[middle] as usize] < key {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }
}

pub(super) struct Table {
    pub(super) name: TableName,
    pub(super) file: Frames,
    /// The file's length.
    pub(super) bytes: u64,
    pub(super) filter: BloomFilter,
    pub(super) erased: Erased,
    index: Index,
}

pub(super) struct Block(Frame);

impl Block {
    pub(super) fn entries(&self) -> impl Iterator<Item = Parts<'_>> {
        let mut rest = self.0.payload();
        std::iter::from_fn(move || Parts::take_from(&mut rest))
    }
}

impl Table {
    pub(super) fn open(files: &Files, salt: u64, name: TableName) -> io::Result<Self> {
        let file = Frames { file: files.open_to_read(&name.to_string())?, seed: name.seed(salt) };
        let bytes = file.file.len()?;
        let index = read_index(&file, bytes)?;
        Ok(Self::new(name, file, bytes, index))
    }

    fn new(name: TableName, file: Frames, bytes: u64, mut index: Index) -> Self {
        let filter = BloomFilter(Arc::new(std::mem::take(&mut index.filter)));
        let bounds = std::mem::take(&mut index.erased);
        let erased = bounds.as_chunks().0.iter().map(|[start, end]| start.clone()..end.clone());
        Self { name, file, bytes, filter, erased: erased.collect(), index }
    }

    pub(super) fn entries(&self) -> u64 {
        self.index.entries
    }

    pub(super) fn deletions(&self) -> u64 {
        self.index.deletions
    }

    fn block(&self, number: usize) -> io::Result<Block> {
        let (offset, length) = (self.index.offsets[number], self.index.lengths[number]);
        self.file.read(offset, Content::Block, length as usize).map(Block)
    }

    /// The only block that can hold `key`.
    pub(super) fn block_with(&self, key: &[u8]) -> io::Result<Option<Block>> {
        let number = self.index.find(key);
        (number < self.index.offsets.len()).then(|| self.block(number)).transpose()
    }

    /// The block that lies at `offset` or whose large values do.
    pub(super) fn block_near(&self, offset: u64) -> io::Result<Option<Block>> {
        let offsets = &self.index.offsets;
        let mut number = offsets.partition_point(|&start| start <= offset);
        if number > 0
            && (number == offsets.len()
                || offset - offsets[number - 1] < u64::from(self.index.lengths[number - 1]))
        {
            number -= 1;
        }
        (number < offsets.len()).then(|| self.block(number)).transpose()
    }

    /// The value of one of this table's entries.
    pub(super) fn value<'a>(&'a self, entry: Parts<'a>) -> Value<'a> {
        match entry.kind {
            Kind::Apart => Value(Location::Table(self, Extent::from_bytes(entry.value))),
            _ => entry.value.into(),
        }
    }

    /// The entries in `span`, deletions included. Blocks are read as they are reached.
    pub(super) fn items(
        &self,
        span: Span,
    ) -> impl DoubleEndedIterator<Item = io::Result<Item<'_>>> {
        let (first, last) = (self.index.find(&span.start), self.index.find(&span.end));
        (first..self.index.offsets.len().min(last + 1)).flat_map(move |number| {
            let block = match self.block(number) {
                Ok(Block(Frame(block))) => Rc::new(block),
                Err(error) => return vec![Err(error)],
            };
            let (mut items, mut rest) = (Vec::with_capacity(16), &block[HEADER..]);
            loop {
                let Some(entry) = Parts::take_from(&mut rest) else { return items };
                if number == last && entry.key >= &span.end[..] {
                    return items;
                }
                if number > first || entry.key >= &span.start[..] {
                    items.push(Ok(Item::in_block(
                        self,
                        block.clone(),
                        entry,
                        block.len() - rest.len(),
                    )));
                }
            }
        })
    }

    /// Verifies every block and value, unless `goes_on` says to stop.
    pub(super) fn verify(&self, goes_on: impl Fn() -> bool) -> io::Result<()> {
        for number in (0..self.index.offsets.len()).take_while(|_| goes_on()) {
            for entry in self.block(number)?.entries().filter(|entry| entry.kind == Kind::Apart) {
                self.file
                    .pieces(Extent::from_bytes(entry.value))
                    .try_for_each(|it| it.map(drop))?;
            }
        }
        Ok(())
    }
}

/// Where the index is, by the footer of a file of `bytes`.
fn read_footer(file: &Frames, bytes: u64) -> io::Result<Extent> {
    let footer = file.read(bytes.saturating_sub(FOOTER), Content::Piece, Extent::BYTES);
    Ok(Extent::from_bytes(footer?.payload()))
}

fn read_index(file: &Frames, bytes: u64) -> io::Result<Index> {
    let extent = read_footer(file, bytes)?;
    // A file can be cut where a value's last piece of the footer's size ends.
    let pieces = extent.length.div_ceil(frames::PIECE_BYTES as u64);
    let end = [extent.length, pieces * HEADER as u64, FOOTER];
    if end.into_iter().try_fold(extent.offset, u64::checked_add) != Some(bytes) {
        return Err(damaged(format_args!("{} is cut short", file.file.name)));
    }
    Index::decode(&file.read_extent(extent)?[..]).map_err(|_| file.bad_at(extent.offset))
}
