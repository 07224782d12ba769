//! Learns a shard's position without its internal keys, from further notification calls.
//!
//! A call without an offset is answered with the commit offset, and one with an offset replays the
//! stored batches after it. A replay has no end, so "nothing more" is only ever silence. That may
//! cost a gap, and never stands as proof that none is needed.

use std::time::Duration;

use oxeye_proto::frame;
use oxeye_proto::messages::NotificationsRequest;
use oxeye_proto::method::Method;
use tokio::time::{Instant, timeout};

use super::{Inquiry, in_time};
use crate::Result;
use crate::subscription::driver::{next_message, unanswered};
use crate::subscription::liveness::PATIENCE;
use crate::subscription::notifications::GapReason;
use crate::subscription::notifications::batch::Arrival;
use crate::subscription::notifications::continuity::{
    Admitted, Evidence, Head, Lineage, Need, Position, Probed, Stamp,
};
use crate::transport::Call;

/// How many control entries in a row are searched for a batch before or after them.
const WINDOW: i64 = 64;
/// How long a replay is silent before it counts as finished, on top of two round trips.
const QUIET: Duration = Duration::from_millis(500);

type Found<T> = Result<(T, Option<Head>)>;

pub(super) struct Replay<'a>(pub(super) &'a Inquiry);

/// The commit offset, and how long the replays that follow wait for a batch.
#[derive(Clone, Copy)]
struct Commit {
    offset: i64,
    quiet: Quiet,
}

/// The silence that ends a replay. There is none if a stored batch is sure to come.
type Quiet = Option<Duration>;

impl Replay<'_> {
    pub(super) async fn start(&self) -> Found<Position> {
        // Oxia tells an offset before it has applied it. Its batch comes when reads can see it.
        let (head, last) = self.head(self.commit().await?).await?;
        // The child of an idle split tells its parent's last offset until it has passed it.
        let has_passed = last.is_some_and(|last| last.offset == head.offset && !last.inherited);
        let is_doubtful = self.0.call.may_be_a_child && head.offset >= 0 && !has_passed;
        let start = if is_doubtful { Position::in_child(head, None) } else { Position::at(head) };
        Ok((start, Some(head)))
    }

    /// The shard's position without a timestamp.
    pub(super) async fn bare_head(&self) -> Result<Head> {
        Ok(head_at(self.commit().await?.offset, None))
    }

    /// Whether `head`, read by a replay, is past a position that has every batch.
    pub(super) fn lags(position: Position, head: Option<Head>) -> bool {
        position.lineage != Lineage::Rewound
            && head.is_some_and(|head| head.term.is_none() && head.offset > position.mark)
    }

    pub(super) async fn probe(&self, at: Position) -> Found<Probed> {
        let (commit, call) = (self.commit().await?, self.0.call);
        let bare = head_at(commit.offset, None);
        let found = |verdict| Ok((verdict, Some(bare)));
        let is_level = commit.offset == at.mark && at.offset == at.mark;
        if is_level && at.lineage == Lineage::Plain && (call.proved || call.bound || at.mark < 0) {
            return found(Probed::CaughtUp(at));
        }
        let is_owed =
            |it: &Stamp| !it.inherited || (it.offset <= at.mark && at.lineage != Lineage::Rewound);
        if commit.offset > at.offset && self.next(at.offset, commit.quiet, is_owed).await?.is_some()
        {
            return found(Probed::Behind);
        }
        let last = self.last_stored(at.mark, commit.quiet).await?;
        // After an unclean restart Oxia tells too low an offset, and has our batch all the same.
        let has_fallen = commit.offset < at.mark && last.is_none_or(|it| it.offset < at.mark);
        if has_fallen
            || last.is_some_and(|last| at.is_refuted_by(last))
            || (at.lineage == Lineage::Child && self.has_begun_again(at, commit.quiet).await?)
        {
            return found(Probed::Lost(GapReason::Rewound, self.rewound(at, commit).await?));
        }
        let is_witnessed = last.is_some() && at.timestamp.is_some();
        let is_held = is_witnessed || at.is_held_by(bare, call);
        // A rewound child's offset stays its parent's for a long time, and so says nothing.
        let has_moved = commit.offset > at.mark && at.lineage != Lineage::Rewound;
        if is_held && (last.is_some() || !has_moved) {
            let timestamp = at.timestamp.or(last.map(|last| last.timestamp));
            return found(Probed::CaughtUp(Position { timestamp, ..at }));
        }
        let after = match has_moved {
            true => at.moved_to(self.head(commit).await?.0),
            false => Position { timestamp: last.map(|last| last.timestamp), ..at },
        };
        found(match last {
            _ if is_held => Probed::Unexplained(after),
            Some(_) => Probed::Lost(GapReason::Unproved, after),
            None => Probed::Lost(GapReason::Trimmed, after),
        })
    }

    /// Reads until `decide`, which judges `batch`, has what it needs.
    pub(super) async fn admit(
        &self,
        at: Position,
        batch: Stamp,
        decide: impl Fn(&Evidence) -> Result<Admitted, Need>,
    ) -> Found<Admitted> {
        let mut evidence = Evidence::default();
        loop {
            match decide(&evidence) {
                Ok(Admitted::Lost(reason, _)) => {
                    let after = self.rewound(at, self.commit().await?).await?;
                    return Ok((Admitted::Lost(reason, after), evidence.head));
                }
                Ok(verdict) => return Ok((verdict, evidence.head)),
                // The batch itself is stored, so a replay that is silent has failed.
                Err(Need::LastStored(offset)) => {
                    evidence.last_stored = Some(self.last_stored(offset, None).await?)
                }
                Err(_) if batch.inherited => {
                    evidence.head = Some(head_at(self.last_own(at.mark).await?, None))
                }
                Err(_) => evidence.head = Some(head_at(batch.offset, None)),
            }
        }
    }

    /// Where to go on in a shard whose history is another than the one at `before`.
    async fn rewound(&self, before: Position, commit: Commit) -> Result<Position> {
        Ok(match self.0.call.may_be_a_child {
            true => Position::from_the_start(head_at(commit.offset, None)),
            false => before.plain().rewound_to(self.head(commit).await?.0),
        })
    }

    /// Whether the child at `at` has overwritten the oldest of the batches that it inherited.
    async fn has_begun_again(&self, at: Position, quiet: Quiet) -> Result<bool> {
        let oldest = self.next(-1, quiet, |_| true).await?;
        Ok(oldest.is_some_and(|oldest| {
            let is_new = at.timestamp < Some(oldest.timestamp);
            oldest.offset <= at.mark && !oldest.inherited && is_new
        }))
    }

    /// How far a child that serves leftovers is known to have written, from `mark` on.
    async fn last_own(&self, mark: i64) -> Result<i64> {
        let commit = self.commit().await?;
        let own = match self.next(mark, commit.quiet, |it| !it.inherited).await? {
            None if commit.offset > mark + WINDOW => {
                self.last_stored(commit.offset, commit.quiet).await?.filter(|it| !it.inherited)
            }
            near => near,
        };
        Ok(own.map_or(mark, |own| own.offset.max(mark)))
    }

    async fn commit(&self) -> Result<Commit> {
        let asked = Instant::now();
        let first = in_time(async { next_message(&mut self.call(None).await?).await }).await?;
        let offset = Arrival::read(&first, self.0.shard.id)?.stamp.offset;
        Ok(Commit { offset, quiet: Some(QUIET + asked.elapsed() * 2) })
    }

    async fn head(&self, commit: Commit) -> Result<(Head, Option<Stamp>)> {
        let last = self.last_stored(commit.offset, commit.quiet).await?;
        let of_none = (commit.offset < 0).then_some(0);
        Ok((head_at(commit.offset, last.map(|last| last.timestamp).or(of_none)), last))
    }

    /// The last batch that a replay gives at or below `offset`.
    async fn last_stored(&self, offset: i64, quiet: Quiet) -> Result<Option<Stamp>> {
        if offset < 0 {
            return Ok(None);
        }
        for after in [offset - 1, (offset - WINDOW).max(-1)] {
            let (mut call, mut last) = (self.call(Some(after)).await?, None);
            while let Some(stamp) = self.stamp(&mut call, quiet).await? {
                last = Some(stamp).filter(|it| it.offset <= offset).or(last);
                if stamp.offset >= offset {
                    break;
                }
            }
            if last.is_some() || after < 0 {
                return Ok(last);
            }
        }
        Ok(None)
    }

    /// The first batch after `offset` that is `wanted`, unless a window of others precedes it.
    async fn next(
        &self,
        offset: i64,
        quiet: Quiet,
        wanted: impl Fn(&Stamp) -> bool,
    ) -> Result<Option<Stamp>> {
        let mut call = self.call(Some(offset)).await?;
        for _ in 0..WINDOW {
            match self.stamp(&mut call, quiet).await? {
                Some(stamp) if !wanted(&stamp) => {}
                found => return Ok(found),
            }
        }
        Ok(None)
    }

    /// The next batch of a replay, or `None` once no byte of it has come for `quiet`.
    async fn stamp(&self, call: &mut Call, quiet: Quiet) -> Result<Option<Stamp>> {
        loop {
            let before = call.progress();
            match timeout(quiet.unwrap_or(PATIENCE), next_message(call)).await {
                Ok(message) => {
                    let message = message?;
                    let batch = Arrival::read(&message, self.0.shard.id)?;
                    if !batch.is_confirmation() {
                        return Ok(Some(batch.stamp));
                    }
                }
                Err(_) if call.progress() > before => {}
                Err(_) => return quiet.map(|_| None).ok_or_else(unanswered),
            }
        }
    }

    async fn call(&self, start_offset_exclusive: Option<i64>) -> Result<Call> {
        let request = NotificationsRequest { shard: self.0.shard.id, start_offset_exclusive };
        let request = frame::encode(&request);
        in_time(self.0.router.pool.call(&self.0.address, Method::GetNotifications, request)).await
    }
}

fn head_at(offset: i64, timestamp: Option<u64>) -> Head {
    Head { offset, timestamp, ends_in_batch: true, reign: 0, term: None, last_version_id: None }
}
