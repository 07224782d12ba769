//! The backend that reports to OpenTelemetry.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter, UpDownCounter};

use super::{INSTRUMENTS, Instrument, Kind, Label};

const SECONDS: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0,
];

enum Handle {
    Total(Counter<u64>),
    Level(UpDownCounter<i64>),
    Distribution(Histogram<f64>),
}

pub(super) struct Instruments {
    namespace: KeyValue,
    handles: [Handle; INSTRUMENTS.len()],
}

impl Instruments {
    pub(super) fn new(meter: &Meter, namespace: &str) -> Self {
        let powers: Vec<_> = (0..14).map(|exponent| 4f64.powi(exponent)).collect();
        let handles = INSTRUMENTS.map(|(name, kind, text)| {
            let (unit, bounds) = match kind {
                Kind::Total => {
                    return Handle::Total(meter.u64_counter(name).with_description(text).build());
                }
                Kind::Level => {
                    return Handle::Level(
                        meter.i64_up_down_counter(name).with_description(text).build(),
                    );
                }
                Kind::Seconds => ("s", SECONDS),
                Kind::Operations => ("{operation}", &powers[..9]),
                Kind::Bytes => ("By", &powers[3..]),
            };
            let histogram = meter.f64_histogram(name).with_unit(unit).with_description(text);
            Handle::Distribution(histogram.with_boundaries(bounds.into()).build())
        });
        Self { namespace: KeyValue::new("namespace", Arc::<str>::from(namespace)), handles }
    }

    pub(super) fn record(&self, which: Instrument, value: f64, labels: &[(&'static str, Label)]) {
        let labels = labels.iter().map(|&(name, label)| match label {
            Label::Text(text) => KeyValue::new(name, text),
            Label::Number(number) => KeyValue::new(name, number),
        });
        let attributes: Vec<_> = labels.chain([self.namespace.clone()]).collect();
        match &self.handles[which as usize] {
            Handle::Total(counter) => counter.add(value as u64, &attributes),
            Handle::Level(counter) => counter.add(value as i64, &attributes),
            Handle::Distribution(histogram) => histogram.record(value, &attributes),
        }
    }
}
