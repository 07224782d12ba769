//! One subscription for all of a client's claims in one queue, which wakes only those concerned.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Queue;
use crate::recipes::Recipes;
use crate::recipes::hints::ChangeHints;
use crate::runtime::lock;
use crate::types::{Error, Event, Key, Result};

/// A client's watchers, by their queue's prefix.
#[derive(Default)]
pub(in crate::recipes) struct LockWatchers(Mutex<BTreeMap<Key, Weak<LockWatcher>>>);

pub(super) struct LockWatcher {
    recipes: Arc<Recipes>,
    prefix: Key,
    waiters: Arc<Waiters>,
    /// Set when the subscription is open, and again when it fails.
    state: latest::Receiver<Option<Result<()>>>,
    _stop: DropGuard,
}

#[derive(Default)]
struct Waiters {
    /// By an entry's number and a serial number.
    registered: Mutex<BTreeMap<(u64, u64), Arc<Notify>>>,
    serial: AtomicU64,
}

impl LockWatcher {
    /// The queue's watcher, once its subscription is open.
    pub(super) async fn open(queue: &Queue) -> Result<Arc<Self>> {
        let watcher = Self::find_or_start(queue);
        let mut state = watcher.state.clone();
        let opened = state.find(Option::clone).await;
        opened.unwrap_or_else(|| Err(queue.recipes.cluster.tasks.closed_error())).map(|()| watcher)
    }

    fn find_or_start(queue: &Queue) -> Arc<Self> {
        let Queue { recipes, layout } = queue;
        let mut watchers = lock(&recipes.watchers.0);
        let found = watchers.get(&layout.prefix).and_then(Weak::upgrade);
        if let Some(working) = found.as_ref().filter(|l| !matches!(*l.state.borrow(), Some(Err(_))))
        {
            return working.clone();
        }
        let (waiters, (report, state)) = (Arc::<Waiters>::default(), latest::channel(None));
        let (woken, stop) = (waiters.clone(), CancellationToken::new());
        let (prefix, _stop) = (layout.prefix.clone(), stop.clone().drop_guard());
        let watcher = Arc::new(Self { recipes: recipes.clone(), prefix, waiters, state, _stop });
        watchers.insert(layout.prefix.clone(), Arc::downgrade(&watcher));
        // Dropping the failed one may take this lock.
        drop(watchers);
        let queue = queue.clone();
        recipes.cluster.tasks.spawn_abortable(async move {
            let watched = stop.run_until_cancelled(keep_watch(&queue, &woken, &report)).await;
            if let Some(Err(error)) = watched {
                report.send_replace(Some(Err(error)));
            }
        });
        watcher
    }

    /// Waits until the subscription has ended for good.
    pub(super) async fn failed(&self) -> Error {
        let mut state = self.state.clone();
        let failure = state.find(|state| state.clone()?.err()).await;
        failure.unwrap_or_else(|| self.recipes.cluster.tasks.closed_error())
    }

    /// Rings `notify` whenever the entry `number` may have changed, until the result is dropped.
    pub(super) fn register(&self, number: u64, notify: &Arc<Notify>) -> Interest {
        let place = (number, self.waiters.serial.fetch_add(1, Relaxed));
        lock(&self.waiters.registered).insert(place, notify.clone());
        Interest { waiters: self.waiters.clone(), place }
    }
}

impl Drop for LockWatcher {
    fn drop(&mut self) {
        let mut watchers = lock(&self.recipes.watchers.0);
        if watchers.get(&self.prefix).is_some_and(|known| known.strong_count() == 0) {
            watchers.remove(&self.prefix);
        }
    }
}

pub(super) struct Interest {
    waiters: Arc<Waiters>,
    place: (u64, u64),
}

impl Drop for Interest {
    fn drop(&mut self) {
        lock(&self.waiters.registered).remove(&self.place);
    }
}

async fn keep_watch(
    queue: &Queue,
    waiters: &Waiters,
    report: &latest::Sender<Option<Result<()>>>,
) -> Result<std::convert::Infallible> {
    let mut hints = ChangeHints::new(queue.notifications().await?);
    report.send_replace(Some(Ok(())));
    loop {
        let (first, last) = match hints.next().await? {
            Some(Event::Created { .. }) => continue,
            Some(Event::Modified { key, .. } | Event::Deleted { key, .. }) => {
                match queue.layout.number(&key) {
                    Some(number) => (number, number),
                    None => continue,
                }
            }
            Some(Event::RangeDeleted { .. } | Event::Gap { .. }) | None => (0, u64::MAX),
        };
        let range = (first, 0)..=(last, u64::MAX);
        let due: Vec<_> =
            lock(&waiters.registered).range(range).map(|(_, notify)| notify.clone()).collect();
        due.iter().for_each(|notify| notify.notify_one());
    }
}
