//! Holding the front of a queue, until it is released or lost.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use oxeye_proto::latest;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

use super::claim::{removed, wait_for};
use super::entry::{Attempt, Entry};
use super::watcher::Interest;
use crate::recipes::cleanup::Cleanup;
use crate::recipes::retry::severity;
use crate::runtime::{KeepAlive, lock};
use crate::session::{Lease, Session};
use crate::types::{Error, ErrorKind, Result};

/// The front of a queue. Dropping it lets the next claim in.
pub(in crate::recipes) struct Hold {
    pub(in crate::recipes) token: u64,
    session: Session,
    /// Why it has ended, if not with the session.
    loss: latest::Sender<Option<Error>>,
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
        let (loss, session) = (latest::Sender::default(), entry.attempt.session.clone());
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
        Self { token, session, loss, held, released: OnceLock::new(), _keep_alive }
    }

    pub(in crate::recipes) fn is_lost(&self) -> bool {
        self.session.is_lost() || self.loss.borrow().is_some()
    }

    pub(in crate::recipes) fn time_left(&self) -> Duration {
        if self.is_lost() { Duration::ZERO } else { self.session.time_left() }
    }

    pub(in crate::recipes) async fn lost(&self) -> Error {
        let mut loss = self.loss.subscribe();
        tokio::select! {
            biased;
            Some(error) = loss.find(Option::clone) => error,
            error = self.session.lost() => error,
        }
    }

    pub(in crate::recipes) async fn release(&self) -> Result<()> {
        match self.begin_release() {
            (true, _) => Err(self.lost().await),
            (false, withdrawal) => wait_for(withdrawal).await,
        }
    }

    fn begin_release(&self) -> &(bool, Option<Cleanup>) {
        self.released.get_or_init(|| {
            let (mut entry, ..) = lock(&self.held).take().expect("it is taken once");
            let was_lost = self.is_lost();
            match was_lost {
                true => entry.doubt(),
                false => self.loss.set(Error::new(ErrorKind::LockLost, "the claim was released")),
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
    let time_limit = queue.recipes.cluster.config.session_timeout;
    let mut recoveries = attempt.session.recoveries();
    loop {
        tokio::select! {
            biased;
            () = notify.notified() => {}
            _ = recoveries.changed() => {}
        }
        let trouble = Mutex::new(None);
        let read = queue.recipes.cluster.retry_policy().run(severity, || async {
            queue.read(number).await.inspect_err(|error| *lock(&trouble) = Some(error.clone()))
        });
        let cause = match timeout(time_limit, read).await {
            Ok(Ok(Some(entry))) if attempt.owns(&entry) => continue,
            Ok(Ok(_)) => return removed(queue, number),
            Ok(Err(error)) => error,
            Err(_) => Error::timeout(time_limit, lock(&trouble).take()),
        };
        let why = "the claim may be gone, and cannot be read";
        return Error::new(ErrorKind::LockLost, why).because(cause);
    }
}
