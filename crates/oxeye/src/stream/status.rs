//! How a subscription's tasks report its health, and how users await that.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oxeye_proto::latest;

use crate::runtime::{HealthMeter, Metrics};
use crate::types::{Error, ErrorKind, GapReason, Health, Result, State, Status};

/// Failures that go on for this long, with no confirmation in between, make a shard unhealthy.
const TOLERANCE: Duration = Duration::from_secs(1);

/// What happened to a subscription's calls.
#[derive(Clone, Debug)]
pub(crate) enum Signal {
    /// The subscription is current. Opening waits for this from every shard.
    Confirmed {
        offset: Option<i64>,
    },
    /// Events or a gap up to this offset are about to be handed over.
    Reached(i64),
    Gap(GapReason),
    Renewed,
    Trouble(Error),
    /// A call that should be answered at once is still waiting.
    Overdue,
    Unchecked(bool),
    Paused,
}

impl Health {
    /// Returns whether the change is one that watchers are woken for.
    pub(crate) fn apply(&mut self, signal: &Signal, now: tokio::time::Instant) -> bool {
        let (before, now) = ((self.state, self.unchecked), now.into_std());
        match signal {
            Signal::Confirmed { offset } => {
                (self.state, self.confirmed_at, self.troubled_since) =
                    (State::Live, Some(now), None);
                self.offset = offset.or(self.offset);
            }
            Signal::Reached(offset) => self.offset = Some(*offset),
            Signal::Gap(GapReason::Trimmed | GapReason::Unproved) => self.assumptions += 1,
            Signal::Gap(_) => {}
            Signal::Renewed => self.renewals += 1,
            Signal::Trouble(error) => {
                let lasting = now - *self.troubled_since.get_or_insert(now) >= TOLERANCE;
                self.state = if lasting { State::Unhealthy } else { State::Recovering };
                self.last_error = Some(error.clone());
                self.failures += 1;
            }
            Signal::Overdue if self.state == State::Recovering => self.state = State::Unhealthy,
            Signal::Overdue => {}
            Signal::Unchecked(unchecked) => self.unchecked = *unchecked,
            Signal::Paused => self.state = State::Paused,
        }
        before != (self.state, self.unchecked)
    }
}

/// Reads and awaits a subscription's [`Status`] from any task. It does not keep the subscription
/// open.
#[derive(Clone, Debug)]
pub struct StatusWatch(latest::Receiver<Status>);

impl StatusWatch {
    /// The status now.
    pub fn current(&self) -> Status {
        match self.0.is_forked() {
            true => Status { closed: true, failure: Some(Error::forked()), ..Status::default() },
            false => self.0.borrow().clone(),
        }
    }

    /// One shard's part of the status now, without a copy of the others'.
    pub(crate) fn health(&self, shard: i64) -> Option<Health> {
        self.0.borrow().shards.get(&shard).cloned()
    }

    /// Waits until a shard's state or the set of shards differs from when this last returned.
    /// Offsets, times and counters alone do not count. After the status that says
    /// [`closed`](Status::closed) it returns `None`.
    pub async fn changed(&mut self) -> Option<Status> {
        if self.0.borrow().closed && !self.0.has_changed() {
            return None;
        }
        self.0.changed().await?;
        Some(self.0.borrow_and_update().clone())
    }

    /// Waits for a status that meets `condition`, which is tried now and after each such change.
    /// It returns `None` if the subscription ends first.
    pub async fn wait_for(&mut self, mut condition: impl FnMut(&Status) -> bool) -> Option<Status> {
        drop(self.0.borrow_and_update());
        let mut status = self.current();
        while !condition(&status) {
            status = self.changed().await?;
        }
        Some(status)
    }
}

/// Where a subscription's tasks write its status.
#[derive(Clone, Default)]
pub(crate) struct StatusSender(latest::Sender<Status>, Arc<OnceLock<HealthMeter>>);

impl StatusSender {
    /// Reports the shards that are added from now on as metrics too.
    pub(crate) fn measure(&self, metrics: &Metrics, subscription: &'static str) {
        let _ = self.1.set(HealthMeter::new(metrics, subscription));
    }

    fn show(&self, status: &Status, shard: i64) {
        if let Some(meter) = self.1.get() {
            meter.show(Some(shard), status.shards.get(&shard).filter(|_| !status.closed));
        }
    }

    pub(crate) fn watch(&self) -> StatusWatch {
        StatusWatch(self.0.subscribe())
    }

    pub(crate) fn current(&self) -> Status {
        self.watch().current()
    }

    pub(crate) fn has_been_live(&self) -> bool {
        self.0.borrow().shards.values().any(|health| health.confirmed_at.is_some())
    }

    pub(crate) fn report(&self, shard: i64, signal: &Signal, now: tokio::time::Instant) {
        if self.record(shard, signal, now) {
            self.announce();
        }
    }

    /// Like [`report`](Self::report), but only says whether watchers are to be woken.
    #[must_use]
    pub(crate) fn record(&self, shard: i64, signal: &Signal, now: tokio::time::Instant) -> bool {
        let mut changed = false;
        self.0.send_if_modified(|status| {
            let health = status.shards.get_mut(&shard);
            changed = health.is_some_and(|health| health.apply(signal, now));
            self.show(status, shard);
            false
        });
        changed
    }

    /// Shows the status of a recipe, which makes it from that of its subscription.
    pub(crate) fn publish(&self, new: Status) {
        let states = |status: &Status| -> Vec<_> {
            status.shards.iter().map(|(&id, it)| (id, it.state, it.unchecked)).collect()
        };
        self.0.send_if_modified(|old| {
            !old.closed && states(&std::mem::replace(old, new)) != states(old)
        });
    }

    pub(crate) fn announce(&self) {
        self.0.send_modify(|_| {});
    }

    /// Shows the shards `new` in the place of `old`. Watchers learn of it by the next
    /// [`announce`](Self::announce).
    pub(crate) fn replace(&self, old: Option<i64>, new: impl Iterator<Item = i64>) {
        self.0.send_if_modified(|status| {
            if let Some(old) = old {
                status.shards.remove(&old);
                self.show(status, old);
            }
            for shard in new {
                status.shards.entry(shard).or_default();
                self.show(status, shard);
            }
            false
        });
    }

    pub(crate) fn close(&self, failure: Option<Error>) {
        self.0.send_if_modified(|status| {
            let open = !std::mem::replace(&mut status.closed, true);
            if open {
                status.failure = failure;
                status.shards.keys().for_each(|&shard| self.show(status, shard));
            }
            open
        });
    }

    /// Like [`close`](Self::close), but it also gives one that is closed already its failure.
    pub(crate) fn fail(&self, failure: Error) {
        self.close(Some(failure.clone()));
        self.0.send_if_modified(|it| it.failure.is_none() && it.failure.replace(failure).is_none());
    }

    /// Waits until every shard has been confirmed once.
    pub(crate) async fn opened(&self, time_limit: Duration) -> Result<()> {
        let unconfirmed = |health: &&Health| health.confirmed_at.is_none();
        let is_open = |status: &Status| !status.shards.values().any(|health| unconfirmed(&health));
        let mut changes = self.0.subscribe();
        let _ =
            tokio::time::timeout(time_limit, changes.wait_for(|s| s.closed || is_open(s))).await;
        let status = self.0.borrow();
        match status.shards.iter().find(|(_, health)| unconfirmed(health)) {
            _ if status.closed => Err(status.failure.clone().unwrap_or_else(Error::closed)),
            Some((&shard, health)) => {
                let cause = health.last_error.clone().filter(|e| e.kind() != ErrorKind::Timeout);
                Err(Error::timeout(time_limit, cause).on_shard(shard))
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_trouble_is_unhealthy() {
        let (mut health, start) = (Health::default(), tokio::time::Instant::now());
        let trouble = Signal::Trouble(Error::unavailable("down"));
        assert!(health.apply(&Signal::Confirmed { offset: Some(4) }, start));
        assert!(!health.apply(&Signal::Renewed, start));
        assert!(health.apply(&trouble, start));
        assert!(!health.apply(&trouble, start + TOLERANCE / 2));
        assert_eq!(health.state, State::Recovering);
        assert!(health.apply(&trouble, start + TOLERANCE));
        assert_eq!(
            (health.state, health.troubled_since),
            (State::Unhealthy, Some(start.into_std()))
        );
        health.apply(&Signal::Confirmed { offset: None }, start + TOLERANCE);
        assert_eq!(
            (health.state, health.offset, health.renewals, health.failures),
            (State::Live, Some(4), 1, 3)
        );
    }
}
