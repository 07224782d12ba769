//! Holding the front of a queue, until it is released or lost.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;

use super::claim::{removed, wait_for};
use super::entry::{Attempt, Entry};
use super::fence::Fence;
use super::layout::with_payload;
use super::watcher::Interest;
use crate::recipes::cleanup::Cleanup;
use crate::recipes::retry::read_held;
use crate::requests::request;
use crate::runtime::{KeepAlive, lock};
use crate::session::Lease;
use crate::types::{Error, ErrorKind, Result};

/// The front of a queue. Dropping it lets the next claim in.
pub(in crate::recipes) struct Hold {
    pub(in crate::recipes) token: u64,
    pub(in crate::recipes) fence: Fence,
    held: Mutex<Option<(Entry, Lease, DropGuard)>>,
    /// Whether it was lost by the time of its release, and the withdrawal of its entry.
    released: OnceLock<(bool, Option<Cleanup>)>,
    _keep_alive: KeepAlive,
}

impl Hold {
    pub(super) fn new(
        _keep_alive: KeepAlive,
        entry: Entry,
        token: u64,
        lease: Lease,
        (notify, interest): (Arc<Notify>, Interest),
    ) -> Self {
        let loss = latest::Sender::default();
        let fence = Fence { attempt: entry.attempt.clone(), number: token, loss: loss.clone() };
        let (attempt, watcher, found) =
            (entry.attempt.clone(), entry.watcher.clone(), loss.clone());
        let checks = entry.attempt.queue.recipes.cluster.tasks.spawn_abortable(async move {
            let _interest = interest;
            let cause = tokio::select! {
                biased;
                error = attempt.session.lost() => error,
                error = watcher.failed() => error,
                error = await_removal(&attempt, token, &notify) => error,
            };
            found.set(cause);
        });
        let held = Mutex::new(Some((entry, lease, checks.stop.drop_guard())));
        Self { token, fence, held, released: OnceLock::new(), _keep_alive }
    }

    pub(in crate::recipes) fn is_lost(&self) -> bool {
        self.fence.is_lost()
    }

    pub(in crate::recipes) fn time_left(&self) -> Duration {
        if self.is_lost() { Duration::ZERO } else { self.fence.attempt.session.time_left() }
    }

    pub(in crate::recipes) async fn lost(&self) -> Error {
        self.fence.lost().await
    }

    /// Replaces the claim's payload. Its version id stays, since the release names that.
    pub(in crate::recipes) async fn publish(&self, payload: &[u8]) -> Result<()> {
        let (claim, Attempt { queue, session, .. }) =
            (self.fence.check().await?, &self.fence.attempt);
        let put = request::Put {
            target: queue.target(),
            ephemeral: request::Ephemeral::In(session.clone()),
            if_version: Some(claim.version.id),
            override_version_id: Some(claim.version.id),
            ..request::Put::new(&claim.key, with_payload(&claim, payload))
        };
        match queue.recipes.requests.write(put).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Err(removed(queue, self.token)),
            result => result.map(drop),
        }
    }

    pub(in crate::recipes) async fn release(&self) -> Result<()> {
        match self.begin_release() {
            (true, _) => Err(self.lost().await),
            (false, withdrawal) => wait_for(withdrawal).await,
        }
    }

    /// Whether it was given up before it was lost.
    pub(in crate::recipes) fn is_released(&self) -> bool {
        // A release on another thread shows as a loss a moment before it is noted.
        lock(&self.held).is_none() && !self.released.wait().0
    }

    pub(in crate::recipes) fn begin_release(&self) -> &(bool, Option<Cleanup>) {
        self.released.get_or_init(|| {
            let (mut entry, ..) = lock(&self.held).take().expect("it is taken once");
            let was_lost = self.is_lost();
            match was_lost {
                true => entry.doubt(),
                false => {
                    self.fence.loss.set(Error::new(ErrorKind::LockLost, "the claim was released"))
                }
            }
            (was_lost, entry.withdraw())
        })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.begin_release();
    }
}

/// Reads the entry again whenever something casts doubt on it. A doubt that no read settles within
/// the session timeout is a loss too.
async fn await_removal(attempt: &Attempt, number: u64, notify: &Notify) -> Error {
    let queue = &attempt.queue;
    let mut recoveries = attempt.session.recoveries();
    loop {
        tokio::select! {
            biased;
            () = notify.notified() => {}
            _ = recoveries.changed() => {}
        }
        let cause = match read_held(&queue.recipes.cluster, || queue.read(number)).await {
            Ok(Some(entry)) if attempt.owns(&entry) => continue,
            Ok(_) => return removed(queue, number),
            Err(error) => error,
        };
        let why = "the claim may be gone, and cannot be read";
        return Error::new(ErrorKind::LockLost, why).because(cause);
    }
}
