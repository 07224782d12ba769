//! The task that keeps a mirror's copy current.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, watch};
use tokio::task::coop::consume_budget;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::backlog::{Backlog, Waiter};
use super::lane::Lane;
use super::replica::Replica;
use super::round::{self, Findings, Source};
use super::{Published, Snapshot};
use crate::recipes::monitor;
use crate::recipes::retry::Refusals;
use crate::sync::BoxFuture;
use crate::throttle::warn_throttled;
use crate::{
    Client, Error, ErrorKind, Event, Health, Key, KeyOrder, Notifications, Result, Shard, State,
    Status,
};

/// How often the times and counters of the status are brought up to date.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);

/// A caller's wish to have something read now. Without a key it is everything, and without a shard
/// it is on every shard.
pub(super) struct Request {
    pub(super) key: Option<Key>,
    pub(super) shard: Option<i64>,
    pub(super) waiter: Waiter,
}

/// What the mirror's handles read. Dropping it tells them that the mirror has ended.
pub(super) struct Outlet {
    pub(super) copy: watch::Sender<Published>,
    pub(super) status: watch::Sender<Status>,
    pub(super) client: Client,
}

impl Outlet {
    fn end(&self, error: Error) {
        let error = monitor::failure(&self.client, error.clone()).unwrap_or(error);
        monitor::close(&self.status, &self.client, &error);
        if !matches!(*self.copy.borrow(), Some(Err(_))) {
            self.copy.send_replace(Some(Err(error)));
        }
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.end(Error::new(ErrorKind::Closed, "the mirror is closed"));
    }
}

pub(super) struct Follower {
    /// First, so that it is dropped before the waiters: they must find that the mirror has ended.
    outlet: Outlet,
    requests: mpsc::Receiver<Request>,
    source: Arc<Source>,
    events: Notifications,
    order: KeyOrder,
    replica: Replica,
    /// A lane outlives its shard until those that took over its hashes have been read.
    lanes: BTreeMap<i64, Lane>,
    shards: Vec<Shard>,
    rounds: FuturesUnordered<BoxFuture<(i64, Backlog, Result<Findings>)>>,
    /// Those who go on once the copy is published.
    served: Vec<Waiter>,
    published: Option<Snapshot>,
}

impl Follower {
    /// `events` is open before anything is read, so each write is either read or announced.
    pub(super) fn new(
        source: Source,
        events: Notifications,
        order: KeyOrder,
        outlet: Outlet,
        requests: mpsc::Receiver<Request>,
    ) -> Self {
        Self {
            outlet,
            requests,
            shards: source.client.shards(),
            source: Arc::new(source),
            events,
            order,
            replica: Replica::new(order),
            lanes: BTreeMap::new(),
            rounds: FuturesUnordered::new(),
            served: Vec::new(),
            published: None,
        }
    }

    pub(super) async fn run(mut self) {
        let Err(error) = self.follow().await;
        if self.published.is_some() && error.kind() != ErrorKind::Closed {
            tracing::error!(%error, "a mirror has ended");
        }
        self.outlet.end(error);
    }

    async fn follow(&mut self) -> Result<std::convert::Infallible> {
        let mut subscription = self.events.watch_status();
        let mut tick = interval(STATUS_INTERVAL);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for shard in self.events.status().shards.into_keys() {
            self.lane(shard);
            self.begin_round(shard);
        }
        loop {
            tokio::select! {
                biased;
                Some(_) = subscription.changed() => self.review().await,
                _ = tick.tick() => self.review().await,
                Some((shard, backlog, found)) = self.rounds.next() => {
                    self.end_round(shard, backlog, found).await?;
                }
                Some(request) = self.requests.recv() => self.take_request(request),
                events = self.events.next_batch() => {
                    self.take_events(events?.ok_or_else(Error::closed)?);
                    consume_budget().await;
                }
            }
        }
    }

    fn lane(&mut self, id: i64) -> &mut Lane {
        let client = &self.source.client;
        self.lanes.entry(id).or_insert_with(|| {
            let mut lane = Lane::new(client.context().backoff(), Refusals::new(client));
            self.shards = client.shards();
            if let Some(shard) = self.shards.iter().find(|shard| shard.id == id) {
                lane.hashes = shard.hashes.clone();
            }
            lane
        })
    }

    fn take_events(&mut self, events: Vec<Event>) {
        let (shard, order, source) = (events[0].shard(), self.order, self.source.clone());
        let (lane, mut has_gap) = (self.lane(shard), false);
        for event in events {
            match event {
                Event::Created { key, .. } | Event::Modified { key, .. } => {
                    lane.backlog().add_key(key);
                }
                Event::Deleted { key, .. } => {
                    lane.note_deleted(&key);
                    lane.backlog().add_key(key);
                }
                Event::RangeDeleted { start, .. } => {
                    // The event hides a put of its start key in the same batch.
                    if start.starts_with(&source.prefix) {
                        lane.backlog().add_key(start.clone());
                    }
                    lane.backlog().add_range(start, order);
                }
                Event::Gap { .. } => {
                    lane.backlog().add_everything();
                    has_gap = true;
                }
            }
        }
        self.begin_round(shard);
        if has_gap {
            self.publish_status();
        }
    }

    fn take_request(&mut self, Request { key, shard, waiter }: Request) {
        let every_shard = || {
            let present = self.source.client.shards().into_iter().map(|shard| shard.id);
            present.chain(self.lanes.keys().copied()).collect()
        };
        let shards: BTreeSet<_> = shard.map_or_else(every_shard, |id| [id].into());
        for shard in shards {
            let backlog = self.lane(shard).backlog();
            match &key {
                Some(key) => backlog.add_key(key.clone()),
                None => backlog.add_everything(),
            }
            backlog.add_waiter(waiter.clone());
            self.begin_round(shard);
        }
    }

    fn begin_round(&mut self, shard: i64) {
        let Some((backlog, pause)) = self.lanes.get_mut(&shard).and_then(Lane::begin) else {
            return;
        };
        let source = self.source.clone();
        self.rounds.push(Box::pin(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let found = round::read(source, shard, &backlog).await;
            (shard, backlog, found)
        }));
    }

    async fn end_round(
        &mut self,
        shard: i64,
        read: Backlog,
        found: Result<Findings>,
    ) -> Result<()> {
        let lane = self.lanes.get_mut(&shard).expect("a lane stays while it reads");
        // If the mirror ends here, they must not go on before that is published.
        self.served.extend(read.waiters.iter().cloned());
        let is_routine = found.is_ok() && !read.everything && !lane.is_troubled();
        match found {
            Ok(found) => self.apply(shard, read, found).await?,
            Err(error) if error.kind() == ErrorKind::ShardNotFound => {
                lane.fail(read, error, self.order);
            }
            Err(error) if matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Closed) => {
                return Err(error);
            }
            Err(error) if self.published.is_none() => return Err(error),
            Err(error) if lane.refusals.is_final(&error) => return Err(error),
            Err(error) => {
                if lane.fail(read, error.clone(), self.order) {
                    let failures = &self.source.client.context().router.failures;
                    warn_throttled!(failures, shard, %error, "a mirror cannot read a shard");
                }
            }
        }
        if is_routine {
            self.publish_copy();
        } else {
            self.review().await;
        }
        self.begin_round(shard);
        Ok(())
    }

    /// Changes the working copy. Readers see none of it before it is published.
    async fn apply(&mut self, shard: i64, read: Backlog, mut found: Findings) -> Result<()> {
        let (order, health) =
            (self.order, self.source.subscription.health(shard).unwrap_or_default());
        let mut overtaken = self.lane(shard).succeed(&read, found.offset, &health, order);
        // Such keys are read again anyway. But whoever waits must get what was read for it.
        if !read.waiters.is_empty() || self.published.is_none() {
            overtaken.clear();
        }
        let compare = |a: &Key, b: &Key| self.order.compare(a, b);
        let mut gone = std::mem::take(&mut found.absent);
        if read.everything {
            let is_gone =
                |key: &&Key| found.records.binary_search_by(|r| compare(&r.key, key)).is_err();
            gone.extend(self.replica.keys(shard, &Key::default()).filter(is_gone).cloned());
        } else if let Some(start) = &read.thinned_from {
            let is_gone = |key: &&Key| found.listed.binary_search_by(|k| compare(k, key)).is_err();
            // A key that was also read by itself, later, is not judged by the list.
            let keys = self.replica.keys(shard, start).filter(|key| !read.keys.contains(*key));
            gone.extend(keys.filter(is_gone).cloned());
        }
        self.remove(shard, gone).await;
        let ancestors = self.ancestors(shard);
        // They lose records here, and come back if a node has assignments from before the split.
        for &id in &ancestors {
            self.lane(id).reset();
        }
        for record in std::mem::take(&mut found.records) {
            if !overtaken.contains(&record.key) {
                self.replica.put(record, &ancestors);
            }
            consume_budget().await;
        }
        self.source.check_size(self.replica.bytes())
    }

    async fn remove(&mut self, shard: i64, keys: Vec<Key>) {
        for key in keys {
            self.replica.remove(&key, shard);
            consume_budget().await;
        }
    }

    fn is_retired(&self, id: i64) -> bool {
        self.shards.iter().all(|shard| shard.id != id)
    }

    /// The retired shards whose records may have moved to `id`.
    fn ancestors(&self, id: i64) -> Vec<i64> {
        let Some(shard) = self.shards.iter().find(|shard| shard.id == id) else {
            return Vec::new();
        };
        let related = self.lanes.iter().filter(|(_, lane)| lane.overlap(shard) > 0);
        related.map(|(&other, _)| other).filter(|&other| self.is_retired(other)).collect()
    }

    /// Whether the shards that now own the hashes of `lane` have all been read.
    fn is_replaced(&self, lane: &Lane) -> bool {
        let is_whole = |shard: &&Shard| self.lanes.get(&shard.id).is_some_and(|lane| lane.whole);
        let taken: u64 = self.shards.iter().filter(is_whole).map(|shard| lane.overlap(shard)).sum();
        taken > u64::from(lane.hashes.end() - lane.hashes.start())
    }

    /// Drops what retired shards have left, reads again what is in doubt, and publishes.
    async fn review(&mut self) {
        self.shards = self.source.client.shards();
        let mut retired: BTreeSet<_> = self.lanes.keys().copied().collect();
        for shard in &self.shards {
            retired.remove(&shard.id);
            self.lanes.entry(shard.id).and_modify(|lane| lane.hashes = shard.hashes.clone());
        }
        for id in retired {
            if !self.is_replaced(&self.lanes[&id]) {
                continue;
            }
            let left = self.replica.keys(id, &Key::default()).cloned().collect();
            self.remove(id, left).await;
            let lane = self.lane(id);
            lane.reset();
            if !lane.is_reading() {
                let waiters = std::mem::take(&mut lane.backlog().waiters);
                self.served.extend(waiters);
                self.lanes.remove(&id);
            }
        }
        for (id, health) in self.events.status().shards {
            // A shard that comes back after such assignments has no gap.
            if health.state == State::Live && !self.is_retired(id) {
                self.lane(id);
            }
            self.lanes.entry(id).and_modify(|lane| lane.review(&health, self.order));
            self.begin_round(id);
        }
        self.publish_status();
        self.publish_copy();
    }

    fn publish_copy(&mut self) {
        let shown = self.replica.shown();
        let is_due = match &self.published {
            Some(published) => !published.is(shown),
            None => self.lanes.values().all(|lane| lane.whole),
        };
        if is_due {
            self.published = Some(shown.clone());
            self.outlet.copy.send_replace(Some(Ok(shown.clone())));
        }
        self.served.clear();
    }

    fn publish_status(&mut self) {
        let mut status = self.events.status();
        if status.closed {
            return;
        }
        for (id, health) in &mut status.shards {
            match self.lanes.get(id) {
                Some(lane) => lane.qualify(health),
                // Its gap is still to come.
                None if health.state == State::Live => *health = Health::default(),
                None => {}
            }
        }
        self.outlet.status.send_if_modified(|old| monitor::replace(old, status));
    }
}
