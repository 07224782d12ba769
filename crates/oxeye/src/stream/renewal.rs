//! How old a call may get, and what follows its end. No clock and no I/O.

use std::time::Duration;

use crate::runtime::{RetryPolicy, draw};
use crate::types::Error;

const BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
/// A call that lasted this long was accepted, with or without a message. Proxies cut idle calls
/// with errors, and that must not make the waits grow.
const ACCEPTED_AFTER: Duration = Duration::from_secs(1);

/// Why a call ended.
#[derive(Debug)]
pub(crate) enum Ending {
    /// It reached its age.
    Expired,
    /// Another node is to be asked.
    Moved,
    /// The subscription goes on from another position.
    Reopen,
    Failed(Error),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What to do after a call.
#[derive(Debug, PartialEq)]
pub(crate) enum Next {
    /// Routine: reopen at once.
    Reopen,
    BackOff {
        delay: Duration,
        warn: bool,
    },
}

pub(crate) struct Renewal {
    max_age: Option<Duration>,
    rng: fastrand::Rng,
    pub(crate) backoff: RetryPolicy,
    /// The last failure, and how often it has come in a row.
    repeated: Option<(String, u32)>,
}

impl Renewal {
    pub(crate) fn new(
        max_age: Option<Duration>,
        refusal_limit: Duration,
        mut rng: fastrand::Rng,
    ) -> Self {
        let backoff = RetryPolicy::new(BACKOFF, refusal_limit, rng.fork());
        Self { max_age, backoff, rng, repeated: None }
    }

    /// The next call's age. Each is drawn anew, so that clients do not reconnect in a wave.
    pub(crate) fn draw_age(&mut self) -> Option<Duration> {
        self.max_age.map(|max| draw(&mut self.rng, max / 2..max))
    }

    /// `lasted` is how long the call was open, which is zero if it never was.
    pub(crate) fn after(&mut self, ending: &Ending, lasted: Duration) -> Next {
        let Ending::Failed(error) = ending else {
            self.backoff.reset();
            self.repeated = None;
            return Next::Reopen;
        };
        if lasted >= ACCEPTED_AFTER {
            self.backoff.reset();
        }
        let before = self.repeated.take().filter(|(message, _)| message == error.message());
        let count = before.map_or(1, |(_, count)| count.saturating_add(1));
        self.repeated = Some((error.message().into(), count));
        Next::BackOff { delay: self.backoff.delay(), warn: count.is_power_of_two() }
    }
}

/// The `grpc-timeout` of a call of this age. It is a little longer, so that the server ends the
/// call only if our cancellation is lost. The header has room for eight digits.
pub(crate) fn grpc_timeout(age: Duration) -> String {
    let limit = age + Duration::from_secs(1);
    match limit.as_millis() {
        millis @ ..100_000_000 => format!("{millis}m"),
        _ => format!("{}S", limit.as_secs()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX: Duration = Duration::from_secs(600);

    fn renewal(max_age: Option<Duration>) -> Renewal {
        Renewal::new(max_age, MAX, fastrand::Rng::with_seed(3))
    }

    fn fail(renewal: &mut Renewal, message: &str, lasted: Duration) -> (Duration, bool) {
        match renewal.after(&Error::unavailable(message).into(), lasted) {
            Next::BackOff { delay, warn } => (delay, warn),
            Next::Reopen => panic!("a failure backs off"),
        }
    }

    #[test]
    fn ages_fill_the_upper_half_of_the_maximum() {
        let mut renewal = renewal(Some(MAX));
        let mut tenths = [0; 10];
        for _ in 0..1000 {
            tenths[(renewal.draw_age().unwrap().as_secs() / 60) as usize] += 1;
        }
        assert_eq!(tenths[..5], [0; 5]);
        assert!(tenths[5..].iter().all(|&count| count > 150), "{tenths:?}");
        assert_eq!(self::renewal(None).draw_age(), None);
    }

    #[test]
    fn the_backoff_starts_afresh_after_an_expiry_or_a_lasting_call() {
        let mut renewal = renewal(Some(MAX));
        let grow =
            |renewal: &mut Renewal| (0..12).map(|_| fail(renewal, "x", Duration::ZERO).0).last();
        assert!(grow(&mut renewal).unwrap() >= BACKOFF.1 / 2);
        assert_eq!(renewal.after(&Ending::Expired, MAX), Next::Reopen);
        assert!(fail(&mut renewal, "x", Duration::ZERO).0 < BACKOFF.0 * 2);
        grow(&mut renewal);
        assert!(fail(&mut renewal, "x", ACCEPTED_AFTER / 2).0 >= BACKOFF.1 / 2);
        assert!(fail(&mut renewal, "x", ACCEPTED_AFTER).0 < BACKOFF.0 * 2);
    }

    #[test]
    fn repeats_of_one_warning_are_thinned_out() {
        let mut renewal = renewal(None);
        let warned: Vec<_> = (1..=20).filter(|_| fail(&mut renewal, "x", MAX).1).collect();
        assert_eq!(warned, [1, 2, 4, 8, 16]);
        assert!(fail(&mut renewal, "another", MAX).1);
    }

    #[test]
    fn the_server_is_given_a_second_more() {
        assert_eq!(grpc_timeout(Duration::from_millis(1500)), "2500m");
        assert_eq!(grpc_timeout(Duration::from_secs(365 * 24 * 3600)), "31536001S");
    }
}
