//! Keeping the store in a data directory: recovery, logging, and when to work on the tables.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxeye_proto::order::KeyOrder;
use tokio_util::sync::CancellationToken;

use super::damage::is_damage;
use super::directory::{Directory, Format, Unusable};
use super::file::Interceptor;
use super::jobs::{Job, Jobs, Outcome, Product};
use super::log::{self, Log};
use super::progress::Progress;
use super::snapshot::{Layer, Snapshot, Tables, Transaction};
use super::table::{Listing, Table, TableName};
use super::{format_1, policy};
use crate::health::Trouble;
use crate::limits;
use crate::store::catalog::{Catalog, Namespace};

/// The pause before the disk is tried again after it has failed a write or a checkpoint.
const RETRY: Duration = Duration::from_millis(250);
/// The pause after a merge that failed, which can have filled the disk for a moment.
const MERGE_RETRY: Duration = Duration::from_secs(5);
/// How often the waste is measured and the progress synced, if anything has changed.
const REVIEW: Duration = Duration::from_secs(2);
/// A long merge must not hold up those of the tables that come meanwhile.
const MERGES: usize = 2;

#[derive(Clone)]
pub(crate) struct DiskOptions {
    pub(crate) path: PathBuf,
    pub(crate) cache_bytes: usize,
    pub(crate) interceptor: Option<Interceptor>,
}

/// How the cache size is shared out.
#[derive(Clone, Copy)]
struct Shares {
    rows: usize,
    /// The recent changes that start a checkpoint.
    generation: usize,
    /// For the changes that come while a checkpoint runs.
    meanwhile: usize,
}

impl Shares {
    fn of(cache_bytes: usize) -> Self {
        let share = cache_bytes / 32;
        Self { rows: 19 * share, generation: 10 * share, meanwhile: 3 * share }
    }
}

/// The open data directory. Every method can block.
pub(crate) struct Disk {
    log: Log,
    progress: Progress,
    shares: Shares,
    /// What the recent changes take in memory or in the log, whichever is more.
    recent_bytes: usize,
    /// The table that the moving changes go to, and the earliest time to write it.
    checkpoint: Option<(TableName, Instant)>,
    /// Everything up to this transaction is to be merged into one table.
    clearing: Option<u64>,
    next_merge: Instant,
    next_review: Instant,
    /// The bytes logged since the last review, and before it.
    logged: [usize; 2],
    /// The deletions that scans had stepped over at that review, unless there was a merge since.
    reviewed: Option<u64>,
    is_scrubbed: bool,
    /// Why the last append, checkpoint and merge failed, until one succeeds.
    log_error: Option<String>,
    checkpoint_error: Option<String>,
    merge_error: Option<String>,
    /// What no retry repairs.
    fatal: Option<Trouble>,
    stopping: CancellationToken,
    jobs: Jobs,
    /// Last, since it holds the lock.
    _directory: Arc<Directory>,
}

/// What [`Disk::tend`] has done.
#[derive(Default)]
pub(crate) struct Tended {
    /// The same contents as before, held in other places.
    pub(crate) state: Snapshot,
    pub(crate) checkpoints: usize,
    pub(crate) merges: usize,
    pub(crate) errors: usize,
}

impl Disk {
    /// Opens, creates or migrates the directory, and recovers what it holds. Nothing is changed
    /// unless it can serve `namespaces`. A job that has ended calls `wake`.
    pub(crate) fn open(
        options: &DiskOptions,
        (order, namespaces): (KeyOrder, &[Namespace]),
        stopping: CancellationToken,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<(Self, Snapshot), Unusable> {
        let (mut directory, format) =
            Directory::claim(&options.path, order, options.interceptor.clone())?;
        match format {
            None => directory.initialise(0)?,
            Some(Format::First { shards, .. }) => {
                let catalog = Catalog::of_format_1(shards);
                catalog.clone().add(namespaces)?;
                format_1::migrate(&mut directory, &catalog)?;
            }
            Some(Format::Current(_)) => {}
        }
        let (files, identity) = (&directory.files, directory.identity);
        let (acknowledged, listing) = (Progress::read_for(files, identity)?, Listing::of(files)?);
        listing.gaps().next().map_or(Ok(()), Err)?;
        let open = |&name| Table::open(files, identity.salt, name).map(Arc::new);
        let tables = listing.tables.iter().map(open).collect::<io::Result<_>>()?;
        let records = log::read_both(files, identity.salt, listing.last())?;
        log::gaps(&records, listing.last(), acknowledged).into_iter().next().map_or(Ok(()), Err)?;
        let log = Log::open(files, identity.salt, records.last(), listing.last())?;

        let (shares, now) = (Shares::of(options.cache_bytes), Instant::now());
        let tables = Some(Arc::new(Tables::new(tables, shares.rows)));
        let recent = Layer::for_bytes(shares.generation);
        let (mut state, mut checkpoint) =
            (Snapshot { recent, tables, ..Snapshot::default() }, None);
        let mut file = records.first().map(|record| record.file);
        for record in records {
            if file.replace(record.file) != Some(record.file) && checkpoint.is_none() {
                let name = TableName { first: listing.last() + 1, last: record.number - 1 };
                (state, checkpoint) = (state.rotated(), Some((name, now)));
            }
            record.entries.into_iter().for_each(|entry| state.apply(entry));
        }
        Catalog::read(&state)?.add(namespaces)?;

        // Whoever named a table may not have lived to make that durable.
        if format.is_some() {
            files.sync()?;
            directory.sync_format()?;
        }
        let old_files = format_1::OLD_FILES.into_iter().filter(|it| files.path.join(it).exists());
        for name in listing.leftovers.iter().map(String::as_str).chain(old_files) {
            files.remove(name)?;
        }
        let (progress, directory) = (Progress::open(files, identity)?, Arc::new(directory));
        let disk = Self {
            recent_bytes: state.recent_bytes.max(log.len()),
            log,
            progress,
            shares,
            checkpoint,
            clearing: None,
            next_merge: now,
            next_review: now + REVIEW / 2,
            logged: [0; 2],
            reviewed: None,
            is_scrubbed: false,
            log_error: None,
            checkpoint_error: None,
            merge_error: None,
            fatal: None,
            jobs: Jobs::new(directory.clone(), &stopping, Arc::new(wake)),
            stopping,
            _directory: directory,
        };
        Ok((disk, state))
    }

    /// Makes a transaction durable, and returns the bytes logged, which are none without changes.
    pub(crate) fn append(&mut self, transaction: &Transaction) -> io::Result<usize> {
        if transaction.changes.is_empty() {
            return Ok(0);
        }
        if let Some(reason) = self.blockage() {
            return Err(io::Error::other(reason));
        }
        let logged = self.log.append(&transaction.changes);
        self.log_error = logged.as_ref().err().map(io::Error::to_string);
        let logged = logged?;
        // The transaction is durable whether or not this works.
        let _ = self.progress.set(self.log.last);
        self.recent_bytes = transaction.state().recent_bytes.max(self.log.len());
        self.logged[0] += logged;
        Ok(logged)
    }

    /// Why writes fail, if they do.
    pub(crate) fn trouble(&self) -> Option<Trouble> {
        let passing = || self.log_error.clone().or_else(|| self.blockage()).map(Trouble::Disk);
        self.fatal.clone().or_else(passing)
    }

    /// Why no room can be made for more changes.
    fn blockage(&self) -> Option<String> {
        let reason = self.checkpoint_error.as_ref().filter(|_| self.is_full())?;
        Some(format!("checkpoints are failing: {reason}"))
    }

    /// How soon [`Self::tend`] must be called even if nothing else happens.
    pub(crate) fn idle_timeout(&self) -> Duration {
        let is_retrying = self.log_error.is_some() || self.checkpoint_error.is_some();
        if is_retrying { RETRY } else { self.next_review.saturating_duration_since(Instant::now()) }
    }

    /// Takes in the jobs that have ended, and starts those that are due. If memory for changes has
    /// run out, this waits for the checkpoint.
    pub(crate) fn tend(&mut self, state: &Snapshot) -> Tended {
        let mut tended = Tended { state: state.clone(), ..Tended::default() };
        if self.log.has_failed() {
            self.log_error = self.log.probe().err().map(|error| error.to_string());
        }
        if self.next_review <= Instant::now() {
            self.review(state);
        }
        let mut waits = false;
        loop {
            while let Some((job, outcome)) = self.jobs.ended(std::mem::take(&mut waits)) {
                self.take_in(job, outcome, &mut tended);
            }
            if self.fatal.is_some() || self.stopping.is_cancelled() {
                return tended;
            }
            self.start_merge(&tended.state);
            self.start_checkpoint(&mut tended.state);
            waits = self.checkpoint.is_some() && self.is_full() && self.checkpoint_error.is_none();
            if !waits {
                return tended;
            }
        }
    }

    fn is_full(&self) -> bool {
        let Shares { generation, meanwhile, .. } = self.shares;
        self.recent_bytes >= if self.checkpoint.is_some() { meanwhile } else { generation }
    }

    fn review(&mut self, state: &Snapshot) {
        self.next_review = Instant::now() + REVIEW;
        // If it fails, the file is only further behind.
        let _ = self.progress.sync();
        if self.fatal.is_some() {
            return;
        }
        if !std::mem::replace(&mut self.is_scrubbed, true) {
            self.jobs.start(Job::Scrub, state);
        }
        if self.clearing.is_some() || self.jobs.running().any(|job| job == Job::Review) {
            return;
        }
        // Once more after the last write, since a quiet server is held to less waste.
        let has_changed = self.reviewed.replace(skipped(state)) != self.reviewed;
        if state.has_table() && (has_changed || self.logged != [0; 2]) {
            self.jobs.start(Job::Review, state);
        }
        self.logged = [0, self.logged[0]];
    }

    fn is_busy(&self) -> bool {
        self.logged[0] + self.logged[1] > self.shares.generation / 8
    }

    fn start_checkpoint(&mut self, state: &mut Snapshot) {
        let first = state.tables().first().map_or(1, |newest| newest.name.last + 1);
        let is_wanted = self.is_full() || self.clearing.is_some_and(|last| last >= first);
        // A failed record at the end of a finished file would be replayed.
        if is_wanted && self.checkpoint.is_none() && !self.log.has_failed() {
            self.checkpoint = Some((TableName { first, last: self.log.last }, Instant::now()));
            self.log.rotate();
            (*state, self.recent_bytes) = (state.rotated(), 0);
        }
        let Some((name, due)) = self.checkpoint else { return };
        if due > Instant::now() || self.jobs.running().any(|job| job == Job::Checkpoint(name)) {
            return;
        }
        if state.tables().len() < limits::TABLES {
            self.jobs.start(Job::Checkpoint(name), state);
        } else if self.merges().next().is_none() {
            let reason = self.merge_error.as_deref().unwrap_or("none has started");
            self.checkpoint_error = Some(format!("they wait for a merge: {reason}"));
        }
    }

    fn merges(&self) -> impl Iterator<Item = TableName> {
        self.jobs
            .running()
            .filter_map(|job| if let Job::Merge(name) = job { Some(name) } else { None })
    }

    fn start_merge(&mut self, state: &Snapshot) {
        let (tables, running) = (state.tables(), self.merges().count());
        if running >= MERGES || self.next_merge > Instant::now() {
            return;
        }
        let busy = self.merges().map(|name| name.last).max().unwrap_or(0);
        let free = &tables[..tables.partition_point(|table| table.name.last > busy)];
        let clears =
            self.clearing.zip(tables.first()).is_some_and(|(last, it)| last <= it.name.last);
        let merge = if clears && running == 0 {
            self.clearing = None;
            state.tables.as_ref().inspect(|tables| tables.skipped.store(0, Relaxed));
            if self.checkpoint.is_none() && !self.is_busy() {
                self.log.shrink(1);
            }
            Some(0..tables.len()).filter(|all| all.len() > 1)
        } else if clears && tables.len() < policy::CROWDED {
            None
        } else {
            let sizes: Vec<_> = free.iter().map(|table| table.bytes).collect();
            policy::next_merge(&sizes, tables.len())
        };
        if let Some(merge) = merge {
            let (newest, oldest) = (free[merge.start].name, free[merge.end - 1].name);
            self.jobs.start(Job::Merge(TableName { first: oldest.first, ..newest }), state);
        }
    }

    fn take_in(&mut self, job: Job, outcome: Outcome, tended: &mut Tended) {
        match outcome {
            Outcome::Done(Product::Table(table)) => {
                replace_tables(&mut tended.state, *table);
                if matches!(job, Job::Merge(_)) {
                    (self.merge_error, self.reviewed) = (None, None);
                    tended.merges += 1;
                } else {
                    (tended.state.moving, self.checkpoint, self.checkpoint_error) =
                        (None, None, None);
                    self.log.shrink(self.shares.generation as u64);
                    tended.checkpoints += 1;
                }
            }
            Outcome::Done(Product::Waste(waste)) => {
                let least_bytes = self.shares.generation as u64 / 8;
                // While everything is being merged, the waste is being cleared already.
                if !self.merges().any(|name| name.first == 1)
                    && waste.is_worth_clearing(self.is_busy(), least_bytes, skipped(&tended.state))
                {
                    self.clearing = Some(self.log.last);
                }
            }
            Outcome::Done(Product::Nothing) => {}
            Outcome::Failed(_) if self.stopping.is_cancelled() => {}
            Outcome::Failed(error) => {
                tended.errors += 1;
                self.fail(job, &error);
            }
            Outcome::Panicked => self.fatal = Some(Trouble::Crashed("a thread that writes tables")),
        }
    }

    fn fail(&mut self, job: Job, error: &io::Error) {
        if is_damage(error) {
            self.fatal.get_or_insert(Trouble::Damaged(error.to_string()));
            return;
        }
        let (what, earlier) = match job {
            Job::Checkpoint(name) => {
                self.checkpoint = Some((name, Instant::now() + RETRY));
                ("a checkpoint", self.checkpoint_error.replace(error.to_string()))
            }
            Job::Merge(_) => {
                (self.next_merge, self.reviewed) = (Instant::now() + MERGE_RETRY, None);
                ("a merge of tables", self.merge_error.replace(error.to_string()))
            }
            Job::Review | Job::Scrub => return tracing::error!("a table cannot be read: {error}"),
        };
        if earlier.is_none() {
            tracing::error!("{what} failed, and will be tried until it succeeds: {error}");
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.progress.sync();
        }
    }
}

fn skipped(state: &Snapshot) -> u64 {
    state.tables.as_ref().map_or(0, |tables| tables.skipped.load(Relaxed))
}

/// Puts `table` in the place of those that it contains.
fn replace_tables(state: &mut Snapshot, table: Table) {
    let tables = Arc::make_mut(state.tables.as_mut().expect("a store on disk has tables"));
    let mut all: Vec<_> =
        tables.all.iter().filter(|it| !table.name.contains(it.name)).cloned().collect();
    all.insert(all.partition_point(|it| it.name.last > table.name.last), Arc::new(table));
    tables.all = all.into();
}
