//! Which node the assignments are taken from, and how a stale one is found out.
//!
//! Each node serves its own copy, which has no version, and one that is cut off from the coordinator
//! looks healthy. So the copy is compared with another node's now and then. Where they name
//! different leaders, the leader with the higher term is the real one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::{select_all, select_ok};
use futures_util::stream::FuturesUnordered;
use oxeye_proto::method::Method;
use tokio::time::{Instant, sleep, sleep_until};

use crate::cluster::{Rank, Router, ShardKey, ShardMap};
use crate::runtime::{BoxFuture, Config, or_pending, within};
use crate::stream::{Cue, Ending, Liveness, Probe, ProbeSchedule, Route, follow, next_message};
use crate::transport::Address;
use crate::types::{Error, ErrorKind, Result};

/// How long another node has to answer a comparison.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The least time between two renewals that refusals ask for.
const RENEWAL_PACE: Duration = Duration::from_millis(500);
/// How long the first address has to answer before the others are asked too.
const HEAD_START: Duration = Duration::from_secs(1);
/// How many other nodes a comparison asks, so that one that is down does not cost a round.
const ASKED: usize = 2;
/// How many of the shards on which two nodes differ are looked into.
const SAMPLED: usize = 4;

pub(super) struct Nodes {
    router: Arc<Router>,
    current: Address,
    /// Counts failed calls. A snapshot does not reset it: a call can end right after one.
    failures: usize,
    /// Counts comparisons, which take the other nodes in turn.
    turn: usize,
    liveness: Liveness,
    /// When a refusal may next cause a renewal.
    next_renewal: Instant,
    /// Since when no node that answers has known the namespace.
    missing_since: Option<Instant>,
    request_timeout: Duration,
}

impl Nodes {
    pub(super) fn new(router: Arc<Router>, config: &Config) -> Self {
        let mut nodes = Self {
            current: router.pool.seeds[0].clone(),
            failures: 0,
            turn: 0,
            liveness: Liveness::new(ProbeSchedule::of(config, &router.pool.randomness)),
            missing_since: None,
            request_timeout: config.request_timeout,
            next_renewal: Instant::now(),
            router,
        };
        nodes.liveness.caught_up(Instant::now());
        nodes
    }

    /// Moves to the `newer` node, if a probe has found one.
    fn switch(&mut self, newer: Option<Address>) -> bool {
        let Some(node) = newer else { return false };
        tracing::debug!(stale = %self.current, newer = %node, "another node has newer assignments");
        self.current = node;
        true
    }

    /// Looks for a node that knows the namespace, which the one `at` does not: that may be stale.
    /// Requests fail once every node denies it, or those that answer have for a request timeout.
    async fn find_namespace(&mut self, at: &Address) -> Option<Address> {
        let router = &*self.router;
        let ask = async |node: Address| snapshot(router, &node).await.map(|_| node);
        let others = router.nodes().into_iter().filter(|node| node != at);
        let (mut answers, mut is_certain) =
            (others.map(ask).collect::<FuturesUnordered<_>>(), true);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(node) => return Some(node),
                Err(error) => is_certain &= error.kind() == ErrorKind::NamespaceNotFound,
            }
        }
        let confirmed = router.health().confirmed_at.map(Instant::from_std);
        self.missing_since.take_if(|since| confirmed >= Some(*since));
        let since = *self.missing_since.get_or_insert_with(Instant::now);
        let error = super::not_found(router).at(&at.target);
        router.routing.send_modify(|routing| {
            if is_certain || since.elapsed() >= self.request_timeout {
                routing.fatal = Some(error);
            } else if routing.map.is_none() {
                routing.unreachable = Some(error);
            }
        });
        None
    }
}

impl Probe for Nodes {
    /// Another node, whose assignments are newer.
    type Finding = Option<Address>;

    fn liveness(&mut self) -> &mut Liveness {
        &mut self.liveness
    }

    fn probe(&mut self, _: bool) -> BoxFuture<Option<Address>> {
        let (router, current) = (self.router.clone(), self.current.clone());
        let mut others = router.nodes();
        others.retain(|node| *node != current);
        let asked = others.len().min(ASKED);
        // Behind a balancer, the only other node may be a leader that is cut off. A new call to the
        // balancer then shows more than the old one, if that is muted.
        let leads = |map: Arc<ShardMap>| map.leaders().any(|leader| *leader == current);
        if asked == 1 && router.current().map(leads) == Some(false) {
            others.push(current.clone());
        }
        self.turn += asked;
        let first = self.turn.checked_rem(others.len());
        Box::pin(async move {
            let others = others.iter().cycle().skip(first?).take(asked);
            let comparisons =
                others.map(|node| Box::pin(is_newer(&router, &current, node.clone())));
            select_ok(comparisons).await.ok().map(|(node, _)| node)
        })
    }

    fn on_finding(&mut self, newer: Option<Address>) -> Result<Option<Ending>> {
        let switched = self.switch(newer);
        self.liveness.caught_up(Instant::now());
        // A shard without a live leader meets no refusal that would show the call to be muted.
        let is_down = |leader| leader != self.current && self.router.pool.is_down(&leader);
        let is_stuck =
            |map: Arc<ShardMap>| map.lacks_a_leader() || map.leaders().cloned().any(is_down);
        Ok((switched || self.router.current().is_some_and(is_stuck)).then_some(Ending::Moved))
    }

    async fn on_message(
        &mut self,
        _: Bytes,
        _: &mut Option<BoxFuture<Self::Finding>>,
    ) -> Result<Option<Ending>> {
        unreachable!("nodes are followed without a call")
    }

    /// After a refusal the call may be muted, so it is renewed. Then the node itself is checked.
    async fn cue(&mut self, is_probing: bool) -> Cue {
        or_pending((!is_probing).then(|| sleep_until(self.next_renewal))).await;
        self.router.maybe_stale.notified().await;
        self.next_renewal = Instant::now() + RENEWAL_PACE;
        self.liveness.check_at(Instant::now() + RENEWAL_PACE / 2);
        Cue::End(Ending::Moved)
    }
}

impl Route for Nodes {
    async fn locate(&mut self) -> Result<Address> {
        Ok(self.current.clone())
    }

    fn no_node(&self) -> Error {
        self.router.no_leader()
    }

    async fn moved(&mut self) {
        let router = self.router.clone();
        if router.current().is_none() && router.pool.seeds.len() > 1 {
            sleep(HEAD_START).await;
            if router.current().is_none() {
                let newer = self.probe(true).await;
                if self.switch(newer) {
                    return;
                }
            }
        }
        // It is the node that is probed, so this goes on while a call is being opened.
        let _ = follow(self, None).await;
    }

    /// There is one wait for each round through the nodes.
    async fn back_off(&mut self, at: Address, error: &Error, delay: Duration) {
        if error.kind() == ErrorKind::NamespaceNotFound
            && let Some(node) = self.find_namespace(&at).await
        {
            self.current = node;
            // The pause bounds the pace if a balancer hides both kinds of node behind each address.
            return sleep(delay.min(RENEWAL_PACE)).await;
        }
        let known = self.router.nodes();
        let place = known.iter().position(|node| *node == at).map_or(0, |place| place + 1);
        self.current = known[place % known.len()].clone();
        self.failures += 1;
        if self.failures.is_multiple_of(known.len()) {
            let recoveries = known.iter().map(|node| Box::pin(self.router.pool.recovery(node)));
            tokio::select! {
                biased;
                () = sleep(delay) => {}
                (_, recovered, _) = select_all(recoveries) => {
                    self.current = known[recovered].clone();
                }
            }
        }
    }
}

/// The assignments that `node` has now.
async fn snapshot(router: &Router, node: &Address) -> Result<ShardMap> {
    let ask = async {
        let mut call =
            router.pool.call(node, Method::GetShardAssignments, super::request(router)).await?;
        super::parse(router, node, next_message(&mut call).await?)
    };
    within(ANSWER_TIMEOUT, ask).await
}

/// Returns `node` if its assignments are newer than those that came from `source`.
async fn is_newer(router: &Router, source: &Address, node: Address) -> Result<Address, ()> {
    let theirs = snapshot(router, &node).await.map_err(drop)?;
    let Some(ours) = router.announced() else { return Ok(node) };
    let newest_shard = |map: &ShardMap| map.keys().map(|shard| shard.id).max();
    // A split makes shards with higher ids.
    if newest_shard(&theirs) != newest_shard(&ours) {
        return (newest_shard(&theirs) > newest_shard(&ours)).then_some(node).ok_or(());
    }
    let is_ahead = async |(shard, named): (ShardKey, Address)| {
        let ahead = match router.rank(shard.id, ours.leader(shard), &named).await {
            Rank::Lower | Rank::Same => false,
            Rank::Unopposed | Rank::Higher => true,
            // A third party's word counts for more than a leader's own.
            Rank::Unknown => ours.leader(shard) == Some(source) && named != node,
        };
        ahead.then_some(()).ok_or(())
    };
    // One shard stands for all that have the same two leaders.
    let mut differences: Vec<(ShardKey, Address)> = Vec::new();
    for (shard, named) in theirs.keys().filter_map(|it| Some((it, theirs.leader(it)?))) {
        let is_alike = |(other, theirs): &(ShardKey, Address)| {
            (ours.leader(*other), theirs) == (ours.leader(shard), named)
        };
        if ours.leader(shard) != Some(named)
            && differences.len() < SAMPLED
            && !differences.iter().any(is_alike)
        {
            differences.push((shard, named.clone()));
        }
    }
    if differences.is_empty() {
        return Err(());
    }
    let ahead = select_ok(differences.into_iter().map(is_ahead).map(Box::pin)).await.map(drop);
    ahead.map(|()| node)
}
