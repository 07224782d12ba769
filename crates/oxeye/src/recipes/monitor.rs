//! The status of a recipe that follows one shard: its subscription's, and that of its own requests.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::retry::severity;
use crate::cluster::Cluster;
use crate::runtime::lock;
use crate::stream::{StatusSender, StatusWatch};
use crate::types::{Error, ErrorKind, Health, Result, State};
use crate::watch::Notifications;

/// How often times and counters are brought up to date, and how long trouble lasts before it is
/// unhealthy.
const TICK: Duration = Duration::from_secs(1);
/// A request that takes longer is trouble, although it may yet succeed.
const OVERDUE: Duration = Duration::from_secs(5);

pub(super) struct Monitor {
    cluster: Arc<Cluster>,
    subscription: StatusWatch,
    status: StatusSender,
    requests: Mutex<RequestTrouble>,
}

/// How a recipe's own requests on a shard have fared.
#[derive(Clone, Default)]
pub(super) struct RequestTrouble {
    pub(super) since: Option<Instant>,
    pub(super) last_error: Option<Error>,
    failures: u64,
}

impl RequestTrouble {
    /// Takes in the end of a request.
    pub(super) fn note(&mut self, failure: Option<&Error>) {
        self.since = failure.map(|_| self.since.unwrap_or_else(Instant::now));
        self.last_error = failure.cloned().or(self.last_error.take());
        self.failures += u64::from(failure.is_some());
    }

    /// Adds itself to the health of the shard's subscription.
    pub(super) fn show(&self, health: &mut Health, is_serious: bool) {
        health.failures += self.failures;
        if self.since.is_some() || health.last_error.is_none() {
            health.last_error = self.last_error.clone();
        }
        let Some(since) = self.since.map(Instant::into_std) else { return };
        if is_serious {
            health.state = State::Unhealthy;
        } else if health.state == State::Live {
            health.state = State::Recovering;
        }
        health.confirmed_at = health.confirmed_at.map(|at| at.min(since));
        health.troubled_since = Some(health.troubled_since.map_or(since, |at| at.min(since)));
    }
}

impl Monitor {
    /// It writes to `status` until somebody closes that.
    pub(super) fn new(
        cluster: &Arc<Cluster>,
        events: &Notifications,
        status: StatusSender,
    ) -> Self {
        let (cluster, subscription) = (cluster.clone(), events.watch_status());
        let monitor = Self { cluster, subscription, status, requests: Mutex::default() };
        monitor.publish();
        monitor
    }

    /// Keeps the status current while `work` runs, and ends that if the subscription ends.
    pub(super) async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut work, mut subscription) = (pin!(work), self.subscription.clone());
        while self.publish() {
            tokio::select! {
                biased;
                result = &mut work => return result,
                _ = subscription.changed() => {}
                () = sleep(TICK) => {}
            }
        }
        Err(subscription.current().failure.unwrap_or_else(Error::closed))
    }

    /// Repeats `attempt` until it succeeds or is refused for good. Its failures show in the status.
    pub(super) async fn retry<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let watched = || async {
            let mut attempt = pin!(attempt());
            let result = match timeout(OVERDUE, &mut attempt).await {
                Ok(result) => result,
                Err(_) => {
                    self.note(Some(&Error::timeout(OVERDUE, None)));
                    attempt.await
                }
            };
            self.note(result.as_ref().err());
            result
        };
        self.cluster.retry_policy().run(severity, watched).await
    }

    fn note(&self, failure: Option<&Error>) {
        lock(&self.requests).note(failure);
        self.publish();
    }

    /// Returns whether the subscription is open.
    fn publish(&self) -> bool {
        let (mut status, requests) = (self.subscription.current(), lock(&self.requests).clone());
        if status.closed {
            return false;
        }
        let is_serious = requests.since.is_some_and(|since| since.elapsed() >= TICK);
        status.shards.values_mut().for_each(|health| requests.show(health, is_serious));
        self.status.publish(status);
        true
    }
}

/// The failure behind the `ending` of a recipe. There is none if it or its client was closed.
pub(super) fn failure(cluster: &Cluster, ending: Error) -> Option<Error> {
    match ending.kind() {
        ErrorKind::Closed => cluster.tasks.failure(),
        _ => Some(ending),
    }
}
