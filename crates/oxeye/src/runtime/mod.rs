//! What every higher layer runs on: task groups, settings, the retry policy and metrics.

mod callbacks;
mod config;
mod metrics;
mod owner;
mod random;
mod retry;
mod sync;
mod tasks;
mod throttle;

mod worker;

pub(crate) use callbacks::{Callbacks, RunningCallback, as_callback};
pub(crate) use config::{Config, LIVENESS_INTERVAL, in_range, positive};
pub use metrics::Metric;
pub(crate) use metrics::{HealthMeter, Metrics, SentBatch, Timer};
pub(crate) use owner::{KeepAlive, Owner};
pub(crate) use random::{Randomness, draw};
pub(crate) use retry::{RetryPolicy, Severity};
pub(crate) use sync::{BoxFuture, lock, or_pending, register, within};
pub(crate) use tasks::{Task, Tasks};
pub(crate) use throttle::{Throttle, warn_throttled};
pub(crate) use worker::Worker;
