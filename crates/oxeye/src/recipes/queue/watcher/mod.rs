//! One subscription for all of a client's claims in one queue, which wakes only those concerned.
//! It is closed while they are all at a `distance` from the front.

mod distance;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::distance::Distance;
use super::Queue;
use crate::recipes::Recipes;
use crate::recipes::hints::ChangeHints;
use crate::recipes::retry::{may_pass, severity};
use crate::runtime::{lock, within};
use crate::types::{Error, Event, Key, Result};
use crate::watch::Notifications;

/// A client's watchers, by their queue's prefix.
#[derive(Default)]
pub(in crate::recipes) struct LockWatchers(Mutex<BTreeMap<Key, Weak<LockWatcher>>>);

pub(super) struct LockWatcher {
    recipes: Arc<Recipes>,
    prefix: Key,
    waiters: Arc<Waiters>,
    /// Set while the subscription is open, and when it has failed.
    state: latest::Receiver<Option<Result<()>>>,
    _stop: DropGuard,
}

#[derive(Default)]
struct Waiters {
    /// By an entry's number and a serial number.
    registered: Mutex<BTreeMap<(u64, u64), Arc<Notify>>>,
    serial: AtomicU64,
    /// Whether even the first of them may be far back.
    may_be_far: latest::Sender<bool>,
    has_rested: AtomicBool,
}

impl Waiters {
    /// The lowest number that somebody waits on, and how many interests there are.
    fn first(&self) -> (u64, usize) {
        let registered = lock(&self.registered);
        (registered.keys().next().map_or(0, |place| place.0), registered.len())
    }

    fn end_rest(&self) {
        self.may_be_far.send_if_modified(std::mem::take);
    }

    async fn until_far_is(&self, wanted: bool) {
        self.may_be_far.subscribe().wait_for(|&may_be_far| may_be_far == wanted).await;
    }

    fn ring(&self, first: u64, last: u64) {
        let range = (first, 0)..=(last, u64::MAX);
        let due: Vec<_> =
            lock(&self.registered).range(range).map(|(_, notify)| notify.clone()).collect();
        due.iter().for_each(|notify| notify.notify_one());
    }
}

impl LockWatcher {
    /// The queue's watcher, once its subscription is open.
    pub(super) async fn open(queue: &Queue) -> Result<Arc<Self>> {
        let watcher = Self::find_or_start(queue);
        watcher.listen().await.map(|()| watcher)
    }

    /// Opens the subscription if it was closed for being far back.
    pub(super) async fn listen(&self) -> Result<()> {
        // In this order, so that a rest which is waited for is also told to end.
        let known = self.state.borrow().clone();
        self.waiters.end_rest();
        if let Some(opened) = known {
            return opened;
        }
        let (cluster, mut state) = (&self.recipes.cluster, self.state.clone());
        let opened = async {
            state.find(Option::clone).await.unwrap_or_else(|| Err(cluster.tasks.closed_error()))
        };
        // The first opening fails by itself, with its cause. A later one is repeated for ever.
        match self.waiters.has_rested.load(Relaxed) {
            true => within(cluster.config.request_timeout, opened).await,
            false => opened.await,
        }
    }

    /// Notes that there are many entries below `number`, for which somebody has registered. During
    /// a rest it does nothing, since that could undo a [`listen`](Self::listen).
    pub(super) fn note_long_queue(&self, number: u64) {
        if self.waiters.first().0 == number {
            self.waiters.may_be_far.send_if_modified(|may_be_far| {
                self.state.borrow().is_some() && !std::mem::replace(may_be_far, true)
            });
        }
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
) -> Result<Infallible> {
    let mut events = queue.notifications().await?;
    let mut may_rest = true;
    loop {
        report.send_replace(Some(Ok(())));
        let distance = tokio::select! {
            biased;
            failure = relay(queue, waiters, events) => return failure,
            distance = until_far(queue, waiters), if may_rest => distance,
        };
        waiters.has_rested.store(true, Relaxed);
        report.send_replace(None);
        tokio::select! {
            biased;
            () = waiters.until_far_is(false) => {}
            // What fails for good would fail again.
            outcome = until_near(queue, waiters, distance) => {
                may_rest = outcome.err().is_none_or(|error| may_pass(&error));
            }
        }
        waiters.end_rest();
        events =
            queue.recipes.cluster.retry_policy().run(severity, || queue.notifications()).await?;
        waiters.ring(0, u64::MAX);
    }
}

async fn relay(queue: &Queue, waiters: &Waiters, events: Notifications) -> Result<Infallible> {
    let mut hints = ChangeHints::new(events);
    loop {
        match hints.next().await? {
            Some(Event::Created { .. }) => {}
            Some(Event::Modified { key, .. } | Event::Deleted { key, .. }) => {
                queue.layout.number(&key).into_iter().for_each(|it| waiters.ring(it, it));
            }
            Some(Event::RangeDeleted { .. } | Event::Gap { .. }) | None => {
                waiters.ring(0, u64::MAX)
            }
        }
    }
}

async fn until_far(queue: &Queue, waiters: &Waiters) -> Distance {
    loop {
        waiters.until_far_is(true).await;
        // Every waiter reads the queue after a rest, so many need a long one for it to pay.
        let (first, interests) = waiters.first();
        match Distance::if_far(queue, first, interests).await {
            Ok(Some(distance)) => return distance,
            _ => waiters.end_rest(),
        }
    }
}

async fn until_near(queue: &Queue, waiters: &Waiters, distance: Distance) -> Result<()> {
    let mut next = Some(distance);
    while let Some(distance) = next {
        distance.until_in_doubt(queue).await?;
        next = Distance::if_far(queue, waiters.first().0, 0).await?;
    }
    Ok(())
}
