//! What people build on subscriptions and sessions: mirrors, locks, elections and registrations.
//!
//! Their tasks run in the client's task group, so closing it stops them and waits for them.

mod cleanup;
mod cues;
mod election;
mod lock;
mod mirror;
mod monitor;
mod queue;
mod registration;
mod retry;

use std::time::Duration;

pub use election::{Election, Leader, Leaders, Leadership};
pub use lock::{Lock, LockGuard};
pub use mirror::{Change, Changes, Mirror, MirrorBuilder, Records, Snapshot};
pub use registration::{Registration, RegistrationEvent};

/// How often a record that stands in the way is checked for having outlived its session. No event
/// tells that.
const ORPHAN_CHECK: Duration = Duration::from_secs(5);

/// What the recipes of one client share.
#[derive(Default)]
pub(crate) struct Recipes {
    attempts: queue::Attempts,
    lookouts: queue::Lookouts,
    registered: registration::Slots,
}
