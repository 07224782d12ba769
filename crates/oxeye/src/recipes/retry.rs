//! When a recipe's task tries again, and when it gives up.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Client, Error, ErrorKind, Result};

/// Whether the trouble may be gone at the next attempt.
pub(super) fn may_pass(error: &Error) -> bool {
    use ErrorKind::{OutcomeUnknown, SessionLost, ShardNotFound};
    error.is_transient() || matches!(error.kind(), OutcomeUnknown | SessionLost | ShardNotFound)
}

/// Whether the request itself is refused. Neither a lost race nor a failing server is that.
pub(super) fn is_refusal(error: &Error) -> bool {
    !may_pass(error) && !matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Server)
}

/// A run of refusals. As for a subscription, it is final once it has lasted for the request timeout,
/// since a token may be about to be replaced.
pub(super) struct Refusals {
    patience: Duration,
    since: Option<Instant>,
}

impl Refusals {
    pub(super) fn new(client: &Client) -> Self {
        Self { patience: client.context().config.request_timeout, since: None }
    }

    /// Takes in the failure of an attempt.
    pub(super) fn is_final(&mut self, error: &Error) -> bool {
        self.since = is_refusal(error).then(|| self.since.unwrap_or_else(Instant::now));
        error.kind() == ErrorKind::Closed
            || self.since.is_some_and(|since| since.elapsed() >= self.patience)
    }

    pub(super) fn reset(&mut self) {
        self.since = None;
    }
}

/// Repeats `attempt` until it succeeds or is refused for good.
pub(super) async fn retry<T, F>(client: &Client, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (mut backoff, mut refusals) = (client.context().backoff(), Refusals::new(client));
    loop {
        match attempt().await {
            Err(error) if !refusals.is_final(&error) => tracing::debug!(%error, "trying again"),
            result => return result,
        }
        sleep(backoff.next()).await;
    }
}
