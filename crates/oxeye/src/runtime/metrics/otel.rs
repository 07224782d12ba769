//! The backend that reports to OpenTelemetry.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter, UpDownCounter};

use super::{DISTRIBUTIONS, Distribution, Label, SUMS, Sum};

const SECONDS: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0,
];

enum Adder {
    Total(Counter<u64>),
    Level(UpDownCounter<i64>),
}

/// The arrays are in the order of [`Sum`] and of [`Distribution`].
pub(super) struct Instruments {
    namespace: KeyValue,
    sums: [Adder; 9],
    distributions: [Histogram<f64>; 4],
}

impl Instruments {
    pub(super) fn new(meter: &Meter, namespace: &str) -> Self {
        let total =
            |name, text| Adder::Total(meter.u64_counter(name).with_description(text).build());
        let level = |name, text| {
            Adder::Level(meter.i64_up_down_counter(name).with_description(text).build())
        };
        let spread = |name, unit, bounds: &[f64], text| {
            let histogram = meter.f64_histogram(name).with_unit(unit).with_description(text);
            histogram.with_boundaries(bounds.into()).build()
        };
        let powers: Vec<_> = (0..14).map(|exponent| 4f64.powi(exponent)).collect();
        Self {
            namespace: KeyValue::new("namespace", Arc::<str>::from(namespace)),
            sums: [
                level(SUMS[0], "Operations that have no result yet"),
                total(SUMS[1], "Failed attempts that another may follow"),
                level(SUMS[2], "Sessions that are being renewed"),
                total(SUMS[3], "Sessions that ended while their client was open"),
                level(SUMS[4], "Subscriptions to a shard, by their state"),
                total(SUMS[5], "Calls replaced as a matter of routine"),
                total(SUMS[6], "Calls and checks that failed"),
                total(SUMS[7], "Events handed to consumers"),
                total(SUMS[8], "Gaps handed to consumers"),
            ],
            distributions: [
                spread(DISTRIBUTIONS[0], "s", SECONDS, "From a call to its result"),
                spread(DISTRIBUTIONS[1], "s", SECONDS, "From sending a batch to its reply"),
                spread(DISTRIBUTIONS[2], "{operation}", &powers[..9], "Operations per batch"),
                spread(DISTRIBUTIONS[3], "By", &powers[3..], "Bytes per batch, as it is sent"),
            ],
        }
    }

    pub(super) fn add(&self, sum: Sum, value: i64, labels: &[(&'static str, Label)]) {
        match &self.sums[sum as usize] {
            Adder::Total(counter) => counter.add(value.unsigned_abs(), &self.attributes(labels)),
            Adder::Level(counter) => counter.add(value, &self.attributes(labels)),
        }
    }

    pub(super) fn record(&self, which: Distribution, value: f64, labels: &[(&'static str, Label)]) {
        self.distributions[which as usize].record(value, &self.attributes(labels));
    }

    fn attributes(&self, labels: &[(&'static str, Label)]) -> Vec<KeyValue> {
        let labels = labels.iter().map(|&(name, label)| match label {
            Label::Text(text) => KeyValue::new(name, text),
            Label::Number(number) => KeyValue::new(name, number),
        });
        labels.chain([self.namespace.clone()]).collect()
    }
}
