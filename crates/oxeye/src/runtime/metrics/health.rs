//! A subscription's health as metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::{Instrument, Instruments, Label, Metrics};
use crate::runtime::lock;
use crate::types::{Health, State};

/// Follows the health of one subscription. Its shards leave the metrics with its last clone.
#[derive(Clone, Default)]
pub(crate) struct HealthMeter(Option<Arc<Shown>>);

struct Shown {
    instruments: Arc<Instruments>,
    subscription: &'static str,
    /// What was last reported. Shard assignments belong to no shard.
    shards: Mutex<BTreeMap<Option<i64>, Health>>,
}

impl HealthMeter {
    pub(crate) fn new(metrics: &Metrics, subscription: &'static str) -> Self {
        let shown = |instruments| Shown { instruments, subscription, shards: Mutex::default() };
        Self(metrics.0.clone().map(shown).map(Arc::new))
    }

    /// Reports how `health` differs from the shard's last. Without one, the shard is withdrawn.
    #[inline]
    pub(crate) fn show(&self, shard: Option<i64>, health: Option<&Health>) {
        if let Some(shown) = &self.0 {
            shown.show(shard, health);
        }
    }
}

impl Shown {
    fn show(&self, shard: Option<i64>, health: Option<&Health>) {
        let mut shards = lock(&self.shards);
        let before = match health {
            Some(health) => shards.insert(shard, health.clone()),
            None => shards.remove(&shard),
        };
        let (old, new) = (before.as_ref().map(|h| h.state), health.map(|h| h.state));
        for (state, change) in [(old, -1), (new, 1)] {
            if let Some(state) = state.filter(|_| old != new) {
                self.add(Instrument::SubscriptionShards, change, shard, Some(state));
            }
        }
        let (before, Some(health)) = (before.unwrap_or_default(), health) else { return };
        for (sum, old, new) in [
            (Instrument::Renewals, before.renewals, health.renewals),
            (Instrument::Failures, before.failures, health.failures),
        ] {
            if new > old {
                self.add(sum, (new - old) as i64, shard, None);
            }
        }
    }

    fn add(&self, sum: Instrument, value: i64, shard: Option<i64>, state: Option<State>) {
        let labels = [
            Some(("subscription", Label::Text(self.subscription))),
            shard.map(|shard| ("shard", Label::Number(shard))),
            state.map(|state| ("state", Label::Text(name(state)))),
        ];
        self.instruments.record(
            sum,
            value as f64,
            &labels.into_iter().flatten().collect::<Vec<_>>(),
        );
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        for (&shard, health) in lock(&self.shards).iter() {
            self.add(Instrument::SubscriptionShards, -1, shard, Some(health.state));
        }
    }
}

fn name(state: State) -> &'static str {
    match state {
        State::Connecting => "connecting",
        State::Live => "live",
        State::Recovering => "recovering",
        State::Unhealthy => "unhealthy",
        State::Paused => "paused",
    }
}
