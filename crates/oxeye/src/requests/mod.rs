//! Reads and writes: from a plain [`request`] to a batch on the wire, and back to a [`Reply`].
//!
//! `batching` holds operations in one queue per shard. `write` and `read` each check their requests,
//! encode them, and run the task that sends a shard's batches. `reply` carries the answers back.

mod batching;
mod prefetch;
mod read;
mod reply;
pub(crate) mod request;
mod write;

use std::sync::Arc;

use batching::Dispatcher;

use crate::cluster::Cluster;
use crate::session::Sessions;

pub use read::{Row, Rows};
pub use reply::Reply;
pub use write::{MAX_KEY_BYTES, MAX_WRITE_BYTES};

/// One client's queues. `write` and `read` add the methods that take requests.
#[derive(Clone)]
pub(crate) struct Requests {
    writes: Arc<Dispatcher<write::WriteJob>>,
    gets: Arc<Dispatcher<read::GetGroup>>,
}

impl Requests {
    pub(crate) fn new(cluster: &Arc<Cluster>, sessions: Arc<Sessions>) -> Self {
        Self { writes: Dispatcher::new(cluster, sessions), gets: Dispatcher::new(cluster, ()) }
    }

    /// Refuses further requests, and those that are waiting for room.
    pub(crate) fn close(&self) {
        self.writes.close();
        self.gets.close();
    }
}
