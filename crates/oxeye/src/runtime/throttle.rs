//! Keeps one outage of many shards to a few lines in the log.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::lock;

const WARNINGS: u32 = 3;
const PERIOD: Duration = Duration::from_secs(30);

/// Lets a few warnings of one kind pass in each period.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<Option<(Instant, u32)>>);

impl Throttle {
    pub(crate) fn allows(&self) -> bool {
        let mut period = lock(&self.0);
        period.take_if(|(start, _)| start.elapsed() >= PERIOD);
        let (_, count) = period.get_or_insert((Instant::now(), 0));
        *count = count.saturating_add(1);
        *count <= WARNINGS
    }
}

/// Logs a warning if the throttle allows one, and else at debug level.
macro_rules! warn_throttled {
    ($throttle:expr, $($event:tt)+) => {
        if $throttle.allows() { tracing::warn!($($event)+) } else { tracing::debug!($($event)+) }
    };
}

pub(crate) use warn_throttled;
