//! A client's feeds and their subscribers.
//!
//! One lock guards all of it, so a subscriber joins or leaves a feed exactly between two batches.
//! Each method declares its `Wakeups` before it takes the lock, so that they are dropped after it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::continuity::Position;
use super::cursor::Start;
use super::feed;
use super::mailbox::{Fill, Letter, Mailbox, Wakeups};
use crate::Error;
use crate::context::Context;
use crate::routing::ShardKey;
use crate::subscription::health::Signal;
use crate::sync::{Task, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FeedId {
    pub(super) shard: ShardKey,
    serial: u64,
}

pub(super) type SubscriberId = u64;

#[derive(Default)]
pub(crate) struct Hub(Mutex<State>);

#[derive(Default)]
struct State {
    feeds: BTreeMap<FeedId, Feed>,
    subscribers: BTreeMap<SubscriberId, Subscriber>,
    serial: u64,
    closed: bool,
}

struct Subscriber {
    mailbox: Arc<Mailbox>,
    /// The shards that it follows, with a feed or paused.
    shards: BTreeSet<ShardKey>,
    /// Where it stood in shards that have left the assignments, until it is told of their heirs.
    /// They come back if those assignments were a stale node's, from before a split.
    left: BTreeMap<ShardKey, Position>,
    /// The shards in which it has no position yet.
    untold: BTreeSet<ShardKey>,
}

struct Feed {
    members: BTreeMap<SubscriberId, Arc<Mailbox>>,
    position: Option<Position>,
    /// Whether its last signal was a confirmation. Only then does it take in other feeds.
    live: bool,
    task: Task,
}

impl Hub {
    pub(super) fn subscribe(
        &self,
        context: &Arc<Context>,
        mailbox: Arc<Mailbox>,
        starts: Vec<(ShardKey, Start)>,
    ) -> SubscriberId {
        let mut state = lock(&self.0);
        state.serial += 1;
        let id = state.serial;
        if state.closed {
            drop(state);
            mailbox.close();
            return id;
        }
        mailbox.board.replace(None, starts.iter().map(|(shard, _)| shard.id));
        let shards: BTreeSet<_> = starts.iter().map(|(shard, _)| *shard).collect();
        let is_new = |(_, start): &&(ShardKey, Start)| !matches!(start, Start::At(_));
        let untold = starts.iter().filter(is_new).map(|(shard, _)| *shard).collect();
        let left = mailbox.cursor().positions().filter(|(it, _)| !shards.contains(it)).collect();
        state.subscribers.insert(id, Subscriber { mailbox: mailbox.clone(), shards, left, untold });
        for (shard, start) in starts {
            state.start_feed(context, shard, start, [(id, mailbox.clone())].into());
        }
        id
    }

    /// Gives a subscriber that has room again new feeds, from where it stopped.
    pub(super) fn resume(
        &self,
        context: &Arc<Context>,
        id: SubscriberId,
        paused: Vec<(ShardKey, Position)>,
    ) {
        let mut state = lock(&self.0);
        let Some(mailbox) = state.subscribers.get(&id).map(|s| s.mailbox.clone()) else { return };
        for (shard, position) in paused {
            state.start_feed(context, shard, Start::At(position), [(id, mailbox.clone())].into());
        }
    }

    /// Returns the tasks that were stopped because nobody else needs them.
    pub(super) fn unsubscribe(&self, id: SubscriberId) -> Vec<Task> {
        lock(&self.0).remove(id)
    }

    /// The feeds' tasks end with the client's.
    pub(crate) fn close(&self) {
        let closed = State { closed: true, ..State::default() };
        let subscribers = std::mem::replace(&mut *lock(&self.0), closed).subscribers;
        subscribers.values().for_each(|subscriber| subscriber.mailbox.close());
    }

    /// Hands `letter` to a feed's members, and returns how the fullest mailbox stands. The feed is
    /// stopped if it has none left afterwards.
    pub(super) fn publish(&self, id: FeedId, letter: &Letter, confirms: bool) -> Fill {
        let wakeups = &mut Wakeups::default();
        let mut state = lock(&self.0);
        let State { feeds, subscribers, .. } = &mut *state;
        let Some(feed) = feeds.get_mut(&id) else { return Fill::Full };
        for member in feed.members.keys().take_while(|_| letter.introduces) {
            if let Some(Subscriber { left, untold, .. }) = subscribers.get_mut(member) {
                untold.remove(&id.shard);
                left.retain(|shard, _| shard.hashes.intersection(id.shard.hashes).is_none());
            }
        }
        feed.position = Some(letter.position);
        feed.live |= confirms;
        let (confirmed, now) =
            (Signal::Confirmed { offset: Some(letter.position.offset) }, Instant::now());
        let mut fullest = Fill::Low;
        feed.members.retain(|_, mailbox| {
            let fill = mailbox.deliver(letter, now, wakeups);
            if confirms || fill == Fill::Full {
                mailbox.report(id.shard.id, &confirmed, now, wakeups);
            }
            if fill == Fill::Full {
                mailbox.report(id.shard.id, &Signal::Paused, now, wakeups);
            }
            fullest = fullest.max(fill);
            fill != Fill::Full
        });
        if feed.members.is_empty() {
            state.stop_feed(id);
        } else {
            state.merge(id, wakeups);
        }
        fullest
    }

    pub(super) fn report(&self, id: FeedId, signal: &Signal) {
        let wakeups = &mut Wakeups::default();
        if let Some(feed) = lock(&self.0).feeds.get_mut(&id) {
            feed.live &= !matches!(signal, Signal::Trouble(_));
            let now = Instant::now();
            feed.members
                .values()
                .for_each(|mailbox| mailbox.report(id.shard.id, signal, now, wakeups));
        }
    }

    /// Moves the members of a feed that stood at `start` on to the shards that have replaced its own.
    pub(super) fn split(
        &self,
        context: &Arc<Context>,
        id: FeedId,
        successors: &[ShardKey],
        start: Start,
    ) {
        let mut wakeups = Wakeups::default();
        let mut state = lock(&self.0);
        let Some(Feed { members, .. }) = state.feeds.remove(&id) else { return };
        let mut heirs: BTreeMap<(ShardKey, bool), BTreeMap<_, _>> = BTreeMap::new();
        let mut returns = Vec::new();
        for (member, mailbox) in members {
            let Some(Subscriber { shards, left, untold, .. }) = state.subscribers.get_mut(&member)
            else {
                continue;
            };
            shards.remove(&id.shard);
            untold.remove(&id.shard);
            // A sibling's feed may have got there first, while this one was paused.
            let is_told = |heir| shards.contains(heir) && !untold.contains(heir);
            if let Start::At(position) = start
                && !successors.iter().any(is_told)
            {
                left.insert(id.shard, position);
            }
            let followed = successors
                .iter()
                .filter(|shard| shard.hashes.intersection(mailbox.hashes).is_some());
            for &shard in followed {
                // While it opens, it may have had events for the heir's keys from another shard.
                let mut told = shards.difference(untold).chain(left.keys());
                let is_known = told.any(|other| other.hashes.intersection(shard.hashes).is_some());
                if !shards.insert(shard) {
                    continue;
                }
                match left.remove(&shard) {
                    Some(position) => returns.push((shard, position, (member, mailbox.clone()))),
                    None => {
                        untold.insert(shard);
                        heirs.entry((shard, is_known)).or_default().insert(member, mailbox.clone());
                    }
                }
            }
            mailbox.board.replace(Some(id.shard.id), shards.iter().map(|shard| shard.id));
            wakeups.boards.push(mailbox.board.clone());
        }
        for ((shard, is_known), members) in heirs {
            let inherited = match start {
                Start::At(position) => Start::Inherited(Some(position.offset)),
                Start::Now if is_known => Start::Inherited(None),
                start => start,
            };
            state.start_feed(context, shard, inherited, members);
        }
        for (shard, position, member) in returns {
            state.start_feed(context, shard, Start::At(position), [member].into());
        }
    }

    /// Ends the subscriptions of a feed's members, on all their shards.
    pub(super) fn fail(&self, id: FeedId, error: &Error) {
        let mut state = lock(&self.0);
        let members = state.feeds.remove(&id).map(|feed| feed.members).unwrap_or_default();
        members.keys().for_each(|&member| drop(state.remove(member)));
        drop(state);
        members.values().for_each(|mailbox| mailbox.end(Some(error.clone())));
    }
}

impl State {
    fn start_feed(
        &mut self,
        context: &Arc<Context>,
        shard: ShardKey,
        start: Start,
        members: BTreeMap<SubscriberId, Arc<Mailbox>>,
    ) {
        self.serial += 1;
        let id = FeedId { shard, serial: self.serial };
        let was_live = members.values().any(|mailbox| mailbox.board.has_been_live());
        let task = context.tasks.spawn_abortable(feed::run(context.clone(), id, start, was_live));
        self.feeds.insert(id, Feed { members, position: None, live: false, task });
    }

    fn stop_feed(&mut self, id: FeedId) -> Option<Feed> {
        self.feeds.remove(&id).inspect(|feed| feed.task.stop.cancel())
    }

    fn remove(&mut self, id: SubscriberId) -> Vec<Task> {
        self.subscribers.remove(&id);
        let deserted = self.feeds.extract_if(.., |_, feed| {
            feed.members.remove(&id).is_some() && feed.members.is_empty()
        });
        deserted.map(|(_, feed)| feed.task).inspect(|task| task.stop.cancel()).collect()
    }

    /// Joins the feed `id` with one that stands at the same position. The one that is warier of
    /// the shard's offsets goes on, or else the older one.
    fn merge(&mut self, id: FeedId, wakeups: &mut Wakeups) {
        let same_shard =
            self.feeds.range(FeedId { serial: 0, ..id }..=FeedId { serial: u64::MAX, ..id });
        let Some((own, position)) =
            self.feeds.get(&id).and_then(|feed| Some((feed, feed.position?)))
        else {
            return;
        };
        let pair = same_shard.filter(|(other, _)| **other != id).find_map(|(&other, feed)| {
            let theirs = feed.position.filter(|theirs| theirs.coincides_with(position))?;
            let they_host = feed.live && theirs.lineage >= position.lineage;
            let we_host = own.live && position.lineage >= theirs.lineage;
            match (they_host, we_host) {
                (true, true) => Some((id.min(other), id.max(other))),
                (true, false) => Some((other, id)),
                (false, true) => Some((id, other)),
                (false, false) => None,
            }
        });
        let Some((host, guest)) = pair else { return };
        let members = self.stop_feed(guest).map(|feed| feed.members).unwrap_or_default();
        let (confirmed, now) =
            (Signal::Confirmed { offset: Some(position.offset) }, Instant::now());
        members.values().for_each(|mailbox| mailbox.report(id.shard.id, &confirmed, now, wakeups));
        self.feeds.get_mut(&host).expect("it was just found").members.extend(members);
    }
}
