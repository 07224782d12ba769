//! Removing a record in the background, for a caller who may wait for that.

use std::sync::Arc;
use std::time::Duration;

use oxeye_proto::latest;
use tokio::time::timeout;

use super::retry::severity;
use crate::cluster::Cluster;
use crate::runtime::Severity;
use crate::session::Session;
use crate::types::{Error, Result};

/// The caller's end.
pub(super) struct Cleanup {
    /// Why the last attempt failed. The sender is dropped when the task ends.
    failure: latest::Receiver<Option<Error>>,
    cluster: Arc<Cluster>,
}

/// The task's end.
pub(super) struct Cleaner {
    cluster: Arc<Cluster>,
    failure: latest::Sender<Option<Error>>,
}

impl Cleanup {
    /// Runs `task` until it ends or `client` closes, which removes ephemeral records too.
    pub(super) fn spawn<F>(cluster: &Arc<Cluster>, task: impl FnOnce(Cleaner) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, failure) = latest::channel(None);
        let cleaner = Cleaner { cluster: cluster.clone(), failure: sender };
        cluster.tasks.spawn_abortable(task(cleaner));
        Self { failure, cluster: cluster.clone() }
    }

    /// Waits for the removal, up to the request timeout or a refusal. It goes on after either.
    pub(super) async fn wait(&self) -> Result<()> {
        self.wait_at_most(Duration::MAX).await
    }

    pub(super) async fn wait_at_most(&self, limit: Duration) -> Result<()> {
        let (mut failure, Cluster { config, tasks, .. }) = (self.failure.clone(), &*self.cluster);
        let limit = limit.min(config.request_timeout);
        let wait = async {
            let is_final = |error: &Error| severity(error) != Severity::Transient;
            let refused = failure.wait_for(|failure| failure.as_ref().is_some_and(is_final));
            let is_late = timeout(limit, refused).await.is_err();
            match self.failure.borrow().clone() {
                failure if is_late => Err(Error::timeout(limit, failure)),
                failure => failure.or_else(|| tasks.failure()).map_or(Ok(()), Err),
            }
        };
        tasks.enter(wait).await
    }
}

impl Cleaner {
    /// Repeats `remove` until it succeeds. A refusal is final only once `session` is lost, since
    /// the record would stay for as long as that lives.
    pub(super) async fn finish<F>(&self, session: &Session, remove: impl Fn() -> F)
    where
        F: Future<Output = Result<()>>,
    {
        let attempt = || async {
            let result = remove().await;
            self.failure.send_replace(result.clone().err().filter(|_| !self.cluster.is_closing()));
            result
        };
        while self.cluster.retry_policy().run(severity, attempt).await.is_err()
            && !session.is_lost()
            && !self.cluster.is_closing()
        {}
    }
}
