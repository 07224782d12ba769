//! Mirrors, locks, elections, registrations, queues and counters.

mod election;
mod guard;
mod mirror;

pub(crate) use election::{AsyncElection, BaseElection, Election};
pub(crate) use guard::{AsyncLeadership, AsyncLockGuard, BaseLockGuard, Leadership, LockGuard};
pub(crate) use mirror::{AsyncMirror, BaseMirror, Mirror, Records};
