//! Removing a record in the background, for a caller who may wait for that.

use tokio::sync::watch;
use tokio::time::timeout;

use super::retry::{is_refusal, retry};
use crate::{Client, Error, Result, Session};

/// The caller's end.
pub(super) struct Cleanup {
    /// Why the last attempt failed. The sender is dropped when the task ends.
    failure: watch::Receiver<Option<Error>>,
    client: Client,
}

/// The task's end.
pub(super) struct Cleaner {
    client: Client,
    failure: watch::Sender<Option<Error>>,
}

impl Cleanup {
    /// Runs `task` until it ends or `client` closes, which removes ephemeral records too.
    pub(super) fn spawn<F>(client: &Client, task: impl FnOnce(Cleaner) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, failure) = watch::channel(None);
        let cleaner = Cleaner { client: client.for_task(), failure: sender };
        client.context().tasks.spawn_abortable(task(cleaner));
        Self { failure, client: client.for_task() }
    }

    /// Waits for the removal, up to the request timeout or a refusal. It goes on after either.
    pub(super) async fn wait(mut self) -> Result<()> {
        let refused = self.failure.wait_for(|failure| failure.as_ref().is_some_and(is_refusal));
        let patience = self.client.context().config.request_timeout;
        let is_late = timeout(patience, refused).await.is_err();
        match self.failure.borrow().clone() {
            failure if is_late => Err(Error::timeout(patience, failure)),
            failure => {
                failure.or_else(|| self.client.context().tasks.failure()).map_or(Ok(()), Err)
            }
        }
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
            self.failure.send_replace(result.clone().err().filter(|_| !self.client.is_closed()));
            result
        };
        while retry(&self.client, attempt).await.is_err()
            && !session.is_lost()
            && !self.client.is_closed()
        {}
    }
}
