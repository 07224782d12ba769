//! Where the mirror stands with one shard.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::backlog::Backlog;
use super::unconfirmed::UnconfirmedReads;
use crate::recipes::monitor::RequestTrouble;
use crate::runtime::RetryPolicy;
use crate::types::{Error, ErrorKind, Health, Key, KeyOrder, Shard, State};

/// A shard has one round of reads at a time, so that an older answer never follows a newer one.
pub(super) struct ShardSync {
    pub(super) hashes: RangeInclusive<u32>,
    /// Whether the shard has been read in full.
    pub(super) whole: bool,
    backlog: Backlog,
    /// When the oldest entry of the backlog came.
    backlog_since: Option<Instant>,
    round: Option<Round>,
    unconfirmed: UnconfirmedReads,
    pub(super) backoff: RetryPolicy,
    trouble: RequestTrouble,
}

struct Round {
    since: Instant,
    everything: bool,
    /// The subscription's failures that had been reviewed when it began.
    failures: u64,
    /// The keys that were deleted while it ran.
    overtaken: BTreeSet<Key>,
}

impl ShardSync {
    /// It is only to spare readers a record that is already gone, so the rest can be forgotten.
    const MOST_OVERTAKEN: usize = 1 << 16;

    pub(super) fn new(backoff: RetryPolicy) -> Self {
        let mut sync = Self {
            hashes: 0..=u32::MAX,
            whole: false,
            backlog: Backlog::default(),
            backlog_since: None,
            round: None,
            unconfirmed: UnconfirmedReads::default(),
            backoff,
            trouble: RequestTrouble::default(),
        };
        sync.backlog().add_everything();
        sync
    }

    /// The backlog, to add to.
    pub(super) fn backlog(&mut self) -> &mut Backlog {
        self.backlog_since.get_or_insert_with(Instant::now);
        &mut self.backlog
    }

    /// Notes that the copy lacks records of the shard.
    pub(super) fn reset(&mut self) {
        self.whole = false;
        self.backlog().add_everything();
    }

    pub(super) fn is_reading(&self) -> bool {
        self.round.is_some()
    }

    pub(super) fn note_deleted(&mut self, key: &Key) {
        let has_room = |round: &&mut Round| round.overtaken.len() < Self::MOST_OVERTAKEN;
        if let Some(round) = self.round.as_mut().filter(has_room) {
            round.overtaken.insert(key.clone());
        }
    }

    /// Starts a round if one is due: what it reads, and how long it waits first.
    pub(super) fn begin(&mut self) -> Option<(Backlog, Duration)> {
        if self.round.is_some() || self.backlog.is_empty() {
            return None;
        }
        let (since, everything) = (self.backlog_since.take()?, self.backlog.everything);
        let failures = self.unconfirmed.failures();
        self.round = Some(Round { since, everything, failures, overtaken: BTreeSet::new() });
        let pause = self.trouble.since.map(|_| self.backoff.delay()).unwrap_or_default();
        Some((std::mem::take(&mut self.backlog), pause))
    }

    /// Ends the round, and returns the keys that were deleted while it ran. `offset` is the
    /// shard's throughout the round, if that is known, and `subscription` its health now.
    pub(super) fn succeed(
        &mut self,
        read: &Backlog,
        offset: Option<i64>,
        subscription: &Health,
        order: KeyOrder,
    ) -> BTreeSet<Key> {
        let round = self.round.take().expect("a round was begun");
        // After a failure, the same offset may be that of another history.
        let is_announced = offset.is_some()
            && (offset, round.failures) == (subscription.offset, subscription.failures);
        if round.failures != self.unconfirmed.failures() {
            self.backlog().merge(Backlog { waiters: Vec::new(), ..read.clone() }, order);
        } else if !is_announced {
            self.unconfirmed.add(read.clone(), order);
        }
        self.whole |= round.everything;
        self.trouble.note(None);
        self.backoff.reset();

        round.overtaken
    }

    /// Ends the round, and returns whether the trouble is new.
    pub(super) fn fail(&mut self, unread: Backlog, error: Error, order: KeyOrder) -> bool {
        self.backlog_since = self.round.take().map(|round| round.since);
        self.backlog.merge(unread, order);
        let is_new = !self.is_troubled();
        self.trouble.note(Some(&error));
        is_new
    }

    /// Takes in the health of the shard's subscription.
    pub(super) fn review(&mut self, health: &Health, order: KeyOrder) {
        let again = self.unconfirmed.review(health, Instant::now().into_std(), order);
        if !again.is_empty() {
            self.backlog().merge(again, order);
        }
    }

    pub(super) fn is_troubled(&self) -> bool {
        self.trouble.since.is_some()
    }

    /// How many of its hashes `shard` owns.
    pub(super) fn overlap(&self, shard: &Shard) -> u64 {
        let start = *self.hashes.start().max(shard.hashes.start());
        let end = *self.hashes.end().min(shard.hashes.end());
        (u64::from(end) + 1).saturating_sub(start.into())
    }

    /// Turns the health of the shard's subscription into that of its copy.
    pub(super) fn qualify(&self, health: &mut Health) {
        let behind_since = self.round.as_ref().map(|round| round.since).or(self.backlog_since);
        if let Some(since) = behind_since {
            health.confirmed_at = health.confirmed_at.map(|at| at.min(since.into_std()));
        }
        let reloads = self.backlog.everything || self.round.as_ref().is_some_and(|r| r.everything);
        if health.state == State::Live && reloads {
            health.state = State::Recovering;
        }
        // A read fails only after the client has tried it for the whole request timeout.
        let last = self.trouble.last_error.as_ref();
        self.trouble.show(health, last.is_some_and(|it| it.kind() != ErrorKind::ShardNotFound));
    }
}
