//! When to read a record again whose removal must not be missed.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::stream::StatusWatch;
use crate::types::{Error, Event, Result, Status};
use crate::watch::Notifications;

/// How often the record is read while no event can be relied on.
const POLL: Duration = Duration::from_secs(5);

pub(super) struct ChangeHints {
    events: Notifications,
    status: StatusWatch,
    /// The subscription's failures when it was last live.
    failures: u64,
    next_poll: Instant,
}

impl ChangeHints {
    pub(super) fn new(events: Notifications) -> Self {
        let (status, failures) = (events.watch_status(), failures(&events.status()));
        Self { events, status, failures, next_poll: Instant::now() + POLL }
    }

    /// The next event, or `None` for a doubt that no event stands for. There is one at each poll
    /// while the subscription is in trouble, and one after it: a server that loses a write before
    /// its event has arrived leaves no gap. Cancelling this loses neither.
    pub(super) async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            let is_poll = tokio::select! {
                biased;
                event = self.events.try_next() => return event?.ok_or_else(Error::closed).map(Some),
                Some(_) = self.status.changed() => false,
                () = sleep_until(self.next_poll) => true,
            };
            if is_poll {
                self.next_poll = Instant::now() + POLL;
            }
            let status = self.status.current();
            let is_due = match status.is_live() {
                true => std::mem::replace(&mut self.failures, failures(&status)) != self.failures,
                false => is_poll,
            };
            if is_due {
                return Ok(None);
            }
        }
    }
}

fn failures(status: &Status) -> u64 {
    status.shards.values().map(|health| health.failures).sum()
}
