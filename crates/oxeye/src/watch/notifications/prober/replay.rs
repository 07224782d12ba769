//! Learns a shard's position without its internal keys, from further notification calls.
//!
//! A call without an offset is answered with the commit offset, and one with an offset replays the
//! stored batches after it. A replay has no end, so "nothing more" is only ever silence. That may
//! cost a gap, and never stands as proof that none is needed.

use std::time::Duration;

use futures_util::future::try_join;
use tokio::time::{Instant, timeout};

use super::{ShardProber, in_time};
use crate::stream::{PROBE_TIMEOUT, next_message, unanswered};
use crate::transport::Call;
use crate::types::{Error, ErrorKind, GapReason, Result};
use crate::watch::notifications::batch::RawBatch;
use crate::watch::notifications::continuity::{
    Admitted, Evidence, Head, Lineage, Need, Position, Probed, Stamp,
};

/// How many control entries in a row are searched for a batch before or after them.
const WINDOW: i64 = 64;
/// How long a replay is silent before it counts as finished, on top of two round trips.
const QUIET: Duration = Duration::from_millis(500);

type Found<T> = Result<(T, Option<Head>)>;

pub(super) struct Replay<'a>(pub(super) &'a ShardProber);

/// The commit offset, and how long the replays that follow wait for a batch.
#[derive(Clone, Copy)]
struct Commit {
    offset: i64,
    quiet: Quiet,
}

impl Commit {
    /// Whether `last` is the shard's own batch at this very offset.
    fn is_own(self, last: Option<Stamp>) -> bool {
        last.is_some_and(|last| last.offset == self.offset && !last.inherited)
    }
}

/// The silence that ends a replay. There is none if a stored batch is sure to come.
type Quiet = Option<Duration>;

/// Since which batch, and its arrival, a replay has kept step with the server's clock.
struct Pace(Option<(Stamp, Instant)>);

impl Pace {
    /// Whether batches have come as they were written for all of `quiet`. A rewound child that is
    /// being written to is never silent, and yet has no more stored.
    fn is_live(&mut self, batch: Stamp, quiet: Duration) -> bool {
        self.0.take_if(|(first, since)| {
            let written = Duration::from_millis(batch.timestamp.saturating_sub(first.timestamp));
            written.abs_diff(since.elapsed()) > quiet / 4
        });
        self.0.get_or_insert((batch, Instant::now())).1.elapsed() >= quiet
    }
}

impl Replay<'_> {
    pub(super) async fn start(&self) -> Found<Position> {
        // Oxia tells an offset before it has applied it. Its batch comes when reads can see it.
        let head = self.head(self.commit().await?).await?;
        // The child of an idle split tells its parent's last offset until it has passed it.
        let is_doubtful = self.0.call.may_be_a_child && head.offset >= 0 && !head.ends_in_own_entry;
        let start = if is_doubtful { Position::in_child(head, None) } else { Position::at(head) };
        Ok((start, Some(head)))
    }

    /// The shard's position without a timestamp.
    pub(super) async fn bare_head(&self) -> Result<Head> {
        Ok(self.head_at(self.commit().await?.offset, None))
    }

    /// Whether `head`, read by a replay, is past a position that has every batch.
    pub(super) fn lags(position: Position, head: Option<Head>) -> bool {
        position.lineage != Lineage::Rewound
            && head.is_some_and(|head| head.term.is_none() && head.offset > position.mark)
    }

    pub(super) async fn probe(&self, at: Position) -> Found<Probed> {
        let (commit, call) = (self.commit().await?, self.0.call);
        let bare = self.head_at(commit.offset, None);
        let found = |verdict| Ok((verdict, Some(bare)));
        let is_level = commit.offset == at.mark && at.offset == at.mark;
        // A replay from below trimmed history keeps a core of Oxia busy, so none is repeated.
        let is_unchanged = call.checked && call.lasting.is_some_and(|it| it.offset == at.mark);
        if is_level && (call.proved || call.bound || at.mark < 0 || is_unchanged) {
            let is_settled = match at.lineage {
                Lineage::Plain if !call.may_be_unwritten() || at.mark < 0 => true,
                Lineage::Plain | Lineage::Child => {
                    self.next(-1, commit.quiet, |_| true).await?.is_none()
                }
                Lineage::Rewound => false,
            };
            if is_settled {
                return found(Probed::CaughtUp(at));
            }
        }
        let is_owed =
            |it: &Stamp| !it.inherited || (it.offset <= at.mark && at.lineage != Lineage::Rewound);
        if commit.offset > at.offset && self.next(at.offset, commit.quiet, is_owed).await?.is_some()
        {
            return found(Probed::Behind);
        }
        // A rewound child's inherited batches outlast a loss of its own.
        let is_ours = |it: &Stamp| !it.inherited || at.lineage != Lineage::Rewound;
        let has_begun_again = async {
            let may = at.lineage != Lineage::Plain || call.may_be_unwritten();
            Ok(may && at.knows_its_last_batch() && self.has_begun_again(at, commit.quiet).await?)
        };
        let (last, has_begun_again) =
            try_join(self.last_of(at.mark, commit.quiet, is_ours), has_begun_again).await?;
        if let Some(last) = last.filter(|last| at.is_surprised_by(*last)) {
            let lineage =
                if last.offset < commit.offset { Lineage::Rewound } else { Lineage::Plain };
            let there = Position::at(self.head_at(last.offset, Some(last.timestamp)));
            return found(Probed::Lost(GapReason::Unproved, Position { lineage, ..there }));
        }
        // After an unclean restart Oxia tells too low an offset, and has our batch all the same.
        let has_fallen = commit.offset < at.mark && last.is_none_or(|it| it.offset < at.mark);
        if has_fallen || last.is_some_and(|last| at.is_refuted_by(last)) || has_begun_again {
            return found(Probed::Lost(GapReason::Rewound, self.rewound(at, commit).await?));
        }
        let is_witnessed = last.is_some() && at.timestamp.is_some();
        let is_held = is_witnessed || at.is_held_by(bare, call);
        // A rewound child's offset stays its parent's for a long time, and so says nothing.
        let has_moved = commit.offset > at.mark && at.lineage != Lineage::Rewound;
        let head = Head { ends_in_own_entry: has_moved || commit.is_own(last), ..bare };
        let found = |verdict| Ok((verdict, Some(head)));
        if is_held && (last.is_some() || !has_moved) {
            let timestamp = at.timestamp.or(last.map(|last| last.timestamp));
            return found(Probed::CaughtUp(Position { timestamp, ..at }));
        }
        let after = match has_moved {
            // A child that tells a higher offset has passed its parent's.
            true => at.moved_to(self.head(commit).await?).plain(),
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
                Err(Need::BegunAgain(at)) => {
                    evidence.has_begun_again = Some(self.has_begun_again(at, None).await?)
                }
                Err(_) if batch.inherited => {
                    evidence.head = Some(self.head_at(self.last_own(at.mark).await?, None))
                }
                Err(_) => evidence.head = Some(self.head_at(batch.offset, None)),
            }
        }
    }

    /// The batches at `offsets`, which a list has just shown to be stored.
    pub(super) async fn stamps(&self, offsets: &[i64]) -> Result<Vec<Stamp>> {
        let Some((&first, &last)) = offsets.first().zip(offsets.last()) else { return Ok(vec![]) };
        // Oxia begins no replay above a shard's last write, where a rewound child has inherited
        // batches. One that begins further down runs on into them.
        let near = (first - 1, self.0.call.may_be_a_child.then_some(QUIET));
        for (after, quiet) in [near, ((first - WINDOW).max(-1), Some(PROBE_TIMEOUT))] {
            let (mut call, mut stamps) = (self.call(Some(after)).await?, Vec::new());
            while let Some(stamp) = self.stamp(&mut call, quiet).await? {
                stamps.extend(Some(stamp).filter(|it| (first..=last).contains(&it.offset)));
                if stamp.offset >= last {
                    return Ok(stamps);
                }
            }
        }
        Err(Error::new(ErrorKind::Server, "the server does not replay a batch that it lists"))
    }

    /// Where to go on in a shard whose history is another than the one at `before`.
    async fn rewound(&self, before: Position, commit: Commit) -> Result<Position> {
        if !self.0.call.may_be_a_child {
            return Ok(before.plain().rewound_to(self.head(commit).await?));
        }
        // A child's own batches may end anywhere below those that it has inherited.
        Ok(match self.last_stored(commit.offset, commit.quiet).await? {
            Some(last) if !last.inherited => {
                before.plain().rewound_to(self.head_at(last.offset, Some(last.timestamp)))
            }
            _ => Position::from_the_start(self.head_at(commit.offset, None)),
        })
    }

    /// Whether `at` is in a child that has written over the batches that it inherited. Its control
    /// entries leave some of those in place.
    async fn has_begun_again(&self, at: Position, quiet: Quiet) -> Result<bool> {
        let is_other = |it: &Stamp| {
            it.offset > at.mark || (!it.inherited && Some(it.timestamp) != at.timestamp)
        };
        let own = self.next(-1, quiet, is_other).await?;
        Ok(own.is_some_and(|own| own.offset <= at.mark && at.timestamp < Some(own.timestamp)))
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
        let offset = RawBatch::read(&first, self.0.shard.id)?.stamp.offset;
        Ok(Commit { offset, quiet: Some(QUIET + asked.elapsed() * 2) })
    }

    async fn head(&self, commit: Commit) -> Result<Head> {
        let last = self.last_stored(commit.offset, commit.quiet).await?;
        let of_none = (commit.offset < 0).then_some(0);
        let head = self.head_at(commit.offset, last.map(|last| last.timestamp).or(of_none));
        Ok(Head { ends_in_own_entry: commit.is_own(last), ..head })
    }

    /// The last batch that a replay gives at or below `offset`.
    async fn last_stored(&self, offset: i64, quiet: Quiet) -> Result<Option<Stamp>> {
        self.last_of(offset, quiet, |_| true).await
    }

    async fn last_of(
        &self,
        offset: i64,
        quiet: Quiet,
        counts: impl Fn(&Stamp) -> bool,
    ) -> Result<Option<Stamp>> {
        if offset < 0 {
            return Ok(None);
        }
        // The first try only saves bytes, so its silence need not be waited out.
        let brief = quiet.map(|quiet| quiet / 4);
        for (after, quiet) in [(offset - 1, brief), ((offset - WINDOW).max(-1), quiet)] {
            let (mut call, mut last, mut pace) = (self.call(Some(after)).await?, None, Pace(None));
            loop {
                let stamp = match self.stamp(&mut call, quiet).await? {
                    // The batch before this silence will identify the history.
                    None if last.is_some() => self.stamp_held_up(&mut call).await?,
                    stamp => stamp,
                };
                let Some(stamp) = stamp else { break };
                last = Some(stamp).filter(|it| it.offset <= offset && counts(it)).or(last);
                if stamp.offset >= offset || quiet.is_some_and(|quiet| pace.is_live(stamp, quiet)) {
                    break;
                }
            }
            if last.is_some() {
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
            match timeout(quiet.unwrap_or(PROBE_TIMEOUT), next_message(call)).await {
                Ok(message) => {
                    let message = message?;
                    let batch = RawBatch::read(&message, self.0.shard.id)?;
                    if !batch.is_confirmation() {
                        return Ok(Some(batch.stamp));
                    }
                }
                Err(_) if call.progress() > before => {}
                Err(_) => return quiet.map(|_| None).ok_or_else(unanswered),
            }
        }
    }

    /// The next batch of a silent replay, if it comes before the answer to a new call. A stalled
    /// link holds up both.
    async fn stamp_held_up(&self, call: &mut Call) -> Result<Option<Stamp>> {
        let before = call.progress();
        tokio::select! {
            biased;
            stamp = self.stamp(call, None) => return stamp,
            commit = self.commit() => commit?,
        };
        if call.progress() > before { self.stamp(call, None).await } else { Ok(None) }
    }

    async fn call(&self, after: Option<i64>) -> Result<Call> {
        in_time(self.0.router.pool.notifications(&self.0.address, self.0.shard.id, after)).await
    }

    fn head_at(&self, offset: i64, timestamp: Option<u64>) -> Head {
        let (leader_epoch, term, last_version_id) = (self.0.local_epoch, None, None);
        Head {
            offset,
            timestamp,
            ends_in_batch: true,
            leader_epoch,
            ends_in_own_entry: false,
            term,
            last_version_id,
        }
    }
}
