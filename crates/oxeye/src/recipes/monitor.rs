//! The status of a recipe that follows one shard: its subscription's, and that of its own requests.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::retry::severity;
use crate::cluster::Cluster;
use crate::runtime::{lock, watch};
use crate::stream::StatusWatch;
use crate::types::{Error, ErrorKind, Result, State, Status};
use crate::watch::Notifications;

/// How often times and counters are brought up to date, and how long trouble lasts before it is
/// unhealthy.
const TICK: Duration = Duration::from_secs(1);
/// A request that takes longer is trouble, although it may yet succeed.
const OVERDUE: Duration = Duration::from_secs(5);

pub(super) struct Monitor {
    cluster: Arc<Cluster>,
    subscription: StatusWatch,
    status: watch::Sender<Status>,
    requests: Mutex<RequestTrouble>,
}

#[derive(Clone, Default)]
struct RequestTrouble {
    troubled_since: Option<Instant>,
    last_error: Option<Error>,
    failures: u64,
}

impl Monitor {
    /// It writes to `status` until somebody closes that.
    pub(super) fn new(
        cluster: &Arc<Cluster>,
        events: &Notifications,
        status: watch::Sender<Status>,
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
        let mut requests = lock(&self.requests);
        let since = requests.troubled_since.unwrap_or_else(Instant::now);
        requests.troubled_since = failure.map(|_| since);
        requests.last_error = failure.cloned().or(requests.last_error.take());
        requests.failures += u64::from(failure.is_some());
        drop(requests);
        self.publish();
    }

    /// Returns whether the subscription is open.
    fn publish(&self) -> bool {
        let (mut status, requests) = (self.subscription.current(), lock(&self.requests).clone());
        if status.closed {
            return false;
        }
        for health in status.shards.values_mut() {
            health.failures += requests.failures;
            if requests.troubled_since.is_some() || health.last_error.is_none() {
                health.last_error = requests.last_error.clone();
            }
            let Some(since) = requests.troubled_since else { continue };
            if since.elapsed() >= TICK {
                health.state = State::Unhealthy;
            } else if health.state == State::Live {
                health.state = State::Recovering;
            }
            let since = since.into_std();
            health.confirmed_at = health.confirmed_at.map(|at| at.min(since));
            health.troubled_since = Some(health.troubled_since.map_or(since, |at| at.min(since)));
        }
        self.status.send_if_modified(|old| !old.closed && replace(old, status));
        true
    }
}

/// Returns whether the change is one that watchers are woken for.
pub(super) fn replace(old: &mut Status, new: Status) -> bool {
    let states = |status: &Status| -> Vec<_> {
        status.shards.iter().map(|(&id, health)| (id, health.state, health.unchecked)).collect()
    };
    states(&std::mem::replace(old, new)) != states(old)
}

/// Marks `status` as closed, by `error` unless that only says so.
pub(super) fn close(status: &watch::Sender<Status>, cluster: &Cluster, error: &Error) {
    status.send_if_modified(|status| {
        let was_open = !std::mem::replace(&mut status.closed, true);
        if was_open {
            status.failure = failure(cluster, error.clone());
        }
        was_open
    });
}

/// The failure behind the `ending` of a recipe. There is none if it or its client was closed.
pub(super) fn failure(cluster: &Cluster, ending: Error) -> Option<Error> {
    match ending.kind() {
        ErrorKind::Closed => cluster.tasks.failure(),
        _ => Some(ending),
    }
}
