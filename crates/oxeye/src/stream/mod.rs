//! What every kind of subscription is made of.
//!
//! A subscription runs through many calls. `driver` is the loop that opens one after another, and
//! `probe` the loop that reads one and checks it while it is quiet. `renewal` and `liveness` make
//! their decisions. Items reach the user through a `queue`, and health through the `status`.
//!
//! A *check* is the probe that the liveness timer asks for.
//!
//! A kind of subscription implements [`Source`] and [`Probe`]. `watch::sequence` is the smallest.

mod driver;
mod listener;
mod liveness;
mod probe;
mod queue;
mod renewal;
mod status;
mod updates;

pub(crate) use driver::{
    LEADERLESS_REPORT, Opening, Route, Source, drive, message_unless_stalled, next_message,
    subscription_severity, unanswered,
};
pub use listener::{Control, Listener};
pub(crate) use listener::{Deliver, Subscription, listen};
pub(crate) use liveness::{Liveness, PROBE_TIMEOUT, ProbeSchedule};
pub(crate) use probe::{Cue, Probe, follow};
pub(crate) use queue::{Buffer, ConsumerQueue};
pub(crate) use renewal::Ending;
pub use status::StatusWatch;
pub(crate) use status::{Signal, StatusSender};
pub(crate) use updates::UpdateQueue;
pub use updates::Updates;
