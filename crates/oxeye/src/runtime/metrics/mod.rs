//! What the client measures.
//!
//! A client that neither collects metrics nor has a meter pays one branch where another would take
//! a measurement.

mod health;
#[cfg(feature = "otel")]
mod otel;
mod totals;

use std::sync::Arc;

use tokio::time::Instant;
use tracing::Span;

pub(crate) use health::HealthMeter;
pub use totals::Metric;
use totals::Totals;

use crate::runtime::Config;
use crate::types::{Error, ErrorKind};

/// A value of an attribute.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Text(&'static str),
    Number(i64),
}

#[derive(Clone, Copy)]
enum Sum {
    Pending,
    Retries,
    Sessions,
    SessionsLost,
    SubscriptionShards,
    Renewals,
    Failures,
    Events,
    Gaps,
}

#[derive(Clone, Copy)]
enum Distribution {
    OperationDuration,
    BatchDuration,
    BatchOperations,
    BatchSize,
}

/// The names of the sums and of the distributions, in their order.
const SUMS: [&str; 9] = [
    "oxeye.operations.pending",
    "oxeye.retries",
    "oxeye.sessions.open",
    "oxeye.sessions.lost",
    "oxeye.subscription.shards",
    "oxeye.subscription.renewals",
    "oxeye.subscription.failures",
    "oxeye.notifications.events",
    "oxeye.notifications.gaps",
];
const DISTRIBUTIONS: [&str; 4] = [
    "oxeye.operation.duration",
    "oxeye.batch.duration",
    "oxeye.batch.operations",
    "oxeye.batch.size",
];

/// Where measurements go.
struct Instruments {
    totals: Option<Totals>,
    #[cfg(feature = "otel")]
    otel: Option<otel::Instruments>,
}

impl Instruments {
    fn add(&self, sum: Sum, value: i64, labels: &[(&'static str, Label)]) {
        self.totals.iter().for_each(|it| it.add(SUMS[sum as usize], value as f64, false, labels));
        #[cfg(feature = "otel")]
        self.otel.iter().for_each(|it| it.add(sum, value, labels));
    }

    fn record(&self, which: Distribution, value: f64, labels: &[(&'static str, Label)]) {
        self.totals
            .iter()
            .for_each(|it| it.add(DISTRIBUTIONS[which as usize], value, true, labels));
        #[cfg(feature = "otel")]
        self.otel.iter().for_each(|it| it.record(which, value, labels));
    }
}

/// The instruments of one client, if it has any.
#[derive(Clone)]
pub(crate) struct Metrics(Option<Arc<Instruments>>);

impl Metrics {
    pub(crate) fn new(config: &Config) -> Self {
        let is_used = config.collects_metrics;
        #[cfg(feature = "otel")]
        let is_used = is_used || config.meter.is_some();
        let instruments = Instruments {
            totals: config.collects_metrics.then(Totals::default),
            #[cfg(feature = "otel")]
            otel: config.meter.as_ref().map(|it| otel::Instruments::new(it, &config.namespace)),
        };
        Self(is_used.then(|| Arc::new(instruments)))
    }

    pub(crate) fn snapshot(&self) -> Option<Vec<Metric>> {
        Some(self.0.as_ref()?.totals.as_ref()?.snapshot())
    }

    /// Starts timing an operation, which counts as pending meanwhile.
    #[inline]
    pub(crate) fn operation(&self, name: &'static str) -> Timer {
        self.add(Sum::Pending, 1, &[("operation", Label::Text(name))]);
        self.timer(Distribution::OperationDuration, ("operation", Label::Text(name)))
    }

    /// Notes a batch that is being sent. `kind` is `read` or `write`.
    pub(crate) fn batch(
        &self,
        kind: &'static str,
        shard: i64,
        operations: usize,
        bytes: usize,
    ) -> SentBatch {
        let label = ("type", Label::Text(kind));
        if let Some(instruments) = self.0.as_ref() {
            instruments.record(Distribution::BatchOperations, operations as f64, &[label]);
            instruments.record(Distribution::BatchSize, bytes as f64, &[label]);
        }
        SentBatch {
            sent: Instant::now(),
            timer: self.timer(Distribution::BatchDuration, label),
            span: tracing::debug_span!(parent: None, "batch", kind, shard, operations, bytes),
        }
    }

    /// Notes a failed attempt that another may follow.
    pub(crate) fn retry(&self, shard: i64, error: &Error) {
        let labels = [("shard", Label::Number(shard)), ("error", outcome(Some(error)))];
        self.add(Sum::Retries, 1, &labels);
    }

    pub(crate) fn session_started(&self, shard: i64) {
        self.add(Sum::Sessions, 1, &[("shard", Label::Number(shard))]);
    }

    pub(crate) fn session_ended(&self, shard: i64, lost: bool) {
        self.add(Sum::Sessions, -1, &[("shard", Label::Number(shard))]);
        self.add(Sum::SessionsLost, lost.into(), &[("shard", Label::Number(shard))]);
    }

    /// Notes events that are handed to a consumer. `gaps` is evaluated only if they are counted.
    #[inline]
    pub(crate) fn events(&self, events: usize, gaps: impl FnOnce() -> usize) {
        if let Some(instruments) = self.0.as_ref() {
            instruments.add(Sum::Events, events as i64, &[]);
            instruments.add(Sum::Gaps, gaps() as i64, &[]);
        }
    }

    #[inline]
    fn add(&self, sum: Sum, value: i64, labels: &[(&'static str, Label)]) {
        if let Some(instruments) = self.0.as_ref() {
            instruments.add(sum, value, labels);
        }
    }

    #[inline]
    fn timer(&self, distribution: Distribution, label: (&'static str, Label)) -> Timer {
        Timer(self.0.clone().map(|instruments| {
            let outcome = Label::Text("cancelled");
            Box::new(Running { instruments, distribution, label, outcome, start: Instant::now() })
        }))
    }
}

/// Times an operation or a batch. One that is dropped unfinished counts as cancelled.
#[derive(Default)]
pub(crate) struct Timer(Option<Box<Running>>);

struct Running {
    instruments: Arc<Instruments>,
    distribution: Distribution,
    label: (&'static str, Label),
    outcome: Label,
    start: Instant,
}

impl Timer {
    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(crate) fn finish(self, error: Option<&Error>) {
        if let Some(mut running) = self.0 {
            running.outcome = outcome(error);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let (seconds, outcome) = (self.start.elapsed().as_secs_f64(), ("outcome", self.outcome));
        self.instruments.record(self.distribution, seconds, &[self.label, outcome]);
        if let Distribution::OperationDuration = self.distribution {
            self.instruments.add(Sum::Pending, -1, &[self.label]);
        }
    }
}

/// A batch from when it is sent until it is answered.
pub(crate) struct SentBatch {
    pub(crate) sent: Instant,
    timer: Timer,
    pub(crate) span: Span,
}

impl SentBatch {
    pub(crate) fn finish(self, error: Option<&Error>) {
        self.timer.finish(error);
    }
}

fn outcome(error: Option<&Error>) -> Label {
    Label::Text(error.map(Error::kind).map_or("ok", ErrorKind::name))
}
