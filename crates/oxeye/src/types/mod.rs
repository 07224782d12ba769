//! Plain values that every layer passes around: keys, records, events, health and errors.
//!
//! Nothing here does I/O, and it imports no other layer.

mod debug;
mod error;
mod event;
mod health;
mod key;
mod record;
#[cfg(feature = "serde")]
mod serialize;

pub(crate) use debug::impl_debug;
pub use error::{Error, ErrorKind, ErrorReason, Result};
pub use event::{Event, GapReason};
pub use health::{Health, State, Status};
pub(crate) use key::Escaped;
pub use key::{Key, Value};
pub use record::{KeyOrder, PutResult, Record, Shard, Version};
