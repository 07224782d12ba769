//! The `unhealthy` and `healthy` lines.

use std::collections::BTreeSet;

use anyhow::Result;
use oxeye::{State, StatusWatch};

use super::line::Line;
use crate::output::Output;

/// For people, so many shards are named in one outage. JSON has a line for each.
const NAMED: usize = 3;

pub(super) struct HealthLines {
    watch: StatusWatch,
    /// The watch reports only changes, so the state that it began with needs a look too.
    fresh: bool,
    /// The shards whose last line was `unhealthy`.
    unhealthy: BTreeSet<i64>,
    /// Those that one line without a shard stands for.
    unnamed: BTreeSet<i64>,
}

impl HealthLines {
    pub(super) fn new(watch: StatusWatch) -> Self {
        Self { watch, fresh: true, unhealthy: BTreeSet::new(), unnamed: BTreeSet::new() }
    }

    /// Waits until there may be something to print. It is safe to cancel.
    pub(super) async fn changed(&mut self) {
        if !std::mem::take(&mut self.fresh) && self.watch.changed().await.is_none() {
            // The stream's last item says why it ended.
            std::future::pending().await
        }
    }

    pub(super) fn print(&mut self, out: &mut Output) -> Result<()> {
        let shards = self.watch.current().shards;
        for (&shard, health) in &shards {
            if health.state != State::Unhealthy || self.unhealthy.contains(&shard) {
                continue;
            }
            if out.wants_json || (self.unhealthy.len() < NAMED && self.unnamed.is_empty()) {
                self.unhealthy.insert(shard);
                let error =
                    Some(health.last_error.as_ref().map(ToString::to_string).unwrap_or_default());
                Line { shard: Some(shard), error, ..Line::new("unhealthy") }.print(out)?;
            } else if self.unnamed.insert(shard) && self.unnamed.len() == 1 {
                Line { error: Some("other shards too".into()), ..Line::new("unhealthy") }
                    .print(out)?;
            }
        }
        // A shard that was split is out of trouble too: its children speak for themselves.
        let is_well =
            |shard: &i64| shards.get(shard).is_none_or(|health| health.state == State::Live);
        for shard in self.unhealthy.extract_if(.., is_well) {
            Line { shard: Some(shard), ..Line::new("healthy") }.print(out)?;
        }
        if self.unnamed.extract_if(.., is_well).count() > 0 && self.unnamed.is_empty() {
            Line { reason: Some("the other shards too".into()), ..Line::new("healthy") }
                .print(out)?;
        }
        out.flush()
    }
}
