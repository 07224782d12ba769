//! The backend that keeps plain totals, for programs without OpenTelemetry.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{INSTRUMENTS, Instrument, Kind, Label};
use crate::runtime::lock;

/// One series of [`Client::metrics`](crate::Client::metrics).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// The name that it has in OpenTelemetry, such as `oxeye.retries`.
    pub name: &'static str,
    /// Its attributes, such as the shard.
    pub labels: BTreeMap<&'static str, String>,
    /// A counter's value, or the sum of a histogram's samples.
    pub sum: f64,
    /// How many samples a histogram has.
    pub count: Option<u64>,
}

type Series = (&'static str, Vec<(&'static str, Label)>);

#[derive(Default)]
pub(super) struct Totals(Mutex<BTreeMap<Series, Metric>>);

impl Totals {
    pub(super) fn record(&self, which: Instrument, value: f64, labels: &[(&'static str, Label)]) {
        let (name, kind, _) = INSTRUMENTS[which as usize];
        let is_sample = !matches!(kind, Kind::Total | Kind::Level);
        let text = |&(name, label): &(&'static str, Label)| match label {
            Label::Text(text) => (name, text.into()),
            Label::Number(number) => (name, number.to_string()),
        };
        let new =
            || Metric { name, labels: labels.iter().map(text).collect(), sum: 0.0, count: None };
        let mut all = lock(&self.0);
        let metric = all.entry((name, labels.into())).or_insert_with(new);
        metric.sum += value;
        metric.count = is_sample.then(|| metric.count.unwrap_or(0) + 1);
    }

    pub(super) fn snapshot(&self) -> Vec<Metric> {
        lock(&self.0).values().cloned().collect()
    }
}
