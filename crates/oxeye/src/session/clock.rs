//! Until when a session is certainly alive, by the client's own clock. All instants are from
//! [`suspend::now`](super::suspend::now).

use std::time::Duration;

use tokio::time::Instant;

/// The server counts a timeout from when a heartbeat arrives, so one that counts from when it was
/// sent always ends first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clock {
    /// The timeout, less a margin for drift and for the time that the holder needs to react.
    span: Duration,
    /// When the last answered heartbeat was sent.
    pub(super) answered: Instant,
    /// When the last one was sent that a committed write followed. Only that proves anything, since
    /// a leader that is cut off from its peers goes on answering heartbeats.
    proved: Instant,
    /// The leases that exist or are being waited for.
    pub(super) wanted: usize,
    /// The leases that exist.
    pub(super) granted: usize,
}

impl Clock {
    /// Starting a session is itself a committed write.
    pub(super) fn new(timeout: Duration, sent: Instant) -> Self {
        Self { span: timeout - timeout / 25, answered: sent, proved: sent, wanted: 0, granted: 0 }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.span_start() + self.span
    }

    fn span_start(&self) -> Instant {
        if self.granted > 0 { self.proved } else { self.answered }
    }

    /// Whether a new lease would leave the session most of its time.
    pub(super) fn can_grant(&self, now: Instant) -> bool {
        self.granted > 0 || now < self.proved + self.span / 2
    }

    /// An answer that comes after the deadline revives nothing.
    pub(super) fn renew(&mut self, sent: Instant, proved: bool, now: Instant) {
        if now < self.deadline() {
            self.answered = sent;
            self.proved = if proved { sent } else { self.proved };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_a_lease_only_a_proved_heartbeat_counts() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let mut clock = Clock::new(seconds(25), start);
        clock.renew(start + seconds(20), false, start + seconds(21));
        assert_eq!(clock.deadline(), start + seconds(44));
        assert!(!clock.can_grant(start + seconds(21)));

        clock.renew(start + seconds(22), true, start + seconds(23));
        assert!(clock.can_grant(start + seconds(23)));
        clock.granted = 1;
        clock.renew(start + seconds(30), false, start + seconds(31));
        assert_eq!(clock.deadline(), start + seconds(46));

        clock.renew(start + seconds(45), true, start + seconds(46));
        assert_eq!(clock.deadline(), start + seconds(46));
    }
}
