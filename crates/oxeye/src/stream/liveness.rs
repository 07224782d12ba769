//! When a quiet call is checked, and when it counts as silent. It is told the time.

use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::{Config, LIVENESS_INTERVAL, Randomness, draw};

/// How long the event of this client's own write may take before a check.
const OWN_WRITE: Duration = Duration::from_millis(500);
/// How long a call that is behind has to catch up. It doubles while renewals do not help, so that a
/// path with a long delay gets a batch through.
const GRACE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(16));
/// After a failure a new call is not checked at once, so that a refusal can arrive first.
const SETTLE: Duration = Duration::from_millis(250);
/// How long a message that has begun to arrive may stall.
const STALL: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(1);
/// How long the answer to a check may take.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// What a timer asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Due {
    Check,
    /// The call is behind and has not caught up.
    Silent,
}

/// The moments at which a client checks its quiet calls. They are the same for all its calls, which
/// so share their wake-ups and packets, and differ from other clients'.
#[derive(Clone, Copy)]
pub(crate) struct ProbeSchedule {
    interval: Duration,
    origin: Instant,
    phase: Duration,
}

impl ProbeSchedule {
    /// There is none if liveness checks are off.
    pub(crate) fn of(config: &Config, randomness: &Randomness) -> Option<Self> {
        config.liveness.map(|every| Self::new(every, Instant::now(), &mut randomness.fork()))
    }

    fn new(interval: Duration, now: Instant, rng: &mut fastrand::Rng) -> Self {
        Self { interval, origin: now, phase: draw(rng, Duration::ZERO..interval) }
    }

    /// The one moment that is 60 to 100% of the interval away.
    fn next(self, now: Instant) -> Instant {
        let (latest, period) = (now + self.interval, self.interval * 2 / 5);
        let past = (latest - self.origin + self.phase).as_nanos() % period.as_nanos();
        latest - Duration::from_nanos_u128(past)
    }
}

pub(crate) struct Liveness {
    schedule: Option<ProbeSchedule>,
    next: Option<(Instant, Due)>,
    /// Whether an event of our own write is still expected.
    expecting: bool,
    grace: Duration,
}

impl Liveness {
    pub(crate) fn new(schedule: Option<ProbeSchedule>) -> Self {
        Self { schedule, next: None, expecting: false, grace: GRACE.0 }
    }

    pub(crate) fn next(&self) -> Option<(Instant, Due)> {
        self.next
    }

    /// Every call is checked once as it opens, even with periodic checks off.
    pub(crate) fn opened(&mut self, now: Instant, after_failure: bool) {
        self.check_at(if after_failure { now + SETTLE } else { now });
    }

    /// A message came, so the call needs no check for a while.
    pub(crate) fn heard(&mut self, now: Instant, own_write_seen: bool) {
        self.grace = GRACE.0;
        self.expecting &= !own_write_seen;
        self.plan(now);
    }

    /// This client's write was acknowledged, and its event has not come.
    pub(crate) fn wrote(&mut self, now: Instant) {
        self.expecting = self.schedule.is_some();
        if self.expecting
            && self.next.is_none_or(|(at, due)| due == Due::Check && at > now + OWN_WRITE)
        {
            self.check_at(now + OWN_WRITE);
        }
    }

    /// A check begins, and will cover the writes acknowledged so far.
    pub(crate) fn checking(&mut self) {
        self.expecting = false;
    }

    pub(crate) fn caught_up(&mut self, now: Instant) {
        self.grace = GRACE.0;
        self.plan(now);
    }

    pub(crate) fn behind(&mut self, now: Instant) {
        self.next = Some((now + self.grace, Due::Silent));
        self.grace = (self.grace * 2).min(GRACE.1);
    }

    /// Part of a message has come.
    pub(crate) fn arriving(&mut self, now: Instant) {
        self.next = Some((now + STALL.max(self.grace), Due::Silent));
    }

    pub(crate) fn check_failed(&mut self, now: Instant) {
        let wait = self.schedule.map_or(RETRY, |schedule| schedule.interval.min(RETRY));
        self.check_at(now + wait);
    }

    pub(crate) fn check_at(&mut self, at: Instant) {
        self.next = Some((at, Due::Check));
    }

    /// Plans a check even with periodic ones off.
    pub(crate) fn check_at_least_once(&mut self, now: Instant) {
        self.next.get_or_insert((now + LIVENESS_INTERVAL, Due::Check));
    }

    fn plan(&mut self, now: Instant) {
        self.next = self.schedule.map(|schedule| {
            let at = schedule.next(now);
            (if self.expecting { at.min(now + OWN_WRITE) } else { at }, Due::Check)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn liveness(interval: Option<Duration>) -> (Liveness, Instant) {
        let (now, mut rng) = (Instant::now(), fastrand::Rng::with_seed(5));
        (Liveness::new(interval.map(|interval| ProbeSchedule::new(interval, now, &mut rng))), now)
    }

    #[test]
    fn the_checks_of_one_client_fall_together_and_those_of_two_do_not() {
        let (start, mut rng) = (Instant::now(), fastrand::Rng::with_seed(5));
        let [ours, theirs] =
            [(); 2].map(|()| ProbeSchedule::new(LIVENESS_INTERVAL, start, &mut rng));
        let mut moments = std::collections::BTreeSet::new();
        for now in (0..1000).map(|step| start + Duration::from_millis(step * 10)) {
            let wait = ours.next(now) - now;
            assert!(Duration::from_secs(3) < wait && wait <= LIVENESS_INTERVAL, "{wait:?}");
            assert_ne!(ours.next(now), theirs.next(now));
            moments.insert(ours.next(now));
        }
        assert!(moments.len() <= 6, "{moments:?}");
    }

    #[test]
    fn a_message_puts_the_check_off_unless_our_own_event_is_missing() {
        let (mut liveness, now) = liveness(Some(LIVENESS_INTERVAL));
        liveness.heard(now, true);
        let (at, due) = liveness.next().unwrap();
        assert!(due == Due::Check && (3..5).contains(&(at - now).as_secs()));
        liveness.wrote(now);
        liveness.heard(now, false);
        assert_eq!(liveness.next(), Some((now + OWN_WRITE, Due::Check)));
        liveness.heard(now, true);
        assert!(liveness.next().unwrap().0 >= now + Duration::from_secs(3));
    }

    #[test]
    fn the_grace_doubles_while_the_call_stays_behind() {
        let (mut liveness, now) = liveness(Some(LIVENESS_INTERVAL));
        for factor in [1, 2, 4] {
            liveness.behind(now);
            liveness.wrote(now);
            assert_eq!(liveness.next(), Some((now + GRACE.0 * factor, Due::Silent)));
        }
    }

    #[test]
    fn with_checks_off_only_the_opening_is_checked() {
        let (mut liveness, now) = liveness(None);
        liveness.opened(now, false);
        assert_eq!(liveness.next(), Some((now, Due::Check)));
        liveness.caught_up(now);
        liveness.wrote(now);
        assert_eq!(liveness.next(), None);
    }
}
