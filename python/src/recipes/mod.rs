//! Mirrors, watches, locks, elections, registrations, queues and updates.

mod election;
mod guard;
mod live;
mod mirror;
mod queue;
mod registration;
mod update;

pub(crate) use election::{AsyncElection, BaseElection, Election};
pub(crate) use guard::{AsyncLeadership, AsyncLockGuard, BaseLockGuard, Leadership, LockGuard};
pub(crate) use live::{AsyncWatch, Watch, watch};
pub(crate) use mirror::{AsyncMirror, BaseMirror, Mirror, Records};
pub(crate) use queue::{AsyncJob, AsyncQueue, BaseQueue, DeadLetter, Job, Queue};
pub(crate) use registration::{AsyncRegistration, BaseRegistration, Registration};
pub(crate) use update::{AsyncCounter, BaseCounter, Counter, update};
