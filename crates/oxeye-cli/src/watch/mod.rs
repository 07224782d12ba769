//! The commands that follow a subscription until they are stopped.

mod consumer;
mod cursor_file;
mod health;
mod line;
mod mirror;
mod notifications;
mod sequence;

pub(crate) use mirror::Mirror;
pub(crate) use notifications::Notifications;
pub(crate) use sequence::SequenceUpdates;
