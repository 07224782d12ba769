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

/// What is measured. Its name and description are in [`INSTRUMENTS`].
#[derive(Clone, Copy, PartialEq)]
enum Instrument {
    Pending,
    Retries,
    Sessions,
    SessionsLost,
    SubscriptionShards,
    Renewals,
    Failures,
    Events,
    Gaps,
    OperationDuration,
    BatchDuration,
    BatchOperations,
    BatchSize,
}

/// A sum that only rises, one that falls too, or a distribution of some unit.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Total,
    Level,
    Seconds,
    Operations,
    Bytes,
}

/// In the order of [`Instrument`].
const INSTRUMENTS: [(&str, Kind, &str); 13] = [
    ("oxeye.operations.pending", Kind::Level, "Operations that have no result yet"),
    ("oxeye.retries", Kind::Total, "Failed attempts that another may follow"),
    ("oxeye.sessions.open", Kind::Level, "Sessions that are being renewed"),
    ("oxeye.sessions.lost", Kind::Total, "Sessions that ended while their client was open"),
    ("oxeye.subscription.shards", Kind::Level, "Subscriptions to a shard, by their state"),
    ("oxeye.subscription.renewals", Kind::Total, "Calls replaced as a matter of routine"),
    ("oxeye.subscription.failures", Kind::Total, "Calls and checks that failed"),
    ("oxeye.notifications.events", Kind::Total, "Events handed to consumers"),
    ("oxeye.notifications.gaps", Kind::Total, "Gaps handed to consumers"),
    ("oxeye.operation.duration", Kind::Seconds, "From a call to its result"),
    ("oxeye.batch.duration", Kind::Seconds, "From sending a batch to its reply"),
    ("oxeye.batch.operations", Kind::Operations, "Operations per batch"),
    ("oxeye.batch.size", Kind::Bytes, "Bytes per batch, as it is sent"),
];

/// Where measurements go.
struct Instruments {
    totals: Option<Totals>,
    #[cfg(feature = "otel")]
    otel: Option<otel::Instruments>,
}

impl Instruments {
    /// Adds to a sum, or gives a distribution one more sample.
    fn record(&self, which: Instrument, value: f64, labels: &[(&'static str, Label)]) {
        self.totals.iter().for_each(|it| it.record(which, value, labels));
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
        self.record(Instrument::Pending, 1.0, &[("operation", Label::Text(name))]);
        self.timer(Instrument::OperationDuration, ("operation", Label::Text(name)))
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
        self.record(Instrument::BatchOperations, operations as f64, &[label]);
        self.record(Instrument::BatchSize, bytes as f64, &[label]);
        SentBatch {
            sent: Instant::now(),
            timer: self.timer(Instrument::BatchDuration, label),
            span: tracing::debug_span!(parent: None, "batch", kind, shard, operations, bytes),
        }
    }

    /// Notes a failed attempt that another may follow.
    pub(crate) fn retry(&self, shard: i64, error: &Error) {
        let labels = [("shard", Label::Number(shard)), ("error", outcome(Some(error)))];
        self.record(Instrument::Retries, 1.0, &labels);
    }

    pub(crate) fn session_started(&self, shard: i64) {
        self.record(Instrument::Sessions, 1.0, &[("shard", Label::Number(shard))]);
    }

    pub(crate) fn session_ended(&self, shard: i64, lost: bool) {
        self.record(Instrument::Sessions, -1.0, &[("shard", Label::Number(shard))]);
        self.record(
            Instrument::SessionsLost,
            u8::from(lost).into(),
            &[("shard", Label::Number(shard))],
        );
    }

    /// Notes events that are handed to a consumer. `gaps` is evaluated only if they are counted.
    #[inline]
    pub(crate) fn events(&self, events: usize, gaps: impl FnOnce() -> usize) {
        if self.0.is_some() {
            self.record(Instrument::Events, events as f64, &[]);
            self.record(Instrument::Gaps, gaps() as f64, &[]);
        }
    }

    #[inline]
    fn record(&self, which: Instrument, value: f64, labels: &[(&'static str, Label)]) {
        self.0.iter().for_each(|instruments| instruments.record(which, value, labels));
    }

    #[inline]
    fn timer(&self, distribution: Instrument, label: (&'static str, Label)) -> Timer {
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
    distribution: Instrument,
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
        if let Instrument::OperationDuration = self.distribution {
            self.instruments.record(Instrument::Pending, -1.0, &[self.label]);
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
