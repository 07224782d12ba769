//! The task that parses records into a table, and what the handles share with it.

use std::sync::{Arc, Mutex};

use oxeye_proto::latest;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::DropGuard;

use super::table::{LiveEvent, Table};
use crate::cluster::Cluster;
use crate::recipes::hints::ChangeHints;
use crate::recipes::monitor::Monitor;
use crate::recipes::{Change, Changes, ORPHAN_CHECK, Recipes};
use crate::requests::request;
use crate::runtime::{Task, Tasks, lock};
use crate::types::{Error, ErrorKind, Key, Record, Result};

pub(crate) type Parser<T> = Box<dyn Fn(&Record) -> Result<T> + Send + Sync>;

/// The handles' end. Dropping it stops the task.
pub(super) struct Feed<T> {
    table: Arc<Mutex<Table<T>>>,
    /// Signalled at each change, and set at the end. It closes with the task.
    ending: latest::Receiver<Option<Error>>,
    task: Task,
    tasks: Tasks,
    _stop: DropGuard,
}

/// The task's end.
pub(super) struct Feeder<T> {
    table: Arc<Mutex<Table<T>>>,
    parse: Parser<T>,
    ending: latest::Sender<Option<Error>>,
}

impl<T: Send + Sync + 'static> Feed<T> {
    pub(super) fn start<'a, F: Future<Output = Result<()>> + Send + 'static>(
        cluster: &Cluster,
        parse: Parser<T>,
        first: impl IntoIterator<Item = &'a Record>,
        follow: impl FnOnce(Feeder<T>) -> F,
    ) -> Self {
        let first = first.into_iter().map(|record| (record.key.clone(), checked(&parse, record)));
        let (table, (sender, ending)) =
            (Arc::new(Mutex::new(Table::new(first))), latest::channel(None));
        let follow = follow(Feeder { table: table.clone(), parse, ending: sender.clone() });
        let task = cluster.tasks.spawn_abortable(async move {
            sender.set(follow.await.err().unwrap_or_else(closed));
        });
        let _stop = task.stop.clone().drop_guard();
        Self { table, ending, task, tasks: cluster.tasks.clone(), _stop }
    }

    /// It fails once the task has ended, so values that nothing updates are never read unawares.
    pub(super) fn read<U>(&self, read: impl FnOnce(&mut Table<T>) -> U) -> Result<U> {
        self.tasks.check_process()?;
        match self.ending.borrow().clone() {
            Some(error) => Err(error),
            None if self.task.stop.is_cancelled() => {
                Err(self.tasks.failure().unwrap_or_else(closed))
            }
            None => Ok(read(&mut lock(&self.table))),
        }
    }

    pub(super) async fn next_event(&self) -> Result<Option<LiveEvent<T>>> {
        let mut changes = self.ending.clone();
        let mut is_open = true;
        loop {
            drop(changes.borrow_and_update());
            match self.read(Table::next_event) {
                Ok(None) if is_open => is_open = changes.changed().await.is_some(),
                Err(error) if error.kind() != ErrorKind::Closed => return Err(error),
                Ok(Some(event)) => return Ok(Some(event)),
                _ => return self.tasks.failure().map_or(Ok(None), Err),
            }
        }
    }

    pub(super) async fn close(&self) {
        self.task.shut_down().await;
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the watch or its client is closed")
}

fn checked<T>(parse: &Parser<T>, record: &Record) -> Result<T> {
    let parsed = parse(record).map_err(|error| error.for_key(&record.key));
    parsed.inspect_err(|error| tracing::warn!(%error, "a watched value does not parse"))
}

impl<T> Feeder<T> {
    fn take_in(&self, key: &Key, record: Option<&Record>) {
        match record.map(|record| checked(&self.parse, record)) {
            Some(parsed) => lock(&self.table).set(key.clone(), parsed),
            None => lock(&self.table).remove(key),
        }
        self.ending.send_modify(|_| {});
    }

    pub(super) async fn follow_mirror(self, mut changes: Changes) -> Result<()> {
        while let Some(change) = changes.try_next().await? {
            let is_put = matches!(change, Change::Put(_));
            self.take_in(&change.record().key, is_put.then(|| change.record()));
            // A large difference is ready all at once, and the runtime may have heartbeats to send.
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    /// It also reads now and then, since no event follows a read that a deposed leader answered.
    pub(super) async fn follow_key(
        self,
        recipes: &Recipes,
        (key, mut known): (Key, Option<Record>),
        monitor: &Monitor,
        mut hints: ChangeHints,
    ) -> Result<()> {
        loop {
            let check = Instant::now() + ORPHAN_CHECK;
            while let Ok(hint) = timeout_at(check, hints.next()).await {
                if hint?.is_none_or(|event| event.key().is_none_or(|changed| *changed == key)) {
                    break;
                }
            }
            let now = monitor.retry(|| recipes.requests.get(request::Get::new(&key))).await?;
            if now.as_ref().map(|it| &it.value) != known.as_ref().map(|it| &it.value) {
                self.take_in(&key, now.as_ref());
                known = now;
            }
        }
    }
}
