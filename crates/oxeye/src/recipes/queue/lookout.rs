//! One subscription for all of a client's claims in one queue, which wakes only those concerned.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Queue;
use crate::recipes::cues::Cues;
use crate::sync::lock;
use crate::{Client, Error, Event, Key, Result};

/// A client's lookouts, by their queue's prefix.
#[derive(Default)]
pub(in crate::recipes) struct Lookouts(Mutex<BTreeMap<Key, Weak<Lookout>>>);

pub(super) struct Lookout {
    client: Client,
    prefix: Key,
    bells: Arc<Bells>,
    /// Set when the subscription is open, and again when it fails.
    state: watch::Receiver<Option<Result<()>>>,
    _stop: DropGuard,
}

#[derive(Default)]
struct Bells {
    /// By an entry's number and a serial number.
    hung: Mutex<BTreeMap<(u64, u64), Arc<Notify>>>,
    serial: AtomicU64,
}

impl Lookout {
    /// The queue's lookout, once its subscription is open.
    pub(super) async fn open(queue: &Queue) -> Result<Arc<Self>> {
        let lookout = Self::find_or_start(queue);
        let mut state = lookout.state.clone();
        let opened = state.wait_for(Option::is_some).await.ok().and_then(|state| state.clone());
        opened.unwrap_or_else(|| Err(queue.client.context().tasks.closed_error())).map(|()| lookout)
    }

    fn find_or_start(queue: &Queue) -> Arc<Self> {
        let Queue { client, layout } = queue;
        let mut lookouts = lock(&client.context().recipes.lookouts.0);
        let found = lookouts.get(&layout.prefix).and_then(Weak::upgrade);
        if let Some(working) = found.as_ref().filter(|l| !matches!(*l.state.borrow(), Some(Err(_))))
        {
            return working.clone();
        }
        let (bells, (report, state)) = (Arc::<Bells>::default(), watch::channel(None));
        let (rung, stop) = (bells.clone(), CancellationToken::new());
        let (prefix, _stop) = (layout.prefix.clone(), stop.clone().drop_guard());
        let lookout = Arc::new(Self { client: client.clone(), prefix, bells, state, _stop });
        lookouts.insert(layout.prefix.clone(), Arc::downgrade(&lookout));
        // Dropping the failed one may take this lock.
        drop(lookouts);
        let queue = queue.clone();
        client.context().tasks.spawn_abortable(async move {
            let watched = stop.run_until_cancelled(keep_watch(&queue, &rung, &report)).await;
            if let Some(Err(error)) = watched {
                report.send_replace(Some(Err(error)));
            }
        });
        lookout
    }

    /// Waits until the subscription has ended for good.
    pub(super) async fn failed(&self) -> Error {
        let mut state = self.state.clone();
        let failed = state.wait_for(|state| matches!(state, Some(Err(_)))).await;
        let failure = failed.ok().and_then(|state| state.clone()?.err());
        failure.unwrap_or_else(|| self.client.context().tasks.closed_error())
    }

    /// Rings `bell` whenever the entry `number` may have changed, until the result is dropped.
    pub(super) fn hang(&self, number: u64, bell: &Arc<Notify>) -> Hook {
        let place = (number, self.bells.serial.fetch_add(1, Relaxed));
        lock(&self.bells.hung).insert(place, bell.clone());
        Hook { bells: self.bells.clone(), place }
    }
}

impl Drop for Lookout {
    fn drop(&mut self) {
        let mut lookouts = lock(&self.client.context().recipes.lookouts.0);
        if lookouts.get(&self.prefix).is_some_and(|known| known.strong_count() == 0) {
            lookouts.remove(&self.prefix);
        }
    }
}

pub(super) struct Hook {
    bells: Arc<Bells>,
    place: (u64, u64),
}

impl Drop for Hook {
    fn drop(&mut self) {
        lock(&self.bells.hung).remove(&self.place);
    }
}

async fn keep_watch(
    queue: &Queue,
    bells: &Bells,
    report: &watch::Sender<Option<Result<()>>>,
) -> Result<std::convert::Infallible> {
    let mut cues = Cues::new(queue.notifications().await?);
    report.send_replace(Some(Ok(())));
    loop {
        let (first, last) = match cues.next().await? {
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
        let due: Vec<_> = lock(&bells.hung).range(range).map(|(_, bell)| bell.clone()).collect();
        due.iter().for_each(|bell| bell.notify_one());
    }
}
