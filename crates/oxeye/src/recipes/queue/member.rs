//! Claims that wait for nobody, and only show that their owner is alive.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join;
use tokio::sync::Notify;

use super::Queue;
use super::claim::removed;
use super::entry::Entry;
use super::hold::Hold;
use super::layout::{AttemptId, is_claim};
use super::watcher::LockWatcher;
use crate::requests::request;
use crate::runtime::KeepAlive;
use crate::types::{ErrorKind, Record, Result};

/// An own claim. Like a lock's, it is known to be lost before others can find it gone.
pub(in crate::recipes) struct Member {
    pub(in crate::recipes) id: MemberId,
    pub(in crate::recipes) hold: Hold,
    /// When it joined, on the server's clock.
    pub(in crate::recipes) joined_ms: u64,
}

/// Numbers start again in a restore or an import, so the attempt belongs to the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::recipes) struct MemberId {
    pub(in crate::recipes) number: u64,
    pub(in crate::recipes) attempt: u128,
}

/// The entries at one moment, and what has been found out about their owners.
pub(in crate::recipes) struct Members {
    queue: Queue,
    entries: Vec<Record>,
    has_left: BTreeMap<MemberId, bool>,
}

impl Queue {
    pub(in crate::recipes) async fn join(&self) -> Result<Member> {
        let Self { recipes, layout } = self;
        let (watcher, session) =
            try_join(LockWatcher::open(self), recipes.replicated_session(&layout.prefix)).await?;
        let mut entry = Entry::new(self, session.clone(), watcher.clone());
        let number = entry.enter(&recipes.cluster.identity).await?;
        let notify = Arc::new(Notify::new());
        let interest = watcher.register(number, &notify);
        let mut entries = recipes.requests.collect::<Record>(self.range(0, number + 1)).await?;
        let own = entries.pop().filter(|last| entry.attempt.owns(last));
        let Some((own, AttemptId(attempt))) =
            own.as_ref().zip(own.as_ref().and_then(AttemptId::of))
        else {
            entry.doubt();
            return Err(removed(self, number));
        };
        for spent in entries.iter().filter(|entry| !is_claim(entry)) {
            drop(recipes.requests.send(self.delete(spent)).await);
        }
        let lease = session.lease().await?;
        let hold = Hold::new(KeepAlive::default(), entry, number, lease, (notify, interest));
        Ok(Member { id: MemberId { number, attempt }, hold, joined_ms: own.version.modified_ms })
    }

    pub(in crate::recipes) async fn members(&self) -> Result<Members> {
        let entries = self.recipes.requests.collect(self.range(0, u64::MAX)).await?;
        Ok(Members { queue: self.clone(), entries, has_left: BTreeMap::new() })
    }
}

impl Members {
    fn entry(&self, member: MemberId) -> Option<&Record> {
        let key = self.queue.layout.key(member.number);
        self.entries.binary_search_by(|entry| entry.key.cmp(&key)).ok().map(|at| &self.entries[at])
    }

    /// Whether the read has found its claim.
    pub(in crate::recipes) fn shows(&self, member: MemberId) -> bool {
        let is_its =
            |entry| is_claim(entry) && AttemptId::of(entry) == Some(AttemptId(member.attempt));
        self.entry(member).is_some_and(is_its)
    }

    /// Whether it has certainly left. With `tests_session`, a claim that has outlived its session is
    /// found out too, and deleted.
    pub(in crate::recipes) async fn has_left(
        &mut self,
        member: MemberId,
        tests_session: bool,
    ) -> Result<bool> {
        if let Some(&known) = self.has_left.get(&member) {
            return Ok(known);
        }
        let queue = &self.queue;
        let delete = match self.entry(member) {
            // The read may be older than the claim, or a deposed leader's. A write cannot be.
            None => request::Delete {
                target: queue.target(),
                if_version: Some(request::Put::ABSENT),
                ..request::Delete::new(queue.layout.key(member.number))
            },
            Some(_) if !self.shows(member) => return Ok(true),
            Some(_) if !tests_session => return Ok(false),
            Some(claim) if queue.session_of(claim).has_ended().await? => queue.delete(claim),
            Some(_) => return Ok(*self.has_left.entry(member).or_insert(false)),
        };
        let has_left = match queue.recipes.requests.write(delete).await {
            Err(error) if error.kind() == ErrorKind::Conflict => false,
            result => result.map(|_| true)?,
        };
        Ok(*self.has_left.entry(member).or_insert(has_left))
    }
}
