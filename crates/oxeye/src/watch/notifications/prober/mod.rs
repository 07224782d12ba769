//! Asks a shard's leader what `continuity` needs to know.
//!
//! The answers come from the shard's internal `keys`. Where those are refused or hidden, they come
//! from further notification calls, which `replay` what the shard has stored.

mod keys;
mod ranges;
mod replay;

use std::sync::Arc;

use oxeye_proto::messages::{GetRequest, GetResponse, LeaderHint};
use oxeye_proto::refusal::{Reason, Refusal};
use tokio::time::timeout;

use self::keys::Keys;
use self::replay::Replay;
use super::continuity::{Admitted, CallRecord, Head, Position, Probed, Stamp};
use crate::cluster::{Router, ShardKey};
use crate::stream::{PROBE_TIMEOUT, unanswered};
use crate::transport::Address;
use crate::types::{Error, ErrorKind, GapReason, Result};

/// Asks the node that serves a call, so that both speak of the same history.
#[derive(Clone)]
pub(super) struct ShardProber {
    pub(super) router: Arc<Router>,
    pub(super) address: Address,
    pub(super) shard: ShardKey,
    pub(super) call: CallRecord,
    /// See [`local_epoch`](super::continuity::local_epoch).
    pub(super) local_epoch: u64,
    pub(super) rights: Rights,
}

/// What the server has refused since the call was opened, and is not asked again.
#[derive(Clone, Copy, Default)]
pub(super) struct Rights {
    no_internal_keys: bool,
    no_writes: bool,
}

/// A verdict, and what was learnt on the way to it.
pub(super) struct Finding<T> {
    pub(super) verdict: T,
    pub(super) head: Option<Head>,
    /// Whether it was reached without internal keys.
    pub(super) replayed: bool,
    pub(super) rights: Rights,
}

impl ShardProber {
    /// Where a subscriber that starts now stands.
    pub(super) async fn start(mut self) -> Result<Finding<Position>> {
        let by_keys =
            async |keys: Keys<'_>| keys.head().await.map(|it| (Position::at(it), Some(it)));
        self.find(by_keys, async |replay| replay.start().await).await
    }

    /// See [`Position::after_election`].
    pub(super) async fn election(
        mut self,
        at: Position,
        same_leader: bool,
    ) -> Result<Finding<(Option<GapReason>, Position)>> {
        let judge = |head| (at.after_election(head, same_leader), Some(head));
        let by_keys = async |keys: Keys<'_>| keys.head().await.map(judge);
        let finding =
            self.find(by_keys, async |replay| replay.bare_head().await.map(judge)).await?;
        if finding.verdict.0.is_some() {
            self.check_not_deposed().await?;
        }
        Ok(finding)
    }

    /// What a quiet call at `position` turns out to be. It is never [`Probed::Unexplained`].
    pub(super) async fn probe(mut self, position: Position) -> Result<Finding<Probed>> {
        let call = self.call;
        let by_keys = async |keys: Keys<'_>| keys.settle(|found| position.probe(call, found)).await;
        let by_replay = async |replay: Replay<'_>| replay.probe(position).await;
        let mut finding = self.find(by_keys, by_replay).await?;
        // The keys prove more, so they are tried again before a gap.
        if finding.replayed && matches!(finding.verdict, Probed::Lost(..) | Probed::Unexplained(_))
        {
            self.rights.no_internal_keys = false;
            let Finding { verdict, head, .. } = finding;
            finding = self.find(by_keys, async move |_| Ok((verdict, head))).await?;
        }
        match finding.verdict {
            Probed::Lost(GapReason::Rewound, _) => self.check_not_deposed().await?,
            // A batch that comes on such a call shows that no other came before it.
            Probed::Unexplained(_) if call.caught_up && self.write_nothing().await? => {
                finding.verdict = Probed::Behind;
            }
            Probed::Unexplained(after) => finding.verdict = Probed::Lost(GapReason::Trimmed, after),
            // Without internal keys, only a batch takes the position past control entries. It has
            // to come while the one before them is still stored.
            Probed::CaughtUp(at)
                if Replay::lags(at, finding.head) && self.write_nothing().await? =>
            {
                finding.verdict = Probed::Behind;
            }
            // With a stored batch for a proof, the next failure costs no further gap.
            Probed::Lost(_, after) if finding.replayed && after.timestamp.is_none() => {
                let _ = self.write_nothing().await;
            }
            _ => {}
        }
        Ok(Finding { rights: self.rights, ..finding })
    }

    /// What to do with a batch that has arrived at `position`.
    pub(super) async fn admit(
        mut self,
        position: Position,
        batch: Stamp,
        first_version_id: Option<i64>,
    ) -> Result<Finding<Admitted>> {
        let call = self.call;
        let decide = |found: &_| position.admit(batch, first_version_id, call, found);
        let by_keys = async |keys: Keys<'_>| {
            let first_id = match first_version_id {
                None if call.may_be_unwritten() => keys.session_version(batch.offset).await?,
                id => id,
            };
            keys.settle(|found| position.admit(batch, first_id, call, found)).await
        };
        let by_replay = async |replay: Replay<'_>| replay.admit(position, batch, decide).await;
        let finding = self.find(by_keys, by_replay).await?;
        if let Admitted::Lost(GapReason::Rewound, _) = finding.verdict {
            self.check_not_deposed().await?;
        }
        Ok(finding)
    }

    async fn find<T>(
        &mut self,
        by_keys: impl AsyncFnOnce(Keys<'_>) -> Result<(T, Option<Head>)>,
        by_replay: impl AsyncFnOnce(Replay<'_>) -> Result<(T, Option<Head>)>,
    ) -> Result<Finding<T>> {
        if !self.rights.no_internal_keys {
            match by_keys(Keys(self)).await {
                Ok((verdict, head)) => {
                    return Ok(Finding { verdict, head, replayed: false, rights: self.rights });
                }
                Err(error) if is_declined(&error) => {
                    self.rights.no_internal_keys = error.kind() != ErrorKind::Server;
                }
                Err(error) => return Err(error),
            }
        }
        let (verdict, head) = by_replay(Replay(self)).await?;
        Ok(Finding { verdict, head, replayed: true, rights: self.rights })
    }

    /// Has the shard store an empty batch, which changes no record. Says whether it may.
    async fn write_nothing(&mut self) -> Result<bool> {
        if !self.rights.no_writes {
            match in_time(self.router.pool.write_nothing(&self.address, self.shard.id)).await {
                Err(error) if is_declined(&error) => self.rights.no_writes = true,
                reply => reply?,
            }
        }
        Ok(!self.rights.no_writes)
    }

    /// Fails, with a hint, if another node has taken the shard over. A deposed leader that is cut
    /// off answers from its old state, which looks just like a restored backup.
    async fn check_not_deposed(&self) -> Result<()> {
        let Some(leader) = self.router.successor(self.shard, &self.address).await? else {
            return Ok(());
        };
        let (shard, leader_address) = (self.shard.id, leader.name.to_string());
        let hint = Some(LeaderHint { shard, leader_address });
        let error = Error::unavailable("the node acts as leader, but another has succeeded it");
        Err(error.with_refusal(Some(Refusal { reason: Reason::NotLeader, hint })))
    }

    async fn read(&self, gets: Vec<GetRequest>) -> Result<Vec<GetResponse>> {
        in_time(self.router.pool.read(&self.address, self.shard.id, gets)).await
    }
}

/// Whether the server, or a gateway before it, was reached and will not serve such a request.
fn is_declined(error: &Error) -> bool {
    use ErrorKind::{InvalidArgument, PermissionDenied, Server, Unauthenticated, Unsupported};
    matches!(
        error.kind(),
        Unsupported | PermissionDenied | Unauthenticated | InvalidArgument | Server
    )
}

async fn in_time<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PROBE_TIMEOUT, request).await.unwrap_or_else(|_| Err(unanswered()))
}
