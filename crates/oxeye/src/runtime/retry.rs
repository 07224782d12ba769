//! The one retry policy: which failures are waited out, and how long each wait is.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::runtime::draw;
use crate::types::{Error, Result};

/// What a failure means for the next attempt. Each kind of work has its own function that tells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Severity {
    /// It may be gone at the next attempt.
    Transient,
    /// It is final only if it lasts, since a token may be about to be replaced.
    Refusal,
    Permanent,
}

/// Delays double from `min`, are stretched by up to a half, and never pass `max`.
#[derive(Debug)]
pub(crate) struct RetryPolicy {
    min: Duration,
    max: Duration,
    floor: Duration,
    /// How long refusals may follow each other.
    refusal_limit: Duration,
    refused_since: Option<Instant>,
    rng: fastrand::Rng,
}

impl RetryPolicy {
    pub(crate) fn new(
        (min, max): (Duration, Duration),
        refusal_limit: Duration,
        rng: fastrand::Rng,
    ) -> Self {
        Self { min, max, floor: min, refusal_limit, refused_since: None, rng }
    }

    /// Takes in a failure, and says whether it was the last attempt's.
    pub(crate) fn gives_up(&mut self, failure: Severity, now: Instant) -> bool {
        self.refused_since =
            self.refused_since.or(Some(now)).filter(|_| failure == Severity::Refusal);
        failure == Severity::Permanent
            || self.refused_since.is_some_and(|since| now - since >= self.refusal_limit)
    }

    /// The wait before the next attempt.
    pub(crate) fn delay(&mut self) -> Duration {
        let delay = draw(&mut self.rng, self.floor..(self.floor * 3 / 2).min(self.max));
        // The floor stops short of the maximum, so that the longest delays are jittered too.
        self.floor = (self.floor * 2).min(self.max * 2 / 3).max(self.min);
        delay
    }

    /// Starts afresh, as after a success.
    pub(crate) fn reset(&mut self) {
        (self.floor, self.refused_since) = (self.min, None);
    }

    /// Repeats `attempt` until it succeeds or the policy gives up.
    pub(crate) async fn run<T, F: Future<Output = Result<T>>>(
        mut self,
        severity: impl Fn(&Error) -> Severity,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        loop {
            match attempt().await {
                Err(error) if !self.gives_up(severity(&error), Instant::now()) => {
                    tracing::debug!(%error, "trying again");
                }
                result => return result,
            }
            sleep(self.delay()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_the_maximum_and_stay_jittered() {
        let (min, max) = (Duration::from_millis(100), Duration::from_secs(60));
        let mut backoff = RetryPolicy::new((min, max), max, fastrand::Rng::with_seed(1));
        let delays: Vec<_> = (0..20).map(|_| backoff.delay()).collect();
        assert!(delays[..9].is_sorted() && (min..min * 3 / 2).contains(&delays[0]));
        assert!(delays[10..].iter().all(|delay| (max * 2 / 3..max).contains(delay)));
        assert_ne!(delays[18], delays[19]);
        backoff.reset();
        assert!(backoff.delay() < min * 3 / 2);
    }

    #[test]
    fn only_an_unbroken_run_of_refusals_is_final() {
        use Severity::{Permanent, Refusal, Transient};
        let (limit, start) = (Duration::from_secs(30), Instant::now());
        let mut policy = RetryPolicy::new((limit, limit), limit, fastrand::Rng::with_seed(1));
        let failures = [Refusal, Transient, Refusal, Refusal, Transient, Permanent];
        let ends = (0..).zip(failures).map(|(n, it)| policy.gives_up(it, start + limit * n));
        assert!(ends.eq([false, false, false, true, false, true]));
    }
}
