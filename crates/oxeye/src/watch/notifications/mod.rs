//! The subscription to changes of records.
//!
//! A `watcher` task follows one shard from one position, and the `broadcaster` puts each batch into
//! the `queue` of every subscriber at that position. Watchers that reach the same position merge,
//! so subscribers that keep up share one call. One whose queue is full leaves its watcher, and
//! later gets a new one from where it stopped.
//!
//! Whether history was lost is decided in `continuity`, from evidence that the `prober` reads.

mod batch;
mod broadcaster;
mod consumer;
mod continuity;
mod cursor;
mod filter;
mod open;
mod prober;
mod queue;
mod watcher;

pub(super) use broadcaster::Broadcaster;
pub use consumer::Notifications;
pub use cursor::Cursor;
pub use open::Subscribe;
