//! A client's watchers and their subscribers.
//!
//! One lock guards all of it, so a subscriber joins or leaves a watcher exactly between two batches.
//! Each method declares its `Wakeups` before it takes the lock, so that they are dropped after it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::continuity::Position;
use super::cursor::Start;
use super::queue::{EventQueue, Fill, QueuedBatch, Wakeups};
use super::watcher;
use crate::cluster::ShardKey;
use crate::runtime::{Task, lock};
use crate::stream::Signal;
use crate::types::Error;
use crate::watch::Watches;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WatcherId {
    pub(super) shard: ShardKey,
    serial: u64,
}

pub(super) type SubscriberId = u64;

#[derive(Default)]
pub(crate) struct Broadcaster(Mutex<State>);

#[derive(Default)]
struct State {
    watchers: BTreeMap<WatcherId, Entry>,
    subscribers: BTreeMap<SubscriberId, Subscriber>,
    serial: u64,
    closed: bool,
}

struct Subscriber {
    queue: Arc<EventQueue>,
    /// The shards that it follows, with a watcher or paused.
    shards: BTreeSet<ShardKey>,
    /// Where it stood in shards that have left the assignments, until it is told of their successors.
    /// They come back if those assignments were a stale node's, from before a split.
    left: BTreeMap<ShardKey, Position>,
    /// The shards in which it has no position yet.
    untold: BTreeSet<ShardKey>,
}

/// A watcher, as seen from outside its task.
struct Entry {
    members: BTreeMap<SubscriberId, Arc<EventQueue>>,
    position: Option<Position>,
    /// Whether its last signal was a confirmation. Only then does it take in other watchers.
    live: bool,
    task: Task,
}

impl Broadcaster {
    pub(super) fn subscribe(
        &self,
        watches: &Arc<Watches>,
        queue: Arc<EventQueue>,
        starts: Vec<(ShardKey, Start)>,
    ) -> SubscriberId {
        let mut state = lock(&self.0);
        state.serial += 1;
        let id = state.serial;
        if state.closed {
            drop(state);
            queue.consumer.close();
            return id;
        }
        let shards: BTreeSet<_> = starts.iter().map(|(shard, _)| *shard).collect();
        let is_new = |(_, start): &&(ShardKey, Start)| !matches!(start, Start::At(_));
        let untold = starts.iter().filter(is_new).map(|(shard, _)| *shard).collect();
        let left = queue.cursor().positions().filter(|(it, _)| !shards.contains(it)).collect();
        state.subscribers.insert(id, Subscriber { queue: queue.clone(), shards, left, untold });
        for &(shard, start) in &starts {
            state.start_watcher(watches, shard, start, [(id, queue.clone())].into());
        }
        // Last, since starting a watcher goes through all shards of the status.
        queue.consumer.status.replace(None, starts.iter().map(|(shard, _)| shard.id));
        id
    }

    /// Gives a subscriber that has room again new watchers, from where it stopped.
    pub(super) fn resume(
        &self,
        watches: &Arc<Watches>,
        id: SubscriberId,
        paused: Vec<(ShardKey, Position)>,
    ) {
        let mut state = lock(&self.0);
        let Some(queue) = state.subscribers.get(&id).map(|s| s.queue.clone()) else { return };
        for (shard, position) in paused {
            state.start_watcher(watches, shard, Start::At(position), [(id, queue.clone())].into());
        }
    }

    /// Returns the tasks that were stopped because nobody else needs them.
    pub(super) fn unsubscribe(&self, id: SubscriberId) -> Vec<Task> {
        lock(&self.0).remove(id)
    }

    /// The watchers' tasks end with the client's.
    pub(crate) fn close(&self) {
        let closed = State { closed: true, ..State::default() };
        let subscribers = std::mem::replace(&mut *lock(&self.0), closed).subscribers;
        subscribers.values().for_each(|subscriber| subscriber.queue.consumer.close());
    }

    /// Hands `queued` to a watcher's members, and returns how the fullest queue stands. The watcher is
    /// stopped if it has none left afterwards.
    pub(super) fn publish(&self, id: WatcherId, queued: &QueuedBatch, confirms: bool) -> Fill {
        let wakeups = &mut Wakeups::default();
        let mut state = lock(&self.0);
        let State { watchers, subscribers, .. } = &mut *state;
        let Some(watcher) = watchers.get_mut(&id) else { return Fill::Full };
        for member in watcher.members.keys().take_while(|_| queued.introduces) {
            if let Some(Subscriber { left, untold, .. }) = subscribers.get_mut(member) {
                untold.remove(&id.shard);
                left.retain(|shard, _| shard.hashes.intersection(id.shard.hashes).is_none());
            }
        }
        watcher.position = Some(queued.position);
        watcher.live |= confirms;
        let (confirmed, now) =
            (Signal::Confirmed { offset: Some(queued.position.offset) }, Instant::now());
        let mut fullest = Fill::Low;
        watcher.members.retain(|_, queue| {
            let fill = queue.deliver(queued, now, wakeups);
            if confirms || fill == Fill::Full {
                queue.report(id.shard.id, &confirmed, now, wakeups);
            }
            if fill == Fill::Full {
                queue.report(id.shard.id, &Signal::Paused, now, wakeups);
            }
            fullest = fullest.max(fill);
            fill != Fill::Full
        });
        if watcher.members.is_empty() {
            state.stop_watcher(id);
        } else {
            state.merge(id, wakeups);
        }
        fullest
    }

    pub(super) fn report(&self, id: WatcherId, signal: &Signal) {
        let wakeups = &mut Wakeups::default();
        if let Some(watcher) = lock(&self.0).watchers.get_mut(&id) {
            watcher.live &= !matches!(signal, Signal::Trouble(_));
            let now = Instant::now();
            watcher
                .members
                .values()
                .for_each(|queue| queue.report(id.shard.id, signal, now, wakeups));
        }
    }

    /// Moves the members of a watcher that stood at `start` on to the shards that have replaced its
    /// own.
    pub(super) fn split(
        &self,
        watches: &Arc<Watches>,
        id: WatcherId,
        successors: &[ShardKey],
        start: Start,
    ) {
        let mut wakeups = Wakeups::default();
        let mut state = lock(&self.0);
        let Some(Entry { members, .. }) = state.watchers.remove(&id) else { return };
        let mut starts: BTreeMap<(ShardKey, bool), BTreeMap<_, _>> = BTreeMap::new();
        let mut returns = Vec::new();
        for (member, queue) in members {
            let Some(Subscriber { shards, left, untold, .. }) = state.subscribers.get_mut(&member)
            else {
                continue;
            };
            shards.remove(&id.shard);
            untold.remove(&id.shard);
            // A sibling's watcher may have got there first, while this one was paused.
            let is_told = |successor| shards.contains(successor) && !untold.contains(successor);
            if let Start::At(position) = start
                && !successors.iter().any(is_told)
            {
                left.insert(id.shard, position);
            }
            let followed =
                successors.iter().filter(|shard| shard.hashes.intersection(queue.hashes).is_some());
            for &shard in followed {
                // While it opens, it may have had events for the successor's keys from another shard.
                let mut told = shards.difference(untold).chain(left.keys());
                let is_known = told.any(|other| other.hashes.intersection(shard.hashes).is_some());
                if !shards.insert(shard) {
                    continue;
                }
                match left.remove(&shard) {
                    Some(position) => returns.push((shard, position, (member, queue.clone()))),
                    None => {
                        untold.insert(shard);
                        starts.entry((shard, is_known)).or_default().insert(member, queue.clone());
                    }
                }
            }
            queue.consumer.status.replace(Some(id.shard.id), shards.iter().map(|shard| shard.id));
            wakeups.statuses.push(queue.consumer.status.clone());
        }
        for ((shard, is_known), members) in starts {
            let inherited = match start {
                Start::At(position) => Start::Inherited(Some(position.offset)),
                Start::Now if is_known => Start::Inherited(None),
                start => start,
            };
            state.start_watcher(watches, shard, inherited, members);
        }
        for (shard, position, member) in returns {
            state.start_watcher(watches, shard, Start::At(position), [member].into());
        }
    }

    /// Ends the subscriptions of a watcher's members, on all their shards.
    pub(super) fn fail(&self, id: WatcherId, error: &Error) {
        let mut state = lock(&self.0);
        let members = state.watchers.remove(&id).map(|watcher| watcher.members).unwrap_or_default();
        members.keys().for_each(|&member| drop(state.remove(member)));
        drop(state);
        members.values().for_each(|queue| queue.consumer.end(Some(error.clone())));
    }
}

impl State {
    fn start_watcher(
        &mut self,
        watches: &Arc<Watches>,
        shard: ShardKey,
        start: Start,
        members: BTreeMap<SubscriberId, Arc<EventQueue>>,
    ) {
        self.serial += 1;
        let id = WatcherId { shard, serial: self.serial };
        let was_live = members.values().any(|queue| queue.consumer.status.has_been_live());
        let task = watches.cluster.tasks.spawn_abortable(watcher::run(
            watches.clone(),
            id,
            start,
            was_live,
        ));
        self.watchers.insert(id, Entry { members, position: None, live: false, task });
    }

    fn stop_watcher(&mut self, id: WatcherId) -> Option<Entry> {
        self.watchers.remove(&id).inspect(|watcher| watcher.task.stop.cancel())
    }

    fn remove(&mut self, id: SubscriberId) -> Vec<Task> {
        self.subscribers.remove(&id);
        let deserted = self.watchers.extract_if(.., |_, watcher| {
            watcher.members.remove(&id).is_some() && watcher.members.is_empty()
        });
        deserted.map(|(_, watcher)| watcher.task).inspect(|task| task.stop.cancel()).collect()
    }

    /// Joins the watcher `id` with one that stands at the same position. The one that is warier of
    /// the shard's offsets goes on, or else the older one.
    fn merge(&mut self, id: WatcherId, wakeups: &mut Wakeups) {
        let same_shard = self
            .watchers
            .range(WatcherId { serial: 0, ..id }..=WatcherId { serial: u64::MAX, ..id });
        let Some((own, position)) =
            self.watchers.get(&id).and_then(|watcher| Some((watcher, watcher.position?)))
        else {
            return;
        };
        let pair = same_shard.filter(|(other, _)| **other != id).find_map(|(&other, watcher)| {
            let theirs = watcher.position.filter(|theirs| theirs.coincides_with(position))?;
            let they_host = watcher.live && theirs.lineage >= position.lineage;
            let we_host = own.live && position.lineage >= theirs.lineage;
            match (they_host, we_host) {
                (true, true) => Some((id.min(other), id.max(other))),
                (true, false) => Some((other, id)),
                (false, true) => Some((id, other)),
                (false, false) => None,
            }
        });
        let Some((host, guest)) = pair else { return };
        let members = self.stop_watcher(guest).map(|watcher| watcher.members).unwrap_or_default();
        let (confirmed, now) =
            (Signal::Confirmed { offset: Some(position.offset) }, Instant::now());
        members.values().for_each(|queue| queue.report(id.shard.id, &confirmed, now, wakeups));
        self.watchers.get_mut(&host).expect("it was just found").members.extend(members);
    }
}
