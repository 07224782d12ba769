//! An ordered map from bytes to bytes, with snapshots and transactions.
//!
//! The latest changes are in a persistent map in memory, which makes snapshots and rollbacks
//! free. Without a data directory that map is the whole store. With one, a transaction is made
//! durable by one append to a log, a checkpoint writes the map to a sorted table that never
//! changes, and merges join those tables. Every byte is verified as it is read.

mod bloom;
pub(crate) mod catalog;
mod copy;
mod damage;
mod directory;
mod disk;
mod entry;
mod erased;
mod file;
mod format_1;
mod inspect;
mod jobs;
mod log;
mod policy;
mod progress;
mod rows;
mod scan;
mod snapshot;
mod table;

pub(crate) use copy::{read_live, write_copy};
pub(crate) use damage::is_damage;
pub(crate) use directory::Unusable;
pub(crate) use disk::{Disk, DiskOptions};
#[cfg(feature = "control")]
pub use file::FileOperation;
pub(crate) use file::Interceptor;
pub(crate) use inspect::{Finding, Inspection, Loss};
pub(crate) use scan::{Direction, Item, Span, Value, everything};
pub(crate) use snapshot::{Snapshot, Transaction};
