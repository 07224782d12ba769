//! Asks nodes who really leads a shard.
//!
//! A deposed leader that is cut off from its peers goes on answering as the leader. It gives itself
//! away in three ways: its term is lower, its commit offset falls behind, and its writes hang.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_ok};
use oxeye_proto::internal;
use oxeye_proto::refusal::Reason;
use tokio::time::sleep;

use super::direct::first_batch;
use super::succession::Dispute;
use super::{Router, ShardKey, ShardMap};
use crate::runtime::{RetryPolicy, within};
use crate::transport::{Address, exact};
use crate::types::{Error, Result};

/// How long a node that may be the new leader has to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// The same for the node that it would replace, which is often dead or frozen.
const BRIEF: Duration = Duration::from_secs(1);
/// The waits before a dispute is looked at again.
const AGAIN: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
/// Stands for a term that the client may not read.
const HIDDEN: i64 = -1;

/// How a challenger stands against the leader that the client follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rank {
    /// It does not answer as the leader, or it is behind.
    Lower,
    /// Both are in one term, so they are one node under two names.
    Same,
    /// Both answer, and nothing that can be read tells them apart.
    Unknown,
    /// Only the challenger answers as the leader.
    Unopposed,
    Higher,
}

impl Router {
    /// The term of `node`, if it answers in time as the shard's leader. Of two nodes that do, the
    /// one with the higher term is the real one. Where it may not be read, it is -1.
    pub(crate) async fn term(
        &self,
        node: &Address,
        shard: i64,
        time_limit: Duration,
    ) -> Option<i64> {
        self.ask_term(node, shard, time_limit).await.ok()
    }

    async fn ask_term(&self, node: &Address, shard: i64, time_limit: Duration) -> Result<i64> {
        let get = async |key: &'static [u8], include_value| match self
            .pool
            .read(node, shard, vec![exact(key, include_value)])
            .await
        {
            Err(error) if error.is_transient() => Err(error),
            replies => Ok(replies.ok().map(|mut replies| replies.swap_remove(0))),
        };
        within(time_limit, async {
            match get(internal::TERM, true).await? {
                Some(reply) => {
                    Ok(reply.value.as_deref().and_then(internal::number).unwrap_or(HIDDEN))
                }
                // A gateway refuses internal keys whether or not its node leads. Any other will do.
                None => get(b"/", false).await.map(|_| HIDDEN),
            }
        })
        .await
    }

    /// Compares two nodes that are each said to lead `shard`. It writes nothing.
    pub(crate) async fn rank(
        &self,
        shard: i64,
        followed: Option<&Address>,
        challenger: &Address,
    ) -> Rank {
        let ours = async { self.term(followed?, shard, BRIEF).await };
        let (ours, theirs) =
            tokio::join!(biased; ours, self.term(challenger, shard, ANSWER_TIMEOUT));
        match (followed.zip(ours), theirs) {
            (_, None) => Rank::Lower,
            (None, Some(_)) => Rank::Unopposed,
            (Some(ours), Some(theirs)) => self.rank_both(shard, ours, (challenger, theirs)).await,
        }
    }

    /// The same for two nodes that have answered with these terms.
    async fn rank_both(&self, shard: i64, ours: (&Address, i64), theirs: (&Address, i64)) -> Rank {
        let rank = |ours: i64, theirs: i64, tie| match theirs.cmp(&ours) {
            std::cmp::Ordering::Less => Rank::Lower,
            std::cmp::Ordering::Equal => tie,
            std::cmp::Ordering::Greater => Rank::Higher,
        };
        if ours.1 != HIDDEN && theirs.1 != HIDDEN {
            return rank(ours.1, theirs.1, Rank::Same);
        }
        // Ours is read last, so that writes in between cannot make a node seem ahead of itself.
        let offset = |node| within(ANSWER_TIMEOUT, first_batch(&self.pool, node, shard, None));
        let Ok(their_offset) = offset(theirs.0).await else { return Rank::Unknown };
        offset(ours.0).await.map_or(Rank::Unknown, |ours| rank(ours, their_offset, Rank::Unknown))
    }

    /// Whether `node` commits an empty write, which only the real leader can. It is `None` if the
    /// client may not write.
    async fn commits(&self, node: &Address, shard: i64) -> Option<bool> {
        match within(ANSWER_TIMEOUT, self.pool.write_nothing(node, shard)).await {
            Ok(_) => Some(true),
            Err(error) => error.is_transient().then_some(false),
        }
    }

    /// The node that has taken `shard` over from `node`, if `node` answers as its leader all the
    /// same. The whole client follows that successor before this returns.
    pub(crate) async fn successor(
        &self,
        shard: ShardKey,
        node: &Address,
    ) -> Result<Option<Address>> {
        let mut rivals = self.nodes();
        rivals.retain(|rival| rival != node);
        if rivals.is_empty() {
            return Ok(None);
        }
        let own = self.term(node, shard.id, 2 * ANSWER_TIMEOUT).await;
        let own = own.ok_or_else(|| Error::unavailable("the node did not tell its term"))?;
        let outranks = async |rival: Address| {
            let term = self.term(&rival, shard.id, 2 * BRIEF).await.ok_or(())?;
            let rank = self.rank_both(shard.id, (node, own), (&rival, term)).await;
            (rank == Rank::Higher).then_some(rival).ok_or(())
        };
        let found = select_ok(rivals.into_iter().map(outranks).map(Box::pin)).await;
        let successor = found.ok().map(|(successor, _)| successor);
        if let Some(successor) = &successor {
            self.change(|succession| succession.hand_on(shard, node, successor));
        }
        Ok(successor)
    }

    /// Whether `map` brings back a shard that has been split. That of a server that was wiped or
    /// restored does too, but there the children are unknown and the parent takes writes.
    pub(crate) async fn is_from_before_a_split(&self, map: &ShardMap) -> bool {
        let Some(ours) = self.current() else { return false };
        let with_child = |parent: ShardKey| {
            let is_child = |it: &ShardKey| it.id > parent.id && map.by_id(it.id).is_err();
            let child = ours.owners(parent.hashes).into_iter().find(is_child)?;
            ours.by_id(parent.id).is_err().then_some((parent, child))
        };
        let Some((parent, child)) = map.keys().find_map(with_child) else { return false };
        if let Some(leader) = ours.leader(child)
            && let Err(error) = self.ask_term(leader, child.id, BRIEF).await
            && error.refused_as() == Some(Reason::NotLeader)
            && self.hinted(&error).is_none()
        {
            return false;
        }
        let Some(leader) = map.leader(parent) else { return true };
        match self.commits(leader, parent.id).await {
            Some(commits) => !commits,
            // A node that has led a child has heard of the split.
            None => ours.leader(child) != Some(leader),
        }
    }

    /// Settles disputes as they come, for ever.
    pub(crate) async fn settle_disputes(self: Arc<Self>) {
        let mut backoff = RetryPolicy::new(AGAIN, Duration::MAX, self.pool.randomness.fork());
        loop {
            let disputes = self.routing.borrow().succession.disputes();
            if disputes.is_empty() {
                backoff.reset();
                self.disputed.notified().await;
                continue;
            }
            let round = async {
                if join_all(disputes.iter().map(|it| self.settle(it))).await.contains(&false) {
                    self.maybe_stale.notify_one();
                    sleep(backoff.delay()).await;
                }
            };
            let is_new = |dispute: &Dispute| !disputes.contains(dispute);
            let news = async {
                while !self.routing.borrow().succession.disputes().iter().any(is_new) {
                    self.disputed.notified().await;
                }
            };
            tokio::select! {
                biased;
                () = round => {}
                () = news => {}
            }
        }
    }

    /// Follows the leader that the assignments name, and says so, if it proves to be the real one.
    async fn settle(&self, dispute: &Dispute) -> bool {
        let Dispute { shard, followed, named } = dispute;
        let ours = self.ask_term(followed, shard.id, BRIEF);
        let (ours, theirs) = tokio::join!(biased; ours, self.term(named, shard.id, ANSWER_TIMEOUT));
        let rank = match (ours, theirs) {
            (Err(error), _) if self.hinted(&error).as_ref() == Some(named) => Rank::Higher,
            (_, None) => Rank::Lower,
            (Err(_), Some(_)) => Rank::Unopposed,
            (Ok(ours), Some(theirs)) => {
                self.rank_both(shard.id, (followed, ours), (named, theirs)).await
            }
        };
        let leads = match rank {
            Rank::Lower => false,
            Rank::Same | Rank::Higher => true,
            Rank::Unknown | Rank::Unopposed => match self.commits(named, shard.id).await {
                Some(commits) => commits,
                None => !self.is_contradicted(named, shard.id).await,
            },
        };
        tracing::debug!(shard = shard.id, %followed, %named, ?rank, leads, "checked a new leader");
        if leads {
            self.change(|succession| succession.hand_on(*shard, followed, named));
        }
        leads
    }

    /// Whether other nodes say who leads `shard`, and none of them names `node`.
    async fn is_contradicted(&self, node: &Address, shard: i64) -> bool {
        let opinion = async |other: Address| match self.ask_term(&other, shard, BRIEF).await {
            Ok(_) => None,
            Err(error) => self.hinted(&error),
        };
        let others = self.nodes().into_iter().filter(|other| other != node);
        let named: Vec<_> = join_all(others.map(opinion)).await.into_iter().flatten().collect();
        !named.is_empty() && !named.contains(node)
    }

    /// The leader that a refusal points to.
    fn hinted(&self, refusal: &Error) -> Option<Address> {
        self.pool.leader(&refusal.refusal()?.hint.as_ref()?.leader_address, None).ok()
    }
}
