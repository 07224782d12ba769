//! The subscription to changes of records.
//!
//! A *feed* is a task that follows one shard from one position. It hands each batch to the
//! *mailboxes* of the subscribers that are at that position, and the *hub* knows which those are.
//! Feeds that reach the same position merge, so subscribers that keep up share one call. One whose
//! mailbox is full leaves its feed, and later gets a new one from where it stopped.
//!
//! Whether history was lost is decided in `continuity`, from evidence that `inquiry` reads.

mod batch;
mod continuity;
mod cursor;
mod event;
mod feed;
mod filter;
mod hub;
mod inquiry;
mod mailbox;
mod stream;

pub use cursor::Cursor;
pub use event::{Event, GapReason};
pub(crate) use hub::Hub;
pub use stream::{Notifications, NotificationsBuilder};
