//! What a load program prints.

use serde::{Deserialize, Serialize};

/// What a load program measured after its warm-up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) ops: u64,
    pub(crate) seconds: f64,
    /// Its own user and system time.
    pub(crate) cpu_seconds: f64,
    pub(crate) p50_us: f64,
    pub(crate) p99_us: f64,
    /// The peak over the whole run, in MiB.
    pub(crate) rss_mb: f64,
}

impl Report {
    pub(crate) fn thousands_per_cpu_second(&self) -> f64 {
        self.ops as f64 / self.cpu_seconds / 1e3
    }
}
