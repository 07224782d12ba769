//! Jitter.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use crate::runtime::lock;

/// Draws a duration from `range`.
pub(crate) fn draw(rng: &mut fastrand::Rng, range: Range<Duration>) -> Duration {
    let width = u64::try_from((range.end - range.start).as_nanos()).unwrap_or(u64::MAX);
    range.start + Duration::from_nanos(rng.u64(..width.max(1)))
}

/// The source of all jitter, so that one seed replays a run.
#[derive(Debug)]
pub(crate) struct Randomness(Mutex<fastrand::Rng>);

impl Randomness {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        // `RandomState` is keyed by the operating system, so processes that start together differ.
        let random = || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
        Self(Mutex::new(fastrand::Rng::with_seed(seed.unwrap_or_else(random))))
    }

    pub(crate) fn fork(&self) -> fastrand::Rng {
        lock(&self.0).fork()
    }
}
