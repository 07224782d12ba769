//! Reading a range of keys from layers and tables at once.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::entry::{Entry, Kind, Parts, Probe};
use super::snapshot::Layer;
use super::table::{Extent, Table};

/// A half-open range of stored keys. It is empty if its start is not below its end.
pub(crate) type Span = Range<Vec<u8>>;

type Source<'a> = Box<dyn Iterator<Item = io::Result<Item<'a>>> + 'a>;

/// No stored key starts with three such bytes.
pub(crate) fn everything() -> Span {
    Vec::new()..vec![0xFF; 3]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

/// A stored value, which may not have been read yet.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a>(pub(super) Location<'a>);

#[derive(Clone, Copy)]
pub(super) enum Location<'a> {
    Memory(&'a [u8]),
    Table(&'a Table, Extent),
}

impl<'a> From<&'a [u8]> for Value<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Location::Memory(bytes))
    }
}

impl<'a> Value<'a> {
    pub(crate) fn len(self) -> usize {
        match self.0 {
            Location::Memory(bytes) => bytes.len(),
            Location::Table(_, extent) => extent.length as usize,
        }
    }

    #[inline]
    pub(crate) fn bytes(self) -> io::Result<Cow<'a, [u8]>> {
        match self.0 {
            Location::Memory(bytes) => Ok(bytes.into()),
            Location::Table(table, extent) => table.file.read_extent(extent).map(Cow::Owned),
        }
    }

    /// As much of its start as comes with one read.
    #[inline]
    pub(crate) fn start(self) -> io::Result<Cow<'a, [u8]>> {
        match self.0 {
            Location::Memory(bytes) => Ok(bytes.into()),
            Location::Table(table, extent) => Self(Location::Table(table, extent.start())).bytes(),
        }
    }
}

/// A stored key and its value.
pub(crate) struct Item<'a>(Place<'a>);

enum Place<'a> {
    Layer(&'a Entry),
    Block { table: &'a Table, block: Rc<Vec<u8>>, kind: Kind, key: Range<usize>, end: usize },
}

impl<'a> Item<'a> {
    /// The `entry` that ends at `end` in `block`.
    pub(super) fn in_block(
        table: &'a Table,
        block: Rc<Vec<u8>>,
        entry: Parts<'_>,
        end: usize,
    ) -> Self {
        let value = end - entry.value.len();
        let (kind, key) = (entry.kind, value - entry.key.len()..value);
        Self(Place::Block { table, block, kind, key, end })
    }

    #[inline]
    pub(super) fn parts(&self) -> Parts<'_> {
        match &self.0 {
            Place::Layer(entry) => entry.parts(),
            Place::Block { block, kind, key, end, .. } => {
                Parts { kind: *kind, key: &block[key.clone()], value: &block[key.end..*end] }
            }
        }
    }

    #[inline]
    pub(crate) fn key(&self) -> &[u8] {
        match &self.0 {
            Place::Layer(entry) => entry.key(),
            Place::Block { block, key, .. } => &block[key.clone()],
        }
    }

    pub(crate) fn value(&self) -> Value<'_> {
        match &self.0 {
            Place::Layer(entry) => entry.parts().value.into(),
            Place::Block { table, .. } => table.value(self.parts()),
        }
    }

    pub(super) fn is_deletion(&self) -> bool {
        self.parts().kind == Kind::Deletion
    }
}

/// Merges layers and tables. Of equal keys, the newest counts.
pub(crate) struct Scan<'a> {
    sources: Vec<Source<'a>>,
    /// The next item of each source, with the source's index. The last one comes first.
    heads: Vec<(Item<'a>, usize)>,
    /// The sources whose head has been taken.
    spent: Vec<usize>,
    direction: Direction,
    /// Counts the deletions that were stepped over.
    skipped: Option<&'a AtomicU64>,
}

impl<'a> Scan<'a> {
    /// `layers`, and then `tables`, go from the newest to the oldest.
    pub(super) fn new(
        layers: &[&'a Layer],
        tables: &'a [Arc<Table>],
        span: &Span,
        direction: Direction,
    ) -> Self {
        let mut sources = Vec::new();
        let mut spans = if span.is_empty() { Vec::new() } else { vec![span.clone()] };
        for &layer in layers {
            if !layer.entries.is_empty() {
                let parts = spans.iter().map(|span| {
                    layer.entries.range(Probe::new(&span.start)..Probe::new(&span.end))
                });
                let entries = parts.collect::<Vec<_>>().into_iter().flatten();
                sources.push(source(entries.map(|entry| Ok(Item(Place::Layer(entry)))), direction));
            }
            spans = layer.erased.leaves(spans);
        }
        for table in tables {
            let items = spans.clone().into_iter().flat_map(|span| table.items(span));
            sources.push(source(items, direction));
            spans = table.erased.leaves(spans);
        }
        let spent = (0..sources.len()).collect();
        Self { sources, heads: Vec::new(), spent, direction, skipped: None }
    }

    pub(super) fn counting(self, skipped: Option<&'a AtomicU64>) -> Self {
        Self { skipped, ..self }
    }

    /// The next item, which may be a deletion.
    pub(super) fn next_entry(&mut self) -> io::Result<Option<Item<'a>>> {
        while let Some(index) = self.spent.pop() {
            let Some(item) = self.sources[index].next().transpose()? else { continue };
            let key = item.key();
            let comes_later = |(head, other): &(Item<'_>, usize)| {
                let order = head.key().cmp(key);
                let order = if self.direction == Direction::Up { order } else { order.reverse() };
                order.then(other.cmp(&index)) == Ordering::Greater
            };
            let place = self.heads.iter().rposition(comes_later).map_or(0, |later| later + 1);
            self.heads.insert(place, (item, index));
        }
        let Some((item, index)) = self.heads.pop() else { return Ok(None) };
        self.spent.push(index);
        while let Some((_, index)) = self.heads.pop_if(|(hidden, _)| hidden.key() == item.key()) {
            self.spent.push(index);
        }
        Ok(Some(item))
    }
}

fn source<'a>(
    items: impl DoubleEndedIterator<Item = io::Result<Item<'a>>> + 'a,
    direction: Direction,
) -> Source<'a> {
    match direction {
        Direction::Up => Box::new(items),
        Direction::Down => Box::new(items.rev()),
    }
}

impl<'a> Iterator for Scan<'a> {
    type Item = io::Result<Item<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.next_entry() {
                Ok(Some(item)) if item.is_deletion() => {
                    self.skipped.map(|skipped| skipped.fetch_add(1, Relaxed));
                }
                other => return other.transpose(),
            }
        }
    }
}
