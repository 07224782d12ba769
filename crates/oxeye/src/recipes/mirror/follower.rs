//! The task that keeps a mirror's copy current.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use oxeye_proto::latest;
use tokio::sync::mpsc;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::backlog::{Backlog, Waiter};
use super::replica::Replica;
use super::round::{self, Findings, Source};
use super::shard_sync::ShardSync;
use super::{Published, Snapshot};
use crate::cluster::Cluster;
use crate::recipes::monitor;
use crate::recipes::retry::severity;
use crate::runtime::{BoxFuture, warn_throttled};
use crate::stream::StatusSender;
use crate::types::{Error, ErrorKind, Event, Health, Key, KeyOrder, Result, Shard, State};
use crate::watch::Notifications;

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
pub(super) struct Publisher {
    pub(super) copy: latest::Sender<Published>,
    pub(super) status: StatusSender,
    pub(super) cluster: Arc<Cluster>,
}

impl Publisher {
    fn end(&self, error: Error) {
        let failure = monitor::failure(&self.cluster, error.clone());
        self.status.close(failure.clone());
        let error = failure.unwrap_or(error);
        if !matches!(*self.copy.borrow(), Some(Err(_))) {
            self.copy.send_replace(Some(Err(error)));
        }
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.end(Error::new(ErrorKind::Closed, "the mirror is closed"));
    }
}

pub(super) struct Follower {
    /// First, so that it is dropped before the waiters: they must find that the mirror has ended.
    publisher: Publisher,
    requests: mpsc::Receiver<Request>,
    source: Arc<Source>,
    events: Notifications,
    order: KeyOrder,
    replica: Replica,
    /// An entry outlives its shard until those that took over its hashes have been read.
    syncs: BTreeMap<i64, ShardSync>,
    /// The namespace's shards when they were last looked at, and the entries that are not among them.
    shards: BTreeMap<i64, Shard>,
    retired: BTreeSet<i64>,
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
        publisher: Publisher,
        requests: mpsc::Receiver<Request>,
    ) -> Self {
        Self {
            publisher,
            requests,
            shards: BTreeMap::new(),
            retired: BTreeSet::new(),
            source: Arc::new(source),
            events,
            order,
            replica: Replica::new(order),
            syncs: BTreeMap::new(),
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
        self.publisher.end(error);
    }

    async fn follow(&mut self) -> Result<std::convert::Infallible> {
        let mut subscription = self.events.watch_status();
        let mut tick = interval(STATUS_INTERVAL);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for shard in self.events.status().shards.into_keys() {
            self.sync(shard);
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

    fn sync(&mut self, id: i64) -> &mut ShardSync {
        if !self.syncs.contains_key(&id) {
            let mut sync = ShardSync::new(self.source.recipes.cluster.retry_policy());
            let known = self.shards.get(&id).map(|shard| sync.hashes = shard.hashes.clone());
            self.syncs.insert(id, sync);
            if known.is_none() {
                self.look_at_shards();
            }
        }
        self.syncs.get_mut(&id).expect("it is there now")
    }

    fn look_at_shards(&mut self) {
        let shards = self.source.recipes.cluster.shards().into_iter();
        self.shards = shards.map(|shard| (shard.id, shard)).collect();
        self.retired.clear();
        for (&id, sync) in &mut self.syncs {
            match self.shards.get(&id) {
                Some(shard) => sync.hashes = shard.hashes.clone(),
                None => drop(self.retired.insert(id)),
            }
        }
    }

    fn take_events(&mut self, events: Vec<Event>) {
        let (shard, order, source) = (events[0].shard(), self.order, self.source.clone());
        let (sync, mut has_gap) = (self.sync(shard), false);
        for event in events {
            match event {
                Event::Created { key, .. } | Event::Modified { key, .. } => {
                    sync.backlog().add_key(key);
                }
                Event::Deleted { key, .. } => {
                    sync.note_deleted(&key);
                    sync.backlog().add_key(key);
                }
                Event::RangeDeleted { start, .. } => {
                    // The event hides a put of its start key in the same batch.
                    if start.starts_with(&source.prefix) {
                        sync.backlog().add_key(start.clone());
                    }
                    sync.backlog().add_range(start, order);
                }
                Event::Gap { .. } => {
                    sync.backlog().add_everything();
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
            let present = self.source.recipes.cluster.shards().into_iter().map(|shard| shard.id);
            present.chain(self.syncs.keys().copied()).collect()
        };
        let shards: BTreeSet<_> = shard.map_or_else(every_shard, |id| [id].into());
        for shard in shards {
            let backlog = self.sync(shard).backlog();
            match &key {
                Some(key) => backlog.add_key(key.clone()),
                None => backlog.add_everything(),
            }
            backlog.add_waiter(waiter.clone());
            self.begin_round(shard);
        }
    }

    fn begin_round(&mut self, shard: i64) {
        let Some((backlog, pause)) = self.syncs.get_mut(&shard).and_then(ShardSync::begin) else {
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
        let sync = self.syncs.get_mut(&shard).expect("a shard's entry stays while it reads");
        // If the mirror ends here, they must not go on before that is published.
        self.served.extend(read.waiters.iter().cloned());
        let is_routine = found.is_ok() && !read.everything && !sync.is_troubled();
        match found {
            Ok(found) => self.apply(shard, read, found).await?,
            Err(error) if error.kind() == ErrorKind::ShardNotFound => {
                sync.fail(read, error, self.order);
            }
            Err(error) if matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Closed) => {
                return Err(error);
            }
            Err(error) if self.published.is_none() => return Err(error),
            Err(error) if sync.backoff.gives_up(severity(&error), Instant::now()) => {
                return Err(error);
            }
            Err(error) => {
                if sync.fail(read, error.clone(), self.order) {
                    let failures = &self.source.recipes.cluster.pool.warnings;
                    warn_throttled!(failures, shard, %error, "a mirror cannot read a shard");
                }
            }
        }
        if is_routine {
            self.publish_copy();
        } else if !self.awaits_first_rounds() {
            self.review().await;
        }
        self.begin_round(shard);
        Ok(())
    }

    /// Changes the working copy. Readers see none of it before it is published.
    async fn apply(&mut self, shard: i64, read: Backlog, mut found: Findings) -> Result<()> {
        let (order, health) =
            (self.order, self.source.subscription.health(shard).unwrap_or_default());
        let mut overtaken = self.sync(shard).succeed(&read, found.offset, &health, order);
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
            self.sync(id).reset();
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

    /// Whether nothing can be published before a round ends that is under way. A review goes
    /// through every shard, so it waits for the last of them.
    fn awaits_first_rounds(&self) -> bool {
        let is_first = |sync: &ShardSync| !sync.whole && sync.is_reading() && !sync.is_troubled();
        self.published.is_none() && self.syncs.values().rev().any(is_first)
    }

    /// The retired shards whose records may have moved to `id`.
    fn ancestors(&self, id: i64) -> Vec<i64> {
        let Some(shard) = self.shards.get(&id) else { return Vec::new() };
        self.retired.iter().copied().filter(|other| self.syncs[other].overlap(shard) > 0).collect()
    }

    /// Whether the shards that now own the hashes of `sync` have all been read.
    fn is_replaced(&self, sync: &ShardSync) -> bool {
        let is_whole = |shard: &&Shard| self.syncs.get(&shard.id).is_some_and(|sync| sync.whole);
        let taken: u64 =
            self.shards.values().filter(is_whole).map(|shard| sync.overlap(shard)).sum();
        taken > u64::from(sync.hashes.end() - sync.hashes.start())
    }

    /// Drops what retired shards have left, reads again what is in doubt, and publishes.
    async fn review(&mut self) {
        self.look_at_shards();
        for id in self.retired.clone() {
            if !self.is_replaced(&self.syncs[&id]) {
                continue;
            }
            let left = self.replica.keys(id, &Key::default()).cloned().collect();
            self.remove(id, left).await;
            let sync = self.sync(id);
            sync.reset();
            if !sync.is_reading() {
                let waiters = std::mem::take(&mut sync.backlog().waiters);
                self.served.extend(waiters);
                self.syncs.remove(&id);
                self.retired.remove(&id);
            }
        }
        for (id, health) in self.events.status().shards {
            // A shard that comes back after such assignments has no gap.
            if health.state == State::Live && self.shards.contains_key(&id) {
                self.sync(id);
            }
            self.syncs.entry(id).and_modify(|sync| sync.review(&health, self.order));
            self.begin_round(id);
        }
        self.publish_status();
        self.publish_copy();
    }

    fn publish_copy(&mut self) {
        let shown = self.replica.shown();
        let is_due = match &self.published {
            Some(published) => !published.is(shown),
            None => self.syncs.values().all(|sync| sync.whole),
        };
        if is_due {
            self.published = Some(shown.clone());
            self.publisher.copy.send_replace(Some(Ok(shown.clone())));
        }
        self.served.clear();
    }

    fn publish_status(&mut self) {
        let mut status = self.events.status();
        if status.closed {
            return;
        }
        for (id, health) in &mut status.shards {
            match self.syncs.get(id) {
                Some(sync) => sync.qualify(health),
                // Its gap is still to come.
                None if health.state == State::Live => *health = Health::default(),
                None => {}
            }
        }
        self.publisher.status.publish(status);
    }
}
