//! The subscriptions to a namespace's data: notifications, and a sequence's highest key.
//!
//! Each is a [`Source`](crate::stream::Source) on the loops of `stream`, and decides for itself
//! what is new and what may have been missed.

mod notifications;
mod sequence;

use std::sync::Arc;

use notifications::Broadcaster;

use crate::cluster::Cluster;
use crate::runtime::Throttle;
use crate::stream::ProbeSchedule;

pub use notifications::{Cursor, Notifications, Subscribe};
pub use sequence::{SequenceUpdate, SequenceUpdates};

/// What one client's subscriptions share. Each kind adds the method that opens it.
pub(crate) struct Watches {
    cluster: Arc<Cluster>,
    broadcaster: Broadcaster,
    schedule: Option<ProbeSchedule>,
    gap_warnings: Throttle,
}

impl Watches {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        let schedule = ProbeSchedule::of(&cluster.config, &cluster.pool.randomness);
        Self {
            cluster,
            broadcaster: Broadcaster::default(),
            schedule,
            gap_warnings: Throttle::default(),
        }
    }

    /// Ends delivery. The tasks end with the client's.
    pub(crate) fn close(&self) {
        self.broadcaster.close();
    }
}
