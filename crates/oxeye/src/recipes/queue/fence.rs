//! Whether a claim still holds, for writes that depend on it.

use oxeye_proto::latest;

use super::claim::removed;
use super::entry::Attempt;
use crate::recipes::UpdateRequest;
use crate::types::{Error, ErrorKind, Key, Record, Result, Value, impl_debug};

/// Ties an [update](crate::Update::fenced) to a lock or a lead. It does not keep that held.
///
/// A fenced write reads the record, then makes sure that the lock is still held, and then names the
/// version that it read. So it fails with [`LockLost`](ErrorKind::LockLost) if it starts after the
/// loss, and however late it arrives, it cannot replace what a later holder has written.
#[derive(Clone)]
pub struct Fence {
    pub(super) attempt: Attempt,
    pub(super) number: u64,
    /// Why the claim has ended, if not with the session.
    pub(super) loss: latest::Sender<Option<Error>>,
}

impl Fence {
    pub(in crate::recipes) fn is_lost(&self) -> bool {
        self.attempt.session.is_lost() || self.loss.borrow().is_some()
    }

    pub(in crate::recipes) async fn lost(&self) -> Error {
        let mut loss = self.loss.subscribe();
        tokio::select! {
            biased;
            Some(error) = loss.find(Option::clone) => error,
            error = self.attempt.session.lost() => error,
        }
    }

    /// The claim, if nobody else has held since it was granted. The clock covers a session that
    /// expires, and the read a claim that is removed early.
    pub(in crate::recipes) async fn check(&self) -> Result<Record> {
        let queue = &self.attempt.queue;
        let read = async {
            tokio::select! {
                biased;
                _ = self.lost() => Ok(None),
                claim = queue.read(self.number) => claim,
            }
        };
        let claim = queue.recipes.cluster.while_open(read).await?;
        match claim.filter(|claim| self.attempt.owns(claim)) {
            _ if self.is_lost() => {}
            Some(claim) => return Ok(claim),
            None => self.loss.set(removed(queue, self.number)),
        }
        let why = "the write is refused, since its lock or lead is no longer held";
        Err(Error::new(ErrorKind::LockLost, why).because(self.lost().await))
    }

    pub(in crate::recipes) async fn put(&self, key: Key, value: Value) -> Result<Record> {
        let request = UpdateRequest { key, fence: Some(self.clone()), ..UpdateRequest::default() };
        let written = self.attempt.queue.recipes.update(request, |_| Ok(Some(value.clone()))).await;
        Ok(written?.expect("it was given a value"))
    }
}

impl_debug!(Fence, it => token: it.number);
