//! The work on tables, each job on a thread of its own.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use tokio_util::sync::CancellationToken;

use super::directory::Directory;
use super::policy::Waste;
use super::snapshot::Snapshot;
use super::table::{Table, TableName, write_table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Job {
    /// Writes the moving changes to this table.
    Checkpoint(TableName),
    /// Joins the tables that this one contains.
    Merge(TableName),
    /// Measures the waste.
    Review,
    /// Reads every table, so that damage shows before a caller runs into it.
    Scrub,
}

pub(super) enum Product {
    Table(Box<Table>),
    Waste(Waste),
    Nothing,
}

pub(super) enum Outcome {
    Done(Product),
    Failed(io::Error),
    Panicked,
}

pub(super) struct Jobs {
    directory: Arc<Directory>,
    /// Called when a job has ended.
    wake: Arc<dyn Fn() + Send + Sync>,
    stopping: CancellationToken,
    running: Vec<(Job, Option<JoinHandle<()>>)>,
    reporter: Sender<(Job, Outcome)>,
    reports: Receiver<(Job, Outcome)>,
}

impl Jobs {
    pub(super) fn new(
        directory: Arc<Directory>,
        stopping: &CancellationToken,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let ((reporter, reports), stopping) = (mpsc::channel(), stopping.child_token());
        Self { directory, wake, stopping, running: Vec::new(), reporter, reports }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = Job> {
        self.running.iter().map(|&(job, _)| job)
    }

    pub(super) fn start(&mut self, job: Job, state: &Snapshot) {
        let mut state = state.clone();
        // A long job must not keep changes in memory that it has no use for.
        if job != Job::Review {
            state.recent = Default::default();
            state.moving.take_if(|_| !matches!(job, Job::Checkpoint(_)));
        }
        let (directory, stopping) = (self.directory.clone(), self.stopping.clone());
        let (reporter, wake) = (self.reporter.clone(), self.wake.clone());
        let spawned = thread::Builder::new().name("oxeye-tables".into()).spawn(move || {
            let outcome =
                match catch_unwind(AssertUnwindSafe(|| run(job, state, &directory, &stopping))) {
                    Ok(Ok(product)) => Outcome::Done(product),
                    Ok(Err(error)) => Outcome::Failed(error),
                    Err(_) => Outcome::Panicked,
                };
            let _ = reporter.send((job, outcome));
            wake();
        });
        let thread = spawned.map_err(|error| self.reporter.send((job, Outcome::Failed(error))));
        self.running.push((job, thread.ok()));
    }

    /// A job that has ended. If one is running and this `waits`, there is one.
    pub(super) fn ended(&mut self, waits: bool) -> Option<(Job, Outcome)> {
        let (job, outcome) = match waits && !self.running.is_empty() {
            true => self.reports.recv().ok()?,
            false => self.reports.try_recv().ok()?,
        };
        self.running.extract_if(.., |(running, _)| *running == job).for_each(join);
        Some((job, outcome))
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        self.stopping.cancel();
        self.running.drain(..).for_each(join);
    }
}

fn join((_, thread): (Job, Option<JoinHandle<()>>)) {
    // The thread has reported any panic.
    let _ = thread.map(JoinHandle::join);
}

fn run(
    job: Job,
    state: Snapshot,
    directory: &Directory,
    stopping: &CancellationToken,
) -> io::Result<Product> {
    let tables = state.tables();
    match job {
        Job::Checkpoint(name) => {
            let changes = state.moving.as_deref().expect("a checkpoint has changes to move");
            if let Some(tables) = &state.tables {
                tables.cache.erase(&changes.erased);
                tables.cache.update(&changes.entries);
            }
            let table = write_table(directory, name, (&[changes], &[]), tables, stopping)?;
            Ok(Product::Table(table.into()))
        }
        Job::Merge(name) => {
            let from = |last: u64| tables.partition_point(|table| table.name.last > last);
            let kept = tables[from(name.last)..].to_vec();
            drop(state);
            let (merged, below) = kept.split_at(kept.partition_point(|it| name.contains(it.name)));
            let table = write_table(directory, name, (&[], merged), below, stopping)?;
            for old in merged {
                // One that stays is removed by the next start.
                let _ = directory.files.remove(&old.name.to_string());
            }
            Ok(Product::Table(table.into()))
        }
        Job::Review => Waste::of(&state).map(Product::Waste),
        Job::Scrub => {
            tables.iter().try_for_each(|table| table.verify(|| !stopping.is_cancelled()))?;
            Ok(Product::Nothing)
        }
    }
}
