//! What a subscription shows of its health.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::types::Error;

/// The state of a subscription on one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// It has not been confirmed yet.
    #[default]
    Connecting,
    /// It is confirmed. A routine renewal does not change that.
    Live,
    /// A call has just failed and is being reopened, as in an ordinary change of leader.
    Recovering,
    /// The shard cannot be reached or confirmed. Attempts go on.
    Unhealthy,
    /// The consumer is too far behind, so its call was given up. It resumes as the consumer reads.
    Paused,
}

/// The health of a subscription on one shard.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Health {
    /// The state.
    pub state: State,
    /// The offset up to which notifications have been received.
    pub offset: Option<i64>,
    /// When a message or a check last showed that the subscription is current.
    pub confirmed_at: Option<Instant>,
    /// When the present trouble began.
    pub troubled_since: Option<Instant>,
    /// The last failure. It stays after a recovery.
    pub last_error: Option<Error>,
    /// How many calls were replaced as a matter of routine.
    pub renewals: u64,
    /// How many calls and checks have failed.
    pub failures: u64,
    /// How many gaps were raised because nothing was left to prove the history whole: those with
    /// the reason [`Trimmed`](crate::GapReason::Trimmed) or [`Unproved`](crate::GapReason::Unproved).
    pub assumptions: u64,
    /// Set while the server refuses or hides its internal keys. Silence and loss are then found
    /// through further notification calls, which can prove less, so gaps are more frequent.
    pub unchecked: bool,
}

impl Health {
    /// How long ago [`confirmed_at`](Self::confirmed_at) was.
    pub fn confirmed_ago(&self) -> Option<Duration> {
        self.confirmed_at.map(age)
    }

    /// How long the present trouble has lasted.
    pub fn troubled_for(&self) -> Option<Duration> {
        self.troubled_since.map(age)
    }
}

/// By tokio's clock, which a test may have paused.
fn age(since: Instant) -> Duration {
    tokio::time::Instant::from_std(since).elapsed()
}

/// The health of a subscription on each of its shards.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// By shard id. After a split the children take the parent's place.
    pub shards: BTreeMap<i64, Health>,
    /// Whether the subscription has ended.
    pub closed: bool,
    /// The permanent failure that ended it.
    pub failure: Option<Error>,
}

impl Status {
    /// Whether the subscription is open and no shard is [`Unhealthy`](State::Unhealthy).
    pub fn is_healthy(&self) -> bool {
        !self.closed && self.shards.values().all(|health| health.state != State::Unhealthy)
    }

    /// Whether the subscription is open and every shard is [`Live`](State::Live).
    pub fn is_live(&self) -> bool {
        !self.closed && self.shards.values().all(|health| health.state == State::Live)
    }
}
