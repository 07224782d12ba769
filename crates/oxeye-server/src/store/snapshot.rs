//! Reading one state of the store, and making the next.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use imbl::OrdSet;

use super::bloom::{Fingerprint, GrowingFilter};
use super::entry::{Entry, Kind, Parts, Probe};
use super::erased::Erased;
use super::rows::RowCache;
use super::scan::{Direction, Location, Scan, Span, Value};
use super::table::Table;

/// About the memory of a change with a short key and next to no value.
const SMALL_ENTRY_BYTES: usize = 112;

/// Changes in memory.
#[derive(Clone, Default)]
pub(super) struct Layer {
    pub(super) entries: OrdSet<Entry>,
    pub(super) erased: Erased,
    /// The lowest layer of a store in memory needs none.
    keys: Option<GrowingFilter>,
}

impl Layer {
    /// One for about this much memory of changes, above tables.
    pub(super) fn for_bytes(bytes: usize) -> Self {
        Self { keys: Some(GrowingFilter::new(bytes / SMALL_ENTRY_BYTES)), ..Self::default() }
    }

    /// The value of `key`, or none, if this layer decides it.
    fn find(&self, key: &[u8], print: Fingerprint) -> Option<Option<&[u8]>> {
        let may_hold = self.keys.as_ref().is_none_or(|keys| keys.may_hold(print));
        match may_hold.then(|| self.entries.get(&Probe::new(key))).flatten() {
            Some(entry) => Some(entry.value()),
            None => self.erased.covers(key).then_some(None),
        }
    }
}

/// The tables of a snapshot.
#[derive(Clone)]
pub(super) struct Tables {
    /// From the newest to the oldest.
    pub(super) all: Arc<[Arc<Table>]>,
    pub(super) cache: Arc<RowCache>,
    pub(super) edition: u64,
    /// How many deletions scans have stepped over.
    pub(super) skipped: Arc<AtomicU64>,
}

impl Tables {
    pub(super) fn new(all: Vec<Arc<Table>>, cache_bytes: usize) -> Self {
        let cache = Arc::new(RowCache::new(cache_bytes));
        Self { all: all.into(), edition: cache.edition(), cache, skipped: Arc::default() }
    }
}

/// One state of the store. It never changes, and a clone costs next to nothing.
///
/// A key is looked up in the fields' order. In memory, `recent` holds everything.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    /// Changes since the last checkpoint began.
    pub(super) recent: Layer,
    /// About how much memory they take.
    pub(super) recent_bytes: usize,
    /// Changes that a checkpoint is writing to a table.
    pub(super) moving: Option<Arc<Layer>>,
    pub(super) moving_bytes: usize,
    pub(super) tables: Option<Arc<Tables>>,
}

impl Snapshot {
    /// One that is only read for a while, and needs no cache.
    pub(super) fn of_tables(tables: Vec<Arc<Table>>) -> Self {
        Self { tables: Some(Arc::new(Tables::new(tables, 1))), ..Self::default() }
    }

    /// Whether reading can block on a file.
    pub(crate) fn has_table(&self) -> bool {
        !self.tables().is_empty()
    }

    /// A number that is the same for all states between the starts of two checkpoints.
    pub(crate) fn generation(&self) -> u64 {
        self.tables.as_ref().map_or(0, |tables| tables.edition)
    }

    /// About how much memory its changes take.
    pub(crate) fn changed_bytes(&self) -> usize {
        self.recent_bytes + self.moving.as_ref().map_or(0, |_| self.moving_bytes)
    }

    pub(super) fn tables(&self) -> &[Arc<Table>] {
        self.tables.as_ref().map_or(&[], |tables| &tables.all)
    }

    /// From the newest to the oldest.
    pub(super) fn layers(&self) -> Vec<&Layer> {
        [&self.recent].into_iter().chain(self.moving.as_deref()).collect()
    }

    /// This state with its recent changes handed to a checkpoint. None may be moving yet. From
    /// here on, this state itself reads past the row cache.
    pub(super) fn rotated(&self) -> Self {
        let tables = (self.tables.as_deref())
            .map(|old| Arc::new(Tables { edition: old.cache.next_edition(), ..old.clone() }));
        let keys = self.recent.keys.as_ref().map(GrowingFilter::renewed);
        let (recent, moving) = (Layer { keys, ..Layer::default() }, Arc::new(self.recent.clone()));
        let (moving, moving_bytes) = (Some(moving), self.recent_bytes);
        Self { recent, recent_bytes: 0, moving, moving_bytes, tables }
    }

    /// What deletes is kept only if there may be something below it to hide.
    pub(super) fn apply(&mut self, entry: Entry) {
        let is_lowest = self.moving.is_none() && !self.has_table();
        let Parts { kind, key, value } = entry.parts();
        let old = match kind {
            Kind::Erasure => {
                let before = self.recent.entries.clone();
                for old in before.range(Probe::new(key)..Probe::new(value)) {
                    self.recent.entries.remove(old);
                    self.recent_bytes -= old.memory();
                }
                if !is_lowest {
                    self.recent.erased.add(key.to_vec()..value.to_vec());
                }
                None
            }
            Kind::Deletion if is_lowest => self.recent.entries.remove(&entry),
            _ => {
                self.recent.keys.iter().for_each(|keys| keys.add(Fingerprint::of(key)));
                self.recent_bytes += entry.memory();
                self.recent.entries.insert(entry)
            }
        };
        self.recent_bytes -= old.map_or(0, |old| old.memory());
    }

    /// What `read` makes of the value of `key`.
    pub(crate) fn get<T>(
        &self,
        key: &[u8],
        read: impl FnOnce(Value<'_>) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        if let Some(found) = self.find_in_layers(key) {
            return found.map(|value| read(value.into())).transpose();
        }
        let Some(tables) = &self.tables else { return Ok(None) };
        let mut read = Some(read);
        let mut read = |value: Value<'_>| read.take().expect("it is called once")(value);
        if let Ok(hit) = tables.cache.get(tables.edition, key, |value| read(value.into())) {
            return hit.map(Some);
        }
        let found = find_in_tables(&tables.all, key, |value| {
            if let Some(Value(Location::Memory(bytes))) = value {
                tables.cache.offer(tables.edition, key, bytes);
            }
            value.map(read).transpose()
        });
        Ok(found?.flatten())
    }

    /// The value of `key`, or none, if the changes in memory decide it.
    pub(super) fn find_in_layers(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        let print = Fingerprint::of(key);
        self.recent.find(key, print).or_else(|| self.moving.as_ref()?.find(key, print))
    }

    /// The items in `span`.
    pub(crate) fn scan<'a>(&'a self, span: &Span, direction: Direction) -> Scan<'a> {
        let skipped = self.tables.as_ref().map(|tables| &*tables.skipped);
        Scan::new(&self.layers(), self.tables(), span, direction).counting(skipped)
    }
}

/// What `read` makes of the value of `key`, or of its deletion, if one of the tables has either.
pub(super) fn find_in_tables<T>(
    tables: &[Arc<Table>],
    key: &[u8],
    read: impl FnOnce(Option<Value<'_>>) -> io::Result<T>,
) -> io::Result<Option<T>> {
    let print = Fingerprint::of(key);
    for table in tables {
        if table.filter.may_hold(print)
            && let Some(block) = table.block_with(key)?
            && let Some(entry) = block.entries().find(|it| it.key >= key).filter(|it| it.key == key)
        {
            return read((entry.kind != Kind::Deletion).then(|| table.value(entry))).map(Some);
        }
        if table.erased.covers(key) {
            return read(None).map(Some);
        }
    }
    Ok(None)
}

/// A snapshot in the making. Dropping it undoes it.
pub(crate) struct Transaction {
    state: Snapshot,
    /// What the log must hold.
    pub(super) changes: Vec<Entry>,
    /// About how much memory they take, with those that were rolled back.
    bytes: usize,
    scratch: Vec<u8>,
}

/// A point that a transaction can return to.
pub(crate) struct Savepoint(Snapshot, usize);

impl Transaction {
    pub(crate) fn new(state: Snapshot) -> Self {
        Self { state, changes: Vec::new(), bytes: 0, scratch: Vec::new() }
    }

    /// The store with the changes so far.
    pub(crate) fn state(&self) -> &Snapshot {
        &self.state
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn into_state(self) -> Snapshot {
        self.state
    }

    /// Sets `key` to what `start` appends, followed by `rest`.
    pub(crate) fn put(&mut self, key: &[u8], start: impl FnOnce(&mut Vec<u8>), rest: &[u8]) {
        self.scratch.clear();
        start(&mut self.scratch);
        self.insert(Entry::new(Kind::Put, key, [&self.scratch, rest]));
    }

    pub(crate) fn delete(&mut self, key: &[u8]) {
        self.insert(Entry::new(Kind::Deletion, key, [&[], &[]]));
    }

    /// Deletes every key in `span` by one change, which every later scan has to look at.
    pub(crate) fn erase(&mut self, span: &Span) {
        if !span.is_empty() {
            self.insert(Entry::new(Kind::Erasure, &span.start, [&span.end, &[]]));
        }
    }

    pub(crate) fn savepoint(&self) -> Savepoint {
        Savepoint(self.state.clone(), self.changes.len())
    }

    pub(crate) fn roll_back(&mut self, Savepoint(state, changes): Savepoint) {
        self.state = state;
        self.changes.truncate(changes);
    }

    fn insert(&mut self, entry: Entry) {
        self.bytes += entry.memory();
        self.changes.push(entry.clone());
        self.state.apply(entry);
    }
}
