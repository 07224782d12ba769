//! A client's settings, their defaults and their limits.

use std::time::Duration;

use crate::types::{Error, KeyOrder, Result};

/// The default of the longest pause between two probes of a quiet subscription.
pub(crate) const LIVENESS_INTERVAL: Duration = Duration::from_secs(5);
/// The longest that any setting may be, which keeps arithmetic on instants from overflowing.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) namespace: String,
    pub(crate) identity: Option<String>,
    pub(crate) lazy: bool,
    pub(crate) key_order: Option<KeyOrder>,
    pub(crate) request_timeout: Duration,
    pub(crate) retry_backoff: (Duration, Duration),
    pub(crate) session_timeout: Duration,
    pub(crate) heartbeat_interval: Option<Duration>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) liveness: Option<Duration>,
    pub(crate) subscription_buffer: usize,
    pub(crate) batch_operations: usize,
    pub(crate) batch_bytes: usize,
    pub(crate) write_window: usize,
    pub(crate) read_window: usize,
    pub(crate) pending_bytes: usize,
    pub(crate) collects_metrics: bool,
    #[cfg(feature = "otel")]
    pub(crate) meter: Option<opentelemetry::metrics::Meter>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            namespace: "default".into(),
            identity: None,
            lazy: false,
            key_order: None,
            request_timeout: Duration::from_secs(30),
            retry_backoff: (Duration::from_millis(50), Duration::from_secs(2)),
            session_timeout: Duration::from_secs(15),
            heartbeat_interval: None,
            max_age: Some(Duration::from_secs(600)),
            liveness: Some(LIVENESS_INTERVAL),
            subscription_buffer: 4 << 20,
            batch_operations: 1000,
            batch_bytes: 128 << 10,
            write_window: 4,
            read_window: 4,
            pending_bytes: 128 << 20,
            collects_metrics: false,
            #[cfg(feature = "otel")]
            meter: None,
        }
    }
}

impl Config {
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        self.heartbeat_interval.unwrap_or(self.session_timeout / 10)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let name = &self.namespace;
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(allowed)
            || name.contains("..")
        {
            return Err(Error::config(format_args!(
                "{name:?} is not a namespace: a name has letters, digits, '_', '-' and single dots, \
                 and starts with a letter or a digit"
            )));
        }
        let (seconds, millis) = (Duration::from_secs, Duration::from_millis);
        positive("the request timeout", self.request_timeout)?;
        self.max_age.map_or(Ok(()), |age| positive("the subscription max age", age))?;
        self.liveness.map_or(Ok(()), |every| {
            in_range("the liveness interval", every, millis(10), LONGEST)
        })?;
        in_range("the session timeout", self.session_timeout, seconds(2), seconds(300))?;
        in_range(
            "the heartbeat interval",
            self.heartbeat_interval(),
            millis(10),
            self.session_timeout / 3,
        )?;
        positive("the shortest retry backoff", self.retry_backoff.0)?;
        in_range("the longest retry backoff", self.retry_backoff.1, self.retry_backoff.0, LONGEST)?;
        in_range("the identity's length", self.identity.as_ref().map_or(1, String::len), 1, 1024)?;
        in_range("the subscription buffer's size", self.subscription_buffer, 1, 1 << 30)?;
        in_range("the number of operations in a batch", self.batch_operations, 1, 100_000)?;
        in_range("the size of a batch", self.batch_bytes, 1, 32 << 20)?;
        // The server stops reading a write stream at 1,024 unanswered batches.
        in_range("the number of write batches in flight", self.write_window, 1, 1024)?;
        in_range("the number of read batches in flight", self.read_window, 1, 1024)?;
        let most = tokio::sync::Semaphore::MAX_PERMITS.min(u32::MAX as usize);
        in_range("the limit on pending bytes", self.pending_bytes, 1, most)
    }
}

pub(crate) fn positive(name: &str, value: Duration) -> Result<()> {
    if value.is_zero() {
        return Err(Error::config(format_args!("{name} must be above zero")));
    }
    in_range(name, value, Duration::from_millis(1), LONGEST)
}

pub(crate) fn in_range<T: Ord + std::fmt::Debug>(
    name: &str,
    value: T,
    min: T,
    max: T,
) -> Result<()> {
    if value < min || value > max {
        return Err(Error::config(format_args!(
            "{name} must be from {min:?} to {max:?}, not {value:?}"
        )));
    }
    Ok(())
}
